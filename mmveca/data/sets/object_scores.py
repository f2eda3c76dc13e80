"""Detections matched to objects at an IoU of 0.5, and the F1 and the counts that follow."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mmveca.config_tree import Sample
from mmveca.data.labels.coco import CocoRecord
from mmveca.data.labels.rle import Rle
from mmveca.data.sets.coco_statistics import IGNORED, UNMATCHED, CocoEvaluation
from mmveca.paths import StrPath

WORST_IMAGE_COUNT = 6


class MatchCounts(NamedTuple):
    """The outcome of matching at one score threshold. A ratio of zero to zero is NaN."""

    true_positives: int
    predicted: int
    labeled: int

    @property
    def misses(self) -> int:
        return self.labeled - self.true_positives

    @property
    def false_alarms(self) -> int:
        return self.predicted - self.true_positives

    @property
    def precision(self) -> float:
        return self.true_positives / (self.predicted or np.nan)

    @property
    def recall(self) -> float:
        return self.true_positives / (self.labeled or np.nan)

    @property
    def f1(self) -> float:
        return 2 * self.true_positives / (self.predicted + self.labeled or np.nan)


@dataclass
class ImageMatches:
    """One image's objects and detections. Crowds, and the detections of them, are omitted.

    Attributes:
        size: The image's height and width.
        annotations: The COCO annotation of each object.
        object_labels: The class index of each object.
        boxes: `[detections, 4]` as left, top, right and bottom.
        matches: Each detection's index in `annotations`, or `UNMATCHED`.
        masks: Each detection's mask, if masks were matched and `keep_worst_masks` has kept them.
    """

    path: str
    size: tuple[int, int]
    annotations: list[CocoRecord]
    object_labels: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    matches: np.ndarray
    masks: list[Rle] | None

    def count_matches(self, threshold: float) -> MatchCounts:
        """Count the detections with a score of at least `threshold`, and the objects."""
        matches = self.matches[self.scores >= threshold]
        return MatchCounts(int((matches != UNMATCHED).sum()), len(matches), len(self.annotations))


class PrecisionRecallCurve(NamedTuple):
    """The scores at each threshold that separates two detections, by decreasing threshold."""

    thresholds: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


class ObjectScores:
    """The matches of a set of images. A `threshold` of None selects every detection."""

    def __init__(self, images: Sequence[ImageMatches]) -> None:
        self.images = images

    @cached_property
    def best_threshold(self) -> float | None:
        """The score threshold with the best F1 over all classes. None without a true positive."""
        curve = self.compute_curve()
        if not curve.f1.any():
            return None
        return float(curve.thresholds[curve.f1.argmax()])

    def select_images(self, paths: Iterable[StrPath]) -> ObjectScores:
        """Return the scores of the images at `paths`."""
        selected_paths = set(map(os.path.abspath, paths))
        return ObjectScores(
            [image for image in self.images if os.path.abspath(image.path) in selected_paths]
        )

    def compute_f1(self, threshold: float | None) -> float:
        """Return the F1 over all classes as a fraction, or NaN with no object and no detection."""
        return self.count_matches(threshold).f1

    def compute_count_error(self, threshold: float | None) -> float:
        """Return the mean of |predicted - labeled| / labeled over the images that have objects."""
        errors = []
        for image in self.images:
            counts = image.count_matches(threshold or 0)
            if counts.labeled:
                errors.append(abs(counts.predicted - counts.labeled) / counts.labeled)
        return sum(errors) / (len(errors) or np.nan)

    def count_matches(self, threshold: float | None, label: int | None = None) -> MatchCounts:
        """Count the matches over all classes, or of the class `label`."""
        scores, is_matched, object_count = self._select_class(label)
        is_matched = is_matched[scores >= (threshold or 0)]
        return MatchCounts(int(is_matched.sum()), len(is_matched), object_count)

    def compute_curve(self, label: int | None = None) -> PrecisionRecallCurve:
        """Return the curve over all classes, or of the class `label`.

        Each threshold is halfway between a score and the next lower one, or 0 for the lowest.
        """
        scores, is_matched, object_count = self._select_class(label)
        next_scores = np.append(scores, 0)[1:]
        indices = np.flatnonzero(scores > next_scores)
        true_positives = is_matched.cumsum()[indices]
        predicted_counts = indices + 1
        return PrecisionRecallCurve(
            thresholds=(scores[indices] + next_scores[indices]) / 2,
            precision=true_positives / predicted_counts,
            recall=true_positives / (object_count or np.nan),
            f1=2 * true_positives / (predicted_counts + object_count),
        )

    def list_worst_images(self, threshold: float | None) -> list[ImageMatches]:
        """Return up to `WORST_IMAGE_COUNT` images that have errors, by increasing F1."""
        ranking = []
        for index, image in enumerate(self.images):
            counts = image.count_matches(threshold or 0)
            error_count = counts.misses + counts.false_alarms
            if error_count:
                ranking.append((counts.f1, -error_count, index))
        return [self.images[index] for _, _, index in sorted(ranking)[:WORST_IMAGE_COUNT]]

    def keep_worst_masks(self, threshold: float | None) -> None:
        """Free the masks of all images but those of `list_worst_images`."""
        worst_ids = set(map(id, self.list_worst_images(threshold)))
        for image in self.images:
            if id(image) not in worst_ids:
                image.masks = None

    def _select_class(self, label: int | None) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the decreasing scores, whether each is matched, and the number of objects."""
        scores, labels, is_matched, object_labels = self._columns
        if label is None:
            return scores, is_matched, len(object_labels)
        is_selected = labels == label
        return scores[is_selected], is_matched[is_selected], int((object_labels == label).sum())

    @cached_property
    def _columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """All detections' scores, labels and match flags by decreasing score, and object labels."""
        scores, labels, matches, object_labels = (
            np.concatenate([np.empty(0, int), *(getattr(image, name) for image in self.images)])
            for name in ("scores", "labels", "matches", "object_labels")
        )
        order = np.argsort(-scores)
        return scores[order], labels[order], matches[order] != UNMATCHED, object_labels


