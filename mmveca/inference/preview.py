"""Previews of a raster: arrays that hold every `step`th row and column, filled window by window."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mmveca.data.pixels.raster import (
    ArrayRaster,
    BandReader,
    MaskedValues,
    PixelReader,
    PixelsAndMask,
    Raster,
    Window,
)

MAX_PREVIEW_SIZE = 2048  # pixels along the longer side
MAX_FULL_SIZE_PIXELS = 2**25


class PreviewGrid:
    """The pixels of a raster that a preview samples.

    Attributes:
        step: The distance between sampled pixels.
        size: The preview's height and width, of which neither exceeds `max_size`.
    """

    def __init__(self, raster: Raster, max_size: int | None = None) -> None:
        self.step = math.ceil(max(raster.size) / (max_size or MAX_PREVIEW_SIZE))
        self.size = (math.ceil(raster.height / self.step), math.ceil(raster.width / self.step))

    def subsample(self, window: Window, values: np.ndarray) -> np.ndarray:
        """Return the sampled pixels of a window's `[H, W, ...]` values."""
        first_row = -window.top % self.step
        first_column = -window.left % self.step
        return values[first_row :: self.step, first_column :: self.step]

    def locate_window(self, window: Window) -> tuple[slice, ...]:
        """Return the rows and columns of the preview that `window` covers."""
        return tuple(
            slice(math.ceil(span.start / self.step), math.ceil(span.stop / self.step))
            for span in window.slices
        )

    def paste_window(self, preview: np.ndarray, window: Window, values: np.ndarray) -> None:
        """Copy the sampled pixels of a window's `values` into `preview`."""
        preview[self.locate_window(window)] = self.subsample(window, values)


class PreviewReader(PixelReader):
    """A reader that fills an RGB `preview` with what it reads, so that no second pass is needed."""

    def __init__(self, reader: BandReader, prefers_full_size: bool = False) -> None:
        """With `prefers_full_size`, subsample only a large raster that is not in memory."""
        self.reader = reader
        self.raster = reader.raster
        max_size = None
        is_small = math.prod(self.raster.size) <= MAX_FULL_SIZE_PIXELS
        if prefers_full_size and (is_small or isinstance(self.raster, ArrayRaster)):
            max_size = max(self.raster.size)
        self.grid = PreviewGrid(self.raster, max_size)
        self.preview = np.zeros((*self.grid.size, 3), np.uint8)

    def read(self, window: Window, size: Sequence[int] | None = None) -> PixelsAndMask:
        values = self.raster.read(self.reader.bands, window, size, on_tile=self._paste_tile)
        return self.reader.convert_values(values)

    def _paste_tile(self, window: Window, values: MaskedValues) -> None:
        sampled_values = np.ma.asarray(self.grid.subsample(window, values.transpose(1, 2, 0)))
        pixels, has_data = self.reader.convert_values(sampled_values.transpose(2, 0, 1))
        rgb = self.reader.convert_to_rgb(pixels)
        self.preview[self.grid.locate_window(window)] = rgb * has_data[..., None]

    def convert_to_rgb(self, pixels: np.ndarray) -> NDArray[np.uint8]:
        return self.reader.convert_to_rgb(pixels)
