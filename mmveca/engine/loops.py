"""Training loops that resume at any step, save on SIGTERM, and stop when the loss is not finite."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from mmengine.config import ConfigDict
from mmengine.dataset import InfiniteSampler
from mmengine.dist import all_reduce, barrier
from mmengine.hooks import CheckpointHook, EMAHook, Hook, LoggerHook
from mmengine.hooks.hook import DATA_BATCH
from mmengine.model import BaseModel
from mmengine.registry import HOOKS, LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, Runner
from mmengine.utils import apply_to
from torch import Tensor
from torch.utils.data import DataLoader

from mmveca.console import get_logger
from mmveca.engine.compiling import ModelCompiler, should_compile
from mmveca.engine.distributed import all_reduce_flags, broadcast_buffers, is_cpu_run
from mmveca.engine.hooks import SafeCheckpointHook
from mmveca.engine.termination import StopRequest, Terminated
from mmveca.engine.training_graphs import TrainingGraphs, should_use_graphs
from mmveca.engine.work_dir import get_resume_advice
from mmveca.errors import DataError, DivergedError
from mmveca.heartbeat import announce_stage, update_stage

MAX_UNCHECKED_STEPS = 1000  # between two checks of the losses, if no log line comes sooner
MAX_STEPS_BETWEEN_STOP_CHECKS = 50  # for SIGTERM, on several GPUs
LOADER_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class ResumableBatchSampler:
    """A batch sampler that skips the first `skip_count` batches of indices, and reads no file."""

    def __init__(self, batch_sampler: Any) -> None:
        self.batch_sampler = batch_sampler
        self.sampler = getattr(batch_sampler, "sampler", batch_sampler)
        self.skip_count = 0

    def __iter__(self) -> Iterator[list[int]]:
        yield from islice(self.batch_sampler, self.skip_count, None)

    def __len__(self) -> int:
        return len(self.batch_sampler)


@LOOPS.register_module()
class ResumableEpochLoop(EpochBasedTrainLoop):
    """A replacement for `EpochBasedTrainLoop`, with the same options."""

    by_epoch = True
    dataloader: Any

    def __init__(self, runner: Runner, dataloader: ConfigDict, **options: object) -> None:
        super().__init__(runner, dataloader, **options)
        loader = self.dataloader
        if len(loader) == 0:
            raise DataError(
                f"The {len(loader.dataset)} training images do not fill one batch on each device. "
                "Lower train_dataloader.batch_size."
            )
        self.batch_sampler = ResumableBatchSampler(loader.batch_sampler)
        settings = {name: getattr(loader, name) for name in LOADER_OPTIONS}
        self.dataloader = DataLoader(loader.dataset, batch_sampler=self.batch_sampler, **settings)
        self.stop_request = StopRequest()
        self.compiler: ModelCompiler | None = None
        self.graphs: TrainingGraphs | None = None
        self._unchecked_losses: list[Tensor] = []
        self._last_loss_step = 0
        self._is_stopping = False

    def run(self) -> BaseModel:
        with self.stop_request:
            self.runner.call_hook("before_train")
            self._enable_acceleration()
            try:
                with announce_stage("Training"):
                    self._train()
            finally:
                self._pause_acceleration()
            self.check_losses()
            broadcast_buffers(self.runner.model)
            self.runner.call_hook("after_train")
        return self.runner.model

    def _enable_acceleration(self) -> None:
        """Enable compilation and CUDA graphs, where the config and the run's length allow."""
        runner = self.runner
        model = runner.model.train()
        remaining_steps = self._max_iters - self._iter
        if should_compile(runner.cfg, next(model.parameters()).device, remaining_steps):
            options = runner.cfg.get("compile")
            self.compiler = ModelCompiler(model, options if isinstance(options, dict) else {})
            self.compiler.enable()
        if should_use_graphs(runner.cfg, model, runner.optim_wrapper, remaining_steps):
            self.graphs = TrainingGraphs(model)

    def _pause_acceleration(self) -> None:
        """Return to eager execution: validation has many input shapes, and needs the memory."""
        if self.compiler:
            self.compiler.disable()
        if self.graphs:
            self.graphs.release()

    def _train(self) -> None:
        if self._iter == self._epoch * len(self.dataloader):
            self._validate_if_due(self._epoch, self._max_epochs)
        while self._epoch < self._max_epochs and not self.stop_training:
            self.runner.call_hook("before_train_epoch")
            self.runner.model.train()
            first_index = self._iter - self._epoch * len(self.dataloader)
            self.batch_sampler.skip_count = first_index
            for index, batch in enumerate(self.dataloader, start=first_index):
                self.run_iter(index, batch)
            self.runner.call_hook("after_train_epoch")
            self._epoch += 1
            self._validate_if_due(self._epoch, self._max_epochs)

    def run_iter(self, idx: int, data_batch: DATA_BATCH) -> None:
        """Train on one batch. After SIGTERM, save a checkpoint and raise `Terminated`."""
        runner = self.runner
        update_stage(f"Training step {self._iter + 1} of {self._max_iters}")
        runner.call_hook("before_train_iter", batch_idx=idx, data_batch=data_batch)
        run_step = self.graphs.run_step if self.graphs else runner.model.train_step
        outputs = run_step(data_batch, optim_wrapper=runner.optim_wrapper)
        outputs = apply_to(outputs, torch.is_tensor, Tensor.detach)
        self._unchecked_losses.append(outputs["loss"].reshape(()))
        self._last_loss_step = self._iter + 1
        is_log_step = (idx + 1) % self._log_interval == 0 or idx + 1 == len(self.dataloader)
        if is_log_step or self._is_checkpoint_due():
            self.check_losses()
        # An all-reduce synchronizes the GPUs, so with several it does not run at every step.
        is_reduce_cheap = runner.world_size == 1 or is_cpu_run()
        if is_reduce_cheap or is_log_step or (idx + 1) % MAX_STEPS_BETWEEN_STOP_CHECKS == 0:
            (self._is_stopping,) = all_reduce_flags(self.stop_request.is_pending)
        runner.call_hook("after_train_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs)
        self._iter += 1
        # A checkpoint cannot hold a partially accumulated gradient.
        if self._is_stopping and runner.optim_wrapper.should_update():
            self.save_and_exit()

    def _is_checkpoint_due(self) -> bool:
        """Return whether a hook saves after this step. It may first delete an older checkpoint."""
        if self._iter + 1 == self._max_iters:
            return True
        return any(
            hook.every_n_train_iters(self.runner, hook.interval, hook.save_begin)
            for hook in self.runner.hooks
            if isinstance(hook, CheckpointHook) and not hook.by_epoch
        )

    @cached_property
    def _log_interval(self) -> int:
        intervals = [hook.interval for hook in self.runner.hooks if isinstance(hook, LoggerHook)]
        return min([*intervals, MAX_UNCHECKED_STEPS])

    def check_losses(self, *, on_all_ranks: bool = True) -> None:
        """Raise `DivergedError` if a loss since the last check is not finite.

        This waits for the device. With `on_all_ranks`, every rank must call it.
        """
        if not self._unchecked_losses:
            return
        is_finite = torch.stack(self._unchecked_losses).isfinite().int()
        if on_all_ranks:
            all_reduce(is_finite, op="min")
            self._unchecked_losses.clear()
        flags = is_finite.tolist()
        if not all(flags):
            step = self._last_loss_step - len(flags) + 1 + flags.index(0)
            raise DivergedError(
                f"The loss is not finite at step {step}, so the run stopped. Its checkpoints are "
                "unchanged. Lower optim_wrapper.optimizer.lr or set "
                "optim_wrapper.clip_grad.max_norm, then --resume."
            )

    def save_and_exit(self) -> None:
        """Save a checkpoint and raise `Terminated`. Every rank must call this."""
        self.check_losses()
        save_current_step(self.runner)
        advice = get_resume_advice(self.runner)
        self.runner.logger.info(f"Stopped by SIGTERM at step {self._iter}. {advice}")
        raise Terminated

    def _validate_if_due(self, completed: int, total: int) -> None:
        """Validate if that is due after `completed` of `total` epochs or steps.

        A resumed run calls this first, because SIGTERM may have interrupted the validation.
        """
        milestone_count = sum(begin <= completed + 1 for begin in self.dynamic_milestones)
        self.val_interval = self.dynamic_intervals[milestone_count - 1]
        if self.runner.val_loop is None or completed < max(self.val_begin, 1):
            return
        if completed % self.val_interval != 0 and completed != total:
            return
        self.check_losses()
        broadcast_buffers(self.runner.model)
        self._pause_acceleration()
        self.runner.val_loop.run()
        self.runner.model.train()
        if self.compiler:
            self.compiler.enable()


@LOOPS.register_module()
class ResumableIterLoop(ResumableEpochLoop):
    """A replacement for `IterBasedTrainLoop`, with the same options."""

    by_epoch = False

    def __init__(
        self,
        runner: Runner,
        dataloader: ConfigDict,
        max_iters: int,
        val_interval: int = 1000,
        **options: object,
    ) -> None:
        super().__init__(runner, dataloader, max_epochs=1, val_interval=val_interval, **options)
        self._max_iters = max_iters

    def _train(self) -> None:
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        self._validate_if_due(self._iter, self._max_iters)
        batches = self._generate_batches()
        while self._iter < self._max_iters and not self.stop_training:
            self.run_iter(self._iter, next(batches))
            self._validate_if_due(self._iter, self._max_iters)
        self.runner.call_hook("after_train_epoch")

    def _generate_batches(self) -> Iterator[DATA_BATCH]:
        """Yield batches indefinitely, starting with the one for the current step."""
        sampler = self.batch_sampler.sampler
        while True:
            skip_count = self._iter
            if not isinstance(sampler, InfiniteSampler):
                epoch, skip_count = divmod(self._iter, len(self.dataloader))
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            self.batch_sampler.skip_count = skip_count
            yield from self.dataloader


def warn_if_not_resumable(loop: BaseLoop) -> None:
    if not isinstance(loop, ResumableEpochLoop):
        get_logger().warning(
            f"{type(loop).__name__} is not a resumable loop, so SIGTERM saves no checkpoint, and "
            "resuming works as in mmengine. To change that, derive it from "
            "mmveca.ResumableEpochLoop or ResumableIterLoop."
        )


def save_current_step(runner: Runner) -> None:
    """Save a checkpoint between two steps. Every rank must call this."""
    hooks = [hook for hook in runner.hooks if isinstance(hook, SafeCheckpointHook)]
    if hooks:
        hooks[0].save_current_step(runner)
    else:
        meta = dict(epoch=runner.epoch, iter=runner.iter)
        runner.save_checkpoint(runner.work_dir, f"iter_{runner.iter}.pth", meta=meta)
    barrier()  # A launcher kills every rank as soon as the first one exits.


@HOOKS.register_module()
class StopDuringValidation(Hook):
    """A hook that handles SIGTERM during validation, which can exceed a scheduler's timeout."""

    priority = "HIGHEST"

    def before_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: DATA_BATCH = None
    ) -> None:
        if not isinstance(runner._train_loop, ResumableEpochLoop):
            return
        if not getattr(runner.val_dataloader.sampler, "round_up", True):
            return  # The ranks have different numbers of batches, so an all-reduce would hang.
        (is_stopping,) = all_reduce_flags(runner.train_loop.stop_request.is_pending)
        if not is_stopping:
            return
        for hook in runner.hooks:
            if isinstance(hook, EMAHook) and getattr(hook, "evaluate_on_ema", True):
                hook._swap_ema_parameters()  # This restores the weights that are being trained.
        runner.train_loop.save_and_exit()
