"""Polygon labels in each format, compared with a mask of the same shapes."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.warp
import shapely
from convergence import write_triangle_dataset
from mmengine.registry import DATASETS, DefaultScope
from PIL import Image, ImageDraw
from pycocotools.mask import encode
from rasterio.features import rasterize
from support import (
    one_stack,
    read_json,
    run_command,
    run_failing_command,
    write_small_config,
    write_tiff,
)

import mmveca
from mmveca.data.labels.masks import LabelTable
from mmveca.data.labels.polygon_files import PolygonSelection, read_polygon_file
from mmveca.data.pixels.raster import Window
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.sets.check import check_samples
from mmveca.errors import DataError

HEIGHT = 60
WIDTH = 80
IMAGE_EPSG = 32640  # the default of `write_tiff`
CLASSES = ["background", "forêt", "water"]
# In pixels. The two overlap, and the second is drawn over the first.
SHAPES = {
    "forêt": shapely.Polygon([(4.2, 3.1), (50.3, 9.2), (30.1, 40.3)]),
    "water": shapely.Polygon([(20.3, 20.2), (79.9, 25.1), (70.2, 58.3), (25.1, 50.2)]),
}
EXPECTED_MASK = rasterize(zip(SHAPES.values(), (1, 2), strict=True), (HEIGHT, WIDTH))
PIXELS = np.random.default_rng(0).integers(1, 255, (3, HEIGHT, WIDTH), np.uint8)


def get_vertices(shape):
    """Return a polygon's `[N, 2]` vertices, without the repeated first one."""
    return shapely.get_coordinates(shape)[:-1]


def project_to_map(shape, epsg):
    """Convert `shape` from the pixels of a `write_tiff` image to the CRS `epsg`."""

    def project_points(points):
        eastings = 320_000 + 10 * points[:, 0]
        northings = 2_790_000 - 10 * points[:, 1]
        return np.transpose(rasterio.warp.transform(IMAGE_EPSG, epsg, eastings, northings))

    return shapely.transform(shape, project_points)


def make_feature(shape, **properties):
    return dict(type="Feature", geometry=shape.__geo_interface__, properties=properties)


def make_qupath_feature(shape, class_name):
    classification = dict(name=class_name)
    return make_feature(shape, objectType="annotation", name="x", classification=classification)


def write_json(path, content, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content, ensure_ascii=False), encoding)


def write_vector_file(path, epsg, field="class", values=None):
    """Write `SHAPES` with one attribute, whose `values` are their names by default."""
    if values is None:
        values = np.array(list(SHAPES), object)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    shapes = shapely.to_wkb([project_to_map(shape, epsg) for shape in SHAPES.values()])
    pyogrio.raw.write(path, shapes, [values], [field], geometry_type="Polygon", crs=f"EPSG:{epsg}")


def write_geojson(split):
    features = [
        make_feature(project_to_map(shape, 4326), Class=name) for name, shape in SHAPES.items()
    ]
    content = dict(type="FeatureCollection", features=features)
    write_json(f"data/annotations/{split}/a.geojson", content, "utf-8-sig")


def write_qupath(split):
    features = [make_qupath_feature(shape, name) for name, shape in SHAPES.items()]
    write_json(f"data/annotations/{split}/a.geojson", features)


def write_labelme(split):
    shapes = [
        dict(label=name, points=get_vertices(shape).tolist()) for name, shape in SHAPES.items()
    ]
    content = dict(shapes=shapes, imageHeight=HEIGHT, imageWidth=WIDTH)
    write_json(f"data/images/{split}/a.json", content)


def write_coco(split):
    """Write one class as a polygon and one as an RLE, and an object of another image."""
    polygons = [get_vertices(SHAPES["forêt"]).ravel().tolist()]
    rle = encode(np.asfortranarray(EXPECTED_MASK == 2, np.uint8))
    rle["counts"] = rle["counts"].decode()
    box = [2, 2, 9, 9]
    content = dict(
        images=[
            dict(id=0, file_name="a.tif", height=HEIGHT, width=WIDTH),
            dict(id=1, file_name="b.tif", height=HEIGHT, width=WIDTH),
        ],
        categories=[dict(id=7, name="forêt"), dict(id=6, name="water")],
        annotations=[
            dict(image_id=0, category_id=7, bbox=box, segmentation=polygons),
            dict(image_id=0, category_id=6, bbox=box, segmentation=rle),
            dict(image_id=1, category_id=6, bbox=box, segmentation=polygons),
        ],
    )
    write_json(f"data/annotations/{split}.json", content)


