"""The checks of a run's model, batch size, schedule and classes, before its first step."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.runner import Runner
from torch import nn

from mmveca.checkpoints.reading import Checkpoint, get_trained_classes, read_checkpoint
from mmveca.config.schedule import check_schedule_units, is_iteration_based
from mmveca.config_tree import get_type_name, iter_nested_dicts
from mmveca.console import get_logger
from mmveca.data.labels.colors import check_palettes
from mmveca.data.sets.check import get_leaf_datasets, warn_if_images_duplicated
from mmveca.engine.feature_strides import check_feature_strides
from mmveca.errors import DataError, OptionError, WeightsError, format_truncated_list
from mmveca.nn import VECANetwork
from mmveca.tasks import get_task
from mmveca.wrappers import list_training_batch_norms, unwrap_model


def check_training(runner: Runner) -> None:
    """Raise a `UserError` if the run cannot train correctly, and log its main settings."""
    model = unwrap_model(runner.model)
    _check_pretrained_files(runner.cfg)
    _check_batch_norm(runner)
    check_feature_strides(model)
    get_task(runner.cfg).check_training(model)
    _check_schedule(runner)
    dataset = runner.train_dataloader.dataset
    check_class_count(runner.cfg, dataset)
    if runner.val_loop is not None:
        check_splits_match(dataset, runner.val_dataloader.dataset)
    _log_batch_size(runner)
    _log_band_statistics(runner.cfg)
    _log_core_counts(runner)


def check_testing(runner: Runner) -> None:
    """Raise a `UserError` if the model cannot be evaluated on the test set."""
    try:
        check_feature_strides(unwrap_model(runner.model))
    except OptionError as error:
        # An earlier release may have trained this model, and its score is still valid.
        get_logger().warning(f"{error} Then train it again.")
    check_class_count(runner.cfg, runner.test_dataloader.dataset)


def _check_pretrained_files(cfg: Config) -> None:
    """Open the pretrained files of modules other than VECA with the restricted unpickler.

    Before torch 2.6, mmengine unpickles them without restrictions, so unsafe ones must fail first.
    """
    if torch.__version__ >= "2.6":
        return
    for module_config in iter_nested_dicts(cfg.get("model")):
        if get_type_name(module_config) == "VECA":
            continue
        for init_config in iter_nested_dicts(module_config.get("init_cfg")):
            if Path(init_config.get("checkpoint") or "").is_file():
                read_checkpoint(init_config["checkpoint"])


def _check_batch_norm(runner: Runner) -> None:
    norms = list_training_batch_norms(unwrap_model(runner.model))
    is_synced = runner.world_size > 1 and all(isinstance(norm, nn.SyncBatchNorm) for norm in norms)
    if norms and runner.device_batch_size == 1 and not is_synced:
        raise OptionError(
            "BatchNorm cannot train with a batch size of 1, even with gradient accumulation. Set "
            "--batch-size or train_dataloader.batch_size to 2 or more, or use several GPUs, whose "
            "batches SyncBN combines."
        )


def _check_schedule(runner: Runner) -> None:
    check_schedule_units(runner.cfg)
    schedulers = runner.cfg.get("param_scheduler") or []
    if not isinstance(schedulers, list):
        schedulers = [schedulers]
    advice = "--max-iters N changes a run's length and rescales its schedule."
    for scheduler in schedulers:
        if not scheduler.get("by_epoch", True):
            length = runner.max_iters
            unit = "step"
        elif is_iteration_based(runner.cfg):
            continue  # It counts validations or passes over the data, and `max_epochs` is 1.
        else:
            length = runner.max_epochs
            unit = "epoch"
        name = get_type_name(scheduler)
        if "end" not in scheduler and scheduler.get("begin", 0) >= length:
            raise OptionError(
                f"{name} begins at {unit} {scheduler['begin']}, but the run ends at {length}. "
                f"{advice}"
            )
        if scheduler.get("end", length) > length:
            get_logger().warning(f"The run ends at {unit} {length}, before {name} does. {advice}")


def _log_batch_size(runner: Runner) -> None:
    """Log the effective batch size, as a warning if it differs from the recipe's."""
    logger = get_logger()
    batch_size = runner.effective_batch_size
    recipe_size = runner.cfg.get("recipe", {}).get("batch_size")
    summary = (
        f"Effective batch {batch_size}: {runner.world_size} device(s) x {runner.device_batch_size} "
        f"images x {runner.accumulation_steps} accumulated."
    )
    if recipe_size is None:
        logger.info(summary)
    elif recipe_size == batch_size:
        logger.info(f"{summary} That is the recipe's.")
    elif (runner.auto_scale_lr or {}).get("enable"):
        logger.info(f"{summary} The recipe's is {recipe_size}, and the learning rate is scaled.")
    else:
        warning = f"{summary} The recipe's is {recipe_size}, so scores will differ."
        if batch_size < recipe_size:
            warning += " Add --batch-size auto to keep the recipe."
        logger.warning(warning)
    if runner.accumulation_steps > 1:
        logger.info(
            "Gradient accumulation does not apply to BatchNorm statistics, which come from a "
            "single forward pass."
        )


