"""Conversion between pixel and map coordinates, and the ground area of pixels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mmveca.config_tree import Options

if TYPE_CHECKING:
    from rasterio import Affine
    from rasterio.crs import CRS

Points = NDArray[np.float64]  # `[n, 2]` as x, y
LONGITUDE_LATITUDE = "OGC:CRS84"
METERS_PER_DEGREE = 111_195  # on a sphere of the Earth's mean radius
WGS84_EQUATORIAL_RADIUS = 6_378_137.0  # meters
WGS84_SQUARED_ECCENTRICITY = 0.00669437999014
SQUARE_METERS_PER_HECTARE = 10_000
MAX_GCP_RESIDUAL = 0.5  # pixels, of a polynomial at the ground control points
MAX_AREA_GRID_SIZE = 65  # nodes a side. Interpolation errs by 0.03% on a map of the whole Earth.
EQUAL_AREA_TOLERANCE = 0.005  # relative. UTM stays within 0.002 in its zone.


class GeoTransform:
    """Maps a raster's pixels to coordinates in its CRS, and back.

    It uses the `georeference`'s affine transform, ground control points (GCPs) or rational
    polynomial coefficients (RPCs).

    Attributes:
        crs: None for a transform without a coordinate reference system.
        is_georeferenced: Whether there is a CRS, or there are GCPs.
    """

    def __init__(self, georeference: Options) -> None:
        self.affine = georeference.get("transform")
        self.crs: Any = georeference.get("crs") or None
        self.gcps = georeference.get("gcps")
        self.rpcs: Any = georeference.get("rpcs")
        if self.rpcs and (self.affine is None or self.affine.is_identity) and not self.gcps:
            from rasterio.crs import CRS

            self.affine = None
            self.crs = CRS.from_string(LONGITUDE_LATITUDE)
        self.is_georeferenced = bool(self.crs or self.gcps)

    @cached_property
    def is_on_earth(self) -> bool:
        """Whether pixels convert to longitude and latitude."""
        if not (self.crs and (self.crs.is_geographic or self.crs.is_projected)):
            return False
        # No point converts on another planet. Several are tried, because a corner of a full-disk
        # satellite image does not convert either.
        pixels = np.outer([0, 100, 1000, 3000], [1.0, 1.0])
        return bool(np.isfinite(self.pixels_to_map(pixels, LONGITUDE_LATITUDE)).any())

    def pixels_to_map(self, pixels: Points, crs: CRS | str | None = None) -> Points:
        """Convert `[n, 2]` pixel coordinates to `crs`, which defaults to the raster's own."""
        x, y = pixels.T
        if self.affine is not None:
            points = _apply_affine(self.affine, x, y)
        else:
            heights = self._get_heights(len(x))
            points = np.column_stack(self._transformer.xy(y, x, heights, offset="ul"))
        return reproject_points(points, self.crs, crs)

    def map_to_pixels(self, points: Points, crs: CRS | str | None = None) -> Points:
        """Convert `[n, 2]` points in `crs`, by default the raster's own, to pixel coordinates."""
        x, y = reproject_points(points, crs, self.crs).T
        if self.crs and self.crs.is_geographic:
            west = self.pixels_to_map(np.zeros((1, 2)))[0, 0]
            if west > -90:  # The raster's longitudes may continue past 180 degrees.
                x = np.where(x < west - 90, x + 360, x)
        if self.affine is not None:
            return _apply_affine(~self.affine, x, y)
        # `np.positive` keeps the fractions, which rasterio would round down.
        rows, columns = self._transformer.rowcol(x, y, self._get_heights(len(x)), op=np.positive)
        return np.column_stack((columns, rows))

    def compute_resolution(self, x: float, y: float) -> float | None:
        """Return the square root of the area of the pixel at `x, y`, in meters."""
        if not self.is_on_earth:
            return None
        corner, *neighbors = self.pixels_to_map(np.array([(x, y), (x + 1, y), (x, y + 1)]))
        area = abs(np.linalg.det(neighbors - corner))
        if self.crs.is_geographic:
            return float(METERS_PER_DEGREE * np.sqrt(area * abs(np.cos(np.radians(corner[1])))))
        return float(np.sqrt(area) * self.crs.linear_units_factor[1])

    def _get_heights(self, count: int) -> np.ndarray | None:
        """Return the raster's mean height for RPCs, because there is no terrain model."""
        if self.gcps:
            return None
        return np.full(count, self.rpcs.height_off)

    @cached_property
    def _transformer(self) -> Any:
        """rasterio's transformer. For GCPs it is GDAL's polynomial, or a spline if that misfits."""
        from rasterio.control import GroundControlPoint
        from rasterio.transform import GCPTransformer, RPCTransformer

        if not self.gcps:
            return RPCTransformer(self.rpcs, rpc_pixel_error_threshold=0.01)
        rows, columns, x, y = np.array([(gcp.row, gcp.col, gcp.x, gcp.y) for gcp in self.gcps]).T
        if self.crs and self.crs.is_geographic:
            x = wrap_longitudes(x, x[0])
        gcps = [GroundControlPoint(*values) for values in zip(rows, columns, x, y, strict=True)]
        polynomial = GCPTransformer(gcps)
        residuals = np.subtract(polynomial.xy(rows, columns, offset="ul"), (x, y))
        pixel_size = np.hypot(np.ptp(x), np.ptp(y)) / np.hypot(np.ptp(rows), np.ptp(columns))
        if np.abs(residuals).max() <= MAX_GCP_RESIDUAL * pixel_size:
            return polynomial
        return GCPTransformer(gcps, tps=True)


