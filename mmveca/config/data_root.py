"""Propagation of a config's top-level `data_root` to its datasets and evaluators.

To mmengine, `data_root` is a variable that is substituted when its own file is parsed. A loaded
config therefore records under `APPLIED_ROOT_KEY` the value that its datasets reflect, so that a
later change to `data_root` can be detected.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mmengine.config import Config

from mmveca.config_tree import SPLITS, iter_nested_dicts, list_datasets
from mmveca.paths import StrPath

APPLIED_ROOT_KEY = "data_root_applied"
LOADER_KEYS = tuple(f"{split}_dataloader" for split in SPLITS)


def parse_config_file(path: str) -> Config:
    """Parse `path`, and apply each file's `data_root` to the datasets that the file inherits."""
    stock_merge = Config._merge_a_into_b

    def merge_configs(child: Any, base: Any, allow_list_keys: bool = False) -> Any:
        _apply_child_data_root(child, base)
        return stock_merge(child, base, allow_list_keys)

    with patch.object(Config, "_merge_a_into_b", staticmethod(merge_configs)):
        return Config.fromfile(path, import_custom_modules=False)


def _apply_child_data_root(child: Any, base: Any) -> None:
    """Move the datasets of `base` to the `data_root` of `child`, before the two are merged.

    If `child` passes its `data_root` to any dataset explicitly, the other datasets do not move.
    """
    new_root = child.get("data_root")
    is_top_level = isinstance(base, dict) and any(key in base for key in LOADER_KEYS)
    if not is_top_level or not isinstance(new_root, str | Path):
        return
    child_nodes = iter_nested_dicts([child.get(key) for key in LOADER_KEYS])
    if not any(node.get("data_root") == new_root for node in child_nodes):
        _rebase_datasets(base, base.get("data_root"), new_root)
    base[APPLIED_ROOT_KEY] = new_root


def apply_data_root(cfg: Config) -> None:
    """Move the datasets if `data_root` has changed since the last call."""
    new_root = cfg.get("data_root")
    old_root = cfg.get(APPLIED_ROOT_KEY, new_root)
    cfg[APPLIED_ROOT_KEY] = old_root
    if new_root is not None and new_root != old_root:
        _rebase_datasets(cfg, old_root, new_root)


def set_data_root(cfg: Config, data_root: StrPath) -> None:
    """Set `data_root` in every dataset, as `--data-root` does."""
    new_root = os.path.expanduser(data_root)
    for split, dataset in _list_all_datasets(cfg):
        _move_dataset(cfg, split, dataset, new_root)
    if "data_root" in cfg:
        cfg.data_root = new_root
        cfg[APPLIED_ROOT_KEY] = new_root


def _rebase_datasets(cfg: Any, old_root: StrPath | None, new_root: StrPath) -> None:
    """Move the datasets that are within `old_root`, or all of them if none is at either root."""
    new_root = os.path.expanduser(str(new_root))
    datasets = [
        (split, dataset) for split, dataset in _list_all_datasets(cfg) if dataset.get("data_root")
    ]
    roots = [Path(dataset["data_root"]) for _, dataset in datasets]
    uses_old_root = any(_is_within(root, old_root) for root in roots)
    moves_all = not uses_old_root and Path(new_root) not in roots
    for (split, dataset), root in zip(datasets, roots, strict=True):
        if moves_all:
            _move_dataset(cfg, split, dataset, new_root)
        elif old_root and _is_within(root, old_root) and root != Path(new_root):
            _move_dataset(cfg, split, dataset, str(new_root / root.relative_to(old_root)))
    cfg["data_root"] = new_root
    cfg[APPLIED_ROOT_KEY] = new_root


def _move_dataset(cfg: Config, split: str, dataset: Any, new_root: str) -> None:
    """Set the `data_root` of `dataset`, and move the annotation files of its split's evaluators."""
    old_root = dataset.get("data_root")
    dataset["data_root"] = new_root
    for metric in iter_nested_dicts(cfg.get(f"{split}_evaluator")):
        if metric.get("ann_file") and _is_within(metric["ann_file"], old_root):
            metric["ann_file"] = str(new_root / Path(metric["ann_file"]).relative_to(old_root))


def _list_all_datasets(cfg: Config) -> list[tuple[str, Any]]:
    return [(split, dataset) for split in SPLITS for dataset in list_datasets(cfg, split)]


def _is_within(path: StrPath, directory: StrPath | None) -> bool:
    return directory is not None and Path(path).is_relative_to(directory)
