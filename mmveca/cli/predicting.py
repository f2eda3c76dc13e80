"""The commands that use a trained model: `infer`, `sweep` and `export`."""

from __future__ import annotations

import argparse
import tempfile
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from mmveca.arithmetic import subsample_evenly
from mmveca.cli import common
from mmveca.errors import OptionError, import_optional
from mmveca.files import check_output_path, protect_inputs, write_atomically
from mmveca.heartbeat import announce_stage

if TYPE_CHECKING:
    from mmengine.config import Config
    from torch import Tensor

    from mmveca.checkpoints.reading import Checkpoint
    from mmveca.predict.directory_job import OutputRegistrar
    from mmveca.predict.mask_format import MaskFormat
    from mmveca.predict.predictor import Predictor
    from mmveca.tasks import Prediction, Task
    from mmveca.tasks.base import ResultEntry

MAX_INT8_TEST_IMAGES = 16
DEFAULT_EXPORT_SIZE = (224, 224)


def add_infer_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_arguments(parser, with_data_root=False)
    parser.add_argument("checkpoint", help=common.CHECKPOINT_HELP)
    # With nargs="?", a flag between the three positional arguments would make argparse skip one.
    parser.add_argument("images", metavar="IMAGE_OR_DIR").required = False
    parser.usage = "%(prog)s [config] checkpoint IMAGE_OR_DIR [options]"
    parser.add_argument("--cores", type=int, help="the core count; default: the config's")
    parser.add_argument("--out-dir", type=Path, help="default: work_dirs/NAME/predictions")
    parser.add_argument(
        "--min-score",
        type=float,
        help="for objects; default: the score with the best F1 in validation, or else 0.3",
    )
    common.add_native_arguments(parser)
    parser.add_argument("--geojson", action="store_true", help="also write polygons")
    parser.add_argument(
        "--min-area", type=float, default=0, metavar="PIXELS", help="omit smaller polygons"
    )
    parser.add_argument(
        "--probabilities", action="store_true", help="also write each pixel's class probabilities"
    )
    common.add_threshold_argument(parser)
    parser.add_argument("--tta", action="store_true", help="average with the horizontal flip")
    parser.add_argument(
        "--masks-as-trained",
        action="store_true",
        help="write masks with the training masks' values or colors, named by the images' stems",
    )
    parser.add_argument("--no-overlay", action="store_true", help="draw no overlays")
    parser.add_argument("--amp", action="store_true", help="bf16 mixed precision")
    common.add_device_argument(parser)


