"""Merging the detections of overlapping slices, so that each object appears once and whole.

A box is a `[4]` array of (x1, y1, x2, y2) in the raster's pixels.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from mmveca.data.pixels.raster import Window

GridIndex = tuple[int, int]  # a slice's row and column

# A box that ends within this fraction of the slice's size from its border counts as truncated.
BORDER_FRACTION = 0.02
# Two detections match above this IoU, measured within the overlap of their slices.
MATCH_THRESHOLD = 0.5
# Two truncated boxes match if their intersection spans this fraction of the slices' overlap.
MIN_SPAN_FRACTION = 0.8
# An untruncated detection replaces its group if it fills this fraction of the group's bounds.
MIN_COVERAGE = 0.8
# Only a part with this fraction of an untruncated detection's score can extend that detection.
MIN_SCORE_RATIO = 0.5


@dataclass
class DetectedInstance:
    """An object in the raster's coordinates.

    Attributes:
        mask: `[h, w]` booleans that cover only the box.
        origin: The (x, y) of the mask's top left corner.
        is_truncated: Whether the box touches a border of its slice inside the raster.
    """

    box: np.ndarray
    score: float
    label: int
    mask: np.ndarray | None = None
    origin: tuple[int, int] = (0, 0)
    is_truncated: bool = False


def merge_instances(
    detections: dict[GridIndex, list[DetectedInstance]],
    slices: dict[GridIndex, Window],
    raster_window: Window,
) -> list[DetectedInstance]:
    """Group the detections that belong to one object, and return one instance for each group."""
    from scipy.cluster.hierarchy import DisjointSet

    interiors = {index: _get_interior(window, raster_window) for index, window in slices.items()}
    groups = DisjointSet()  # of (a slice's index, a detection's position in that slice's list)
    for index, instances in detections.items():
        for position, instance in enumerate(instances):
            instance.is_truncated = not _contains_box(interiors[index], instance.box)
            # A truncated detection is redundant if another slice has all of it in its interior.
            is_redundant = instance.is_truncated and any(
                _contains_box(interiors[neighbor], instance.box)
                for neighbor in _list_neighbors(index, slices)
            )
            if not is_redundant:
                groups.add((index, position))

    occupied = {index for index, _ in groups}
    for index in occupied:
        for neighbor in _list_neighbors(index, occupied):
            if neighbor < index:  # visit each pair of slices once
                continue
            overlap = _intersect_boxes(
                _convert_to_box(slices[index]), _convert_to_box(slices[neighbor])
            )
            is_diagonal = index[0] != neighbor[0] and index[1] != neighbor[1]
            matches = _match_instances(
                detections[index], detections[neighbor], overlap, is_diagonal
            )
            for first, second in matches:
                if (index, first) in groups and (neighbor, second) in groups:
                    groups.merge((index, first), (neighbor, second))

    merged = []
    for group in groups.subsets():
        parts = [detections[index][position] for index, position in sorted(group)]
        merged.append(_join_parts(parts))
    return merged


def _list_neighbors(index: GridIndex, candidates: Collection[GridIndex]) -> list[GridIndex]:
    """Return the `candidates` within two rows and columns of `index`.

    The last slice of a row is shifted back, so it can overlap the slice two before it.
    """
    row, column = index
    nearby = product(range(row - 2, row + 3), range(column - 2, column + 3))
    return [other for other in nearby if other != index and other in candidates]


def _get_interior(window: Window, raster_window: Window) -> np.ndarray:
    """Return a slice's box without a margin at each border that is not the raster's own."""
    box = _convert_to_box(window)
    margins = BORDER_FRACTION * np.array([window.width, window.height] * 2)
    margins = np.where(box == _convert_to_box(raster_window), -np.inf, margins)
    return box + np.array([1, 1, -1, -1]) * margins


def _match_instances(
    first: Sequence[DetectedInstance],
    second: Sequence[DetectedInstance],
    overlap: np.ndarray,
    is_diagonal: bool,
) -> Iterator[tuple[int, int]]:
    """Yield the pairs of indices into `first` and `second` that are the same object.

    Args:
        overlap: The box that both slices cover. Detections are compared only within it.
        is_diagonal: Whether the slices differ in both row and column.
    """
    from scipy.optimize import linear_sum_assignment

    first_boxes = _intersect_boxes(np.array([instance.box for instance in first]), overlap)
    second_boxes = _intersect_boxes(np.array([instance.box for instance in second]), overlap)
    intersections = _compute_area(_intersect_boxes(first_boxes[:, None], second_boxes))
    unions = _compute_area(first_boxes)[:, None] + _compute_area(second_boxes) - intersections
    similarity = intersections / unions.clip(1e-9)
    has_same_label = np.equal.outer(
        [instance.label for instance in first], [instance.label for instance in second]
    )
    has_truncation = np.logical_or.outer(
        [instance.is_truncated for instance in first],
        [instance.is_truncated for instance in second],
    )

    # The box of a truncated part does not show where a thin object crosses the overlap.
    mask_similarity = np.zeros(similarity.shape)
    for i, j in zip(*np.nonzero(has_truncation & (intersections > 0)), strict=True):
        are_both_truncated = first[i].is_truncated and second[j].is_truncated
        if first[i].mask is not None and second[j].mask is not None:
            similarity[i, j] = 0
            mask_similarity[i, j] = _compute_mask_overlap(first[i], second[j], overlap)
        elif are_both_truncated and is_diagonal:
            similarity[i, j] = 0  # the slices that are adjacent to both give better evidence
        elif are_both_truncated and has_same_label[i, j]:
            intersection = _intersect_boxes(first_boxes[i], second_boxes[j])
            if (_get_extent(intersection) >= MIN_SPAN_FRACTION * _get_extent(overlap)).any():
                collinearity = _compute_collinearity(first[i].box, second[j].box)
                similarity[i, j] = MATCH_THRESHOLD + (1 - MATCH_THRESHOLD) * collinearity

    # A truncated part is often misclassified, so its label need not agree.
    can_match = (similarity > MATCH_THRESHOLD) * (has_same_label | has_truncation)
    weights = (similarity + has_same_label) * can_match
    for i, j in zip(*linear_sum_assignment(weights, maximize=True), strict=True):
        if weights[i, j]:
            yield i, j
    # Masks may match one to many: one slice can see two parts of a bend that the other sees whole.
    for i, j in zip(*np.nonzero(mask_similarity > MATCH_THRESHOLD), strict=True):
        if mask_similarity[i, j] in (mask_similarity[i].max(), mask_similarity[:, j].max()):
            yield i, j


def _compute_mask_overlap(
    first: DetectedInstance, second: DetectedInstance, region: np.ndarray
) -> float:
    """Return the masks' intersection over the area of the smaller one, within the box `region`."""
    common_box = _intersect_boxes(_get_mask_box(first), _get_mask_box(second))
    common_box = _intersect_boxes(common_box, region)
    if not _compute_area(common_box):
        return 0.0
    intersection = (_crop_mask(first, common_box) & _crop_mask(second, common_box)).sum()
    smaller_area = min(_crop_mask(first, region).sum(), _crop_mask(second, region).sum())
    return float(intersection / max(smaller_area, 1))


