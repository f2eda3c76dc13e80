"""Discovery of a classification dataset: `CLASS/` directories, with or without splits."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from mmveca.config_tree import Options
from mmveca.console import warn_once
from mmveca.data.pixels import listing
from mmveca.data.pixels.exclusion import is_excluded, parse_patterns
from mmveca.data.sets import layouts
from mmveca.data.sets.class_directories import (
    find_split_directory,
    is_split_directory,
    list_class_directories,
    list_class_images,
    reject_label_directories,
    reject_unlabeled_images,
)
from mmveca.data.sets.discovery import DatasetSplit
from mmveca.data.sets.object_files import OBJECT_LABEL_SUFFIXES, SUFFIXES_BY_FORMAT
from mmveca.data.sets.stem_suffixes import has_mask_suffix
from mmveca.errors import DataError, OptionError
from mmveca.fitting.semantic.mask_statistics import read_center_window

# A file with one of these suffixes may label all images of a dataset.
SHARED_LABEL_SUFFIXES = SUFFIXES_BY_FORMAT["polygons"]
MAX_INSPECTED_DIRECTORIES = 40
INSPECTED_FILES_PER_DIRECTORY = 3
MIN_UNIFORM_FRACTION = 0.6  # of a mask's pixels, which equal their left neighbor
# The lowercase names that mark a directory as part of a layout with label files.
LAYOUT_DIRECTORIES = {*layouts.UNSPLIT_IMAGE_DIRECTORIES, *layouts.LABEL_DIRECTORIES}
LAYOUT_ADVICE = (
    "Put the images into one directory for each class, as in DIR/cat/ or DIR/train/cat/, or name "
    "the directory that holds those with --images."
)


def has_class_directories(root: str) -> bool:
    """Return whether `root` has two or more classes of images, and nothing like label files."""
    if not os.path.isdir(root):
        return False
    directory = os.path.join(root, _find_training_directory(root))
    class_names = list_class_directories(directory)
    entries = [name.lower() for name in (*os.listdir(root), *os.listdir(directory))]
    for name in entries:
        is_label_file = name.endswith(SHARED_LABEL_SUFFIXES) and not name.startswith(".")
        if is_label_file or name in LAYOUT_DIRECTORIES:
            return False
    if all(map(_is_named_after_split, class_names)):
        return False

    stems_by_class = {}
    image_paths = []
    for class_name in class_names:
        paths = [Path(name) for name in listing.list_files(os.path.join(directory, class_name))]
        if _has_label_files(paths):
            return False
        paths = [path for path in paths if path.suffix.lower() in listing.IMAGE_SUFFIXES]
        if paths:
            stems_by_class[class_name] = {path.stem for path in paths}
            image_paths += [Path(directory, class_name, path) for path in paths]
    if len(stems_by_class) < 2 or _has_mask_directory(stems_by_class):
        return False
    mask_directory = _find_masks_by_content(image_paths)
    if mask_directory:
        warn_once(
            f"{mask_directory} seems to hold masks, because its images have uniform regions and "
            "the names of other images. If it is a class, add --task classes."
        )
    return mask_directory is None


def _is_named_after_split(name: str) -> bool:
    """Return whether a word starts with a split's name, as in `MyTrainSet` but not `invalid`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return any(word.lower().startswith(tuple(layouts.SPLIT_DIRECTORIES)) for word in words)


def _has_label_files(paths: Sequence[Path]) -> bool:
    """Return whether a directory's files include labels, or masks beside their images."""
    for path in paths:
        if layouts.LABEL_DIRECTORY_PATTERN.search(str(path.parent).lower()):
            return True
    image_paths = [path for path in paths if path.suffix.lower() in listing.IMAGE_SUFFIXES]
    stems = {path.with_suffix("") for path in image_paths}
    for path in paths:
        is_image_label = (
            path.suffix.lower() in OBJECT_LABEL_SUFFIXES and path.with_suffix("") in stems
        )
        if is_image_label or path.name == layouts.ROBOFLOW_FILE:
            return True
    mask_count = sum(has_mask_suffix(path.stem) for path in image_paths)
    if mask_count == len(image_paths):  # The names may describe a class, as in `001_mask.jpg`.
        mask_count = 0
    mask_count += len(image_paths) - len(stems)  # as with `001.jpg` beside `001.png`
    return 4 * mask_count > len(image_paths)


