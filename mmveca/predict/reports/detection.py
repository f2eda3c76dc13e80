"""A detector's report: AP by class, curves, counts, and the errors in the worst images."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from mmengine.config import Config

from mmveca import report
from mmveca.data.pixels.raster import Window
from mmveca.data.sets.coco_statistics import MATCH_IOU
from mmveca.data.sets.object_scores import ImageMatches, ObjectScores
from mmveca.errors import format_truncated_list
from mmveca.predict.reports import markup, object_marks
from mmveca.predict.reports.content import CsvContent, ReportContent, scale_size
from mmveca.tasks import drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SHAPE_NAMES = dict(bbox="box", segm="mask")
AP_TITLES = dict(mAP="AP", mAP_50="AP50")
MAX_CLASS_CURVES = 8
PLOT_SIZE = (4.6, 3.6)  # inches
TOTAL_COLOR = (28, 33, 40)


class DetectionContent(ReportContent):
    """The content for `FastCocoMetric`."""

    score_decimals = 3

    def __init__(self, metric: Any, cfg: Config) -> None:
        super().__init__(metric, cfg)
        self.object_scores: ObjectScores = metric.object_scores
        self.images = self.object_scores.images
        self.threshold = metric.score_threshold or 0.0
        self.total_counts = self.object_scores.count_matches(self.threshold)
        self.image_counts = [image.count_matches(self.threshold) for image in self.images]
        self.class_counts = [
            self.object_scores.count_matches(self.threshold, label)
            for label in range(len(self.classes))
        ]

    @staticmethod
    def accepts_metric(metric: Any) -> bool:
        return getattr(metric, "matched_metric", None) is not None

    def build_csv(self) -> CsvContent:
        header = ["image", "F1", "labelled", "predicted", "misses", "false alarms"]
        for column in ("labelled", "predicted"):
            header += [f"{column} {name}" for name in self.classes]
        rows = []
        for image, counts in zip(self.images, self.image_counts, strict=True):
            row = [image.path, round(counts.f1, 3), counts.labeled, counts.predicted]
            row += [counts.misses, counts.false_alarms]
            for labels in (image.object_labels, image.labels[image.scores >= self.threshold]):
                row += np.bincount(labels, minlength=len(self.classes)).tolist()
            rows.append(row)
        return header, rows

    def render_sections(self) -> Iterator[str]:
        yield from self._render_summary()
        yield from self._render_class_scores()
        yield "<h2>Precision and recall</h2><p>The dots and the dashed line are at the score"
        yield "threshold.</p>"
        yield markup.render_views([self._plot_precision_recall(), self._plot_thresholds()])
        yield "<h2>Counts</h2><p>Each point is an image. One on the diagonal is counted exactly."
        count_error = self.object_scores.compute_count_error(self.threshold)
        if not np.isnan(count_error):
            yield f"Over the images with objects, the mean error is <b>{count_error:.1%}</b>."
        yield f"</p>{markup.render_views([self._plot_counts(), self._plot_errors()])}"
        yield from self._render_worst_images()

    def _render_summary(self) -> Iterator[str]:
        counts = self.total_counts
        shape_name = SHAPE_NAMES[self.metric.matched_metric]
        yield f"<p>At a score threshold of <b>{self.threshold:.3f}</b>, the model finds"
        yield f"<b>{counts.true_positives:,} of {counts.labeled:,}</b> objects, with"
        yield f"<b>{counts.false_alarms:,}</b> false alarm(s)."
        if self.metric.fixed_threshold is not None:
            yield "The checkpoint stores this threshold."
        elif counts.true_positives:
            yield "This threshold gives the best F1 on these images."
        yield f"A detection is correct if its {shape_name} has an IoU of at least {MATCH_IOU} with"
        yield "an object of its class that no detection with a higher score has matched.</p>"
        missed_names = [
            name
            for name, counts in zip(self.classes, self.class_counts, strict=True)
            if counts.labeled and not counts.true_positives
        ]
        if missed_names:
            names = format_truncated_list(missed_names, 8)
            yield markup.render_warnings([f"Labelled, but never found: {names}."])

    def _render_class_scores(self) -> Iterator[str]:
        evaluations = self.metric.evaluations
        header = ["class"]
        for metric_name in evaluations:
            header += [f"{SHAPE_NAMES[metric_name]} {title}" for title in AP_TITLES.values()]
        header += ["F1", "precision", "recall", "labelled", "predicted"]
        rows = []
        for label, counts in enumerate(self.class_counts):
            if not counts.labeled and not counts.predicted:
                continue
            scores = []
            for evaluation in evaluations.values():
                statistics = evaluation.compute_statistics(label)
                scores += [statistics.get(name, np.nan) for name in AP_TITLES]
            scores += [counts.f1, counts.precision, counts.recall]
            texts = ["-" if np.isnan(score) else f"{score:.3f}" for score in scores]
            texts += [f"{counts.labeled:,}", f"{counts.predicted:,}"]
            rows.append([self.render_class_name(label), *markup.render_cells(texts)])
        yield "<h2>Scores by class</h2><p>AP and AP50 are over all score thresholds. The other"
        yield f"columns are at {self.threshold:.3f}.</p>{markup.render_table(header, rows)}"

    def _plot_precision_recall(self) -> str:
        """Plot all classes together, and each of the most frequent ones if there are several."""
        labels = [label for label, counts in enumerate(self.class_counts) if counts.labeled]
        labels.sort(key=lambda label: -self.class_counts[label].labeled)
        labels = labels[:MAX_CLASS_CURVES] if len(self.classes) > 1 else []
        axes = _create_axes("Precision against recall", "recall", "precision")
        curve_labels: list[int | None] = [*labels, None]
        colors = [*drawing.generate_palette(len(labels)), TOTAL_COLOR]
        keys = []
        for label, color in zip(curve_labels, colors, strict=True):
            curve = self.object_scores.compute_curve(label)
            counts = self.object_scores.count_matches(self.threshold, label)
            style: dict[str, Any] = dict(color=markup.format_hex_color(color), clip_on=False)
            axes.plot(curve.recall, curve.precision, linewidth=2 if label is None else 1, **style)
            axes.plot(counts.recall, counts.precision, "o", **style)
            name = "all classes" if label is None else self.classes[label]
            keys.append(markup.render_key(name, color))
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        return _render_axes(axes, keys)

    def _plot_thresholds(self) -> str:
        axes = _create_axes("All classes, by threshold", "score threshold", "")
        curve = self.object_scores.compute_curve()
        lines = dict(precision=curve.precision, recall=curve.recall, F1=curve.f1)
        colors = [*drawing.generate_palette(2), TOTAL_COLOR]
        for values, color in zip(lines.values(), colors, strict=True):
            axes.plot(curve.thresholds, values, color=markup.format_hex_color(color))
        axes.axvline(self.threshold, color="gray", linestyle="--", linewidth=1)
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        return _render_axes(axes, list(map(markup.render_key, lines, colors)))

    def _plot_counts(self) -> str:
        points = [(counts.labeled, counts.predicted) for counts in self.image_counts]
        axes = _plot_count_pairs(points, "Objects in each image", "labelled", "predicted")
        return _render_axes(axes)

    def _plot_errors(self) -> str:
        """Plot the two kinds of error, which cancel each other in a count."""
        points = [(counts.misses, counts.false_alarms) for counts in self.image_counts]
        axes = _plot_count_pairs(points, "Errors in each image", "misses", "false alarms")
        return _render_axes(axes)

    def _render_worst_images(self) -> Iterator[str]:
        images = self.object_scores.list_worst_images(self.threshold)
        yield "<h2>The worst images</h2>"
        if not images:
            yield "<p>No image has a miss or a false alarm.</p>"
            return
        yield "<p>These images have the lowest F1. An object that is detected with the wrong class,"
        yield "or with too little overlap, gives both a miss and a false alarm.</p>"
        yield markup.render_legend(
            markup.render_key(outcome.name, outcome.color) for outcome in object_marks.OUTCOMES
        )
        yield from map(self._render_image, images)

    def _render_image(self, image: ImageMatches) -> str:
        """Render the marked image, beside the plain image or, for small objects, a detail."""
        marks = object_marks.list_marks(image, self.threshold)
        full_window = Window(0, 0, *image.size)
        plain_view = self._read_view(image, full_window)
        marked_view = plain_view.copy()
        errors = [mark for mark in marks if mark.outcome != object_marks.CORRECT]
        description = self._describe_errors(errors)
        window = object_marks.choose_detail_window(errors, image.size)
        if window is None:
            object_marks.draw_marks(marked_view, marks, full_window)
            second_view = markup.render_view(plain_view, "without marks")
        else:
            description += " Only these are marked here."
            object_marks.draw_marks(marked_view, errors, full_window)
            object_marks.draw_frame(marked_view, window, image.size)
            detail = self._read_view(image, window)
            object_marks.draw_marks(detail, marks, window)
            caption = f"the green frame, from x = {window.left:,} and y = {window.top:,}"
            second_view = markup.render_view(detail, caption)
        views = [markup.render_view(marked_view, description), second_view]
        counts = image.count_matches(self.threshold)
        caption = (
            f"{self.format_image_name(image.path)}: F1 {counts.f1:.3f}, with "
            f"{counts.labeled:,} labelled and {counts.predicted:,} predicted"
        )
        return markup.render_example(caption, views)

    def _read_view(self, image: ImageMatches, window: Window) -> np.ndarray:
        return self.read_rgb(image.path, scale_size(window.size, object_marks.VIEW_SIZE), window)

    def _describe_errors(self, marks: Sequence[object_marks.Mark]) -> str:
        """Return the numbers of misses and of false alarms by class."""
        sentences = []
        titles = {object_marks.MISS: "Misses", object_marks.FALSE_ALARM: "False alarms"}
        for outcome, title in titles.items():
            counts = Counter(self.classes[mark.label] for mark in marks if mark.outcome == outcome)
            items = [f"{name} ({count:,})" for name, count in counts.most_common()]
            sentences.append(f"{title}: {format_truncated_list(items) or 'none'}.")
        return " ".join(sentences)


def _create_axes(title: str, x_label: str, y_label: str) -> Axes:
    axes = report.create_figure(*PLOT_SIZE).subplots()
    report.style_axes(axes, title, x_label, y_label)
    return axes


def _render_axes(axes: Any, keys: Sequence[str] = ()) -> str:
    """Render a plot. Its legend is HTML, because matplotlib's font lacks many scripts."""
    legend = markup.render_legend(keys) if keys else ""
    return markup.render_plot(axes.figure, axes.get_title("left"), legend)


def _plot_count_pairs(
    points: Sequence[tuple[int, int]], title: str, x_label: str, y_label: str
) -> Axes:
    axes = _create_axes(title, x_label, y_label)
    limit = 1.05 * max(np.max(points), 1)
    axes.axline((0, 0), slope=1, color="gray", linewidth=1)
    x, y = np.transpose(points)
    axes.scatter(x, y, s=22, alpha=0.55, linewidths=0, clip_on=False, zorder=3)
    axes.set(xlim=(0, limit), ylim=(0, limit))
    axes.locator_params(integer=True)
    return axes
