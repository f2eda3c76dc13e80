"""The outlines of an image's correct detections, misses and false alarms, at any scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import hotcoco
import numpy as np

from mmveca.data.labels.rle import Rle, encode_segmentation
from mmveca.data.pixels.raster import Window
from mmveca.data.sets.coco_statistics import UNMATCHED
from mmveca.data.sets.object_scores import ImageMatches
from mmveca.predict.reports.content import FALSE_ALARM_COLOR, MISS_COLOR
from mmveca.tasks import drawing

VIEW_SIZE = 768  # pixels along the longer side. All other lengths are in a view's pixels too.
MIN_MARK_SIZE = 10  # A smaller object is marked by a square of this side.
MAX_THICKNESS_FRACTION = 0.125  # of a mark's side, so that an outline does not hide its object
MIN_LEGIBLE_SIZE = 24  # If the median error is smaller, a detail is shown.
DETAIL_OBJECT_SIZE = 48  # the median error's size in the detail
MIN_DETAIL_WINDOW = 48  # in the image's pixels
CLIP_MARGIN = 8  # hides the edge at which a shape is clipped to the view
MAX_DETAIL_CANDIDATES = 256
FRAME_COLOR = (0, 255, 0)
FRAME_MARGIN = 10  # keeps the frame of a small window clear of the marks inside it


class Outcome(NamedTuple):
    """The name and the style of one kind of mark."""

    name: str
    color: tuple[int, int, int]
    thickness: int


CORRECT = Outcome("correct detection", (0, 200, 255), 2)
# A miss is thicker, so that a false alarm of another class on the same object does not hide it.
MISS = Outcome("miss", MISS_COLOR, 5)
FALSE_ALARM = Outcome("false alarm", FALSE_ALARM_COLOR, 3)
OUTCOMES = (CORRECT, MISS, FALSE_ALARM)  # in the order of drawing


class Mark(NamedTuple):
    """An object or a detection, with its `box` as left, top, right and bottom."""

    outcome: Outcome
    label: int
    box: np.ndarray
    mask: Rle | None


def list_marks(image: ImageMatches, threshold: float) -> list[Mark]:
    """Return the detections at `threshold` and the missed objects, in the order of `OUTCOMES`."""
    marks = []
    indices = np.flatnonzero(image.scores >= threshold).tolist()
    for index in indices:
        outcome = FALSE_ALARM if image.matches[index] == UNMATCHED else CORRECT
        mark = Mark(outcome, image.labels[index], image.boxes[index], None)
        if image.masks is not None:
            mark = _attach_mask(mark, image.masks[index])
        marks.append(mark)
    for index in np.setdiff1d(range(len(image.annotations)), image.matches[indices]).tolist():
        annotation = image.annotations[index]
        mark = Mark(MISS, image.object_labels[index], _convert_box(annotation["bbox"]), None)
        if image.masks is not None and annotation.get("segmentation"):
            mark = _attach_mask(mark, encode_segmentation(annotation["segmentation"], *image.size))
        marks.append(mark)
    return sorted(marks, key=lambda mark: OUTCOMES.index(mark.outcome))


def _attach_mask(mark: Mark, mask: Rle) -> Mark:
    """Return `mark` with `mask` and its bounding box. For an empty mask, the box is drawn."""
    box = hotcoco.mask.to_bbox(mask)
    if not box.any():
        return mark
    return mark._replace(box=_convert_box(box), mask=mask)


def _convert_box(box: Sequence[float] | np.ndarray) -> np.ndarray:
    left, top, width, height = box
    return np.array([left, top, left + width, top + height], float)


def choose_detail_window(errors: Sequence[Mark], size: tuple[int, int]) -> Window | None:
    """Return a window around the most errors, or None if they are legible in the whole image."""
    boxes = np.array([mark.box for mark in errors])
    median_size = np.median((boxes[:, 2:] - boxes[:, :2]).max(axis=1))
    side = max(round(median_size * VIEW_SIZE / DETAIL_OBJECT_SIZE), MIN_DETAIL_WINDOW)
    if median_size * VIEW_SIZE / max(size) >= MIN_LEGIBLE_SIZE or side >= max(size):
        return None
    centers = (boxes[:, :2] + boxes[:, 2:])[:, ::-1] / 2
    candidates = centers[:: len(centers) // MAX_DETAIL_CANDIDATES + 1]
    neighbor_counts = (np.abs(candidates[:, None] - centers).max(axis=2) < side / 2).sum(axis=1)
    window_size = np.minimum(side, size)
    origin = (candidates[neighbor_counts.argmax()] - window_size / 2).clip(0, size - window_size)
    return Window(*origin.astype(int).tolist(), *window_size.tolist())


def draw_frame(view: np.ndarray, window: Window, size: tuple[int, int]) -> None:
    """Draw a frame around `window` into the `view` of a whole image of `size`."""
    box = _convert_box([window.left, window.top, window.width, window.height])
    corners = box.reshape(2, 2) * VIEW_SIZE / max(size) + [[-FRAME_MARGIN], [FRAME_MARGIN]]
    drawing.draw_box_outline(view, corners.clip(0, view.shape[1::-1]).ravel(), FRAME_COLOR, 4)


def draw_marks(view: np.ndarray, marks: Sequence[Mark], window: Window) -> None:
    """Draw `marks` into the RGB `view`, which shows the image's `window` at any scale."""
    view_size = np.array(view.shape[1::-1])
    scale = view_size / window.size[::-1]  # like all pairs below, as x and y
    offset = np.array([window.left, window.top])
    for mark in marks:
        corners = (mark.box.reshape(2, 2) - offset) * scale
        side = (corners[1] - corners[0]).max()
        color = mark.outcome.color
        thickness = min(mark.outcome.thickness, max(int(side * MAX_THICKNESS_FRACTION), 2))
        is_tiny = side < MIN_MARK_SIZE
        if is_tiny:
            corners = corners.mean(axis=0) + np.array([[-0.5], [0.5]]) * MIN_MARK_SIZE
        start, stop = corners.round().clip(-CLIP_MARGIN, view_size + CLIP_MARGIN).astype(int)
        if (start >= view_size).any() or (stop <= 0).any():
            continue
        if mark.mask is not None and not is_tiny:
            columns, rows = (
                (np.arange(start[axis], stop[axis]) + 0.5) / scale[axis] + offset[axis]
                for axis in (0, 1)
            )
            mask = _sample_mask(mark.mask, rows, columns)
            if mask.any():  # Downsampling can lose a thin mask.
                drawing.draw_outline(view, mask, start, color, thickness)
                continue
        drawing.draw_box_outline(view, (*start, *stop), color, thickness)


def _sample_mask(mask: Rle, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the values of `mask` at the image coordinates `rows` x `columns`, inside its box."""
    from mmveca.data.labels.cropped_masks import decode_crop  # the module imports mmdet

    pixels, top, left = decode_crop(mask)
    pixels = pixels.take((rows - top).astype(int), axis=0, mode="clip")
    return pixels.take((columns - left).astype(int), axis=1, mode="clip")
