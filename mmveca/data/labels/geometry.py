"""Conversion of labelme shapes and COCO segmentations to shapely geometries, in pixels."""

from __future__ import annotations

import base64
import io
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from mmveca.config_tree import Options
from mmveca.errors import import_optional

if TYPE_CHECKING:
    from shapely import Geometry

LABELME_LINE_WIDTH = 10  # pixels, as labelme rasterizes lines and points
CIRCLE_SEGMENTS_PER_QUADRANT = 32


def convert_labelme_shape(shape: Options) -> Geometry | None:
    """Return the area that labelme would rasterize for `shape`, or None if it has none."""
    import shapely

    shape_type = shape.get("shape_type") or "polygon"
    points = np.array(shape["points"], float)
    if shape_type == "mask":  # an embedded image, which fills the box between the two points
        image = Image.open(io.BytesIO(base64.b64decode(shape["mask"])))
        geometry = _vectorize_mask(np.asarray(image.convert("L")))
        return shapely.transform(geometry, lambda xy: xy + points[0].astype(int))
    if shape_type == "rectangle":
        return shapely.box(*points.min(axis=0), *points.max(axis=0))
    if shape_type == "circle":
        radius = np.hypot(*(points[1] - points[0]))
        return shapely.Point(points[0]).buffer(radius, CIRCLE_SEGMENTS_PER_QUADRANT)
    pixel_centers = points + 0.5  # labelme draws points and lines through pixel centers
    if shape_type in ("point", "points"):
        return shapely.MultiPoint(pixel_centers).buffer((LABELME_LINE_WIDTH + 1) / 2)
    if shape_type in ("line", "linestrip") and len(points) > 1:
        return shapely.LineString(pixel_centers).buffer(LABELME_LINE_WIDTH / 2, cap_style="flat")
    if len(points) > 2:
        return shapely.Polygon(points)
    return None


def convert_coco_segmentation(segmentation: Any) -> Geometry:
    """Convert a list of flat polygons, or an RLE, to a `MultiPolygon`."""
    import shapely

    if isinstance(segmentation, list):
        return shapely.MultiPolygon([[np.reshape(ring, (-1, 2))] for ring in segmentation])
    coco_mask = import_optional("pycocotools.mask", "Reading run-length masks", extra="det")
    if isinstance(segmentation["counts"], list):  # `decode` takes only the compressed form
        segmentation = coco_mask.frPyObjects(segmentation, *segmentation["size"])
    return _vectorize_mask(coco_mask.decode(segmentation))


def _vectorize_mask(mask: np.ndarray) -> Geometry:
    """Return the nonzero pixels of an `[H, W]` mask as a `MultiPolygon`."""
    import rasterio.features
    import shapely.geometry

    foreground = np.ascontiguousarray(mask > 0, np.uint8)
    regions = rasterio.features.shapes(foreground, mask=foreground > 0)
    return shapely.MultiPolygon([shapely.geometry.shape(region) for region, _ in regions])