def run_infer(args: argparse.Namespace) -> None:
    """Predict an image or a directory, and write overlays, tables and results.json."""
    from mmveca.data.pixels.gdal import has_rasterio
    from mmveca.data.pixels.opening import has_georeference_sidecar, is_read_by_gdal
    from mmveca.predict.directory_job import DirectoryJob, find_images
    from mmveca.predict.mask_format import MaskFormat
    from mmveca.predict.predictor import Predictor
    from mmveca.predict.tables import select_tables
    from mmveca.tasks.detection import Detection
    from mmveca.tasks.object_ids import MAX_16_BIT_ID
    from mmveca.wrappers import get_backbone

    if args.images is None:  # the two positional arguments are the checkpoint and the images
        args.images = args.checkpoint
        args.checkpoint = args.config
        args.config = None
    cfg, checkpoint_content = _read_config_and_checkpoint(args)
    out_dir = args.out_dir or Path(cfg.work_dir, "predictions")
    images = find_images(Path(args.images), out_dir, cfg.get("image_pages"))
    predictor = Predictor(
        cfg,
        args.checkpoint,
        device=args.device,
        min_score=args.min_score,
        amp=args.amp,
        checkpoint_content=checkpoint_content,
    )
    del checkpoint_content  # with the optimizer's state, it is several times the model's size
    is_native = predictor.get_native_options() is not None
    _check_infer_arguments(args, predictor.task)
    min_score = None
    if isinstance(predictor.task, Detection):
        min_score = predictor.min_score
        print(_describe_min_score(predictor, is_explicit=args.min_score is not None))
    mask_format = None
    if args.masks_as_trained:
        mask_format = MaskFormat(predictor.model.dataset_meta, predictor.cfg, predictor.classes)
    prefetched = predictor.prefetch(images.values(), tta=args.tta)

    def process_image(path: Path, register_output: OutputRegistrar) -> ResultEntry:
        image = next(prefetched)  # the job processes each image once, in order
        is_raster = is_read_by_gdal(path) or has_georeference_sidecar(path)
        mask_path = None
        if is_native and is_raster and predictor.task.predicts_pixel_labels:
            mask_path = register_output("mask", ".tif")
        probabilities: bool | Path = False
        if args.probabilities:
            suffix = ".tif" if is_raster or (is_native and has_rasterio()) else ".npy"
            probabilities = register_output("probabilities", suffix)
        prediction = predictor.predict(
            image,
            mask_path=mask_path,
            probabilities=probabilities,
            threshold=args.threshold,
            tta=args.tta or None,
            progress=True,
        )
        _save_output_images(prediction, register_output, mask_format, not args.no_overlay)
        if prediction.objects is not None:
            suffix = ".tif" if is_raster or len(prediction.objects) > MAX_16_BIT_ID else ".png"
            prediction.save_object_ids(register_output("object_ids", suffix))
        if args.geojson:
            prediction.save_geojson(register_output("polygon", ".geojson"), args.min_area)
        if mask_format and mask_path:  # only now, because the polygons need its class indices
            mask_format.convert_geotiff(mask_path)
        return prediction.to_dict()

    job = DirectoryJob(
        images,
        out_dir,
        predictor.classes,
        select_tables(predictor.task),
        name_masks_by_stem=args.masks_as_trained,
        network=getattr(get_backbone(predictor.model), "variant", None),
        min_score=min_score,
    )
    with predictor.override_active_cores(args.cores), closing(prefetched):
        job.run(process_image)
    print(f"{len(job.results)} predicted, {len(job.skipped)} skipped. Results are in {out_dir}")


def _describe_min_score(predictor: Predictor, *, is_explicit: bool) -> str:
    """Return a sentence that gives a detector's score threshold and its source."""
    if is_explicit:
        source = "from --min-score"
    elif "min_score" in predictor.model.dataset_meta:
        source = "which was saved with the model. --min-score sets another"
    elif predictor.stored_min_score is not None:
        source = "which had the best F1 in validation. --min-score sets another"
    else:
        source = "the default, because the checkpoint stores none. --min-score sets another"
    return f"The score threshold is {predictor.min_score:.4g}, {source}."


def _read_config_and_checkpoint(args: argparse.Namespace) -> tuple[Config, Checkpoint | None]:
    """Return the resolved config, and the checkpoint's content so that it is read only once."""
    from mmveca.config.resolver import resolve

    cfg, flags = common.read_config_and_flags(args)
    flags.has_data = False
    return resolve(cfg, flags), flags.checkpoint_content


def _check_infer_arguments(args: argparse.Namespace, task: Task) -> None:
    from mmveca.tasks.base import require_scene_task

    if args.min_area and not args.geojson:
        raise OptionError("--min-area is for polygons. Add --geojson, or leave it out.")
    if args.geojson:
        for package in ("rasterio", "shapely"):
            import_optional(package, "--geojson", extra="raster")
        require_scene_task(task, "--geojson")
    if args.masks_as_trained and not task.predicts_pixel_labels:
        raise OptionError(
            f"--masks-as-trained is for segmentation, not for {task.name}. Leave it out."
        )


