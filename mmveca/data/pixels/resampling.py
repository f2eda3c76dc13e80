"""Reading a raster at another spatial resolution, and mapping results back to its own grid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from mmveca.data.pixels.raster import PixelReader, PixelsAndMask, Raster, Window

MAX_CHUNK_SIZE = 2048  # source pixels along each side
MAX_RESIZE_CHANNELS = 4  # in one call of `cv2.resize`


class Resizing(NamedTuple):
    """The rule by which a detector resizes an image, before it takes crops or slices.

    Attributes:
        scale: The factor for all images.
        long_side: If it is not None, each image is first resized to this long side in pixels.
    """

    scale: float = 1.0
    long_side: int | None = None

    def compute_zoom(self, size: Sequence[int]) -> float:
        """Return the factor for an image of this height and width."""
        if self.long_side is None:
            return self.scale
        return self.scale * self.long_side / max(size)

    def compute_size(self, size: Sequence[int]) -> tuple[int, int]:
        """Return the height and width to which an image of `size` is resized."""
        return compute_zoomed_size(size, self.compute_zoom(size))

    def wrap_reader(self, reader: PixelReader) -> PixelReader:
        """Return a reader of the resized raster."""
        zoom = self.compute_zoom(reader.raster.size)
        if zoom == 1:
            return reader
        return ResampledReader(reader, zoom)


def compute_zoomed_size(size: Sequence[int], zoom: float) -> tuple[int, int]:
    height, width = (max(round(length * zoom), 1) for length in size)
    return height, width


def resize_bands(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize `[H, W, bands]` pixels with any number of bands."""
    groups = [
        cv2.resize(pixels[..., start : start + MAX_RESIZE_CHANNELS], (width, height))
        for start in range(0, pixels.shape[2], MAX_RESIZE_CHANNELS)
    ]
    return np.dstack(groups)


class ResampledReader(PixelReader):
    """A reader whose raster has `zoom` times as many pixels along each side as the source.

    Attributes:
        pixel_size: The height and width of one resampled pixel, in source pixels.
    """

    def __init__(self, source: PixelReader, zoom: float) -> None:
        source_size = np.array(source.raster.size)
        size = compute_zoomed_size(source.raster.size, zoom)
        self.source = source
        self.raster = Raster()
        self.raster.name = source.raster.name
        self.raster.height, self.raster.width = size
        self.pixel_size = source_size / size

    def read(self, window: Window, size: Sequence[int] | None = None) -> PixelsAndMask:
        height, width = size or window.size
        origin = (window.top, window.left) * self.pixel_size
        extent = window.size * self.pixel_size
        if (extent >= (height, width)).all():  # the source reader can downsample
            bounds = np.rint([*origin, *extent]).astype(int).tolist()
            return self.source.read(self.source.raster.window(*bounds), (height, width))
        return self._upsample(origin, extent, height, width)

    def _upsample(
        self, origin: np.ndarray, extent: np.ndarray, height: int, width: int
    ) -> PixelsAndMask:
        """Interpolate a source rectangle, with fractional `origin` and `extent` as (y, x)."""
        # Bilinear interpolation needs one more pixel on each side.
        top, left = (np.floor(origin).astype(int) - 1).tolist()
        source_size = (np.ceil(extent).astype(int) + 3).tolist()
        source_window = self.source.raster.window(top, left, *source_size)
        pixels, has_data = self.source.read(source_window)
        step_y, step_x = extent / (height, width)
        offset = origin - (source_window.top, source_window.left)
        first_center_y, first_center_x = offset + np.array([step_y / 2 - 0.5, step_x / 2 - 0.5])
        matrix = np.array([(step_x, 0, first_center_x), (0, step_y, first_center_y)])

        def warp_band(band: np.ndarray, interpolation: int) -> np.ndarray:
            flags = interpolation | cv2.WARP_INVERSE_MAP
            return cv2.warpAffine(band, matrix, (width, height), None, flags, cv2.BORDER_REPLICATE)

        bands = [warp_band(band.copy(), cv2.INTER_LINEAR) for band in pixels.transpose(2, 0, 1)]
        return np.dstack(bands), warp_band(has_data.astype(np.uint8), cv2.INTER_NEAREST) > 0

    def convert_to_rgb(self, pixels: np.ndarray) -> NDArray[np.uint8]:
        return self.source.convert_to_rgb(pixels)

    def map_to_source(
        self, window: Window, values: np.ndarray
    ) -> Iterator[tuple[Window, np.ndarray, np.ndarray]]:
        """Map a window's `[..., H, W]` values to the source pixels whose centers lie in it.

        Yields:
            Each chunk's window in the source, its nearest-neighbor values, and its data mask.
        """
        row_span, column_span = window.slices
        row_chunks = _split_axis(row_span, self.pixel_size[0])
        column_chunks = _split_axis(column_span, self.pixel_size[1])
        for (top, rows), (left, columns) in product(row_chunks, column_chunks):
            chunk = Window(top, left, len(rows), len(columns))
            _, has_data = self.source.read(chunk)
            yield chunk, values[..., rows[:, None], columns], has_data


def _split_axis(span: slice, pixel_size: float) -> list[tuple[int, np.ndarray]]:
    """Split the source pixels of a resampled `span` into chunks.

    Returns:
        Each chunk's first source index, and the index within `span` of each of its pixels.
    """
    start, stop = np.ceil(np.array([span.start, span.stop]) * pixel_size - 0.5).astype(int)
    source_indices = np.arange(start, stop)
    indices = ((source_indices + 0.5) / pixel_size).astype(int)
    indices = indices.clip(span.start, span.stop - 1) - span.start
    return [
        (int(source_indices[offset]), indices[offset : offset + MAX_CHUNK_SIZE])
        for offset in range(0, len(indices), MAX_CHUNK_SIZE)
    ]
