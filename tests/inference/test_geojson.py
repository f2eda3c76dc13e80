"""The coordinates of GeoJSON polygons, for each kind of georeference."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio import CRS, Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.warp import transform
from support import STORED_FILES, read_json, run_command, write_tiff

from mmveca.inference.geojson import write_geojson

LOCAL_CRS_RASTER = STORED_FILES / "cases" / "rasters" / "local_crs.tif"
RASTER_CHECKPOINT = STORED_FILES / "v0.2" / "raster_run" / "iter_30.pth"
METERS_PER_DEGREE = 111_000


def build_square_ring(left, top, size):
    return shapely.get_coordinates(shapely.box(left, top, left + size, top + size))


def write_and_read_polygon(rings, min_area=0, **georeference):
    """Return the polygon as the GeoJSON file stores it, or None if it was omitted."""
    write_geojson("a.geojson", [([rings], {})], georeference, min_area)
    features = read_json("a.geojson")["features"]
    if not features:
        return None
    return shapely.geometry.shape(features[0]["geometry"])


def compute_meters_to_edge(polygon, longitude, latitude):
    return METERS_PER_DEGREE * polygon.exterior.distance(shapely.Point(longitude, latitude))


def test_long_edge_is_densified_before_reprojection():
    affine = Affine(10, 0, 600_000, 0, -10, 6_800_000)
    ring = build_square_ring(0, 0, 10_980)
    polygon = write_and_read_polygon([ring], crs=CRS.from_epsg(32633), transform=affine)
    (longitude,), (latitude,) = transform(32633, 4326, [654_900], [6_800_000])
    assert compute_meters_to_edge(polygon, longitude, latitude) < 0.1
    assert polygon.exterior.is_ccw


@pytest.mark.parametrize("distortion", [lambda x: 2e-8 * x**2, lambda x: 0.01 * np.sin(x / 300)])
def test_polygon_follows_gcps_that_no_affine_transform_fits(distortion):
    def map_pixel(x, y):
        return 10 + 1e-4 * x, 50 - 1e-4 * y + distortion(x)

    pixels = product(range(0, 2001, 100), repeat=2)
    gcps = [GroundControlPoint(y, x, *map_pixel(x, y)) for x, y in pixels]
    ring = build_square_ring(150, 450, 1500)
    polygon = write_and_read_polygon([ring], gcps=gcps, crs=CRS.from_epsg(4326))
    for x in range(150, 1650, 37):
        assert compute_meters_to_edge(polygon, *map_pixel(x, 450)) < 11


def test_rpcs_give_longitude_and_latitude():
    zeros = [0.0] * 20
    rpcs = RPC(
        height_off=0, height_scale=500,
        lat_off=40, lat_scale=0.1,
        long_off=5, long_scale=0.1,
        line_off=500, line_scale=500,
        samp_off=500, samp_scale=500,
        line_num_coeff=[0, 0, -1, *zeros[3:]], line_den_coeff=[1, *zeros[1:]],
        samp_num_coeff=[0, 1, *zeros[2:]], samp_den_coeff=[1, *zeros[1:]],
    )  # fmt: skip
    polygon = write_and_read_polygon([build_square_ring(0, 0, 500)], rpcs=rpcs)
    assert polygon.bounds == pytest.approx((4.9, 40, 5, 40.1), abs=2e-4)


@pytest.mark.parametrize(
    ("epsg", "affine", "expected_area"),
    [
        (4326, Affine(0.01, 0, 179.5, 0, -0.01, 10), 0.96),
        (32660, Affine(1000, 0, 780_000, 0, -1000, 1e6), 0.79),
    ],
)
def test_polygon_is_split_at_the_antimeridian(epsg, affine, expected_area):
    rings = [build_square_ring(0, 0, 100), build_square_ring(40, 40, 20)]
    polygon = write_and_read_polygon(rings, crs=CRS.from_epsg(epsg), transform=affine)
    assert polygon.bounds[::2] == (-180, 180)
    assert len(polygon.geoms) == 2
    assert polygon.area == pytest.approx(expected_area, rel=0.02)


def test_longitudes_above_180_wrap():
    ring = build_square_ring(200, 0, 10)
    affine = Affine(1, 0, 0, 0, -1, 90)
    polygon = write_and_read_polygon([ring], crs=CRS.from_epsg(4326), transform=affine)
    assert polygon.bounds == (-160, 80, -150, 90)


def test_polygon_around_a_pole_encloses_it():
    ring = build_square_ring(0, 0, 1000)
    affine = Affine(1000, 0, -500_000, 0, -1000, 500_000)
    polygon = write_and_read_polygon([ring], crs=CRS.from_epsg(3413), transform=affine)
    assert all(polygon.contains(shapely.Point(longitude, 89)) for longitude in (-179, 0, 179))


def test_min_area_removes_small_holes_and_small_polygons():
    rings = [build_square_ring(0, 0, 10), build_square_ring(1, 1, 2), build_square_ring(4, 4, 4)]
    areas = [write_and_read_polygon(rings, min_area).area for min_area in (0, 5, 90)]
    assert areas == [80, 84, 100]
    assert write_and_read_polygon(rings, min_area=101) is None


def test_local_coordinates_keep_their_units_and_pixels_get_qupath_properties():
    with rasterio.open(LOCAL_CRS_RASTER) as file:
        values = file.read()
    corners = product((0, 64), repeat=2)
    gcps = [GroundControlPoint(y, x, 1000 + 2 * x, 500 - 2 * y) for x, y in corners]
    write_tiff("in/gcps.tif", values, gcps=gcps, crs=CRS(), transform=None)
    Path("in/local.tif").symlink_to(LOCAL_CRS_RASTER)
    Image.fromarray(values.transpose(1, 2, 0)).save("in/slide.tif")
    run_command("infer", RASTER_CHECKPOINT, "in", "--geojson", "--out-dir", "out")

    with rasterio.open("out/masks/local.tif.tif") as mask:
        assert "site grid" in mask.crs.to_wkt()
        local_bounds = tuple(mask.bounds)
    expected_bounds = dict(gcps=(1000, 372, 1128, 500), local=local_bounds, slide=(0, 0, 64, 64))
    for name, bounds in expected_bounds.items():
        content = read_json(f"out/polygons/{name}.tif.geojson")
        shapes = [shapely.geometry.shape(feature["geometry"]) for feature in content["features"]]
        assert shapely.total_bounds(shapes) == pytest.approx(bounds)
        assert ("units" in content) == (name != "slide")
    properties = read_json("out/polygons/slide.tif.geojson")["features"][0]["properties"]
    assert properties["objectType"] == "annotation"
    assert properties["classification"]["name"] == properties["name"]
