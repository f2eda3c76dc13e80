"""Objects from Pascal VOC, polygons and masks, as a detector's dataset and `fit` read them."""

import ast
import json
import re
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import rasterio.warp
import shapely
import torch
from detection_data import (
    TINY_DETECTOR,
    build_dataset,
    copy_case,
    count_objects,
    edit_json,
    get_samples,
    resolve_config,
    score_ground_truth,
)
from PIL import Image
from pycocotools import mask as coco_mask
from support import STORED_FILES, record_calls, save_image, write_tiff

import mmveca
from mmveca.data.labels.coco import BoxLabelError
from mmveca.data.labels.masks import LabelTable
from mmveca.data.labels.polygons import PolygonReader
from mmveca.data.pixels.raster import ImageGeometry, Window
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.sets.check import check_samples
from mmveca.data.sets.object_discovery import (
    build_object_dataset_options,
    describe_object_validation_set,
    find_object_class_names,
    find_object_split,
    read_split_objects,
)
from mmveca.errors import DataError
from mmveca.fitting.duplicates import find_equal_label_pairs
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.objects.recipe import BoxRecipe
from mmveca.fitting.source_data import discover_data
from mmveca.fitting.task_selection import select_task

EXPORTS = STORED_FILES / "cases/exports"
BLANK_IMAGE = np.zeros((48, 64, 3), np.uint8)
SPLIT_FLAGS = dict(images="train/x", labels="train/y", val_images="valid/x", val_labels="valid/y")
BOX_CONFIG = "faster_rcnn_veca_b_custom"


def discover(root="data", with_masks=False, **flags):
    find_split = partial(find_object_split, with_masks=with_masks)
    return discover_data(FitFlags(str(root), **flags), find_split)


def read_training_split(root="data", with_masks=False, **options):
    """Return the class names and the training split's content, as `fit` reads them."""
    data = discover(root, with_masks, options=options)
    class_names = find_object_class_names(data.root, data.splits, options)
    return class_names, read_split_objects(data.root, data.train, options, class_names)


def list_objects(content):
    """Return each object's class name and box."""
    names = {category["id"]: category["name"] for category in content["categories"]}
    return [(names[item["category_id"]], item["bbox"]) for item in content["annotations"]]


def decode_mask(annotation, size=(48, 64)):
    segmentation = annotation["segmentation"]
    if isinstance(segmentation, list):
        segmentation = coco_mask.merge(coco_mask.frPyObjects(segmentation, *size))
    return coco_mask.decode(segmentation).astype(bool)


def write_text(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding)


def format_voc_object(name, corners, extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object><name>{name}</name>{extra}<bndbox>{box}</bndbox></object>"


def format_voc_file(*objects, size=(64, 48)):
    width, height = size
    return (
        f"<annotation><filename>other.png</filename><size><width>{width}</width>"
        f"<height>{height}</height></size>{''.join(objects)}</annotation>"
    )


CELL = format_voc_object("célula", (11, 6, 30, 20))


def write_voc_sample(text, name="a", encoding="utf-8"):
    save_image(BLANK_IMAGE, Path(f"data/JPEGImages/{name}.jpg"))
    write_text(f"data/Annotations/{name}.xml", text, encoding)


def write_voc_dataset(**lists):
    for index, name in enumerate("abcd"):
        cell = format_voc_object("cell", (11, 6, 30 + index, 20))
        write_voc_sample(format_voc_file(cell, format_voc_object(name, (1, 1, 9, 9))), name)
    for split, names in lists.items():
        write_text(f"data/ImageSets/Main/{split}.txt", "\r\n".join(names))


def test_voc_boxes_are_converted_clipped_and_counted():
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    write_voc_sample(
        format_voc_file(
            format_voc_object(" cat ", (11, 6, 30, 20), part),
            format_voc_object("dog", (0, 1.5, 65, 10.5), "<difficult>1</difficult>"),
            format_voc_object("dog", (40, 30, 21, 11)),
            format_voc_object("dog", (7, 7, 7, 7)),
            format_voc_object("dog", (70, 7, 80, 17)),
        )
    )
    class_names, content = read_training_split()
    assert class_names == ["cat", "dog"]
    assert list_objects(content) == [
        ("cat", [10, 5, 20, 15]),
        ("dog", [0, 0.5, 64, 10]),
        ("dog", [20, 10, 20, 20]),
    ]
    assert [annotation["iscrowd"] for annotation in content["annotations"]] == [0, 1, 0]
    assert sum(content["dropped_counts"].values()) == 2
    assert content["images"][0]["file_name"] == "a.jpg"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (format_voc_file(CELL), "utf-8-sig"),
        (format_voc_file(CELL), "utf-16"),
        ('\r\n<?xml version="1.0" encoding="iso-8859-1"?>' + format_voc_file(CELL), "latin-1"),
        (format_voc_file(CELL, size=(0, 0)), "utf-8"),
        (format_voc_file(CELL, size=("", "")), "utf-8"),
        (format_voc_file(CELL, size=(48, 64)), "utf-8"),
    ],
    ids=["BOM", "UTF-16", "Latin-1", "zero size", "empty size", "swapped size"],
)
def test_voc_variant_equals_the_clean_file(text, encoding):
    write_voc_sample(text, encoding=encoding)
    _, content = read_training_split()
    assert list_objects(content) == [("célula", [10, 5, 20, 15])]
    assert (content["images"][0]["height"], content["images"][0]["width"]) == (48, 64)


