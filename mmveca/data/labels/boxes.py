"""Checks that a COCO file's boxes are x, y, width and height, and match their segmentations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmveca.console import warn_once
from mmveca.errors import DataError, format_truncated_list
from mmveca.paths import StrPath

Annotation = Mapping[str, Any]
TOLERANCE_PIXELS = 2  # for rounding, and for inclusive coordinates
MIN_IOU = 0.5  # of a box and the extent of its segmentation, so that loosely drawn boxes pass
MAX_MISMATCH_FRACTION = 0.001  # large public sets have isolated errors, which are only reported
MIN_OVERFLOW_COUNT = 3
MIN_OVERFLOW_FRACTION = 0.2
COCO_FORMAT = "x, y, width, height"
CORNER_FORMAT = "x1, y1, x2, y2"


def check_boxes(
    path: StrPath, annotations: Sequence[Annotation], image_sizes: Mapping[Any, tuple[int, int]]
) -> None:
    """Raise `DataError` if the boxes have another format or contradict their segmentations.

    Args:
        annotations: With validated `bbox` and `segmentation` fields.
        image_sizes: The height and width by image id.
    """
    annotations = [annotation for annotation in annotations if not annotation["iscrowd"]]
    boxes = np.reshape([annotation["bbox"] for annotation in annotations], (-1, 4)).astype(float)
    sizes = np.reshape([image_sizes[annotation["image_id"]] for annotation in annotations], (-1, 2))
    bounds = np.tile(sizes[:, ::-1], 2)  # width, height, width, height
    extents = np.reshape([_compute_extent(annotation) for annotation in annotations], (-1, 4))
    has_segmentation = (extents[:, 2:] > extents[:, :2]).any(axis=1)
    indices = np.flatnonzero(has_segmentation)
    if len(indices) == 0:
        _check_overflow(path, boxes, bounds)
        return

    bounds = bounds[indices]
    extents = extents[indices].clip(0, bounds)
    corners = {
        name: converted.clip(0, bounds)
        for name, converted in _convert_to_corners(boxes[indices]).items()
    }
    errors = {name: np.abs(converted - extents).max(axis=1) for name, converted in corners.items()}

    def describe_mismatch(index: int) -> str:
        annotation = annotations[indices[index]]
        extent = extents[index]
        expected = np.concatenate((extent[:2], extent[2:] - extent[:2])).round(2).tolist()
        return (
            f"annotation {annotation['id']} has the bbox {annotation['bbox']}, but its "
            f"segmentation spans {expected}"
        )

    match_counts = {name: (error <= TOLERANCE_PIXELS).sum() for name, error in errors.items()}
    best_format = max(match_counts, key=lambda name: match_counts[name])
    if best_format != COCO_FORMAT and match_counts[best_format] > len(indices) / 2:
        raise DataError(
            f"In {path}, {describe_mismatch(int(errors[COCO_FORMAT].argmax()))}. The file's "
            f"boxes are {best_format}. Convert them to COCO's {COCO_FORMAT}."
        )
    mismatches = np.flatnonzero(_compute_iou(corners[COCO_FORMAT], extents) < MIN_IOU)
    if len(mismatches) == 0:
        return
    ids = [annotations[index]["id"] for index in indices[mismatches]]
    message = (
        f"In {path}, {describe_mismatch(mismatches[0])}. {len(ids):,} of {len(indices):,} boxes "
        "contradict their segmentations: those of the annotations "
        f"{format_truncated_list(ids)}. Set each bbox to the {COCO_FORMAT} of its segmentation, or "
        "correct the segmentation."
    )
    if len(ids) > MAX_MISMATCH_FRACTION * len(indices):
        raise DataError(message)
    warn_once(message)


def _convert_to_corners(boxes: np.ndarray) -> dict[str, np.ndarray]:
    """Return `[N, 4]` as x1, y1, x2, y2 for each format that `boxes` might have."""
    positions = boxes[:, :2]
    sizes = boxes[:, 2:]
    corners = np.hstack((positions, positions + sizes))
    return {
        COCO_FORMAT: corners,
        CORNER_FORMAT: boxes,
        "center x, center y, width, height": np.hstack(
            (positions - sizes / 2, positions + sizes / 2)
        ),
        "y, x, height, width": corners[:, [1, 0, 3, 2]],
        "y1, x1, y2, x2": boxes[:, [1, 0, 3, 2]],
    }


def _compute_extent(annotation: Annotation) -> Sequence[float]:
    """Return x1, y1, x2, y2 of the segmentation, or zeros if it is absent or empty."""
    from pycocotools.mask import frPyObjects, toBbox

    segmentation = annotation.get("segmentation")
    if not segmentation:
        return 0, 0, 0, 0
    if isinstance(segmentation, list):
        xs = [x for polygon in segmentation for x in polygon[0::2]]
        ys = [y for polygon in segmentation for y in polygon[1::2]]
        return min(xs), min(ys), max(xs), max(ys)
    if isinstance(segmentation["counts"], list):
        segmentation = frPyObjects(segmentation, *segmentation["size"])
    x, y, width, height = toBbox(segmentation)
    return x, y, x + width, y + height


def _compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of each pair of rows, after padding both boxes by `TOLERANCE_PIXELS`."""

    def compute_area(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return (ends - starts + 2 * TOLERANCE_PIXELS).clip(0).prod(axis=1)

    intersection = compute_area(np.maximum(first, second)[:, :2], np.minimum(first, second)[:, 2:])
    total = compute_area(first[:, :2], first[:, 2:]) + compute_area(second[:, :2], second[:, 2:])
    return intersection / (total - intersection)


def _check_overflow(path: StrPath, boxes: np.ndarray, bounds: np.ndarray) -> None:
    """Detect corner boxes without segmentations: all are valid as corners, and many overflow."""
    limits = bounds[:, :2] + TOLERANCE_PIXELS
    are_valid_corners = ((boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= limits)).all()
    overflow_count = (boxes[:, :2] + boxes[:, 2:] > limits).any(axis=1).sum()
    min_count = max(MIN_OVERFLOW_COUNT, MIN_OVERFLOW_FRACTION * len(boxes))
    if are_valid_corners and overflow_count >= min_count:
        raise DataError(
            f"In {path}, {overflow_count:,} of {len(boxes):,} boxes extend past their image, and "
            f"all would fit as {CORNER_FORMAT}. Convert them to COCO's {COCO_FORMAT}. If they "
            "have that format, clip them to the image."
        )