def _save_output_images(
    prediction: Prediction,
    register_output: OutputRegistrar,
    mask_format: MaskFormat | None,
    with_overlay: bool,
) -> None:
    """Save the overlay and the task's own images: as TIFF if they hold floats, and else as PNG."""
    images = {}
    if with_overlay:
        images["overlay"] = prediction.overlay()
    images |= prediction.task.make_output_images(prediction)
    if mask_format and prediction.segmentation is not None:
        images["mask"] = mask_format.encode_labels(prediction.segmentation)
    for kind, image in images.items():
        suffix, image_format = (".tif", "TIFF") if image.mode == "F" else (".png", "PNG")
        with write_atomically(register_output(kind, suffix)) as partial_path:
            image.save(partial_path, image_format)


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument("--cores", type=int, nargs="+", help="default: the trained core counts")
    parser.add_argument("--metric", help="default: mIoU, box AP, top-1 or the distillation loss")
    parser.add_argument("--max-latency", type=float, metavar="MS", help="the limit for one image")
    parser.add_argument(
        "--max-drop", type=float, metavar="X", help="the allowed drop, in the metric's unit"
    )
    common.add_native_arguments(parser)
    common.add_run_arguments(parser)


def run_sweep(args: argparse.Namespace) -> None:
    """Score and time a checkpoint at each core count, and recommend one."""
    from mmveca.analysis.sweep import sweep_core_counts
    from mmveca.engine import jobs

    cfg, flags = common.read_config_and_flags(args)
    runner = jobs.prepare_test(cfg, args.checkpoint, flags=flags)
    result = sweep_core_counts(runner, args.cores, args.metric)
    has_limit = args.max_latency is not None or args.max_drop is not None
    chosen = result.choose_point(args.max_latency, args.max_drop) if has_limit else None
    result.save_report(cfg.work_dir, chosen)
    print(f"\n{result.format_table()}\n\nsweep.md, sweep.json and sweep.png are in {cfg.work_dir}")
    if len(result.points) > 1 and not result.has_latency_difference():
        print("These times differ by no more than their noise, so a lower core count gains little.")
    if chosen:
        option = f"model.backbone.active_cores={chosen.cores}"
        print(f"Use {chosen.cores} core tokens: --cfg-options {option}")
    elif has_limit:
        raise OptionError(
            "No core count meets the limit. Raise --max-latency or --max-drop, or try lower counts "
            "with --cores."
        )


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs="?", help="without it or --whole-model, only the backbone is exported"
    )
    parser.add_argument("checkpoint", help=common.CHECKPOINT_HELP)
    parser.add_argument("--out", type=Path, default="work_dirs/veca.onnx", metavar="FILE")
    parser.add_argument("--cores", type=int, help="the core count; default: the config's, or 64")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--whole-model", action="store_true", help="include the head")
    scope.add_argument("--backbone-only", action="store_true", help="at the config's out_indices")
    parser.add_argument("--int8", action="store_true", help="quantize the linear layers, for CPUs")
    parser.add_argument("--images", type=Path, metavar="PATH", help="to measure --int8's error on")
    common.add_size_argument(parser, "the size at which the graph is verified; it accepts any")
    common.add_cfg_options_argument(parser)


def run_export(args: argparse.Namespace) -> None:
    """Export a backbone, or a whole segmentor or classifier, to ONNX."""
    from mmveca.predict.directory_job import find_images
    from mmveca.predict.export import INT8_BATCH_NOTE, quantize_to_int8

    image_paths = []
    if args.images:
        if not args.int8:
            raise OptionError("--images measures what --int8 changes. Add --int8, or leave it out.")
        image_paths = list(find_images(args.images, args.out.parent).values())
    with protect_inputs(image_paths):
        check_output_path(args.out)
    with announce_stage("Loading the model"):
        target = _ExportTarget(args)
    if not args.int8:
        print(f"{args.out}: {target.export(args.out)}")
        return

    # The images are read first, so that a bad one fails before the slow export.
    inputs = target.build_inputs(_sample_image_paths(image_paths))
    with tempfile.TemporaryDirectory() as directory:
        fp32_path = Path(directory, "fp32.onnx")
        summary = target.export(fp32_path)
        report = quantize_to_int8(fp32_path, args.out, inputs)
    print(f"{args.out}: {summary}")
    source = "noise (--images PATH takes your own)"
    if image_paths:
        source = f"{report.batch_count} image(s)"
    message = f"In int8, on {source}, the outputs moved by {report.relative_error:.2%}"
    if target.predictor:
        message += f", and {report.label_agreement:.2%} of the labels stayed the same"
    print(f"{message}. {INT8_BATCH_NOTE}")


