"""The values stored in a mask file, and their mapping to labels.

A stored value is what a mask of class indices holds. A label is what the model trains on: the
stored value after `reduce_zero_label` and mmseg's `label_map`. In both, 255 means ignore.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmveca.config_tree import Options
from mmveca.data.labels.colors import (
    IGNORE_INDEX,
    ColorMaskError,
    ColorTable,
    count_colors,
    pack_colors,
)
from mmveca.data.labels.polygon_files import PolygonSelection
from mmveca.data.pixels.decoding import UPRIGHT_ORIENTATION
from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.raster import Raster, Window
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.pixels.rgb import check_pixel_limit
from mmveca.errors import DataError, OptionError, format_truncated_list
from mmveca.option_checks import validate_choice
from mmveca.paths import StrPath

LABEL_OUTSIDE_CHOICES = ("background", "unlabelled")
ValuesAndCounts = tuple[NDArray[np.int32], Counter[int]]  # `[H, W]` stored values, pixels by value


class StoredMask(NamedTuple):
    """A mask's `[H, W]` values or `[H, W, 3]` colors, and its `[N, 3]` palette if it has one."""

    pixels: np.ndarray
    palette: np.ndarray | None = None
    orientation: int = UPRIGHT_ORIENTATION
    nodata: float | None = None


def read_stored_mask(path: StrPath) -> StoredMask:
    """Read a whole mask file."""
    with open_image(path, indices=True) as raster:
        check_pixel_limit(raster)
        return read_mask_window(raster, raster.full_window)


def read_mask_window(raster: Raster, window: Window) -> StoredMask:
    """Read `window` of a mask without its alpha band, which `raster.read_valid_mask` provides."""
    raster.set_alpha_as_data(False)
    bands = raster.read_raw(raster.data_bands, window)
    if len(bands) == 1:
        pixels = bands[0]
    elif len(bands) == 3:
        pixels = bands.transpose(1, 2, 0)
    else:
        raise DataError(f"{raster.name} has {len(bands)} bands. Save a mask as one band of labels.")
    return StoredMask(pixels, raster.palette, raster.orientation, raster.nodata)


def convert_to_indices(mask: StoredMask, path: StrPath) -> NDArray[np.int32]:
    """Return `[H, W]` integers. Raise `DataError` for non-gray colors or fractional values."""
    values = mask.pixels
    if values.ndim == 3:
        if (values != values[..., :1]).any():
            raise ColorMaskError([str(path)], count_colors(values))
        values = values[..., 0]
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise DataError(f"{path} holds fractions, not class indices. Save it as an 8-bit PNG.")
    return values.astype(np.int32)


def compute_brightness(mask: StoredMask) -> np.ndarray:
    """Return `[H, W]`: each pixel's value, or the maximum over its color channels."""
    pixels = mask.pixels
    if mask.palette is not None:
        pixels = mask.palette.take(pixels, 0, mode="clip")
    if pixels.ndim == 3:
        return pixels.max(axis=2)
    return pixels


def make_lossy_mask_error(paths: Sequence[str]) -> DataError:
    """Return the error for JPEG masks that are read without `label_threshold`."""
    return DataError(
        f"{format_truncated_list(paths, 3)}: JPEG compression changes a mask's values, so only two "
        "classes, dark and bright, can be recovered. If these masks are binary, add --cfg-options "
        "label_threshold=128 and leave class_colors unset. Otherwise export the masks as PNG."
    )


def get_void_values(reading: ReadingOptions) -> list[Any]:
    """Return `label_void` as a list. It may be one value or several, and numbers or class names."""
    if reading.label_void is None:
        return []
    return np.ravel(np.array(reading.label_void, object)).tolist()


def parse_label_outside(label_outside: str | None) -> str | None:
    """Validate `label_outside`, and accept "unlabeled" as a spelling of "unlabelled"."""
    if not label_outside:
        return label_outside
    choice = str(label_outside).replace("unlabeled", "unlabelled")
    return validate_choice("label_outside", choice, LABEL_OUTSIDE_CHOICES)