def write_yolo(split):
    lines = []
    for class_index, name in ((1, "forêt"), (0, "water")):
        coordinates = (get_vertices(SHAPES[name]) / (WIDTH, HEIGHT)).ravel()
        lines.append(" ".join(map(str, [class_index, *coordinates])))
    Path(f"data/labels/{split}").mkdir(parents=True)
    Path(f"data/labels/{split}/a.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    Path("data/data.yaml").write_text("names:\n  0: water\n  1: forêt\n", "utf-8")


def write_shapefile(split):
    write_vector_file(f"data/annotations/{split}/a.shp", IMAGE_EPSG)


def write_shared_geopackage(split):
    if split == "train":
        write_vector_file("data/all.gpkg", 3857)


def write_dataset(write_labels):
    for index, split in enumerate(("train", "val")):
        write_tiff(f"data/images/{split}/a.tif", PIXELS // (1 + index))
        write_labels(split)


def read_labels(path, classes=CLASSES, window=None, image=None, **reading):
    """Rasterize the polygons in `path` onto `image`, which is a georeferenced TIFF by default."""
    if image is None:
        image = write_tiff("a.tif", PIXELS)
    label_table = LabelTable(classes, False, ReadingOptions(**reading))
    with mmveca.open_image(image) as raster:
        return mmveca.open_labels(path, raster, label_table).read(window or raster.full_window)


def read_pixel_labels(path, content, classes):
    """Write `content` as JSON, and rasterize it onto an image that has no georeference."""
    write_json(path, content)
    return read_labels(path, classes, image=np.zeros((64, 96, 3), np.uint8))


@pytest.mark.parametrize(
    ("config", "transform_types"),
    [
        ("upernet_veca_b_raster", ["LoadCrop"]),
        ("upernet_veca_b_custom", ["LoadImageFromFile", "LoadAnnotations"]),
    ],
    ids=["raster", "custom"],
)
@pytest.mark.parametrize(
    "write_labels",
    [
        write_geojson,
        write_qupath,
        write_labelme,
        write_coco,
        write_yolo,
        write_shapefile,
        write_shared_geopackage,
    ],
)
def test_format_is_discovered_and_gives_the_classes_and_the_mask(
    write_labels, config, transform_types
):
    write_dataset(write_labels)
    options = {
        "train_dataloader.dataset.pipeline": [dict(type=name) for name in transform_types],
        "model.data_preprocessor.size": (96, 96),
    }
    cfg = mmveca.resolve(mmveca.load_config(config, options, data_root="data"))
    assert cfg.class_names == CLASSES
    with DefaultScope.overwrite_default_scope("mmseg"):
        dataset = DATASETS.build(cfg.train_dataloader.dataset)
    np.testing.assert_equal(dataset[0]["gt_seg_map"], EXPECTED_MASK)
    histogram = check_samples(dataset, [0])
    assert list(histogram.values()) == np.bincount(EXPECTED_MASK.ravel()).tolist()


def test_windows_equal_slices_of_the_full_mask():
    write_vector_file("a.gpkg", 4326)
    for window in (Window(0, 0, 9, 80), Window(17, 33, 30, 21), Window(55, 0, 5, 5)):
        np.testing.assert_equal(read_labels("a.gpkg", window=window), EXPECTED_MASK[window.slices])


def test_label_field_selects_the_class_attribute():
    write_vector_file("a.gpkg", 4326, "code", np.array([1, 2]))
    with pytest.raises(DataError, match=r"which attribute.*label_field"):
        read_labels("a.gpkg")
    with pytest.raises(DataError, match="Did you mean 'code'"):
        read_labels("a.gpkg", label_field="Code")
    np.testing.assert_equal(read_labels("a.gpkg", label_field="code"), EXPECTED_MASK)
    labels = read_labels("a.gpkg", ["no", "yes"], label_field=False)
    np.testing.assert_equal(labels, EXPECTED_MASK > 0)


def test_label_outside_unlabelled_ignores_uncovered_pixels():
    write_vector_file("a.gpkg", 4326)
    labels = read_labels("a.gpkg", label_outside="unlabelled")
    np.testing.assert_equal(labels, np.where(EXPECTED_MASK > 0, EXPECTED_MASK, 255))


def test_unknown_class_is_rejected_unless_it_is_in_label_void():
    write_vector_file("a.shp", IMAGE_EPSG)
    with pytest.raises(DataError, match="class 'water', which is not among"):
        read_labels("a.shp", CLASSES[:2])
    labels = read_labels("a.shp", CLASSES[:2], label_void=["water"])
    np.testing.assert_equal(labels == 255, EXPECTED_MASK == 2)


def test_class_that_would_merge_with_the_background_is_rejected():
    write_vector_file("a.shp", IMAGE_EPSG)
    with pytest.raises(DataError, match="Put background first"):
        read_labels("a.shp", CLASSES[1:])


def test_long_edge_is_straight_in_the_files_crs():
    """The edge follows a parallel, which bends by 30 pixels over the polygon's width."""
    _, (latitude,) = rasterio.warp.transform(IMAGE_EPSG, 4326, [320_400], [2_790_000 - 300])
    feature = make_feature(shapely.box(50, 0, 60, latitude))
    write_json("a.geojson", dict(feature, properties=None))
    assert read_labels("a.geojson", ["no", "yes"])[:, 40].tolist() == [0] * 30 + [1] * 30


def test_labelme_lines_points_and_masks_match_its_rasterization():
    embedded_mask = np.tri(6, dtype=np.uint8)
    png = io.BytesIO()
    Image.fromarray(embedded_mask).save(png, "PNG")
    encoded_mask = base64.b64encode(png.getvalue()).decode()
    line = [(5, 10), (50, 30), (90, 25)]
    shapes = [
        dict(label="a", shape_type="linestrip", points=line),
        dict(label="b", shape_type="point", points=[[20, 50]]),
        dict(label="c", shape_type="mask", points=[[70, 50], [75, 55]], mask=encoded_mask),
    ]
    labels = read_pixel_labels("a.json", dict(shapes=shapes), ["background", "a", "b", "c"])

    reference = Image.new("L", (96, 64))
    ImageDraw.Draw(reference).line(line, 1, width=10)
    ImageDraw.Draw(reference).ellipse((15, 45, 25, 55), 2)
    expected = np.asarray(reference)
    assert ((labels == 1) != (expected == 1)).sum() < 0.15 * (expected == 1).sum()
    np.testing.assert_equal(labels == 2, expected == 2)
    np.testing.assert_equal(labels[50:56, 70:76], 3 * embedded_mask)


def test_qupath_region_is_skipped_and_its_ignore_class_is_unlabeled():
    features = [
        make_qupath_feature(shapely.box(0, 0, size, size), name)
        for name, size in (("Tumor", 20), ("Region*", 60), ("Ignore*", 5))
    ]
    labels = read_pixel_labels("a.geojson", features, ["background", "Tumor"])
    assert (labels == 1).sum() == 20 * 20 - 5 * 5
    assert (labels == 255).sum() == 5 * 5


def test_mostly_empty_attribute_is_not_used_as_the_class():
    features = [
        make_feature(shapely.box(20 * index, 0, 20 * index + 9, 9), osm_id=index, name=name)
        for index, name in enumerate(("Town hall", None, None, None))
    ]
    assert read_pixel_labels("a.geojson", features, ["background", "building"]).sum() == 4 * 81


def test_geopackage_with_several_layers_requires_label_layer():
    for layer, size in (("study area", 90), ("roofs", 10)):
        shapes = shapely.to_wkb([shapely.box(0, 0, size, size)])
        pyogrio.raw.write(
            "a.gpkg", shapes, [], [], layer=layer, geometry_type="Polygon", crs="EPSG:32640"
        )
    with pytest.raises(DataError, match=r"study area, roofs.* label_layer="):
        read_polygon_file("a.gpkg")
    polygon_file = read_polygon_file("a.gpkg", PolygonSelection(layers=("roofs",)))
    assert shapely.area(polygon_file.shapes).tolist() == [100]


def test_deeply_nested_json_is_rejected():
    Path("a.json").write_text("[" * 200_000 + "]" * 200_000)
    with pytest.raises(DataError, match="nested too deeply"):
        read_labels("a.json")


def run_failing_data_check():
    return run_failing_command("check_data", "upernet_veca_b_raster.py", "--data-root", "data")


@pytest.mark.parametrize(
    ("georeference", "cause"),
    [
        (dict(crs="EPSG:32641"), "No polygon of"),
        (dict(crs=None, transform=rasterio.Affine.identity()), "needs a CRS"),
    ],
    ids=["other zone", "no CRS"],
)
def test_polygons_that_do_not_overlap_their_image_are_rejected(georeference, cause):
    write_dataset(write_geojson)
    write_tiff("data/images/val/a.tif", PIXELS, **georeference)
    message = run_failing_data_check()
    assert cause in message
    assert "val/a.geojson" in message


def test_truncated_geojson_is_rejected():
    write_dataset(write_geojson)
    Path("data/annotations/val/a.geojson").write_text('{"type": "Feat')
    assert "val/a.geojson is truncated" in run_failing_data_check()


def rasterize_shapefile(path, image_path, classes):
    """Return the `[H, W]` labels of a shapefile in the image's CRS, with 255 outside polygons."""
    metadata, _, geometries, columns = pyogrio.raw.read(path)
    names = columns[list(metadata["fields"]).index("class")]
    shapes = zip(shapely.from_wkb(geometries), map(classes.index, names), strict=True)
    with rasterio.open(image_path) as image:
        return rasterize(shapes, image.shape, fill=255, transform=image.transform)


@one_stack
def test_validation_score_on_a_landsat_raster_matches_its_shapefile(sample_data_root, tmp_path):
    source_directory = sample_data_root / "landsat"
    (image_path,) = source_directory.glob("*.gtif")
    (shapefile_path,) = source_directory.glob("*.shp")
    for split in ("train", "val"):
        Path("data/images", split).mkdir(parents=True)
        Path("data/images", split, image_path.name).symlink_to(image_path)
    for path in source_directory.glob(f"{shapefile_path.stem}.*"):
        Path("data", path.name).symlink_to(path)
    config = write_small_config(
        "upernet_veca_b_raster", tmp_path, "data", label_outside="unlabelled"
    )
    log = run_command("train", config, "--max-iters", 2)

    predictor = mmveca.Predictor("run/iter_2.pth")
    classes = ["barren", "forest", "herbaceous", "urban", "water"]
    assert predictor.classes == classes
    labels = rasterize_shapefile(shapefile_path, image_path, classes)
    is_labeled = labels != 255
    labels = labels[is_labeled]
    predictions = predictor(image_path).segmentation[is_labeled]
    ious = []
    for label in range(len(classes)):
        intersection = np.sum((labels == label) & (predictions == label))
        union = np.sum((labels == label) | (predictions == label))
        ious.append(intersection / union)
    logged_miou = float(re.findall(r"mIoU: ([\d.]+)", log)[-1])
    assert logged_miou > 0
    assert logged_miou == pytest.approx(100 * np.mean(ious), abs=0.01)


def write_triangles_as_yolo(get_coordinates):
    """Write the triangle dataset to coco/, and its validation set in YOLO's format to data/.

    The YOLO classes are in reverse order, so that only matching by name gives the same labels.
    """
    coco_root = write_triangle_dataset(Path("coco"))
    content = read_json(coco_root / "annotations/instances_val2017.json")
    for split in ("train", "valid"):
        Path(f"data/{split}/labels").mkdir(parents=True)
        Path(f"data/{split}/images").symlink_to(Path("coco/val2017").absolute())
        for annotation in content["annotations"]:
            coordinates = np.divide(get_coordinates(annotation), 64)
            with Path(f"data/{split}/labels/{annotation['image_id']}.txt").open("a") as file:
                print(2 - annotation["category_id"], *coordinates, file=file)
    names = [category["name"] for category in reversed(content["categories"])]
    Path("data/data.yaml").write_text(f"names: {names}")


def test_yolo_polygons_give_the_same_detection_scores_as_coco(converged_run):
    checkpoint = converged_run("detection").checkpoint
    write_triangles_as_yolo(lambda annotation: annotation["segmentation"][0])
    for root in ("data", "coco"):
        run_command("test", checkpoint, "--data-root", root, "--out", f"{root}.json")
    assert read_json("data.json") == read_json("coco.json")
    assert read_json("data.json")["coco/segm_mAP"] > 0.2


def test_yolo_boxes_require_the_box_detector_config():
    def get_centered_box(annotation):
        x, y, width, height = annotation["bbox"]
        return [x + width / 2, y + height / 2, width, height]

    write_triangles_as_yolo(get_centered_box)
    message = run_failing_command("check_data", "mask_rcnn_veca_b_custom.py", "--data-root", "data")
    assert "faster_rcnn_veca_b_custom.py" in message
    output = run_command("check_data", "faster_rcnn_veca_b_custom.py", "--data-root", "data")
    assert "  blue " in output
