"""Discovery of a dataset's layout, splits and class lists, on exports of labeling tools."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import STORED_FILES, run_command, run_failing_command, save_image

import mmveca
from mmveca.data.labels.class_lists import find_class_list
from mmveca.data.pixels.listing import MissingDataError
from mmveca.data.sets.annotation_sources import get_annotation_source, read_source
from mmveca.data.sets.discovery import apply_detected_layout, find_split
from mmveca.data.sets.pairing import suggest_other_label_formats
from mmveca.errors import DataError

EXPORTS = STORED_FILES / "cases/exports"
PLAN_FLAGS = ["--plan-only", "--max-iters", 2, "--pretrained", "none", "--work-dir", "w"]
ROOF_AND_POND_PIXELS = dict(roof=6 * 720, pond=6 * 384)


def plan_fit(root, *flags):
    """Plan a fit, and return the pixel counts by class, the training and the validation names."""
    log = run_command("fit", root, *PLAN_FLAGS, *flags)
    plan = mmveca.load_config("w/plan.py")
    assert all(f"{count:,}" in log for count in plan.class_pixels)
    assert Image.open("w/labels.jpg").width >= 320
    pixel_counts = dict(zip(plan.class_names, plan.class_pixels, strict=True))
    train_names = Path("w/train.txt").read_text().split()
    val_names = Path("w/val.txt").read_text().split()
    return pixel_counts, train_names, val_names


@pytest.mark.parametrize(
    ("case", "expected_pixels", "class_count", "split_sizes", "listed_val_names"),
    [
        ("jpeg_noise_png", dict(foreground=6 * 720), 2, (5, 1), None),
        ("sparse_ids_void", dict(roof=4002, pond=2070), 3, (5, 1), None),
        ("voc", {"class 1": 4002}, 3, (4, 2), ["im4", "im5"]),
        ("cvat_masks", ROOF_AND_POND_PIXELS, 3, (5, 1), None),
        ("roboflow_masks", ROOF_AND_POND_PIXELS, 3, (4, 2), None),
        ("buried_class", dict(pond=6 * 96), 3, (5, 1), None),
        ("yolo_lists", dict(roof=5 * 720), 3, (3, 2), ["im0", "im1"]),
        ("yolo_empty_val", ROOF_AND_POND_PIXELS, 3, (5, 1), None),
    ],
)
def test_export_is_read_without_options(
    case, expected_pixels, class_count, split_sizes, listed_val_names
):
    pixel_counts, train_names, val_names = plan_fit(EXPORTS / case)
    assert pixel_counts.items() >= expected_pixels.items()
    assert len(pixel_counts) == class_count
    assert (len(train_names), len(val_names)) == split_sizes
    assert set(train_names).isdisjoint(val_names)
    if listed_val_names is not None:
        assert val_names == listed_val_names


@pytest.mark.parametrize(
    ("case", "message"),
    [("mask_per_class", "seg_map_suffix=_class_pond.png"), ("yolo_pose", "poses")],
)
def test_export_that_would_be_misread_is_rejected(case, message):
    assert message in run_failing_command("fit", EXPORTS / case, "--task", "semantic", *PLAN_FLAGS)


def read_detection_split(root, split):
    ann_file = f"annotations/instances_{split}2017.json"
    dataset = dict(type="CheckedCocoDataset", data_root=str(root), ann_file=ann_file)
    apply_detected_layout(dataset)
    return read_source(**get_annotation_source(dataset))


def test_detection_split_follows_the_image_lists():
    images = read_detection_split(EXPORTS / "yolo_lists", "val")["images"]
    assert [image["file_name"] for image in images] == ["im0.jpg", "im1.jpg"]


def test_yolo_pose_is_read_as_a_box():
    annotation = read_detection_split(EXPORTS / "yolo_pose", "train")["annotations"][0]
    assert annotation["bbox"] == pytest.approx([6, 8, 30, 24])
    assert "segmentation" not in annotation


@pytest.mark.parametrize("delimiter", ",;\t")
def test_class_table_accepts_spreadsheet_delimiters(delimiter):
    text = "Pixel Value,Class\r\n0,sea\r\n,\r\n2,pond"
    Path("_classes.csv").write_text(text.replace(",", delimiter))
    assert find_class_list(".", ".").names == {0: "sea", 2: "pond"}


def test_blank_line_in_a_class_list_keeps_its_index():
    root = shutil.copytree(EXPORTS / "yolo_empty_val", Path("data"))
    (root / "classes.txt").write_text("roof\n\npond\n")
    assert "blank line" in run_failing_command("fit", root, *PLAN_FLAGS)
    for path in root.glob("labels/*/*.txt"):
        path.write_text(f"\n{path.read_text()}".replace("\n1 ", "\n2 "))
    pixel_counts, _, _ = plan_fit(root)
    assert pixel_counts.items() >= ROOF_AND_POND_PIXELS.items()


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern", "train_name", "val_name"),
    [
        ("{}_Images/{}.jpg", "{}_Masks/{}_mask.png", "Train", "VAL"),
        ("img_dir/{}/{}.jpg", "ann/labels_{}/{}.png", "train2", "val2"),
        ("{}/{}_sat.jpg", "{}/{}_mask.png", "TrainSet", "my_validation"),
        ("{}/{}.png", "{}annot/{}.png", "train", "val"),
    ],
)
def test_directory_that_contains_the_split_name_is_found(
    image_pattern, mask_pattern, train_name, val_name
):
    for split_name, sample_name in ((train_name, "a"), (train_name, "b"), (val_name, "c")):
        for pattern in (image_pattern, mask_pattern):
            path = Path("data", pattern.format(split_name, sample_name))
            save_image(np.eye(8, dtype=np.uint8), path)
    assert list(find_split("data", "train", {}).images) == ["a", "b"]
    val_split = find_split("data", "val", {})
    assert list(val_split.images) == ["c"]
    assert val_split.labels["c"] == str(Path("data", mask_pattern.format(val_name, "c")))


def test_flags_select_directories_with_arbitrary_names():
    for source, train_name, val_name in (("images", "x", "xx"), ("masks", "y", "yy")):
        directory = shutil.copytree(EXPORTS / "jpeg_noise_png" / source, Path("data", train_name))
        Path("data", val_name).mkdir()
        shutil.move(next(directory.glob("im3.*")), Path("data", val_name))
    assert "--images photos --labels masks" in run_failing_command("fit", "data", *PLAN_FLAGS)
    flags = ["--images", "x", "--labels", "y", "--val-images", "xx", "--val-labels", "yy"]
    _, _, val_names = plan_fit("data", *flags)
    assert val_names == ["im3"]


def test_other_label_formats_are_suggested_only_for_missing_data():
    save_image(np.eye(8, dtype=np.uint8), Path("data/images/a.jpg"))
    Path("data/labels").mkdir()
    Path("data/labels/a.xml").touch()
    with pytest.raises(DataError, match=r"holds 1 \.xml file\(s\).*Pascal VOC"):
        find_split("data", "train", {})
    with pytest.raises(DataError, match="Pascal VOC"), suggest_other_label_formats("data", []):
        raise MissingDataError("Any message.")
    with (
        pytest.raises(DataError, match=r"^A key does not exist\.$"),
        suggest_other_label_formats("data", []),
    ):
        raise DataError("A key does not exist.")
