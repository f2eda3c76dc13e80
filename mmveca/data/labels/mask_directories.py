"""Whether the masks of a directory number their objects, are binary, or hold classes.

One mask alone may not show that, so all masks of the directory decide, whichever split they are in.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from mmveca.console import warn_once
from mmveca.data.labels import instances
from mmveca.data.labels.class_lists import ClassList, find_class_list
from mmveca.data.labels.coco import ImageObjects
from mmveca.data.labels.colors import format_hex_color, get_color_class_names
from mmveca.data.labels.file_cache import read_cached
from mmveca.data.labels.instances import MaskValue, NumberedMask
from mmveca.data.labels.polygons import is_background
from mmveca.data.labels.voc import find_class_mask_directory
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.errors import DataError

MAX_INSPECTED_MASKS = 200
MIN_FRAGMENTED_FRACTION = 0.5  # of the values in all masks. An occluded object is fragmented too.
MIN_UNORDERED_FRACTION = 0.2  # of the masks
MIN_MASKS_PER_CLASS = 3  # on average. Random colors for objects do not recur.
MIN_EQUAL_MASK_COUNT = 5


class MaskDirectory:
    """Reads the objects of the masks at `paths`, which are all that `directory` pairs with images.

    Args:
        classes: The config's class names, or none if they are yet to be found.
    """

    def __init__(
        self, directory: str, paths: Sequence[str], reading: ReadingOptions, classes: Sequence[str]
    ) -> None:
        self.directory = os.path.abspath(directory)
        self.paths = paths
        self.reading = reading
        self.classes = classes
        self.has_binary_masks = False

    def read_image_objects(self, path: str, image_path: str) -> ImageObjects:
        """Read one mask. An object has a `category` only if the masks give classes."""
        read_cached(instances.check_mask_grid, [path, image_path], self.reading.image_pages)
        if self.reading.class_colors:
            names = get_color_class_names(self.reading.class_colors) or list(self.classes)
            return read_cached(instances.read_class_mask, [path], self.reading.class_colors, names)
        mask = self._read_numbered_mask(path)
        if self._class_directory:
            names = list(self._read_class_names(path, self._class_directory))
            for annotation, name in zip(mask.objects.annotations, names, strict=True):
                annotation["category"] = name
        elif mask.is_black_and_white or self._are_all_binary:
            self.has_binary_masks = True
            return read_cached(instances.read_binary_mask, [path], self.reading)
        return mask.objects

    def check_classes(self) -> None:
        """Reject masks that seem to hold classes. If `classes` are given, only warn of that."""
        if self.reading.class_colors or self._class_directory:
            return
        if len(self.classes) > 1:
            raise DataError(
                f"{self.directory} holds instance masks, which give no classes, and the config has "
                f"{len(self.classes)}. List exactly one in class_names. If the masks' values are "
                "classes, name them with class_colors, and each connected region is one object."
            )
        masks = self._collect_few_values()
        if not masks:
            return
        evidence = self._find_class_evidence(masks)
        if evidence and not self.classes:
            raise DataError(
                f"{self._format_class_advice(masks, evidence)} If each value is one object, add "
                "--cfg-options class_names=object"
            )
        value_sets = {frozenset(value.value for value in values) for values in masks}
        if not evidence and len(value_sets) == 1 and len(masks) >= MIN_EQUAL_MASK_COUNT:
            evidence = "all have the same values"
        if evidence:
            warn_once(f"{self._format_class_advice(masks, evidence)} Now each value is one object.")

    def _read_numbered_mask(self, path: str) -> NumberedMask:
        return read_cached(instances.read_numbered_mask, [path], self.reading)

    @cached_property
    def _class_list(self) -> ClassList | None:
        return find_class_list(self.directory)

    @cached_property
    def _are_all_binary(self) -> bool:
        """Whether no mask has two foreground values, so that the values identify no objects."""
        masks = map(self._read_numbered_mask, self.paths)
        return all(len(mask.objects.annotations) < 2 for mask in masks)

    @cached_property
    def _class_directory(self) -> Path | None:
        """The directory of the objects' classes, if this is Pascal VOC's directory of objects."""
        directory = find_class_mask_directory(self.directory)
        if directory and len(self.classes) == 1:  # Any other name puts all objects into one class.
            declared_names = self._class_list.names.values() if self._class_list else ()
            if not (self.classes[0] in declared_names or self.classes[0].isdecimal()):
                return None
        return directory

    def _read_class_names(self, path: str, class_directory: Path) -> Iterator[str]:
        class_path = str(class_directory / os.path.relpath(path, self.directory))
        for value in read_cached(instances.read_object_classes, [path, class_path], self.reading):
            yield self._get_declared_name(value) or str(value.value % instances.COLOR_ID_OFFSET)

    def _get_declared_name(self, value: MaskValue) -> str | None:
        if self._class_list is None:
            return None
        for name, color in self._class_list.colors.items():
            if bytes(color) == value.color.to_bytes(3, "big"):
                return name
        return self._class_list.names.get(value.value)

    def _collect_few_values(self) -> list[list[MaskValue]]:
        """Return the values of each non-empty mask in a sample, if they could be classes."""
        masks = []
        distinct_values: set[int] = set()
        for path in self.paths[:: len(self.paths) // MAX_INSPECTED_MASKS + 1]:
            mask = self._read_numbered_mask(path)
            if mask.values and not mask.is_black_and_white:
                masks.append(mask.values)
                distinct_values.update(value.value for value in mask.values)
            value_count = max(len(distinct_values), len(mask.objects.annotations))
            if value_count > instances.MAX_CLASS_VALUES:
                return []
        if len(distinct_values) < 2:
            return []
        return masks

    def _find_class_evidence(self, masks: list[list[MaskValue]]) -> str | None:
        """Return why the masks' values seem to be classes, or None."""
        values = [value for mask_values in masks for value in mask_values]
        if self._class_list and all(map(self._get_declared_name, values)):
            return f"{self._class_list.path.name} names all their values"
        fragmented_count = sum(not value.is_connected for value in values)
        if fragmented_count > MIN_FRAGMENTED_FRACTION * len(values):
            return "most values have several separate regions"
        # In any numbering, a mask with N objects has the N values that occur in the most masks.
        mask_counts = Counter(value.value for value in values)
        ranked_values = [value for value, _ in mask_counts.most_common()]
        unordered_count = sum(
            {value.value for value in mask_values} != set(ranked_values[: len(mask_values)])
            for mask_values in masks
        )
        is_recurring = len(values) >= MIN_MASKS_PER_CLASS * len(mask_counts)
        if is_recurring and unordered_count > MIN_UNORDERED_FRACTION * len(masks):
            return "they have different subsets of a few values"
        return None

    def _format_class_advice(self, masks: list[list[MaskValue]], evidence: str) -> str:
        class_colors: dict[str, str] = {}
        for value in sorted({value for mask_values in masks for value in mask_values}):
            name = self._get_declared_name(value) or f"class_{len(class_colors) + 1}"
            if not is_background(name):
                class_colors.setdefault(format_hex_color(value.color), name)
        class_colors["other"] = "ignore"
        return (
            f"The masks in {self.directory} seem to hold classes and not objects, because "
            f"{evidence}. To make each connected region of a class one object, add --cfg-options "
            f'"class_colors={class_colors}". To label pixels, use mmveca fit --task semantic.'
        )
