"""Choosing the step count from a time limit, and adjusting it as the speed of training changes."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from mmveca.config.plan_settings import WARMUP_DIVISOR
from mmveca.fitting.plan import CHECKPOINT_COUNT

MIN_STEPS = 20  # A run takes this many steps even if it then misses its deadline.
MIN_REMAINING_STEPS = 2
ADJUSTMENT_COUNT = 20
MAX_FEATURE_FRACTION = 1 / 3  # of the time limit, for caching features
TIMED_REPEATS = 3  # The first call allocates memory and selects kernels.
# Even on an idle machine, later steps can take only this fraction of the timed step.
STEADY_STATE_RATIO = 0.75


class Timing(NamedTuple):
    """The measured durations of a plan's stages.

    Attributes:
        startup_seconds: For building the runner. It also estimates the time to save the model.
        validation_seconds: For predicting all validation images.
        preparation_seconds: For other work before the first step, such as caching features.
    """

    startup_seconds: float
    step_seconds: float
    validation_seconds: float
    preparation_seconds: float = 0.0

    def estimate_finish_seconds(self, current_step_seconds: float) -> float:
        """Return the seconds to validate and save, given the current duration of a step.

        If steps are much faster than the timed one, the machine was busy during the measurement,
        so the estimate shrinks in proportion.
        """
        ratio = current_step_seconds / (STEADY_STATE_RATIO * self.step_seconds)
        return (self.validation_seconds + self.startup_seconds) * min(ratio, 1)

    def estimate_step_count(self, available_seconds: float) -> int:
        """Return how many steps a whole run of `available_seconds` takes. It can be negative."""
        overhead_seconds = (
            self.startup_seconds
            + self.preparation_seconds
            + self.estimate_finish_seconds(self.step_seconds)
        )
        return int((available_seconds - overhead_seconds) // self.step_seconds)

    def estimate_run_seconds(self, step_count: int, image_ratio: float) -> float:
        """Return the duration of a run that prepares `image_ratio` times as many images."""
        preparation_seconds = image_ratio * self.preparation_seconds
        other_seconds = (
            self.startup_seconds
            + step_count * self.step_seconds
            + self.estimate_finish_seconds(self.step_seconds)
        )
        return max(preparation_seconds + other_seconds, preparation_seconds / MAX_FEATURE_FRACTION)


def measure_seconds(function: Callable[[], torch.Tensor]) -> float:
    """Return the shortest duration of several calls of `function`, which returns a scalar."""
    durations = []
    for _ in range(TIMED_REPEATS):
        start_time = time.monotonic()
        function().item()  # This synchronizes with a GPU.
        durations.append(time.monotonic() - start_time)
    return min(durations)


class TimeBudgetHook(Hook):
    """Moves the last step, and the end of the learning rate's decay, to meet a deadline.

    Args:
        deadline: When the last validation should end, on the clock of `time.monotonic`.
        on_change: Called with the runner after its `max_iters` was set.
        max_steps: The run ends early rather than exceed this step count.
    """

    priority = "HIGHEST"  # Other hooks check whether the current step is the last.

    def __init__(
        self,
        deadline: float,
        timing: Timing,
        on_change: Callable[[Runner], None],
        max_steps: int = sys.maxsize,
    ) -> None:
        self.deadline = deadline
        self.timing = timing
        self.on_change = on_change
        self.max_steps = max_steps
        # The speed is measured over intervals. The first starts after the first step, which is
        # slower than the others.
        self._interval_seconds: float | None = None
        self._interval_start_time = 0.0
        self._interval_start_step = 0

    def after_val(self, runner: Runner) -> None:
        """Exclude the validation's duration from the measured speed."""
        self._start_interval(time.monotonic(), runner.iter)

    def after_train_iter(self, runner: Runner, *_args: object, **_kwargs: object) -> None:
        now = time.monotonic()
        finished_steps = runner.iter + 1
        if self._interval_seconds is None:
            self._interval_seconds = (self.deadline - now) / ADJUSTMENT_COUNT
            self._start_interval(now, finished_steps)
            return
        if finished_steps >= runner.max_iters - 1:
            return  # The learning rate has reached zero, and the scheduler cannot raise it again.

        elapsed_seconds = now - self._interval_start_time
        elapsed_steps = finished_steps - self._interval_start_step
        # A run that is much faster than planned could otherwise end within one interval.
        has_many_steps = elapsed_steps >= runner.max_iters / 4
        if elapsed_seconds < self._interval_seconds and not has_many_steps:
            return

        step_seconds = max(elapsed_seconds, 1e-9) / elapsed_steps
        training_seconds = self.deadline - now - self.timing.estimate_finish_seconds(step_seconds)
        remaining_steps = max(round(training_seconds / step_seconds), MIN_REMAINING_STEPS)
        step_count = min(finished_steps + remaining_steps, self.max_steps)
        _set_step_count(runner, max(step_count, MIN_STEPS), finished_steps)
        self._start_interval(now, finished_steps)
        self.on_change(runner)

    def _start_interval(self, start_time: float, start_step: int) -> None:
        self._interval_start_time = start_time
        self._interval_start_step = start_step


def _set_step_count(runner: Runner, step_count: int, finished_steps: int) -> None:
    """Change the length of a running loop, of its schedulers and of its checkpoint interval."""
    warmup = runner.param_schedulers[0]
    decay = runner.param_schedulers[-1]
    if step_count // WARMUP_DIVISOR <= finished_steps < decay.begin:
        # The warm-up of the shortened run would be over, so end it now.
        warmup.end = finished_steps
        decay.begin = finished_steps
        for group in decay.optimizer.param_groups:
            group["lr"] = group["initial_lr"]
    step_count = max(step_count, decay.begin + MIN_REMAINING_STEPS)
    decay.end = step_count
    decay.total_iters = step_count - decay.begin - 1
    runner.train_loop._max_iters = step_count
    runner.message_hub.update_info("max_iters", step_count)
    for hook in runner.hooks:
        if isinstance(hook, CheckpointHook):
            hook.interval = min(hook.interval, math.ceil(step_count / CHECKPOINT_COUNT))
