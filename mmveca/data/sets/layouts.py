"""The directory layouts in which a dataset's images and labels are searched for.

Every path here is relative to the dataset's `root`. The generators yield candidates in order of
precedence, and some raise `DataError` for an ambiguous layout, so consume them lazily.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from glob import glob
from itertools import product
from pathlib import Path
from typing import NamedTuple

from mmveca.data.labels.class_lists import find_dataset_yaml
from mmveca.data.labels.polygon_files import POLYGON_SUFFIXES
from mmveca.data.labels.voc import VOC_MASK_DIRECTORY, VOC_OBJECT_DIRECTORY
from mmveca.data.pixels import listing
from mmveca.data.sets.object_files import OBJECT_LABEL_SUFFIXES
from mmveca.data.sets.stem_suffixes import has_mask_suffix
from mmveca.errors import DataError, format_truncated_list
from mmveca.paths import StrPath

SPLIT_DIRECTORIES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
LABEL_DIRECTORIES = ("annotations", "labels", "masks")
# The lowercase names of directories that hold the files of all splits.
UNSPLIT_IMAGE_DIRECTORIES = ("images", "image", "img", "imgs", "jpegimages")
UNSPLIT_LABEL_DIRECTORIES = (*LABEL_DIRECTORIES, "mask", "label")
VOC_MASK_LISTS = "ImageSets/Segmentation"
VOC_BOX_LISTS = "ImageSets/Main"
OTHER_LIST_DIRECTORIES = ("", "splits", "ImageSets")
VECTOR_EXTENSIONS = ("geojson", "gpkg", "shp")
ROBOFLOW_FILE = "_annotations.coco.json"
LABEL_DIRECTORY_PATTERN = re.compile(r"mask|label|annot|truth|(?<![a-z])gt|seg[a-z]*$")
IMAGE_DIRECTORY_PATTERN = re.compile(r"image|img")
MAX_SUBDIRECTORIES = 49  # more subdirectories are classes or cases, not splits


class Layout(NamedTuple):
    """The location of one split.

    Attributes:
        label_path: A directory of label files, or one file for all images.
        image_list: A text file that lists the split's images, or "" if it has all of them.
    """

    image_directory: str
    label_path: str
    image_list: str = ""


class Conventions(NamedTuple):
    """The names that differ between tasks, each in order of precedence.

    Attributes:
        label_directories: The lowercase names that precede `UNSPLIT_LABEL_DIRECTORIES`.
        list_directories: The directories that may hold the image lists.
        train_lists: The stems of the training list, after those of `SPLIT_DIRECTORIES`. "default"
            is CVAT's in an export without splits.
        label_suffixes: Those of the label files that are not masks.
    """

    label_directories: tuple[str, ...]
    list_directories: tuple[str, ...]
    train_lists: tuple[str, ...] = ("default", "trainval")
    label_suffixes: tuple[str, ...] = OBJECT_LABEL_SUFFIXES


SEMANTIC_CONVENTIONS = Conventions(
    (VOC_MASK_DIRECTORY,), (VOC_MASK_LISTS, *OTHER_LIST_DIRECTORIES), ("default",), POLYGON_SUFFIXES
)
INSTANCE_CONVENTIONS = Conventions(
    (VOC_OBJECT_DIRECTORY, VOC_MASK_DIRECTORY),
    (VOC_MASK_LISTS, *OTHER_LIST_DIRECTORIES, VOC_BOX_LISTS),
)
BOX_CONVENTIONS = Conventions(
    ("annotations", *INSTANCE_CONVENTIONS.label_directories),
    (VOC_BOX_LISTS, VOC_MASK_LISTS, *OTHER_LIST_DIRECTORIES),
)


def has_paths(root: str, *paths: str) -> bool:
    """Return whether all `paths` exist under `root`."""
    return all(os.path.exists(os.path.join(root, path)) for path in paths)


def may_hold_objects(root: str, layout: Layout) -> bool:
    """Return whether `layout` exists, and is more than images or Pascal VOC's masks of classes."""
    if not has_paths(root, *layout) or layout.label_path.lower() == VOC_MASK_DIRECTORY:
        return False
    if layout.label_path != layout.image_directory:
        return True
    names = listing.list_files(os.path.join(root, layout.label_path))
    return any(
        name.lower().endswith(OBJECT_LABEL_SUFFIXES) or has_mask_suffix(listing.get_stem(name))
        for name in names
    )


def iter_layouts(root: str, split: str, conventions: Conventions) -> Iterator[Layout]:
    """Yield the candidate layouts of a split."""
    if conventions != SEMANTIC_CONVENTIONS:  # A search by keywords also finds these, but later.
        for name in SPLIT_DIRECTORIES[split]:
            yield Layout(name, f"{name}/{ROBOFLOW_FILE}")
    yield from _iter_declared_layouts(root, split, conventions)
    yield from _iter_standard_layouts(split)
    yield from _iter_single_file_layouts(root, split)
    layout = _find_layout_by_keywords(root, split, conventions)
    if layout is not None:
        yield layout


