"""The score and the latency of one checkpoint at each core count."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import torch
from mmengine.runner import Runner

from mmveca import report
from mmveca.devices import allow_tf32
from mmveca.errors import OptionError
from mmveca.files import write_json
from mmveca.heartbeat import announce_stage
from mmveca.nn import VECANetwork
from mmveca.option_checks import validate_integer
from mmveca.paths import StrPath
from mmveca.profiling import measure_seconds
from mmveca.tasks import TASKS, get_task
from mmveca.wrappers import get_backbone

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FALLBACK_METRICS = tuple(task.metric for task in TASKS)  # for a model that matches no task
TIMED_BATCH_COUNT = 4
TIMED_ROUND_COUNT = 5
MIN_RELATIVE_NOISE = 0.05  # Smaller latency differences do not repeat between sweeps.
SCORE_AXIS_MARGIN = 0.05  # This fraction of the score keeps small differences small in the plot.


@dataclass
class SweepPoint:
    """The measurements at one core count.

    Attributes:
        score: The value of the sweep's metric.
        latency_ms: The whole model's time for one image, in the fastest round.
        metrics: All the evaluator's values.
        noise_ms: The median round's latency minus the fastest round's.
    """

    cores: int
    score: float
    latency_ms: float
    metrics: dict[str, float]
    noise_ms: float = 0.0


@dataclass
class SweepResult:
    """The points of a sweep. The fields are the keys in sweep.json."""

    metric: str
    hardware: str
    points: list[SweepPoint]
    lower_is_better: bool = False
    checkpoint: str | None = None
    network: str = ""

    def compute_score_drop(self, point: SweepPoint) -> float:
        """Return how much worse `point` scores than the best point, in the metric's unit."""
        scores = [other.score for other in self.points]
        if self.lower_is_better or "loss" in self.metric:
            return point.score - min(scores)
        return max(scores) - point.score

    def choose_point(
        self, max_latency_ms: float | None, max_drop: float | None
    ) -> SweepPoint | None:
        """Return the best point within both limits, or None if there is none.

        With `max_drop` that is the smallest core count, and otherwise the best score. Latencies are
        not compared: a smaller core count is less work, even if noise made it measure slower.
        """
        points = self.points
        if max_latency_ms is not None:
            points = [point for point in points if point.latency_ms <= max_latency_ms]
        if max_drop is None:
            return min(
                points,
                key=lambda point: (self.compute_score_drop(point), point.cores),
                default=None,
            )
        points = [point for point in points if self.compute_score_drop(point) <= max_drop + 1e-9]
        return min(points, key=lambda point: point.cores, default=None)

    def has_latency_difference(self) -> bool:
        """Return whether the smallest core count is faster than the largest, beyond the noise."""
        smallest = min(self.points, key=lambda point: point.cores)
        largest = max(self.points, key=lambda point: point.cores)
        measured_noise_ms = max(point.noise_ms for point in self.points)
        noise_ms = max(MIN_RELATIVE_NOISE * largest.latency_ms, measured_noise_ms)
        return largest.latency_ms - smallest.latency_ms > noise_ms

    def format_table(self) -> str:
        """Return a Markdown table of the score and the latency by core count."""
        rows = [
            (point.cores, f"{point.score:.4g}", f"{point.latency_ms:.1f}") for point in self.points
        ]
        return report.format_table(("core count", self.metric, "ms per image"), rows)

    def save_report(self, output_directory: StrPath, chosen: SweepPoint | None = None) -> None:
        """Write sweep.json, sweep.md and sweep.png."""
        directory = Path(output_directory)
        content = dict(format_version=1, **asdict(self), chosen=chosen.cores if chosen else None)
        write_json(directory / "sweep.json", content)
        text = f"{self.format_table()}\n\nThe network has {self.network}."
        report.write_text(directory / "sweep.md", text)
        report.save_figure(self.plot_curves(chosen), directory / "sweep.png")

    def plot_curves(self, chosen: SweepPoint | None = None) -> Figure:
        """Plot the score and the latency against the core count, with `chosen` circled."""
        figure = report.create_figure(9, 3.6)
        score_axes, latency_axes = figure.subplots(1, 2, sharex=True)
        core_counts = [point.cores for point in self.points]

        scores = [point.score for point in self.points]
        score_axes.plot(core_counts, scores, "o-")
        if chosen:
            score_axes.plot(
                chosen.cores, chosen.score, "o", markersize=14, fillstyle="none", color="C3"
            )
        finite_scores = [score for score in scores if math.isfinite(score)]
        if finite_scores:
            margin = SCORE_AXIS_MARGIN * max(map(abs, finite_scores)) or 1
            score_axes.set_ylim(min(finite_scores) - margin, max(finite_scores) + margin)
        report.style_axes(score_axes, "Score", "core count", self.metric)

        latencies = [point.latency_ms for point in self.points]
        noises = [point.noise_ms for point in self.points]
        latency_axes.errorbar(core_counts, latencies, noises, fmt="o-", capsize=3)
        latency_axes.set_ylim(0, 1.15 * (max(latencies) + max(noises)))
        latency_axes.set_xticks(core_counts)
        report.style_axes(latency_axes, f"Latency on {self.hardware}", "core count", "ms per image")
        return figure


