"""Grid cells that divide one raster between the training and validation splits.

A `split_cells` argument is `dict(grid=, cells=)`: the raster is divided into `grid` x `grid` cells,
numbered in row-major order from 0, and `cells` lists those that belong to the split.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmveca.config_tree import Options
from mmveca.data.pixels.bands import BandStats
from mmveca.data.pixels.raster import PixelReader, PixelsAndMask, Window


def compute_cell_indices(window: Window, image_size: Sequence[int], grid_size: int) -> np.ndarray:
    """Return the `[H, W]` cell index of each pixel in `window`. `image_size` is (height, width)."""
    height, width = image_size
    cell_rows = np.arange(window.top, window.top + window.height) * grid_size // height
    cell_columns = np.arange(window.left, window.left + window.width) * grid_size // width
    return cell_rows[:, None] * grid_size + cell_columns


def compute_box_cells(boxes: ArrayLike, image_sizes: ArrayLike, grid_size: int) -> np.ndarray:
    """Return the `[N]` cell indices of the pixels at the boxes' centers.

    Args:
        boxes: `[N, 4]` as x1, y1, x2, y2.
        image_sizes: The height and width of one image, or `[N, 2]` for each box's own image.
    """
    sizes = np.reshape(image_sizes, (-1, 2)).astype(int)
    centers = np.reshape(boxes, (-1, 2, 2)).mean(axis=1)[:, ::-1]
    rows, columns = (centers.astype(int).clip(0, sizes - 1) * grid_size // sizes).T
    return rows * grid_size + columns


def is_box_in_cells(split_cells: Options | None, box: ArrayLike, image_size: Sequence[int]) -> bool:
    """Return whether the center of `box` belongs to the split, as all do without cells."""
    if not split_cells:
        return True
    (cell,) = compute_box_cells(box, image_size, split_cells["grid"])
    return cell in split_cells["cells"]


def compute_cell_mask(
    split_cells: Options, window: Window, image_size: Sequence[int]
) -> NDArray[np.bool_]:
    """Return an `[H, W]` mask of the pixels in `window` that belong to the split."""
    cell_indices = compute_cell_indices(window, image_size, split_cells["grid"])
    return np.isin(cell_indices, split_cells["cells"])


def touches_cells(split_cells: Options | None, window: Window, image_size: Sequence[int]) -> bool:
    """Return whether any pixel of `window` belongs to the split, as all do without cells."""
    return not split_cells or bool(compute_cell_mask(split_cells, window, image_size).any())


def read_pixels_in_cells(
    reader: PixelReader, window: Window, split_cells: Options | None, stats: BandStats
) -> PixelsAndMask:
    """Read `window`, and fill the other split's cells with the band means, as nodata is filled."""
    pixels, has_data = reader.read(window)
    if split_cells:
        image_size = (reader.raster.height, reader.raster.width)
        pixels[~compute_cell_mask(split_cells, window, image_size)] = stats.mean
    return pixels, has_data
