"""A segmentor's report: scores by class, the confusion matrix, and error maps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from mmengine.config import Config
from PIL import Image

from mmveca.data.labels.masks import parse_label_outside
from mmveca.data.labels.polygons import BACKGROUND
from mmveca.inference.scores import CLASS_SCORE_HEADER, ImageScore, format_score, rank_images
from mmveca.predict.reports import markup
from mmveca.predict.reports.content import FALSE_ALARM_COLOR, MISS_COLOR, CsvContent, ReportContent
from mmveca.tasks import drawing

MIN_COLOR_DIFFERENCE = 64  # between two classes' colors, in the channel where it is greatest
WRONG_CLASS_COLOR = (0, 200, 255)
HATCH_GRAY = 128
HATCH_LINE_COUNT = 32  # along an image's longer side


class SegmentationContent(ReportContent):
    """The content for `SceneIoU`.

    Attributes:
        background_label: The class that is not tinted, or None.
    """

    def __init__(self, metric: Any, cfg: Config) -> None:
        super().__init__(metric, cfg)
        self.images = metric.image_scores
        self.background_label = self._find_background_label()
        labels = [label for label in range(len(self.classes)) if label != self.background_label]
        self.palette = np.array(metric.dataset_meta.get("palette") or ())
        if len(self.palette) != len(self.classes) or not _has_distinct_colors(self.palette[labels]):
            self.palette = drawing.generate_palette(len(self.classes))

    @staticmethod
    def accepts_metric(metric: Any) -> bool:
        return hasattr(metric, "confusion")

    def _find_background_label(self) -> int | None:
        """Return the class named background, or 0 for binary masks and around polygons."""
        for label, name in enumerate(self.classes):
            if name.lower().strip("_") == BACKGROUND:
                return label
        label_outside = parse_label_outside(self.reading.label_outside)
        if label_outside == BACKGROUND or (label_outside is None and len(self.classes) == 2):
            return 0
        return None

    def build_csv(self) -> CsvContent:
        header = ["image", "mIoU", "accuracy", "labelled pixels"]
        header += [f"IoU {name}" for name in self.classes]
        return header, map(_build_csv_row, self.images)

    def render_sections(self) -> Iterator[str]:
        yield markup.render_warnings(self.metric.confusion.list_warnings(self.classes))
        yield self._render_class_scores()
        yield from self.render_confusion_matrix(self.metric.confusion, "pixels")
        yield from self._render_example_images()

    def render_class_name(self, label: int) -> str:
        return f"<td>{self._render_class_key(label)}</td>"

    def _render_class_key(self, label: int) -> str:
        color = None if label == self.background_label else self.palette[label]
        return markup.render_key(self.classes[label], color)

    def _render_class_scores(self) -> str:
        confusion = self.metric.confusion
        precision_and_recall = 100 * confusion.precision_and_recall
        rows = []
        for label, row in enumerate(confusion.get_rows(self.classes)):
            scores = (row.iou, row.dice, *precision_and_recall[label])
            texts = [format_score(score) for score in scores]
            texts += [f"{row.labeled_pixels:,}", f"{row.predicted_pixels:,}"]
            rows.append([self.render_class_name(label), *markup.render_cells(texts)])
        header = (*CLASS_SCORE_HEADER[:3], "precision", "recall", *CLASS_SCORE_HEADER[3:])
        return f"<h2>Scores by class</h2>{markup.render_table(header, rows)}"

    def _render_example_images(self) -> Iterator[str]:
        from mmveca.inference.metric import THUMBNAIL_COUNT  # the module imports mmseg

        ranked = [score for score in rank_images(self.images) if score.thumbnails is not None]
        worst_count = min(math.ceil(len(ranked) / 2), THUMBNAIL_COUNT)
        groups = dict(worst=ranked[:worst_count], best=ranked[worst_count:][::-1][:THUMBNAIL_COUNT])
        for group_name, scores in groups.items():
            if scores:
                yield f"<h2>The {group_name} images</h2>"
                yield from self._render_legends(scores)
            for score in scores:
                caption = f"{self.format_image_name(score.path)}: mIoU {score.miou:.1f}"
                yield markup.render_example(caption, self._render_views(score))

    def _render_legends(self, scores: Sequence[ImageScore]) -> Iterator[str]:
        """Yield the legends of the classes in `scores`, and of the error maps."""
        labels = np.unique(np.hstack([np.asarray(score.thumbnails).ravel() for score in scores]))
        yield "<p>The labels and the predictions have these colours."
        if labels[0] < 0:
            yield "Hatched pixels are not scored."
        class_labels = labels[(labels >= 0) & (labels < len(self.classes))].tolist()
        yield f"</p>{markup.render_legend(map(self._render_class_key, class_labels))}"
        error_keys = []
        if self.background_label is not None:
            name = self.classes[self.background_label]
            error_keys.append(markup.render_key(f"miss: predicted as {name}", MISS_COLOR))
            error_keys.append(
                markup.render_key(f"false alarm: labelled as {name}", FALSE_ALARM_COLOR)
            )
        if self.background_label is None or len(self.classes) > 2:
            error_keys.append(markup.render_key("wrong class", WRONG_CLASS_COLOR))
        yield "<p>In the error maps, correct pixels are grey.</p>"
        yield markup.render_legend(error_keys)

    def _render_views(self, score: ImageScore) -> list[str]:
        target, prediction = np.asarray(score.thumbnails)
        rgb = self.read_rgb(score.path, target.shape)
        return [
            markup.render_view(rgb, "image"),
            markup.render_view(self._draw_labels(rgb, target), "labels"),
            markup.render_view(self._draw_labels(rgb, prediction), "prediction"),
            markup.render_view(self._draw_errors(rgb, target, prediction), "errors"),
        ]

    def _draw_labels(self, rgb: np.ndarray, labels: np.ndarray) -> np.ndarray:
        is_tinted = (labels >= 0) & (labels < len(self.palette)) & (labels != self.background_label)
        colors = rgb.copy()
        colors[is_tinted] = self.palette[labels[is_tinted]]
        overlay = np.array(drawing.blend_images(rgb, colors))
        # Opaque borders keep thin regions visible.
        is_border = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
        overlay[is_border] = colors[is_border]
        return _hatch_pixels(overlay, labels < 0)

    def _draw_errors(
        self, rgb: np.ndarray, target: np.ndarray, prediction: np.ndarray
    ) -> np.ndarray:
        """Color the wrong pixels by the kind of error, on a darkened gray copy of `rgb`."""
        errors = np.array(Image.fromarray(rgb).convert("L").convert("RGB")) // 2
        is_wrong = (target != prediction) & (target >= 0)
        errors[is_wrong] = WRONG_CLASS_COLOR
        errors[is_wrong & (prediction == self.background_label)] = MISS_COLOR
        errors[is_wrong & (target == self.background_label)] = FALSE_ALARM_COLOR
        return _hatch_pixels(errors, target < 0)


def _hatch_pixels(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Draw diagonal lines into `image` where `mask` is true, and return it."""
    period = max(max(mask.shape) // HATCH_LINE_COUNT, 4)
    is_line = np.indices(mask.shape).sum(axis=0) % period < period / 4
    image[mask & is_line] = HATCH_GRAY
    return image


def _has_distinct_colors(palette: np.ndarray) -> bool:
    """Return whether the colors differ from each other and from gray, which an overlay hides."""
    colors = palette.astype(int)
    differences = np.abs(colors[:, None] - colors).max(axis=2)[np.triu_indices(len(colors), 1)]
    chromas = np.ptp(colors, axis=1)
    return bool((np.concatenate((differences, chromas)) >= MIN_COLOR_DIFFERENCE).all())


def _build_csv_row(score: ImageScore) -> list[object]:
    confusion = score.confusion
    correct_pixels = int(confusion.areas.intersection.sum())
    labeled_pixels = int(confusion.areas.labeled.sum())
    accuracy = round(100 * correct_pixels / labeled_pixels, 2) if labeled_pixels else None
    class_ious = (100 * confusion.iou).round(2)
    return [score.path, round(score.miou, 2), accuracy, labeled_pixels, *class_ious]
