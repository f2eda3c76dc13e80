"""Confusion matrices, and the segmentation scores that follow from them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmveca import report
from mmveca.errors import format_truncated_list

MAX_TABLE_ROWS = 20  # on the console
CLASS_SCORE_HEADER = ("class", "IoU", "Dice", "labelled pixels", "predicted pixels")


def count_confusion(
    target: Tensor, prediction: Tensor, class_count: int, ignore_index: int | None = None
) -> Tensor:
    """Return `Confusion.counts` on the labels' device. Unlike `bincount`, it never synchronizes."""
    size = class_count + 1
    pairs = (target.clamp(max=class_count) * size + prediction.clamp(max=class_count)).flatten()
    weights = torch.ones_like(pairs) if ignore_index is None else (target != ignore_index).long()
    return pairs.new_zeros(size * size).scatter_add_(0, pairs, weights.flatten()).view(size, size)


class ClassAreas(NamedTuple):
    """Pixel counts, each `[classes]`, in the order of `IoUMetric`'s results."""

    intersection: np.ndarray
    union: np.ndarray
    predicted: np.ndarray
    labeled: np.ndarray


class ClassScore(NamedTuple):
    """One row under `CLASS_SCORE_HEADER`, with scores in percent."""

    name: str
    iou: float
    dice: float
    labeled_pixels: int
    predicted_pixels: int


@dataclass
class Confusion:
    """A confusion matrix.

    Attributes:
        counts: Pixels by `[target, prediction]`. The last row and column count the labels that
            are not a class index.
    """

    counts: NDArray[np.int64]

    @property
    def areas(self) -> ClassAreas:
        intersection = self.counts.diagonal()[:-1]
        predicted = self.counts.sum(axis=0)[:-1]
        labeled = self.counts.sum(axis=1)[:-1]
        return ClassAreas(intersection, predicted + labeled - intersection, predicted, labeled)

    @property
    def iou(self) -> np.ndarray:
        """`[classes]` fractions. NaN for a class that is neither labeled nor predicted."""
        areas = self.areas
        return areas.intersection / np.where(areas.union > 0, areas.union, np.nan)

    @property
    def miou(self) -> float:
        """The mean IoU in percent. NaN if no pixel is labeled."""
        if not self.areas.union.any():
            return np.nan
        return 100 * float(np.nanmean(self.iou))

    @property
    def precision_and_recall(self) -> np.ndarray:
        """`[classes, 2]` fractions. NaN where the class is never predicted, or never labeled."""
        areas = self.areas
        totals = np.stack((areas.predicted, areas.labeled), axis=1)
        return areas.intersection[:, None] / np.where(totals > 0, totals, np.nan)

    def get_rows(self, classes: Sequence[str]) -> list[ClassScore]:
        """Return the scores of each class, rounded to two decimals."""
        iou = self.iou
        areas = self.areas
        rows = zip(
            classes,
            (100 * iou).round(2).tolist(),
            (200 * iou / (1 + iou)).round(2).tolist(),
            areas.labeled.tolist(),
            areas.predicted.tolist(),
            strict=True,
        )
        return [ClassScore(*row) for row in rows]

    def format_table(self, classes: Sequence[str]) -> str:
        """Format each class's IoU and Dice. Past `MAX_TABLE_ROWS` classes, show only the worst."""
        rows = self.get_rows(classes)
        title = "The scores by class"
        if len(rows) > MAX_TABLE_ROWS:
            rows = [row for row in rows if row.labeled_pixels or row.predicted_pixels]
            rows = sorted(rows, key=lambda row: row.iou)[: MAX_TABLE_ROWS // 2]
            title = f"The worst {len(rows)} of {len(classes)} classes"
        cells = [(row.name, format_score(row.iou), format_score(row.dice)) for row in rows]
        return f"{title}:\n\n{report.format_table(CLASS_SCORE_HEADER[:3], cells)}\n"

    def list_warnings(self, classes: Sequence[str]) -> list[str]:
        """Return messages that name the labeled classes whose IoU is 0."""
        areas = self.areas
        is_missed = (areas.labeled > 0) & (areas.intersection == 0)
        class_masks = {
            "Labelled, but never predicted": is_missed & (areas.predicted == 0),
            "Predicted, but never where it is labelled": is_missed & (areas.predicted > 0),
        }
        warnings = []
        for problem, class_mask in class_masks.items():
            names = [classes[label] for label in np.flatnonzero(class_mask).tolist()]
            if names:
                warnings.append(f"{problem}: {format_truncated_list(names, 8)}.")
        return warnings


def sum_confusions(confusions: Iterable[Confusion]) -> Confusion:
    """Add one or more confusion matrices, without holding them all in memory."""
    return Confusion(reduce(np.add, (confusion.counts for confusion in confusions)))


def format_score(value: float) -> str:
    """Format a percentage, which is NaN for an absent class."""
    if np.isnan(value):
        return "absent"
    return f"{value:.1f}"


class ImageScore:
    """One image's confusion matrix, stored sparsely because 150 classes would take 180 kB.

    Attributes:
        thumbnails: `[2, h, w]` subsampled labels: the target, and then the prediction.
    """

    def __init__(self, path: str, confusion: Confusion, thumbnails: np.ndarray | None) -> None:
        self.path = path
        self._shape = confusion.counts.shape
        self._indices = confusion.counts.nonzero()
        self._counts = confusion.counts[self._indices]
        self.miou = confusion.miou
        self.thumbnails = None if np.isnan(self.miou) else thumbnails

    @property
    def confusion(self) -> Confusion:
        counts = np.zeros(self._shape, np.int64)
        counts[self._indices] = self._counts
        return Confusion(counts)

    def __iter__(self) -> Iterator[Tensor]:
        """Yield the four areas, so that `IoUMetric` can unpack this as one of its own results."""
        return (torch.tensor(area).double() for area in self.confusion.areas)


def rank_images(scores: Iterable[ImageScore]) -> list[ImageScore]:
    """Sort images by increasing mIoU, omitting those that have no labeled pixel."""
    labeled_scores = [score for score in scores if not np.isnan(score.miou)]
    return sorted(labeled_scores, key=lambda score: score.miou)