INVALID_VOC_FILES = {
    "DOCTYPE": '<!DOCTYPE a [<!ENTITY b "cat">]>' + format_voc_file(CELL).replace("célula", "&b;"),
    "cannot be read": format_voc_file(CELL)[:-9],
    "root element <annotations>": "<annotations><image/></annotations>",
    "object 2 needs": format_voc_file(CELL, format_voc_object("cat", (1, 1, "nan", 5))),
    "fractions": format_voc_file(format_voc_object("cat", (0.1, 0.1, 0.5, 0.5))),
    "says 32 x 24": format_voc_file(CELL, size=(32, 24)),
    "says 99 x 99": format_voc_file(format_voc_object("cat", (1, 1, 90, 9)), size=(99, 99)),
}


@pytest.mark.parametrize("message", INVALID_VOC_FILES)
def test_invalid_voc_file_is_named(message):
    write_voc_sample(INVALID_VOC_FILES[message])
    with pytest.raises(DataError, match=message) as error:
        read_training_split()
    assert "a.xml" in str(error.value)


@pytest.mark.parametrize(
    "lists",
    [dict(train="ab", val="c", trainval="abc"), dict(trainval="abc", val="c", test="d")],
    ids=["train", "trainval"],
)
def test_voc_lists_define_disjoint_splits(lists):
    write_voc_dataset(**lists)
    data = discover()
    assert [list(split.images) for split in data.splits] == [["a", "b"], ["c"]]
    assert find_object_class_names(data.root, data.splits, {}) == ["a", "b", "c", "cell"]
    assert select_task(FitFlags("data")) == "boxes"
    with pytest.raises(BoxLabelError, match="--task boxes"):
        discover(with_masks=True)


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern", "flags"),
    [
        ("{}/{}.png", "{}/{}.XML", {}),
        ("images/{}/{}.jpg", "annotations/{}/{}.xml", {}),
        ("{}_img/{}.jpg", "{}_labels/{}.xml", {}),
        ("{}/x/{}.jpg", "{}/y/{}.xml", SPLIT_FLAGS),
    ],
)
def test_voc_files_are_found_in_other_layouts(image_pattern, label_pattern, flags):
    names = {"train": "a_jpg.rf.1f", "valid": "b_jpg.rf.2e"}
    for split, name in names.items():
        save_image(BLANK_IMAGE, Path("data", image_pattern.format(split, name)))
        write_text(Path("data", label_pattern.format(split, name)), format_voc_file(CELL))
    assert select_task(FitFlags("data", **flags)) == "boxes"
    data = discover(**flags)
    assert [name for split in data.splits for name in split.images] == list(names.values())
    assert len(read_split_objects(data.root, data.val, {}, None)["annotations"]) == 1


def test_voc_dataset_is_detected_and_scored_by_a_config():
    write_voc_dataset(train="abc", val="d")
    cfg = resolve_config(config=BOX_CONFIG)
    assert cfg.class_names == ["a", "b", "c", "cell"]
    assert count_objects(cfg) == [2, 2, 2]
    assert score_ground_truth(cfg)["coco/bbox_mAP"] == 1


def test_image_without_xml_is_rejected_until_it_is_excluded():
    write_voc_dataset()
    Path("data/Annotations/b.xml").unlink()
    with pytest.raises(DataError, match=r"No XML file .*b\.jpg"):
        discover()
    assert list(discover(exclude="b").train.images) == ["a", "c", "d"]


