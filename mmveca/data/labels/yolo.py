"""YOLO labels: one text file per image, with a class index and normalized coordinates per line."""

from __future__ import annotations

import os
from collections import Counter
from typing import NamedTuple

import numpy as np

from mmveca.data.labels.class_lists import has_keypoints
from mmveca.data.labels.coco import CocoRecord, ImageObjects
from mmveca.data.pixels import listing
from mmveca.data.pixels.opening import read_image_size
from mmveca.errors import DataError

# A normalized coordinate may exceed [0, 1] by this much. Larger values indicate pixel coordinates.
MAX_OVERFLOW = 0.5


class YoloObject(NamedTuple):
    """One object in normalized coordinates. `box` is x1, y1, x2, y2, and `polygon` is `[N, 2]`."""

    class_index: int
    box: np.ndarray
    polygon: np.ndarray | None


def read_objects(path: str) -> list[YoloObject]:
    """Read one label file, without any keypoints. A missing file means no objects."""
    is_pose = has_keypoints(os.path.dirname(path))
    if not os.path.exists(path):
        return []
    objects = []
    for line in listing.read_lines(path):
        yolo_object = _parse_object(line, is_pose)
        if yolo_object is None:
            raise DataError(
                f"In {path}, {line[:60]!r} is not in YOLO's format: a class index, then a box or a "
                "polygon in fractions of the image size. Correct it. If the line ends with "
                "keypoints, set kpt_shape in data.yaml."
            )
        objects.append(yolo_object)
    return objects


def _parse_object(line: str, is_pose: bool) -> YoloObject | None:
    """Parse `class x y width height` or `class x1 y1 x2 y2 ...`. Return None if it is invalid."""
    try:
        class_index, *coordinates = map(float, line.split())
        if is_pose:
            coordinates = coordinates[:4]
        points = np.reshape(coordinates, (-1, 2))
    except ValueError:
        return None
    is_class_index = class_index >= 0 and class_index.is_integer()
    is_normalized = ((points >= -MAX_OVERFLOW) & (points <= 1 + MAX_OVERFLOW)).all()
    if not is_class_index or not is_normalized or len(points) < 2:
        return None
    if len(points) == 2:
        center, size = points
        corners = np.stack((center - size / 2, center + size / 2))
        return YoloObject(int(class_index), _compute_box(corners), polygon=None)
    return YoloObject(int(class_index), _compute_box(points), polygon=points)


def _compute_box(points: np.ndarray) -> np.ndarray:
    """Return x1, y1, x2, y2 of the bounding box of `[N, 2]` points, clipped to the image."""
    return np.concatenate((points.min(axis=0), points.max(axis=0))).clip(0, 1)


def has_boxes(path: str) -> bool:
    """Return whether a label file has an object without a polygon."""
    return any(yolo_object.polygon is None for yolo_object in read_objects(path))


def read_image_objects(path: str, image_path: str, *_cache_key: object) -> ImageObjects:
    """Read one image's objects. A `category` is a class index."""
    height, width = read_image_size(image_path, "bands")
    annotations = [_convert_to_annotation(item, height, width) for item in read_objects(path)]
    return ImageObjects(height, width, annotations, Counter())


def _convert_to_annotation(yolo_object: YoloObject, height: int, width: int) -> CocoRecord:
    """Return the fields of a COCO annotation in pixels, as `ImageObjects` holds them."""
    left, top, right, bottom = (yolo_object.box * [width, height, width, height]).tolist()
    annotation = dict(
        category=yolo_object.class_index,
        bbox=[left, top, right - left, bottom - top],
        area=(right - left) * (bottom - top),
    )
    if yolo_object.polygon is not None:
        annotation["segmentation"] = [(yolo_object.polygon * [width, height]).ravel().tolist()]
    return annotation
