"""The config that a checkpoint stores, with which it predicts without any other file.

A registry imports any type name that it does not know, and a few upstream classes evaluate or load
what their options name. So only the types in `ALLOWED_TYPES` are built from a checkpoint.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmveca.checkpoints.reading import FORMAT_VERSION, Checkpoint, get_mmveca_metadata
from mmveca.checkpoints.saved_config import WEIGHTS_NAME
from mmveca.checkpoints.writing import convert_to_builtin_types
from mmveca.config_tree import (
    Options,
    get_type_name,
    iter_nested_dicts,
    list_datasets,
    list_non_loading_transforms,
)
from mmveca.data.pixels.reading_options import READING_KEYS
from mmveca.errors import TOOLBOX_EXTRAS, WeightsError
from mmveca.nn import VECANetwork
from mmveca.paths import StrPath, config_path
from mmveca.tasks import get_task
from mmveca.version import __version__
from mmveca.weight_files.source import parse_source, redact_local_path

ALLOWED_TYPES = """
    VECASegmentor DetailPath UShapedHead BinaryDiceLoss BatchDiceLoss
    EncoderDecoder ImageClassifier MaskRCNN Float32BoxMaskRCNN FasterRCNN CascadeRCNN VECA
    SegDataPreProcessor DetDataPreprocessor ClsDataPreprocessor BatchFixedSizePad
    Feature2Pyramid MultiLevelNeck SimplePyramid FPN LinearNeck GlobalAveragePooling UPerHead
    FastUPerHead FCNHead SegformerHead LinearProbeHead LinearClsHead VisionTransformerClsHead
    Mask2FormerHead MSDeformAttnPixelDecoder DPTHead SETRUPHead SETRMLAHead MLANeck
    RPNHead FastRPNHead AnchorGenerator DeltaXYWHBBoxCoder StandardRoIHead CascadeRoIHead
    SingleRoIExtractor RoIAlign Shared2FCBBoxHead Shared4Conv1FCBBoxHead FCNMaskHead nms
    soft_nms CrossEntropyLoss WeightedCrossEntropy LabelSmoothLoss DiceLoss FocalLoss LovaszLoss
    DepthEstimator LinearDepthHead RetinaNet RetinaHead DINO DINOHead ChannelMapper
    Mask2Former MaskFormerFusionHead
    StandardizedLinearHead
    BatchedMaskRCNN BatchedRoIHead DetailMaskRCNN DetailPyramid MultibandDetPreprocessor
    L1Loss SmoothL1Loss GIoULoss BN BN1d SyncBN GN LN
    ChannelLayerNorm ReLU GELU Tanh Resize ResizeEdge
    ResizeToMultiple CenterCrop Pad PackSegInputs PackDetInputs PackInputs PackScene
""".split()  # noqa: SIM905
ALLOWED_PACKAGES = (*TOOLBOX_EXTRAS, "mmveca", "mmcv", "torch")
TRAINING_ONLY_KEYS = ("init_cfg", "pretrained", "train_cfg", "sampler")
EVALUATION_KEYS = (
    "test_dataloader",
    "test_evaluator",
    "test_cfg",
    "default_hooks",
    "log_processor",
)


class DisallowedNameError(Exception):
    """A stored config names a type or a package that is not on the allowlist."""


def describe_model(cfg: Config, backbone: object, source_model: Options | None = None) -> Options:
    """Return the metadata that rebuilds the model and names the source of its weights.

    `source_model` defaults to that of the backbone.
    """
    model_config = convert_to_builtin_types(cfg.get("model", {}))
    # The checkpoint holds all the weights, so it must not depend on any pretrained file.
    for section in iter_nested_dicts(model_config):
        if "Pretrained" in str(section.get("init_cfg")):
            section["init_cfg"] = None
        if section.get("pretrained"):
            section["pretrained"] = None
    backbone_options = None
    if isinstance(backbone, VECANetwork):
        backbone_options = backbone.get_options()
        source_model = source_model or backbone.source_model
    if source_model:
        source_model = dict(source_model, name=redact_local_path(source_model["name"]))
    return dict(
        format_version=FORMAT_VERSION,
        version=__version__,
        backbone=backbone_options,
        model=model_config,
        scope=cfg.get("default_scope"),
        inference=describe_inference(cfg),
        teacher=source_model or None,
    )


def describe_inference(cfg: Config) -> Options | None:
    """Return the preprocessing settings that a checkpoint stores, or None with no test data."""
    datasets = list_datasets(cfg, "test") or list_datasets(cfg, "val")
    if not datasets:
        return None
    return dict(
        pipeline=list_non_loading_transforms(datasets[0]),
        native=cfg.get("native"),
        data_preprocessor=cfg.get("data_preprocessor"),
    )


def build_stored_config(
    checkpoint: Checkpoint, source: StrPath, *, with_data: bool = False
) -> Config:
    """Build the config that `checkpoint` stores.

    Args:
        source: The checkpoint's path, for messages and for the default work directory.
        with_data: Add a test loader and an evaluator, with which to score the model on a dataset.
    """
    metadata = get_mmveca_metadata(checkpoint)
    task = get_task(metadata)
    if not metadata.get("model") or task.name == "distillation":
        raise WeightsError(
            f"{source} describes no model that predicts. If it is a backbone, train one from it: "
            "train.py CONFIG --pretrained FILE. If another script trained it, give its config "
            "first."
        )
    advice = "Give its config first: the .py file in the work directory of the run that wrote it"
    if task.own_data_config:
        advice += (
            f", or the {task.name} config that it was trained with, such as {task.own_data_config}"
        )
    if "pipeline" not in (metadata.get("inference") or {}):
        raise WeightsError(f"{source} does not store how its images are prepared. {advice}.")
    try:
        content = sanitize_config(_assemble_content(metadata))
    except DisallowedNameError as error:
        raise WeightsError(
            f"{source} names {error}, which is not on the list of types that are safe to build "
            f"from a checkpoint. {advice}."
        ) from None
    work_dir = os.path.join("work_dirs", _get_model_name(source))
    cfg = Config(dict(content, work_dir=work_dir, resolved=True))
    if not with_data:
        return cfg

    dataset_meta = checkpoint["meta"].get("dataset_meta") or {}
    template_name = task.get_scoring_config(cfg, dataset_meta)
    if not template_name or not dataset_meta.get("classes"):
        raise WeightsError(f"{source} does not store how its labels are read. {advice}.")
    return _add_evaluation(cfg, Config.fromfile(config_path(template_name)), dataset_meta)


def _get_model_name(source: StrPath) -> str:
    """Return a checkpoint's stem, or the name of a saved model's directory or repository."""
    path = Path(os.path.abspath(source))
    if path.name == WEIGHTS_NAME:
        return path.parent.name
    if parse_source(source).is_name:
        return path.name
    return path.stem


def _assemble_content(metadata: Options) -> dict[str, Any]:
    """Arrange the stored model and its `describe_inference` settings as a config's content."""
    inference = metadata["inference"]
    content = dict(
        default_scope=metadata.get("scope"),
        model=metadata["model"],
        test_dataloader=dict(dataset=dict(pipeline=inference["pipeline"])),
        native=inference.get("native"),
    )
    if inference.get("data_preprocessor"):
        content["data_preprocessor"] = inference["data_preprocessor"]
    return content


