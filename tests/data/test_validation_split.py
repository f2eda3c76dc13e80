"""`fit`'s validation split: balanced folds, and no leakage through duplicates or pretraining."""

import os
import random
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from rasterio import Affine
from support import (
    MICRO_ARCH,
    build_perturbed_network,
    one_stack,
    run_command,
    run_failing_command,
    save_image,
    write_tiff,
)

from mmveca.fitting import defaults, duplicates
from mmveca.fitting.holdout import DuplicatePairs, find_duplicates, split_train_val
from mmveca.fitting.pretraining import RECORD_KEY

GROUP_PATTERN = r"g\d+"
NO_DUPLICATES = DuplicatePairs([], {})


def make_grouped_names(group_sizes):
    names = []
    for group_index, size in enumerate(group_sizes):
        names += [f"g{group_index}_{index}" for index in range(size)]
    return names


def select_val_names(names, duplicate_pairs=NO_DUPLICATES, **options):
    _, val_names = split_train_val(names, duplicate_pairs, **options)
    return val_names


def assert_folds_partition_groups(folds, names, get_group):
    """Assert that each name is in exactly one fold, together with the rest of its group."""
    assert sorted(name for fold in folds for name in fold) == sorted(names)
    assert sum(len(set(map(get_group, fold))) for fold in folds) == len(set(map(get_group, names)))


@pytest.mark.parametrize("seed", range(30))
def test_folds_are_balanced_for_any_group_sizes(seed):
    generator = random.Random(seed)
    max_size = generator.choice((1, 3, 10, 40))
    sizes = [generator.randint(1, max_size) for _ in range(generator.randint(5, 40))]
    sizes += [1] * generator.choice((0, 100))
    names = make_grouped_names(sizes)
    pairs = [(index - 1, index) for index, name in enumerate(names) if not name.endswith("_0")]
    duplicate_pairs = DuplicatePairs(pairs, {})
    folds = [
        select_val_names(names, duplicate_pairs, fold=(number, 5), seed=seed)
        for number in range(1, 6)
    ]
    assert_folds_partition_groups(folds, names, lambda name: name.split("_")[0])

    target_size = len(names) / 5
    granularity = max(sizes)
    if sizes.count(1) >= 100 and max(sizes) < target_size:
        granularity = 1  # there are enough single images to fill every fold
    default_fold = select_val_names(names, duplicate_pairs, seed=seed)
    for fold in (*folds, default_fold):
        assert abs(len(fold) - target_size) <= target_size / 4 + granularity


def test_folds_keep_groups_together_and_depend_on_the_seed():
    names = [f"patient{index % 7}/scan{index}" for index in range(30)]
    group = r"patient\d"
    folds = [select_val_names(names, fold=(number, 3), group=group) for number in (1, 2, 3)]
    assert_folds_partition_groups(folds, names, os.path.dirname)
    assert select_val_names(names, fold=(1, 3), group=group, seed=2) != folds[0]


@pytest.mark.parametrize("seed", range(10))
def test_group_of_half_the_images_is_not_held_out(seed):
    names = make_grouped_names([53] + [1] * 47)
    assert 15 <= len(select_val_names(names, group=GROUP_PATTERN, seed=seed)) <= 25


def test_previous_split_is_kept_even_if_unbalanced():
    names = make_grouped_names([53] + [1] * 47)
    previous_splits = {name: name.startswith("g0_") for name in names}
    val_names = select_val_names(names, group=GROUP_PATTERN, previous_splits=previous_splits)
    assert val_names == names[:53]


def test_image_keeps_its_split_when_others_are_added():
    names = [f"scan{index}" for index in range(200)]
    val_names = select_val_names(names)
    assert 25 < len(val_names) < 55
    for count in (20, 50, 120):
        expected = [name for name in names[:count] if name in val_names]
        assert select_val_names(names[:count]) == expected


