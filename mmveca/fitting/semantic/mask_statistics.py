"""Histograms of the values and colors in mask files, and detection of instance masks."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from mmveca.arithmetic import subsample_evenly
from mmveca.data.labels.colors import IGNORE_INDEX, pack_colors
from mmveca.data.labels.masks import StoredMask, compute_brightness, read_mask_window
from mmveca.data.pixels.opening import list_slice_suffixes, open_image
from mmveca.fitting.duplicates import find_middle_slice

GRAY_STEP = 0x010101  # A packed color is gray if it is a multiple of this.
# A file with more distinct values is not a mask, and counting on would exhaust the memory.
MAX_DISTINCT_VALUES = 2**17
MAX_SUMMARY_VALUES = 32
# The following constants are for `has_instance_ids`.
MAX_INSPECTED_MASKS = 40
MAX_CLASSES_PER_MASK = 40
MAX_INSPECTED_SIZE = 2048
MIN_CONNECTED_FRACTION = 0.9
MAX_COLOR_SPREAD = 0.2  # Among the objects, relative to their distance from the background's color.

# A stored value and its packed RGB color. In an RGB file, the value is the brightness.
ValueAndColor = tuple[float, int]
Histogram = Counter[ValueAndColor]
Item = TypeVar("Item")


class MaskSummary(NamedTuple):
    """One mask's pixel count, and the counts of its most frequent values."""

    pixel_count: int
    value_counts: Histogram

    def count_other_than(self, values: Collection[ValueAndColor]) -> int:
        """Return the number of pixels that have none of `values`."""
        matching_count = sum(count for value, count in self.value_counts.items() if value in values)
        return self.pixel_count - matching_count


@dataclass
class MaskStatistics:
    """Pixel counts of a set of masks. `histogram` excludes transparent pixels and NaN.

    Attributes:
        interior_counts: By brightness, the pixels that equal their four neighbors. A soft edge has
            none.
        nodata_values: The values that the files declare as nodata.
        is_rgb: Whether any file has RGB pixels that are not gray.
        summaries: By each mask's path.
    """

    histogram: Histogram = field(default_factory=Counter)
    interior_counts: Counter[float] = field(default_factory=Counter)
    nodata_values: set[float] = field(default_factory=set)
    is_rgb: bool = False
    summaries: dict[str, MaskSummary] = field(default_factory=dict)

    def add_window(self, mask: StoredMask, is_valid: np.ndarray) -> None:
        """Count one window of a mask. `is_valid` is `[H, W]`, and False where it is transparent."""
        brightness = compute_brightness(mask)
        if mask.pixels.ndim == 3:
            colors, counts = np.unique(pack_colors(mask.pixels)[is_valid], return_counts=True)
            values = unpack_colors(colors).max(axis=1)
            self.is_rgb |= bool((colors % GRAY_STEP).any())
        else:
            values, counts = _count_values(mask.pixels[is_valid & ~np.isnan(brightness)])
            if mask.palette is None:
                colors = GRAY_STEP * values.clip(0, 255).astype(int)
            else:
                colors = pack_colors(mask.palette).take(values, mode="clip")
        keys = zip(values.tolist(), colors.tolist(), strict=True)
        self.histogram.update(dict(zip(keys, counts.tolist(), strict=True)))

        center = brightness[1:-1, 1:-1]
        is_interior = (center == brightness[:-2, 1:-1]) & (center == brightness[2:, 1:-1])
        is_interior &= (center == brightness[1:-1, :-2]) & (center == brightness[1:-1, 2:])
        values, counts = _count_values(center[is_interior])
        self.interior_counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))


def unpack_colors(colors: np.ndarray) -> np.ndarray:
    """Convert `[N]` packed colors to `[N, 3]` RGB values."""
    return np.stack([colors >> 16, (colors >> 8) & 255, colors & 255], axis=1)


def compute_mask_statistics(paths: Sequence[str], pages: str | None) -> MaskStatistics:
    """Read every mask once, one window at a time."""
    total = MaskStatistics()
    for path in paths:
        statistics = _compute_file_statistics(path, pages)
        frequent_values = Counter(dict(statistics.histogram.most_common(MAX_SUMMARY_VALUES)))
        total.summaries[path] = MaskSummary(statistics.histogram.total(), frequent_values)
        total.nodata_values |= statistics.nodata_values
        if len(total.histogram) < MAX_DISTINCT_VALUES:
            total.histogram.update(statistics.histogram)
            total.interior_counts.update(statistics.interior_counts)
            total.is_rgb |= statistics.is_rgb
    return total


