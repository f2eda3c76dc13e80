"""Pascal VOC's boxes: one XML file per image, with corners that count from 1 and are inclusive."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from mmveca.console import warn_once
from mmveca.data.labels.class_lists import normalize_class_name
from mmveca.data.labels.coco import CocoRecord, ImageObjects
from mmveca.data.pixels.decoding import TRANSPOSING_ORIENTATIONS
from mmveca.data.pixels.opening import open_image, read_image_size
from mmveca.errors import DataError

# The lowercase names of the directories of masks.
VOC_MASK_DIRECTORY = "segmentationclass"
VOC_OBJECT_DIRECTORY = "segmentationobject"
HEADER_BYTES = 4096
FIRST_TAG_PATTERN = re.compile(rb"<(\w+)")
CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
MAX_OVERFLOW_PIXELS = 2  # of a box beyond its image, from rounding
ASPECT_RATIO_TOLERANCE = 0.01


class VocObject(NamedTuple):
    """One `<object>`. `corners` are the file's xmin, ymin, xmax and ymax."""

    name: str
    corners: tuple[float, float, float, float]
    is_difficult: bool


class VocFile(NamedTuple):
    """A file's objects, and its declared height and width, which are 0 if they are missing."""

    objects: list[VocObject]
    size: tuple[float, float]


class _TreeBuilder(ElementTree.TreeBuilder):
    """Rejects a document type declaration, which could define entities of unbounded size."""

    def doctype(self, *_: object) -> None:
        raise ElementTree.ParseError("it has a <!DOCTYPE>, which is not supported")


def find_class_mask_directory(object_directory: str) -> Path | None:
    """Return `SegmentationClass`, if it exists and `object_directory` is `SegmentationObject`."""
    directory = Path(os.path.abspath(object_directory))
    if directory.name.lower() != VOC_OBJECT_DIRECTORY:
        return None
    for path in sorted(directory.parent.iterdir()):
        if path.name.lower() == VOC_MASK_DIRECTORY and path.is_dir():
            return path
    return None


def is_other_xml(path: str) -> bool:
    """Return whether the root element is not one of annotations, as in a raster's metadata."""
    match = None
    with suppress(OSError), open(path, "rb") as file:  # `read_voc_file` reports the error.
        match = FIRST_TAG_PATTERN.search(file.read(HEADER_BYTES).replace(b"\0", b""))  # for UTF-16
    return match is not None and b"annotation" not in match[1].lower()


def read_voc_file(path: str) -> VocFile:
    """Parse one file. Its `<filename>` and the boxes of an object's `<part>`s are not used."""
    root = _parse_xml(path)
    if root.tag != "annotation":
        raise DataError(
            f"{path} has the root element <{root.tag}>, and Pascal VOC's is <annotation>. Export "
            "the labels as Pascal VOC, COCO or YOLO."
        )
    objects = []
    for number, element in enumerate(root.findall("object"), start=1):
        name = normalize_class_name(element.findtext("name", ""))
        corners = [_parse_number(element, f"bndbox/{tag}") for tag in CORNER_TAGS]
        if not name or not all(map(math.isfinite, corners)):
            raise DataError(
                f"In {path}, object {number} needs a <name>, and a <bndbox> with the numbers "
                f"{', '.join(CORNER_TAGS)}. Correct or remove it."
            )
        left, right = sorted(corners[0::2])
        top, bottom = sorted(corners[1::2])
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        objects.append(VocObject(name, (left, top, right, bottom), is_difficult))
    height = _parse_number(root, "size/height")
    width = _parse_number(root, "size/width")
    if height > 0 and width > 0:
        return VocFile(objects, (height, width))
    return VocFile(objects, (0, 0))


def _parse_xml(path: str) -> ElementTree.Element:
    try:
        parser = ElementTree.XMLParser(target=_TreeBuilder())
        return ElementTree.fromstring(Path(path).read_bytes().lstrip(), parser)
    except (ElementTree.ParseError, OSError, LookupError, ValueError) as error:
        raise DataError(
            f"{path} cannot be read as Pascal VOC's XML ({error}). Export it again, in UTF-8."
        ) from None


def _parse_number(element: ElementTree.Element, tag_path: str) -> float:
    """Return the number in a child element, or NaN if there is none."""
    try:
        return float(element.findtext(tag_path, ""))
    except ValueError:
        return math.nan


def read_image_objects(path: str, image_path: str) -> ImageObjects:
    """Read one image's boxes, clipped to the image. A difficult object gets `iscrowd=1`."""
    voc_file = read_voc_file(path)
    height, width = read_image_size(image_path, "bands")
    _check_units(path, voc_file)
    if voc_file.size not in ((0, 0), (height, width)):
        _check_declared_size(path, voc_file, image_path, (height, width))
    annotations: list[CocoRecord] = []
    dropped_counts: Counter[str] = Counter()
    for name, (x_min, y_min, x_max, y_max), is_difficult in voc_file.objects:
        left = max(x_min - 1, 0)
        top = max(y_min - 1, 0)
        box_width = min(x_max, width) - left
        box_height = min(y_max, height) - top
        if x_min == x_max or y_min == y_max:
            dropped_counts["boxes that are a point or a line"] += 1
        elif min(box_width, box_height) <= 0:
            dropped_counts["objects outside their image"] += 1
        else:
            annotations.append(
                dict(
                    category=name,
                    bbox=[left, top, box_width, box_height],
                    area=box_width * box_height,
                    iscrowd=int(is_difficult),
                )
            )
    return ImageObjects(height, width, annotations, dropped_counts)


def _check_units(path: str, voc_file: VocFile) -> None:
    values = [value for voc_object in voc_file.objects for value in voc_object.corners]
    if any(value % 1 for value in values) and max(values) <= 1:
        raise DataError(
            f"In {path}, no corner exceeds 1, so the boxes are fractions of the image size. "
            "Multiply them by its width and height, because Pascal VOC's corners are in pixels."
        )


def _check_declared_size(
    path: str, voc_file: VocFile, image_path: str, image_size: tuple[int, int]
) -> None:
    """Reject a wrong `<size>` if the boxes seem to be for a resized or rotated image."""
    height, width = image_size
    declared_height, declared_width = voc_file.size
    with open_image(image_path, pages="bands") as raster:
        is_transposed = raster.orientation in TRANSPOSING_ORIENTATIONS
    is_rotated = is_transposed and voc_file.size == (width, height)
    is_resized = math.isclose(
        declared_width / declared_height, width / height, rel_tol=ASPECT_RATIO_TOLERANCE
    )
    overflows = any(
        max(right - width, bottom - height) > MAX_OVERFLOW_PIXELS
        for _, (_, _, right, bottom), _ in voc_file.objects
    )
    if voc_file.objects and (is_rotated or is_resized or overflows):
        raise DataError(
            f"{image_path} is {width} x {height}, but {path} says {declared_width:g} x "
            f"{declared_height:g}. Save the image as it was annotated, with no EXIF rotation. If "
            "the boxes are right for this image, correct <size>."
        )
    warn_once(
        f"In {Path(path).parent}, some files have a <size> that is not their image's. Their boxes "
        "fit the images, and are used as they are."
    )
