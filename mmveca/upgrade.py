"""Migrations for the configs and checkpoints of earlier releases, applied when a file is opened."""

from __future__ import annotations

import os
from typing import Any

from mmveca.config_tree import get_nested_value, get_type_name, iter_nested_dicts, list_datasets
from mmveca.console import warn_once

# The plans that `compare` wrote list the module that registers SmpUNet in `custom_imports`.
MOVED_MODULES = {
    "mmveca.experiments.rivals": "mmveca.research.unet",
    "mmveca.research.rivals": "mmveca.research.unet",
}
# A dump inherits these values of `data_root` from a toolbox's config, so no user chose them.
TOOLBOX_DATA_ROOTS = ("data/ade/ADEChallengeData2016", "data/coco/")


def upgrade_config(content: dict[str, Any]) -> None:
    """Migrate the content of a parsed config file in place."""
    _rename_moved_imports(content)
    _strip_module_paths(content)
    _replace_shrunk_context(content)
    if content.get("resolved") and "data_root_applied" not in content:
        _record_applied_data_root(content)


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Migrate the content of a checkpoint in place."""
    reading_options = get_nested_value(checkpoint, ("meta", "dataset_meta", "reading"))
    if reading_options and "image_range" in reading_options:
        # Release 0.2 ignored the scales in an image's metadata.
        reading_options.setdefault("apply_scales", False)
    _replace_shrunk_context(get_nested_value(checkpoint, ("meta", "mmveca")))


def _rename_moved_imports(content: dict[str, Any]) -> None:
    custom_imports = content.get("custom_imports") or {}
    modules = custom_imports.get("imports")
    if isinstance(modules, list):
        custom_imports["imports"] = [MOVED_MODULES.get(module, module) for module in modules]


def _strip_module_paths(content: dict[str, Any]) -> None:
    """Reduce each `mmveca.MODULE.CLASS` type to `CLASS`, since modules move between releases.

    mmengine writes such types when it dumps a pure-Python config.
    """
    for node in iter_nested_dicts(content):
        if isinstance(node.get("type"), str) and node["type"].startswith("mmveca."):
            node["type"] = get_type_name(node)


def _replace_shrunk_context(tree: object) -> None:
    """Map `native.context="shrunk"`, which releases up to 0.4 accept, to `"windows"`."""
    for node in iter_nested_dicts(tree):
        native = node.get("native")
        if isinstance(native, dict) and native.get("context") == "shrunk":
            native["context"] = "windows"
            warn_once(
                "native.context='shrunk' was removed, so this model predicts with "
                "context='windows'."
            )


def _record_applied_data_root(content: Any) -> None:
    """Add `data_root_applied` to a dump from before release 0.5, whose `data_root` had no effect.

    The datasets move to `data_root` only if their own directory no longer exists.
    """
    data_root = content.get("data_root")
    content["data_root_applied"] = data_root
    datasets = list_datasets(content, "train")
    if not datasets or data_root in (None, *TOOLBOX_DATA_ROOTS):
        return
    dataset_root = datasets[0].get("data_root")
    if dataset_root in (None, data_root):
        return
    if os.path.isdir(dataset_root):
        warn_once(
            f"This config of an earlier release has data_root={data_root!r}, but its datasets are "
            f"in {dataset_root!r} and stay there. To move them, add --data-root DIR."
        )
    else:
        content["data_root_applied"] = dataset_root
