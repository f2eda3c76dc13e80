"""Replacement of stock transforms, loops and hooks with mmveca's equivalents.

The shipped configs already name mmveca's types, so this changes only a stock config, a dump of an
earlier release, or a type that a user's config overrides.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.registry import DATASETS, LOOPS, RUNNERS

from mmveca.config_tree import (
    SPLITS,
    Options,
    Pipeline,
    get_registered_class,
    get_type_name,
    iter_nested_dicts,
    list_datasets,
)
from mmveca.console import warn_once
from mmveca.data.pixels.reading_options import LABEL_KEYS, RGB_KEYS
from mmveca.errors import OptionError

LOOP_REPLACEMENTS = {
    "EpochBasedTrainLoop": "ResumableEpochLoop",
    "IterBasedTrainLoop": "ResumableIterLoop",
    "ValLoop": "VECAValLoop",
    "TestLoop": "VECATestLoop",
}
EXTRA_HOOK_TYPES = dict(
    curves="PlotCurves", summary="Summary", work_dir="TakeOverWorkDir", stop="StopDuringValidation"
)
# mmengine's runner accepts None only for its own default hooks, so this type disables the others.
NO_OP_HOOK_TYPE = "mmengine.hooks.Hook"
STOCK_LOADER_TYPES = {"LoadPhoto": "LoadImageFromFile", "LoadMask": "LoadAnnotations"}
# The options that only the stock loaders accept, with the values that match mmveca's behaviour.
STOCK_LOADER_OPTIONS: dict[str, list[object]] = dict(
    color_type=["color"],
    ignore_empty=[False],
    imdecode_backend=["cv2", "pillow", "turbojpeg", "tifffile"],
    backend_args=[{}, dict(backend="local")],
    file_client_args=[{}, dict(backend="disk")],
)
WINDOW_LOADER_TYPES = ("LoadCrop", "LoadObjectCrop", "LoadWindow", "PackScene")


def replace_loading_transforms(cfg: Config) -> None:
    """Give each pipeline the transforms in its dataset class's `TRANSFORM_REPLACEMENTS`."""
    for split in SPLITS:
        for dataset in list_datasets(cfg, split):
            dataset_class = get_registered_class(dataset, DATASETS, cfg)
            replacements = getattr(dataset_class, "TRANSFORM_REPLACEMENTS", {})
            if "pipeline" in dataset:
                dataset["pipeline"] = _replace_transforms(dataset["pipeline"], replacements)
            if split == "test" and cfg.get("tta_pipeline"):
                cfg.tta_pipeline = _replace_transforms(cfg.tta_pipeline, replacements)
            if replacements and dataset.get("pipeline"):
                _check_loaders(cfg, dataset["pipeline"], split)


def _replace_transforms(node: Any, replacements: Mapping[str, str]) -> Any:
    """Return a copy of a pipeline, or of one of its nodes, with the transforms replaced."""
    if isinstance(node, list | tuple):
        return [_replace_transforms(child, replacements) for child in node]
    if not isinstance(node, dict):  # an already built transform
        return node
    if "transforms" in node:
        return {**node, "transforms": _replace_transforms(node["transforms"], replacements)}
    return _replace_transform(node, replacements)


def _replace_transform(transform: Options, replacements: Mapping[str, str]) -> Options:
    """Return mmveca's version of `transform` if that can run here, and else the stock version."""
    type_name = get_type_name(transform)
    stock_type = STOCK_LOADER_TYPES.get(type_name, type_name)
    if stock_type in replacements and not _has_stock_only_options(transform):
        return dict(type=replacements[stock_type], **_get_effective_options(transform))

    # A child config can change the dataset or add an option, and still inherit mmveca's loader.
    lacks_label_table = type_name == "LoadMask" and not replacements
    if type_name != stock_type and (lacks_label_table or STOCK_LOADER_OPTIONS.keys() & transform):
        return {**transform, "type": stock_type}
    return transform


def _get_effective_options(transform: Options) -> Options:
    """Return the options of `transform`, except those that are None or match mmveca's behaviour."""
    options = {}
    for key, value in transform.items():
        neutral_values = [None, *STOCK_LOADER_OPTIONS.get(key, ())]
        if key not in ("type", "_scope_") and value not in neutral_values:
            options[key] = value
    return options


def _has_stock_only_options(transform: Options) -> bool:
    return any(key in STOCK_LOADER_OPTIONS for key in _get_effective_options(transform))


def _check_loaders(cfg: Config, pipeline: Pipeline, split: str) -> None:
    """Raise `OptionError` if `cfg` sets a reading option that no loader in `pipeline` applies."""
    transforms = [node for node in iter_nested_dicts(pipeline) if "type" in node]
    type_names = {get_type_name(transform) for transform in transforms}
    if type_names.intersection(WINDOW_LOADER_TYPES):
        return

    image_key = _find_set_key(cfg, RGB_KEYS)
    if image_key and "LoadPhoto" not in type_names:
        image_loader = _find_loader(transforms, "Image")
        raise _make_ignored_option_error(image_key, split, image_loader, "LoadPhoto")

    label_key = _find_set_key(cfg, ("class_colors", *LABEL_KEYS))
    label_loader = _find_loader(transforms, "Annotation")
    if label_key and label_loader and "LoadMask" not in type_names:
        raise _make_ignored_option_error(label_key, split, label_loader, "LoadMask")