def test_format_with_the_most_pairs_is_read_and_other_images_are_named():
    for name in "abc":
        save_image(BLANK_IMAGE, Path(f"data/{name}.jpg"))
        write_text(f"data/{name}.xml", format_voc_file(CELL))
    write_text("data/a.txt", "0 0.5 0.5 0.25 0.5")
    assert len(read_training_split()[1]["annotations"]) == 3
    Path("data/a.xml").unlink()
    with pytest.raises(DataError, match=r"No XML file .*a\.jpg"):
        discover()
    Path("data/b.xml").rename("data/b.txt")
    with pytest.raises(DataError, match=r"No label file .*c\.jpg"):
        discover()


def test_equal_box_files_are_duplicates():
    for name, text in zip("abcde", [CELL, "", CELL, "", CELL.replace("11", "12")], strict=True):
        write_text(f"{name}.xml", format_voc_file(text))
    assert find_equal_label_pairs([f"{name}.xml" for name in "abcde"], {}) == [(0, 2)]
    for name, width in zip("abcd", (0.1, 0.2, 0.1, 0.3), strict=True):
        write_text(f"{name}.txt", f"0 0.5 0.5 {width} 0.1")
    assert find_equal_label_pairs([f"{name}.txt" for name in "abcde"], {}) == [(0, 2)]


# In pixels: a frame with two holes, two parts of which one is cut off, a bow tie, and no overlap.
SHAPES = [
    shapely.box(2, 2, 22, 22) - shapely.box(5, 5, 9, 9) - shapely.box(13, 11, 19, 18),
    shapely.box(30, 5, 35, 10) | shapely.box(60, 20, 70, 30),
    shapely.Polygon([(30, 30), (46, 46), (46, 30), (30, 46)]),
    shapely.box(100, 0, 110, 10),
]
SHAPE_CLASSES = ["roof", "pond", "pond", "roof"]
SHAPE_OBJECTS = [("roof", [2, 2, 20, 20]), ("pond", [30, 5, 34, 25]), ("pond", [30, 30, 16, 16])]


def convert_to_utm(shapes):
    """Convert from pixels to the CRS of `write_tiff`."""
    return shapely.transform(shapes, lambda xy: xy * (10, -10) + (320_000, 2_790_000))


def convert_to_degrees(shapes):
    def reproject(xy):
        return np.column_stack(rasterio.warp.transform("EPSG:32640", "OGC:CRS84", *xy.T))

    return shapely.transform(convert_to_utm(shapes), reproject)


def write_geojson(path, shapes, classes=None):
    features = []
    for index, shape in enumerate(shapes):
        properties = {"class": classes[index]} if classes else {}
        features.append(dict(properties=properties, geometry=shape.__geo_interface__))
    write_text(path, json.dumps(dict(type="FeatureCollection", features=features)))


def write_shapefile(path, shapes, classes):
    geometries = shapely.to_wkb(convert_to_utm(shapes))
    options = dict(geometry_type="MultiPolygon", crs="EPSG:32640")
    pyogrio.raw.write(path, geometries, [np.array(classes, object)], ["class"], **options)


@pytest.mark.parametrize("kind", ["pixels", "degrees", "shapefile"])
def test_each_feature_is_one_clipped_object(kind):
    if kind == "pixels":
        save_image(BLANK_IMAGE, Path("data/images/a.png"))
        write_geojson("data/labels/a.geojson", SHAPES, SHAPE_CLASSES)
    else:
        write_tiff("data/images/a.tif", np.zeros((5, 48, 64), np.int16))
    if kind == "degrees":
        write_geojson("data/all.json", convert_to_degrees(SHAPES), SHAPE_CLASSES)
    if kind == "shapefile":
        write_shapefile(
            "data/all.shp", [*SHAPES[:2], shapely.make_valid(SHAPES[2])], SHAPE_CLASSES[:3]
        )
    class_names, content = read_training_split(with_masks=True)
    assert class_names == ["pond", "roof"]
    assert list_objects(content) == SHAPE_OBJECTS
    rows, columns = np.mgrid[:48, :64] + 0.5
    masks = list(map(decode_mask, content["annotations"]))
    for mask, shape in zip(masks[:2], SHAPES, strict=False):
        np.testing.assert_array_equal(mask, shapely.contains_xy(shape, columns, rows))
    assert masks[2][38, [32, 43]].all()
    assert not masks[2][32, 38]


