"""`fit --task instances` and `--task boxes`, from a directory to predictions."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fit_support import (
    build_plan_runner,
    load_plan,
    override_cpu_defaults,
    run_fit,
    small_fit,  # noqa: F401
    write_short_plan,
)
from mmengine.structures import BaseDataElement, InstanceData
from PIL import Image
from support import (
    one_stack,
    read_csv_rows,
    read_json,
    record_calls,
    run_command,
    run_failing_command,
    save_image,
    write_coco_dataset,
    write_tiff,
)

import mmveca
from mmveca.data.pixels.raster import Window
from mmveca.data.sets import object_limits
from mmveca.fitting import crop_timing, job
from mmveca.fitting.cached_features import CachedFeatureLoader, get_native_options
from mmveca.fitting.objects import settings
from mmveca.fitting.objects.object_statistics import ObjectStatistics
from mmveca.fitting.time_budget import Timing
from mmveca.inference import sliced_detection
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.tiling import preprocess_window


@pytest.fixture(autouse=True)
def narrow_heads(monkeypatch):
    defaults = settings.CPU_DEFAULTS._replace(width=16, regions=64)
    monkeypatch.setattr(settings, "CPU_DEFAULTS", defaults)
    monkeypatch.setattr(settings, "MIN_OBJECT_LIMIT", 0)
    monkeypatch.setattr(object_limits, "DETECTION_LIMIT_STEP", 10)


def draw_objects(seed, size=(64, 96), cell=32):
    """Return `[H, W]` ids of one L-shaped object in each cell, which any rotation changes."""
    rng = np.random.default_rng(seed)
    ids = np.zeros(size, np.uint16)
    for number, (row, column) in enumerate(np.ndindex(size[0] // cell, size[1] // cell), start=1):
        height, width = rng.integers(cell // 2, 3 * cell // 4, 2)
        top, left = cell * np.array([row, column]) + rng.integers(2, cell // 4, 2)
        ids[top : top + height, left : left + width] = number
        ids[top : top + height // 3, left : left + width // 2] = 0
    return ids


def write_numbered_dataset(root="d", count=5, size=(64, 96)):
    for index in range(count):
        ids = draw_objects(index, size)
        noise = np.random.default_rng(index).integers(0, 20, (*size, 3))
        image = (noise + 200 * (ids > 0)[..., None]).astype(np.uint8)
        save_image(image, Path(root, "images", f"{index}.png"))
        save_image(ids, Path(root, "masks", f"{index}.png"))
    return Path(root)


@pytest.mark.renders_plots
def test_numbered_masks_train_a_model_that_counts_and_that_test_scores_again():
    write_numbered_dataset()
    log = run_fit("--max-iters", 2)
    assert re.search(r"Plan: instances, 2 steps .* on 4 of the 4 training", log)
    assert list(Path("w/features").rglob("*.npy"))
    assert "Precision" in Path("w/report.html").read_text()
    assert "Resumed from" in run_fit("--max-iters", 2, "--task", "instances")
    assert "96 x 96" in run_command("get_flops", "w/plan.py")

    run_command("infer", "w/model.pth", "d/images/0.png", "--out-dir", "out", "--min-score", 0)
    (entry,) = read_json("out/results.json")["results"]
    assert entry["objects"]
    assert all("mask" in item for item in entry["objects"])
    assert len(read_csv_rows("out/objects.csv")) >= len(entry["objects"])

    log = run_command("test", "w/model.pth", "--data-root", "d", "--work-dir", "t")
    assert "[1/1]" in log
    assert "coco/segm_mAP" in log


@one_stack
def test_boxes_continue_from_a_whole_detector_of_fit(monkeypatch):
    write_coco_dataset(Path("d"))
    header_scans = []
    record_calls(monkeypatch, "mmveca.fitting.recipe.has_mixed_gray_and_color", header_scans)
    flags = dict(task="boxes", max_iters=2)
    predictor = mmveca.fit("d", work_dir="w", pretrained="micro.pth", **flags)
    assert header_scans == [False]
    assert "coco/bbox_mAP" in predictor.scores
    assert "coco/segm_mAP" not in predictor.scores
    assert predictor(np.zeros((40, 50, 3), np.uint8)).masks is None

    command = ["fit", "d", "--task", "boxes", "--max-iters", 2, "--plan-only", "--work-dir", "next"]
    run_command(*command, "--pretrained", "w/model.pth")
    cfg = mmveca.load_config("next/plan.py")
    assert cfg.load_from == str(Path("w/model.pth").absolute())
    assert mmveca.resolve(cfg).model.roi_head == mmveca.resolve(load_plan()).model.roi_head


@one_stack
def test_one_raster_of_five_bands_is_split_by_cells(monkeypatch):
    ids = draw_objects(0, (192, 192))
    bands = np.random.default_rng(0).integers(0, 99, (5, 192, 192)) + 3000 * (ids > 0)
    write_tiff("d/images/area.tif", bands.astype(np.uint16))
    write_tiff("d/masks/area.tif", ids)
    run_fit("--max-iters", 2, "--task", "instances")
    runner = build_plan_runner()
    val_cells = runner.cfg.val["ground"]["cells"]
    train_objects, val_objects = (
        loader.dataset.get_data_info(0)["instances"]
        for loader in (runner.train_dataloader, runner.val_dataloader)
    )
    assert len(val_objects) == len(val_cells) == 36 - len(train_objects)

    window_counts = []
    monkeypatch.setattr(crop_timing, "measure_seconds", lambda _: 1)
    monkeypatch.setattr(crop_timing, "time", SimpleNamespace(monotonic=lambda: 0))
    for cells in (val_cells, list(range(36))):
        options = {"native": dict(window=32, overlap=0, scale=1)}
        options["val_dataloader.dataset.ground.cells"] = cells
        window_counts.append(crop_timing.measure_timing(load_plan(options))[0].validation_seconds)
    assert window_counts == [len(val_cells), 36]

    with torch.no_grad():
        (output,) = runner.val_loop.predict(next(iter(runner.val_dataloader)))
    centers = output["pred_instances"]["bboxes"].view(-1, 2, 2).mean(dim=1).long() // 32
    assert len(centers)
    assert set((6 * centers[:, 1] + centers[:, 0]).tolist()) <= set(val_cells)
    run_command("infer", "w/model.pth", "d/images/area.tif", "--out-dir", "out", "--min-score", 0)
    assert read_json("out/results.json")["results"][0]["objects"]


@one_stack
@pytest.mark.parametrize("resizing", [dict(scale=1), dict(scale=2), dict(long_side=80)])
def test_crops_masks_and_boxes_agree_after_resizing_and_turning(resizing):
    write_numbered_dataset(count=3)
    write_short_plan("--task", "instances")
    options = {f"train_dataloader.dataset.pipeline.0.{key}": resizing[key] for key in resizing}
    options["train_dataloader.dataset.pipeline.0.crop_size"] = 48
    options["train_dataloader.dataset.pipeline.1.upright"] = False
    options.setdefault("train_dataloader.dataset.pipeline.0.long_side", None)
    dataset = build_plan_runner(options).train_dataloader.dataset
    np.random.seed(0)
    turns = set()
    errors = []
    for _ in range(60):
        item = dataset[0]
        objects = item["data_samples"].gt_instances
        turns.add(item["data_samples"].turn)
        foreground = item["inputs"][0].numpy() > 110
        errors.append((objects.masks.masks.any(axis=0) != foreground).mean())
        mask_boxes = objects.masks.get_bboxes().tensor
        torch.testing.assert_close(objects.bboxes, mask_boxes, atol=1, rtol=0)
    assert len(turns) == 8
    assert np.mean(errors) < 0.02  # A shift by one pixel gives more.


@one_stack
def test_cached_features_are_those_of_the_resized_image():
    write_numbered_dataset(count=3, size=(128, 192))
    write_short_plan("--task", "boxes")
    runner = build_plan_runner({"native.scale": 0.5, "native.long_side": None})
    model = runner.model.eval()
    options = get_native_options(runner)
    sample = runner.train_dataloader.dataset[0]["data_samples"]
    sample.set_metainfo(dict(crop=Window(0, 0, 64, 96), img_shape=(64, 96), turn=(0, 1)))
    actual = CachedFeatureLoader(model, options, Path("features"))([sample], (64, 96))
    with options.open(sample.img_path) as reader:
        pixels, _ = reader.read(reader.raster.full_window, (64, 96))
    expected = model.backbone(preprocess_window(model, pixels, (64, 96)))
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=1e-3)  # The cache is in fp16.


@one_stack
def test_a_fitted_detector_sweeps_and_predicts_in_the_coordinates_of_the_original():
    write_numbered_dataset()
    run_fit("--max-iters", 2)
    run_command("sweep", "w/plan.py", "w/model.pth", "--cores", 8, 16, "--work-dir", "w/sweep")
    assert [point["cores"] for point in read_json("w/sweep/sweep.json")["points"]] == [8, 16]
    assert "--backbone-only" in run_failing_command("export", "w/plan.py", "w/model.pth")

    image = np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)
    predictions = []
    for factor in (1, 3):
        options = {"native.long_side": None, "native.scale": 1 / factor, "native.window": 64}
        predictor = mmveca.Predictor("w/model.pth", min_score=0, options=options)
        predictions.append(predictor(image.repeat(factor, 0).repeat(factor, 1)))
    small, large = predictions
    assert len(small.boxes)
    np.testing.assert_allclose(large.boxes, 3 * small.boxes, atol=0.01)
    assert large.masks.shape == (len(small.boxes), 192, 288)


@one_stack
def test_too_few_steps_name_a_time_limit_that_gives_enough(monkeypatch):
    write_numbered_dataset()
    monkeypatch.setattr(crop_timing, "measure_timing", lambda _: (Timing(5, 2, 30), None))
    monkeypatch.setattr(job, "warn_once", print)
    log = run_fit("--minutes", 2, "--plan-only")
    minutes = re.search(r"too few to learn.* pass --minutes (\d+)", log)[1]
    assert "too few" not in run_fit("--minutes", minutes, "--plan-only")
    assert f"{load_plan().steps} steps" in run_fit("--minutes", minutes, "--plan-only")
    assert 250 <= load_plan().steps < 300


@one_stack
def test_the_plan_for_a_gpu_trains_the_backbone(monkeypatch):
    write_numbered_dataset()
    override_cpu_defaults(monkeypatch, freeze_backbone=False)
    run_fit("--max-iters", 2)
    weights = [
        mmveca.load_backbone(path).blocks[0].fc2.weight for path in ("w/model.pth", "micro.pth")
    ]
    assert not torch.equal(*weights)
    assert not Path("w/features").exists()


@one_stack
def test_compare_scores_torchvision_and_connected_components():
    write_numbered_dataset()
    command = ["compare", "d", "--task", "instances", "--max-iters", 2, "--seeds", 0]
    command += ["--work-dir", "w", "--pretrained", "micro.pth"]
    log = run_command(*command, "--models", "torchvision", "components")
    assert len(re.findall(r"\| (torchvision|components) +\| 0 +\| 2 ", log)) == 2
    assert "match no parameter" not in log
    assert Path("w/torchvision-0/val.txt").read_text() == Path("w/components-0/val.txt").read_text()
    assert "'unet'" in run_failing_command(*command, "--models", "unet")


def test_a_low_scoring_part_still_completes_its_object(monkeypatch):
    def detect(_model, _slice_size, images):
        (image,) = images
        box = torch.tensor([Image.fromarray(image[..., 0]).getbbox()], dtype=torch.float32)
        scores = torch.tensor([0.9 if box[0, 0] > 0 else 0.4])
        objects = InstanceData(bboxes=box, scores=scores, labels=torch.zeros(1, dtype=torch.long))
        return [BaseDataElement(pred_instances=objects)]

    image = np.zeros((64, 112, 3), np.uint8)
    image[20:40, 10:100] = 255
    options = SlidingWindowOptions.parse({}, dict(window=64), ())
    monkeypatch.setattr(sliced_detection, "_detect_in_slices", detect)
    monkeypatch.setattr(options, "get_batcher", lambda _: None)
    with options.open(image) as reader:
        (instance,) = sliced_detection.detect_instances(None, reader, options, min_score=0.6)
    assert instance.box.tolist() == [10, 20, 100, 40]


def test_one_small_object_of_a_rare_class_does_not_set_the_scale():
    boxes = np.array([[0, 0, 480, 480]] * 20 + [[0, 0, 20, 20]], float)
    labels = np.array([0] * 20 + [1])
    statistics = ObjectStatistics(np.array([[3000, 4000]]), 0 * labels, boxes, labels, 2)
    plan = settings.choose_hyperparameters(statistics, torch.device("cpu"), 3, False)
    assert plan["scale"].value == 0.1


def choose_plan(image_sizes, object_sizes, objects_per_image=4, aspect_ratio=1.0):
    """Return the CPU plan for images that each have objects of one size, at random positions."""
    rng = np.random.default_rng(0)
    image_sizes = np.array(image_sizes)
    image_indices = np.arange(len(image_sizes)).repeat(objects_per_image)
    sizes = np.broadcast_to(object_sizes, len(image_sizes))[image_indices, None]
    extents = sizes * np.array([aspect_ratio**-0.5, aspect_ratio**0.5])
    corners = rng.random((len(sizes), 2)) * (image_sizes[image_indices, ::-1] - extents)
    boxes = np.hstack((corners, corners + extents))
    statistics = ObjectStatistics(image_sizes, image_indices, boxes, np.zeros(len(boxes), int), 1)
    plan = settings.choose_hyperparameters(statistics, torch.device("cpu"), 3, False)
    return {key: choice.value for key, choice in plan.items()}


@pytest.mark.parametrize(("object_size", "expected_scale"), [(8, 2), (14, 1), (40, 1), (192, 0.25)])
def test_only_large_objects_are_downscaled(object_size, expected_scale):
    plan = choose_plan([(3000, 4000)] * 10, object_size)
    assert (plan["scale"], plan["long_side"], plan["upright"]) == (expected_scale, None, False)
    resized_size = object_size * expected_scale
    assert plan["anchor_sizes"][0] <= resized_size <= plan["anchor_sizes"][-1]
    assert plan["overlap"] * plan["window"][0] >= resized_size


def test_large_objects_fit_a_crop_unless_the_small_ones_would_vanish():
    plan = choose_plan([(2000, 2000)] * 4, [20, 40, 40, 640])
    assert (plan["scale"], plan["crop"]) == (0.5, 320)
    assert choose_plan([(2000, 2000)] * 4, [10, 40, 40, 640])["scale"] == 0.8


def test_objects_that_grow_with_their_images_set_the_long_side():
    sides = np.array([500, 1000, 2000, 4000])
    plan = choose_plan(np.column_stack((sides, sides)), sides / 10, aspect_ratio=2.5)
    assert plan["long_side"] == plan["window"][0] == 480
    assert (plan["upright"], plan["anchor_ratios"]) == (True, [2.5] * 3)
    assert choose_plan(np.column_stack((sides, sides)), 60)["long_side"] is None


def test_limits_follow_the_most_crowded_window():
    plan = choose_plan([(512, 512)] * 2, 12, objects_per_image=2000)
    assert plan["max_objects"] == 4000
    assert plan["proposals"] > plan["max_objects"]
    assert choose_plan([(5120, 5120)], 12, objects_per_image=2000)["max_objects"] < 100