def _sample_image_paths(paths: list[Path]) -> list[Path]:
    """Return up to `MAX_INT8_TEST_IMAGES` evenly spaced paths, preferring known image suffixes."""
    from mmveca.data.pixels.listing import IMAGE_SUFFIXES

    paths = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES] or paths
    return list(subsample_evenly(paths, MAX_INT8_TEST_IMAGES))


class _ExportTarget:
    """What `export` writes: the whole model of `predictor` if that is set, or else `backbone`."""

    def __init__(self, args: argparse.Namespace) -> None:
        from mmveca.nn import VECANetwork

        self.predictor: Predictor | None = None
        self.size = DEFAULT_EXPORT_SIZE
        if args.config or args.whole_model:
            self._load_from_config(args)
        else:
            self._load_from_weights(args)
        if not isinstance(self.backbone, VECANetwork):
            raise OptionError(
                f"export needs a VECA backbone, and this one is a {type(self.backbone).__name__}."
            )
        if args.cores is not None:
            self.backbone.active_cores = args.cores
        self.metadata["cores"] = self.backbone.active_cores
        self.metadata["network"] = self.backbone.variant
        self.size = common.get_size(args) or self.size

    def _load_from_config(self, args: argparse.Namespace) -> None:
        from mmveca.data.pixels.reading_options import ReadingOptions
        from mmveca.predict.export import describe_inputs, describe_outputs
        from mmveca.predict.model_builder import load_model
        from mmveca.predict.predictor import Predictor
        from mmveca.wrappers import get_backbone

        cfg, content = _read_config_and_checkpoint(args)
        output_metadata = {}
        if args.backbone_only:
            model, cfg, _ = load_model(cfg, args.checkpoint, checkpoint_content=content)
        else:
            predictor = Predictor(cfg, args.checkpoint, device="cpu", checkpoint_content=content)
            model = predictor.model
            cfg = predictor.cfg
            output_metadata = describe_outputs(predictor)
            self.predictor = predictor
            self.size = predictor.task.get_input_size(cfg)
        self.backbone = get_backbone(model)
        self.reading_options = ReadingOptions.from_config(cfg)
        self.metadata = describe_inputs(self.reading_options, model) | output_metadata

    def _load_from_weights(self, args: argparse.Namespace) -> None:
        from mmveca.checkpoints.loading import build_backbone, read_weights
        from mmveca.data.pixels.reading_options import ReadingOptions
        from mmveca.predict.export import describe_inputs

        if args.cfg_options:
            raise OptionError(
                "--cfg-options would have no effect without a config or --whole-model."
            )
        content = read_weights(args.checkpoint)
        self.backbone = build_backbone(content, str(args.checkpoint))
        self.reading_options = ReadingOptions.from_checkpoint(content)
        self.metadata = describe_inputs(self.reading_options)

    def export(self, path: Path) -> str:
        """Write the fp32 graph to `path`, and return a summary for the console."""
        from mmveca.predict.export import export_backbone, export_model

        if self.predictor:
            scope = "whole model"
            model = self.predictor.model
            error = export_model(model, self.predictor.task, path, self.size, self.metadata)
        else:
            scope = "backbone alone"
            error = export_backbone(self.backbone, path, self.size, self.metadata)
        return (
            f"the {scope}, with {self.backbone.active_cores} core tokens; in fp32, ONNX Runtime "
            f"agrees with torch to {error:.1e}"
        )

    def build_inputs(self, paths: list[Path]) -> list[Tensor]:
        """Return a `[1, C, H, W]` input for each image, or one of noise if there is no image."""
        import torch

        from mmveca.predict.backbone_input import BackboneInput

        if not paths:
            shape = (1, self.backbone.in_channels, *self.size)
            return [torch.randn(shape, generator=torch.Generator().manual_seed(0))]
        if self.predictor:
            return [self.predictor.preprocess_image(path) for path in paths]
        return [BackboneInput(path, self.reading_options).build_tensor(self.size) for path in paths]
