"""Application of `--cfg-options`, which rejects any override that would have no effect."""

from __future__ import annotations

import copy
from collections.abc import Mapping

from mmengine.config import Config

from mmveca.config import derived, reading
from mmveca.config.data_root import APPLIED_ROOT_KEY
from mmveca.config.overrides import get_override_paths
from mmveca.config.unread_keys import RUNTIME_KEYS, check_keys_are_read
from mmveca.config_tree import (
    KeyPath,
    Options,
    flatten_config,
    get_nested_value,
    to_comparable,
    walk_config,
)
from mmveca.data.pixels.reading_options import READING_KEYS
from mmveca.errors import OptionError, format_truncated_list, suggest_close_match

BACKBONE_PREFIX = "model.backbone."
CORE_COUNT_KEYS = ("active_cores", "train_cores", "max_cores")
# These are replaced whole: mmengine would merge two dicts, and fails on an integer key such as 255.
UNMERGED_KEYS = (*READING_KEYS, "native")
TEST_WINDOW_PATH = ("model", "test_cfg", "crop_size")
TEST_STRIDE_PATH = ("model", "test_cfg", "stride")


def apply_cfg_options(cfg: Config, options: Options) -> None:
    """Set each dotted key of `options` in `cfg`, and record it in `get_override_paths(cfg)`."""
    for key, value in options.items():
        _check_option_takes_effect(cfg, key, value)
        old_value = get_nested_value(cfg, tuple(key.split(".")))
        if to_comparable(value) != to_comparable(old_value):
            _clear_derived_values(cfg, key, old_value)
    if "data_root" in options and options["data_root"] == cfg.get(APPLIED_ROOT_KEY):
        cfg[APPLIED_ROOT_KEY] = None  # The recorded value may be a base's, which no dataset uses.

    old_paths = _list_key_paths(cfg)
    for key, value in options.items():
        key = _redirect_into_adapter(cfg, key)
        _set_option(cfg, key, value)
        _record_override(cfg, key, value)
    new_paths = _list_key_paths(cfg) - old_paths
    check_keys_are_read(cfg, sorted(key_path for key_path in new_paths if len(key_path) > 1))


def _list_key_paths(cfg: Config) -> set[KeyPath]:
    return {key_path for key_path, _ in walk_config(cfg._cfg_dict)}


def _record_override(cfg: Config, key: str, value: object) -> None:
    key_path = tuple(key.split("."))
    if isinstance(value, dict):
        get_override_paths(cfg).update(key_path + leaf_path for leaf_path in flatten_config(value))
    else:
        get_override_paths(cfg).add(key_path)


def _clear_derived_values(cfg: Config, key: str, old_value: object) -> None:
    """Reset to None the values that were derived from the `old_value` of `key`, as in a dump."""
    key_paths = []
    if key == "class_names" and old_value:
        for key_path in derived.list_class_count_paths(cfg):
            if get_nested_value(cfg, key_path) == len(cfg.class_names):
                key_paths.append(key_path)
    elif key == "reduce_zero_label":
        key_paths = derived.list_zero_label_paths(cfg)
    elif key == ".".join(derived.INPUT_SIZE_PATH) and old_value:
        for key_path in (*derived.list_crop_size_paths(cfg), TEST_WINDOW_PATH):
            if to_comparable(get_nested_value(cfg, key_path)) == to_comparable(old_value):
                key_paths.append(key_path)
        if TEST_WINDOW_PATH in key_paths:
            key_paths.append(TEST_STRIDE_PATH)
    elif key in ("image_bands", "rgb_bands", "band_stats") and cfg.get("resolved"):
        reading.clear_band_stats(cfg)
    elif key == "optim_wrapper.type" and cfg.get("val_cfg"):
        cfg.val_cfg.pop("bf16", None)
    for key_path in key_paths:
        get_nested_value(cfg, key_path[:-1])[key_path[-1]] = None


def _set_option(cfg: Config, key: str, value: object) -> None:
    if key in UNMERGED_KEYS:
        cfg[key] = value
        return
    if isinstance(value, Mapping) and _is_scalar_backbone_option(cfg, key):
        # mmengine refuses to merge a dict, such as a custom `arch`, into a string.
        value = {**value, "_delete_": True}
    if key.startswith("native.") and cfg.get("native") is None:
        cfg.native = {}
    try:
        cfg.merge_from_dict({key: copy.deepcopy(value)})
    except (TypeError, KeyError) as error:
        raise OptionError(f"{key}={value} does not fit the config: {error}") from None


def _is_scalar_backbone_option(cfg: Config, key: str) -> bool:
    if not key.startswith(BACKBONE_PREFIX):
        return False
    backbone = cfg.model.get("backbone", {})
    name = key.removeprefix(BACKBONE_PREFIX)
    return name in backbone and not isinstance(backbone[name], Mapping)


def _redirect_into_adapter(cfg: Config, key: str) -> str:
    """Map a key such as `model.backbone.active_cores` to the backbone inside a LoRA wrapper."""
    name = key.removeprefix(BACKBONE_PREFIX)
    if name in CORE_COUNT_KEYS and "module" in (cfg.model.get("backbone") or {}):
        return f"{BACKBONE_PREFIX}module.{name}"
    return key


def _check_option_takes_effect(cfg: Config, key: str, value: object) -> None:
    """Raise `OptionError` if nothing reads the top-level key that `key` starts with."""
    section = key.partition(".")[0]
    name = key.rpartition(".")[2]
    if name in CORE_COUNT_KEYS and key.replace(".module.", ".") != BACKBONE_PREFIX + name:
        advice = f"Write model.backbone.{name}={value}."
    elif section == "data_preprocessor" and "data_preprocessor" in cfg.get("model", {}):
        advice = f"The model has its own copy: write model.{key}={value}."
    elif section in RUNTIME_KEYS:
        return
    else:
        advice = _suggest_alternative_key(cfg, key)
    raise OptionError(f"--cfg-options {key}={value} would have no effect. {advice}")


def _suggest_alternative_key(cfg: Config, key: str) -> str:
    section = key.partition(".")[0]
    name = key.rpartition(".")[2]
    if key in ("max_iters", "max_epochs"):
        return "Use --max-iters N."
    if name == "num_classes":
        return "Set class_names=a,b,c, from which every head's num_classes is derived."
    full_keys = [
        ".".join(key_path)
        for key_path, _ in walk_config(cfg._cfg_dict)
        if len(key_path) > 1 and key_path[0] in RUNTIME_KEYS and key_path[-1] == name
    ]
    if full_keys:
        return f"Give the full path: {format_truncated_list(full_keys, 4)}."
    if section in cfg:
        return (
            "It is a variable, substituted when the file was parsed. Override the keys that use it."
        )
    return f"Nothing reads {section!r}.{suggest_close_match(section, RUNTIME_KEYS)}"