def test_shared_file_is_divided_among_georeferenced_images_only():
    for name, left in (("a", 320_000), ("b", 320_640), ("c", 330_000)):
        transform = rasterio.Affine(10, 0, left, 0, -10, 2_790_000)
        write_tiff(f"data/images/{name}.tif", BLANK_IMAGE[..., 0], transform=transform)
    write_geojson("data/all.geojson", convert_to_degrees(SHAPES))
    class_names, content = read_training_split()
    assert class_names == ["object"]
    assert [item["image_id"] for item in content["annotations"]] == [1, 1, 1, 2, 2]
    assert content["annotations"][3]["bbox"] == [0, 20, 6, 10]
    save_image(BLANK_IMAGE, Path("data/images/d.png"))
    with pytest.raises(DataError, match=r"d\.png has no CRS"):
        read_training_split()


def test_metadata_xml_is_not_read_as_boxes():
    write_tiff("data/scene.tif", BLANK_IMAGE[..., 0])
    write_text("data/scene.xml", '<?xml version="1.0"?><isd><IMD/></isd>', "utf-16")
    write_geojson("data/buildings.geojson", convert_to_degrees(SHAPES), SHAPE_CLASSES)
    assert list_objects(read_training_split(with_masks=True)[1]) == SHAPE_OBJECTS


def write_qupath_sample(name, class_names):
    features = []
    for index, class_name in enumerate(class_names):
        properties = dict(objectType="annotation")
        if class_name:
            properties["classification"] = dict(name=class_name)
        shape = shapely.box(10 * index, 0, 10 * index + 5, 5)
        features.append(dict(properties=properties, geometry=shape.__geo_interface__))
    save_image(BLANK_IMAGE, Path(f"data/{name}.png"))
    write_text(f"data/{name}.geojson", json.dumps(features))


def test_unclassified_polygons_are_objects_unless_any_file_has_classes():
    write_qupath_sample("a", [None, "Region*", "Ignore*"])
    assert list_objects(read_training_split()[1]) == [("object", [0, 0, 5, 5])]
    write_qupath_sample("b", [None, "Tumor"])
    assert list_objects(read_training_split()[1]) == [("Tumor", [10, 0, 5, 5])]


def build_box_recipe(**options):
    flags = FitFlags("data", options=options, task="boxes")
    return BoxRecipe(flags, discover_data(flags, BoxRecipe.find_split), torch.device("cpu"))


def test_error_without_objects_counts_the_dropped_ones():
    write_qupath_sample("a", ["Ignore*", "Ignore*"])
    with pytest.raises(DataError, match="2 polygons of no class, or of an ignored one"):
        build_box_recipe().analyze_labels()


def test_polygons_that_miss_their_image_are_rejected():
    save_image(BLANK_IMAGE, Path("data/a.png"))
    write_geojson("data/a.geojson", convert_to_degrees(SHAPES))
    with pytest.raises(DataError, match="covers a pixel"):
        read_training_split()


def test_class_options_apply_to_polygons():
    save_image(BLANK_IMAGE, Path("data/a.png"))
    write_geojson("data/a.geojson", SHAPES, [2, 1, 1.0, 2])
    assert read_training_split()[0] == ["1", "2"]
    assert read_training_split(label_void=1)[0] == ["2"]
    assert read_training_split(label_field=False)[0] == ["object"]
    class_names, content = read_training_split(class_names=["background", "pond", "roof"])
    assert class_names == ["pond", "roof"]
    assert list_objects(content) == SHAPE_OBJECTS
    with pytest.raises(DataError, match="has the class 2"):
        read_training_split(class_names=["pond"])


def test_labelme_group_is_one_object():
    def make_shape(label, left, group_id):
        points = [[left, 4], [left + 5, 9]]
        return dict(label=label, points=points, group_id=group_id, shape_type="rectangle")

    shapes = [("cat", 0, 0), ("dog", 10, 0), ("cat", 20, 0), ("cat", 30, None), ("cat", 40, None)]
    shapes.append(("__ignore__", 50, None))
    save_image(BLANK_IMAGE, Path("data/a.png"))
    write_text("data/a.json", json.dumps(dict(shapes=[make_shape(*shape) for shape in shapes])))
    _, content = read_training_split(with_masks=True)
    boxes = [(name, box[0], box[2]) for name, box in list_objects(content)]
    assert boxes == [("cat", 0, 25), ("dog", 10, 5), ("cat", 30, 5), ("cat", 40, 5)]
    assert decode_mask(content["annotations"][0]).sum() == 50


