"""Validation of a COCO annotation's `segmentation` field: polygons or a run-length encoding."""

from __future__ import annotations

import math
from typing import Any

MAX_COORDINATE = 1e6  # pycocotools rasterizes each edge pixel by pixel
MIN_POLYGON_COORDINATES = 6  # three points


class AnnotationError(ValueError):
    """An invalid annotation. The message continues the phrase "In FILE, annotation ID"."""


def clean_segmentation(segmentation: Any, height: int, width: int) -> tuple[Any, int]:
    """Validate the segmentation of an object in an image of `height` x `width` pixels.

    Returns:
        The RLE or a list of flat polygons, and the number of polygons that were dropped because
        they have fewer than three points.
    """
    if isinstance(segmentation, dict):
        _validate_rle(segmentation, height, width)
        return segmentation, 0
    try:
        polygons = _flatten_polygons(segmentation)
        is_valid = all(map(_is_valid_polygon, polygons))
    except (TypeError, OverflowError):
        is_valid = False
    if not is_valid:
        raise AnnotationError(
            "has a polygon that is not a list of x and y numbers. Correct or remove it."
        )
    usable_polygons = [polygon for polygon in polygons if len(polygon) >= MIN_POLYGON_COORDINATES]
    return usable_polygons, len(polygons) - len(usable_polygons)


def _flatten_polygons(segmentation: Any) -> list[Any]:
    """Return a list of `[x1, y1, x2, y2, ...]` lists, or raise `TypeError`.

    A polygon may be a list of `[x, y]` points, and a single polygon may lack the outer list.
    """
    if not isinstance(segmentation[0], list) or all(map(_is_point, segmentation)):
        segmentation = [segmentation]
    polygons = []
    for polygon in segmentation:
        if polygon and isinstance(polygon[0], list):
            if not all(map(_is_point, polygon)):
                raise TypeError("The polygon mixes points with other values.")
            polygon = [coordinate for point in polygon for coordinate in point]
        polygons.append(polygon)
    return polygons


def _is_point(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list)


def _is_valid_polygon(polygon: list[Any]) -> bool:
    # COCO has 50 million coordinates. `hypot` checks their type and magnitude in one C loop.
    return len(polygon) % 2 == 0 and math.hypot(*polygon) < MAX_COORDINATE * len(polygon) + 1


def _validate_rle(rle: dict[str, Any], height: int, width: int) -> None:
    if rle.get("size") != [height, width]:
        raise AnnotationError(
            f"has an RLE of size {rle.get('size')}, but its image's height and width are "
            f"{[height, width]}. Export the masks at the image's size."
        )
    run_lengths = rle.get("counts")
    if isinstance(run_lengths, str):
        run_lengths = _parse_compressed_counts(run_lengths)
    if (
        not isinstance(run_lengths, list)
        or not all(type(length) is int and length >= 0 for length in run_lengths)
        or sum(run_lengths) != height * width
    ):
        raise AnnotationError(
            f"has an RLE whose counts do not add up to the {height * width:,} pixels of its image. "
            "Export it again."
        )
    rle["size"] = [height, width]  # replaces equal floats, which pycocotools does not accept


def _parse_compressed_counts(text: str) -> list[int] | None:
    """Parse COCO's compressed run lengths, or return None if `text` is malformed.

    Each character holds five bits of a signed integer and a continuation bit. From the fourth run
    on, the integer is the difference from the run two positions earlier.
    """
    run_lengths: list[int] = []
    value = 0
    shift = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64:
            return None
        value |= (code & 0b11111) << shift
        shift += 5
        if code & 0b100000:  # the continuation bit
            continue
        if code & 0b10000:  # the sign bit of the last character
            value -= 1 << shift
        if len(run_lengths) > 2:
            value += run_lengths[-2]
        run_lengths.append(value)
        value = 0
        shift = 0
    if shift:
        return None  # the last integer is truncated
    return run_lengths
