"""Command-line flags, and the config changes that they make. See `schedule` for run length."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmengine.config import Config

from mmveca.checkpoints.reading import Checkpoint, read_checkpoint
from mmveca.checkpoints.sources import resolve_directory
from mmveca.config.derived import set_native_pipelines
from mmveca.config_tree import (
    SPLITS,
    Options,
    get_backbone_config,
    get_type_name,
    iter_nested_dicts,
    list_datasets,
    list_leaf_datasets,
)
from mmveca.data.sets.discovery import apply_detected_layout
from mmveca.errors import OptionError
from mmveca.paths import StrPath

SPLIT_NAME = re.compile(r"(?<![a-z])(validation|valid|val|testing|test)(?![a-z])")


@dataclass
class Flags:
    """The inputs of the resolver other than the config. Most are the command-line flags.

    Attributes:
        checkpoint: The trained model to test or to predict with.
        native: The sliding-window options of `--native`.
        batch_size: The training images on each device in one pass.
        accumulate: The number of passes in a step. 0 derives it from `recipe.batch_size`.
        required_inputs: The splits whose data must exist, and `weights` for the initial weights.
        warn_if_missing: Whether a missing input is only a warning, as for `--print-config`.
        has_data: False if only the model is needed, so that no data file is read.
    """

    data_root: StrPath | None = None
    split: str | None = None
    pretrained: StrPath | None = None
    checkpoint: StrPath | None = None
    resume: bool | str | None = None
    native: Options | None = None
    tta: bool = False
    show_dir: StrPath | None = None
    amp: bool = False
    compile: bool | None = None
    max_iters: int | None = None
    batch_size: int | None = None
    image_size: Sequence[int] | None = None
    accumulate: int | None = None
    auto_scale_lr: bool = False
    required_inputs: Sequence[str] = ()
    warn_if_missing: bool = False
    has_data: bool = True

    @cached_property
    def checkpoint_content(self) -> Checkpoint | None:
        """The content of `checkpoint`, which is read only once."""
        return None if self.checkpoint is None else read_checkpoint(self.checkpoint)


def set_pretrained(cfg: Config, source: StrPath) -> None:
    """Initialize the backbone from `source`, or randomly if that is "none"."""
    if cfg.model.get("pretrained"):
        cfg.model.pretrained = None
    init_cfg = None
    if str(source).lower() != "none":
        init_cfg = dict(type="Pretrained", checkpoint=resolve_directory(source))
    get_backbone_config(cfg)["init_cfg"] = init_cfg


def set_resume(cfg: Config, resume: bool | str) -> None:
    cfg.resume = True if resume == "auto" else resume  # mmdet's script passes "auto"


def set_checkpoint(cfg: Config, path: StrPath) -> None:
    cfg.load_from = str(path)


def disable_pretrained_and_ema(cfg: Config) -> None:
    """Load no weights but the checkpoint's, whose `state_dict` is complete and already averaged."""
    cfg.resume = False
    set_pretrained(cfg, "none")
    hooks = cfg.get("custom_hooks") or ()
    cfg.custom_hooks = [hook for hook in hooks if get_type_name(hook) != "EMAHook"]


def enable_native_inference(cfg: Config, options: Options) -> None:
    cfg.native = {**(cfg.get("native") or {}), **options}
    set_native_pipelines(cfg)


def enable_tta(cfg: Config) -> None:
    if cfg.get("native") is not None:
        enable_native_inference(cfg, dict(tta=True))
        return
    if "tta_pipeline" not in cfg or "tta_model" not in cfg:
        raise OptionError(
            "--tta needs tta_pipeline and tta_model in the config; the segmentation configs have "
            "them. Add both, or test without --tta."
        )
    cfg.test_cfg.tta = True
    for dataset in list_datasets(cfg, "test"):
        dataset["pipeline"] = cfg.tta_pipeline


def add_overlay_hook(cfg: Config, output_directory: StrPath) -> None:
    other_hooks = [
        hook for hook in cfg.get("custom_hooks") or () if get_type_name(hook) != "SaveOverlays"
    ]
    cfg.custom_hooks = [*other_hooks, dict(type="SaveOverlays", folder=str(output_directory))]


def enable_amp(cfg: Config, checkpoint: StrPath | None) -> None:
    """Use bf16 autocast in training and validation, or in testing if there is a `checkpoint`."""
    if checkpoint is None:
        cfg.optim_wrapper.type = "Bfloat16OptimWrapper"
        for key in ("loss_scale", "dtype"):  # options of AmpOptimWrapper only
            cfg.optim_wrapper.pop(key, None)
        if isinstance(cfg.get("val_cfg"), dict):
            cfg.val_cfg.bf16 = True
    else:
        cfg.test_cfg.bf16 = True


def set_compile(cfg: Config, enabled: bool) -> None:
    if not (enabled and isinstance(cfg.get("compile"), dict)):  # keep torch.compile's options
        cfg.compile = enabled


def set_batch_size(cfg: Config, batch_size: int) -> None:
    cfg.train_dataloader.batch_size = batch_size


def enable_lr_scaling(cfg: Config) -> None:
    base_batch_size = (cfg.get("auto_scale_lr") or {}).get("base_batch_size")
    base_batch_size = base_batch_size or cfg.get("recipe", {}).get("batch_size")
    if base_batch_size is None:
        raise OptionError(
            "--auto-scale-lr needs the batch size that the learning rate was chosen for. Put "
            "auto_scale_lr = dict(base_batch_size=N) in the config."
        )
    cfg.auto_scale_lr = dict(enable=True, base_batch_size=base_batch_size)


def remove_mixing_from_evaluation(cfg: Config) -> None:
    """Unwrap `MultiImageMixDataset` in evaluation, appending its pipeline to the inner ones."""
    for loader in (cfg.get("val_dataloader"), cfg.get("test_dataloader")):
        if isinstance(loader, dict) and get_type_name(loader["dataset"]) == "MultiImageMixDataset":
            for leaf in list_leaf_datasets(loader["dataset"]):
                leaf["pipeline"] = [*leaf["pipeline"], *loader["dataset"]["pipeline"]]
            loader["dataset"] = loader["dataset"]["dataset"]


def select_test_split(cfg: Config, split: str) -> None:
    """Replace the split name in the test dataset's paths with `split`."""
    for dataset in list_datasets(cfg, "test"):
        paths = {
            key: dataset[key] for key in ("data_prefix", "ann_file", "split") if key in dataset
        }
        if not SPLIT_NAME.search(str(paths)) and split not in str(paths):
            raise OptionError(
                f"--split finds no split's name in the test set's paths, {paths}. Set them in "
                "test_dataloader.dataset instead."
            )
        new_paths = _replace_split_name(paths, split)
        if new_paths == paths:
            continue
        dataset.update(new_paths)
        for metric in iter_nested_dicts(cfg.get("test_evaluator")):
            if metric.get("ann_file"):
                metric["ann_file"] = None  # None takes the dataset's annotations


def _replace_split_name(paths: Any, split: str) -> Any:
    if isinstance(paths, dict):
        return {key: _replace_split_name(value, split) for key, value in paths.items()}
    if not isinstance(paths, str):
        return paths
    return SPLIT_NAME.sub(lambda name: name[0] if name[0].startswith(split) else split, paths)


def detect_dataset_layouts(cfg: Config) -> None:
    for split in SPLITS:
        for dataset in list_datasets(cfg, split):
            apply_detected_layout(dataset)