def write_labelme_file(path, class_name, size):
    shape = dict(label=class_name, points=[[4, 4], [20, 4], [20, 20]], shape_type="polygon")
    write_text(path, json.dumps(dict(shapes=[shape], imageHeight=size[0], imageWidth=size[1])))


def test_labelme_image_size_may_be_text():
    save_image(BLANK_IMAGE, Path("data/images/a.png"))
    write_labelme_file("data/labels/a.json", "roof", ("48", "64"))
    assert list_objects(read_training_split()[1]) == [("roof", [4, 4, 16, 16])]


@pytest.mark.parametrize("suffix", [".xml", ".json"])
def test_class_names_that_differ_by_a_no_break_space_are_one_class(suffix):
    class_names = ["red roof", "red\N{NO-BREAK SPACE}roof"]
    for index, class_name in enumerate(class_names):
        save_image(BLANK_IMAGE, Path(f"data/images/{index}.png"))
        path = f"data/labels/{index}{suffix}"
        if suffix == ".xml":
            write_text(path, format_voc_file(format_voc_object(class_name, (5, 5, 20, 20))))
        else:
            write_labelme_file(path, class_name, (48, 64))
    assert read_training_split()[0] == ["red roof"]
    _, content = read_training_split(class_names=class_names[1:])  # as in a stored plan
    assert list_objects(content) == [("red roof", [4, 4, 16, 16])] * 2
    if suffix == ".json":
        table = LabelTable(["background", class_names[1]], False, ReadingOptions())
        reader = PolygonReader(path, table, ImageGeometry("1.png", 48, 64, {}))
        assert reader.read(Window(0, 0, 48, 64)).max() == 1


def test_polygons_on_a_large_raster_allocate_no_bitmap():
    size = dict(height=20_000, width=20_000, count=1, dtype="uint8", tiled=True, sparse_ok=True)
    Path("data").mkdir()
    rasterio.open("data/a.tif", "w", driver="GTiff", **size).close()
    frame = shapely.box(0, 0, 20_000, 20_000) - shapely.box(10, 10, 19_990, 19_990)
    write_geojson("data/a.geojson", [frame])
    tracemalloc.start()
    _, content = read_training_split()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 20e6
    assert coco_mask.area(content["annotations"][0]["segmentation"]) == frame.area


def draw_blocks(values):
    """Return a mask with one separate 6 x 6 block for each value."""
    mask = np.zeros((48, 64), np.uint16)
    for index, value in enumerate(values):
        top, left = 8 * np.array(divmod(index, 8))
        mask[top : top + 6, left : left + 6] = value
    return mask


def write_masks(value_lists, image_pattern="images/{}.png", mask_pattern="masks/{}.png"):
    for index, values in enumerate(value_lists):
        save_image(BLANK_IMAGE, Path("data", image_pattern.format(index)))
        save_image(draw_blocks(values), Path("data", mask_pattern.format(index)))


@pytest.mark.parametrize(
    ("value_lists", "evidence"),
    [
        ([[1, 1, 2, 2], [1, 2, 2]], "several separate regions"),
        ([[1], [2], [1, 2], [2], [1], [1]], "different subsets"),
    ],
)
def test_class_masks_are_rejected_with_fixes_that_work(value_lists, evidence):
    write_masks(value_lists)
    with pytest.raises(DataError, match=evidence) as error:
        read_training_split()
    class_colors = ast.literal_eval(re.search(r'"class_colors=(.*?)"', str(error.value))[1])
    class_names, content = read_training_split(class_colors=class_colors)
    assert class_names == ["class_1", "class_2"]
    expected_names = [f"class_{value}" for values in value_lists for value in values]
    assert [name for name, _ in list_objects(content)] == expected_names
    _, content = read_training_split(class_names="object")
    assert len(content["annotations"]) == sum(len(set(values)) for values in value_lists)


def test_masks_with_a_class_list_are_not_read_as_objects():
    with pytest.raises(DataError, match="'roof', '#020202': 'pond'"):
        read_training_split(EXPORTS / "roboflow_masks")


def test_voc_object_masks_take_their_classes_from_the_class_masks():
    class_names, content = read_training_split(EXPORTS / "cvat_masks", with_masks=True)
    assert class_names == ["pond", "roof"]
    areas = {(name, box[2] * box[3]) for name, box in list_objects(content)}
    assert areas == {("roof", 720), ("pond", 384)}
    _, content = read_training_split(EXPORTS / "cvat_masks", class_names=["thing"])
    assert [name for name, _ in list_objects(content)] == ["thing"] * 12


