"""A validating reader of COCO annotation files, which accepts the variants that tools export."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mmveca.data.labels.boxes import check_boxes
from mmveca.data.labels.class_lists import normalize_class_name
from mmveca.data.labels.coco_segmentation import MAX_COORDINATE, AnnotationError, clean_segmentation
from mmveca.data.labels.file_cache import read_cached
from mmveca.data.pixels.listing import read_json
from mmveca.errors import DataError, format_truncated_list, suggest_close_match
from mmveca.paths import StrPath

CocoContent = dict[str, Any]  # the content of a COCO file
CocoRecord = dict[str, Any]  # one of its images, categories or annotations
REQUIRED_FIELDS = {
    "categories": ("id", "name"),
    "images": ("id", "file_name", "width", "height"),
    "annotations": ("image_id", "category_id", "bbox"),
}
ID_FIELDS = ("id", "image_id", "category_id")
INTEGER_FIELDS = (*ID_FIELDS, "width", "height", "iscrowd")
NUMERIC_FIELDS = {"images": ("width", "height"), "annotations": ("area", "iscrowd")}
DEGENERATE_POLYGON_CAUSE = "polygons of fewer than three points"
MIN_MISSPELLING_SIMILARITY = 0.8  # of two class names, as difflib measures it
MAX_CACHED_FILE_BYTES = 2**26
HEADER_BYTES = 4096
OTHER_FORMAT_PATTERN = re.compile(r'"(features|geometry|shapes)"\s*:')  # GeoJSON and labelme


class BoxLabelError(DataError):
    """The labels are boxes, where masks or polygons are needed."""


class ImageObjects(NamedTuple):
    """One image's size and objects, from a format that is not COCO's.

    Attributes:
        annotations: COCO annotations without ids. A `category`, if they have one, is the class.
        dropped_counts: The objects that were left out, by cause.
    """

    height: int
    width: int
    annotations: list[CocoRecord]
    dropped_counts: Counter[str]


def is_coco_file(path: str) -> bool:
    """Return whether `path` is a JSON file whose start is not that of another label format."""
    if not (path.lower().endswith(".json") and os.path.isfile(path)):
        return False
    with open(path, "rb") as file:
        header = file.read(HEADER_BYTES)
    return not OTHER_FORMAT_PATTERN.search(header.decode(json.detect_encoding(header), "ignore"))


def read_coco_objects(path: str) -> CocoContent:
    """Call `read_coco` for a detector. Unless the file is large, the result is cached."""
    if os.path.isfile(path) and os.path.getsize(path) <= MAX_CACHED_FILE_BYTES:
        return read_cached(read_coco, [path], True)
    return read_coco(path, uses_boxes=True)


def read_coco(path: StrPath, uses_boxes: bool = False) -> CocoContent:
    """Read and validate a COCO file, and fill in the fields that pycocotools requires.

    The result has the additional key `dropped_counts`, which counts the removed objects and
    polygons by cause.

    Args:
        uses_boxes: Whether to check the boxes' format and their agreement with the segmentations.
    """
    content = read_json(path)
    if not isinstance(content, dict):
        raise DataError(f"{path} is not a COCO file: it needs images, annotations and categories.")
    content.setdefault("info", {})
    if not content.get("annotations"):  # the file of a test set lists only images
        content.update(annotations=[], categories=content.get("categories") or [])
    for section in REQUIRED_FIELDS:
        _validate_section(path, section, content.get(section))
    _validate_images(path, content["images"])
    annotations, dropped_counts = _clean_annotations(path, content, uses_boxes)
    # pycocotools merges annotations with equal ids, and scores a match with id 0 as a miss.
    for annotation_id, annotation in enumerate(annotations, start=1):
        annotation["id"] = annotation_id
    content["categories"] = _drop_parent_categories(content)
    content.update(annotations=annotations, dropped_counts=dropped_counts)
    return content


def get_category_name(category: CocoRecord) -> str:
    """Return the category's name in the form of `normalize_class_name`."""
    return normalize_class_name(category["name"])


def get_category_names(content: CocoContent) -> list[str]:
    """Return the category names in the order of their ids, regardless of the file's order."""
    categories = sorted(content["categories"], key=lambda category: category["id"])
    return [get_category_name(category) for category in categories]


