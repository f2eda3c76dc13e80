"""Estimating a run's duration from its first steps."""

from __future__ import annotations

import time

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmveca.profiling import synchronize_device

CPU_WARM_UP_STEPS = 1
ACCELERATOR_WARM_UP_STEPS = 30  # enough for compiling, cuDNN's search and capturing CUDA graphs
# The measurement ends at whichever of these limits comes first.
MAX_TIMED_STEPS = 100
MAX_TIMED_SECONDS = 30


class DurationEstimateHook(Hook):
    """Logs the expected training time once, from the mean time of the steps after a warm-up.

    mmengine's `eta` averages all steps, so compiling inflates it for a long time.
    """

    priority = "LOWEST"

    def before_train(self, runner: Runner) -> None:
        self._device: torch.device = next(runner.model.parameters()).device
        self._start_step = runner.iter + ACCELERATOR_WARM_UP_STEPS
        if self._device.type == "cpu":
            self._start_step = runner.iter + CPU_WARM_UP_STEPS
        self._start_time = 0.0
        self._has_logged = False

    def before_val(self, runner: Runner) -> None:
        """Restart the measurement after the next step, so that it includes no validation."""
        self._start_step = max(self._start_step, runner.iter + 1)

    def after_train_iter(self, runner: Runner, *_args: object, **_options: object) -> None:
        timed_steps = runner.iter + 1 - self._start_step
        remaining_steps = runner.max_iters - runner.iter - 1
        if self._has_logged or timed_steps < 0 or remaining_steps == 0:
            return
        if timed_steps == 0:
            synchronize_device(self._device)
            self._start_time = time.perf_counter()
        elif timed_steps >= MAX_TIMED_STEPS or self._get_elapsed_seconds() >= MAX_TIMED_SECONDS:
            synchronize_device(self._device)
            step_seconds = self._get_elapsed_seconds() / timed_steps
            runner.logger.info(
                f"Expected training time: {format_duration(step_seconds * remaining_steps)} for "
                f"the remaining {remaining_steps:,} iterations at {step_seconds:.3g} s, without "
                "validation."
            )
            self._has_logged = True

    def _get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time


def format_duration(seconds: float) -> str:
    """Format `seconds` in hours, or in minutes if it is under an hour."""
    if seconds < 3600:
        return f"{seconds / 60:.1f} minutes"
    return f"{seconds / 3600:,.1f} hours"
