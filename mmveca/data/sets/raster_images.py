"""What the datasets that train on crops of rasters share: band statistics, and a pixel cache."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Generic, TypeVar

from mmveca.config_tree import Sample
from mmveca.data.pixels.bands import BandStats
from mmveca.data.pixels.opening import read_image_size
from mmveca.data.pixels.raster import ArrayRaster
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.pixels.rgb import parse_bands, parse_pages

MAX_CACHE_BYTES = 2**29  # of decoded images and masks, in each process
MAX_IN_MEMORY_BYTES = 2**23  # A larger decoded image is cached in a temporary file.
DISK_BYTES_PER_CACHE_BYTE = 16  # the weight of such a file against `MAX_CACHE_BYTES`
Value = TypeVar("Value")


class RasterImagesMixin:
    """The images of a dataset whose model reads the bands of `band_stats`."""

    reading: ReadingOptions
    get_data_info: Callable[[int], Sample]
    __len__: Callable[[], int]

    @property
    def stats(self) -> BandStats:
        """The statistics of the training set's bands."""
        pixel_format = self.reading.pixel_format
        assert isinstance(pixel_format, BandStats)
        return pixel_format

    @cached_property
    def paths(self) -> list[str]:
        """Each sample's image path."""
        return [self.get_data_info(index)["img_path"] for index in range(self.__len__())]

    @cached_property
    def areas(self) -> list[int]:
        """Each sample's pixel count."""
        return [math.prod(read_image_size(path, self.reading.image_pages)) for path in self.paths]


def measure_bands(paths: Sequence[str], reading: ReadingOptions) -> BandStats:
    """Measure the statistics of the bands over the images at `paths`."""
    bands = parse_bands(reading.image_bands)
    rgb_bands = parse_bands(reading.rgb_bands, "rgb_bands")
    pixel_count = sum(math.prod(read_image_size(path, reading.image_pages)) for path in paths)
    pages = parse_pages(reading.image_pages)
    applies_scales = reading.apply_scales is not False
    return BandStats.measure(paths, pixel_count, bands, rgb_bands, pages, applies_scales)


class RasterCache(Generic[Value]):
    """A least-recently-used cache of values that hold decoded rasters."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def add(self, key: Hashable, value: Value, rasters: Iterable[ArrayRaster]) -> None:
        """Store `value`, which holds `rasters`, and evict the values beyond `MAX_CACHE_BYTES`."""
        self._entries[key] = (value, sum(map(_prepare_for_cache, rasters)))
        while sum(cost for _, cost in self._entries.values()) > MAX_CACHE_BYTES:
            self._entries.popitem(last=False)


def _prepare_for_cache(raster: ArrayRaster) -> int:
    """Move a large raster to disk, and return its cost against `MAX_CACHE_BYTES`."""
    if raster.values.nbytes > MAX_IN_MEMORY_BYTES:
        with suppress(OSError):  # If the disk is full, the raster stays in memory.
            raster.move_to_disk()
            return raster.values.nbytes // DISK_BYTES_PER_CACHE_BYTE
    return raster.values.nbytes