@pytest.mark.parametrize("convert_case", [str, str.lower])
def test_voc_class_masks_are_read_and_stamped_for_objects_only(convert_case):
    write_masks([[1, 2]], "JPEGImages/{}.jpg", convert_case("SegmentationObject/{}.png"))
    class_path = Path("data", convert_case("SegmentationClass/0.png"))
    save_image(draw_blocks([3, 5]), class_path)
    assert read_training_split()[0] == ["3", "5"]
    object_stamp = discover(task="boxes").stamp
    semantic_stamp = discover(task="semantic").stamp
    save_image(draw_blocks(range(1, 9)), class_path)
    assert discover(task="boxes").stamp != object_stamp
    assert discover(task="semantic").stamp == semantic_stamp


def test_color_list_may_include_the_background():
    write_masks([[7, 7]])
    recipe = build_box_recipe(class_colors=[[7, 7, 7], 0], class_names=["roof", "background"])
    assert recipe.analyze_labels()["class_names"].value == ["roof"]
    assert recipe.get_cell_class_counts().sum() == 2


def test_empty_mask_directory_is_not_read_as_yolo():
    write_masks([[1, 2]], "images/train/{}.png", "masks/train/{}.png")
    save_image(BLANK_IMAGE, Path("data/images/val/a.png"))
    Path("data/masks/val").mkdir()
    for options in ({}, dict(class_names="cell")):
        with pytest.raises(DataError, match="masks/val has no label file"):
            read_training_split(**options)
    write_text("data/masks/val/a.txt", "0 0.5 0.5 0.25 0.5")
    with pytest.raises(DataError, match="Only one split has YOLO files"):
        read_training_split()


def test_jpeg_masks_are_binary():
    _, content = read_training_split(EXPORTS / "masks_as_jpeg")
    assert [annotation["area"] for annotation in content["annotations"]] == [720] * 6


def test_georeferenced_mask_has_no_void_objects_and_must_be_on_the_grid():
    write_tiff("data/images/a.tif", BLANK_IMAGE[..., 0])
    ids = draw_blocks([255, 300, 999, 7, 8]).astype(np.float32)
    ids[-4:] = -1
    ids[-8:-4] = np.nan
    write_tiff("data/masks/a.tif", ids, nodata=999)
    _, content = read_training_split(label_void=7)
    assert [box[0] for _, box in list_objects(content)] == [32, 0, 8]
    write_tiff("data/masks/a.tif", ids, crs="EPSG:32641")
    with pytest.raises(DataError, match="does not overlap"):
        read_training_split()


def test_each_slice_of_a_stack_is_an_image(monkeypatch):
    for directory in ("images", "masks"):
        first, second = (Image.fromarray(draw_blocks(ids)) for ids in ([1, 2], [1, 2, 3]))
        save_image(first, Path(f"data/{directory}/a.tif"), save_all=True, append_images=[second])
    _, content = read_training_split(image_pages="slices")
    assert [image["file_name"] for image in content["images"]] == ["a.tif#1", "a.tif#2"]
    assert [annotation["image_id"] for annotation in content["annotations"]] == [1, 1, 2, 2, 2]
    monkeypatch.setattr(BoxRecipe, "choose_weights", lambda *_: {})
    recipe = build_box_recipe(image_pages="slices")
    recipe.analyze_labels()
    assert "upright" in recipe.choose_settings()


def test_mask_is_decoded_once_until_it_changes(monkeypatch):
    write_masks([[1, 2], [1, 2, 3]])
    masks = []
    record_calls(monkeypatch, "mmveca.data.labels.instances.read_stored_mask", masks)
    read_training_split()[1]["annotations"][0]["bbox"].clear()
    assert read_training_split()[1]["annotations"][0]["bbox"] == [0, 0, 6, 6]
    assert len(masks) == 2
    write_masks([range(1, 41)])
    assert len(read_training_split()[1]["annotations"]) == 43
    assert len(masks) == 3


def test_yolo_images_without_label_files_are_background():
    for name in ("a", "b", "empty/c"):
        save_image(BLANK_IMAGE, Path(f"data/images/{name}.png"))
    write_text("data/labels/a.txt", "2 0.5 0.5 0.25 0.5")
    class_names, content = read_training_split()
    assert class_names == ["class 0", "class 1", "class 2"]
    assert list_objects(content) == [("class 2", [24, 12, 16, 24])]
    assert len(content["images"]) == 3
    stamp = discover().stamp
    write_text("data/labels/empty/c.txt", "0 0.5 0.5 0.25 0.5")
    assert discover().stamp != stamp


