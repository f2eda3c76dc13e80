"""`fit --task classes`: discovery, the stratified hold-out, the plan, and whole runs."""

import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from fit_support import override_cpu_defaults
from support import (
    MICRO_ARCH,
    build_perturbed_network,
    one_stack,
    read_json,
    run_command,
    run_failing_command,
    save_image,
    write_tiff,
)

import mmveca
from mmveca.config.resolver import resolve
from mmveca.data.sets.class_directories import get_class_name, list_class_images
from mmveca.data.sets.classification import CheckedImageFolder
from mmveca.engine import jobs
from mmveca.engine.loops import ResumableIterLoop
from mmveca.engine.termination import Terminated
from mmveca.errors import DataError
from mmveca.fitting import job
from mmveca.fitting.classification import cached_features, inputs, recipe, settings, timing
from mmveca.fitting.classification.discovery import has_class_directories
from mmveca.fitting.holdout import DuplicatePairs, split_train_val
from mmveca.fitting.time_budget import Timing
from mmveca.tasks import get_task

COLORS = {"blue": (0, 0, 150), "grün": (0, 150, 0), "red": (150, 0, 0)}
FIT_COMMAND = ["fit", "d", "--work-dir", "w", "--pretrained", "micro.pth"]
PLAN_COMMAND = [*FIT_COMMAND, "--task", "classes", "--max-iters", 2, "--plan-only"]


@pytest.fixture(autouse=True)
def small_fit(monkeypatch):
    defaults = settings.CPU_DEFAULTS._replace(side_range=(32, 32), batch=8)
    monkeypatch.setattr(settings, "CPU_DEFAULTS", defaults)
    monkeypatch.setattr(job, "has_native_bf16", lambda _: False)
    torch.save(build_perturbed_network(MICRO_ARCH, patch_size=16).state_dict(), "micro.pth")


def write_classes(root="d", counts=(5, 5, 5), seed=0, size=(40, 40)):
    """Write noise images whose color is their class."""
    rng = np.random.default_rng(seed)
    for (name, color), count in zip(COLORS.items(), counts, strict=True):
        for index in range(count):
            image = rng.integers(0, 100, (*size, 3)) + color
            save_image(image.astype(np.uint8), Path(root, name, f"{index}.png"))


def create_files(*paths):
    for path in paths:
        Path("d", path).parent.mkdir(parents=True, exist_ok=True)
        Path("d", path).touch()


def run_with_warnings(*arguments):
    """Return a successful command's output, in which the recipe's warnings are included."""
    with patch.object(recipe, "warn_once", print), patch.object(inputs, "warn_once", print):
        return run_command(*arguments)


def read_list(split, work_dir="w"):
    return Path(work_dir, f"{split}.txt").read_text("utf-8").splitlines()


def record_computed_indices(monkeypatch):
    """Return a list that receives the index of each image whose features are computed."""
    computed_indices = []
    compute_features = cached_features.compute_features

    def compute_and_record(runner, indices):
        computed_indices.extend(indices)
        return compute_features(runner, indices)

    monkeypatch.setattr(cached_features, "compute_features", compute_and_record)
    return computed_indices


@one_stack
@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("cat/1.jpg dog/1.JPG README.txt .DS_Store", True),
        ("Train/cat/1.jpg Train/dog/2.jpg valid/cat/3.jpg", True),
        ("car/1.jpg train/1.jpg", True),
        ("mask/1.jpg no_mask/1.jpg", True),
        ("valid/1.jpg invalid/2.jpg", True),
        ("TrainSet/1.jpg my_validation/2.jpg", False),
        ("cat/1.jpg", False),
        ("cat/1.jpg work_dirs/d/labels.jpg runs/first/plan.py runs/first/labels.jpg", False),
        ("train/1.jpg val/2.jpg", False),
        ("images/1.jpg masks/1.png", False),
        ("photos/1.jpg gt/1.png", False),
        ("train/images/1.jpg train/labels/1.txt", False),
        ("a/images/1.jpg a/masks/1.png b/images/2.jpg b/masks/2.png", False),
        ("a/1.jpg a/1.png b/2.jpg b/2.png", False),
        ("a/1.tif a/1_mask.tif b/2.tif b/2_mask.tif", False),
        ("a/1.jpg a/1.xml b/2.jpg b/2.xml", False),
        ("a/1.jpg b/2.jpg annotations.json", False),
    ],
)
def test_class_directories_are_distinguished_from_layouts_with_label_files(paths, expected):
    create_files(*paths.split())
    assert has_class_directories("d") is expected


@one_stack
@pytest.mark.parametrize(
    ("image_path", "other_path"),
    [
        ("img_dir/train/1.jpg", "ann_dir/train/1.png"),
        ("photos/1.png", "outlines/1_drawn.png"),
        ("a/photos/1.png", "a/outlines/1.png"),
    ],
)
def test_masks_are_distinguished_from_a_class_with_the_same_file_names(image_path, other_path):
    noise = np.random.default_rng(0).integers(0, 255, (40, 40), np.uint8)
    for path in (image_path, other_path, "b/2.jpg"):
        save_image(noise, Path("d", path))
    assert has_class_directories("d")
    save_image(np.tri(40, dtype=np.uint8), Path("d", other_path))
    assert not has_class_directories("d")