def sweep_core_counts(
    runner: Runner, core_counts: Sequence[int] | None = None, metric: str | None = None
) -> SweepResult:
    """Score and then time the model at each core count.

    Args:
        runner: A runner from `engine.jobs.prepare_test`.
        core_counts: The default is the core counts that the backbone was trained at.
        metric: One of the evaluator's metrics. The default is the task's main metric.
    """
    backbone = get_backbone(runner.model)
    if not isinstance(backbone, VECANetwork):
        raise OptionError(
            f"The backbone is a {type(backbone).__name__}, which has no core count to sweep. Use "
            "`mmveca test`."
        )
    core_counts = _validate_core_counts(backbone, core_counts or backbone.budget.budgets)
    task = get_task(runner.cfg)
    metric_name = metric or ""
    metrics_by_count = {}
    for count in core_counts:
        backbone.active_cores = count
        metrics = {name: float(value) for name, value in runner.test().items()}
        metric_name = _choose_metric(metrics, metric_name, task.metric)
        metrics_by_count[count] = metrics

    device = next(runner.model.parameters()).device
    with allow_tf32(), announce_stage("Timing each core count"):
        latencies_by_count = _measure_latencies(runner, core_counts, device)
    points = []
    for count, metrics in metrics_by_count.items():
        latencies = latencies_by_count[count]
        noise_ms = median(latencies) - min(latencies)
        points.append(SweepPoint(count, metrics[metric_name], min(latencies), metrics, noise_ms))

    checkpoint = runner.cfg.get("load_from")
    return SweepResult(
        metric=metric_name,
        hardware=report.describe_hardware(device),
        points=points,
        lower_is_better=metric_name in task.minimised or "loss" in metric_name,
        checkpoint=os.path.realpath(checkpoint) if checkpoint else None,
        network=backbone.variant,
    )


def _validate_core_counts(backbone: VECANetwork, core_counts: Sequence[int]) -> list[int]:
    """Check all core counts before any runs, and return them sorted and without duplicates."""
    for count in core_counts:
        validate_integer("Each of --cores", count, backbone.budget.min_cores, backbone.max_cores)
    return sorted(set(core_counts))


def _choose_metric(metrics: Mapping[str, float], requested: str, task_metric: str | None) -> str:
    """Return `requested`, or if it is empty the best default among the evaluator's `metrics`."""
    candidates = [requested] if requested else [task_metric, *FALLBACK_METRICS, *metrics]
    for name in candidates:
        if name is not None and name in metrics:
            return name
    raise OptionError(
        f"The evaluator reports no {requested!r}. Set --metric to one of {list(metrics)}."
    )


@torch.no_grad()
def _measure_latencies(
    runner: Runner, core_counts: Sequence[int], device: torch.device
) -> dict[int, list[float]]:
    """Time interleaved rounds on the same batches, and return each round's ms per image."""
    batches = list(islice(runner.test_dataloader, TIMED_BATCH_COUNT))
    image_count = sum(len(batch["data_samples"]) for batch in batches)
    predict = getattr(runner.test_loop, "predict", runner.model.test_step)
    # At native resolution, one image takes many forward passes already.
    round_count = TIMED_ROUND_COUNT if runner.cfg.get("native") is None else 1
    latencies: dict[int, list[float]] = {count: [] for count in core_counts}
    for _ in range(round_count):
        for count in core_counts:
            get_backbone(runner.model).budget.set_active(count, quiet=True)
            seconds = sum(measure_seconds(partial(predict, batch), device) for batch in batches)
            latencies[count].append(1000 * seconds / image_count)
    return latencies