def _compute_file_statistics(path: str, pages: str | None) -> MaskStatistics:
    statistics = MaskStatistics()
    for suffix in list_slice_suffixes(path, pages):
        with open_image(path + suffix, indices=True) as raster:
            if raster.nodata is not None and not math.isnan(raster.nodata):
                statistics.nodata_values.add(float(np.array(raster.nodata).astype(raster.dtype)))
            for window in raster.sample_windows(None):
                if len(statistics.histogram) < MAX_DISTINCT_VALUES:
                    mask = read_mask_window(raster, window)
                    statistics.add_window(mask, raster.read_valid_mask(window))
    return statistics


def _count_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values and their counts. Floats within (-1, 1) are rounded first."""
    if values.dtype == np.uint8:
        counts = np.bincount(values)
        return counts.nonzero()[0], counts[counts > 0]
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < 1, values.clip(-1, 1).round(3), values)
    return np.unique(values, return_counts=True)


def select_inspected_samples(samples: Sequence[Item]) -> Sequence[Item]:
    """Return at most `MAX_INSPECTED_MASKS` evenly spaced items."""
    return subsample_evenly(samples, MAX_INSPECTED_MASKS)


def has_instance_ids(
    samples: Sequence[tuple[str, str]], void_values: Collection[object], pages: str | None
) -> bool:
    """Return whether the masks' values identify objects rather than classes.

    That is so if nearly every value forms one connected component, and if in addition a mask has
    too many values for classes, or the masks count from 1 to different maxima, or all objects have
    a similar color.

    Args:
        samples: Each sample's image path and mask path.
    """
    samples = select_inspected_samples(samples)
    component_counts = []
    id_counts = set()
    is_consecutive = True
    for _, mask_path in samples:
        mask = _read_mask_center(mask_path, pages)
        ids = _list_ids(mask, void_values)
        is_consecutive &= ids == list(range(1, len(ids) + 1))
        id_counts.add(len(ids))
        component_counts += [
            _count_components(mask == value) for value in ids[:MAX_CLASSES_PER_MASK]
        ]

    max_id_count = max(id_counts)
    if max_id_count < 2 or np.mean(np.equal(component_counts, 1)) < MIN_CONNECTED_FRACTION:
        return False
    if max_id_count > MAX_CLASSES_PER_MASK:
        return True
    if not is_consecutive:
        return False
    if max_id_count > 2 and len(id_counts - {0}) > 1:
        return True
    return _has_similar_objects(_measure_colors(samples, void_values, pages))


def _list_ids(mask: np.ndarray, void_values: Collection[object]) -> list[float]:
    values = np.unique(mask).tolist()
    return [value for value in values if value > 0 and value not in (IGNORE_INDEX, *void_values)]


def _measure_colors(
    samples: Sequence[tuple[str, str]], void_values: Collection[object], pages: str | None
) -> dict[float, list[np.ndarray]]:
    """Return, for 0 and for each id, its mean color in the center of each image that has it."""
    colors_by_value = defaultdict(list)
    for image_path, mask_path in samples:
        mask = _read_mask_center(mask_path, pages)
        with open_image(image_path + find_middle_slice(mask_path, pages), pages=pages) as image:
            window = image.get_center_window(MAX_INSPECTED_SIZE)
            pixels = image.read(image.data_bands[:3], window).filled(0)
        if pixels.shape[1:] == mask.shape:
            for value in (0, *_list_ids(mask, void_values)):
                if (mask == value).any():
                    colors_by_value[value].append(pixels[:, mask == value].mean(axis=1))
    return colors_by_value


def _count_components(mask: np.ndarray) -> int:
    label_count, _ = cv2.connectedComponents(mask.astype(np.uint8))
    return label_count - 1  # One label is the background.


def _has_similar_objects(colors_by_value: dict[float, list[np.ndarray]]) -> bool:
    """Return whether the nonzero values' mean colors are much closer to each other than to 0's."""
    if 0 not in colors_by_value or len(colors_by_value) < 3:
        return False
    mean_colors = [np.mean(colors_by_value[value], axis=0) for value in sorted(colors_by_value)]
    background_color, *object_colors = mean_colors
    spread = np.linalg.norm(np.ptp(object_colors, axis=0))
    contrast = np.linalg.norm(np.mean(object_colors, axis=0) - background_color)
    return bool(spread < MAX_COLOR_SPREAD * contrast)


def read_center_window(mask_path: str, pages: str | None) -> StoredMask:
    """Read the center of a mask, or of the middle slice of a stack."""
    with open_image(mask_path + find_middle_slice(mask_path, pages), indices=True) as mask:
        return read_mask_window(mask, mask.get_center_window(MAX_INSPECTED_SIZE))


def _read_mask_center(mask_path: str, pages: str | None) -> np.ndarray:
    """Return the center of a mask as `[H, W]`."""
    values = read_center_window(mask_path, pages).pixels
    if values.ndim == 3:
        return values.max(axis=2)
    return values
