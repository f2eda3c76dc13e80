"""`fit` from a data directory to `model.pth`: training, work directories and reruns."""

import gc
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from fit_support import (
    PLAN_PATH,
    build_plan_runner,
    edit_plan,
    load_plan,
    override_cpu_defaults,
    run_fit,
    small_fit,  # noqa: F401
    write_short_plan,
    write_spot_dataset,
)
from PIL import Image
from support import (
    one_stack,
    read_json,
    require_packages,
    run_command,
    run_failing_command,
    save_image,
    write_random_vit,
    write_tiff,
)
from torch.testing import assert_close

import mmveca
from mmveca.data.sets import raster_images
from mmveca.engine.loops import ResumableIterLoop
from mmveca.errors import OptionError


@pytest.mark.renders_plots
def test_fit_learns_a_rare_class_and_publishes_a_self_contained_model():
    data_root = write_spot_dataset()
    flags = ["--max-iters", 160, "--group", r"(p\d+)_"]
    log = run_fit(*flags)
    assert float(re.search(r"\| foreground +\| \S+ +\| (\S+)", log)[1]) > 80
    assert "no effect" not in log + next(Path("w").glob("*/*.log")).read_text()
    val_names = Path("w/val.txt").read_text().split()
    assert len(val_names) == 2
    assert len({name.partition("_")[0] for name in val_names}) == 1
    assert str(Path.cwd()) not in Path("w/report.html").read_text()
    assert bytes(Path.cwd()) not in Path("w/model.pth").read_bytes()

    moved_root = shutil.copytree(data_root, "moved")
    run_command("test", "w/model.pth", "--data-root", moved_root, "--out", "moved.json")
    assert f"mIoU: {read_json('moved.json')['mIoU']:.4f}" in log
    image_path = data_root / "images" / f"{val_names[0]}.png"
    expected = np.asarray(Image.open(data_root / "masks" / image_path.name)) > 0
    predictor = mmveca.Predictor(shutil.move("w/model.pth", "alone.pth"))
    assert (predictor(image_path).segmentation == expected).mean() > 0.997
    message = run_failing_command("infer", "alone.pth", image_path, "--context", "whole")
    assert "detail path" in message

    assert "Resumed from" in run_fit(*flags)  # This publishes model.pth again.
    run_command("test", PLAN_PATH, "w/model.pth", "--work-dir", "t", "--out", "scores.json")
    assert f"mIoU: {read_json('scores.json')['mIoU']:.4f}" in log
    write_short_plan()
    assert {path.name for path in Path("w").glob("earlier_*/*")} >= {"model.pth", "plan.py"}


@one_stack
def test_train_and_fit_follow_an_edited_plan():
    write_spot_dataset(count=4)
    assert "WARNING" not in run_fit("--max-iters", 7, "--plan-only")
    assert "the rarest class has 1% of the labels" in PLAN_PATH.read_text()
    assert not list(Path("w").glob("*.pth"))
    edit_plan("steps = 7", "steps = 3")
    edit_plan("scale = 1.0", "scale = 0.5")
    assert "[3/3]" in run_command("train", PLAN_PATH, "--work-dir", "other")
    assert "[3/3]" in run_fit("--max-iters", 7)
    edit_plan("rate = 0.002", "rate = 0.001")
    assert "[1/3]" in run_fit("--max-iters", 7)
    sweep_log = run_command("sweep", PLAN_PATH, "w/model.pth", "--cores", 8)
    assert re.search(r"\| 8 +\| [\d.]+ ", sweep_log)
    prediction = mmveca.Predictor("w/model.pth")(np.zeros((70, 91, 3), np.uint8))
    assert prediction.segmentation.shape == (70, 91)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(minutes=1, max_iters=5), "minutes=1 and max_iters=5"),
        (dict(minutes=0), "positive number, not 0"),
        (dict(val_labels="masks"), "--val-labels masks needs --val-images"),
        (dict(options=dict(class_name=["a", "b"])), "not class_name.*class_names"),
    ],
)
def test_invalid_flags_are_rejected(flags, message):
    with pytest.raises(OptionError, match=message):
        mmveca.fit("d", **flags)


@require_packages("transformers")
def test_default_vit_is_converted_and_a_missing_one_fails_before_any_output(monkeypatch):
    rng = np.random.default_rng(0)
    for index in range(3):
        write_tiff(f"d/images/{index}.tif", rng.integers(0, 900, (5, 64, 64), np.int16))
        write_tiff(f"d/labels/{index}.tif", rng.integers(-1, 2, (64, 64), np.int16))
    command = ["fit", "d", "--work-dir", "w", "--max-iters", 2]
    with monkeypatch.context() as offline:
        override_cpu_defaults(offline, pretrained="owner/vit")
        offline.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=ConnectionError))
        assert "--pretrained none" in run_failing_command(*command)
    Path("vit").mkdir()
    Path("vit/config.json").write_text("not JSON")
    assert "vit/config.json is not valid JSON" in run_failing_command(*command)
    assert not list(Path("w").glob("*.p[ty]*"))
    write_random_vit(Path("vit"))
    run_command(*command)
    assert mmveca.load_backbone("w/model.pth").gathered_cores