def get_category_ids(
    content: CocoContent, class_names: Sequence[str], path: StrPath, allow_missing: bool = False
) -> list[Any]:
    """Return the category id in `content` for each of `class_names`.

    With `allow_missing`, a class that the file does not list gets None, unless the file seems to
    misspell it, or has objects and lists none of the classes.
    """
    ids_by_name = defaultdict(list)
    for category in content["categories"]:
        ids_by_name[get_category_name(category)].append(category["id"])
    other_names = ids_by_name.keys() - set(map(normalize_class_name, class_names))
    if content["annotations"] and len(other_names) == len(ids_by_name):
        allow_missing = False
    category_ids = []
    for name in class_names:
        matches = ids_by_name.get(normalize_class_name(name), [])
        if len(matches) > 1:
            raise DataError(f"In {path}, the categories {matches} are all {name!r}. Merge them.")
        if matches:
            category_ids.append(matches[0])
        elif allow_missing and not _has_similar_name(name, other_names):
            category_ids.append(None)
        else:
            category_names = get_category_names(content)
            raise DataError(
                f"The class {name!r} matches no category in {path}, which has "
                f"{format_truncated_list(category_names, 8) or 'none'}."
                f"{suggest_close_match(name, category_names)} Correct class_names, or add the "
                "category. For your own classes, use mask_rcnn_veca_b_custom.py."
            )
    return category_ids


def _has_similar_name(name: str, candidates: Iterable[str]) -> bool:
    """Return whether a candidate is a likely misspelling of `name`, ignoring letter case.

    Names with different digits, such as class_1 and class_2, are never similar.
    """
    digits = re.findall(r"\d+", name)
    folded_names = [other.casefold() for other in candidates if re.findall(r"\d+", other) == digits]
    matches = difflib.get_close_matches(
        name.casefold(), folded_names, n=1, cutoff=MIN_MISSPELLING_SIMILARITY
    )
    return bool(matches)


def _validate_section(path: StrPath, section: str, records: object) -> None:
    """Check the fields of a section's records, and convert integral floats to `int` in place."""
    if not isinstance(records, list):
        raise DataError(f"{path} has no list of {section}. Export it in COCO's format.")
    for index, record in enumerate(records):
        problem = _find_record_problem(section, record)
        if problem:
            raise DataError(f"In {path}, {section}[{index}] {problem}")
        # pandas writes 12.0 for 12, and pycocotools looks up only `int` ids.
        for field in INTEGER_FIELDS:
            if isinstance(record.get(field), float) and record[field].is_integer():
                record[field] = int(record[field])


def _find_record_problem(section: str, record: object) -> str | None:
    """Return the end of an error message if a field is missing or has the wrong type."""
    if not isinstance(record, dict):
        record = {}
    missing_fields = [field for field in REQUIRED_FIELDS[section] if record.get(field) is None]
    if missing_fields:
        return f"lacks {', '.join(missing_fields)}. Add it."
    if any(isinstance(record.get(field), list | dict) for field in ID_FIELDS):
        return "has an id that is not a number. Correct it."
    for field in NUMERIC_FIELDS.get(section, ()):
        if not _is_number(record.get(field) or 0):
            return f"has {field} {record[field]!r}. Make it a number, with no quotes."
    return None


def _validate_images(path: StrPath, images: list[CocoRecord]) -> None:
    """Check the image sizes, and convert each `file_name` to forward slashes in place."""
    if not images:
        raise DataError(f"{path} lists no images, so this split is empty. Export it again.")
    for image in images:
        image["file_name"] = str(image["file_name"]).replace("\\", "/")
        for field in ("width", "height"):
            if not isinstance(image[field], int) or image[field] <= 0:
                raise DataError(
                    f"In {path}, {image['file_name']} has {field} {image[field]!r}. Set it to a "
                    "positive integer, in pixels."
                )


def _collect_unique_ids(path: StrPath, section: str, content: CocoContent) -> set[Any]:
    """Return the ids of a section's records, or raise `DataError` if any is repeated."""
    id_counts = Counter(record["id"] for record in content[section])
    repeated_ids = [record_id for record_id, count in id_counts.items() if count > 1]
    if repeated_ids:
        raise DataError(
            f"In {path}, {section} share the ids {format_truncated_list(repeated_ids)}. "
            "Renumber them."
        )
    return set(id_counts)


