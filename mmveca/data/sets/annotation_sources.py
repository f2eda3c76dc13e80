"""Object annotations from any supported label format, all in COCO's format.

A source is a dict of `read_source`'s arguments. A dataset and its evaluator read the same source.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from mmveca.config_tree import Options
from mmveca.data.labels.cells import is_box_in_cells
from mmveca.data.labels.class_lists import find_class_list
from mmveca.data.labels.coco import (
    CocoContent,
    CocoRecord,
    get_category_name,
    get_category_names,
    is_coco_file,
    read_coco,
    read_coco_objects,
)
from mmveca.data.labels.colors import get_color_class_names
from mmveca.data.labels.polygon_files import PolygonSelection, is_polygon_file, read_polygon_file
from mmveca.data.labels.polygons import check_guessed_field, is_background
from mmveca.data.pixels import listing
from mmveca.data.pixels.exclusion import EXCLUDE_KEY, parse_patterns
from mmveca.data.pixels.reading_options import LABEL_KEYS, SUFFIX_KEYS, ReadingOptions
from mmveca.data.sets.object_conversion import DEFAULT_CLASS_NAME, convert_to_coco
from mmveca.data.sets.object_files import OBJECT_LABEL_SUFFIXES, ObjectFiles, find_object_files
from mmveca.data.sets.pairing import (
    check_pairs,
    get_suffixes,
    select_listed_images,
    suggest_other_label_formats,
)
from mmveca.errors import DataError, format_truncated_list

IMAGE_IDS_PER_PART = 10**9
SOURCE_READING_KEYS = (*SUFFIX_KEYS, *LABEL_KEYS, "class_colors", "image_pages", EXCLUDE_KEY)


class FoundClasses(NamedTuple):
    """A source's classes.

    Attributes:
        origin: "declared" for a complete list, "objects" for the names that occur, or "indices"
            for the numbers that occur in YOLO files without a class list.
    """

    names: list[str]
    origin: str


def select_label_options(reading: Options) -> dict[str, Any]:
    """Return those of the reading options that affect `read_source`."""
    return ReadingOptions.from_config(reading).to_dict(SOURCE_READING_KEYS)


def get_annotation_source(dataset: Options) -> dict[str, Any]:
    """Return the arguments of `read_source` for the config of a `CheckedCocoDataset`."""
    root = dataset.get("data_root") or ""
    path = os.path.join(root, dataset["ann_file"])
    source = dict(ann_file=path, part=dataset.get("part"))
    if dataset.get("image_list"):
        source["image_list"] = os.path.join(root, dataset["image_list"])
    source.update({key: dataset[key] for key in ("names", "ground") if dataset.get(key)})
    reading = ReadingOptions.from_dataset(dataset).to_dict(SOURCE_READING_KEYS)
    is_other_format = os.path.isdir(path) or (is_polygon_file(path) and not is_coco_file(path))
    selects_images = "image_list" in source or "names" in source or EXCLUDE_KEY in reading
    if os.path.exists(path) and (is_other_format or selects_images):
        data_prefix = dataset.get("data_prefix") or {}
        metainfo = dataset.get("metainfo") or {}
        source.update(reading)
        source["photo_folder"] = os.path.join(root, data_prefix.get("img", ""))
        source["classes"] = metainfo.get("classes", ())
    return source


def read_source(
    ann_file: str,
    part: int | None = None,
    image_list: str | None = None,
    photo_folder: str | None = None,
    classes: Sequence[str] = (),
    names: Sequence[str] = (),
    ground: Options | None = None,
    **reading: Any,
) -> CocoContent:
    """Read a split's annotations. Dumped configs store these arguments in `sources`.

    Each image has the additional key `sample_name`, which image lists and `names` refer to.

    Args:
        ann_file: A label file for all images, or a directory of label files.
        part: The split's index among concatenated datasets, which makes its image ids unique.
        image_list: A text file that selects the images.
        photo_folder: The image directory. A COCO file can be read without it.
        classes: The config's class names, for labels that do not name their classes.
        names: The sample names that select the images, instead of `image_list`.
        ground: `dict(grid=, cells=)`, to keep the objects whose box center is in those cells.
        reading: The reading options of `SOURCE_READING_KEYS`.
    """
    if photo_folder is None:
        files = _index_coco_images(ann_file)
    else:
        photo_folder = os.path.normpath(photo_folder)
        ann_file = os.path.normpath(ann_file)
        files = find_object_files(photo_folder, ann_file, reading)
    if image_list and not names:
        excluded_files = listing.list_excluded_files(photo_folder or "", parse_patterns(reading))
        names = select_listed_images(files.image_paths, image_list, excluded_files)
    is_subset = bool(image_list or names)
    image_paths = files.image_paths
    if is_subset:
        _check_names(names, image_paths, ann_file)
        image_paths = {name: image_paths[name] for name in names}
    if not image_paths:
        raise listing.make_empty_split_error(photo_folder or ann_file)
    suffixes = get_suffixes(reading)
    check_pairs(image_paths, files.label_paths, ann_file, suffixes, is_subset=is_subset)

    if files.coco:
        content = files.coco
        _keep_images(content, image_paths)
    else:
        options = ReadingOptions.from_config(reading)
        directory = photo_folder or ""
        content = convert_to_coco(files, list(image_paths), directory, ann_file, options, classes)
    _remove_duplicates(content)
    if ground:
        _keep_objects_in_cells(content, ground)
    if part is not None:
        _renumber_images(content, first_id=part * IMAGE_IDS_PER_PART)
    return content


def find_class_names(source: Options) -> FoundClasses:
    """Find the classes of a source that has a `photo_folder`, and no `classes`."""
    label_path = os.path.normpath(source["ann_file"])
    files = find_object_files(os.path.normpath(source["photo_folder"]), label_path, source)
    if files.coco:
        return FoundClasses(get_category_names(files.coco), "declared")
    if files.label_format == "yolo":
        class_list = find_class_list(label_path)
        if class_list:
            return FoundClasses(list(class_list.names.values()), "declared")
        return FoundClasses(get_category_names(read_source(**source)), "indices")
    color_names = get_color_class_names(source.get("class_colors"))
    if files.label_format == "masks" and color_names:
        return FoundClasses([name for name in color_names if not is_background(name)], "declared")
    if files.label_format == "polygons":
        selection = PolygonSelection.from_options(ReadingOptions.from_config(source))
        paths = dict.fromkeys(files.label_paths.values())
        check_guessed_field([read_polygon_file(path, selection) for path in paths])
    return FoundClasses(get_category_names(read_source(**source)), "objects")


def read_dataset_class_names(dataset: Options) -> list[str]:
    """Return the classes for the config of a `CheckedCocoDataset`, or [] if they have no names."""
    source = get_annotation_source(dataset)
    with suggest_other_label_formats(dataset.get("data_root"), OBJECT_LABEL_SUFFIXES):
        if "photo_folder" not in source:
            return get_category_names(read_coco(source["ann_file"]))
        class_names, origin = find_class_names(source)
    if class_names and origin == "indices":
        return []
    return class_names or [DEFAULT_CLASS_NAME]


def _index_coco_images(path: str) -> ObjectFiles:
    """Name the images of a COCO file after their `file_name`, without listing their directory."""
    content = read_coco_objects(path)
    for image in content["images"]:
        image["sample_name"] = listing.get_stem(image["file_name"])
    image_paths = {image["sample_name"]: image["file_name"] for image in content["images"]}
    return ObjectFiles("coco", image_paths, dict.fromkeys(image_paths, path), content)


def _check_names(names: Sequence[str], known_names: Collection[str], label_path: str) -> None:
    unknown_names = [name for name in names if name not in known_names]
    if unknown_names:
        raise DataError(
            f"The dataset's names has {format_truncated_list(unknown_names)}, which are not among "
            f"the images of {label_path}. Restore the images, or remove them from names."
        )


def _keep_images(content: CocoContent, names: Collection[str]) -> None:
    content["images"] = [image for image in content["images"] if image["sample_name"] in names]
    image_ids = {image["id"] for image in content["images"]}
    content["annotations"] = [
        annotation for annotation in content["annotations"] if annotation["image_id"] in image_ids
    ]


def _keep_objects_in_cells(content: CocoContent, split_cells: Options) -> None:
    """Keep the objects whose box center is in one of the cells, which `cells.py` describes."""
    image_sizes = {image["id"]: (image["height"], image["width"]) for image in content["images"]}
    annotations = []
    for annotation in content["annotations"]:
        left, top, width, height = annotation["bbox"]
        box = (left, top, left + width, top + height)
        if is_box_in_cells(split_cells, box, image_sizes[annotation["image_id"]]):
            annotations.append(annotation)
    content["annotations"] = annotations


def _remove_duplicates(content: CocoContent) -> None:
    """Keep one of several identical annotations, of which a detector could match only one."""
    segmentations_by_box: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    unique_annotations = []
    for annotation in content["annotations"]:
        key = (annotation["image_id"], annotation["category_id"], annotation["iscrowd"])
        seen_segmentations = segmentations_by_box[(*key, *annotation["bbox"])]
        if annotation.get("segmentation") not in seen_segmentations:
            seen_segmentations.append(annotation.get("segmentation"))
            unique_annotations.append(annotation)
    duplicate_count = len(content["annotations"]) - len(unique_annotations)
    if duplicate_count:
        content["dropped_counts"]["repeated annotations"] = duplicate_count
    content["annotations"] = unique_annotations


def _renumber_images(content: CocoContent, first_id: int) -> None:
    new_ids = {image["id"]: first_id + index for index, image in enumerate(content["images"])}
    for image in content["images"]:
        image["id"] = new_ids[image["id"]]
    for annotation in content["annotations"]:
        annotation["image_id"] = new_ids[annotation["image_id"]]


def merge_sources(parts: Sequence[CocoContent]) -> CocoContent:
    """Concatenate results of `read_source` with distinct image ids. Categories match by name."""
    if len(parts) == 1:
        return parts[0]
    category_ids_by_name: dict[str, int] = {}
    images = []
    annotations: list[CocoRecord] = []
    for content in parts:
        new_category_ids = {}
        for category in content["categories"]:
            name = get_category_name(category)
            category_ids_by_name.setdefault(name, len(category_ids_by_name) + 1)
            new_category_ids[category["id"]] = category_ids_by_name[name]
        images += content["images"]
        for annotation in content["annotations"]:
            category_id = new_category_ids[annotation["category_id"]]
            annotations.append(dict(annotation, id=len(annotations) + 1, category_id=category_id))
    categories = [
        dict(id=category_id, name=name) for name, category_id in category_ids_by_name.items()
    ]
    return dict(info={}, images=images, annotations=annotations, categories=categories)