def _log_band_statistics(cfg: Config) -> None:
    stats = cfg.get("band_stats")
    if not stats:
        return
    for band, mean, std in zip(stats["bands"], stats["mean"], stats["std"], strict=True):
        get_logger().info(f"Band {band}: mean {mean:.6g}, standard deviation {std:.6g}.")


def _log_core_counts(runner: Runner) -> None:
    backbone = runner.backbone
    if isinstance(backbone, VECANetwork) and backbone.frozen_stages < backbone.num_layers:
        get_logger().info(
            f"Each step samples its core count from {backbone.budget.budgets}, with weights "
            f"{backbone.budget.weights}. Validation uses {backbone.active_cores}."
        )


def get_class_names(dataset: BaseDataset) -> list[str]:
    """Return the class names in `dataset`'s metainfo, or an empty list."""
    return list(getattr(dataset, "metainfo", {}).get("classes") or ())


def check_same_classes(checkpoint: Checkpoint, source: str, classes: Sequence[str] | None) -> None:
    """Raise `WeightsError` if `checkpoint`, read from `source`, was trained on other classes."""
    trained_classes = get_trained_classes(checkpoint)
    if trained_classes and classes and trained_classes != list(classes):
        raise WeightsError(
            f"{source} was trained on the classes {format_truncated_list(trained_classes)}, and "
            f"this config has {format_truncated_list(classes)}. Use the config in the run's work "
            "directory."
        )


def check_splits_match(train_set: BaseDataset, val_set: BaseDataset) -> None:
    """Raise `DataError` unless both datasets label alike, and warn if they share images."""
    train_classes = get_class_names(train_set)
    val_classes = get_class_names(val_set)
    if train_classes != val_classes:
        difference = format_truncated_list(sorted(set(train_classes) ^ set(val_classes)))
        raise DataError(
            "The training and validation sets differ in their classes "
            f"({difference or 'same names, another order'}). Give both the same classes."
        )
    datasets = [*get_leaf_datasets(train_set), *get_leaf_datasets(val_set)]
    if len({getattr(dataset, "reduce_zero_label", None) for dataset in datasets}) > 1:
        raise DataError(
            "reduce_zero_label differs between the training and the validation set, so their "
            "labels are offset by one. Give both the same value."
        )
    palettes = [getattr(dataset, "path_by_palette_entry", {}) for dataset in datasets]
    check_palettes(ChainMap(*palettes))
    if val_set is not train_set:
        warn_if_images_duplicated(train_set, val_set)


def check_class_count(cfg: Config, dataset: BaseDataset) -> None:
    """Raise `OptionError` if a head has too few classes for `dataset`, and warn of too many."""
    class_count = len(get_class_names(dataset))
    if not class_count or not get_task(cfg).has_classes:
        return
    for head in iter_nested_dicts(cfg.get("model", {})):
        num_classes = head.get("num_classes")
        if num_classes in (None, class_count) or "RPN" in get_type_name(head):
            continue
        message = (
            f"{get_type_name(head)} has num_classes={num_classes}, and the dataset has "
            f"{class_count} classes."
        )
        if num_classes < class_count:
            raise OptionError(f"{message} Set class_names, which sets num_classes in every head.")
        get_logger().warning(f"{message} The other outputs stay unused.")