def _add_evaluation(cfg: Config, template: Config, dataset_meta: Options) -> Config:
    """Return `cfg` with the test loader, evaluator and hooks of the shipped config `template`."""
    dataset = template.test_dataloader.dataset
    *transforms, pack_transform = cfg.test_dataloader.dataset.pipeline
    # The first loader reads the image. Labels are loaded after the transforms, at full size.
    loaders = [transform for transform in dataset.pipeline if "Load" in get_type_name(transform)]
    dataset.pipeline = [*loaders[:1], *transforms, *loaders[1:], pack_transform]
    dataset.metainfo = {
        key: dataset_meta[key] for key in ("classes", "palette") if dataset_meta.get(key)
    }
    if "validation" in dataset_meta:
        dataset.validation = dataset_meta["validation"]  # `apply_detected_layout` reads it.
    if "topk" in template.test_evaluator:
        class_count = len(dataset_meta["classes"])
        template.test_evaluator.topk = tuple(k for k in (1, 5) if k <= class_count)
    template.default_hooks.pop("visualization", None)  # The config has no visualizer.

    content = cfg.to_dict()
    for key in EVALUATION_KEYS:
        if key in template:
            content[key] = template[key]
    for key, value in (dataset_meta.get("reading") or {}).items():
        if key in READING_KEYS:
            content[key] = value
    if "reduce_zero_label" in dataset_meta:
        content["reduce_zero_label"] = bool(dataset_meta["reduce_zero_label"])
    return Config(content)


def sanitize_config(value: Any) -> Any:
    """Return a copy of `value` that is safe to build, or raise `DisallowedNameError`."""
    if isinstance(value, list | tuple):
        return type(value)(sanitize_config(item) for item in value)
    if not isinstance(value, dict):
        return value
    node = {
        key: None if key in TRAINING_ONLY_KEYS else sanitize_config(item)
        for key, item in value.items()
    }
    if isinstance(node.get("class_weight"), str):  # mmseg would unpickle the file at this path.
        node["class_weight"] = None
    for key in ("_scope_", "default_scope"):
        if key in node and node[key] not in TOOLBOX_EXTRAS:
            raise DisallowedNameError(f"the package {node[key]!r}")
    if "type" in node:
        node["type"] = _sanitize_type(node)
    return node


def _sanitize_type(node: Options) -> str:
    """Return the `type` of `node` without its module path, or raise `DisallowedNameError`."""
    type_name = get_type_name(node)
    package, separator, _ = str(node["type"]).partition(".")
    if type_name not in ALLOWED_TYPES or (separator and package not in ALLOWED_PACKAGES):
        raise DisallowedNameError(repr(node["type"]))
    if package in TOOLBOX_EXTRAS:  # The toolboxes share names such as FPN, so the scope is kept.
        return f"{package}.{type_name}"
    return type_name
