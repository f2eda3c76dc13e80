"""Windowed readers of segmentation labels on an image's pixel grid."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmveca.console import warn_once
from mmveca.data.labels.cells import compute_cell_mask
from mmveca.data.labels.colors import IGNORE_INDEX, ColorMaskError
from mmveca.data.labels.masks import LabelTable, ValuesAndCounts, read_mask_window
from mmveca.data.pixels.decoding import TRANSPOSING_ORIENTATIONS, UPRIGHT_ORIENTATION
from mmveca.data.pixels.georeference import GeoTransform
from mmveca.data.pixels.opening import (
    has_georeference_sidecar,
    is_read_by_gdal,
    open_image,
    read_image_size,
)
from mmveca.data.pixels.raster import ImageGeometry, Raster, Window
from mmveca.errors import DataError

MAX_GRID_OFFSET = 0.1  # pixels, between two grids that count as identical
MAX_LABEL_WINDOWS = 1024  # enough to cover a raster of 16,384 x 16,384 pixels
REPROJECTION_STEP = 32  # pixels between exactly reprojected points; the rest are interpolated
TEST_POINTS_PER_AXIS = 9  # of the grid of points that compares two georeferences


def read_image_geometry(path: str, pages: str | None) -> ImageGeometry:
    """Return an image's size and georeference, from its header alone if possible."""
    if not (is_read_by_gdal(path) or has_georeference_sidecar(path)):
        return ImageGeometry(path, *read_image_size(path, pages), {})
    with open_image(path, pages=pages) as raster:
        return raster.geometry


class LabelReader:
    """The base class of readers of one image's labels. It is a context manager."""

    palette: np.ndarray | None = None

    def __init__(self, path: str, label_table: LabelTable, image: Raster | ImageGeometry) -> None:
        self.path = path
        self.label_table = label_table
        if isinstance(image, Raster):
            image = image.geometry
        self.image = image

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def read_stored_values(self, window: Window) -> ValuesAndCounts:
        """Return the `[H, W]` stored values of `window`, and their counts over the valid pixels."""
        raise NotImplementedError

    def read(self, window: Window, label_map: dict[int, int] | None = None) -> NDArray[np.uint8]:
        """Return the `[H, W]` labels of `window`, with 255 for ignored pixels."""
        stored_values, _ = self.read_stored_values(window)
        split_cells = self.label_table.split_cells
        if split_cells:
            image_size = (self.image.height, self.image.width)
            is_in_split = compute_cell_mask(split_cells, window, image_size)
            stored_values = np.where(is_in_split, stored_values, IGNORE_INDEX)
        return self.label_table.map_values_to_labels(stored_values, label_map)

    def sample_windows(self, raster: Raster) -> Iterable[Window]:
        """Return windows of the image `raster` that contain a representative sample of labels."""
        return raster.sample_windows(MAX_LABEL_WINDOWS)

    def count_values(self, windows: Iterable[Window]) -> Counter[int]:
        """Return the pixel count of each stored value in `windows`.

        The unmapped colors of all windows are reported in one `ColorMaskError`.
        """
        total_counts: Counter[int] = Counter()
        errors = []
        for window in windows:
            try:
                _, counts = self.read_stored_values(window)
                total_counts += counts
            except ColorMaskError as error:
                errors.append(error)
        if errors:
            merged_error = ColorMaskError.merge_errors(errors)
            raise ColorMaskError([self.path], merged_error.color_counts, merged_error.advice)
        return total_counts


