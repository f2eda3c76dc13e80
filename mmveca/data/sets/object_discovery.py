"""Discovery of a detection dataset's splits and classes, for `fit`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from mmveca.config_tree import Options
from mmveca.data.labels import yolo
from mmveca.data.labels.coco import BoxLabelError, CocoContent
from mmveca.data.labels.polygons import is_background, sort_class_names
from mmveca.data.sets import layouts
from mmveca.data.sets.annotation_sources import (
    find_class_names,
    read_source,
    select_label_options,
)
from mmveca.data.sets.discovery import (
    DatasetSplit,
    describe_validation_set,
    find_split,
    make_detection_paths,
)
from mmveca.data.sets.object_conversion import DEFAULT_CLASS_NAME
from mmveca.data.sets.object_files import ObjectFiles, find_object_files
from mmveca.data.sets.pairing import PairedFiles, get_suffixes
from mmveca.errors import DataError

if TYPE_CHECKING:
    from mmveca.data.sets.detection import CheckedCocoDataset


def find_object_split(
    root: str,
    split: str,
    reading: Options,
    directories: Sequence[str | None] = (None, None),
    *,
    with_masks: bool,
) -> DatasetSplit | None:
    """Find one split of a detection dataset, with the arguments and the result of `find_split`.

    Args:
        with_masks: Whether each object needs a mask. Boxes alone then raise `BoxLabelError`.
    """
    return find_split(
        root,
        split,
        reading,
        directories,
        conventions=layouts.INSTANCE_CONVENTIONS if with_masks else layouts.BOX_CONVENTIONS,
        pair_files=partial(_pair_files, with_masks=with_masks),
    )


def _pair_files(
    image_directory: str, label_path: str, reading: Options, *, with_masks: bool
) -> PairedFiles:
    files = find_object_files(image_directory, label_path, reading)
    box_path = _find_box_file(files) if with_masks else None
    if box_path:
        raise BoxLabelError(
            f"{box_path} has boxes without masks or polygons, which --task instances needs. Pass "
            "--task boxes, or export the objects' outlines."
        )
    return PairedFiles(files.image_paths, files.label_paths)


def _find_box_file(files: ObjectFiles) -> str | None:
    """Return the first label file that has an object without a mask."""
    for path in files.list_paired_paths():
        if files.label_format == "voc":
            return path
        if files.label_format == "yolo" and yolo.has_boxes(path):
            return path
        if files.coco and not all(item.get("segmentation") for item in files.coco["annotations"]):
            return path
    return None


def build_object_dataset_options(root: str, split: DatasetSplit) -> dict[str, Any]:
    """Return the paths of a `CheckedCocoDataset` that reads the directories of `split`."""
    return dict(make_detection_paths(split.data_prefix), data_root=root)


def _build_source(root: str, split: DatasetSplit, reading: Options) -> dict[str, Any]:
    return dict(
        select_label_options(reading),
        ann_file=os.path.join(root, split.data_prefix["seg_map_path"]),
        photo_folder=os.path.join(root, split.data_prefix["img_path"]),
        names=list(split.images),
    )


def read_split_objects(
    root: str, split: DatasetSplit, reading: Options, class_names: Sequence[str] | None
) -> CocoContent:
    """Read the objects of the images of `split`, as `read_source` returns them.

    Each image has its key in `split.images` as `sample_name`. The categories may include others
    than `class_names`, so match them with `get_category_ids`.
    """
    return read_source(**_build_source(root, split, reading), classes=class_names or ())


def _is_yolo(split: DatasetSplit) -> bool:
    return next(iter(split.labels.values())).lower().endswith(".txt")


def _check_label_files_exist(root: str, splits: Sequence[DatasetSplit]) -> None:
    """Reject an empty label directory, which means no objects only if all labels are YOLO's."""
    if all(map(_is_yolo, splits)):
        return
    for split in splits:
        if not any(map(os.path.exists, split.labels.values())):
            raise DataError(
                f"{os.path.join(root, split.data_prefix['seg_map_path'])} has no label file for "
                f"the images of {split.source}. Add their labels, or remove that split."
            )


def find_object_class_names(
    root: str, splits: Sequence[DatasetSplit], reading: Options
) -> list[str]:
    """Return the classes that `reading` or the labels declare, or else those found in `splits`."""
    _check_label_files_exist(root, splits)
    class_names = reading.get("class_names")
    if isinstance(class_names, str):
        class_names = [class_names]
    if class_names and _is_yolo(splits[0]):  # YOLO's indices count every name.
        return list(map(str, class_names))
    if class_names:
        return [str(name) for name in class_names if not is_background(str(name))]

    object_names: set[str] = set()
    origins = set()
    for split in splits:
        names, origin = find_class_names(_build_source(root, split, reading))
        if origin == "declared":
            return names
        object_names.update(names)
        origins.add(origin)
    if len(origins) > 1:
        raise DataError(
            f"Only one split has YOLO files in {root}, and no class list names their indices. Add "
            "a classes.txt, or set class_names."
        )
    if origin == "indices" and object_names:
        return [f"class {index}" for index in range(max(map(int, object_names)) + 1)]
    return sort_class_names(object_names) or [DEFAULT_CLASS_NAME]


def describe_object_validation_set(dataset: CheckedCocoDataset, root: str) -> dict[str, Any]:
    """Return `dataset_meta["validation"]`, with which `test` finds these images under a root."""
    reading = dataset.reading.to_dict()
    return describe_validation_set(
        root,
        dict(img_path=dataset.data_prefix["img"], seg_map_path=dataset.ann_file),
        dataset.image_paths_by_stem,
        get_suffixes(reading),
        dataset.split_cells,
        reading,
    )
