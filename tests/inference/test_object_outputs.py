"""A detector's results: tables, object ids, polygons, overlays, thresholds and lazy masks."""

import copy
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from inference_support import read_directory, read_tiff
from mmengine.structures import BaseDataElement, InstanceData
from PIL import Image
from pycocotools.mask import decode
from support import (
    OBJECT_CLASSES,
    STORED_FILES,
    draw_sample,
    one_stack,
    read_csv_rows,
    read_json,
    record_calls,
    require_packages,
    run_command,
    run_failing_command,
    save_image,
    write_tiff,
)
from torch.utils._python_dispatch import TorchDispatchMode

import mmveca
from mmveca.errors import OptionError
from mmveca.inference import preview
from mmveca.inference.instance_extraction import extract_instances, run_detector
from mmveca.inference.instance_merging import DetectedInstance
from mmveca.predict.model_builder import build_model
from mmveca.tasks import drawing, object_ids
from mmveca.tasks.base import NativeResult, Prediction
from mmveca.tasks.detection import Detection, _set_objects

CHECKPOINT = STORED_FILES / "v0.4/detector/iter_200.pth"
IMAGE = np.hstack([draw_sample(("val2017", index), 64)[0] for index in range(2)])
DETECTOR_OPTIONS = {
    "batched": {"model.type": "BatchedMaskRCNN", "model.roi_head.type": "BatchedRoIHead"},
    "stock": {"model.type": "MaskRCNN", "model.roi_head.type": "StandardRoIHead"},
}


@pytest.fixture(scope="module")
def predictor():
    return mmveca.Predictor(CHECKPOINT, min_score=0)


def build_instance(box, mask=None, score=0.9):
    return DetectedInstance(np.array(box, float), score, 0, mask, tuple(box[:2]))


def build_prediction(instances, size, background=0, **fields):
    prediction = Prediction(
        np.full((*size, 3), background, np.uint8), ["cell"], None, Detection(), **fields
    )
    _set_objects(prediction, instances, instances[0].mask is not None)
    return prediction


def build_batch(predictor, image):
    with predictor._enter_scope():
        return {key: [value] for key, value in predictor._run_pipeline(image).items()}


def read_columns(rows, *names):
    return np.array([[float(row[name]) for name in names] for row in rows])


@require_packages("rasterio", "shapely")
@pytest.mark.parametrize("native", [False, True])
def test_tables_ids_and_polygons_agree_with_the_masks(predictor, native):
    import rasterio

    save_image(IMAGE, Path("images/a.png"))
    write_tiff("images/b.tif", np.moveaxis(IMAGE, 2, 0))
    flags = ["--min-score", 0, "--geojson", "--out-dir", "out", *["--native"] * native]
    run_command("infer", CHECKPOINT, "images", *flags)

    prediction = predictor(IMAGE, native=native)
    masks = prediction.masks
    assert masks.dtype == bool
    assert masks.shape == (len(prediction.scores), *IMAGE.shape[:2])
    assert masks.sum(axis=0).max() > 1  # some objects overlap
    assert (np.diff(prediction.scores) <= 0).all()
    expected_ids = np.where(masks.any(axis=0), masks.argmax(axis=0) + 1, 0)
    assert Path("out/object_ids/a.png.png").read_bytes()[24] == 16  # the bit depth
    assert np.array_equal(Image.open("out/object_ids/a.png.png"), expected_ids)
    with rasterio.open("out/object_ids/b.tif.tif") as file, rasterio.open("images/b.tif") as source:
        assert (file.crs, file.transform) == (source.crs, source.transform)
        assert file.dtypes == ("uint16",)
        assert np.array_equal(file.read(1), expected_ids)

    counts = np.bincount(prediction.labels, minlength=3).tolist()
    assert read_csv_rows("out/counts.csv") == [
        {"image": image, "class": name, "count": str(count)}
        for image in ("images/a.png", "images/b.tif")
        for name, count in zip(OBJECT_CLASSES, counts, strict=True)
    ]
    all_rows = read_csv_rows("out/objects.csv")
    for name in ("a.png", "b.tif"):
        rows = [row for row in all_rows if row["image"] == f"images/{name}"]
        assert [int(row["id"]) for row in rows] == list(range(1, len(masks) + 1))
        boxes = read_columns(rows, "x1", "y1", "x2", "y2")
        assert boxes == pytest.approx(prediction.boxes, abs=0.01)
        assert [int(row["area_pixels"]) for row in rows] == masks.sum(axis=(1, 2)).tolist()
        features = read_json(f"out/polygons/{name}.geojson")["features"]
        for row, feature in zip(rows, features, strict=True):
            properties = dict(feature["properties"], image=f"images/{name}")
            assert {key: str(properties.get(key, "")) for key in row} == row
    assert all_rows[0]["area_m2"] == all_rows[0]["map_x"] == ""
    y, x = np.argwhere(masks[0]).mean(axis=0) + 0.5
    actual = read_columns(rows[:1], "centroid_x", "centroid_y", "map_x", "map_y", "area_m2")[0]
    expected = [x, y, 320_000 + 10 * x, 2_790_000 - 10 * y, 100 * masks[0].sum()]
    assert actual == pytest.approx(expected, abs=0.01)
    if not native:
        entry = read_json("out/results.json")["results"][0]["objects"][0]
        assert np.array_equal(decode(entry["mask"]), masks[0])


