"""The contents of a training checkpoint, and the restoring of a runner's state from one."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import mmengine
from mmengine.dist import all_gather_object
from mmengine.runner import IterBasedTrainLoop, Runner

from mmveca.checkpoints.reading import Checkpoint, get_mmveca_metadata
from mmveca.checkpoints.writing import (
    convert_to_builtin_types,
    deserialize_histories,
    serialize_histories,
)
from mmveca.config.stored import describe_model
from mmveca.config_tree import Options
from mmveca.console import get_logger
from mmveca.engine.loops import ResumableIterLoop
from mmveca.errors import DivergedError, WeightsError
from mmveca.training_state import ACCUMULATION_KEY
from mmveca.weight_files.source import redact_local_path
from mmveca.wrappers import unwrap_model


def build_checkpoint(
    runner: Runner,
    filename: str,
    position: dict[str, int],
    *,
    save_optimizer: bool,
    save_schedulers: bool,
) -> Checkpoint:
    """Collect the runner's state, or raise `DivergedError` if a weight is not finite.

    Args:
        filename: The name that the checkpoint will have, for the error message.
        position: The `epoch` and `iter` at which a resumed run continues.
    """
    state_dict = unwrap_model(runner.model).state_dict()
    for key, tensor in state_dict.items():
        if not tensor.isfinite().all():
            raise DivergedError(
                f"{key} is not finite, so {filename} was not written. Lower "
                "optim_wrapper.optimizer.lr, then --resume from the last checkpoint."
            )
    checkpoint = dict(
        meta={**position, **_build_metadata(runner)},
        state_dict=state_dict,
        message_hub=serialize_histories(runner.message_hub.state_dict()),
    )
    if save_optimizer:
        checkpoint["optimizer"] = runner.optim_wrapper.state_dict()
    if save_schedulers and runner.param_schedulers:
        checkpoint["param_schedulers"] = [
            scheduler.state_dict() for scheduler in runner.param_schedulers
        ]
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    return checkpoint


def _build_metadata(runner: Runner) -> Options:
    """Return the keys of mmengine's `meta`, with mmveca's own under `mmveca`."""
    # A distiller's source model is its teacher.
    source_model = getattr(unwrap_model(runner.model), "source_model", None)
    metadata = describe_model(runner.cfg, runner.backbone, source_model)
    return dict(
        cfg=runner.message_hub.get_info("cfg") or runner.cfg.pretty_text,
        seed=runner.seed,
        experiment_name=runner.experiment_name,
        time=time.strftime("%Y%m%d_%H%M%S"),
        mmengine_version=mmengine.__version__,
        dataset_meta=getattr(runner.train_dataloader.dataset, "metainfo", {}),
        mmveca=dict(metadata, run=_describe_run(runner)),
    )


def _get_teacher_name(runner: Runner) -> str | None:
    return runner.cfg.get("model", {}).get("teacher")


def _describe_run(runner: Runner) -> Options:
    """Return the settings that give a step number and a learning rate their meaning."""
    steps_per_epoch = None
    if not isinstance(runner.train_loop, IterBasedTrainLoop | ResumableIterLoop):
        steps_per_epoch = len(runner.train_dataloader)
    wrapper_config = runner.cfg.get("optim_wrapper", {})
    schedule = dict(
        max_iters=runner.max_iters,
        schedulers=runner.cfg.get("param_scheduler"),
        optimizer=wrapper_config.get("optimizer"),
        paramwise=wrapper_config.get("paramwise_cfg"),
    )
    return dict(
        accumulation=runner.accumulation_steps,
        batch_size=runner.effective_batch_size,
        steps_per_epoch=steps_per_epoch,
        schedule=convert_to_builtin_types(schedule),
    )


def check_ranks_resume_together(checkpoint: Checkpoint | None) -> None:
    """Raise `WeightsError` on every rank unless all have the same `checkpoint`, or all None."""
    start = "no checkpoint"
    if checkpoint is not None:
        meta = checkpoint["meta"]
        start = f"step {meta['iter']} (saved {meta.get('time')})"
    starts = all_gather_object(start)
    if len(set(starts)) > 1:
        summary = "; ".join(
            f"rank {starts.index(start)} has {start}" for start in dict.fromkeys(starts)
        )
        raise WeightsError(
            f"The ranks would resume from different checkpoints: {summary}. Only rank 0 writes "
            "checkpoints, so put --work-dir on a file system that all nodes share, or copy rank "
            "0's latest checkpoint to every node and give --resume FILE."
        )


def restore_progress(runner: Runner, checkpoint: Checkpoint, source: str) -> None:
    """Restore the step, the message hub, the optimizer and the schedulers, but not the weights."""
    current_run = _describe_run(runner)
    saved_run = get_mmveca_metadata(checkpoint).get("run", current_run)
    _restore_position(runner, checkpoint["meta"], saved_run, current_run)
    _warn_if_teacher_changed(runner, checkpoint)
    _restore_message_hub(runner, checkpoint)

    wrapper = runner.optim_wrapper
    schedulers = runner.param_schedulers or []
    configured_groups = [dict(group) for group in wrapper.param_groups]  # Loading replaces them.
    try:
        wrapper.load_state_dict(checkpoint["optimizer"])
    except ValueError as error:
        raise WeightsError(
            f"The optimizer in {source} trained other parameters ({error}). Resume with the "
            "config in its work directory, or start a new run with --cfg-options load_from=FILE."
        ) from None

    if saved_run["schedule"] == current_run["schedule"]:
        scheduler_states = checkpoint.get("param_schedulers", [])
        for scheduler, state in zip(schedulers, scheduler_states, strict=True):
            scheduler.load_state_dict(state)
        return
    get_logger().warning(
        f"The schedule differs from the one in {source} ({saved_run['schedule']['max_iters']} "
        f"steps then, {runner.max_iters} now). The learning rates now follow the new schedule."
    )
    for group, settings in zip(wrapper.param_groups, configured_groups, strict=True):
        settings.pop("params", None)
        group.update(settings)
    _replay_schedulers(runner, schedulers)


def _restore_position(
    runner: Runner, meta: Options, saved_run: Options, current_run: Options
) -> None:
    """Set the loop's step and epoch, rescaled if the batch size or the accumulation changed."""
    step = meta["iter"]
    epoch = meta["epoch"]
    steps_per_epoch = current_run["steps_per_epoch"]
    if steps_per_epoch and saved_run["steps_per_epoch"]:
        step = step * steps_per_epoch // saved_run["steps_per_epoch"]
    else:
        step = step * current_run["accumulation"] // saved_run["accumulation"]
        epoch = step // steps_per_epoch if steps_per_epoch else 0
    if saved_run["batch_size"] != current_run["batch_size"]:
        get_logger().warning(
            f"The effective batch was {saved_run['batch_size']} and is now "
            f"{current_run['batch_size']}, so the order of samples differs from an uninterrupted "
            "run's."
        )
    runner.train_loop._iter = step
    runner.train_loop._epoch = epoch


