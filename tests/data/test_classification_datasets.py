"""The datasets of image directories, for classification and for distillation."""

import shutil
from pathlib import Path

import pytest
from support import (
    run_command,
    run_failing_command,
    write_classification_dataset,
    write_small_config,
)

from mmveca.data.sets.classification import CheckedImageFolder, CheckedImageNet, UnlabelledImages

ROOT = Path("data/imagenet")
CHECK_DATA = ("check_data", "veca_b_custom", "--data-root", ROOT)


@pytest.fixture(autouse=True)
def classification_dataset(seed_and_change_directory):
    write_classification_dataset(ROOT)


def list_stems_and_labels(dataset):
    samples = map(dataset.get_data_info, range(len(dataset)))
    return [(Path(sample["img_path"]).stem, sample["gt_label"]) for sample in samples]


def list_unlabeled_paths(root, split):
    dataset = UnlabelledImages(str(root), split)
    return {dataset.get_data_info(index)["img_path"] for index in range(len(dataset))}


def flatten_val_directory():
    for directory in list((ROOT / "val").iterdir()):
        (directory / "0.jpg").rename(ROOT / "val" / f"an {directory.name}.JPEG")
        directory.rmdir()


def test_hidden_and_system_files_are_ignored():
    expected = list_stems_and_labels(CheckedImageNet(str(ROOT), "train"))
    shutil.copytree(ROOT / "train" / "ant", ROOT / "train" / ".ipynb_checkpoints")
    for name in (".DS_Store", "ant/._0.jpg", "bee/Thumbs.db"):
        (ROOT / "train" / name).touch()
    assert list_stems_and_labels(CheckedImageNet(str(ROOT), "train")) == expected
    assert [label for _, label in expected] == [0] * 4 + [1] * 4 + [2] * 4


def test_class_missing_from_val_does_not_shift_labels():
    shutil.rmtree(ROOT / "val" / "ant")
    dataset = CheckedImageFolder(str(ROOT), "val", metainfo=dict(classes=("ant", "bee", "cat")))
    assert list_stems_and_labels(dataset) == [("0", 1), ("0", 2)]
    assert "differ in their classes (ant)" in run_failing_command("check_data", "veca_b_in1k")


def test_flat_val_directory_requires_a_label_file():
    flatten_val_directory()
    message = run_failing_command("train", write_small_config("veca_b_in1k", Path("small")))
    assert str(ROOT / "val") in message
    assert "no labels" in message
    assert "meta/val.txt" in message

    label_file = ROOT / "meta" / "val.txt"
    label_file.parent.mkdir()
    label_file.write_text("an ant.JPEG 0\n\nan cat.JPEG\t2\n", "utf-8-sig", newline="\r\n")
    dataset = CheckedImageNet(str(ROOT), "val")
    assert list_stems_and_labels(dataset) == [("an ant", 0), ("an cat", 2)]
    assert "Every file is valid" in run_command(*CHECK_DATA)

    label_file.write_text("an ant.JPEG 3")
    assert "a label below 3" in run_failing_command(*CHECK_DATA)


def test_unlabeled_images_use_existing_splits():
    assert len(list_unlabeled_paths(ROOT, "train")) == 12
    assert len(list_unlabeled_paths(ROOT, "val")) == 3


def test_unlabeled_images_without_splits_hold_out_a_validation_set():
    train_paths = list_unlabeled_paths(ROOT / "train", "train")
    val_paths = list_unlabeled_paths(ROOT / "train", "val")
    assert len(train_paths) == 11
    assert len(val_paths) == 1
    assert train_paths.isdisjoint(val_paths)