def test_coco_file_names_may_have_other_directories():
    root = copy_case("background_images")
    shutil.move(root / "train2017", root / "images")
    shutil.move(root / "annotations/instances_train2017.json", root / "result.json")
    shutil.rmtree(root / "annotations")
    shutil.rmtree(root / "val2017")
    save_image(BLANK_IMAGE, root / "images/unlisted.png")
    with edit_json(root / "result.json") as content:
        for image in content["images"]:
            image["file_name"] = f"C:\\upload\\{image['file_name']}"
    _, content = read_training_split(exclude_files="train6")
    assert [image["file_name"] for image in content["images"]] == [
        f"train{n}.png" for n in range(1, 6)
    ]
    assert len(content["annotations"]) == 10


def test_coco_entry_matches_only_the_image_with_the_longest_common_tail():
    def write_coco_file(file_name):
        image = dict(id=1, file_name=file_name, height=48, width=64)
        annotation = dict(id=1, image_id=1, category_id=1, bbox=[0, 0, 9, 9])
        annotation["segmentation"] = [[0, 0, 9, 0, 9, 9, 0, 9]]
        categories = [dict(id=1, name="car")]
        content = dict(images=[image], annotations=[annotation], categories=categories)
        write_text("data/result.json", json.dumps(content))

    def find_semantic_key(camera):
        image = ImageGeometry(f"data/images/{camera}/1.png", 48, 64, {})
        return PolygonReader("data/result.json", LabelTable([], False), image).image_key

    save_image(BLANK_IMAGE, Path("data/images/cam1/1.png"))
    save_image(BLANK_IMAGE + 1, Path("data/images/cam2/1.png"))
    write_coco_file("export/cam2/1.png")
    assert list(discover().train.images) == ["cam2/1"]
    with pytest.raises(DataError, match="No label file"):
        discover(exclude="cam2")
    assert find_semantic_key("cam2") == "export/cam2/1.png"
    with pytest.raises(DataError, match="does not list"):
        find_semantic_key("cam1")
    write_coco_file("1.png")
    with pytest.raises(DataError, match="No label file"):
        discover()


def resolve_validation_config(dataset_options, **options):
    options.update(
        {f"val_dataloader.dataset.{key}": value for key, value in dataset_options.items()}
    )
    return resolve_config(dict(options, class_names=["object"]))


def test_cells_divide_the_objects_of_the_dataset_and_of_the_metric():
    write_masks([range(1, 49)])
    data = discover()
    options = build_object_dataset_options(data.root, data.train)
    ground = dict(grid=2, cells=[1])
    cfg = resolve_validation_config(dict(options, ground=ground))
    (sample,) = get_samples(build_dataset(cfg, "val"))
    assert sample["split_cells"] == ground
    corners = {tuple(instance["bbox"][:2]) for instance in sample["instances"]}
    assert corners == {(left, top) for left in range(32, 64, 8) for top in range(0, 24, 8)}
    assert score_ground_truth(cfg)["coco/bbox_mAP"] == 1


def test_validation_record_selects_the_same_images_under_another_root():
    write_masks([[1], [1, 2], [1, 2, 3], [1, 2, 3, 4]])
    save_image(BLANK_IMAGE, Path("data/images/figure.png"))
    data = discover(exclude="figure")
    write_text("val.txt", "1\n3\n")
    options = build_object_dataset_options(data.root, data.train)
    options.update(image_list=str(Path("val.txt").resolve()), ground=dict(grid=1, cells=[0]))
    cfg = resolve_validation_config(options, exclude_files=f"{data.root}/images/figure.png")
    record = describe_object_validation_set(build_dataset(cfg, "val"), data.root)
    assert data.root not in str(record)

    shutil.move("data", "moved")

    def resolve_with_record():
        cfg = mmveca.load_config(TINY_DETECTOR, data_root="moved", pretrained="none")
        cfg.class_names = ["object"]
        cfg.val_dataloader.dataset.validation = record
        return mmveca.resolve(cfg)

    cfg = resolve_with_record()
    assert count_objects(cfg, "val") == [2, 4]
    assert cfg.val_dataloader.dataset.ground == dict(grid=1, cells=[0])
    assert score_ground_truth(cfg)["coco/bbox_mAP"] == 1
    Path("moved/images/3.png").unlink()
    with pytest.raises(DataError, match="only 1 of the 2 images"):
        resolve_with_record()


