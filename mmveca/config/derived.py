"""Config values that are derived from other keys, so that a user sets each only once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mmengine.config import Config, ConfigDict

from mmveca.checkpoints.reading import Checkpoint, get_trained_classes
from mmveca.config.overrides import get_override_paths, set_derived_value
from mmveca.config_tree import (
    SPLITS,
    KeyPath,
    get_model_config,
    get_nested_value,
    get_type_name,
    iter_nested_dicts,
    list_datasets,
    uses_bf16,
    walk_config,
)
from mmveca.data.labels.colors import get_color_class_names
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.pixels.resampling import Resizing
from mmveca.errors import OptionError
from mmveca.tasks import TASKS, get_task
from mmveca.tasks.base import require_scene_task

PREPROCESSOR_PATH = ("model", "data_preprocessor")
INPUT_SIZE_PATH = (*PREPROCESSOR_PATH, "size")
# A config inherits these values from the benchmarks' configs, so they are not a user's choice.
STOCK_CLASS_COUNTS = (19, 21, 80, 150, 171, 1000)
STOCK_CROP_SIZE = (512, 512)
# The type prefixes of the test transforms that inference at native resolution replaces.
REPLACEABLE_TRANSFORM_PREFIXES = ("Load", "Resize", "Pack")


def fill_class_names(cfg: Config, checkpoint: Checkpoint | None, has_data: bool) -> None:
    """Apply `class_names`. If it is None, take it from `checkpoint` or from the training data."""
    if "class_names" not in cfg:
        return
    names = cfg.class_names
    if not names and checkpoint:
        names = get_trained_classes(checkpoint)
    if not names and has_data:
        names = get_color_class_names(cfg.get("class_colors")) or _read_class_names(cfg)
    if names:
        _set_class_names(cfg, names)


def _read_class_names(cfg: Config) -> list[str]:
    """Read the class names of the training set, with the task that supports its dataset type."""
    metainfo = dict(reading=ReadingOptions.from_config(cfg).to_dict())
    dataset = {**list_datasets(cfg, "train")[0], "metainfo": metainfo}
    for task in TASKS:
        names = task.read_class_names(dataset)
        if names:
            return names
    raise OptionError(
        f"The data in {dataset.get('data_root') or ''} does not name its classes. List them in the "
        "config's class_names, in the order of their labels, or add "
        "--cfg-options class_names=background,cat,dog"
    )


def _set_class_names(cfg: Config, names: Sequence[str]) -> None:
    """Set the classes of every head, preprocessor and dataset. Evaluators read the dataset's."""
    if isinstance(names, str):
        names = [names]
    names = [str(name) for name in names]
    duplicates = sorted({name for name in names if names.count(name) > 1})
    if duplicates:
        raise OptionError(f"class_names holds {duplicates} more than once. Make the names unique.")
    cfg.class_names = names
    for key_path in list_class_count_paths(cfg):
        set_derived_value(cfg, key_path, len(names), "class_names", STOCK_CLASS_COUNTS)
    for split in SPLITS:
        for dataset in list_datasets(cfg, split):
            dataset["metainfo"] = {**(dataset.get("metainfo") or {}), "classes": tuple(names)}
        for metric in iter_nested_dicts(cfg.get(f"{split}_evaluator")):
            if isinstance(metric.get("topk"), list | tuple):  # Top-k needs at least k classes.
                metric["topk"] = tuple(k for k in metric["topk"] if k <= len(names))


def list_class_count_paths(cfg: Config) -> list[KeyPath]:
    """Return the key path of each class count, except those of class-agnostic RPN heads."""
    nodes = list(walk_config(cfg.model, ("model",)))
    nodes.append((("data_preprocessor",), cfg.get("data_preprocessor")))
    key_paths = []
    for node_path, node in nodes:
        if isinstance(node, dict) and "RPN" not in get_type_name(node):
            for key in ("num_classes", "num_things_classes"):
                if key in node:
                    key_paths.append((*node_path, key))
    return key_paths


def list_zero_label_paths(cfg: Config) -> list[KeyPath]:
    """Return the key path of `reduce_zero_label` in each dataset, and in transforms that set it."""
    datasets = [dataset for split in SPLITS for dataset in list_datasets(cfg, split)]
    key_paths = []
    for key in (*(f"{split}_dataloader" for split in SPLITS), "tta_pipeline"):
        for node_path, node in walk_config(cfg.get(key), (key,)):
            if isinstance(node, dict) and ("reduce_zero_label" in node or node in datasets):
                key_paths.append((*node_path, "reduce_zero_label"))
    return key_paths


def propagate_reduce_zero_label(cfg: Config) -> None:
    """Copy the top-level `reduce_zero_label` to the datasets and their transforms."""
    value = cfg.get("reduce_zero_label")
    if value is None:
        return
    if not cfg.model.get("decode_head"):
        raise OptionError("reduce_zero_label is for segmentation masks. Remove it.")
    for key_path in list_zero_label_paths(cfg):
        set_derived_value(cfg, key_path, value, "reduce_zero_label", stock=[True])  # as in ADE20K


def move_preprocessor_options(cfg: Config) -> None:
    """Move the options of an untyped top-level `data_preprocessor` to the model's.

    mmengine ignores the top-level one if the model has its own. It is empty in the shipped
    configs, so any option in it was set by a user's config.
    """
    options = cfg.get("data_preprocessor")
    preprocessor = get_model_config(cfg).get("data_preprocessor")
    if not options or "type" in options or not isinstance(preprocessor, dict):
        return
    for key, value in options.items():
        key_path = (*PREPROCESSOR_PATH, key)
        set_derived_value(cfg, key_path, value, "data_preprocessor", stock=[preprocessor.get(key)])
    cfg.data_preprocessor = {}