def _clean_annotations(
    path: StrPath, content: CocoContent, uses_boxes: bool
) -> tuple[list[CocoRecord], Counter[str]]:
    """Return the usable annotations, and the counts of what was dropped by cause."""
    valid_ids = dict(
        image_id=_collect_unique_ids(path, "images", content),
        category_id=_collect_unique_ids(path, "categories", content),
    )
    image_sizes = {image["id"]: (image["height"], image["width"]) for image in content["images"]}
    dropped_counts: Counter[str] = Counter()
    usable_annotations = []
    intact_annotations = []  # a segmentation that lost a polygon need not span its box
    for default_id, annotation in enumerate(content["annotations"], start=1):
        annotation.setdefault("id", default_id)
        degenerate_count = dropped_counts[DEGENERATE_POLYGON_CAUSE]
        try:
            _check_annotation(annotation, valid_ids)
            height, width = image_sizes[annotation["image_id"]]
            if _clean_annotation(annotation, height, width, dropped_counts):
                usable_annotations.append(annotation)
        except AnnotationError as error:
            raise DataError(f"In {path}, annotation {annotation['id']} {error}") from None
        if dropped_counts[DEGENERATE_POLYGON_CAUSE] == degenerate_count:
            intact_annotations.append(annotation)
    _check_box_units(path, content["annotations"])
    if uses_boxes:
        check_boxes(path, intact_annotations, image_sizes)
    return usable_annotations, dropped_counts


def _check_annotation(annotation: CocoRecord, valid_ids: dict[str, set[Any]]) -> None:
    for field, ids in valid_ids.items():
        if annotation[field] not in ids:
            raise AnnotationError(
                f"has {field} {annotation[field]!r}, which the file does not define. Add it, or "
                "remove the annotation."
            )
    box = annotation["bbox"]
    if not (isinstance(box, list) and len(box) == 4 and all(map(_is_coordinate, box))):
        raise AnnotationError(
            f"has the bbox {box!r}. Set it to four numbers: x, y, width, height, in pixels."
        )


def _clean_annotation(
    annotation: CocoRecord, image_height: int, image_width: int, dropped_counts: Counter[str]
) -> bool:
    """Normalize `annotation` in place, update `dropped_counts`, and return whether it is usable."""
    annotation["iscrowd"] = int(bool(annotation.get("iscrowd") or annotation.pop("ignore", 0)))
    if annotation.get("segmentation"):
        segmentation, degenerate_count = clean_segmentation(
            annotation["segmentation"], image_height, image_width
        )
        annotation["segmentation"] = segmentation
        if degenerate_count:
            dropped_counts[DEGENERATE_POLYGON_CAUSE] += degenerate_count
        if not segmentation:
            dropped_counts["objects with no other polygon"] += 1
            return False
    x, y, width, height = annotation["bbox"]
    is_outside = x >= image_width or y >= image_height or x + width <= 0 or y + height <= 0
    if is_outside or width < 0 or height < 0:
        dropped_counts["objects outside their image, or of negative size"] += 1
        return False
    if (annotation.get("area") or 0) <= 0:
        annotation["area"] = width * height
    return True


def _check_box_units(path: StrPath, annotations: Sequence[CocoRecord]) -> None:
    if annotations and all(max(annotation["bbox"]) <= 1 for annotation in annotations):
        raise DataError(
            f"In {path}, no bbox value exceeds 1, so the boxes are fractions of the image size. "
            "Multiply them by its width and height, because COCO's boxes are in pixels."
        )


def _drop_parent_categories(content: CocoContent) -> list[CocoRecord]:
    """Return the categories, except unused ones that are only another's `supercategory`.

    Roboflow adds such a category to its exports.
    """
    used_ids = {annotation["category_id"] for annotation in content["annotations"]}
    supercategories = [category.get("supercategory") for category in content["categories"]]
    categories = []
    for category in content["categories"]:
        # COCO's "person" is its own supercategory, and is a real class.
        is_own_parent = category.get("supercategory") == category["name"]
        is_parent = category["name"] in supercategories and not is_own_parent
        if category["id"] in used_ids or not is_parent:
            categories.append(category)
    return categories


def _is_number(value: object) -> bool:
    """Return whether `value` is a finite number in the int64 range. `json` also parses NaN."""
    return isinstance(value, int | float) and abs(value) < 2**63


def _is_coordinate(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) <= MAX_COORDINATE
