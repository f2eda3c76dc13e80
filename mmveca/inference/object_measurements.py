"""The centroid and the area of detected objects, in pixels and on the ground."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmveca.data.pixels.georeference import (
    LONGITUDE_LATITUDE,
    SQUARE_METERS_PER_HECTARE,
    GeoTransform,
    PixelAreas,
    Points,
    wrap_longitudes,
)
from mmveca.data.pixels.raster import Georeference
from mmveca.inference.geojson import COORDINATE_DECIMALS
from mmveca.inference.instance_merging import DetectedInstance

DECIMALS_BY_MEASUREMENT = dict(
    centroid_x=2,
    centroid_y=2,
    area_pixels=2,
    area_m2=6,
    map_x=COORDINATE_DECIMALS,
    map_y=COORDINATE_DECIMALS,
    longitude=COORDINATE_DECIMALS,
    latitude=COORDINATE_DECIMALS,
)


def measure_instances(
    instances: Sequence[DetectedInstance], georeference: Georeference, size: Sequence[int]
) -> list[dict[str, float]]:
    """Return each object's known values among `DECIMALS_BY_MEASUREMENT`, in a raster of `size`."""
    if not instances:
        return []
    x, y, areas = zip(*map(_compute_centroid_and_area, instances), strict=True)
    centroids = np.column_stack((x, y))
    columns: dict[str, Sequence[float]] = dict(centroid_x=x, centroid_y=y, area_pixels=areas)
    transform = GeoTransform(georeference)
    if transform.is_georeferenced:
        columns["map_x"], columns["map_y"] = transform.pixels_to_map(centroids).T.tolist()
    if transform.is_on_earth:
        pixel_areas = _interpolate_square_meters(PixelAreas(transform, size), centroids)
        columns["area_m2"] = (pixel_areas * areas).tolist()
        longitudes, latitudes = transform.pixels_to_map(centroids, LONGITUDE_LATITUDE).T
        columns["longitude"] = wrap_longitudes(longitudes, 0).tolist()
        columns["latitude"] = latitudes.tolist()
    return [
        {
            name: round(values[index], DECIMALS_BY_MEASUREMENT[name])
            for name, values in columns.items()
            if np.isfinite(values[index])  # a point outside the CRS's domain has no coordinates
        }
        for index in range(len(instances))
    ]


def _compute_centroid_and_area(instance: DetectedInstance) -> tuple[float, float, float]:
    """Measure the mask, or else the box. The center of the top left pixel is (0.5, 0.5)."""
    left, top, right, bottom = instance.box.tolist()
    box_center = ((left + right) / 2, (top + bottom) / 2)
    if instance.mask is None:
        return *box_center, (right - left) * (bottom - top)
    area = int(np.count_nonzero(instance.mask))
    if not area:
        return *box_center, 0
    height, width = instance.mask.shape
    x = instance.origin[0] + np.average(np.arange(width), weights=instance.mask.sum(axis=0))
    y = instance.origin[1] + np.average(np.arange(height), weights=instance.mask.sum(axis=1))
    return float(x + 0.5), float(y + 0.5), area


def _interpolate_square_meters(pixel_areas: PixelAreas, points: Points) -> np.ndarray:
    """Return the ground area of one pixel at each of `points`."""
    from scipy.ndimage import map_coordinates

    node_positions = [
        np.interp(coordinates - 0.5, nodes, np.arange(len(nodes)))
        for coordinates, nodes in zip(
            points.T[::-1], (pixel_areas.node_rows, pixel_areas.node_columns), strict=True
        )
    ]
    hectares = map_coordinates(pixel_areas.node_hectares, node_positions, order=1, mode="nearest")
    return hectares * SQUARE_METERS_PER_HECTARE
