"""Listing the images of a directory that has one subdirectory for each class.

An image's name is its path within that directory, without the suffix, as in `cat/001`.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath

from mmveca.data.pixels import listing
from mmveca.data.pixels.exclusion import is_excluded
from mmveca.data.sets.layouts import LABEL_DIRECTORIES, SPLIT_DIRECTORIES
from mmveca.errors import DataError, format_truncated_list

IMAGE_DIRECTORY = "images"  # holds a split's images, and is not a class


def find_split_directory(root: str, split: str) -> str | None:
    """Return the subdirectory of `root` that has one of the split's names, in any letter case."""
    names = listing.list_directories(root)
    return next((name for name in names if name.lower() in SPLIT_DIRECTORIES[split]), None)


def list_class_directories(directory: str) -> list[str]:
    """Return the names of the subdirectories, except splits and the work directories of fits."""
    names = []
    for name in listing.list_directories(directory):
        path = Path(directory, name)
        has_plan = (path / "plan.py").exists() or any(path.glob("*/plan.py"))
        if not (name == "work_dirs" or has_plan or is_split_directory(directory, name)):
            names.append(name)
    return names


def is_split_directory(root: str, name: str) -> bool:
    """Return whether `root/name` is a split. Without subdirectories, `train` is a class."""
    has_split_name = any(name.lower() in names for names in SPLIT_DIRECTORIES.values())
    return has_split_name and bool(listing.list_directories(os.path.join(root, name)))


def reject_label_directories(directory: str, subdirectories: Sequence[str], advice: str) -> None:
    """Raise `DataError` if the subdirectories hold images and labels, which are not classes."""
    names = {name.lower() for name in subdirectories}
    if IMAGE_DIRECTORY in names and not names.isdisjoint(LABEL_DIRECTORIES):
        raise DataError(
            f"{directory} holds images beside their labels, and not one directory for each class. "
            + advice
        )


def reject_unlabeled_images(directory: str, names: Sequence[str], advice: str) -> None:
    """Raise `DataError` if there are any `names`, which are the images of no class directory."""
    if names:
        raise DataError(
            f"In {directory}, {format_truncated_list(names, 3)} are not in a class directory, so "
            f"they have no labels. {advice}"
        )


def list_class_images(directory: str, exclude: Sequence[str] = ()) -> dict[str, str]:
    """Return the path of each image in a class directory, at any depth, by the image's name.

    A name keeps its suffix if it would otherwise be ambiguous, or end with whitespace.
    """
    relative_paths = []
    for class_name in list_class_directories(directory):
        if not is_excluded(directory, class_name, exclude):
            names = listing.list_images(os.path.join(directory, class_name), exclude=exclude)
            relative_paths += [PurePath(class_name, name).as_posix() for name in names]
    stem_counts = Counter(map(listing.get_stem, relative_paths))
    paths_by_name = {}
    for relative_path in relative_paths:
        name = listing.get_stem(relative_path)
        if stem_counts[name] > 1 or name != name.rstrip():
            name = listing.normalize_name(relative_path)
        paths_by_name[name.lstrip()] = os.path.join(directory, relative_path)
    return paths_by_name


def get_class_name(image_name: str) -> str:
    """Return the class of an image that `list_class_images` named."""
    return image_name.partition("/")[0]