@one_stack
def test_stored_threshold_is_the_default_and_an_explicit_one_wins(predictor):
    scores = predictor(IMAGE).scores
    content = torch.load(CHECKPOINT, weights_only=False)
    content["meta"]["dataset_meta"]["score_threshold"] = float(scores[1])
    torch.save(content, "model.pth")
    assert len(mmveca.Predictor("model.pth")(IMAGE).scores) == 2 < len(scores)
    save_image(IMAGE, Path("a.png"))
    for arguments, min_score, source in [
        (["model.pth"], float(scores[1]), "best F1"),
        (["model.pth", "--min-score", 0], 0, "from --min-score"),
        ([CHECKPOINT], 0.3, "stores none"),
    ]:
        assert source in run_command("infer", *arguments, "a.png", "--out-dir", "out")
        assert read_json("out/results.json")["min_score"] == min_score
        assert len(read_csv_rows("out/objects.csv")) == (scores >= min_score).sum()
    assert "from 0 to 1" in run_failing_command("infer", CHECKPOINT, "a.png", "--min-score", 50)


@one_stack
def test_tables_list_empty_images_and_follow_the_rules_for_reruns():
    for name in ("first/a.png", "second/a.png"):
        save_image(IMAGE, Path(name))
    Path("out").mkdir()
    Path("out/areas.csv").write_text("a user's file")
    command = ["infer", CHECKPOINT, "--out-dir", "out"]
    run_command(*command, "first", "--min-score", 1)
    assert [row["count"] for row in read_csv_rows("out/counts.csv")] == ["0"] * 3
    assert read_csv_rows("out/objects.csv") == []
    assert not np.any(Image.open("out/object_ids/a.png.png"))

    first_outputs = read_directory("out")
    run_command(*command, "second", "--min-score", 0)
    for name in ("counts.csv", "objects.csv", "object_ids/a.png.png"):
        path = Path("out", name)
        (archived_path,) = path.parent.glob(f"earlier_*/{path.name}")
        assert archived_path.read_bytes() == first_outputs[name] != path.read_bytes()
    assert Path("out/areas.csv").read_text() == "a user's file"

    shutil.rmtree("out")
    Path("out").mkdir()
    Path("out/counts.csv").write_text("my counts")
    assert "counts.csv already exists" in run_failing_command(*command, "first")
    assert read_directory("out") == {"counts.csv": b"my counts"}


class LargestTensorRecorder(TorchDispatchMode):
    max_element_count = 0

    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.max_element_count = max(self.max_element_count, result.numel())
        return result


@pytest.mark.parametrize("detector", DETECTOR_OPTIONS)
def test_masks_are_box_sized_and_equal_those_of_the_test_step(detector):
    predictor = mmveca.Predictor(CHECKPOINT, min_score=0, options=DETECTOR_OPTIONS[detector])
    image = IMAGE[:, :64].repeat(12, axis=0).repeat(12, axis=1)
    with LargestTensorRecorder() as recorder:
        prediction = predictor(image)
    prediction.to_dict()
    prediction.overlay()
    prediction.save_object_ids("ids.png")
    assert "masks" not in vars(prediction)
    assert recorder.max_element_count < prediction.masks.size

    with torch.no_grad():
        (output,) = predictor.model.test_step(build_batch(predictor, image))
    assert output.pred_instances.masks.any()
    assert np.array_equal(prediction.masks, output.pred_instances.masks)
    assert np.array_equal(prediction.boxes, output.pred_instances.bboxes)


