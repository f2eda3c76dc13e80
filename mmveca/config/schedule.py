"""Changes to a run's length, and to every setting that is counted in iterations or epochs.

An iteration is one forward and backward pass. With gradient accumulation, an optimizer step
takes several iterations.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from mmengine.config import Config, ConfigDict
from mmengine.dist import get_world_size

from mmveca.config_tree import get_nested_value, get_type_name
from mmveca.errors import OptionError
from mmveca.option_checks import validate_integer

MIN_SCHEDULER_ITERS = 2  # Over a single iteration, mmengine's LinearLR stays at its start factor.
DEFAULT_EMA_MOMENTUM = 2e-4  # as in mmengine
MAX_EMA_MOMENTUM = 0.5
DEFAULT_LOG_INTERVAL = 10  # as in mmengine
MIN_LOG_LINES = 20  # in a run that `--max-iters` shortens
EPOCH_LOOP_TYPES = ("", "EpochBasedTrainLoop", "ResumableEpochLoop")  # "" is `by_epoch=True`


def is_epoch_based(cfg: Config) -> bool:
    return "max_epochs" in cfg.train_cfg


def is_iteration_based(cfg: Config) -> bool:
    return get_nested_value(cfg, ("train_cfg", "max_iters")) is not None


def needs_epoch_length(cfg: Config) -> bool:
    """Return whether `set_max_iters` needs the number of training images."""
    return is_epoch_based(cfg) and not cfg.get("recipe", {}).get("steps_per_epoch")


def check_schedule_units(cfg: Config) -> None:
    """Raise `OptionError` for an epoch-based scheduler or checkpoint hook in an iteration loop."""
    if not is_iteration_based(cfg):
        return
    for index, scheduler in enumerate(_list_schedulers(cfg)):
        if "type" not in scheduler or not scheduler.get("by_epoch", True):
            continue
        cause = f"param_scheduler.{index} ({get_type_name(scheduler)}) has by_epoch=True"
        if not _is_plateau_scheduler(scheduler) and not scheduler.get("convert_to_iter_based"):
            raise OptionError(
                f"{cause}, which is its default, but train_cfg counts steps, so it would never "
                "step. Set by_epoch=False and give its lengths in steps. To keep lengths in "
                "epochs, set convert_to_iter_based=True and its end."
            )
        if "end" not in scheduler:
            unit = "validations" if _is_plateau_scheduler(scheduler) else "epochs"
            raise OptionError(
                f"{cause} and no end, and train_cfg counts steps, so it would end at 1. Set its "
                f"end, in {unit}."
            )
    checkpoint_hook = _get_default_hook(cfg, "checkpoint")
    if checkpoint_hook.get("by_epoch", True) and checkpoint_hook.get("interval", 1) > 1:
        raise OptionError(
            "default_hooks.checkpoint has by_epoch=True, which is its default, but train_cfg "
            "counts steps, so its interval would never elapse. Set by_epoch=False there."
        )


def set_max_iters(cfg: Config, step_count: int, image_count: int) -> None:
    """Set the run's length to `step_count` optimizer steps, and rescale its schedulers.

    The validation and checkpoint intervals do not change. `image_count` is the size of the
    training set, and is used only if `needs_epoch_length(cfg)`.
    """
    new_iters = validate_integer("--max-iters", step_count) * _get_accumulation(cfg)
    if is_epoch_based(cfg):
        _convert_to_iteration_loop(cfg, image_count)
    old_iters = cfg.train_cfg.max_iters

    def rescale_iteration(iteration: float) -> int:
        if not iteration:
            return 0
        return min(new_iters, max(round(iteration * new_iters / old_iters), MIN_SCHEDULER_ITERS))

    def rescale_epoch(epoch: float) -> float:
        return epoch * new_iters / old_iters  # `convert_to_iter_based` accepts fractional epochs.

    schedulers = []
    for scheduler in _list_schedulers(cfg):
        if _is_plateau_scheduler(scheduler):
            schedulers.append(scheduler)
        elif scheduler.get("by_epoch", True):
            schedulers.append(_rescale_scheduler(scheduler, rescale_epoch))
        else:
            scheduler = _rescale_scheduler(scheduler, rescale_iteration)
            duration = scheduler.get("end", new_iters) - scheduler.get("begin", 0)
            if duration >= MIN_SCHEDULER_ITERS:
                schedulers.append(_extend_one_cycle_warmup(scheduler, duration))
    cfg.param_scheduler = schedulers or None

    cfg.train_cfg.max_iters = new_iters
    if "val_begin" in cfg.train_cfg:
        cfg.train_cfg.val_begin = rescale_iteration(cfg.train_cfg.val_begin)
    # With the original momentum, a short run's average would stay near the initial weights.
    for hook in _list_ema_hooks(cfg):
        momentum = hook.get("momentum", DEFAULT_EMA_MOMENTUM) * (old_iters / new_iters)
        hook["momentum"] = min(momentum, MAX_EMA_MOMENTUM)
    logger_hook = _get_default_hook(cfg, "logger")
    if logger_hook:
        interval = logger_hook.get("interval", DEFAULT_LOG_INTERVAL)
        logger_hook["interval"] = min(interval, max(new_iters // MIN_LOG_LINES, 1))


def fill_val_interval(cfg: Config) -> None:
    """Derive a `val_interval` of None from `min_validations`, capped at `recipe.val_interval`."""
    loop = cfg.get("train_cfg") or {}
    if loop.get("val_interval", 1) is not None:
        return
    if is_epoch_based(cfg):
        loop["val_interval"] = 1
        return
    validation_count = validate_integer("min_validations", cfg.get("min_validations") or 1)
    accumulation = _get_accumulation(cfg)
    interval_steps = math.ceil(loop["max_iters"] / accumulation / validation_count)
    max_interval_steps = cfg.get("recipe", {}).get("val_interval", interval_steps)
    loop["val_interval"] = min(interval_steps, max_interval_steps) * accumulation


def set_gradient_accumulation(cfg: Config, count: int | None = None) -> None:
    """Accumulate gradients over `count` iterations, and keep the number of optimizer steps.

    A `count` of 0 or None selects the count that gives the recipe's batch size.
    """
    if count and count == cfg.get("accumulated"):  # `cfg` is a dump of a run with the same flag.
        return
    count = validate_integer("--accumulate", count or _compute_recipe_accumulation(cfg))
    if cfg.get("auto_scale_lr", {}).get("enable"):
        raise OptionError(
            "--accumulate and auto_scale_lr both compensate for a small batch. Use one."
        )
    cfg.optim_wrapper.accumulative_counts = _get_accumulation(cfg) * count
    cfg.accumulated = cfg.get("accumulated", 1) * count

    schedulers = []
    for scheduler in _list_schedulers(cfg):
        if not scheduler.get("by_epoch", True):
            scheduler = _rescale_scheduler(scheduler, lambda iteration: iteration * count)
        schedulers.append(scheduler)
    cfg.param_scheduler = schedulers or None
    if not is_epoch_based(cfg):
        _scale_validation_schedule(cfg.train_cfg, count)
        cfg.train_cfg.max_iters *= count
    checkpoint_hook = _get_default_hook(cfg, "checkpoint")
    if not checkpoint_hook.get("by_epoch", True) and "interval" in checkpoint_hook:
        checkpoint_hook["interval"] *= count
    for hook in _list_ema_hooks(cfg):
        hook["interval"] = hook.get("interval", 1) * count


def _compute_recipe_accumulation(cfg: Config) -> int:
    """Return the factor between the recipe's batch size and the current effective batch size."""
    recipe_batch_size = cfg.get("recipe", {}).get("batch_size")
    if recipe_batch_size is None:
        raise OptionError("This config has no recipe.batch_size. Give a count: --accumulate N.")
    batch_size = cfg.train_dataloader.batch_size * get_world_size() * _get_accumulation(cfg)
    if recipe_batch_size % batch_size:
        raise OptionError(
            f"recipe.batch_size={recipe_batch_size} is not a multiple of the {batch_size} images "
            "per step on these devices. Change --batch-size, or give --accumulate N."
        )
    return recipe_batch_size // batch_size


