"""The resolver's steps that are specific to a segmentor's config."""

from __future__ import annotations

import math
import os

import numpy as np
from mmengine.config import Config, ConfigDict
from mmengine.registry import MODELS

from mmveca.compat.for_mmengine import require_toolbox
from mmveca.compat.for_toolboxes import build_inference_pipeline
from mmveca.config_tree import (
    Options,
    Pipeline,
    get_nested_value,
    get_registered_class,
    get_type_name,
    iter_nested_dicts,
    list_datasets,
)
from mmveca.data.labels.masks import get_void_values, parse_label_outside
from mmveca.data.labels.polygon_files import PolygonSelection, is_polygon_file, read_polygon_file
from mmveca.data.labels.polygons import collect_class_names
from mmveca.data.pixels.exclusion import parse_patterns
from mmveca.data.pixels.reading_options import RGB_KEYS, ReadingOptions
from mmveca.data.sets.discovery import SEGMENTATION_DATASET_TYPES
from mmveca.data.sets.pairing import find_labels
from mmveca.errors import OptionError
from mmveca.option_checks import validate_float

TTA_RATIOS = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75)
ADE20K_TTA_SCALES = [(int(2048 * ratio), int(512 * ratio)) for ratio in TTA_RATIOS]
PANOPTIC_CLASS_COUNT_KEYS = ("num_things_classes", "num_stuff_classes")
DEFAULT_THRESHOLD = 0.5  # mmseg's default is 0.3.


def read_polygon_classes(dataset: Options) -> list[str]:
    """Return the class names in a dataset's polygon files, or an empty list if it has masks."""
    data_root = dataset.get("data_root") or ""
    data_prefix = dataset.get("data_prefix") or {}
    image_directory = os.path.join(data_root, data_prefix.get("img_path", ""))
    label_source = os.path.join(data_root, data_prefix.get("seg_map_path", ""))
    if not (os.path.exists(image_directory) and os.path.exists(label_source)):
        return []
    reading = ReadingOptions.from_dataset(dataset)
    _, label_paths_by_stem = find_labels(
        image_directory,
        label_source,
        reading.img_suffix or ".jpg",
        reading.seg_map_suffix or ".png",
        parse_patterns(reading.to_dict()),
    )
    label_paths = sorted(set(label_paths_by_stem.values()))
    if not label_paths or not all(map(is_polygon_file, label_paths)):
        return []
    selection = PolygonSelection.from_options(reading)
    files = (read_polygon_file(path, selection) for path in label_paths)
    outside_label = parse_label_outside(reading.label_outside)
    return collect_class_names(files, outside_label, get_void_values(reading))


def set_default_thresholds(cfg: Config) -> None:
    """Set `DEFAULT_THRESHOLD` in each head that has one output channel and no threshold."""
    for node in iter_nested_dicts(cfg.model):
        is_binary_head = "num_classes" in node and node.get("out_channels") == 1
        if is_binary_head and node.get("threshold") is None:
            node["threshold"] = DEFAULT_THRESHOLD


def resize_class_weights(cfg: Config) -> None:
    """Give each query-based head one class weight per class, and a last one for "no object"."""
    for head in iter_nested_dicts(cfg.model):
        weights = get_nested_value(head, ("loss_cls", "class_weight"))
        if "num_queries" not in head or not isinstance(weights, list | tuple):
            continue
        panoptic_class_count = sum(head.get(key) or 0 for key in PANOPTIC_CLASS_COUNT_KEYS)
        class_count = head.get("num_classes") or panoptic_class_count
        if len(weights) == class_count + 1:
            continue
        if len(set(weights[:-1])) > 1:
            raise OptionError(
                f"loss_cls.class_weight has {len(weights)} weights, for {class_count} classes. "
                f'Set it to {class_count + 1} values: one per class, and one for "no object".'
            )
        head["loss_cls"]["class_weight"] = [weights[0]] * class_count + [weights[-1]]