def test_cascade_masks_are_deferred_unless_a_users_class_may_read_them(predictor):
    cfg = copy.deepcopy(predictor.cfg)
    model_cfg = cfg.model
    model_cfg.type = "CascadeRCNN"
    model_cfg.roi_head.update(type="CascadeRoIHead", num_stages=2, stage_loss_weights=[1, 1])
    model_cfg.roi_head.mask_head.class_agnostic = True
    model_cfg.train_cfg = None
    model = build_model(cfg)
    torch.nn.init.ones_(model.roi_head.mask_head[0].conv_logits.bias)

    def run_step(step):
        with torch.no_grad():
            return step(model, build_batch(predictor, IMAGE))[0]

    output = run_step(run_detector)
    assert isinstance(output.pred_instances.masks, list)
    prediction = build_prediction(extract_instances(output, 0), IMAGE.shape[:2])
    expected = run_step(type(model).test_step).pred_instances
    assert expected.masks.any()
    assert np.array_equal(prediction.masks, expected.masks)

    class UserDetector(type(model)):
        pass

    model.__class__ = UserDetector
    assert torch.equal(run_step(run_detector).pred_instances.masks, expected.masks)


def test_full_size_masks_keep_pixels_outside_their_boxes():
    masks = torch.zeros(3, 20, 30, dtype=torch.bool)
    masks[:2, 4:9, 10:25] = True
    boxes = torch.tensor([[12.0, 2, 15, 6], [0, 0, 0, 0], [30, 20, 30, 20]])
    scores = torch.tensor([0.9, 0.8, 0.7])
    detections = InstanceData(
        bboxes=boxes, scores=scores, labels=torch.zeros(3).long(), masks=masks
    )
    instances = extract_instances(BaseDataElement(pred_instances=detections), 0)
    prediction = build_prediction(instances, (20, 30))
    assert [instance.mask.shape for instance in instances] == [(7, 15), (5, 15), (0, 0)]
    assert np.array_equal(prediction.masks, masks)
    assert prediction.boxes[1].tolist() == [10, 4, 25, 9]
    assert [entry["area_pixels"] for entry in prediction.to_dict()["objects"]] == [75, 75, 0]


@pytest.mark.parametrize("native", [False, True])
def test_arrays_have_their_shapes_without_objects(predictor, monkeypatch, native):
    monkeypatch.setattr(predictor, "min_score", 1)
    prediction = predictor(IMAGE, native=native)
    assert (prediction.boxes.shape, prediction.masks.shape) == ((0, 4), (0, 64, 128))
    assert prediction.scores.shape == prediction.labels.shape == (0,)
    for invalid_image in (IMAGE[None], torch.zeros(3, 8, 8)):
        with pytest.raises(OptionError, match="image must be a path"):
            predictor(invalid_image, native=native)


@require_packages("rasterio")
def test_native_overlay_is_a_preview_only_for_a_large_raster(predictor, monkeypatch):
    monkeypatch.setattr(preview, "MAX_PREVIEW_SIZE", 50)
    raster_path = write_tiff("a.tif", np.moveaxis(IMAGE, 2, 0))
    assert np.array_equal(predictor(raster_path, native=True).image, IMAGE)
    monkeypatch.setattr(preview, "MAX_FULL_SIZE_PIXELS", 100)
    assert predictor(IMAGE, native=True).overlay().size == (128, 64)
    prediction = predictor(raster_path, native=True)
    assert np.array_equal(prediction.image, IMAGE[::3, ::3])
    assert prediction.overlay().size == (43, 22)


@pytest.mark.parametrize("scale", [0.5, 1, 2])
def test_native_prediction_reads_each_pixel_once(predictor, monkeypatch, scale):
    monkeypatch.setitem(predictor.cfg._cfg_dict, "native", dict(scale=scale, overlap=0))
    monkeypatch.setattr("mmveca.data.pixels.raster.DOWNSAMPLING_TILE_SIZE", 40)
    tiles = []
    record_calls(monkeypatch, "mmveca.data.pixels.raster.ArrayRaster.read_raw", tiles)
    assert np.array_equal(predictor(IMAGE, window=64).image, IMAGE)
    assert sum(tile.size for tile in tiles) == IMAGE.size