def _warn_if_teacher_changed(runner: Runner, checkpoint: Checkpoint) -> None:
    saved_teacher = (get_mmveca_metadata(checkpoint).get("teacher") or {}).get("name")
    teacher = _get_teacher_name(runner)
    if saved_teacher and teacher and redact_local_path(saved_teacher) != redact_local_path(teacher):
        get_logger().warning(
            f"The run began with the teacher {saved_teacher}, and continues with {teacher}."
        )


def _restore_message_hub(runner: Runner, checkpoint: Checkpoint) -> None:
    hub_state = deserialize_histories(checkpoint["message_hub"])
    runtime_info = hub_state["runtime_info"]
    for key in ("cfg", ACCUMULATION_KEY):  # These describe the earlier launch.
        runtime_info.pop(key, None)
        hub_state["resumed_keys"].pop(key, None)
    # mmengine deletes the best checkpoint once it has a better one, even if another run owns it.
    own_directories = _list_checkpoint_directories(runner)
    for key, path in runtime_info.items():
        if key.startswith("best_ckpt") and Path(path).parent.resolve() not in own_directories:
            runtime_info[key] = str(Path(runner.work_dir, Path(path).name))
    runner.message_hub.load_state_dict(hub_state)


def _list_checkpoint_directories(runner: Runner) -> list[Path]:
    """Return the work directory, and the directory of the same name in each hook's `out_dir`."""
    work_dir = Path(runner.work_dir)
    directories = [work_dir.resolve()]
    for hook in runner.hooks:
        if getattr(hook, "out_dir", None):
            directories.append(Path(hook.out_dir, work_dir.name).resolve())
    return directories


def _replay_schedulers(runner: Runner, schedulers: list[Any]) -> None:
    """Step new schedulers up to the current step. Each derives its value from the previous one."""
    runner.optim_wrapper._global_step = 0  # Otherwise they warn that the optimizer has not stepped.
    step_schedulers = [scheduler for scheduler in schedulers if not scheduler.by_epoch]
    epoch_schedulers = [scheduler for scheduler in schedulers if scheduler.by_epoch]
    steps_per_epoch = len(runner.train_dataloader)
    for step in range(1, runner.iter + 1):
        for scheduler in step_schedulers:
            scheduler.step()
        if step % steps_per_epoch == 0 and step // steps_per_epoch <= runner.epoch:
            for scheduler in epoch_schedulers:
                scheduler.step()
