"""An image of any size, depth and band count, which is read one window at a time."""

from __future__ import annotations

import math
import mmap
import random
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmveca.console import warn_once
from mmveca.data.pixels.decoding import UPRIGHT_ORIENTATION
from mmveca.errors import DataError

SAMPLE_WINDOW_SIZE = 512  # pixels, the side of the windows of `sample_windows`
MAX_SAMPLE_WINDOWS = 64
MAX_ALPHA_SAMPLE_WINDOWS = 8
DOWNSAMPLING_TILE_SIZE = 4096  # pixels, the side of the largest tile that is read at once
OPAQUE_VALUES = (1, 255, 32767, 65535)  # Tools write any of these, whatever the band's dtype.
COMMON_FILL_VALUES = (-9999, -32767, -32768, -99999, -999999)
MAX_MEASURED_VALUE = 1e15  # Larger magnitudes are fill values, such as 1e20, 1e36 and 3.4e38.
PixelsAndMask = tuple[np.ndarray, Any]  # `[H, W, channels]` values, and `[H, W]` true for data
Georeference = dict[str, Any]  # rasterio's `crs`, `transform`, `gcps` and `rpcs` arguments
MaskedValues = np.ma.MaskedArray[Any, Any]


class Window(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


TileCallback = Callable[[Window, MaskedValues], None]


class ImageGeometry(NamedTuple):
    """The properties of an image that its labels are aligned with.

    Attributes:
        orientation: The EXIF orientation that was applied, or None if it is unknown.
    """

    name: str
    height: int
    width: int
    georeference: Georeference
    orientation: int | None = None


class Raster:
    """An image after its EXIF rotation, for use in a `with` block. Bands count from 1, as in GDAL.

    Attributes:
        orientation: The EXIF orientation that is applied to the stored pixels.
        alpha_band: The band that the file marks as alpha.
        trusts_alpha: Whether the format guarantees that `alpha_band` is transparency.
        scaling: `[2, bands]` scales and offsets, if the file declares any and they apply.
        palette: `[n, 3]` colors, if a palette image was opened for its indices.
        descriptions: The name of each band.
        resolution: A pixel's side in meters, if the file declares it.
    """

    name: str
    band_count: int
    height: int
    width: int
    dtype: np.dtype[Any]
    georeference: Georeference
    orientation = UPRIGHT_ORIENTATION
    alpha_band: int | None = None
    trusts_alpha = False
    nodata: float | None = None
    scaling: NDArray[np.float64] | None = None
    palette: np.ndarray | None = None
    descriptions: Sequence[str | None] = ()
    resolution: float | None = None

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def full_window(self) -> Window:
        return Window(0, 0, self.height, self.width)

    @property
    def geometry(self) -> ImageGeometry:
        return ImageGeometry(
            self.name, self.height, self.width, self.georeference, self.orientation
        )

    def read_raw(self, bands: Sequence[int], window: Window) -> np.ndarray:
        """Return the stored `[bands, H, W]` values, without masking or scaling."""
        raise NotImplementedError

    def read_valid_mask(self, window: Window) -> NDArray[np.bool_]:
        """Return `[H, W]`, false where transparency or the file's own mask hides a pixel."""
        if self.alpha_band is None or self.alpha_band in self.data_bands:
            return np.ones(window.size, bool)
        return self.read_raw([self.alpha_band], window)[0] > 0

    def read(
        self,
        bands: Sequence[int],
        window: Window,
        size: Sequence[int] | None = None,
        on_tile: TileCallback | None = None,
    ) -> MaskedValues:
        """Return `[bands, H, W]` scaled values, masked where there is no data.

        Args:
            size: The height and width to which the window is downsampled.
            on_tile: Receives each part of the window with its values, before any downsampling.
        """
        if size is not None and tuple(size) != window.size:
            return self._read_downsampled(bands, window, size, on_tile)
        values = self.read_raw(bands, window)
        is_missing = (
            self._find_nodata(values, window)
            | self._find_fill_values(values)
            | ~self.read_valid_mask(window)
        )
        if self.scaling is not None:
            scales, offsets = self.scaling[:, np.subtract(bands, 1), None, None]
            values = (np.where(is_missing, 0, values) * scales + offsets).astype(np.float32)
        masked_values: MaskedValues = np.ma.MaskedArray(values, is_missing)
        if on_tile:
            on_tile(window, masked_values)
        return masked_values

    def _find_nodata(self, values: np.ndarray, window: Window) -> NDArray[np.bool_]:
        """Return `[bands, H, W]`, true where `values` hold the declared nodata value."""
        if self.nodata is None:
            return np.zeros(values.shape, bool)
        nodata = self.nodata
        if values.dtype.kind == "f":
            with np.errstate(over="ignore"):
                nodata = values.dtype.type(self.nodata)
        is_nodata = values == nodata
        if self.nodata == 0 or self.dtype == np.uint8:
            # One band of a real pixel can have this value, so all bands of the file must have it.
            if is_nodata.all(axis=0).any() and len(values) < len(self.data_bands):
                is_nodata = self.read_raw(self.data_bands, window) == nodata
            return np.broadcast_to(is_nodata.all(axis=0), values.shape)
        return is_nodata

    def _find_fill_values(self, values: np.ndarray) -> NDArray[np.bool_] | bool:
        """Return where `values` hold NaN, or a common fill value if no nodata is declared."""
        if values.dtype.kind not in "if":
            return False
        if self.nodata is not None:
            is_fill = ~np.isfinite(values)
            if abs(self.nodata) > MAX_MEASURED_VALUE:
                # The header may hold a rounded form of the float32 extreme that the pixels have.
                is_fill |= np.isclose(values, np.float64(self.nodata), rtol=1e-2)
            return is_fill
        is_fill = np.isin(values, COMMON_FILL_VALUES)
        if values.dtype.kind == "f":
            is_fill |= np.abs(values) > np.float64(MAX_MEASURED_VALUE)
        if is_fill.any():
            warn_once(
                f"{self.name} holds a fill value that it does not declare, such as -9999 or "
                "-3.4e38. Those pixels are treated as nodata."
            )
        return is_fill | np.isnan(values)

    def _read_downsampled(
        self,
        bands: Sequence[int],
        window: Window,
        size: Sequence[int],
        on_tile: TileCallback | None,
    ) -> MaskedValues:
        """Average the valid pixels down to `size`, one tile at a time to bound the memory."""
        import cv2

        def resize_by_area(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
            return cv2.resize(plane.astype(np.float32), shape[::-1], interpolation=cv2.INTER_AREA)

        sums = np.zeros((len(bands), *size))
        valid_fractions = np.zeros((len(bands), *size))
        row_tiles = _split_axis(window.top, window.height, size[0])
        column_tiles = _split_axis(window.left, window.width, size[1])
        for (rows, top, height), (columns, left, width) in product(row_tiles, column_tiles):
            values = self.read(bands, Window(top, left, height, width), on_tile=on_tile)
            output_shape = sums[0, rows, columns].shape
            for index, plane in enumerate(values):
                is_valid = ~np.ma.getmaskarray(plane)
                sums[index, rows, columns] = resize_by_area(plane.filled(0), output_shape)
                valid_fractions[index, rows, columns] = resize_by_area(is_valid, output_shape)
        means = sums / valid_fractions.clip(1e-9)
        if values.dtype.kind != "f":
            means = means.round()
        return np.ma.MaskedArray(means.astype(values.dtype), valid_fractions == 0)

    def window(self, top: int, left: int, height: int, width: int) -> Window:
        """Return the intersection of this rectangle with the raster."""
        bottom = min(top + height, self.height)
        right = min(left + width, self.width)
        top = max(top, 0)
        left = max(left, 0)
        return Window(top, left, bottom - top, right - left)

    def get_center_window(self, side: int) -> Window:
        """Return the central square of `side` pixels, clipped to the raster."""
        top = max(self.height - side, 0) // 2
        left = max(self.width - side, 0) // 2
        return self.window(top, left, side, side)

    def sample_windows(self, max_count: int | None = MAX_SAMPLE_WINDOWS) -> Iterator[Window]:
        """Yield windows that tile the raster, or a reproducible sample of `max_count` of them."""
        side = SAMPLE_WINDOW_SIZE
        column_count = math.ceil(self.width / side)
        indices: Sequence[int] = range(math.ceil(self.height / side) * column_count)
        if max_count is not None and len(indices) > max_count:
            indices = sorted(random.Random(0).sample(indices, max_count))
        for index in indices:
            row, column = divmod(index, column_count)
            yield self.window(row * side, column * side, side, side)

    def count_alpha_values(self) -> tuple[int, int]:
        """Return the numbers of translucent and of opaque pixels in a sample of the alpha band."""
        if not self.alpha_band or self.trusts_alpha:
            return 0, 0
        visible_count = 0
        opaque_count = 0
        for window in self.sample_windows(MAX_ALPHA_SAMPLE_WINDOWS):
            values = self.read_raw([self.alpha_band], window)
            visible_count += int(np.count_nonzero(values))
            opaque_count += int(np.isin(values, OPAQUE_VALUES).sum())
        return visible_count - opaque_count, opaque_count

    @cached_property
    def data_bands(self) -> list[int]:
        """All bands except transparency.

        GDAL marks any fourth 8-bit band as alpha, even infrared, so an alpha band that is mostly
        translucent counts as data.
        """
        translucent_count, opaque_count = self.count_alpha_values()
        return self._list_bands(include_alpha=translucent_count > opaque_count)

    def set_alpha_as_data(self, is_data: bool) -> None:
        """Override whether `data_bands` includes the alpha band."""
        self.data_bands = self._list_bands(include_alpha=is_data)

    def _list_bands(self, *, include_alpha: bool) -> list[int]:
        bands = range(1, self.band_count + 1)
        return [band for band in bands if include_alpha or band != self.alpha_band]

    def check_bands(self, bands: Sequence[int]) -> None:
        """Raise `DataError` unless the raster has all of `bands`."""
        if not all(1 <= band <= self.band_count for band in bands):
            raise DataError(
                f"{self.name} has bands 1 to {self.band_count}, and image_bands asks for "
                f"{list(bands)}. Correct image_bands; bands count from 1."
            )


def _split_axis(start: int, length: int, output_length: int) -> list[tuple[slice, int, int]]:
    """Return each downsampling tile's output slice, input start and input length on one axis."""
    ratio = length / output_length
    step = max(int(DOWNSAMPLING_TILE_SIZE / ratio), 1)
    tiles = []
    for first, stop in pairwise([*range(0, output_length, step), output_length]):
        offset = int(first * ratio)
        tiles.append((slice(first, stop), start + offset, max(round(stop * ratio) - offset, 1)))
    return tiles


@dataclass
class PixelReader(ABC):
    """Reads windows of a raster in the format of a model's input."""

    raster: Raster

    @abstractmethod
    def read(self, window: Window, size: Sequence[int] | None = None) -> PixelsAndMask:
        """Return `[H, W, channels]` values and their `[H, W]` data mask, downsampled to `size`."""

    @abstractmethod
    def convert_to_rgb(self, pixels: np.ndarray) -> NDArray[np.uint8]:
        """Convert values from `read` to `[H, W, 3]` 8-bit RGB, for display."""

    def read_rgb(self, window: Window, size: Sequence[int] | None = None) -> NDArray[np.uint8]:
        """Return `[H, W, 3]` 8-bit RGB for display, which is black where there is no data."""
        pixels, has_data = self.read(window, size)
        return self.convert_to_rgb(pixels) * has_data[..., None]


class BandReader(PixelReader):
    """A reader that converts the values of the raster's `bands`, pixel by pixel."""

    bands: Sequence[int]

    def read(self, window: Window, size: Sequence[int] | None = None) -> PixelsAndMask:
        return self.convert_values(self.raster.read(self.bands, window, size))

    @abstractmethod
    def convert_values(self, values: MaskedValues) -> PixelsAndMask:
        """Convert `[bands, H, W]` values from `Raster.read` to the result of `read`."""


class ArrayRaster(Raster):
    """A raster whose `values` are a `[bands, H, W]` array.

    Args:
        trusts_alpha: If it is not None, the last of two or four bands is marked as alpha.
    """

    _memory_map: mmap.mmap | None = None

    def __init__(self, values: np.ndarray, name: str, *, trusts_alpha: bool | None = None) -> None:
        self.values = values
        self.name = name
        self.dtype = values.dtype
        self.georeference = {}
        self.band_count, self.height, self.width = values.shape
        if trusts_alpha is not None and self.band_count in (2, 4):
            self.alpha_band = self.band_count
            self.trusts_alpha = trusts_alpha

    def read_raw(self, bands: Sequence[int], window: Window) -> np.ndarray:
        rows, columns = window.slices
        values = self.values[:, rows, columns][np.subtract(bands, 1)]
        if self._memory_map and hasattr(mmap, "MADV_DONTNEED"):
            # Otherwise the pages that were read would count toward the process's resident memory.
            self._memory_map.madvise(mmap.MADV_DONTNEED)
        return values

    def move_to_disk(self) -> None:
        """Map `values` from an unnamed temporary file, which is deleted with this object."""
        with tempfile.TemporaryFile() as file:
            file.write(self.values.tobytes())
            file.flush()
            self._memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.values = np.frombuffer(self._memory_map, self.dtype).reshape(self.values.shape)