@pytest.mark.parametrize("count", range(2, 10))
def test_previous_split_of_a_small_dataset_is_kept_when_images_are_added(count):
    """A small dataset is split by rank and not by hash, so only `previous_splits` can keep it."""
    names = [f"scan{index}" for index in range(200)]
    previous_val_names = select_val_names(names[:count])
    assert len(previous_val_names) == 1
    previous_splits = {name: name in previous_val_names for name in names[:count]}
    val_names = select_val_names(names, previous_splits=previous_splits)
    assert [name for name in val_names if name in previous_splits] == previous_val_names


def make_texture(seed, size=64, value_range=(60, 140)):
    """Return a smooth random `[size, size, 3]` image."""
    coarse = np.random.default_rng(seed).integers(*value_range, (12, 12, 3), np.uint8)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)


def test_transformed_copies_stay_in_one_split():
    source_indices = {}
    paths = []
    for index in range(15):
        image = make_texture(index, 128, (30, 200))
        copies = {
            f"{index}.png": image,
            f"resized{index}.jpg": cv2.resize(image, (100, 100)),
            f"brighter{index}.png": (255 * (image / 255) ** 0.7).astype(np.uint8),
            f"flipped{index}.jpg": image[:, ::-1],
            f"r{index}_jpg.rf.0a1b.jpg": image,
            f"r{index}_jpg.rf.9f8e.jpg": image[20:, :90],  # only Roboflow's name identifies it
        }
        for file_name, pixels in copies.items():
            paths.append(str(save_image(pixels, Path(file_name))))
            source_indices[Path(file_name).stem] = index
    names = list(source_indices)
    duplicate_pairs = find_duplicates(names, paths)
    for first, second in duplicate_pairs.pairs:
        assert source_indices[names[first]] == source_indices[names[second]]
    splits = split_train_val(names, duplicate_pairs)
    assert_folds_partition_groups(splits, names, source_indices.get)


