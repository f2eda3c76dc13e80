"""Polygons as segmentation labels: rasterizing them by window, and deriving the class names."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from mmveca.console import warn_once
from mmveca.data.labels.class_lists import normalize_class_name
from mmveca.data.labels.colors import IGNORE_INDEX
from mmveca.data.labels.image_names import find_listed_name
from mmveca.data.labels.masks import LabelTable, ValuesAndCounts
from mmveca.data.labels.polygon_files import (
    IGNORED_CLASS_NAMES,
    NO_CLASS,
    UNNAMED_IMAGE,
    PolygonFile,
    read_polygon_file,
)
from mmveca.data.labels.readers import MAX_LABEL_WINDOWS, LabelReader
from mmveca.data.pixels.georeference import GeoTransform
from mmveca.data.pixels.raster import SAMPLE_WINDOW_SIZE, ImageGeometry, Raster, Window
from mmveca.errors import DataError, format_truncated_list, suggest_close_match

BACKGROUND = "background"
LABELME_BACKGROUND = "_background_"
# Reprojection bends straight edges, so they are first divided into segments of this many pixels.
MAX_SEGMENT_LENGTH = 32
MAX_UNCLIPPED_SEGMENTS = 1000  # a polygon that needs more is first clipped to the window
BOUNDARY_SEGMENTS_PER_SIDE = 8  # of a window, when its boundary is reprojected
QUERY_MARGIN = 0.05  # of a window's extent, for the curvature between its boundary points

# Rasterizing in pixel coordinates needs no georeference. rasterio suppresses this warning with
# `warnings.catch_warnings`, which is not thread-safe.
warnings.filterwarnings("ignore", ".*(no geotransform|Affine.identity)", module="rasterio.features")


class PolygonReader(LabelReader):
    """A reader of a polygon file. A pixel has the class of the last polygon drawn over its center.

    Attributes:
        image_key: If the file labels many images, this image's name in the file.
        image_polygon_indices: If the file labels many images, the indices of this one's polygons.
    """

    def __init__(self, path: str, label_table: LabelTable, image: Raster | ImageGeometry) -> None:
        super().__init__(path, label_table, image)
        self.polygon_file = read_polygon_file(path, label_table.selection)
        self.geo_transform = GeoTransform(self.image.georeference)
        self.image_key = None
        self.image_polygon_indices = None
        image_key = self._find_image_key()
        if image_key is not None:
            self._check_image_size(image_key)
            if self.polygon_file.images is not None:
                self.image_key = image_key
                indices = self.polygon_file.indices_by_image[image_key]
                self.image_polygon_indices = np.array(indices, int)
        self.uses_map_coordinates = self._has_map_coordinates()
        if self.uses_map_coordinates:
            self._check_crs()

    def read_stored_values(self, window: Window) -> ValuesAndCounts:
        from rasterio import Affine
        from rasterio.features import rasterize

        outside_value = self._get_outside_value()
        stored_values = np.full((window.height, window.width), outside_value, np.int32)
        indices, shapes = self._query_window(window)
        if len(indices) == 0:
            if outside_value == IGNORE_INDEX:
                return stored_values, Counter()
            return stored_values, Counter({outside_value: stored_values.size})
        values = [self._get_class_value(self.polygon_file.classes[index]) for index in indices]
        transform = Affine.translation(window.left, window.top)
        rasterize(zip(shapes, values, strict=True), out=stored_values, transform=transform)
        histogram = np.bincount(stored_values.ravel())[:IGNORE_INDEX]
        counts = {value: int(count) for value, count in enumerate(histogram) if count}
        return stored_values, Counter(counts)

    def sample_windows(self, raster: Raster) -> Iterable[Window]:
        """Return all windows of `raster` or, if it is large, a sample and those with polygons.

        A uniform sample alone would miss the few polygons of a whole-slide image.
        """
        import shapely

        if raster.height * raster.width <= MAX_LABEL_WINDOWS * SAMPLE_WINDOW_SIZE**2:
            return raster.sample_windows(None)
        _, shapes = self._query_window(raster.full_window)
        points = shapely.get_coordinates(shapely.point_on_surface(shapes))
        points = points.clip(0, (raster.width - 1, raster.height - 1))
        tiles = np.unique(points // SAMPLE_WINDOW_SIZE, axis=0)
        stride = len(tiles) // MAX_LABEL_WINDOWS + 1
        origins = tiles[::stride].astype(int) * SAMPLE_WINDOW_SIZE
        windows = list(raster.sample_windows())
        for left, top in origins.tolist():
            windows.append(raster.window(top, left, SAMPLE_WINDOW_SIZE, SAMPLE_WINDOW_SIZE))
        return windows

    def check_polygons(self) -> bool:
        """Check the classes and units of the image's polygons, and return whether it has any."""
        import shapely

        indices, shapes = self._query_window(Window(0, 0, self.image.height, self.image.width))
        for polygon_class in {self.polygon_file.classes[index] for index in indices}:
            self._get_class_value(polygon_class)  # raises for an unknown class
        assumes_pixels = self.polygon_file.units == "auto" and not self.uses_map_coordinates
        if assumes_pixels and len(shapes) and shapely.area(shapes).max() < 1:
            raise DataError(
                f"No polygon in {self.path} covers a pixel. If they are in longitude and "
                f"latitude, {self.image.name} needs a CRS: georeference it."
            )
        return len(indices) > 0

    def make_shared_file_error(self) -> DataError:
        """Return the error for a file in pixel coordinates that several images share."""
        return DataError(
            f"{self.path} labels many images, but {self.image.name} has no CRS that identifies "
            "its polygons. Give each image a file of the same name."
        )

    def _find_image_key(self) -> str | None:
        """Return the image's key in `image_sizes`, or None if the file declares no size."""
        if self.polygon_file.images is None:
            return UNNAMED_IMAGE if self.polygon_file.image_sizes else None
        key = find_listed_name(self.image.name, self.polygon_file.image_names_by_basename)
        if key is None:
            raise DataError(
                f"{self.path} does not list {self.image.name}. Add the image to that file, or "
                "remove the image."
            )
        return key

    def _check_image_size(self, image_key: str) -> None:
        height, width = self.polygon_file.image_sizes[image_key]
        if (height, width) != (self.image.height, self.image.width):
            raise DataError(
                f"{self.image.name} is {self.image.width} x {self.image.height}, but {self.path} "
                f"says {width} x {height}. Save the image at the size at which it was annotated."
            )

    def _has_map_coordinates(self) -> bool:
        if self.polygon_file.units == "map":
            return bool(self.polygon_file.crs) or self.geo_transform.affine is not None
        return self.polygon_file.units == "auto" and bool(self.geo_transform.is_on_earth)

    def _has_other_crs(self) -> bool:
        """Return whether the file declares a CRS that differs from the image's."""
        return bool(self.polygon_file.crs) and self.polygon_file.crs != self.geo_transform.crs

    def _check_crs(self) -> None:
        if self._has_other_crs() and not self.geo_transform.is_on_earth:
            raise DataError(
                f"{self.path} is in map coordinates, and {self.image.name} has no CRS that they "
                "convert to. Georeference the image, or export the polygons in pixels."
            )
        if not self.polygon_file.crs:
            warn_once(f"{self.path} declares no CRS, so the CRS of its images is assumed.")

    def _query_window(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the polygons whose bounding boxes intersect `window`, in drawing order.

        Returns:
            The polygons' indices in the file, and their geometries in the image's pixel
            coordinates. A multi-part polygon has one entry for each part.
        """
        import shapely

        indices, shapes = self.query_shapes(window)
        order = self._compute_drawing_order(indices)
        parts, parent_indices = shapely.get_parts(shapes[order], return_index=True)
        has_area = shapely.get_dimensions(parts) == 2
        return indices[order][parent_indices][has_area], parts[has_area]

    def query_shapes(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return what `_query_window` does, but in the file's order and with whole polygons."""
        import shapely

        top, left, height, width = window
        padded_box = shapely.box(left - 1, top - 1, left + width + 1, top + height + 1)
        boundary_step = max(height, width) / BOUNDARY_SEGMENTS_PER_SIDE
        boundary = shapely.get_coordinates(padded_box.segmentize(boundary_step))
        boundary = self._project_to_file(boundary)
        boundary = boundary[np.isfinite(boundary).all(axis=1)]
        if len(boundary) == 0:
            return np.zeros(0, int), np.zeros(0, object)
        margin = QUERY_MARGIN * np.ptp(boundary, axis=0)
        query_box = shapely.box(*(boundary.min(axis=0) - margin), *(boundary.max(axis=0) + margin))
        indices = np.sort(self.polygon_file.spatial_index.query(query_box))
        if self.image_polygon_indices is not None:
            indices = np.intersect1d(indices, self.image_polygon_indices)

        shapes = self.polygon_file.shapes[indices]
        is_nonlinear = self.geo_transform.affine is None or self._has_other_crs()
        if self.uses_map_coordinates and is_nonlinear:
            step_lengths = np.hypot(*np.diff(boundary, axis=0).T)
            pixel_size = np.median(step_lengths) / boundary_step
            shapes = _subdivide_edges(shapes, MAX_SEGMENT_LENGTH * pixel_size, query_box)
        shapes = self._project_to_image(shapes)

        intersects = shapely.intersects(shapely.envelope(shapes), padded_box)
        return indices[intersects], shapes[intersects]

    def _compute_drawing_order(self, indices: np.ndarray) -> np.ndarray:
        """Return the permutation that sorts the polygons at `indices` for drawing."""
        if self.image_polygon_indices is not None:
            indices = np.searchsorted(self.image_polygon_indices, indices)
        ranks = self.polygon_file.get_drawing_ranks(self.image_key)[indices]
        return np.argsort(ranks, kind="stable")

    def _project_to_file(self, points: np.ndarray) -> np.ndarray:
        """Convert `[N, 2]` points as (x, y) from the image's pixels to the file's units."""
        if self.uses_map_coordinates:
            return self.geo_transform.pixels_to_map(points, self.polygon_file.crs)
        if self.polygon_file.units == "fractions":
            return points / (self.image.width, self.image.height)
        return points

    def _project_to_image(self, shapes: np.ndarray) -> np.ndarray:
        """Convert geometries from the file's units to the image's pixels."""
        import shapely

        if self.uses_map_coordinates:
            crs = self.polygon_file.crs
            return shapely.transform(shapes, lambda xy: self.geo_transform.map_to_pixels(xy, crs))
        if self.polygon_file.units == "fractions":
            return shapely.transform(shapes, lambda xy: xy * (self.image.width, self.image.height))
        return shapes

    def _get_outside_value(self) -> int:
        """Return the stored value of pixels that no polygon covers."""
        table = self.label_table
        if table.outside == "unlabelled":
            return IGNORE_INDEX
        return table.first_class_value + _get_background_label(table.classes)

    @cached_property
    def _class_names(self) -> list[str]:
        return [normalize_class_name(name) for name in self.label_table.classes]

    def _get_class_value(self, polygon_class: Any) -> int:
        """Return the value that a mask would store for a polygon of this class."""
        table = self.label_table
        if polygon_class is NO_CLASS:
            return self._get_foreground_value()
        name = format_class_name(polygon_class)
        if name is None:
            warn_once(f"In {self.path}, polygons that have no class are treated as unlabeled.")
            return IGNORE_INDEX
        if name in self._class_names:
            return table.first_class_value + self._get_label(name)
        if polygon_class in table.void_values or name in (str(IGNORE_INDEX), *IGNORED_CLASS_NAMES):
            return IGNORE_INDEX
        if name == LABELME_BACKGROUND:
            return table.first_class_value + _get_background_label(table.classes)
        if self.polygon_file.units == "fractions" and isinstance(polygon_class, int):
            # YOLO's class indices do not count the background.
            has_background = table.outside != "unlabelled" or _has_background(table.classes)
            name = str(polygon_class + table.first_class_value + int(has_background))
        if name.isdecimal() and int(name) < table.first_class_value + len(table.classes):
            return int(name)
        raise DataError(
            f"{self.path} has a polygon of the class {name!r}, which is not among "
            f"{format_truncated_list(table.classes, 8)}.{suggest_close_match(name, table.classes)} "
            "Add it to class_names, or to label_void to ignore it."
            f"{self.polygon_file.format_label_field_advice()}"
        )

    def _get_foreground_value(self) -> int:
        """Return the stored value of the class that is not the background, among two classes."""
        table = self.label_table
        if len(table.classes) > 2:
            raise DataError(
                f"{self.path} gives its polygons no class: its class attribute is missing or "
                "mostly empty. Fill it in, or name it in label_field. If all polygons are of one "
                "class, list two class_names and set label_field=False."
            )
        return table.first_class_value + 1 - _get_background_label(table.classes)

    def _get_label(self, class_name: str) -> int:
        """Return the label of a polygon's class, unless it would merge with the background."""
        table = self.label_table
        label = self._class_names.index(class_name)
        if label == 0 and table.outside is None and not _has_background(table.classes):
            raise DataError(
                f"{self.path} has polygons of the class {class_name!r}, which as the first class "
                "would also label all pixels outside the polygons. Put background first in "
                "class_names, or set label_outside=unlabelled. If this is intended, set "
                "label_outside=background."
            )
        return label


def _subdivide_edges(shapes: np.ndarray, max_length: float, clip_box: Any) -> np.ndarray:
    """Divide edges into segments of at most `max_length`. Clip very long polygons beforehand."""
    import shapely

    shapes = shapely.make_valid(shapes)  # `segmentize` would drop a lobe of a self-intersection.
    is_long = shapely.length(shapes) > MAX_UNCLIPPED_SEGMENTS * max_length
    shapes[is_long] = shapely.intersection(shapes[is_long], clip_box)
    return shapely.segmentize(shapes, max_length)


def collect_class_names(
    files: Iterable[PolygonFile],
    label_outside: str | None,
    void_values: Sequence[object],
    check_field: bool = True,
) -> list[str]:
    """Return the classes in `files`: the background, then numbers, then names, each sorted.

    A background class is added unless there is one, or `label_outside` is "unlabelled".

    Args:
        check_field: Whether to reject a guessed class attribute that seems to name objects.
    """
    files = list(files)
    if check_field:
        check_guessed_field(files)
    values = set()
    for file in files:
        values.update(file.classes)
    unique_names = set()
    for value in values:
        if value is NO_CLASS:
            unique_names.add("foreground")
        elif value not in void_values:
            name = format_class_name(value)
            if name is not None and name not in (*IGNORED_CLASS_NAMES, LABELME_BACKGROUND):
                unique_names.add(name)
    names = sort_class_names(unique_names)
    if label_outside == "unlabelled" or _has_background(names):
        return names
    return [BACKGROUND, *names]


def sort_class_names(names: Iterable[str]) -> list[str]:
    """Return the background, then the numbers in ascending order, then the other names."""
    return sorted(names, key=_get_class_sort_key)


def _get_class_sort_key(name: str) -> tuple[int, int, str]:
    if name.lower() == BACKGROUND:
        return 0, 0, name
    if name.isdecimal():
        return 1, int(name), name
    return 2, 0, name


def format_class_name(value: Any) -> str | None:
    """Return an attribute value as a class name, with "2" for 2.0, or None if it is unset."""
    is_nan = value != value
    if value is None or is_nan or value == "":
        return None
    if isinstance(value, Real) and value % 1 == 0:
        return str(math.floor(value))
    return normalize_class_name(value)


def check_guessed_field(files: Sequence[PolygonFile]) -> None:
    """Reject a `name` attribute that is partly filled, or has more values than there are labels."""
    named_files = [file for file in files if (file.guessed_field or "").lower() == "name"]
    if not named_files:
        return
    values = [value for file in files for value in file.classes]
    names = [format_class_name(value) for value in values if value is not NO_CLASS]
    filled_count = len(names) - names.count(None)
    if filled_count < len(values) or len(set(names)) >= IGNORE_INDEX:
        field = named_files[0].guessed_field
        raise DataError(
            f"The attribute {field!r} of {named_files[0].path} has {len(set(names) - {None}):,} "
            f"value(s) on {filled_count:,} of {len(values):,} polygons, so it may name objects and "
            f"not classes. If it is the class, add --cfg-options label_field={field}, and polygons "
            "without a value are unlabeled. If all polygons are of one class, add --cfg-options "
            "label_field=False"
        )


def is_background(class_name: str) -> bool:
    return class_name.lower().strip("_") == BACKGROUND


def _has_background(classes: Sequence[str]) -> bool:
    return any(map(is_background, classes))


def _get_background_label(classes: Sequence[str]) -> int:
    """Return the index of the class that is named background, or else 0."""
    for label, name in enumerate(classes):
        if is_background(name):
            return label
    return 0