@one_stack
def test_changed_data_restarts_training_and_archives_the_previous_model():
    def edit_mask():
        save_image(np.full((128, 128), 255, np.uint8), Path("d/masks/p0_0.png"))

    def delete_sample():
        for path in Path("d").glob("*/p2_4.png"):
            path.unlink()

    write_spot_dataset(count=5)
    run_fit("--max-iters", 1)
    for archive_count, change_data in enumerate((edit_mask, delete_sample), 1):
        previous_model = Path("w/model.pth").read_bytes()
        change_data()
        assert "[1/1]" in run_fit("--max-iters", 1)
        archived_models = [path.read_bytes() for path in Path("w").glob("earlier_*/model.pth")]
        assert len(archived_models) == archive_count
        assert previous_model in archived_models


@one_stack
def test_two_datasets_of_the_same_name_get_separate_work_directories():
    roots = [write_spot_dataset(root, count=2) for root in ("a/d", "b/d")]
    for root in roots * 2:
        run_command("fit", root, "--pretrained", "micro.pth", "--max-iters", 2, "--plan-only")
    assert len(list(Path("work_dirs").glob("d*/plan.py"))) == 2
    assert not list(Path("work_dirs").glob("*/earlier_*"))


@one_stack
def test_fit_continues_from_a_whole_model_and_matches_classes_by_name():
    write_spot_dataset(count=4)
    run_fit("--max-iters", 2, "--cfg-options", "class_colors={0: 'ground', 255: 'spot'}")
    before = torch.load("w/model.pth")["state_dict"]
    flags = ["--max-iters", 2, "--pretrained", "w/model.pth", "--cfg-options"]
    flags += ["class_colors={255: 'spot', 9: 'new', 0: 'ground'}"]
    run_fit(*flags, "--plan-only")
    edit_plan("rate = 0.002", "rate = 0.0")
    assert "spot, ground. New classes: new" in run_fit(*flags)
    after = torch.load("w/model.pth")["state_dict"]
    for name in ("decode_head.conv_seg.weight", "decode_head.conv_seg_probe.weight"):
        assert torch.equal(after[name][[2, 0]], before[name])
    for name in ("decode_head.levels.0.0.0.weight", "detail.resnet.conv1.weight"):
        assert torch.equal(after[name], before[name])
    assert "w/iter_2.pth at step 2" in run_fit(*flags)


@one_stack
def test_planning_is_rejected_while_another_fit_holds_the_lock():
    write_spot_dataset(count=2)
    write_short_plan()
    program = "import fcntl; file = open('w/.fit.lock', 'a'); "
    program += "fcntl.lockf(file, fcntl.LOCK_EX); input('\\n')"
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-uc", program], **pipes) as lock_holder:
        lock_holder.stdout.readline()
        command = ["fit", "d", "--work-dir", "w", "--pretrained", "micro.pth", "--plan-only"]
        assert "Another run" in run_failing_command(*command, "--max-iters", 3)
        lock_holder.communicate(b"\n")
    assert "steps = 2" in PLAN_PATH.read_text()


@one_stack
def test_python_api_halves_the_batch_when_out_of_memory_and_frees_its_runners(monkeypatch):
    runner_references = []

    def fail_large_batch(loop, index, batch, run_iter=ResumableIterLoop.run_iter):
        runner_references.append(weakref.ref(loop.runner))
        if len(batch["inputs"]) > 2 and loop.iter == 2:
            raise torch.cuda.OutOfMemoryError
        run_iter(loop, index, batch)

    monkeypatch.setattr(ResumableIterLoop, "run_iter", fail_large_batch)
    predictor = mmveca.fit(write_spot_dataset(count=4), max_iters=4, pretrained=Path("micro.pth"))
    assert len(runner_references) == 5  # Training resumes from the second step's checkpoint.
    assert mmveca.load_config("work_dirs/d/plan.py").train_dataloader.batch_size == 2
    assert f"mIoU {predictor.scores['mIoU']:.2f}" in Path("work_dirs/d/report.html").read_text()
    images = [np.zeros((40, width, 3), np.uint8) for width in (50, 60)]
    assert [result.segmentation.shape for result in predictor(images)] == [(40, 50), (40, 60)]
    gc.collect()
    assert not any(reference() for reference in runner_references)


