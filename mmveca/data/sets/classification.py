"""Datasets of image directories: labeled for classification, and unlabeled for distillation."""

from __future__ import annotations

import hashlib
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from mmengine.registry import DATASETS
from mmpretrain.datasets import BaseDataset, ImageNet

from mmveca.config_tree import Pipeline, Sample
from mmveca.console import get_logger
from mmveca.data.pixels import listing
from mmveca.data.pixels.exclusion import is_excluded, parse_patterns
from mmveca.data.pixels.opening import list_slice_suffixes
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.pixels.rgb import read_rgb_array
from mmveca.data.sets.check import CheckableDataset
from mmveca.data.sets.class_directories import (
    IMAGE_DIRECTORY,
    get_class_name,
    list_class_images,
    reject_label_directories,
    reject_unlabeled_images,
)
from mmveca.data.sets.mixins import ReadingOptionsMixin
from mmveca.data.sets.transforms import LoadWindow
from mmveca.errors import DataError, format_truncated_list, suggest_close_match
from mmveca.option_checks import validate_integer

VALIDATION_FRACTION = 0.02
MAX_VALIDATION_IMAGES = 5000
WORDNET_ID = re.compile(r"n\d{8}")
# The hash of ImageNet-1K's WordNet ids, sorted and joined by spaces. Its labels follow that order.
IMAGENET_IDS_SHA256 = "791ce0333040dd249d13133f90d28ef0263ffc01e5de0afd85b3e32048d7d456"

LabeledImage = tuple[str, int]  # a path relative to the split's directory, and a label


class _ImageDataset(ReadingOptionsMixin, BaseDataset, CheckableDataset):
    """The base class of datasets whose images are under `data_root/split`, or `data_prefix`."""

    def __init__(self, data_root: str, split: str, pipeline: Pipeline = (), **options: Any) -> None:
        self.split = split
        self.reading = ReadingOptions.from_dataset(options)
        options.setdefault("ann_file", "")
        options["data_prefix"] = options.get("data_prefix") or split
        super().__init__(data_root=data_root, pipeline=pipeline, **options)

    def read_labels(self, index: int) -> Counter[int]:
        sample = self.get_data_info(index)
        transforms = self.pipeline.transforms
        if transforms and isinstance(transforms[0], LoadWindow):
            transforms[0](sample)  # the whole image may exceed the pixel limit
        else:
            read_rgb_array(sample["img_path"], self.reading.rgb_format)
        if "gt_label" not in sample:
            return Counter()
        return Counter([sample["gt_label"]])

    def _list_slices(self, path: str) -> list[str]:
        """Return `[path]`, or with `image_pages="slices"`, one path for each page of the file."""
        return [
            path + suffix for suffix in list_slice_suffixes(path, self.reading.rgb_format.pages)
        ]


