"""Polygons as GeoJSON: in longitude and latitude if the image has a CRS, and else in pixels."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from mmveca.config_tree import Options
from mmveca.console import warn_once
from mmveca.data.pixels.gdal import open_with_gdal
from mmveca.data.pixels.georeference import LONGITUDE_LATITUDE, GeoTransform, wrap_longitudes
from mmveca.errors import DataError, import_optional
from mmveca.files import write_atomically
from mmveca.paths import StrPath

if TYPE_CHECKING:
    from shapely import Geometry

Polygon = list[Any]  # rings of (x, y) in pixels, with the exterior ring first
Shape = tuple[list[Polygon], dict[str, Any]]  # the polygons of one feature, and its properties

COORDINATE_DECIMALS = 9  # 1e-9 degrees is a tenth of a millimeter
MAX_EDGE_LENGTH = 64  # pixels. A straight edge is curved in longitude and latitude
FEATURE_BATCH_SIZE = 4096


def extract_polygons(
    labels: np.ndarray | StrPath, origin: tuple[int, int] = (0, 0)
) -> Iterator[tuple[Polygon, int]]:
    """Yield each connected region of an `[H, W]` array or of a GeoTIFF, with its label.

    An array's polygons are shifted by `origin`, which is (x, y).
    """
    features = import_optional("rasterio.features", "--geojson", extra="raster")
    import rasterio

    if isinstance(labels, np.ndarray):
        for geometry, label in features.shapes(labels.astype(np.int32)):
            yield [np.add(ring, origin) for ring in geometry["coordinates"]], int(label)
        return
    with open_with_gdal(labels) as file:
        # GDAL reads the file row by row, and returns coordinates in the file's CRS.
        to_pixels = np.reshape(~file.transform, (3, 3))[:2].T
        for geometry, label in features.shapes(rasterio.band(file, 1)):
            rings = [np.array(ring) for ring in geometry["coordinates"]]
            yield [(ring @ to_pixels[:2] + to_pixels[2]).round() for ring in rings], int(label)


def write_geojson(
    path: StrPath, shapes: Iterable[Shape], georeference: Options, min_area: float = 0
) -> None:
    """Write `shapes` as features. Features and holes below `min_area` pixels are omitted."""
    import_optional("shapely", "--geojson", extra="raster")
    transform = GeoTransform(georeference)
    header = dict(type="FeatureCollection")
    if transform.is_georeferenced and not transform.is_on_earth:
        header["units"] = transform.crs.to_wkt() if transform.crs else "those of the image's GCPs"
        warn_once(
            "The image has no geographic or projected CRS, so its polygons are in its own map "
            "units, and not in longitude and latitude."
        )
    with write_atomically(path) as partial_path, partial_path.open("w", encoding="utf-8") as file:
        file.write(json.dumps(header).removesuffix("}") + ', "features": [')
        separator = ""
        for feature in _serialize_features(shapes, transform, min_area):
            file.write(f"{separator}\n{feature}")
            separator = ","
        file.write("\n]}\n")


def _serialize_features(
    shapes: Iterable[Shape], transform: GeoTransform, min_area: float
) -> Iterator[str]:
    """Yield each feature's JSON text. Shapes are converted in batches, which bounds memory."""
    import shapely

    remaining_shapes = iter(shapes)
    while True:
        batch = list(islice(remaining_shapes, FEATURE_BATCH_SIZE))
        if not batch:
            return
        geometries = _build_geometries([polygons for polygons, _ in batch], min_area)
        kept_indices = np.flatnonzero(shapely.area(geometries) >= min_area)
        geometries = _transform_geometries(geometries[kept_indices], transform)
        geometry_texts = shapely.to_geojson(shapely.orient_polygons(geometries))
        for index, geometry_text in zip(kept_indices, geometry_texts, strict=True):
            properties = json.dumps(batch[index][1], ensure_ascii=False)
            yield f'{{"type": "Feature", "properties": {properties}, "geometry": {geometry_text}}}'


def _build_geometries(features: list[list[Polygon]], min_area: float) -> np.ndarray:
    """Return a Polygon or a MultiPolygon for each feature, without holes below `min_area`."""
    import shapely

    polygons = [polygon for feature in features for polygon in feature]
    rings = [ring for polygon in polygons for ring in polygon]
    linear_rings = shapely.linearrings(np.concatenate(rings), indices=_list_group_indices(rings))
    polygon_indices = _list_group_indices(polygons)
    is_exterior = np.diff(polygon_indices, prepend=-1) > 0
    is_kept = is_exterior | (shapely.area(shapely.polygons(linear_rings)) >= min_area)
    parts = shapely.polygons(linear_rings[is_kept], indices=polygon_indices[is_kept])
    multipolygons = shapely.multipolygons(parts, indices=_list_group_indices(features))
    has_one_part = shapely.get_num_geometries(multipolygons) == 1
    return np.where(has_one_part, shapely.get_geometry(multipolygons, 0), multipolygons)


def _list_group_indices(groups: list[Any]) -> np.ndarray:
    """Return, for each element of the concatenated `groups`, the index of its group."""
    return np.repeat(np.arange(len(groups)), [len(group) for group in groups])


def _transform_geometries(geometries: np.ndarray, transform: GeoTransform) -> np.ndarray:
    """Convert geometries from pixels to longitude and latitude, or else to the image's map."""
    import shapely

    if not transform.is_georeferenced or not len(geometries):
        return geometries
    crs = LONGITUDE_LATITUDE if transform.is_on_earth else None
    if crs or transform.affine is None:
        geometries = shapely.segmentize(geometries, MAX_EDGE_LENGTH)
    geometries = shapely.transform(
        geometries, lambda points: transform.pixels_to_map(points, crs).round(COORDINATE_DECIMALS)
    )
    if not np.isfinite(shapely.get_coordinates(geometries)).all():
        raise DataError(
            "Part of the image lies outside the valid area of its CRS. Mark that part as nodata."
        )
    if crs:
        west, _, east, _ = shapely.bounds(geometries).T
        for index in np.flatnonzero((west < -180) | (east > 180) | (east - west > 180)):
            geometries[index] = _split_at_antimeridian(geometries[index])
    return geometries


def _split_at_antimeridian(geometry: Geometry) -> Geometry:
    """Split a geometry so that no part crosses longitude 180, as RFC 7946 recommends."""
    import shapely

    regions = []
    for polygon in shapely.get_parts(geometry):
        holes = shapely.union_all([_fill_ring(hole) for hole in polygon.interiors])
        regions.append(_fill_ring(polygon.exterior) - holes)
    parts = [part for part in shapely.get_parts(regions) if part.geom_type == "Polygon"]
    if len(parts) == 1:
        return parts[0]
    return shapely.MultiPolygon(parts)


def _fill_ring(ring: Geometry) -> Geometry:
    """Return the area inside `ring`, wrapped to longitudes from -180 to 180."""
    import shapely

    x, y = shapely.get_coordinates(ring).T
    x = np.unwrap(x, period=360)
    if abs(x[-1] - x[0]) > 180:  # the ring encloses a pole, so close it along the pole's latitude
        pole_latitude = np.copysign(90, y.mean())
        x = np.append(x, [x[-1], x[0]])
        y = np.append(y, [pole_latitude, pole_latitude])
    x += wrap_longitudes(x[0], 0) - x[0]
    globe = shapely.box(-180, -90, 180, 90)
    shifted = [shapely.Polygon(np.column_stack((x + shift, y))) for shift in (-360, 0, 360)]
    return shapely.union_all([shapely.make_valid(polygon) & globe for polygon in shifted])