def _get_accumulation(cfg: Config) -> int:
    return cfg.optim_wrapper.get("accumulative_counts", 1)


def _get_default_hook(cfg: Config, name: str) -> ConfigDict:
    return get_nested_value(cfg, ("default_hooks", name)) or {}


def _list_ema_hooks(cfg: Config) -> list[ConfigDict]:
    return [hook for hook in cfg.get("custom_hooks") or () if get_type_name(hook) == "EMAHook"]


def _list_schedulers(cfg: Config) -> list[ConfigDict]:
    schedulers = cfg.get("param_scheduler") or []
    if isinstance(schedulers, list | tuple):
        return list(schedulers)
    return [schedulers]


def _is_plateau_scheduler(scheduler: ConfigDict) -> bool:
    """Return whether `scheduler` steps once per validation."""
    return get_type_name(scheduler).startswith("ReduceOnPlateau")


def _extend_one_cycle_warmup(scheduler: ConfigDict, duration: int) -> ConfigDict:
    """Lengthen a one-cycle warm-up of exactly one iteration, on which mmengine divides by zero."""
    total_steps = scheduler.get("total_steps") or duration
    if scheduler.get("pct_start", 0) * total_steps == 1:
        return {**scheduler, "pct_start": MIN_SCHEDULER_ITERS / total_steps}
    return scheduler