def group_matches(
    evaluation: CocoEvaluation,
    category_ids: Sequence[Any],
    predictions: Sequence[Sample],
    keep_masks: bool,
) -> ObjectScores:
    """Group the matches of `evaluation` by image, without crowds and ignored detections.

    Args:
        category_ids: The `category_ids` of `evaluation`.
        predictions: Its `predictions`, with each image's `img_path` and `ori_shape`.
    """
    labels = {category_id: label for label, category_id in enumerate(category_ids)}
    objects_by_image: dict[Any, list[CocoRecord]] = defaultdict(list)
    object_indices = []  # of each annotation, among the objects of its image
    for annotation in evaluation.annotations:
        objects = objects_by_image[annotation["image_id"]]
        object_indices.append(len(objects))
        if not annotation.get("iscrowd"):
            objects.append(annotation)
    all_matches = evaluation.matches.copy()
    is_matched = all_matches >= 0
    all_matches[is_matched] = np.take(object_indices, all_matches[is_matched])

    images = []
    boundaries = np.cumsum([len(prediction["scores"]) for prediction in predictions])[:-1]
    for prediction, matches in zip(predictions, np.split(all_matches, boundaries), strict=True):
        objects = objects_by_image[prediction["img_id"]]
        indices = np.flatnonzero(matches != IGNORED)
        masks = None
        if keep_masks:
            masks = [prediction["masks"][index] for index in indices.tolist()]
        image = ImageMatches(
            path=prediction["img_path"] or "",
            size=tuple(prediction["ori_shape"][:2]),
            annotations=objects,
            object_labels=np.array([labels[record["category_id"]] for record in objects], int),
            boxes=prediction["bboxes"][indices],
            scores=prediction["scores"][indices].astype(float),
            labels=prediction["labels"][indices],
            matches=matches[indices],
            masks=masks,
        )
        images.append(image)
    return ObjectScores(images)