@DATASETS.register_module()
class CheckedImageFolder(_ImageDataset):
    """The images in `data_root/split/CLASS/`, or the `path label` lines of a label file.

    The label file is `ann_file`, or else `data_root/meta/split.txt` if it exists.

    Args:
        names: Use only these images, each named by its path within the split's directory, without
            the suffix. Their directories are their labels.
        image_list: The path of a text file of such names.
        images_per_class: Use at most this many evenly spaced images of each class.
    """

    def __init__(
        self,
        *args: Any,
        names: Sequence[str] | None = None,
        image_list: str | None = None,
        images_per_class: int | None = None,
        **options: Any,
    ) -> None:
        self.names = names
        if image_list:
            self.names = listing.read_lines(image_list)
        self.images_per_class = images_per_class
        if images_per_class is not None:
            validate_integer("images_per_class", images_per_class)
        super().__init__(*args, **options)

    @property
    def exclude_files(self) -> list[str]:
        """The patterns of the config key of that name."""
        return parse_patterns(self.reading.to_dict())

    @property
    def _default_label_file(self) -> str:
        return os.path.join(self.data_root, "meta", f"{self.split}.txt")

    def load_data_list(self) -> list[Sample]:
        if self.names is not None:
            labeled_images = self._select_named_images(self.names)
        elif self.ann_file and not os.path.isdir(self.ann_file):
            labeled_images = self._read_label_file(self.ann_file)
        elif os.path.isfile(self._default_label_file):
            labeled_images = self._read_label_file(self._default_label_file)
        else:
            labeled_images = self._scan_class_directories()
        if not labeled_images:
            raise listing.make_empty_split_error(self.img_prefix)
        if self.images_per_class:
            labeled_images = _limit_class_sizes(labeled_images, self.images_per_class)
        prefix = os.path.join(self.img_prefix, "")  # concatenation is faster than a join per image
        samples = []
        for name, label in labeled_images:
            for path in self._list_slices(prefix + name):
                samples.append(dict(img_path=path, gt_label=label))
        return samples

    def _select_named_images(self, names: Sequence[str]) -> list[LabeledImage]:
        """Find the images with these `names`, and set `image_paths_by_name`."""
        paths_by_name = list_class_images(self.img_prefix, self.exclude_files)
        missing_names = [name for name in names if name not in paths_by_name]
        if missing_names:
            raise DataError(
                f"{self.img_prefix} lacks the listed images {format_truncated_list(missing_names)}."
                " Add the images, or remove them from the list."
            )
        self.image_paths_by_name = {name: paths_by_name[name] for name in names}
        labels = self._assign_labels(sorted(set(map(get_class_name, names))))
        return [
            (os.path.relpath(path, self.img_prefix), labels[get_class_name(name)])
            for name, path in self.image_paths_by_name.items()
        ]

    def _read_label_file(self, path: str) -> list[LabeledImage]:
        class_count = len(self.CLASSES or ())
        labeled_images = []
        for line in listing.read_lines(path):
            fields = line.rsplit(maxsplit=1)
            has_label = len(fields) == 2 and fields[1].isdecimal()
            if not has_label or (class_count and int(fields[1]) >= class_count):
                limit = f" below {class_count}" if class_count else ""
                raise DataError(
                    f"In {path}, {line!r} is not a path and a label{limit}. Correct it."
                )
            name, label = fields
            labeled_images.append((name.replace("\\", "/"), int(label)))
        return labeled_images

    def _scan_class_directories(self) -> list[LabeledImage]:
        directories = [
            name
            for name in listing.list_directories(self.img_prefix)
            if not is_excluded(self.img_prefix, name, self.exclude_files)
        ]
        advice = "Use upernet_veca_b_custom.py or faster_rcnn_veca_b_custom.py."
        reject_label_directories(self.img_prefix, directories, advice)
        names = listing.list_images(self.img_prefix, exclude=self.exclude_files)
        if directories == [IMAGE_DIRECTORY]:
            table_path = os.path.join(self.img_prefix, f"{self.split}_annotations.txt")
            if os.path.isfile(table_path):
                return self._read_class_table(table_path, names)
            unlabeled_names = names
        else:
            unlabeled_names = [name for name in names if os.sep not in name]
        reject_unlabeled_images(self.img_prefix, unlabeled_names, self._format_labeling_advice())
        class_names = [name.partition(os.sep)[0] for name in names]
        if IMAGE_DIRECTORY not in class_names:  # empty after its images were sorted into classes
            directories = [name for name in directories if name != IMAGE_DIRECTORY]
        labels_by_directory = self._assign_labels(directories)
        labels = [labels_by_directory[class_name] for class_name in class_names]
        return list(zip(names, labels, strict=True))

    def _read_class_table(self, path: str, names: list[str]) -> list[LabeledImage]:
        """Label the images from Tiny ImageNet's table of file names, class names and boxes."""
        rows = [line.split() for line in listing.read_lines(path)]
        class_by_file = {row[0]: row[1] for row in rows if len(row) > 1}
        unlisted_names = [name for name in names if os.path.basename(name) not in class_by_file]
        if unlisted_names:
            raise DataError(
                f"{path} gives no class for {format_truncated_list(unlisted_names, 3)}. Add a line "
                "with the file name and the class name of each."
            )
        labels = self._assign_labels(sorted(set(class_by_file.values())))
        return [(name, labels[class_by_file[os.path.basename(name)]]) for name in names]

    def _format_labeling_advice(self) -> str:
        return (
            "Sort them into one directory for each class, or list `path label` lines in "
            f"{self._default_label_file}, with paths relative to {self.img_prefix}. For "
            "predictions without labels, run `mmveca infer`."
        )

    def _assign_labels(self, directories: list[str]) -> dict[str, int]:
        """Return each directory's label. If no classes are set, the directories define them."""
        classes = [listing.normalize_name(name) for name in self.CLASSES or directories]
        self._metainfo["classes"] = tuple(self.CLASSES or classes)
        labels = {}
        for directory in directories:
            class_name = listing.normalize_name(directory)
            if class_name not in classes:
                raise DataError(
                    f"The directory {os.path.join(self.img_prefix, directory)} matches no class."
                    f"{suggest_close_match(directory, classes)} If it is a class, rename it or add "
                    "it to class_names. If not, its images need labels. "
                    + self._format_labeling_advice()
                )
            labels[directory] = classes.index(class_name)
        return labels