class LabelTable:
    """The mapping from the contents of a label file to labels, as set by the reading options.

    Attributes:
        first_class_value: The stored value of class 0, which is 1 with `reduce_zero_label`.
        void_values: The stored values or polygon classes that are ignored, in addition to 255.
        threshold: In a binary mask, the lowest brightness of the second class.
        selection: The attribute and the layers to read from a polygon file.
        outside: The meaning of pixels that no polygon or georeferenced mask covers.
        split_cells: If one raster is split by cells, those that keep their labels (see `cells.py`).
    """

    split_cells: Options | None = None

    def __init__(
        self, classes: Sequence[str], reduce_zero_label: bool, reading: ReadingOptions | None = None
    ) -> None:
        reading = reading or ReadingOptions()
        self.classes = list(classes)
        self.first_class_value = int(reduce_zero_label)
        self.color_table = None
        if reading.class_colors:
            self.color_table = ColorTable(reading.class_colors, classes)
        self.void_values = get_void_values(reading)
        self.threshold = reading.label_threshold
        self.selection = PolygonSelection.from_options(reading)
        self.outside = parse_label_outside(reading.label_outside)
        if self.threshold is not None:
            self._check_threshold()

    def _check_threshold(self) -> None:
        is_number = isinstance(self.threshold, int | float)
        if not is_number or len(self.classes) != 2 or self.color_table is not None:
            raise OptionError(
                f"label_threshold={self.threshold!r} cannot be applied. It is the lowest mask "
                "value of the second of two classes. Set it to a number such as 128, list exactly "
                "two class_names, and leave class_colors unset."
            )

    def map_values_to_labels(
        self, stored_values: np.ndarray, label_map: dict[int, int] | None
    ) -> NDArray[np.uint8]:
        """Map an array of stored values in 0 to 255 to labels of the same shape."""
        lookup_table = [self.map_value_to_label(value, label_map) for value in range(256)]
        return np.array(lookup_table, np.uint8)[stored_values]

    def map_value_to_label(self, stored_value: int, label_map: dict[int, int] | None) -> int:
        """Apply `reduce_zero_label`, and then `label_map`, to one stored value."""
        if stored_value == IGNORE_INDEX or stored_value < self.first_class_value:
            label = IGNORE_INDEX
        else:
            label = stored_value - self.first_class_value
        return (label_map or {}).get(label, label)

    def is_class_value(self, value: float, palette: np.ndarray | None) -> bool:
        """Return whether a single-band mask's pixels of `value` belong to a class."""
        if value in self.void_values or not 0 <= value <= IGNORE_INDEX:
            return False
        if self.threshold is not None:
            return True
        if self.color_table is None:
            return 0 <= value - self.first_class_value < len(self.classes)
        color = np.full(3, value)
        if palette is not None:
            color = palette[min(int(value), len(palette) - 1)]
        label = self.color_table.labels_by_color.get(int(pack_colors(color)), IGNORE_INDEX)
        return label != IGNORE_INDEX

    def decode_mask(
        self, mask: StoredMask, path: str, is_valid: NDArray[np.bool_] | None = None
    ) -> ValuesAndCounts:
        """Return a mask's `[H, W]` stored values and their counts, after checking their range.

        Args:
            path: The mask's path, for error messages.
            is_valid: `[H, W]`. The other pixels become 255, and are neither checked nor counted.
        """
        if is_valid is None or is_valid.all():
            stored_values = self._convert_to_stored_values(mask, path)
            counts = _count_values(stored_values)
            self._check_value_range(list(counts), path)
            return stored_values, counts

        stored_values = np.full(is_valid.shape, IGNORE_INDEX, np.int32)
        if not is_valid.any():
            return stored_values, Counter()
        valid_row = mask._replace(pixels=mask.pixels[is_valid][None])
        valid_values, counts = self.decode_mask(valid_row, path)
        stored_values[is_valid] = valid_values[0]
        return stored_values, counts

    def _convert_to_stored_values(self, mask: StoredMask, path: str) -> NDArray[np.int32]:
        if self.color_table is not None:
            stored_values = self.color_table.map_pixels_to_labels(mask.pixels, mask.palette, path)
            stored_values[stored_values != IGNORE_INDEX] += self.first_class_value
            return stored_values
        if self.threshold is not None:
            brightness = compute_brightness(mask)
            class_values = self.first_class_value + (brightness >= self.threshold)
            is_void = self._compute_void_mask(brightness)
            return np.where(is_void, IGNORE_INDEX, class_values).astype(np.int32)
        is_void = self._compute_void_mask(mask.pixels)
        if is_void.any():
            mask = mask._replace(pixels=np.where(is_void, np.int32(IGNORE_INDEX), mask.pixels))
        return convert_to_indices(mask, path)

    def _compute_void_mask(self, values: np.ndarray) -> NDArray[np.bool_]:
        """Return where `values` are NaN or listed in `label_void`."""
        void_numbers = [value for value in self.void_values if not isinstance(value, str)]
        is_nan = values != values  # unlike `np.isnan`, this never converts integers to floats
        return np.isin(values, void_numbers) | is_nan

    def _check_value_range(self, values: Sequence[int], path: str) -> None:
        class_count = len(self.classes)
        max_value = self.first_class_value + class_count - 1
        invalid_values = [
            value for value in values if value != IGNORE_INDEX and not 0 <= value <= max_value
        ]
        if not invalid_values:
            return
        min_invalid = min(invalid_values)
        if min_invalid < 0:
            advice = f"If {min_invalid} means ignore, set label_void={min_invalid}."
        elif invalid_values == [class_count] and self.first_class_value == 0:
            advice = "If 0 means unlabeled, set reduce_zero_label=True."
        else:
            advice = (
                "If the classes are gray values, map them with class_colors. If the mask has two "
                "classes with noise or soft edges, set label_threshold=128."
            )
        raise DataError(
            f"{path} has labels out of range: {format_truncated_list(invalid_values)}. With "
            f"{class_count} classes they run from {self.first_class_value} to {max_value}, and "
            f"{IGNORE_INDEX} is ignored. Fix the mask, or list every class in class_names. {advice}"
        )


def _count_values(stored_values: NDArray[np.int32]) -> Counter[int]:
    """Return the pixel count of each value, in ascending order of the values."""
    if stored_values.min() >= 0 and stored_values.max() <= IGNORE_INDEX:
        histogram = np.bincount(stored_values.ravel())  # much faster than `np.unique`, which sorts
        values = np.flatnonzero(histogram)
        counts = histogram[values]
    else:
        values, counts = np.unique(stored_values, return_counts=True)
    return Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))