def _get_mask_box(instance: DetectedInstance) -> np.ndarray:
    left, top = instance.origin
    height, width = np.asarray(instance.mask).shape
    return np.array([left, top, left + width, top + height])


def _crop_mask(instance: DetectedInstance, box: np.ndarray) -> np.ndarray:
    left, top, right, bottom = (box.astype(int) - np.tile(instance.origin, 2)).clip(0)
    return np.asarray(instance.mask)[top:bottom, left:right]


def _compute_collinearity(first: np.ndarray, second: np.ndarray) -> float:
    """Return, from 0 to 1, how closely two boxes follow a diagonal of their common bounds.

    The parts of one straight object do.
    """
    bounds = _enclose_boxes(np.array([first, second]))
    deviations = []
    for diagonal in ([0, 1, 2, 3], [0, 3, 2, 1]):  # as indices of (x1, y1, x2, y2)
        start, end = bounds[diagonal].reshape(2, 2)
        corners = np.concatenate((first[diagonal], second[diagonal])).reshape(4, 2)
        x, y = (corners - start).T
        direction_x, direction_y = (end - start) / np.hypot(*(end - start)).clip(1e-9)
        deviations.append(np.abs(x * direction_y - y * direction_x).max())
    return float(1 - min(deviations) / np.hypot(*_get_extent(bounds)))


def _join_parts(parts: list[DetectedInstance]) -> DetectedInstance:
    """Return the best detection that covers the whole object, or else the union of `parts`."""
    best_part = max(parts, key=lambda part: part.score)
    if not best_part.is_truncated:
        parts = [part for part in parts if part.score >= MIN_SCORE_RATIO * best_part.score]
    box = _enclose_boxes(np.array([part.box for part in parts]))
    complete_parts = [
        part
        for part in parts
        if not part.is_truncated and _compute_area(part.box) >= MIN_COVERAGE * _compute_area(box)
    ]
    if complete_parts:
        return max(complete_parts, key=lambda part: part.score)

    label = max(parts, key=lambda part: part.score * _compute_area(part.box)).label
    score = max(part.score for part in parts if part.label == label)
    masked_parts = [part for part in parts if part.mask is not None]
    if not masked_parts:
        return DetectedInstance(box, score, label)
    mask_boxes = np.array([_get_mask_box(part) for part in masked_parts])
    left, top, right, bottom = _enclose_boxes(mask_boxes).tolist()
    mask = np.zeros((bottom - top, right - left), bool)
    for part, (x1, y1, x2, y2) in zip(masked_parts, mask_boxes, strict=True):
        mask[y1 - top : y2 - top, x1 - left : x2 - left] |= np.asarray(part.mask)
    return DetectedInstance(box, score, label, mask, (left, top))


def _convert_to_box(window: Window) -> np.ndarray:
    top, left, height, width = window
    return np.array([left, top, left + width, top + height], float)


def _contains_box(outer: np.ndarray, inner: np.ndarray) -> bool:
    return bool((inner[:2] >= outer[:2]).all() and (inner[2:] <= outer[2:]).all())


def _intersect_boxes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersect `[..., 4]` boxes, with broadcasting. Disjoint ones give a negative extent."""
    top_left = np.maximum(first, second)[..., :2]
    bottom_right = np.minimum(first, second)[..., 2:]
    return np.concatenate((top_left, bottom_right), axis=-1)


def _enclose_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return the smallest box that contains all of the `[N, 4]` boxes."""
    return np.concatenate((boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)))


def _get_extent(boxes: np.ndarray) -> np.ndarray:
    """Return the `[..., 2]` widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def _compute_area(boxes: np.ndarray) -> np.ndarray:
    return _get_extent(boxes).clip(0).prod(axis=-1)
