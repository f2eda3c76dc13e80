"""Conversion of a split's masks, polygons, YOLO files or Pascal VOC files to COCO's format."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmveca.console import warn_once
from mmveca.data.labels import polygon_objects, voc, yolo
from mmveca.data.labels.class_lists import (
    ClassList,
    find_class_list,
    has_keypoints,
    normalize_class_name,
)
from mmveca.data.labels.coco import CocoContent, CocoRecord, ImageObjects
from mmveca.data.labels.file_cache import read_cached
from mmveca.data.labels.mask_directories import MaskDirectory
from mmveca.data.labels.polygons import sort_class_names
from mmveca.data.pixels.opening import list_slice_suffixes
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.sets.object_files import ObjectFiles
from mmveca.errors import DataError

DEFAULT_CLASS_NAME = "object"
# A sample name, the suffix that selects a slice of a stack, and that image's objects.
LabelledImage = tuple[str, str, ImageObjects]


def convert_to_coco(
    files: ObjectFiles,
    names: Sequence[str],
    image_directory: str,
    label_path: str,
    reading: ReadingOptions,
    classes: Sequence[str],
) -> CocoContent:
    """Read the labels of the samples `names` into the format that `read_coco` returns.

    Args:
        classes: The config's class names. Without any, the labels' own are the categories.
    """
    classes = [normalize_class_name(name) for name in classes]
    if files.label_format == "masks":
        labelled_images = _read_masks(files, names, label_path, reading, classes)
    else:
        labelled_images = _read_text_files(files, names, label_path, reading)
    class_list = None
    if files.label_format == "yolo":
        class_list = find_class_list(label_path)
        if class_list is None and classes:
            class_list = ClassList(Path("class_names"), dict(enumerate(classes)), {})

    images: list[CocoRecord] = []
    annotations: list[CocoRecord] = []
    dropped_counts: Counter[str] = Counter()
    for name, suffix, objects in labelled_images:
        file_name = os.path.relpath(files.image_paths[name], image_directory) + suffix
        size = dict(height=objects.height, width=objects.width)
        images.append(dict(size, id=len(images) + 1, file_name=file_name, sample_name=name))
        dropped_counts += objects.dropped_counts
        for annotation in objects.annotations:
            category = annotation.get("category")
            annotation["category"] = _get_class_name(
                category, classes, class_list, files.label_paths[name]
            )
            annotation.setdefault("iscrowd", 0)
            annotation.update(id=len(annotations) + 1, image_id=len(images))
            annotations.append(annotation)

    object_names = sort_class_names({annotation["category"] for annotation in annotations})
    names_by_id = dict(enumerate(dict.fromkeys([*classes, *object_names]), start=1))
    if class_list:
        names_by_id = class_list.names
    category_ids = {name: category_id for category_id, name in names_by_id.items()}
    for annotation in annotations:
        annotation["category_id"] = category_ids[annotation.pop("category")]
    return dict(
        info={},
        images=images,
        annotations=annotations,
        categories=[dict(id=category_id, name=name) for category_id, name in names_by_id.items()],
        dropped_counts=dropped_counts,
    )


def _read_masks(
    files: ObjectFiles,
    names: Sequence[str],
    directory: str,
    reading: ReadingOptions,
    classes: Sequence[str],
) -> Iterator[LabelledImage]:
    paired_paths = files.list_paired_paths()
    suffixes = {path: list_slice_suffixes(path, reading.image_pages) for path in paired_paths}
    paths = [path + suffix for path in paired_paths for suffix in suffixes[path]]
    masks = MaskDirectory(directory, paths, reading, classes)
    masks.check_classes()
    for name in names:
        path = files.label_paths[name]
        for suffix in suffixes[path]:
            objects = masks.read_image_objects(path + suffix, files.image_paths[name] + suffix)
            yield name, suffix, objects
    if masks.has_binary_masks:
        warn_once(
            f"In {directory}, masks are binary, so each connected region is one object. To "
            "separate objects that touch, give each a distinct value."
        )


def _read_text_files(
    files: ObjectFiles, names: Sequence[str], label_path: str, reading: ReadingOptions
) -> Iterator[LabelledImage]:
    image_counts = Counter(files.label_paths.values())
    is_pose = files.label_format == "yolo" and has_keypoints(label_path)
    paired_paths = files.list_paired_paths()
    has_classes = files.label_format == "polygons" and any(
        read_cached(polygon_objects.has_classified_polygon, [path], reading)
        for path in paired_paths
    )
    for name in names:
        paths = [files.label_paths[name], files.image_paths[name]]
        if list_slice_suffixes(paths[1], reading.image_pages) != [""]:
            raise DataError(
                f"{paths[1]} has several slices, and {paths[0]} labels one image. Give each slice "
                "a page of a mask file, or save the slices as separate images."
            )
        if files.label_format == "yolo":
            objects = read_cached(yolo.read_image_objects, paths, is_pose)
        elif files.label_format == "voc":
            objects = read_cached(voc.read_image_objects, paths)
        else:
            is_shared = image_counts[paths[0]] > 1
            objects = read_cached(
                polygon_objects.read_image_objects, paths, reading, is_shared, has_classes
            )
        yield name, "", objects


def _get_class_name(
    category: Any, classes: Sequence[str], class_list: ClassList | None, path: str
) -> str:
    """Return the class of an object in the file `path`.

    Args:
        category: YOLO's index into `class_list`, a name, a number as text, or None.
    """
    if class_list:
        return class_list.get_name(category, path)
    if category is None:
        if len(classes) > 1:
            raise DataError(
                f"{path} gives its objects no class, and the dataset has {len(classes)} classes. "
                "Fill in the class attribute, or name it in label_field. If all objects are of one "
                "class, set label_field=False, and list at most one in class_names."
            )
        return classes[0] if classes else DEFAULT_CLASS_NAME
    name = str(category)
    if not (name.isdecimal() and classes) or any(map(str.isdecimal, classes)):
        return name
    if not 1 <= int(name) <= len(classes):
        raise DataError(
            f"{path} has the class {name}, and class_names lists those from 1 to {len(classes)}. "
            f"List them all, leave class_names out, or set label_void={name}."
        )
    return classes[int(name) - 1]