def move_padding_to_preprocessor(cfg: Config) -> None:
    """Replace each `Pad` in the evaluation pipelines with the preprocessor's test padding.

    mmseg crops the preprocessor's padding from the logits, but would resize a pipeline's padding
    into the predicted mask.
    """
    datasets = [*list_datasets(cfg, "val"), *list_datasets(cfg, "test")]
    pipelines = [dataset.get("pipeline") for dataset in datasets]
    pipelines.append(cfg.get("tta_pipeline"))
    pads = [node for node in iter_nested_dicts(pipelines) if get_type_name(node) == "Pad"]
    if not pads:
        return
    for pipeline in pipelines:
        _remove_pads(pipeline)
    preprocessor = cfg.model.get("data_preprocessor") or {}
    for pad in pads:
        padding = preprocessor.get("test_cfg") or {}
        if pad.get("size_divisor") and not padding.get("size"):
            divisor = math.lcm(pad["size_divisor"], padding.get("size_divisor") or 1)
            preprocessor["test_cfg"] = dict(size_divisor=divisor)
        elif pad.get("size") and not padding:
            width, height = pad["size"]
            preprocessor["test_cfg"] = dict(size=(height, width))


def _remove_pads(transforms: object) -> None:
    """Remove each `Pad` from a nested list of transforms, in place, and any emptied sublist."""
    if not isinstance(transforms, list):
        return
    for node in transforms:
        _remove_pads(node.get("transforms") if isinstance(node, dict) else node)
    transforms[:] = [node for node in transforms if node != [] and get_type_name(node) != "Pad"]


def replace_segmentor_types(cfg: Config, scenes: Options | None) -> None:
    """Replace mmseg's segmentor and its binary Dice loss with mmveca's, and check the threshold.

    `scenes` is the option of `VECASegmentor` for inference at native resolution.
    """
    if get_type_name(cfg.model.decode_head) in ("Mask2FormerHead", "MaskFormerHead"):
        require_toolbox("mmdet")  # mmseg's heads derive from mmdet's.
    resize_class_weights(cfg)
    if get_type_name(cfg.model) == "EncoderDecoder":
        cfg.model.type = "VECASegmentor"
    cfg.model.pop("scenes", None)
    if scenes and _is_veca_segmentor(cfg):
        cfg.model.scenes = scenes
    for head in iter_nested_dicts(cfg.model):
        if head.get("out_channels") == 1:
            for loss in iter_nested_dicts(head.get("loss_decode")):
                if get_type_name(loss) == "DiceLoss":
                    loss["type"] = "BinaryDiceLoss"
    _check_threshold(cfg)


def _is_veca_segmentor(cfg: Config) -> bool:
    from mmveca.inference.segmentor import VECASegmentor  # It imports mmseg.

    return issubclass(get_registered_class(cfg.model, MODELS, cfg), VECASegmentor)


def _check_threshold(cfg: Config) -> None:
    """Raise `OptionError` if the decode head has a `threshold` that prediction would ignore."""
    head = cfg.model.decode_head
    if not isinstance(head, dict) or head.get("threshold") is None:
        return
    validate_float("model.decode_head.threshold", head["threshold"], 0, 1)
    if "num_queries" in head:  # Its `out_channels` is the width of the mask features.
        logit_count = head["num_classes"]
    else:
        logit_count = head.get("out_channels") or head["num_classes"]
    if logit_count > 2:
        raise OptionError(
            "model.decode_head.threshold applies only to two classes, but "
            f"model.decode_head.num_classes is {logit_count}. Remove the threshold."
        )
    if logit_count == 2 and not _is_veca_segmentor(cfg):
        raise OptionError(
            f"model.type is {get_type_name(cfg.model)}, which ignores model.decode_head.threshold "
            "on two channels. Derive it from mmveca.VECASegmentor, or set out_channels=1."
        )


def replace_evaluator_types(cfg: Config) -> None:
    """Replace mmseg's TTA model and IoU metric with mmveca's."""
    if get_type_name(cfg.get("tta_model")) == "SegTTAModel":
        cfg.tta_model.type = "SegmentationTTA"
    for metric in list_evaluators(cfg):
        is_iou = get_type_name(metric) in ("IoUMetric", "SceneIoU")
        if cfg.get("native") is not None and (not is_iou or metric.get("output_dir")):
            raise OptionError(
                "At native resolution the evaluator must be an IoUMetric without output_dir. To "
                "get the masks, use infer --native."
            )
        if is_iou:
            metric["type"] = "SceneIoU"
    _set_test_label_loading(cfg)