def _has_mask_directory(stems_by_class: dict[str, set[str]]) -> bool:
    """Return whether a directory is named like labels, and its files like another's images."""
    image_stems: set[str] = set()
    mask_stems: set[str] = set()
    for class_name, stems in stems_by_class.items():
        if layouts.LABEL_DIRECTORY_PATTERN.search(class_name.lower()):
            mask_stems |= stems
        else:
            image_stems |= stems
    return any(stem in image_stems or stem.rpartition("_")[0] in image_stems for stem in mask_stems)


def _find_masks_by_content(image_paths: Sequence[Path]) -> Path | None:
    """Return a directory of lossless, mask-like images, most of which are named after others."""
    paths_by_directory = defaultdict(list)
    for path in image_paths:
        paths_by_directory[path.parent].append(path)
    directory_counts = Counter(
        stem for _, stem in {(path.parent, path.stem) for path in image_paths}
    )
    candidates = []
    for directory, paths in paths_by_directory.items():
        is_lossless = all(path.suffix.lower() in listing.MASK_SUFFIXES for path in paths)
        paired_count = sum(
            directory_counts[path.stem] > 1 or path.stem.rpartition("_")[0] in directory_counts
            for path in paths
        )
        if is_lossless and 2 * paired_count > len(paths):
            candidates.append(directory)
    for directory in candidates[:MAX_INSPECTED_DIRECTORIES]:
        if all(map(_is_mask_like, paths_by_directory[directory][:INSPECTED_FILES_PER_DIRECTORY])):
            return directory
    return None


def _is_mask_like(path: Path) -> bool:
    try:
        pixels = read_center_window(str(path), "slices").pixels
    except DataError:  # It has more bands than a mask, or the recipe reports the error.
        return False
    is_uniform = pixels[:, 1:] == pixels[:, :-1]
    return bool(is_uniform.sum() > MIN_UNIFORM_FRACTION * is_uniform.size)


def _find_training_directory(root: str) -> str:
    """Return the directory of the training classes, relative to `root`."""
    name = find_split_directory(root, "train")
    if name and is_split_directory(root, name):
        return name
    return "."


def find_split(
    root: str, split: str, reading: Options, directories: Sequence[str | None]
) -> DatasetSplit | None:
    """Find one split's images, with the arguments of `mmveca.data.sets.discovery.find_split`."""
    if not os.path.isdir(root):
        raise DataError(f"{root} is not a directory. Pass the one that holds the classes.")
    user_directory, label_path = directories
    if label_path:
        raise OptionError(
            f"With --task classes, an image's directory is its label, so {label_path} is not read. "
            "Leave --labels and --val-labels out."
        )
    source = user_directory or _detect_directory(root, split)
    if source is None:
        return None
    directory = os.path.normpath(os.path.join(root, source))
    exclude = parse_patterns(reading)
    _check_directory(directory, exclude)
    images = list_class_images(directory, exclude)
    if images:
        # An image's own path is its label.
        data_prefix = dict(img_path=source, seg_map_path=source)
        return DatasetSplit(data_prefix, images, images, f"{source.rstrip('/')}/")
    if split == "train" or user_directory:
        raise DataError(f"{directory} has no class directory with images. {LAYOUT_ADVICE}")
    return None


def _detect_directory(root: str, split: str) -> str | None:
    training_directory = _find_training_directory(root)
    if split == "train":
        return training_directory
    name = find_split_directory(root, split)
    if name and training_directory == "." and not is_split_directory(root, name):
        return None  # It is a class, as in `valid/` beside `invalid/`.
    return name


def _check_directory(directory: str, exclude: Sequence[str]) -> None:
    """Reject masks, which would become a class, and images that no class directory holds."""
    if not os.path.isdir(directory):
        raise DataError(f"The directory {directory} does not exist. {LAYOUT_ADVICE}")
    advice = f"Leave --task classes out. {LAYOUT_ADVICE}"
    reject_label_directories(directory, list_class_directories(directory), advice)
    names = []
    for path in sorted(Path(directory).glob("[!.]*")):
        is_image = path.suffix.lower() in listing.IMAGE_SUFFIXES and path.is_file()
        if is_image and not is_excluded(directory, path.name, exclude):
            names.append(path.name)
    advice = f"{LAYOUT_ADVICE} To ignore them, list them after --exclude."
    reject_unlabeled_images(directory, names, advice)