@one_stack
def test_every_file_has_its_own_name():
    create_files("cat/1.jpg", "cat/1.png", "cat/2 .jpg", "cat/old/3.jpg", "cat/.4.jpg", "dog/5.jpg")
    names = list(list_class_images("d", exclude=["dog"]))
    assert names == ["cat/1.jpg", "cat/1.png", "cat/2 .jpg", "cat/old/3"]


def split_by_class(counts, pairs=(), **options):
    names = [f"{name}/{index}" for name, count in counts.items() for index in range(count)]
    classes = list(map(get_class_name, names))
    return split_train_val(names, DuplicatePairs(list(pairs), {}), image_classes=classes, **options)


@one_stack
@pytest.mark.parametrize("seed", range(3))
def test_holdout_is_stratified_and_a_single_image_trains(seed):
    _, val_names = split_by_class(dict(a=100, b=5, c=2, d=1), seed=seed)
    val_counts = Counter(map(get_class_name, val_names))
    assert 15 <= val_counts.pop("a") <= 25
    assert val_counts == dict(b=1, c=1)


@one_stack
def test_folds_partition_small_classes_evenly():
    counts = dict.fromkeys("abcde", 2)
    folds = [split_by_class(counts, fold=(number, 5))[1] for number in range(1, 6)]
    assert [len(set(map(get_class_name, names))) for names in folds] == [2] * 5
    assert len({name for names in folds for name in names}) == 10


@one_stack
def test_duplicates_and_groups_stay_together_across_classes():
    counts = dict(a=10, b=10)
    pairs = [(index, index + 10) for index in range(10)]
    for options in (dict(pairs=pairs), dict(group=r"\d+")):
        _, val_names = split_by_class(counts, **options)
        assert len(val_names) == 4
        assert {name.replace("a/", "b/") for name in val_names} < set(val_names)
    with pytest.raises(DataError, match="No class has enough separate images"):
        split_by_class(counts, group="[ab]")


@pytest.mark.renders_plots
def test_fit_resumes_learns_and_scores_the_held_out_images(monkeypatch):
    write_classes(counts=(10, 5, 5))
    save_image(np.full((40, 40), 90, np.uint8), Path("d/drafts/gray.png"))
    command = [*FIT_COMMAND, "--max-iters", 40, "--exclude", "drafts"]
    computed_indices = record_computed_indices(monkeypatch)
    run_iter = ResumableIterLoop.run_iter

    def stop_at_step_10(loop, index, batch):
        if index == 10:
            raise Terminated
        run_iter(loop, index, batch)

    with patch.object(ResumableIterLoop, "run_iter", stop_at_step_10), pytest.raises(Terminated):
        run_command(*command)
    assert "at step 8 of 40" in run_command(*command)
    assert computed_indices == list(range(16))
    assert Counter(map(get_class_name, read_list("val"))) == {"blue": 2, "grün": 1, "red": 1}
    assert "grün" in Path("w/report.html").read_text("utf-8")

    val_names = read_list("val")
    shutil.move("w/model.pth", "model.pth")
    shutil.rmtree("w")
    shutil.move("d", "moved")
    predictor = mmveca.Predictor("model.pth")
    assert predictor.classes == list(COLORS)
    for name in val_names:
        label = predictor(f"moved/{name}.png").labels[0]
        assert predictor.classes[label] == get_class_name(name)
    run_command("test", "model.pth", "--data-root", "moved", "--show-dir", "scored")
    scored_paths = Path("scored").rglob("*.png")
    assert sorted(f"{path.parent.name}/{path.stem}" for path in scored_paths) == val_names


@one_stack
def test_a_fit_continues_from_a_model_with_classes_matched_by_name():
    write_classes(counts=(0, 5, 5))
    run_command(*FIT_COMMAND, "--max-iters", 20)
    write_classes(counts=(5, 0, 0), seed=1)
    flags = ["--work-dir", "w2", "--pretrained", "w/model.pth", "--seed", 1, "--max-iters", 1]
    assert "New classes: blue" in run_command(*FIT_COMMAND, *flags)
    assert not set(read_list("val", "w2")) & set(read_list("train"))
    weights = [mmveca.Predictor(f"{name}/model.pth").model.head.fc.weight for name in ("w", "w2")]
    torch.testing.assert_close(weights[1][1:], weights[0], atol=1e-3, rtol=0)