def _find_set_key(cfg: Config, keys: tuple[str, ...]) -> str | None:
    """Return the first of `keys` whose value in `cfg` is not None."""
    return next((key for key in keys if cfg.get(key) is not None), None)


def _find_loader(transforms: list[ConfigDict], subject: str) -> Options | None:
    """Return the first transform whose type name contains both "Load" and `subject`."""
    for transform in transforms:
        type_name = get_type_name(transform)
        if "Load" in type_name and subject in type_name:
            return transform
    return None


def _make_ignored_option_error(
    key: str, split: str, loader: Options | None, required_type: str
) -> OptionError:
    if loader is None:
        problem = "a custom transform, which ignores it"
    elif _has_stock_only_options(loader):
        problem = f"{dict(loader)}, which ignores it with these options"
    else:
        problem = f"{dict(loader)}, which ignores it"
    return OptionError(
        f"{key} is set, but the pipeline of {split}_dataloader loads with {problem}. "
        f"Use dict(type={required_type!r}) there, or remove {key}."
    )


def replace_engine_types(cfg: Config) -> None:
    """Select mmveca's runner, loops and hooks, unless `cfg` names custom ones."""
    _add_custom_import(cfg)
    cfg.runner_type = cfg.get("runner_type") or "VECARunner"
    for split, default_type in (("val", "ValLoop"), ("test", "TestLoop")):
        loop = cfg.get(f"{split}_cfg")
        if isinstance(loop, dict):
            loop = replace_loop_type({**loop, "type": loop.get("type", default_type)})
            _check_evaluation_loop(cfg, split, loop)
            cfg[f"{split}_cfg"] = loop

    runner_class = get_registered_class(dict(type=cfg.runner_type), RUNNERS, cfg)
    if getattr(runner_class, "uses_mmveca_hooks", False):
        cfg.default_hooks = complete_default_hooks(cfg.get("default_hooks"))
        if isinstance(cfg.get("train_cfg"), dict):
            cfg.train_cfg = replace_loop_type(cfg.train_cfg)

    hooks = cfg.get("default_hooks") or {}
    for key in EXTRA_HOOK_TYPES:
        if key in hooks and not hooks[key]:
            hooks[key] = dict(type=NO_OP_HOOK_TYPE)


def _add_custom_import(cfg: Config) -> None:
    """List mmveca in `custom_imports`, so that the toolboxes' scripts can run the dumped config."""
    custom_imports = cfg.get("custom_imports") or {}
    modules = custom_imports.get("imports") or []
    if isinstance(modules, str):
        modules = [modules]
    if "mmveca" not in modules:
        cfg.custom_imports = {**custom_imports, "imports": ["mmveca", *modules]}


def complete_default_hooks(hooks: ConfigDict | None) -> ConfigDict:
    """Return a copy of `default_hooks` with mmveca's checkpoint hook and its extra hooks."""
    hooks = {"checkpoint": dict(type="SafeCheckpointHook", interval=1), **(hooks or {})}
    if get_type_name(hooks["checkpoint"]) == "CheckpointHook":
        hooks["checkpoint"] = {**hooks["checkpoint"], "type": "SafeCheckpointHook"}
    for key, hook_type in EXTRA_HOOK_TYPES.items():
        hooks.setdefault(key, dict(type=hook_type))
    return hooks


def replace_loop_type(loop: ConfigDict) -> ConfigDict:
    """Return a copy of a loop's config with mmveca's type for mmengine's. A custom type is kept."""
    loop = dict(loop)
    # mmpretrain's configs select the loop with `by_epoch`, which mmengine rejects beside a `type`.
    has_inherited_type = get_type_name(loop) in LOOP_REPLACEMENTS.values()
    if "type" not in loop or (has_inherited_type and "by_epoch" in loop):
        loop["type"] = "EpochBasedTrainLoop" if loop.pop("by_epoch") else "IterBasedTrainLoop"
    loop["type"] = LOOP_REPLACEMENTS.get(get_type_name(loop), loop["type"])
    return loop


def _check_evaluation_loop(cfg: Config, split: str, loop: ConfigDict) -> None:
    """Reject `native` and `tta` for a loop that is not derived from mmveca's, and drop `bf16`."""
    type_name = get_type_name(loop)
    if type_name in LOOP_REPLACEMENTS.values():
        return
    if hasattr(get_registered_class(loop, LOOPS, cfg), "predict"):
        return
    advice = f"Derive it from mmveca.VECA{split.title()}Loop."
    if cfg.get("native") is not None and "scenes" not in cfg.model:
        raise OptionError(f"{split}_cfg.type is {type_name}, which ignores native. {advice}")
    if loop.get("tta"):
        raise OptionError(f"{split}_cfg.type is {type_name}, which ignores --tta. {advice}")
    if loop.pop("bf16", False):
        warn_once(f"{split}_cfg.type is {type_name}, so evaluation is not in bf16. {advice}")