class MaskReader(LabelReader):
    """A reader of a mask file. A mask on another grid is resampled by nearest neighbor."""

    def __init__(self, path: str, label_table: LabelTable, image: Raster | ImageGeometry) -> None:
        super().__init__(path, label_table, image)
        self.mask = open_image(path, indices=True)
        self.palette = self.mask.palette
        self.image_transform = GeoTransform(self.image.georeference)
        self.mask_transform = GeoTransform(self.mask.georeference)
        try:
            self.is_resampled = self._needs_resampling()
        except DataError:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.mask.__exit__()

    def read_stored_values(self, window: Window) -> ValuesAndCounts:
        if self.is_resampled:
            return self._read_resampled_values(window)
        mask = read_mask_window(self.mask, window)
        return self.label_table.decode_mask(mask, self.path, self._read_valid_mask(window))

    def _read_resampled_values(self, window: Window) -> ValuesAndCounts:
        columns, rows = self._compute_mask_indices(window)
        is_inside = (
            (rows >= 0) & (rows < self.mask.height) & (columns >= 0) & (columns < self.mask.width)
        )
        if not is_inside.any():
            return np.full((window.height, window.width), IGNORE_INDEX, np.int32), Counter()
        top = rows[is_inside].min()
        left = columns[is_inside].min()
        height = rows[is_inside].max() + 1 - top
        width = columns[is_inside].max() + 1 - left
        mask_window = Window(top, left, height, width)
        # Pixels outside the mask read index (0, 0), and are then marked as invalid.
        nearest_indices = ((rows - top) * is_inside, (columns - left) * is_inside)
        mask = read_mask_window(self.mask, mask_window)
        mask = mask._replace(pixels=mask.pixels[nearest_indices])
        is_valid = is_inside & self._read_valid_mask(mask_window)[nearest_indices]
        return self.label_table.decode_mask(mask, self.path, is_valid)

    def _read_valid_mask(self, mask_window: Window) -> NDArray[np.bool_]:
        """Return `[H, W]`: False for transparent pixels, and for a nodata value of no class."""
        self.mask.set_alpha_as_data(False)
        is_valid = self.mask.read_valid_mask(mask_window)
        if self.mask.alpha_band and not is_valid.all():
            warn_once(
                "Masks have transparent pixels, which are treated as unlabeled. If they are the "
                "background, save the masks without transparency."
            )
        nodata = self.mask.nodata
        if nodata is None or np.isnan(nodata):
            return is_valid
        if self.label_table.is_class_value(nodata, self.palette):
            warn_once(
                f"Masks declare {nodata:g} as nodata, but it is also the value of a class, and is "
                f"read as that class. To ignore it, set label_void={nodata:g}."
            )
            return is_valid
        has_data = (self.mask.read_raw(self.mask.data_bands, mask_window) != nodata).any(axis=0)
        return is_valid & has_data

    def _compute_mask_indices(self, window: Window) -> NDArray[np.int64]:
        """Return `[2, H, W]`: the mask's column and row under each pixel center of `window`."""
        # These are the pixels' positions in a coarse grid of nodes, which are reprojected exactly.
        row_positions = np.arange(window.height) / REPROJECTION_STEP
        column_positions = np.arange(window.width) / REPROJECTION_STEP
        node_ys = window.top + 0.5 + REPROJECTION_STEP * np.arange(int(row_positions[-1]) + 2)
        node_xs = window.left + 0.5 + REPROJECTION_STEP * np.arange(int(column_positions[-1]) + 2)
        nodes = _make_point_grid(node_xs, node_ys)
        coordinates = self._project_to_mask(nodes).T.reshape(2, len(node_ys), len(node_xs))
        for axis, positions in ((1, row_positions), (2, column_positions)):
            node_indices = positions.astype(int)
            lower = coordinates.take(node_indices, axis)
            upper = coordinates.take(node_indices + 1, axis)
            weights = np.expand_dims(positions % 1, 2 - axis)
            coordinates = lower + (upper - lower) * weights
        # A failed reprojection gives NaN or infinity, which must become an index outside the mask.
        coordinates = np.nan_to_num(coordinates, nan=-1).clip(-1, 2**40)
        return np.floor(coordinates + 1e-6).astype(np.int64)

    def _project_to_mask(self, image_points: np.ndarray) -> np.ndarray:
        """Convert `[N, 2]` points as (x, y) from the image's pixel coordinates to the mask's."""
        map_points = self.image_transform.pixels_to_map(image_points, self.mask_transform.crs)
        return self.mask_transform.map_to_pixels(map_points)

    def _needs_resampling(self) -> bool:
        """Return whether the mask is on another grid. Raise `DataError` if it does not align."""
        image = self.image
        mask = self.mask
        is_same_size = (image.height, image.width) == (mask.height, mask.width)
        transforms = (self.image_transform, self.mask_transform)
        are_georeferenced = all(transform.is_georeferenced for transform in transforms)
        are_affine = all(transform.affine is not None for transform in transforms)
        uses_transforms = are_georeferenced or (are_affine and not is_same_size)
        if not uses_transforms:
            _check_pixel_alignment(image, mask)
            return False
        if not self._has_convertible_crs():
            raise self._make_no_overlap_error()

        fractions = np.linspace(0, 1, TEST_POINTS_PER_AXIS)
        last_pixel = (image.width - 1, image.height - 1)
        image_points = 0.5 + _make_point_grid(fractions, fractions) * last_pixel
        mask_points = self._project_to_mask(image_points)
        if is_same_size and np.abs(mask_points - image_points).max() <= MAX_GRID_OFFSET:
            return False
        upper_bounds = (mask.width + 1, mask.height + 1)
        is_inside = ((mask_points > -1) & (mask_points < upper_bounds)).all(axis=1)
        # A small mask can lie between the test points.
        if not is_inside.any() and not self._is_mask_center_in_image():
            raise self._make_no_overlap_error()
        if not is_inside.all() and self.label_table.outside != "unlabelled":
            raise DataError(
                f"{mask.name} covers only a part of its image {image.name}, according to their "
                "georeferences. If the rest has no labels, set label_outside=unlabelled."
            )
        return True

    def _has_convertible_crs(self) -> bool:
        """Return whether the image's map coordinates can be converted to the mask's."""
        image_crs = self.image_transform.crs
        mask_crs = self.mask_transform.crs
        if not image_crs or not mask_crs or image_crs == mask_crs:
            return True
        return self.image_transform.is_on_earth and self.mask_transform.is_on_earth

    def _is_mask_center_in_image(self) -> bool:
        center = np.array([(self.mask.width / 2, self.mask.height / 2)])
        map_center = self.mask_transform.pixels_to_map(center, self.image_transform.crs)
        x, y = self.image_transform.map_to_pixels(map_center)[0]
        return 0 <= x < self.image.width and 0 <= y < self.image.height

    def _make_no_overlap_error(self) -> DataError:
        return DataError(
            f"{self.mask.name} does not overlap its image {self.image.name}, according to their "
            "georeferences. Correct the CRS of one of them, or pair the right files."
        )


def _make_point_grid(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Return `[len(ys) * len(xs), 2]` points as (x, y), in row-major order."""
    return np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)


def _check_pixel_alignment(image: ImageGeometry, mask: Raster) -> None:
    """Raise `DataError` unless `image` and `mask` have the same size and EXIF orientation."""
    is_same_size = (mask.height, mask.width) == (image.height, image.width)
    image_orientation = image.orientation or mask.orientation
    # An untagged mask with the shape of the rotated image was drawn on the image as displayed.
    is_drawn_upright = (
        mask.orientation == UPRIGHT_ORIENTATION
        and image_orientation in TRANSPOSING_ORIENTATIONS
        and image.height != image.width
        and is_same_size
    )
    if image_orientation != mask.orientation and not is_drawn_upright:
        raise DataError(
            f"{image.name} has EXIF orientation {image_orientation}, but its mask {mask.name} has "
            f"{mask.orientation}. Rotate the pixels so that they align, and save both files "
            "without the tag."
        )
    if not is_same_size:
        raise DataError(
            f"{mask.name} is {mask.width} x {mask.height}, but its image {image.name} is "
            f"{image.width} x {image.height}. Resize the mask with nearest-neighbor interpolation."
        )