def test_fine_tuning_uses_an_existing_split_and_reports_its_duplicates(monkeypatch):
    override_cpu_defaults(monkeypatch, freeze_backbone=False)
    write_classes("d/train", (2, 2, 2), size=(30, 120))
    write_classes("d/Valid", (1, 1, 0), seed=1, size=(30, 120))
    shutil.copy("d/train/blue/1.png", "d/Valid/blue/copy.png")
    output = run_with_warnings(*FIT_COMMAND, "--max-iters", 2)
    assert "1 of the 3 validation images have a near-duplicate" in output
    assert "no validation image, so the score does not cover them: red" in output
    predictor = mmveca.Predictor("w/model.pth")
    assert predictor("d/train/red/0.png").seen_size == (16, 64)
    assert get_task(predictor.cfg).get_input_size(predictor.cfg) == (16, 64)
    initial_weight = torch.load("micro.pth")["blocks.0.fc2.weight"]
    assert not torch.equal(predictor.model.backbone.blocks[0].fc2.weight, initial_weight)


@one_stack
def test_rasters_of_one_extent_are_split_by_image_and_converted_to_rgb():
    rng = np.random.default_rng(0)
    for index in range(10):
        values = 1000 * (1 + index % 2) + rng.integers(0, 500, (5, 32, 32), np.uint16)
        Path(f"d/class{index % 2}").mkdir(parents=True, exist_ok=True)
        write_tiff(Path(f"d/class{index % 2}/{index}.tif"), values)
    assert "has 5 bands" in run_with_warnings(*FIT_COMMAND, "--max-iters", 20)
    cfg = mmveca.load_config("w/plan.py")
    assert cfg.image_bands == [1, 2, 3]
    assert cfg.image_range == [1000, 2499]
    assert not set(read_list("val")) & set(read_list("train"))
    run_command("infer", "w/model.pth", "d/class1/1.tif", "--out", "predictions")
    assert "class1" in str(read_json(Path("predictions/results.json")))
    assert mmveca.Predictor("w/model.pth")("d/class1/1.tif").image.min() > 160


@one_stack
def test_a_short_time_limit_selects_a_balanced_subset(monkeypatch):
    write_classes("d/train", (30, 12, 3))
    write_classes("d/val", (1, 1, 1), seed=1)
    measure_timing = timing.measure_timing
    command = [*FIT_COMMAND, "--plan-only", "--minutes"]
    output = run_command(*command, 1000)
    assert "300 steps with a batch size of 8, on 45 of the 45" in output

    def measure_slow_timing(cfg):
        assert measure_timing(cfg).preparation_seconds > 0
        return Timing(0, 1e-3, 0, preparation_seconds=45 * 1400)

    monkeypatch.setattr(timing, "measure_timing", measure_slow_timing)
    output = run_with_warnings(*command, 1001)  # 80% of that time caches 34.3 images.
    assert "Training uses up to 19 images of each class" in output
    assert "on 34 of the 45" in output
    dataset = jobs.build_runner(mmveca.load_config("w/plan.py")).train_dataloader.dataset
    assert np.bincount(dataset.get_gt_labels()).tolist() == [19, 12, 3]


@one_stack
def test_a_changed_image_invalidates_only_its_batch_of_features(monkeypatch):
    write_classes("d/train", (8, 8, 2))
    write_classes("d/val", (1, 1, 1), seed=1)
    run_command(*FIT_COMMAND, "--max-iters", 1)
    computed_indices = record_computed_indices(monkeypatch)
    write_classes("d/train", (0, 0, 1), seed=2)
    run_command(*FIT_COMMAND, "--max-iters", 1)
    assert computed_indices == [16, 17]
    assert len(list(Path("w/features").iterdir())) == 2


@one_stack
@pytest.mark.parametrize(
    ("extra_path", "flags", "expected"),
    [
        ("train/figure.png", [], "figure.png are not in a class directory"),
        ("val/rde/0.png", [], "validation classes rde have no images"),
        ("train/red/empty.png", [], "empty.png"),
        ("notes.txt", ["--images", "train/red"], "are not in a class directory"),
        ("notes.txt", ["--exclude", "red", "blue"], "has only the class grün"),
        ("notes.txt", ["--labels", "train"], "an image's directory is its label"),
        ("notes.txt", ["--cfg-options", "label_void=0"], "label_void would have no effect"),
        ("notes.txt", ["--cfg-options", "class_names=a,b,c"], "It only sets their order"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(extra_path, flags, expected):
    write_classes("d/train", (2, 2, 2))
    create_files(extra_path)
    assert expected in run_failing_command(*PLAN_COMMAND, *flags)


@one_stack
def test_masks_do_not_become_a_class():
    create_files("images/1.jpg", "masks/1.png")
    assert "holds images beside their labels" in run_failing_command(*PLAN_COMMAND)


@one_stack
def test_a_config_applies_exclude_files_to_class_directories():
    write_classes("d/train", (2, 2, 2))
    options = dict(exclude_files=["red", "blue/0"])
    cfg = resolve(mmveca.load_config("veca_b_custom.py", options, data_root="d", pretrained="none"))
    assert cfg.class_names == ["blue", "grün"]
    dataset = CheckedImageFolder("d", "train", metainfo=cfg.train_dataloader.dataset.metainfo)
    assert dataset.get_gt_labels().tolist() == [0, 1, 1]
