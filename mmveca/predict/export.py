"""ONNX export, verified with ONNX Runtime, and quantization of the exported graph to int8."""

from __future__ import annotations

import copy
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.registry import TRANSFORMS, DefaultScope
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from mmveca.config_tree import Options, get_type_name, list_datasets, list_non_loading_transforms
from mmveca.console import warn_once
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.pixels.rgb import IMAGENET_MEAN, IMAGENET_STD
from mmveca.errors import OptionError, UserError, import_optional
from mmveca.files import check_output_path, write_atomically
from mmveca.heads.convolutions import MatmulAdaptiveAvgPool
from mmveca.heartbeat import announce_stage
from mmveca.inference.postprocessing import get_threshold
from mmveca.nn import VECANetwork
from mmveca.nn.gathered import GatheredCores
from mmveca.paths import StrPath
from mmveca.tasks import Task, get_task
from mmveca.tasks.base import require_exportable_task
from mmveca.tasks.classification import Classification
from mmveca.wrappers import get_backbone, unwrap_model

TOLERANCE = 1e-4  # relative to the largest output value, or absolute if that is below 1
# Rounding can move a patch to another cluster, so with gathered core tokens the tolerance is
# relative to the output's norm.
GATHERED_TOLERANCE = 0.05
# Protobuf allows 2 GiB, of which the nodes need some. Larger weights go to an external file.
MAX_EMBEDDED_WEIGHT_BYTES = 2**31 - 2**26
# The data preprocessor's attribute that converts BGR to RGB, in mmseg, mmdet and mmpretrain.
BGR_TO_RGB_ATTRIBUTES = ("channel_conversion", "_channel_conversion", "to_rgb")
# Narrower matrices update the core tokens' positions. They are cheap, and angles need precision.
MIN_QUANTIZED_WIDTH = 8
RESIZE_OPTIONS = {
    "Resize": ("scale", "keep_ratio", "interpolation", "backend"),
    "ResizeEdge": ("scale", "edge", "interpolation", "backend"),
}
INT8_BATCH_NOTE = "An image's output depends on the rest of its batch, so give it one at a time."


class ExportError(UserError, RuntimeError):
    """The exported graph's output differs from the model's."""