def find_unsplit_image_directory(root: str) -> str:
    """Return the directory that holds the images of all splits, or "." if there is none."""
    return next(iter(_match_entries(root, UNSPLIT_IMAGE_DIRECTORIES)), ".")


def find_unsplit_layout(root: str, conventions: Conventions, image_list: str = "") -> Layout:
    """Return the layout in which all splits share one image directory and one label path."""
    image_directory = find_unsplit_image_directory(root)
    if image_directory == ".":
        return Layout(*_find_unsplit_directories_by_keywords(root), image_list)
    preferred_matches = (_match_entries(root, [name]) for name in conventions.label_directories)
    label_paths = (
        next(filter(None, preferred_matches), [])
        or _match_entries(root, UNSPLIT_LABEL_DIRECTORIES)
        or _glob_extensions(root, "", ("json", *VECTOR_EXTENSIONS))
        or [image_directory]
    )
    if len(label_paths) > 1:
        raise DataError(
            f"In {root}, the labels could be any of {format_truncated_list(label_paths)}. Name one "
            "with --labels."
        )
    return Layout(image_directory, label_paths[0], image_list)


def _find_unsplit_directories_by_keywords(root: str) -> tuple[str, str]:
    """Find an image and a mask directory such as `PNGImages` and `PedMasks`, or return `root`'s."""
    image_directories = []
    mask_directories = []
    for name in _list_subdirectories(root):
        if not _has_data_files(Path(root, name), listing.IMAGE_SUFFIXES):
            continue
        if LABEL_DIRECTORY_PATTERN.search(name.lower()):
            mask_directories.append(name)
        elif IMAGE_DIRECTORY_PATTERN.search(name.lower()):
            image_directories.append(name)
    has_own_images = _has_data_files(Path(root), listing.IMAGE_SUFFIXES)
    if has_own_images or len(image_directories) != 1 or len(mask_directories) != 1:
        return ".", "."
    if may_hold_objects(root, Layout(image_directories[0], image_directories[0])):
        return ".", "."  # Both directories have images beside their labels.
    return image_directories[0], mask_directories[0]


def find_image_list(root: str, split: str, conventions: Conventions) -> str:
    """Return the non-empty text file that lists the split's images, or "" if there is none."""
    stems = list(SPLIT_DIRECTORIES[split])
    if split == "train":
        stems += conventions.train_lists
    for directory, stem in product(conventions.list_directories, stems):
        for name in _match_entries(os.path.join(root, directory), [f"{stem}.txt"]):
            if listing.read_lines(os.path.join(root, directory, name)):
                return os.path.join(directory, name)
    return ""


def _iter_standard_layouts(split: str) -> Iterator[Layout]:
    for split_directory, label_directory in product(SPLIT_DIRECTORIES[split], LABEL_DIRECTORIES):
        yield Layout(f"images/{split_directory}", f"{label_directory}/{split_directory}")
        yield Layout(f"{split_directory}/images", f"{split_directory}/{label_directory}")


def _iter_declared_layouts(root: str, split: str, conventions: Conventions) -> Iterator[Layout]:
    """Yield the layouts that the dataset's YAML file or its image lists declare."""
    yaml_path = _find_path_in_yaml(root, split)
    if yaml_path and os.path.isdir(os.path.join(root, yaml_path)):
        # YOLO derives the label directory by replacing the last "images" with "labels".
        yield Layout(yaml_path, "labels".join(yaml_path.rsplit("images", 1)))
    elif yaml_path:
        yield find_unsplit_layout(root, conventions, yaml_path)
    if _uses_image_lists(root, conventions):
        image_list = find_image_list(root, split, conventions)
        if image_list:
            yield find_unsplit_layout(root, conventions, image_list)


def _uses_image_lists(root: str, conventions: Conventions) -> bool:
    """Return whether image lists, if there are any, take precedence over split directories."""
    has_train_layout = any(has_paths(root, *layout) for layout in _iter_standard_layouts("train"))
    if not find_image_list(root, "val", conventions) and has_train_layout:
        return False
    if _match_entries(root, UNSPLIT_IMAGE_DIRECTORIES):
        return True
    return not any(has_paths(root, split) for split in SPLIT_DIRECTORIES)