def _set_test_label_loading(cfg: Config) -> None:
    """Disable the test set's labels if all its metrics are `format_only`, and else restore them."""
    if not cfg.get("test_evaluator"):
        return
    metrics = _flatten_evaluators(cfg.test_evaluator)
    is_format_only = all(metric.get("format_only") for metric in metrics)
    for dataset in list_datasets(cfg, "test"):
        is_supported = get_type_name(dataset) in SEGMENTATION_DATASET_TYPES
        if is_supported and (is_format_only or "with_labels" in dataset):
            dataset["with_labels"] = not is_format_only


def list_evaluators(cfg: Config) -> list[ConfigDict]:
    """Return the metrics of the validation and test evaluators."""
    return _flatten_evaluators([cfg.get("val_evaluator"), cfg.get("test_evaluator")])


def _flatten_evaluators(value: object) -> list[ConfigDict]:
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [metric for item in value for metric in _flatten_evaluators(item)]
    return [value]


def set_top_level_test_pipeline(cfg: Config) -> None:
    """Copy the test set's pipeline to `cfg.test_pipeline`, which mmseg's `inference_model` runs."""
    datasets = list_datasets(cfg, "test")
    if not datasets or get_nested_value(cfg, ("test_cfg", "tta")):
        return
    pipeline = datasets[0].get("pipeline", ())
    first_type = get_type_name(pipeline[0]) if pipeline else ""
    has_image_options = bool(ReadingOptions.from_dataset(datasets[0]).to_dict(RGB_KEYS))
    # For an array, mmseg replaces the first transform, so one that must run cannot be first.
    if first_type == "PackScene" or (first_type == "LoadPhoto" and has_image_options):
        pipeline = build_inference_pipeline(datasets[0])
    cfg.test_pipeline = [transform for transform in pipeline if not _is_label_loader(transform)]


def derive_tta_pipeline(cfg: Config) -> None:
    """Rebuild a `tta_pipeline` that is inherited from ADE20K from the test set's own pipeline."""
    datasets = list_datasets(cfg, "test")
    if not datasets or cfg.get("native") is not None:
        return
    nodes = iter_nested_dicts(cfg.get("tta_pipeline"))
    scales = [tuple(node["scale"]) for node in nodes if node.get("scale")]
    has_tta = any(get_type_name(node) == "TestTimeAug" for node in iter_nested_dicts(datasets))
    if scales == ADE20K_TTA_SCALES and not has_tta:
        cfg.tta_pipeline = build_tta_pipeline(datasets[0]["pipeline"])


def build_tta_pipeline(test_pipeline: Pipeline) -> Pipeline:
    """Return `test_pipeline` at each of `TTA_RATIOS` times its size, with and without a flip."""
    label_loaders = [transform for transform in test_pipeline if _is_label_loader(transform)]
    image_loader, *transforms, pack_transform = (
        transform
        for transform in test_pipeline
        if not _is_label_loader(transform) and get_type_name(transform) != "LoadPath"
    )
    if not any(get_type_name(transform) == "Resize" for transform in transforms):
        transforms.insert(0, dict(type="Resize", scale_factor=1.0, keep_ratio=True))

    # `TestTimeAug` runs every combination of one transform from each stage.
    stages = []
    for transform in transforms:
        if get_type_name(transform) == "Resize":
            stages.append([_scale_resize_transform(transform, ratio) for ratio in TTA_RATIOS])
        else:
            stages.append([transform])
    stages.append(
        [dict(type="RandomFlip", prob=prob, direction="horizontal") for prob in (0.0, 1.0)]
    )
    # The labels are loaded last, so that they are neither resized nor flipped.
    stages.extend([transform] for transform in (*label_loaders, pack_transform))
    return [image_loader, dict(type="TestTimeAug", transforms=stages)]


def _is_label_loader(transform: Options) -> bool:
    return get_type_name(transform) in ("LoadAnnotations", "LoadMask")


def _scale_resize_transform(resize: Options, ratio: float) -> Options:
    """Return a copy of the transform `resize` whose output is `ratio` times as large."""
    if resize.get("scale"):
        scale = np.broadcast_to(resize["scale"], 2)
        return {**resize, "scale": tuple(int(length * ratio) for length in scale)}
    factors = np.broadcast_to(resize["scale_factor"], 2)
    return {**resize, "scale_factor": tuple(float(factor * ratio) for factor in factors)}
