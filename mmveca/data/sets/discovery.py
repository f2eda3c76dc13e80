"""Discovery of a dataset's splits under its root, for a config's datasets and for `fit`."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mmengine.config import ConfigDict

from mmveca.config_tree import Options, get_type_name, iter_nested_dicts, to_comparable
from mmveca.data.labels.class_lists import ClassList, find_class_list
from mmveca.data.pixels import listing
from mmveca.data.pixels.exclusion import EXCLUDE_KEY, make_pattern_relative, parse_patterns
from mmveca.data.sets.class_directories import list_class_images
from mmveca.data.sets.layouts import (
    BOX_CONVENTIONS,
    INSTANCE_CONVENTIONS,
    SEMANTIC_CONVENTIONS,
    SPLIT_DIRECTORIES,
    Conventions,
    Layout,
    find_image_list,
    find_unsplit_image_directory,
    find_unsplit_layout,
    has_paths,
    iter_layouts,
    may_hold_objects,
)
from mmveca.data.sets.object_files import find_object_files
from mmveca.data.sets.pairing import (
    PairedFiles,
    check_pairs,
    find_labels,
    get_suffixes,
    select_listed_images,
    suggest_other_label_formats,
)
from mmveca.errors import DataError, format_truncated_list

SEGMENTATION_DATASET_TYPES = ("CheckedSegDataset", "CheckedADE20KDataset", "RasterSegDataset")
# The default paths of the shipped configs. The group is the split.
DEFAULT_COCO_FILE = re.compile(r"annotations/instances_(train|val|test)2017\.json")
DEFAULT_IMAGE_DIRECTORY = re.compile(r"images/(train|val|test)")
# Takes the image directory, the label path and the reading options.
PairingFunction = Callable[[str, str, Options], PairedFiles]


def apply_detected_layout(dataset: ConfigDict) -> None:
    """Replace a dataset config's default paths with the layout that exists under its `data_root`.

    Paths that the user changed are kept.
    """
    root = dataset.get("data_root") or ""
    dataset_type = get_type_name(dataset)
    validation_record = dataset.pop("validation", None)
    if validation_record and "val" in str(dataset.get("data_prefix") or dataset.get("split")):
        dataset.update(_find_recorded_validation_set(root, validation_record, dataset_type))
    if "names" in dataset:
        return
    if dataset_type == "CheckedCocoDataset":
        dataset.update(_detect_detection_options(root, dataset))
    elif dataset_type in SEGMENTATION_DATASET_TYPES:
        dataset.update(_detect_segmentation_options(root, dataset))
    elif dataset_type == "CheckedImageFolder":
        dataset.update(_detect_classification_options(root, dataset))


def _detect_detection_options(root: str, dataset: Options) -> Options:
    match = DEFAULT_COCO_FILE.fullmatch(dataset["ann_file"])
    if match is None or has_paths(root, dataset["ann_file"]):
        return {}
    transforms = iter_nested_dicts(dataset.get("pipeline"))
    with_masks = any(transform.get("with_mask") for transform in transforms)
    conventions = INSTANCE_CONVENTIONS if with_masks else BOX_CONVENTIONS
    for layout in iter_layouts(root, match[1], conventions):
        if may_hold_objects(root, layout):
            options = make_detection_paths(_make_data_prefix(layout))
            if layout.image_list:
                options["image_list"] = layout.image_list
            return options
    return {}


def _detect_segmentation_options(root: str, dataset: Options) -> Options:
    data_prefix = dataset.get("data_prefix") or {}
    match = DEFAULT_IMAGE_DIRECTORY.fullmatch(str(data_prefix.get("img_path")))
    if match is None or dataset.get("ann_file"):
        return {}
    split = match[1]
    if data_prefix.get("seg_map_path") != f"annotations/{split}":
        return {}
    for layout in iter_layouts(root, split, SEMANTIC_CONVENTIONS):
        if has_paths(root, layout.image_directory, layout.label_path):
            options: dict[str, object] = dict(data_prefix=_make_data_prefix(layout))
            if layout.image_list:
                options["ann_file"] = layout.image_list
            return options
    if split == "test":  # a test set may have no labels
        for name in SPLIT_DIRECTORIES[split]:
            if has_paths(root, f"images/{name}"):
                return dict(data_prefix=dict(data_prefix, img_path=f"images/{name}"))
    return {}


def _detect_classification_options(root: str, dataset: Options) -> Options:
    if dataset.get("data_prefix"):
        return {}
    for name in SPLIT_DIRECTORIES.get(dataset.get("split", ""), ()):
        if has_paths(root, name):
            return dict(split=name)
    return {}


def _make_data_prefix(layout: Layout) -> dict[str, str]:
    return dict(img_path=layout.image_directory, seg_map_path=layout.label_path)


def make_detection_paths(data_prefix: Mapping[str, str]) -> dict[str, Any]:
    """Convert a segmentation dataset's `data_prefix` to the options of a `CheckedCocoDataset`."""
    image_directory = os.path.join(data_prefix["img_path"], "")
    return dict(ann_file=data_prefix["seg_map_path"], data_prefix=dict(img=image_directory))