def list_crop_size_paths(cfg: Config) -> list[KeyPath]:
    """Return the key path of the `crop_size` that sets each training pipeline's output size.

    The result is empty unless the preprocessor has a `size`, as a segmentor's does.
    """
    if "size" not in (get_nested_value(cfg, PREPROCESSOR_PATH) or ()):
        return []
    paths_by_pipeline = {}
    for node_path, node in walk_config(cfg.get("train_dataloader"), ("train_dataloader",)):
        pipeline_path = node_path[:-1]
        if get_type_name(node) in ("RandomCrop", "LoadCrop"):
            paths_by_pipeline[pipeline_path] = (*node_path, "crop_size")
        elif "Resize" in get_type_name(node):  # A resize after the crop sets the size instead.
            paths_by_pipeline.pop(pipeline_path, None)
    return list(paths_by_pipeline.values())


def fill_crop_sizes(cfg: Config) -> None:
    """Derive the preprocessor's size, the training crops and the test window from each other."""
    preprocessor = get_nested_value(cfg, PREPROCESSOR_PATH)
    if not preprocessor or "size" not in preprocessor or preprocessor.get("size_divisor"):
        return
    _fill_input_size(cfg, preprocessor)
    input_size = _to_size_pair(preprocessor.size)
    test_cfg: ConfigDict = cfg.model.get("test_cfg") or ConfigDict()

    for key_path in list_crop_size_paths(cfg):
        crop_size = get_nested_value(cfg, key_path)
        is_outdated = _is_stock_size(cfg, key_path) and input_size != STOCK_CROP_SIZE
        if crop_size is None or is_outdated:
            cause = ".".join(INPUT_SIZE_PATH)
            set_derived_value(cfg, key_path, input_size, cause, stock=[crop_size])
        if is_outdated and _to_size_pair(test_cfg.get("crop_size")) == STOCK_CROP_SIZE:
            test_cfg.update(crop_size=None, stride=None)

    if test_cfg.get("mode") == "slide":
        test_cfg.crop_size = test_cfg.get("crop_size") or input_size
        default_stride = tuple(length * 2 // 3 for length in test_cfg.crop_size)  # as in mmseg
        test_cfg.stride = test_cfg.get("stride") or default_stride


def _fill_input_size(cfg: Config, preprocessor: ConfigDict) -> None:
    """Set the preprocessor's size to the crop size if it is None, or is inherited and too small."""
    for key_path in list_crop_size_paths(cfg):
        crop_size = get_nested_value(cfg, key_path)
        if not crop_size:
            continue
        is_stock_size = _is_stock_size(cfg, INPUT_SIZE_PATH)
        is_too_small = is_stock_size and np.greater(crop_size, preprocessor.size).any()
        if preprocessor.size is None or is_too_small:
            cause = ".".join(key_path)
            input_size = _to_size_pair(crop_size)
            set_derived_value(cfg, INPUT_SIZE_PATH, input_size, cause, stock=[STOCK_CROP_SIZE])
    if preprocessor.size is None:
        preprocessor.size = STOCK_CROP_SIZE


def _is_stock_size(cfg: Config, key_path: KeyPath) -> bool:
    """Return whether `key_path` is `STOCK_CROP_SIZE`, and was not set by `--cfg-options`."""
    size = _to_size_pair(get_nested_value(cfg, key_path))
    return size == STOCK_CROP_SIZE and key_path not in get_override_paths(cfg)


def _to_size_pair(size: int | Sequence[int] | None) -> tuple[int, ...]:
    return tuple(np.broadcast_to(np.array(size), 2).tolist())


def apply_native(cfg: Config) -> None:
    """Make the validation and test pipelines agree with the config's `native`."""
    type_names = [
        get_type_name(transform)
        for dataset in _list_evaluation_datasets(cfg)
        for transform in dataset.get("pipeline", ())
    ]
    if cfg.get("native") is None:
        if "PackScene" in type_names:
            raise OptionError(
                "This config's test pipeline is for native resolution, so `native` cannot be None. "
                "Leave `native` set, or use a config whose test pipeline resizes images."
            )
        return
    for type_name in type_names:
        if not type_name.startswith(REPLACEABLE_TRANSFORM_PREFIXES):
            raise OptionError(
                f"The test pipeline has the transform {type_name}, but native would remove it. "
                "Remove one of the two."
            )
    set_native_pipelines(cfg)


def set_native_pipelines(cfg: Config) -> None:
    """Validate `native`, and replace the validation and test pipelines with `PackScene`."""
    options = require_scene_task(get_task(cfg)).parse_native_options(cfg, cfg.native)
    if get_task(cfg).predicts_pixel_labels and options.resizing != Resizing():
        raise OptionError(
            "native.scale and native.long_side are for detectors. For a segmentor, set model.scale."
        )
    if not (cfg.native.get("window") or get_nested_value(cfg, INPUT_SIZE_PATH)):
        # A detector's default window comes from the test pipeline, which is replaced below.
        cfg.native.window = options.window
    for dataset in _list_evaluation_datasets(cfg):
        dataset["pipeline"] = [dict(type="PackScene")]


def _list_evaluation_datasets(cfg: Config) -> list[ConfigDict]:
    return [*list_datasets(cfg, "val"), *list_datasets(cfg, "test")]


def fill_validation_precision(cfg: Config) -> None:
    """Validate in bf16 by default if training is in bf16."""
    if isinstance(cfg.get("val_cfg"), dict) and uses_bf16(cfg):
        cfg.val_cfg.setdefault("bf16", True)