def _find_path_in_yaml(root: str, split: str) -> str | None:
    """Return the split's image directory or image list, as the dataset's YAML file declares it.

    The declared path often belongs to another machine, so its longest existing tail is used.
    """
    dataset_yaml = find_dataset_yaml(Path(root))
    if dataset_yaml is None:
        return None
    entry = dataset_yaml.content.get(split)
    if not entry:
        return None
    declared_paths = [entry] if isinstance(entry, str) else list(entry)
    if len(declared_paths) > 1:
        raise DataError(
            f"{dataset_yaml.path} lists several paths for {split}. Merge them into one list of "
            "images."
        )
    if split != "train" and entry == dataset_yaml.content.get("train"):
        return None
    parts = [part for part in re.split(r"[/\\]", str(declared_paths[0])) if part.strip(".")]
    for start in range(len(parts)):
        candidate = "/".join(parts[start:])
        # Shortening `train/images` to `images` would select the images of all splits.
        drops_split = start > 0 and candidate in UNSPLIT_IMAGE_DIRECTORIES
        if not drops_split and has_paths(root, candidate):
            return candidate
    return None


def _iter_single_file_layouts(root: str, split: str) -> Iterator[Layout]:
    """Yield the layouts in which one COCO or vector file labels all images of the split."""
    yield Layout(f"{split}2017", f"annotations/instances_{split}2017.json")
    vector_files = _glob_extensions(root, "", VECTOR_EXTENSIONS)
    for label_directory in LABEL_DIRECTORIES:
        vector_files += _glob_extensions(root, label_directory, VECTOR_EXTENSIONS)
    for name in SPLIT_DIRECTORIES[split]:
        stems = (f"annotations/instances_{name}", f"annotations/{name}", name)
        for image_directory in (f"images/{name}", f"{name}/images", name):
            for stem, extension in product(stems, ("json", *VECTOR_EXTENSIONS)):
                yield Layout(image_directory, f"{stem}.{extension}")
            if len(vector_files) == 1:  # it labels all splits
                yield Layout(image_directory, vector_files[0])


def _find_layout_by_keywords(root: str, split: str, conventions: Conventions) -> Layout | None:
    """Find directories whose paths contain the split's name, as in `Train_Images` or `img/VAL`."""
    suffixes = (*listing.IMAGE_SUFFIXES, *conventions.label_suffixes)
    if split == "train":
        for name in _match_entries(root, UNSPLIT_IMAGE_DIRECTORIES):
            if _has_data_files(Path(root, name), suffixes):
                return None  # the unsplit layout takes precedence
    candidates = _list_directories_of_split(root, split, suffixes)
    label_directories = []
    image_directories = []
    for path in candidates:
        if LABEL_DIRECTORY_PATTERN.search(path.lower()):
            label_directories.append(path)
        elif not any(other.startswith(f"{path}/") for other in candidates):
            image_directories.append(path)
    if not image_directories:
        return None
    if len(image_directories) > 1 or len(label_directories) > 1:
        flags = "--images and --labels" if split == "train" else "--val-images and --val-labels"
        raise DataError(
            f"In {root}, the {split} set could be in any of {format_truncated_list(candidates, 8)}."
            f" Name its directories with fit's {flags}, or in the config's data_prefix."
        )
    return Layout(image_directories[0], (label_directories or image_directories)[0])


def _list_directories_of_split(root: str, split: str, suffixes: Sequence[str]) -> list[str]:
    """Return the directories, up to two levels deep, that hold data and name only this split."""
    top_directories = _list_subdirectories(root)
    paths = list(top_directories)
    for parent in top_directories:
        paths += [f"{parent}/{name}" for name in _list_subdirectories(Path(root, parent))]
    matches = []
    for path in paths:
        named_splits = [name for name in SPLIT_DIRECTORIES if name in path.lower()]
        if named_splits == [split] and _has_data_files(Path(root, path), suffixes):
            matches.append(path)
    return matches


def _list_subdirectories(directory: StrPath) -> list[str]:
    """Return the names of the subdirectories that may be splits."""
    names = [path.name for path in sorted(Path(directory).glob("[!._]*/")) if path.is_dir()]
    if len(names) > MAX_SUBDIRECTORIES:
        return []
    return [name for name in names if name != "work_dirs"]


def _has_data_files(directory: Path, suffixes: Sequence[str]) -> bool:
    return any(path.suffix.lower() in suffixes for path in directory.glob("[!.]*"))


def _match_entries(directory: str, lowercase_names: Sequence[str]) -> list[str]:
    """Return the entries of `directory` that have one of these names, in any letter case."""
    directory = directory or "."
    if not os.path.isdir(directory):
        return []
    return sorted(name for name in os.listdir(directory) if name.lower() in lowercase_names)


def _glob_extensions(root: str, directory: str, extensions: Sequence[str]) -> list[str]:
    """Return the files directly in `directory` that have one of `extensions`."""
    paths = []
    for extension in extensions:
        paths += glob(os.path.join(directory, f"*.{extension}"), root_dir=root or None)
    return paths