class WindowTransform:
    reads_windows = True

    def __call__(self, results):
        return results


def test_window_pipeline_checks_the_size_of_an_image_with_any_bands():
    write_tiff("data/images/a.tif", np.ones((5, 48, 64), np.int16))
    write_tiff("data/masks/a.tif", np.arange(48 * 64, dtype=np.int32).reshape(48, 64) // 4)
    data = discover()
    cfg = resolve_validation_config(build_object_dataset_options(data.root, data.train))
    bands = dict(bands=[1, 2, 3, 4, 5], count=5, dtype="int16", rgb=[], mean=[1] * 5, std=[1] * 5)
    options = cfg.val_dataloader.dataset
    options.update(pipeline=[WindowTransform()])
    options.metainfo.reading = dict(band_stats=bands)
    dataset = build_dataset(cfg, "val")
    assert check_samples(dataset, [0]) == dict(object=767)
    write_tiff("data/images/a.tif", np.ones((5, 48, 60), np.int16))
    with pytest.raises(DataError, match="annotations say 64 x 48"):
        check_samples(dataset, [0])


@pytest.mark.parametrize("case", sorted(path.name for path in EXPORTS.iterdir()))
def test_export_keeps_its_semantic_task(case, capsys):
    expected_task = "boxes" if case == "yolo_pose" else "semantic"
    assert select_task(FitFlags(str(EXPORTS / case))) == expected_task
    has_polygons = case in ("buried_class", "labelme_lines", "yolo_empty_val", "yolo_lists")
    assert ("--task instances" in capsys.readouterr().out) == has_polygons


@pytest.mark.parametrize(
    ("flags", "expected_task"),
    [
        ({}, "instances"),
        (dict(options=dict(class_names="person")), "instances"),
        (dict(options=dict(class_names=list("abcd"))), "semantic"),
        (dict(options=dict(class_colors={0: "background", "other": "person"})), "semantic"),
        (dict(task="boxes"), "boxes"),
    ],
)
def test_numbered_masks_select_instances_unless_a_flag_decides(flags, expected_task):
    write_masks([[1], [1, 2, 3], [1, 2]], "PNGImages/{}.png", "PedMasks/{}_mask.png")
    write_text("data/Annotation/0.txt", "A description.")
    assert select_task(FitFlags("data", **flags)) == expected_task


def test_directories_of_images_beside_their_labels_stay_one_split():
    for name in ("images_1/a", "labelled_2/b"):
        save_image(BLANK_IMAGE, Path(f"data/{name}.png"))
        write_geojson(f"data/{name}.geojson", SHAPES)
    assert list(discover().train.images) == ["images_1/a", "labelled_2/b"]


def test_masks_with_declared_classes_stay_semantic():
    write_masks([[1], [1, 2, 3], [1, 2]])
    write_text("data/classes.txt", "background\na\nb\nc")
    assert select_task(FitFlags("data")) == "semantic"


def test_invalid_masks_beside_boxes_stay_semantic():
    write_voc_dataset()
    save_image(draw_blocks([1]), Path("data/SegmentationClass/a.png"))
    assert select_task(FitFlags("data")) == "semantic"


def test_coco_boxes_select_boxes():
    root = copy_case("background_images")
    with edit_json(root / "annotations/instances_train2017.json") as content:
        for annotation in content["annotations"]:
            del annotation["segmentation"]
    assert select_task(FitFlags("data")) == "boxes"
    with pytest.raises(BoxLabelError, match="--task boxes"):
        discover(with_masks=True)


def test_class_directories_select_classes():
    for name in ("cat/0", "cat/1", "dog/2"):
        save_image(BLANK_IMAGE, Path(f"data/{name}.png"))
    assert select_task(FitFlags("data")) == "classes"


@pytest.mark.parametrize(
    ("name", "task", "object_count"),
    [("nuclei", "instances", 1691), ("blood_cells", "boxes", 565)],
)
def test_real_dataset_gives_its_task_and_objects(sample_data_root, name, task, object_count):
    root = sample_data_root / name
    if not root.is_dir():
        pytest.skip(f"MMVECA_TEST_DATA has no {name}.")
    assert select_task(FitFlags(str(root))) == task
    data = discover(root)
    assert len(read_split_objects(data.root, data.val, {}, None)["annotations"]) == object_count
