"""The hook that plots a run's losses and scores."""

from __future__ import annotations

import math
import time
from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.hooks.hook import DATA_BATCH
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmveca import report
from mmveca.config_tree import Options
from mmveca.engine.message_hub import DeferredMessageHub
from mmveca.tasks import get_task

CURVES_FILE = "curves.png"
MAX_POINTS = 500  # in each loss curve
MAX_SCORES = 3
# The minimum time between two drawings, by the kind of the new point. One takes under a second.
REDRAW_SECONDS = dict(losses=30, scores=3)
TITLES = dict(losses="Training losses", scores="Validation scores")
LINE_STYLES = dict(losses="-", scores=".-")


@HOOKS.register_module()
class PlotCurves(Hook):
    """A hook that plots the training losses and validation scores to `curves.png`.

    The points are stored in the message hub as `curves[kind][name][step]`, so checkpoints hold
    them and a resumed run plots its whole history.
    """

    priority = "BELOW_NORMAL"  # after the step's values reach the hub, and before a checkpoint

    def before_train(self, runner: Runner) -> None:
        self._last_draw_time = time.monotonic()
        self._loss_names: list[str] = []
        if runner.message_hub.get_info("curves") is None:
            runner.message_hub.update_info("curves", dict(losses={}, scores={}))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: DATA_BATCH = None, outputs: Any = None
    ) -> None:
        self._loss_names = [name for name in outputs if "loss" in name]
        # Reading a pending loss would wait for the device. None is pending after a log line.
        hub = runner.message_hub
        if not (isinstance(hub, DeferredMessageHub) and hub.is_pending("train/loss")):
            self._record_losses(runner, runner.iter + 1)

    def after_val_epoch(self, runner: Runner, metrics: Options) -> None:
        main_metric = get_task(runner.cfg).metric
        names = sorted(metrics, key=lambda name: (name != main_metric, not name.endswith("mAP")))
        scores = {name: metrics[name] for name in names[:MAX_SCORES]}
        self._record_points(runner, "scores", runner.iter, scores)

    def after_train(self, runner: Runner) -> None:
        self._record_losses(runner, runner.iter)
        self._draw_curves(runner)

    def _record_losses(self, runner: Runner, step_count: int) -> None:
        """Record the mean losses of each window of steps that has ended since the last point."""
        window_size = math.ceil(runner.max_iters / MAX_POINTS)
        points = runner.message_hub.get_info("curves")["losses"].get("loss", {})
        first_step = (max(points, default=0) // window_size + 1) * window_size
        for step in range(first_step, step_count + 1, window_size):
            means = {}
            for name in self._loss_names:
                history = runner.message_hub.get_scalar(f"train/{name}").data[0]
                end = len(history) - (step_count - step)
                if end > 0:
                    means[name] = history[max(end - window_size, 0) : end].mean()
            self._record_points(runner, "losses", step, means)

    def _record_points(self, runner: Runner, kind: str, step: int, values: Options) -> None:
        curves = runner.message_hub.get_info("curves")
        if curves is None:  # This validation is not part of a training run.
            return
        for name, value in values.items():
            if isinstance(value, Real):
                curves[kind].setdefault(name, {})[step] = float(value)
        if time.monotonic() - self._last_draw_time > REDRAW_SECONDS[kind]:
            self._draw_curves(runner)

    def _draw_curves(self, runner: Runner) -> None:
        self._last_draw_time = time.monotonic()
        if runner.rank != 0:
            return
        figure = report.create_figure(10, 3.6)
        for axes, kind in zip(figure.subplots(1, 2), TITLES, strict=True):
            curves = runner.message_hub.get_info("curves")[kind]
            for name, points in curves.items():
                axes.plot(list(points), list(points.values()), LINE_STYLES[kind], label=name)
            if curves:
                axes.legend(frameon=False, fontsize=8)
            axes.set_xlim(0, max(runner.max_iters, 1))
            report.style_axes(axes, TITLES[kind], "step", "")
        report.save_figure(figure, Path(runner.work_dir, CURVES_FILE))