def _rescale_scheduler(scheduler: ConfigDict, rescale: Callable[[float], float]) -> ConfigDict:
    """Return a copy of `scheduler` with `rescale` applied to each boundary and duration."""
    scheduler = dict(scheduler)
    for key in ("begin", "end", "T_max", "step_size", "total_steps"):
        if scheduler.get(key):
            scheduler[key] = rescale(scheduler[key])
    for key in ("milestones", "periods"):
        if key in scheduler:
            scheduler[key] = [rescale(value) for value in scheduler[key]]
    return scheduler


def _scale_validation_schedule(loop: ConfigDict, factor: int) -> None:
    for key in ("val_interval", "val_begin"):
        if loop.get(key):
            loop[key] *= factor
    if loop.get("dynamic_intervals"):
        loop["dynamic_intervals"] = [
            (begin * factor, interval * factor) for begin, interval in loop["dynamic_intervals"]
        ]


def _convert_to_iteration_loop(cfg: Config, image_count: int) -> None:
    """Express an epoch-based loop, its schedulers and its hooks in iterations."""
    loop_type = get_type_name(cfg.train_cfg)
    if loop_type not in EPOCH_LOOP_TYPES:
        raise OptionError(
            f"--max-iters would have to replace {loop_type}, which counts epochs. Set "
            "train_cfg.max_epochs and the schedulers' ends instead."
        )
    batch_size = cfg.train_dataloader.batch_size * get_world_size()
    epoch_iters = cfg.get("recipe", {}).get("steps_per_epoch") or math.ceil(
        image_count / batch_size
    )

    schedulers = []
    for scheduler in _list_schedulers(cfg):
        if _is_plateau_scheduler(scheduler):
            scheduler = {"end": cfg.train_cfg.max_epochs, **scheduler}
        elif scheduler.get("by_epoch", True):
            scheduler = _rescale_scheduler(scheduler, lambda epoch: round(epoch * epoch_iters))
            scheduler["by_epoch"] = False
        scheduler.pop("convert_to_iter_based", None)
        schedulers.append(scheduler)
    cfg.param_scheduler = schedulers

    loop = {"val_interval": 1, **cfg.train_cfg, "type": "IterBasedTrainLoop"}
    loop.pop("by_epoch", None)
    loop["max_iters"] = loop.pop("max_epochs") * epoch_iters
    _scale_validation_schedule(loop, epoch_iters)
    cfg.train_cfg = loop

    hooks = cfg.setdefault("default_hooks", {})
    checkpoint_hook = hooks.setdefault("checkpoint", dict(type="CheckpointHook", interval=1))
    if checkpoint_hook and checkpoint_hook.get("by_epoch", True):
        checkpoint_hook["by_epoch"] = False
        if "interval" in checkpoint_hook:
            checkpoint_hook["interval"] *= epoch_iters
    if hooks.get("logger"):
        hooks["logger"]["log_metric_by_epoch"] = False
    cfg.log_processor = {**cfg.get("log_processor", {}), "by_epoch": False}