@require_packages("rasterio")
@pytest.mark.parametrize(
    ("crs", "origin", "pixel_size", "square_meters_per_pixel", "longitude_latitude"),
    [
        ("EPSG:2263", (984_250, 200_000), 10, (12_000 / 3937) ** 2, (-74.0, 40.7156)),  # US feet
        ("EPSG:3857", (0, 8_399_738), 10, 25.08, (0, 60)),
        ("EPSG:4326", (190, 60), 1e-4, 11.1412 * 5.58, (-170, 60)),
    ],
)
def test_area_is_in_square_meters_in_any_crs(
    crs, origin, pixel_size, square_meters_per_pixel, longitude_latitude
):
    import rasterio

    # The object is in the last row and column of a raster over which the pixels' area varies.
    shift = 20_000 * pixel_size * (crs != "EPSG:2263")
    offset = round(shift / pixel_size)
    transform = rasterio.Affine(pixel_size, 0, origin[0], 0, -pixel_size, origin[1] + shift)
    prediction = build_prediction(
        [build_instance([0, offset, 4, offset + 5])],
        (1, 1),
        native_result=NativeResult((offset + 5, 4)),
        georeference=dict(crs=rasterio.CRS.from_string(crs), transform=transform),
    )
    (entry,) = prediction.to_dict()["objects"]
    assert entry["area_m2"] == pytest.approx(20 * square_meters_per_pixel, rel=1e-3)
    assert (entry["longitude"], entry["latitude"]) == pytest.approx(longitude_latitude, abs=1e-3)
    assert entry["map_y"] == pytest.approx(origin[1] - 2.5 * pixel_size, abs=1e-6)


@require_packages("rasterio")
def test_boxes_are_filled_across_windows_in_little_memory(monkeypatch):
    monkeypatch.setattr(object_ids, "WINDOW_SIZE", 256)
    instances = [build_instance([250, 250, 600, 520]), build_instance([-3, 10, 300, 3000])]
    prediction = build_prediction(instances, (1, 1), native_result=NativeResult((2900, 700)))
    assert prediction.masks is None
    prediction.save_object_ids("ids.tif")  # imports GDAL's modules
    tracemalloc.start()
    prediction.save_object_ids("ids.tif")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    expected = np.zeros((2900, 700), np.uint16)
    expected[10:, :300] = 2
    expected[250:520, 250:600] = 1
    assert np.array_equal(read_tiff("ids.tif")[0], expected)
    assert peak_bytes < expected.nbytes / 2


@one_stack
def test_ids_above_16_bits_do_not_wrap(monkeypatch):
    mask = np.ones((1, 1), bool)
    instances = [build_instance([x, y, x + 1, y + 1], mask) for y, x in np.ndindex(256, 256)]
    prediction = build_prediction(instances, (256, 256))
    with pytest.raises(OptionError, match=r"to \.tif"):
        prediction.save_object_ids("ids.png")
    monkeypatch.setattr(mmveca.Predictor, "predict", lambda *_, **__: prediction)
    monkeypatch.setattr(Prediction, "to_dict", lambda _: {})
    image_path = save_image(IMAGE, Path("a.png"))
    run_command("infer", CHECKPOINT, image_path, "--no-overlay", "--out-dir", "out")
    ids = np.asarray(Image.open("out/object_ids/a.png.tif"))
    assert np.array_equal(ids.ravel(), np.arange(1, 2**16 + 1))


@one_stack
def test_overlay_has_a_color_for_each_object_and_covers_none_with_a_caption():
    """In an image that the captions would crowd, there are none."""
    mask = np.ones((9, 9), bool)
    origins = [(x, y) for x in range(20, 230, 14) for y in range(20, 230, 14)]
    instances = [build_instance([x, y, x + 9, y + 9], mask) for x, y in origins]
    overlay = np.asarray(build_prediction(instances, (1000, 1000)).overlay())
    assert overlay[8:18, 20:30].any()  # the first object's caption
    assert not np.asarray(build_prediction(instances, (256, 256)).overlay())[:18].any()
    interiors = np.array([overlay[y + 1 : y + 8, x + 1 : x + 8] for x, y in origins])
    assert (interiors == interiors[:, :1, :1]).all()
    assert interiors.max() < 128  # the black image shows through
    assert len({tuple(overlay[y, x]) for x, y in origins}) == len(origins)


@one_stack
@pytest.mark.parametrize("background", [0, 255, drawing.generate_palette(1)[0]])
def test_outline_and_caption_contrast_with_any_background(background):
    prediction = build_prediction([build_instance([40, 60, 100, 120])], (200, 200), background)
    gray = np.asarray(prediction.overlay().convert("L")).astype(int)
    assert np.ptp(gray[90, 36:44]) > 100
    caption = gray[47:59, 41:100]
    assert np.ptp(caption) > 100
    assert (caption == np.median(caption)).mean() > 0.5
    assert np.median(caption) == gray[90, 40]
