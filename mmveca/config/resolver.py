"""The resolver: it applies a command's flags to a config, and derives the dependent values."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope

from mmveca.config import checks, derived, reading, replacement, schedule, sizes
from mmveca.config.data_root import apply_data_root, set_data_root
from mmveca.config.flags import (
    Flags,
    add_overlay_hook,
    detect_dataset_layouts,
    disable_pretrained_and_ema,
    enable_amp,
    enable_lr_scaling,
    enable_native_inference,
    enable_tta,
    remove_mixing_from_evaluation,
    select_test_split,
    set_batch_size,
    set_checkpoint,
    set_compile,
    set_pretrained,
    set_resume,
)
from mmveca.config.image_size import set_image_size
from mmveca.config.overrides import ANY_KEY, preserve_overrides
from mmveca.config_tree import to_comparable
from mmveca.data.sets.object_limits import fill_object_limits
from mmveca.tasks import get_task

# The keys that determine a run's length, and so conflict with `--max-iters` and `--accumulate`.
RUN_LENGTH_PATTERN = r"\.max_iters|\.max_epochs|\.by_epoch|accumulative_counts|^train_cfg\.type"


def resolve(cfg: Config, flags: Flags | None = None) -> Config:
    """Return the copy of `cfg` that is printed, dumped and run. Resolving is idempotent."""
    cfg = copy.deepcopy(cfg)
    if flags is None:
        if vars(cfg).get("_resolved_snapshot") == to_comparable(cfg.to_dict()):
            return cfg
        flags = Flags()

    _resolve_inputs(cfg, flags)
    _resolve_model(cfg, flags)
    _resolve_evaluation(cfg, flags)
    _resolve_training(cfg, flags)

    if flags.has_data:
        replacement.replace_loading_transforms(cfg)
        replacement.replace_engine_types(cfg)
    get_task(cfg).replace_stock_types(cfg)
    checks.check_crop_sizes(cfg)
    checks.check_widths(cfg)

    cfg.resolved = True
    if flags.has_data:
        vars(cfg)["_resolved_snapshot"] = to_comparable(cfg.to_dict())
    return cfg


def apply_step(
    cfg: Config,
    cause: str,
    step: Callable[..., None],
    *args: Any,
    conflict_pattern: str | None = ANY_KEY,
) -> None:
    """Call `step(cfg, *args)` inside `preserve_overrides`.

    By default, a step that changes a value of `--cfg-options` raises `OptionError`. With
    `conflict_pattern=None`, that value takes precedence over the step's.
    """
    with preserve_overrides(cfg, cause, conflict_pattern):
        step(cfg, *args)


def apply_path_flags(cfg: Config, flags: Flags) -> None:
    """Apply the config's `data_root`, `--data-root` and `--pretrained`."""
    remove_mixing_from_evaluation(cfg)
    apply_step(cfg, "data_root", apply_data_root, conflict_pattern=None)
    if flags.data_root is not None:
        apply_step(
            cfg, "--data-root", set_data_root, flags.data_root, conflict_pattern="^data_root$"
        )
    if flags.pretrained is not None:
        apply_step(cfg, "--pretrained", set_pretrained, flags.pretrained)


def _resolve_inputs(cfg: Config, flags: Flags) -> None:
    """Determine the paths of the data and the weights, and check that they exist."""
    apply_path_flags(cfg, flags)
    sizes.fill_authors_checkpoint(cfg)
    if flags.split:
        apply_step(cfg, "--split", select_test_split, flags.split)
    if flags.resume:
        apply_step(cfg, "--resume", set_resume, flags.resume)
    if flags.checkpoint is not None:
        apply_step(cfg, "the checkpoint", set_checkpoint, flags.checkpoint)
        disable_pretrained_and_ema(cfg)
    checks.check_required_inputs(cfg, flags.required_inputs, flags.warn_if_missing)
    if flags.has_data:
        apply_step(cfg, "the dataset's layout", detect_dataset_layouts, conflict_pattern=None)


def _resolve_model(cfg: Config, flags: Flags) -> None:
    """Derive the model's classes, inputs and sizes from the data and the weights."""
    checkpoint = flags.checkpoint_content
    apply_step(cfg, "class_names", derived.fill_class_names, checkpoint, flags.has_data)
    derived.propagate_reduce_zero_label(cfg)
    derived.move_preprocessor_options(cfg)
    reading.fill_reading_options(cfg, checkpoint, flags.has_data)
    derived.fill_crop_sizes(cfg)
    with preserve_overrides(cfg, "the weights"):
        sizes.apply_weights_options(cfg, flags.checkpoint, checkpoint)
    sizes.apply_probe_cores(cfg, checkpoint)
    sizes.fill_sizes(cfg)
    sizes.fill_output_cls_token(cfg)
    fill_object_limits(cfg, checkpoint, flags.has_data)


def _resolve_evaluation(cfg: Config, flags: Flags) -> None:
    if flags.image_size is not None:
        apply_step(cfg, "--image-size", set_image_size, flags.image_size)
    if flags.native is not None:
        apply_step(cfg, "--native", enable_native_inference, flags.native)
    apply_step(cfg, "the model", get_task(cfg).complete_config, flags.has_data)
    apply_step(cfg, "native", derived.apply_native)
    if flags.tta:
        apply_step(cfg, "--tta", enable_tta)
    if flags.show_dir is not None:
        add_overlay_hook(cfg, flags.show_dir)


def _resolve_training(cfg: Config, flags: Flags) -> None:
    if flags.batch_size is not None:
        apply_step(cfg, "--batch-size", set_batch_size, flags.batch_size)
    if flags.amp:
        apply_step(cfg, "--amp", enable_amp, flags.checkpoint)
    if flags.compile is not None:
        flag_name = "--compile" if flags.compile else "--no-compile"
        apply_step(cfg, flag_name, set_compile, flags.compile)
    derived.fill_validation_precision(cfg)
    if flags.max_iters is not None:
        image_count = _count_training_images(cfg) if schedule.needs_epoch_length(cfg) else 0
        with preserve_overrides(cfg, "--max-iters", RUN_LENGTH_PATTERN):
            schedule.set_max_iters(cfg, flags.max_iters, image_count)
    if flags.auto_scale_lr:
        apply_step(cfg, "--auto-scale-lr", enable_lr_scaling)
    if flags.accumulate is not None:
        with preserve_overrides(cfg, "--accumulate", RUN_LENGTH_PATTERN):
            schedule.set_gradient_accumulation(cfg, flags.accumulate)
    schedule.fill_val_interval(cfg)


def _count_training_images(cfg: Config) -> int:
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
        return len(DATASETS.build(resolve(cfg).train_dataloader.dataset))


def format_config(cfg: Config) -> str:
    """Return the text that `--print-config` prints, and that a work directory stores."""
    cfg = copy.deepcopy(cfg)
    cfg.get("env_cfg", {}).pop("device", None)  # The device is specific to one launch.
    object.__setattr__(cfg, "_format_python_code", False)  # Formatting with yapf takes a second.
    return f"{cfg.dump()}\n"