def wrap_longitudes(longitudes: np.ndarray, center: float) -> np.ndarray:
    """Return the equivalent longitudes within 180 degrees of `center`."""
    return longitudes - 360 * np.round((longitudes - center) / 360)


def reproject_points(points: Points, source: CRS | str | None, target: CRS | str | None) -> Points:
    """Convert `[n, 2]` points between two CRSs. Those outside `target`'s domain become NaN."""
    if not (source and target and len(points)) or source == target:
        return points
    from rasterio._err import CPLE_BaseError
    from rasterio.warp import transform

    try:
        return np.column_stack(transform(source, target, *points.T))
    except CPLE_BaseError:  # One failing point fails the call, so bisect to isolate it.
        if len(points) == 1:
            return np.full((1, 2), np.nan)
        halves = np.array_split(points, 2)
        return np.concatenate([reproject_points(half, source, target) for half in halves])


def _apply_affine(affine: Affine, x: np.ndarray, y: np.ndarray) -> Points:
    map_x = affine.a * x + affine.b * y + affine.c
    map_y = affine.d * x + affine.e * y + affine.f
    return np.column_stack((map_x, map_y))


class PixelAreas:
    """The ground area of a raster's pixels, interpolated between the nodes of a coarse grid.

    Areas are measured on the WGS 84 ellipsoid. In a projection that is nearly equal-area over the
    raster, they are the nominal areas in the map's units.
    """

    def __init__(self, transform: GeoTransform, size: Sequence[int]) -> None:
        height, width = size
        self.node_rows = np.linspace(0, height - 1, min(height, MAX_AREA_GRID_SIZE))
        self.node_columns = np.linspace(0, width - 1, min(width, MAX_AREA_GRID_SIZE))
        grid = np.meshgrid(self.node_columns, self.node_rows)
        centers = np.stack(grid, axis=-1).reshape(-1, 2) + 0.5
        pixel_edges = []
        for half_step in ((0.5, 0.0), (0.0, 0.5)):
            start = _convert_to_geocentric(transform, centers - half_step)
            end = _convert_to_geocentric(transform, centers + half_step)
            pixel_edges.append(end - start)
        # A pixel outside the globe has NaN coordinates, and gets an area of 0.
        areas = np.nan_to_num(np.linalg.norm(np.cross(*pixel_edges), axis=1))
        if transform.crs.is_projected and transform.affine is not None:
            meters_per_unit = transform.crs.linear_units_factor[1]
            nominal_area = abs(transform.affine.determinant) * meters_per_unit**2
            if np.allclose(areas, nominal_area, rtol=EQUAL_AREA_TOLERANCE, atol=0):
                areas[:] = nominal_area
        self.node_hectares = areas.reshape(len(self.node_rows), -1) / SQUARE_METERS_PER_HECTARE

    @classmethod
    def from_georeference(cls, georeference: Options, size: Sequence[int]) -> PixelAreas | None:
        """Return the areas for a raster of `size`, or None if its location is unknown."""
        transform = GeoTransform(georeference)
        if not transform.is_on_earth:
            return None
        return cls(transform, size)

    def sum_by_label(
        self, labels: np.ndarray, class_count: int, top: int = 0, left: int = 0
    ) -> np.ndarray:
        """Return `[class_count]` hectares for `[H, W]` labels of the window at `top, left`."""
        if not np.ptp(self.node_hectares):
            pixel_counts = np.bincount(labels.ravel(), minlength=class_count)
            return pixel_counts[:class_count] * self.node_hectares[0, 0]
        height, width = labels.shape
        row_weights = _compute_interpolation_weights(top + np.arange(height), self.node_rows)
        column_weights = _compute_interpolation_weights(left + np.arange(width), self.node_columns)
        hectares = row_weights @ self.node_hectares @ column_weights.T
        return np.bincount(labels.ravel(), hectares.ravel(), class_count)[:class_count]


def _compute_interpolation_weights(positions: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return the `[positions, nodes]` weights of linear interpolation."""
    return np.column_stack([np.interp(positions, nodes, one_hot) for one_hot in np.eye(len(nodes))])


def _convert_to_geocentric(transform: GeoTransform, pixels: Points) -> np.ndarray:
    """Return `[n, 3]` meters from the Earth's center, continuous at the poles and antimeridian."""
    degrees = transform.pixels_to_map(pixels, LONGITUDE_LATITUDE)
    longitude, latitude = np.radians(np.where(np.isfinite(degrees), degrees, np.nan)).T
    normal_radius = WGS84_EQUATORIAL_RADIUS / np.sqrt(
        1 - WGS84_SQUARED_ECCENTRICITY * np.sin(latitude) ** 2
    )
    axis_distance = normal_radius * np.cos(latitude)
    x = axis_distance * np.cos(longitude)
    y = axis_distance * np.sin(longitude)
    z = normal_radius * (1 - WGS84_SQUARED_ECCENTRICITY) * np.sin(latitude)
    return np.column_stack((x, y, z))