@one_stack
def test_images_cached_on_disk_give_the_same_crops(monkeypatch):
    write_spot_dataset(count=6)
    write_short_plan()

    def draw_crops():
        dataset = build_plan_runner().train_dataloader.dataset
        np.random.seed(0)
        return [dataset[index % 5]["inputs"] for index in range(20)], dataset.pipeline.transforms[0]

    expected, _ = draw_crops()
    monkeypatch.setattr(raster_images, "MAX_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(raster_images, "MAX_CACHE_BYTES", 128 * 128 * 4)  # One image and mask.
    actual, load_crop = draw_crops()
    assert_close(actual, expected)
    assert len(load_crop._cache) == 5


@one_stack
def test_single_image_is_split_by_cells_and_every_crop_has_a_label():
    labels = np.full((600, 600), 255, np.uint8)
    for index, (top, left) in enumerate(np.random.default_rng(0).integers(0, 595, (24, 2))):
        labels[top : top + 3, left : left + 3] = index % 2
    write_tiff("d/images/a.tif", np.random.default_rng(1).integers(1, 255, (3, 600, 600), np.uint8))
    write_tiff("d/masks/a.tif", labels)
    write_short_plan()
    runner = build_plan_runner()
    train_set = runner.train_dataloader.dataset
    val_set = runner.val_dataloader.dataset

    def read_labels(dataset):
        with mmveca.open_image("d/images/a.tif") as image:
            label_reader = mmveca.open_labels("d/masks/a.tif", image, dataset.label_table)
            return label_reader.read(image.full_window)

    train_labels = read_labels(train_set)
    val_labels = read_labels(val_set)
    assert (np.minimum(train_labels, val_labels) == labels).all()
    assert (np.maximum(train_labels, val_labels) == 255).all()
    assert np.unique(train_labels).tolist() == np.unique(val_labels).tolist() == [0, 1, 255]
    assert all((train_set[0]["data_samples"].gt_sem_seg.data != 255).any() for _ in range(50))

    load_crop = train_set.pipeline.transforms[0]
    load_crop.zoom = 1
    train_cells = train_set.label_table.split_cells["cells"]
    is_train = np.isin(np.arange(36).reshape(6, 6), train_cells).repeat(100, 0).repeat(100, 1)
    crops = [load_crop(train_set.get_data_info(0)) for _ in range(50)]
    val_pixels = [crop["img"][~is_train[crop["crop"].slices]] for crop in crops]
    assert len(np.unique(np.concatenate(val_pixels), axis=0)) == 1  # They are all blank.


@one_stack
def test_real_raster_with_a_shapefile_trains_without_conversion(sample_data_root):
    root = sample_data_root / "landsat"
    assert "label_outside=unlabelled" in run_failing_command("fit", root)
    log = run_fit("--max-iters", 2, "--cfg-options", "label_outside=unlabelled", root=root)
    assert "| herbaceous" in log
    run_command("test", "w/model.pth", "--data-root", root, "--out", "scores.json")
    assert f"mIoU: {read_json('scores.json')['mIoU']:.4f}" in log


@one_stack
def test_leaking_validation_set_is_kept_and_also_scored_without_duplicates():
    write_spot_dataset("d/train", count=3)
    write_spot_dataset("d/val", count=5)  # The first three images equal the training images.
    log = run_fit("--max-iters", 2)
    assert len(Path("w/val.txt").read_text().split()) == 5
    Path("clean.txt").write_text("p1_3\np2_4")
    option = f"test_dataloader.dataset.ann_file={Path('clean.txt').absolute()}"
    run_command("test", PLAN_PATH, "w/model.pth", "--out", "clean.json", "--cfg-options", option)
    assert "3 of the 5 validation images have a near-duplicate" in log
    assert f"Without them, the mIoU is {read_json('clean.json')['mIoU']:.2f}." in log


@require_packages("segmentation_models_pytorch")
def test_compare_trains_each_baseline_under_the_same_plan_and_reuses_results(monkeypatch):
    monkeypatch.setattr("comparison.semantic.TIMED_IMAGE_SIZE", 64)
    command = ["compare", write_spot_dataset(count=4), "--max-iters", 2, "--seeds", 3]
    command += ["--work-dir", "w", "--models", "unet", "no-veca"]
    command += ["--cfg-options", "class_colors={0: 'a', 255: 'b', 9: 'c'}"]
    log = run_command(*command)
    assert len(re.findall(r"\| (unet|no-veca) +\| 3 +\| 2 ", log)) == 2
    assert "match no parameter" not in log
    assert Path("w/unet-3/val.txt").read_text() == Path("w/no-veca-3/val.txt").read_text()
    assert "Following" not in run_command(*command)

    write_short_plan()
    full_model = load_plan().model
    detail_only_model = mmveca.load_config("w/no-veca-3/plan.py").model
    assert detail_only_model.decode_head.channels == full_model.decode_head.channels
    assert detail_only_model.backbone.frozen_parts == full_model.detail.frozen_parts