def compute_image_fingerprint(name: str, path: str) -> str:
    """Hash an image's name and file size, so that a model can record it without revealing it."""
    return hashlib.sha256(os.fsencode(f"{name} {os.path.getsize(path)}")).hexdigest()[:12]


def describe_validation_set(
    root: str,
    data_prefix: Mapping[str, str],
    image_paths: Mapping[str, str],
    suffixes: Sequence[str],
    split_cells: Options | None,
    reading: Options,
) -> dict[str, Any]:
    """Return `dataset_meta["validation"]`. Its paths are relative to `root`, which it hides.

    Its `marks` are the images' fingerprints, and its `ground` holds the cells of a single raster.
    """
    record = dict(
        data_prefix={key: os.path.relpath(path, root) for key, path in data_prefix.items()},
        suffixes=list(suffixes),
        marks=sorted(compute_image_fingerprint(name, path) for name, path in image_paths.items()),
        ground=to_comparable(split_cells),
    )
    patterns = [make_pattern_relative(pattern, root) for pattern in parse_patterns(reading)]
    if patterns:
        record[EXCLUDE_KEY] = patterns
    return record


def _list_recorded_images(root: str, record: Options, dataset_type: str) -> dict[str, str]:
    """Return the paths, by name, of all images in the directory of a validation record."""
    paths = {key: os.path.join(root, path) for key, path in record["data_prefix"].items()}
    if dataset_type == "CheckedImageFolder":
        return list_class_images(paths["img_path"], parse_patterns(record))
    img_suffix, seg_map_suffix = record["suffixes"]
    reading = dict(record, img_suffix=img_suffix, seg_map_suffix=seg_map_suffix)
    if dataset_type == "CheckedCocoDataset":
        return find_object_files(paths["img_path"], paths["seg_map_path"], reading).image_paths
    return _pair_semantic_files(paths["img_path"], paths["seg_map_path"], reading).image_paths


def _find_recorded_validation_set(root: str, record: Options, dataset_type: str) -> Options:
    """Return the dataset options that read a model's validation set, or {} if `root` lacks it.

    Args:
        record: What `fit` stored in the model, as `describe_validation_set` returns it.
    """
    data_prefix = record["data_prefix"]
    if not has_paths(root, *data_prefix.values()):
        return {}
    image_directory = os.path.join(root, data_prefix["img_path"])
    image_paths = _list_recorded_images(root, record, dataset_type)
    fingerprints = set(record["marks"])
    names = []
    for name, path in image_paths.items():
        if compute_image_fingerprint(name, path) in fingerprints:
            names.append(name)
    if not names:
        return {}
    if len(names) < len(fingerprints):
        raise DataError(
            f"{image_directory} holds only {len(names)} of the {len(fingerprints)} images that the "
            "model was validated on, as val.txt lists them. Restore the others, or test with a "
            "config."
        )
    options = dict(data_prefix=data_prefix, names=names)
    if dataset_type == "CheckedCocoDataset":
        options.update(make_detection_paths(data_prefix))
    if record.get("ground"):
        options["ground"] = record["ground"]
    return options


