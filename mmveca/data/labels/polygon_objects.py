"""Polygons as objects: one COCO annotation for each feature, clipped to its image."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from mmveca.data.labels.coco import CocoRecord, ImageObjects
from mmveca.data.labels.masks import LabelTable
from mmveca.data.labels.polygon_files import (
    IGNORED_CLASS_NAMES,
    NO_CLASS,
    PolygonFile,
    PolygonSelection,
    read_polygon_file,
)
from mmveca.data.labels.polygons import PolygonReader, format_class_name, is_background
from mmveca.data.labels.readers import read_image_geometry
from mmveca.data.labels.rle import encode_segmentation
from mmveca.data.pixels.raster import ImageGeometry, Window
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.errors import DataError

COORDINATE_DECIMALS = 3  # This removes the rounding error of a reprojection.


def has_classified_polygon(path: str, reading: ReadingOptions) -> bool:
    """Return whether any polygon has a class that is set, and is not an ignored one."""
    classes = read_polygon_file(path, PolygonSelection.from_options(reading)).classes
    return any(format_class_name(value) not in (None, *IGNORED_CLASS_NAMES) for value in classes)


def read_image_objects(
    path: str, image_path: str, reading: ReadingOptions, is_shared: bool, has_classes: bool
) -> ImageObjects:
    """Read one image's objects. They have a `category` only if the file gives classes.

    Args:
        is_shared: Whether the file at `path` labels other images too.
        has_classes: Whether the dataset has classified polygons, so that others are dropped.
    """
    import shapely

    image = read_image_geometry(image_path, reading.image_pages)
    reader = PolygonReader(path, LabelTable([], False, reading), image)
    polygon_file = reader.polygon_file
    if is_shared and polygon_file.classes and not reader.uses_map_coordinates:
        raise reader.make_shared_file_error()
    indices, shapes = reader.query_shapes(Window(0, 0, image.height, image.width))
    indices, shapes = _merge_groups(polygon_file, indices, shapely.make_valid(shapes))
    shapes = _clip_to_image(shapes, image)
    areas = shapely.area(shapes)
    has_polygons = any(shape is not None for shape in polygon_file.shapes)
    if has_polygons and not is_shared and not (areas >= 1).any():
        raise DataError(
            f"No polygon in {path} covers a pixel of {image_path}. Check that both files have the "
            "right CRS, or that the polygons are in pixels."
        )

    annotations: list[CocoRecord] = []
    dropped_counts: Counter[str] = Counter()
    boxes = shapely.bounds(shapes).round(COORDINATE_DECIMALS).tolist()
    for index, shape, area, box in zip(indices, shapes, areas.tolist(), boxes, strict=True):
        left, top, right, bottom = box
        polygon_class = polygon_file.classes[index]
        if not has_classes and format_class_name(polygon_class) is None:
            polygon_class = NO_CLASS
        if not area:  # Only its bounding box reaches the image.
            continue
        if _is_ignored(polygon_class, reader.label_table):
            dropped_counts["polygons of no class, or of an ignored one"] += 1
        elif min(area, right - left, bottom - top) < 1:
            dropped_counts["objects less than a pixel across"] += 1
        else:
            annotation = dict(bbox=[left, top, right - left, bottom - top], area=area)
            annotation["segmentation"] = _convert_to_segmentation(shape, image)
            if polygon_class is not NO_CLASS:
                annotation["category"] = format_class_name(polygon_class)
            annotations.append(annotation)
    return ImageObjects(image.height, image.width, annotations, dropped_counts)


def _merge_groups(
    polygon_file: PolygonFile, indices: np.ndarray, shapes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Unite the labelme shapes that have the same class and `group_id`, as labelme does."""
    import shapely

    positions_by_group = defaultdict(list)
    for position, index in enumerate(indices.tolist()):
        if index in polygon_file.group_ids:
            group = (polygon_file.classes[index], polygon_file.group_ids[index])
            positions_by_group[group].append(position)
    is_kept = np.ones(len(indices), bool)
    for positions in positions_by_group.values():
        shapes[positions[0]] = shapely.union_all(shapes[positions])
        is_kept[positions[1:]] = False
    return indices[is_kept], shapes[is_kept]


def _clip_to_image(shapes: np.ndarray, image: ImageGeometry) -> np.ndarray:
    """Clip valid geometries, and reduce each to its polygons, without lines and points."""
    import shapely

    image_box = shapely.box(0, 0, image.width, image.height)
    shapely.prepare(image_box)
    is_crossing = ~shapely.covers(image_box, shapes)
    shapes[is_crossing] = shapely.intersection(shapes[is_crossing], image_box)
    is_collection = shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION
    shapes[is_collection] = shapely.buffer(shapes[is_collection], 0)
    return shapes


def _is_ignored(polygon_class: Any, table: LabelTable) -> bool:
    """Return whether a polygon's class is unset, void or the background."""
    if polygon_class is NO_CLASS:
        return False
    name = format_class_name(polygon_class)
    if name is None or name in IGNORED_CLASS_NAMES or is_background(name):
        return True
    return name in map(format_class_name, table.void_values)


def _convert_to_segmentation(shape: Any, image: ImageGeometry) -> Any:
    """Return COCO's polygons, or an RLE if `shape` has holes. No bitmap is allocated."""
    import shapely

    polygons = []
    has_holes = False
    for part in getattr(shape, "geoms", [shape]):
        points = shapely.get_coordinates(part)
        if shapely.get_num_interior_rings(part):
            # pycocotools fills by the even-odd rule, so the edges to a hole and back cancel.
            rings = map(shapely.get_coordinates, shapely.get_rings(part))
            points = np.concatenate([np.vstack((ring, points[0])) for ring in rings])
            has_holes = True
        polygons.append(points[:-1].round(COORDINATE_DECIMALS).ravel().tolist())
    if not has_holes:
        return polygons
    return encode_segmentation(polygons, image.height, image.width)