def export_backbone(
    network: VECANetwork, path: StrPath, size: tuple[int, int], metadata: Options | None = None
) -> float:
    """Export a backbone for any batch size, height and width, and return the verified error."""
    window_size = network.patch_size
    if network.gathered_cores:
        window_size *= max(network.window, 1)
    # Tracing would specialize a dimension that is 1, or that equals another dimension.
    example_shape = (2, network.in_channels, 3 * window_size + 1, 5 * window_size + 2)
    test_shapes = [
        (1, network.in_channels, *size),
        (2, network.in_channels, size[0] + 19, size[1] // 2 + 5),
    ]
    output_names = []
    for position, index in enumerate(network.out_indices):
        repeat_count = network.out_indices[:position].count(index)
        name = f"layer_{index}" + "_again" * repeat_count
        output_names.append(name)
        if network.output_cls_token:
            output_names.append(f"{name}_cls_token")
    return export_and_verify(
        network, path, example_shape, test_shapes, output_names, network, metadata
    )


def export_model(
    model: BaseModel,
    task: Task,
    path: StrPath,
    size: tuple[int, int],
    metadata: Options | None = None,
) -> float:
    """Export a whole model's logits for any input shape, and return the verified error."""
    reference = require_exportable_task(task).build_export_module(model)
    # ONNX has no adaptive pooling for dynamic sizes, so the exported copy uses matrix products.
    exportable = copy.deepcopy(reference)
    for module in list(exportable.modules()):
        for name, child in module.named_children():
            if type(child) is nn.AdaptiveAvgPool2d:
                setattr(module, name, MatmulAdaptiveAvgPool(child))
    channel_count = getattr(get_backbone(model), "in_channels", 3)
    example_shape = (2, channel_count, 200, 330)
    test_shapes = [(1, channel_count, *size), (2, channel_count, size[0] + 19, size[1] // 2 + 70)]
    return export_and_verify(
        reference, path, example_shape, test_shapes, ["logits"], exportable, metadata
    )


@torch.no_grad()
def export_and_verify(
    reference: nn.Module,
    path: StrPath,
    example_shape: Sequence[int],
    test_shapes: Sequence[Sequence[int]],
    output_names: list[str],
    exportable: nn.Module,
    metadata: Options | None = None,
) -> float:
    """Export `exportable` to `path`, if the graph agrees with `reference` at all `test_shapes`.

    Returns:
        The largest error, in the unit of `TOLERANCE` or of `GATHERED_TOLERANCE`.
    """
    if torch.__version__ < "2.9":
        raise OptionError(
            f"Export needs torch 2.9 or later, not {torch.__version__}. The checkpoint loads there "
            "unchanged, so export in a current environment."
        )
    for package in ("onnx", "onnxscript", "onnxruntime"):
        import_optional(package, "Export", extra="export")
    with announce_stage("Converting the model to ONNX"):
        program = torch.onnx.export(
            exportable.eval(),
            (torch.randn(*example_shape),),
            input_names=["images"],
            output_names=output_names,
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    for key, value in (metadata or {}).items():
        program.model.metadata_props[key] = json.dumps(value, ensure_ascii=False)

    is_gathered = any(isinstance(module, GatheredCores) for module in reference.modules())
    tolerance = GATHERED_TOLERANCE if is_gathered else TOLERANCE
    with write_graph_atomically(path) as partial_path:
        _save_program(program, partial_path)
        error = _measure_export_error(reference.eval(), partial_path, test_shapes, is_gathered)
        if not error <= tolerance:  # also true for NaN
            raise ExportError(
                f"ONNX Runtime differs from torch by {error:.2g}, so {Path(path).name} was not "
                "written. Try the versions in constraints.txt."
            )
    return error


@announce_stage("Saving the ONNX graph")
def _save_program(program: Any, path: Path) -> None:
    weights = [value.const_value for value in program.model.graph.initializers.values()]
    if sum(weight.nbytes for weight in weights if weight is not None) > MAX_EMBEDDED_WEIGHT_BYTES:
        program.save(path, external_data=True)
    else:
        path.write_bytes(program.model_proto.SerializeToString())


@announce_stage("Verifying the graph with ONNX Runtime")
def _measure_export_error(
    reference: nn.Module, path: Path, shapes: Sequence[Sequence[int]], use_norm: bool
) -> float:
    """Return the largest relative error of the graph at `path`, on random inputs of `shapes`."""
    run_graph = load_onnx_model(path)
    errors = []
    for shape in shapes:
        images = torch.randn(*shape)
        expected_outputs, _ = tree_flatten(reference(images))
        for actual, expected in zip(run_graph(images), expected_outputs, strict=True):
            if use_norm:
                errors.append((actual - expected).norm() / expected.norm())
            else:
                errors.append((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
    return float(torch.stack(errors).max())


@contextmanager
def write_graph_atomically(path: StrPath) -> Iterator[Path]:
    """Act as `write_atomically` for a graph that may have external weights in `NAME.data`.

    The graph stores that file's name, so both are written under their final names in a temporary
    directory.
    """
    check_output_path(f"{path}.data")
    with (
        write_atomically(path) as partial_path,
        tempfile.TemporaryDirectory(prefix=partial_path.name, dir=partial_path.parent) as directory,
    ):
        graph_path = Path(directory, Path(path).name)
        yield graph_path
        weights_path = Path(f"{graph_path}.data")
        if weights_path.exists():
            with write_atomically(f"{path}.data") as partial_weights_path:
                weights_path.replace(partial_weights_path)
        graph_path.replace(partial_path)


def load_onnx_model(path: StrPath) -> Callable[[Tensor], list[Tensor]]:
    """Load a graph as a function that runs on the CPU, with as many threads as torch uses."""
    onnxruntime = import_optional("onnxruntime", "Running ONNX", extra="export")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle between calls
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])

    def run_graph(images: Tensor) -> list[Tensor]:
        outputs = session.run(None, {"images": images.numpy()})
        return [torch.from_numpy(output) for output in outputs]

    return run_graph


def use_onnx_model(runner: Runner, path: StrPath) -> None:
    """Make a test runner evaluate an exported graph, with its own pipeline and evaluator."""
    if not Path(path).is_file():
        raise OptionError(f"{path} does not exist. Write it with export.py.")
    run_graph = load_onnx_model(path)
    runner.load_or_resume()  # before the model's modules are replaced
    model = unwrap_model(runner.model)
    device = next(model.parameters()).device
    task = require_exportable_task(get_task(runner.cfg))
    task.use_exported_graph(model, lambda images: run_graph(images.cpu())[0].to(device))
    model.to(device)


def describe_inputs(reading: ReadingOptions, model: BaseModel = None) -> dict[str, object]:
    """Return the metadata that says how an image becomes the graph's input.

    The normalization is that of the `model`'s data preprocessor, or ImageNet's without a model.
    """
    if reading.band_stats:
        return {key: reading.band_stats[key] for key in ("bands", "mean", "std")}
    metadata: dict[str, object] = dict(
        bands=[1, 2, 3],
        mean=[255 * value for value in IMAGENET_MEAN],
        std=[255 * value for value in IMAGENET_STD],
    )
    if model is not None:
        preprocessor = model.data_preprocessor
        for key, identity in (("mean", 0), ("std", 1)):
            values = getattr(preprocessor, key, None)
            metadata[key] = [identity] * 3 if values is None else values.flatten().tolist()
        if not any(getattr(preprocessor, name, False) for name in BGR_TO_RGB_ATTRIBUTES):
            metadata["bands"] = [3, 2, 1]
    if reading.image_bands:
        metadata["image_bands"] = reading.image_bands
    if reading.image_range:
        metadata["image_range"] = reading.image_range
    return metadata


def describe_outputs(predictor: Any) -> dict[str, object]:
    """Return the metadata that a whole model's graph needs to reproduce the `Predictor`."""
    metadata: dict[str, object] = dict(classes=predictor.classes)
    if predictor.task.predicts_pixel_labels:
        options = predictor.get_native_options(native=True)
        metadata["window"] = options.window
        metadata["overlap"] = options.overlap
        metadata["threshold"] = get_threshold(predictor.model)
    elif isinstance(predictor.task, Classification):
        metadata |= _describe_resize_and_crop(predictor.cfg)
    return metadata


def _describe_resize_and_crop(cfg: Config) -> dict[str, object]:
    """Describe the test pipeline's resize and center crop, with their classes' defaults."""
    metadata: dict[str, object] = dict(resize=None, crop=None)
    for transform_config in list_non_loading_transforms(list_datasets(cfg, "test")[0]):
        name = get_type_name(transform_config)
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
            transform = TRANSFORMS.build(transform_config)
        if name == "CenterCrop":
            metadata["crop"] = transform.crop_size[::-1]
        elif name in RESIZE_OPTIONS and metadata == dict(resize=None, crop=None):
            metadata["resize"] = {key: getattr(transform, key) for key in RESIZE_OPTIONS[name]}
        elif not name.startswith("Pack"):
            warn_once(f"The metadata omits the test pipeline's {name}. Apply it to the input too.")
    return metadata


@dataclass
class QuantizationReport:
    """The difference between the last outputs of the int8 graph and of the fp32 graph.

    Attributes:
        batch_count: The number of batches that were compared.
        relative_error: The norm of the difference, divided by the norm of the fp32 output.
        label_agreement: The fraction of pixels, or of images, whose label is unchanged.
    """

    batch_count: int
    relative_error: float
    label_agreement: float


@announce_stage("Quantizing to int8")
def quantize_to_int8(
    source: StrPath, target: StrPath, batches: Iterable[Tensor]
) -> QuantizationReport:
    """Quantize the linear layers of the graph `source`, and measure the error on `batches`.

    Activations are scaled dynamically, so no calibration is needed.
    """
    quantization = import_optional("onnxruntime.quantization", "--int8", extra="export")
    model = import_optional("onnx", "--int8", extra="export").load(str(source))
    del model.graph.value_info[:]  # the quantizer infers shapes itself, and fails on the exporter's
    model.metadata_props.add(key="int8", value=json.dumps(INT8_BATCH_NOTE))
    widths = {weight.name: min(weight.dims, default=0) for weight in model.graph.initializer}
    node_names = [
        node.name
        for node in model.graph.node
        if node.op_type == "MatMul" and widths.get(node.input[1], 0) >= MIN_QUANTIZED_WIDTH
    ]
    with write_graph_atomically(target) as partial_path:
        logging.disable(logging.WARNING)  # the quantizer repeats one warning for each tensor
        try:
            # Without reduce_range, the sums overflow on x86 CPUs that lack VNNI.
            quantization.quantize_dynamic(
                model,
                partial_path,
                ["MatMul"],
                per_channel=True,
                reduce_range=True,
                nodes_to_quantize=node_names,
                use_external_data_format=os.path.exists(f"{source}.data"),
            )
        finally:
            logging.disable(logging.NOTSET)
        return _measure_quantization_error(source, partial_path, batches)


@announce_stage("Measuring the int8 graph's error")
def _measure_quantization_error(
    fp32_path: StrPath, int8_path: StrPath, batches: Iterable[Tensor]
) -> QuantizationReport:
    run_fp32 = load_onnx_model(fp32_path)
    run_int8 = load_onnx_model(int8_path)
    squared_errors = []
    squared_norms = []
    agreements = []
    for images in batches:
        expected = run_fp32(images)[-1]
        actual = run_int8(images)[-1]
        squared_errors.append((actual - expected).square().sum())
        squared_norms.append(expected.square().sum())
        agreements.append((_select_labels(actual) == _select_labels(expected)).float().mean())
    relative_error = (torch.stack(squared_errors).sum() / torch.stack(squared_norms).sum()).sqrt()
    label_agreement = torch.stack(agreements).mean()
    return QuantizationReport(len(agreements), float(relative_error), float(label_agreement))


def _select_labels(logits: Tensor) -> Tensor:
    if logits.shape[1] == 1:
        return logits > 0
    return logits.argmax(dim=1)