class DatasetSplit(NamedTuple):
    """One split of a dataset.

    Attributes:
        data_prefix: The image directory as `img_path`, and the label path as `seg_map_path`.
        images: Each image's path, by its name: its relative path without the suffix.
        labels: The path of each image's labels, by the image's name.
        source: The image list, or else the image directory with a trailing slash.
    """

    data_prefix: dict[str, str]
    images: dict[str, str]
    labels: dict[str, str]
    source: str

    def find_class_list(self, root: str) -> ClassList | None:
        """Return the class list that is nearest to this split's labels, within `root`."""
        label_path = os.path.normpath(os.path.join(root, self.data_prefix["seg_map_path"]))
        return find_class_list(label_path, root)

    def select_images(self, names: Iterable[str]) -> DatasetSplit:
        """Return the subset of this split with these image names."""
        images = {name: self.images[name] for name in names}
        labels = {name: self.labels[name] for name in images}
        return self._replace(images=images, labels=labels)


def _pair_semantic_files(image_directory: str, label_path: str, reading: Options) -> PairedFiles:
    return find_labels(image_directory, label_path, *get_suffixes(reading), parse_patterns(reading))


def find_split(
    root: str,
    split: str,
    reading: Options,
    directories: Sequence[str | None] = (None, None),
    *,
    conventions: Conventions = SEMANTIC_CONVENTIONS,
    pair_files: PairingFunction = _pair_semantic_files,
) -> DatasetSplit | None:
    """Find one split, and pair its images with their labels, by default for semantic segmentation.

    Args:
        reading: The reading options, of which the suffixes and `exclude_files` apply.
        directories: The image directory and the label path, each None unless the user set it.

    Returns:
        None if the split is absent or empty. That is an error for the training split, and for a
        split whose `directories` are set.
    """
    if not os.path.isdir(root):
        raise DataError(
            f"{root} is not a directory. Pass the one that holds the images and labels."
        )
    if any(directories):
        layout = _complete_user_layout(root, split, conventions, *directories)
    else:
        layout = _detect_layout(root, split, conventions)
    if layout is None:
        return None
    is_required = split == "train" or any(directories)
    with suggest_other_label_formats(root, conventions.label_suffixes):
        return _build_split(root, layout, reading, pair_files, is_required)


def _complete_user_layout(
    root: str,
    split: str,
    conventions: Conventions,
    image_directory: str | None,
    label_path: str | None,
) -> Layout | None:
    """Return the layout for the user's paths, of which one may be None."""
    label_path = label_path or find_unsplit_layout(root, conventions).label_path
    if image_directory:
        return Layout(image_directory, label_path)
    image_list = find_image_list(root, split, conventions)
    if not image_list and split != "train":
        return None
    return Layout(find_unsplit_image_directory(root), label_path, image_list)


def _detect_layout(root: str, split: str, conventions: Conventions) -> Layout | None:
    for layout in iter_layouts(root, split, conventions):
        if has_paths(root, *layout):
            return layout
    if split == "train":
        return find_unsplit_layout(root, conventions)
    return None


def _build_split(
    root: str, layout: Layout, reading: Options, pair_files: PairingFunction, is_required: bool
) -> DatasetSplit | None:
    image_directory = os.path.normpath(os.path.join(root, layout.image_directory))
    label_path = os.path.normpath(os.path.join(root, layout.label_path))
    image_paths, label_paths = pair_files(image_directory, label_path, reading)
    if layout.image_list:
        excluded_files = listing.list_excluded_files(image_directory, parse_patterns(reading))
        list_path = os.path.join(root, layout.image_list)
        names = select_listed_images(image_paths, list_path, excluded_files)
        image_paths = {name: image_paths[name] for name in names}
    if not image_paths and not is_required:
        return None
    if not image_paths or not label_paths:
        entries = format_truncated_list(sorted(os.listdir(root)), 8) or "nothing"
        raise listing.MissingDataError(
            f"No label file in {root} pairs with an image: found {len(image_paths)} image(s) in "
            f"{layout.image_directory} and {len(label_paths)} label file(s) in "
            f"{layout.label_path}. The directory holds {entries}. Name the image and label "
            "directories, as in: mmveca fit DIR --images photos --labels masks"
        )
    suffixes = get_suffixes(reading)
    check_pairs(image_paths, label_paths, label_path, suffixes, is_subset=bool(layout.image_list))
    return DatasetSplit(
        data_prefix=_make_data_prefix(layout),
        images=image_paths,
        labels={name: label_paths[name] for name in image_paths},
        source=layout.image_list or f"{layout.image_directory}/",
    )
