"""The image and label files that `fit` discovers in its data directory."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mmveca.config_tree import Options
from mmveca.data.labels.voc import find_class_mask_directory
from mmveca.data.pixels.exclusion import parse_patterns
from mmveca.data.pixels.listing import list_excluded_files
from mmveca.data.pixels.pages import split_page_suffix
from mmveca.data.sets.discovery import DatasetSplit
from mmveca.errors import OptionError, format_truncated_list
from mmveca.files import compute_fingerprint
from mmveca.fitting.flags import FitFlags

# A function with the arguments of `discovery.find_split`.
SplitFinder = Callable[[str, str, Options, Sequence[str | None]], DatasetSplit | None]


@dataclass
class SourceData:
    """The splits as they are stored. `val` is None if the directory has no validation set."""

    root: str
    train: DatasetSplit
    val: DatasetSplit | None
    has_objects: bool = False

    @property
    def splits(self) -> list[DatasetSplit]:
        if self.val is None:
            return [self.train]
        return [self.train, self.val]

    @property
    def file_paths(self) -> list[str]:
        """The paths of all image files and label files."""
        paths: list[str] = []
        for split in self.splits:
            paths += split.images.values()
            paths += split.labels.values()
        return paths

    def list_samples(self) -> list[tuple[str, str]]:
        """Return each image's path and its label path, with the training split's first."""
        samples = []
        for split in self.splits:
            samples += [(path, split.labels[name]) for name, path in split.images.items()]
        return samples

    def _list_class_masks(self) -> list[str]:
        """Return the paths of Pascal VOC's masks from which objects take their classes."""
        paths: list[str] = []
        for split in self.splits:
            directory = os.path.join(self.root, split.data_prefix["seg_map_path"])
            class_directory = find_class_mask_directory(directory)
            if self.has_objects and class_directory:
                names = (os.path.relpath(path, directory) for path in split.labels.values())
                paths += [str(class_directory / name) for name in names]
        return paths

    @cached_property
    def stamp(self) -> str:
        """A digest of the images, the labels, their sidecar files and the declared classes."""
        paths = self.file_paths + self._list_class_masks()
        stems = {Path(split_page_suffix(path)[0]).with_suffix("") for path in paths}
        related_paths = []
        # The YOLO file of an image without objects need not exist, and nor need its directory.
        for directory in filter(Path.is_dir, {stem.parent for stem in stems}):
            for path in directory.iterdir():
                if path.with_suffix("") in stems and path.is_file():
                    related_paths.append(path)
        image_names = [list(split.images) for split in self.splits]
        class_list = self.train.find_class_list(self.root)
        declared_classes = None
        if class_list:
            declared_classes = (class_list.names, class_list.colors)
        # Stored plans hold this digest, so the structure of `content` must not change.
        content = (compute_fingerprint(related_paths), (image_names, declared_classes))
        return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]


def discover_data(flags: FitFlags, find_split: SplitFinder) -> SourceData:
    """Find the training split in `flags.data_root`, and the validation split if there is one."""
    root = flags.data_root
    train = find_split(root, "train", flags.options, (flags.images, flags.labels))
    assert train is not None  # `find_split` raises if there is no training split.
    val = None
    if flags.val_images or not flags.images:
        val_directories = (flags.val_images, flags.val_labels or flags.labels)
        val = find_split(root, "val", flags.options, val_directories)

    # A whole directory, or Pascal VOC's trainval.txt, may contain the validation images.
    may_contain_val = train.source.lower().endswith(("/", "trainval.txt"))
    if val is None or not may_contain_val:
        return SourceData(root, train, val, flags.has_objects)
    val_paths = set(val.images.values())
    train_names = [name for name, path in train.images.items() if path not in val_paths]
    if not train_names:
        return SourceData(root, train, None, flags.has_objects)
    return SourceData(root, train.select_images(train_names), val, flags.has_objects)


def check_exclusions(data: SourceData, flags: FitFlags) -> None:
    """Print how many files each `--exclude` pattern matches, and reject one that matches none."""
    directories: set[Path] = set()
    for split in data.splits:
        directories.update(Path(data.root, path) for path in split.data_prefix.values())
    for pattern in parse_patterns(flags.options):
        count = sum(len(list_excluded_files(directory, [pattern])) for directory in directories)
        if not count:
            raise OptionError(
                f"--exclude {pattern} matches no file in "
                f"{format_truncated_list(sorted(directories))}. Pass the end of a file's or a "
                "subdirectory's path, with * as a wildcard."
            )
        print(f"Excluded: {count:,} file(s) that match {pattern}")