def test_copies_with_other_exposure_and_shading_are_found():
    shading = np.linspace(0.6, 1.3, 64)[:, None, None] ** 2 * np.linspace(0.4, 1.2, 64)[:, None]
    paths = []
    for seed in range(10):
        for index, gain in enumerate((1, 2.2, shading)):
            pixels = (make_texture(seed) * gain).clip(0, 255).astype(np.uint8)
            paths.append(str(save_image(pixels, Path(f"{seed}_{index}.jpg"))))
    pairs = set(find_duplicates(paths, paths).pairs)
    assert all(first // 3 == second // 3 for first, second in pairs)
    for original in range(0, len(paths), 3):
        assert (original, original + 1) in pairs
        assert (original, original + 2) in pairs


def test_copy_is_found_beyond_max_predecessors(monkeypatch):
    monkeypatch.setattr(duplicates, "MAX_PREDECESSORS", 2)
    hashes = np.random.default_rng(0).integers(0, 256, (10, 2, 8, 32), np.uint8)
    hashes[9] = hashes[1]
    assert duplicates.find_similar_pairs(hashes) == [(1, 9)]


def test_equal_masks_indicate_copies_unless_blank_or_a_template():
    masks = [np.eye(8)] * 2 + [np.zeros((8, 8))] * 2 + [np.tri(8)] * 5
    paths = []
    for index, mask in enumerate(masks):
        paths.append(str(save_image(mask.astype(np.uint8), Path(f"{index}.png"))))
    assert duplicates.find_equal_label_pairs(paths, {}) == [(0, 1)]


def test_no_training_tile_overlaps_a_validation_tile():
    """Tiles of 640 m at a stride of 480 m overlap exactly their eight neighbors."""
    positions = {f"{row}_{column}": (row, column) for row in range(3) for column in range(10)}
    for seed, (name, (row, column)) in enumerate(positions.items()):
        transform = Affine(10, 0, 320_000 + 480 * column, 0, -10, 2_790_000 - 480 * row)
        write_tiff(f"{name}.tif", make_texture(seed, 64, (30, 200))[..., 0], transform=transform)
    names = list(positions)
    duplicate_pairs = find_duplicates(names, [f"{name}.tif" for name in names])
    train_names, val_names = split_train_val(names, duplicate_pairs)
    assert len(val_names) == 6
    assert len(train_names) >= 18
    for train_name in train_names:
        for val_name in val_names:
            assert np.abs(np.subtract(positions[train_name], positions[val_name])).max() > 1


def write_samples(root, indices):
    for index in indices:
        image = make_texture(index)
        save_image(image, Path(root, "images", f"{index}.png"))
        save_image((image[..., 0] > 100).astype(np.uint8), Path(root, "masks", f"{index}.png"))


def write_random_weights(path):
    network = build_perturbed_network(MICRO_ARCH, patch_size=16, max_cores=8)
    torch.save(network.state_dict(), path)


def read_names(path):
    return set(Path(path).read_text().split())


def read_training_record(path):
    return set(torch.load(path)["meta"]["dataset_meta"][RECORD_KEY])


@pytest.fixture
def fit_flags(monkeypatch):
    """Return the flags for a one-step fit of a tiny model."""
    monkeypatch.setattr(defaults, "CPU_DEFAULTS", defaults.CPU_DEFAULTS._replace(crop=32, batch=2))
    write_random_weights("micro.pth")
    return ["--max-iters", 1, "--pretrained", "micro.pth"]


@one_stack
def test_images_that_trained_the_pretrained_model_are_not_held_out(fit_flags):
    write_samples("data", range(10))
    run_command("fit", "data", *fit_flags, "--work-dir", "first", "--fold", "1/5")
    shutil.copy("first/model.pth", "copy.pth")
    legacy_checkpoint = torch.load("copy.pth")
    del legacy_checkpoint["meta"]["dataset_meta"][RECORD_KEY]  # as release 0.4 wrote it
    torch.save(legacy_checkpoint, "legacy.pth")

    command = ["fit", "data", *fit_flags, "--work-dir", "second", "--pretrained"]
    for weights in ("copy.pth", "legacy.pth", "first/iter_1.pth"):
        assert "already trained" in run_failing_command(*command, weights, "--fold", "2/5")
    run_command(*command, "copy.pth", "--fold", "1/5", "--plan-only")
    assert read_names("second/val.txt") == read_names("first/val.txt")

    write_samples("data", range(10, 14))
    for path in list(Path("data").glob("*/*.png")):
        path.rename(path.with_name(f"renamed_{path.name}"))
    run_command(*command, "copy.pth")
    trained_names = {f"renamed_{name}" for name in read_names("first/train.txt")}
    assert read_names("second/val.txt").isdisjoint(trained_names)
    assert read_training_record("copy.pth") < read_training_record("second/model.pth")


@one_stack
def test_cells_that_trained_the_pretrained_model_are_not_held_out(fit_flags):
    write_samples("data", [0])
    command = ["fit", "data", *fit_flags]
    run_command(*command, "--work-dir", "first")
    message = run_failing_command(*command, "--pretrained", "first/model.pth", "--fold", "2/5")
    assert "already trained" in message


@one_stack
@pytest.mark.parametrize("is_legacy_plan", [False, True])
def test_replacing_the_pretrained_file_replans_with_the_same_split(fit_flags, is_legacy_plan):
    write_samples("data", range(10))
    command = ["fit", "data", *fit_flags, "--work-dir", "w", "--plan-only"]
    run_command(*command)
    expected_names = read_names("w/val.txt")
    if is_legacy_plan:
        plan_text, count = re.subn(r"(?m)^weights_digest.*", "", Path("w/plan.py").read_text())
        assert count == 1
        Path("w/plan.py").write_text(plan_text)
    else:
        os.utime("micro.pth")  # only a change of content counts
    assert "Following" in run_command(*command)

    write_random_weights("micro.pth")
    assert "Following" not in run_command(*command)
    assert len(list(Path("w").glob("earlier_*/plan.py"))) == 1
    assert read_names("w/val.txt") == expected_names