def _limit_class_sizes(labeled_images: Sequence[LabeledImage], limit: int) -> list[LabeledImage]:
    """Return up to `limit` evenly spaced images of each label."""
    images_by_label = defaultdict(list)
    for name, label in labeled_images:
        images_by_label[label].append((name, label))
    selected_images = []
    for images in images_by_label.values():
        count = min(len(images), limit)
        selected_images += [images[index * len(images) // count] for index in range(count)]
    return selected_images


@DATASETS.register_module()
class CheckedImageNet(CheckedImageFolder):
    """ImageNet-1K, in directories that are named by WordNet id or by label.

    In a subset, the directories' names become the classes.
    """

    METAINFO = ImageNet.METAINFO

    def _assign_labels(self, directories: list[str]) -> dict[str, int]:
        if tuple(self.CLASSES) != tuple(self.METAINFO["classes"]):
            return super()._assign_labels(directories)
        if hashlib.sha256(os.fsencode(" ".join(directories))).hexdigest() == IMAGENET_IDS_SHA256:
            return {name: label for label, name in enumerate(directories)}
        are_wordnet_ids = all(map(WORDNET_ID.fullmatch, directories))
        if len(directories) == len(self.CLASSES) and not are_wordnet_ids:
            labels = {name: int(name) for name in directories if name.isdecimal()}
            if sorted(labels.values()) == list(range(len(directories))):
                return labels
            raise DataError(
                f"The 1,000 directories in {self.img_prefix} "
                f"({format_truncated_list(directories, 3)}) do not identify ImageNet's classes. "
                "Name each by its WordNet id, such as n01440764, or by its label, from 0 to 999. "
                "For other classes, use veca_b_custom.py."
            )
        get_logger().warning(
            f"The {len(directories):,} class directories in {self.img_prefix} are not ImageNet's "
            "1,000, so their names are the classes."
        )
        self._metainfo["classes"] = None
        return super()._assign_labels(directories)


@DATASETS.register_module()
class UnlabelledImages(_ImageDataset):
    """Every image under `data_root/split`, at any depth.

    Unless `data_root` has both `train/` and `val/`, all its images are used, and a fixed 2% of
    them (at most 5,000) are held out as `val`. Nothing is held out if `data_prefix` names the
    directory, or if `ann_file` lists the images, with one path per line.
    """

    def __init__(self, data_root: str, split: str = "train", **options: Any) -> None:
        self.has_data_prefix = bool(options.get("data_prefix"))
        super().__init__(data_root, split, **options)

    def load_data_list(self) -> list[Sample]:
        has_image_list = os.path.isfile(self.ann_file)
        has_splits = {"train", "val"} <= set(listing.list_directories(self.data_root))
        needs_holdout = not (self.has_data_prefix or has_image_list or has_splits)
        directory = self.data_root if needs_holdout else self.img_prefix
        if has_image_list:
            names = listing.read_lines(self.ann_file)
        else:
            names = listing.list_images(directory)
        paths = []
        for name in names:
            paths += self._list_slices(os.path.join(directory, name))
        if not paths:
            raise listing.make_empty_split_error(directory)
        if needs_holdout:
            paths = self._select_split(paths)
        return [dict(img_path=path) for path in paths]

    def _select_split(self, paths: list[str]) -> list[str]:
        """Return the held-out `paths` for the split "val", and the others for any other split."""
        if len(paths) == 1:  # both splits take their windows from one large raster
            if self.split == "val":
                get_logger().warning(
                    f"{self.data_root} has one image, so none is held out for validation."
                )
            return paths
        count = min(max(round(VALIDATION_FRACTION * len(paths)), 1), MAX_VALIDATION_IMAGES)
        validation_paths = set(random.Random(0).sample(paths, count))
        if self.split == "val":
            return [path for path in paths if path in validation_paths]
        return [path for path in paths if path not in validation_paths]
