"""Detection labels that are incomplete, repeated or contradictory."""

import io
import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from detection_data import (
    TINY_DETECTOR,
    TRAIN_FILE,
    VAL_FILE,
    build_dataset,
    copy_case,
    count_objects,
    edit_json,
    get_samples,
    resolve_config,
    run_logged,
    score_ground_truth,
)
from PIL import Image, ImageFilter
from support import run_command, run_failing_command, save_image

from mmveca.data.labels.class_lists import find_class_list
from mmveca.data.labels.coco import read_coco
from mmveca.data.labels.rle import encode_crop
from mmveca.data.sets.annotation_sources import read_source
from mmveca.errors import DataError

CHECK_DATA = ("check_data", TINY_DETECTOR, "--data-root", "data")
TRAIN = ("train", TINY_DETECTOR, "--data-root", "data", "--pretrained", "none")
LOW_LIMIT_OPTIONS = ("model.test_cfg.rcnn.max_per_img=3", "model.test_cfg.rpn.max_per_img=9")


def test_images_without_objects_train():
    copy_case("background_images")
    log = run_command(*TRAIN, "--max-iters", 3, "--cfg-options", *LOW_LIMIT_OPTIONS)
    assert "Data: 6 training" in log
    assert "4 of 6 images have no objects" in log


def test_filtered_images_are_counted():
    copy_case("background_images")
    option = "train_dataloader.dataset.filter_cfg.filter_empty_gt=True"
    assert "drops 4 of the 6 images" in run_logged(*CHECK_DATA, "--cfg-options", option)


# The expected cause, and the conversion from COCO's format that provokes it.
BOX_FORMATS = {
    "boxes are x1, y1, x2, y2": lambda x, y, w, h: [x, y, x + w, y + h],
    "boxes are center x": lambda x, y, w, h: [x + w / 2, y + h / 2, w, h],
    "boxes are y, x, height, width": lambda x, y, w, h: [y, x, h, w],
    "boxes are y1, x1, y2, x2": lambda x, y, w, h: [y, x, y + h, x + w],
    "contradict their segmentations": lambda x, y, w, h: [2 * x, 2 * y, 2 * w, 2 * h],
}


@pytest.mark.parametrize("use_rle", [False, True])
@pytest.mark.parametrize("cause", BOX_FORMATS)
def test_boxes_in_another_format_are_rejected(cause, use_rle):
    copy_case("background_images")
    with edit_json(TRAIN_FILE) as content:
        for annotation in content["annotations"]:
            x, y, width, height = annotation["bbox"]
            annotation["bbox"] = BOX_FORMATS[cause](x, y, width, height)
            if use_rle:
                annotation["segmentation"] = encode_crop(np.ones((height, width)), (x, y), 256, 256)
    with pytest.raises(DataError, match=cause):
        read_source(str(TRAIN_FILE))
    assert read_coco(TRAIN_FILE)["annotations"]  # semantic segmentation uses no boxes


def test_corner_boxes_are_rejected_until_they_are_converted():
    copy_case("corner_boxes")
    assert "x1, y1, x2, y2" in run_failing_command(*TRAIN, "--max-iters", 1)
    with edit_json(TRAIN_FILE) as content:
        for annotation in content["annotations"]:
            del annotation["segmentation"]
    with pytest.raises(DataError, match="would fit as x1, y1, x2, y2"):
        read_source(str(TRAIN_FILE))
    for path in (TRAIN_FILE, VAL_FILE):
        with edit_json(path) as content:
            for annotation in content["annotations"]:
                x1, y1, x2, y2 = annotation["bbox"]
                annotation["bbox"] = [x1, y1, x2 - x1, y2 - y1]
    assert score_ground_truth(resolve_config())["coco/bbox_mAP"] == 1


def test_loose_boxes_pass_and_a_contradicting_box_is_named():
    copy_case("background_images")
    with edit_json(TRAIN_FILE) as content:
        for annotation in content["annotations"]:
            annotation["bbox"] = np.add(annotation["bbox"], [-3, -1, 5, 4]).tolist()
    assert read_source(str(TRAIN_FILE))["dropped_counts"] == {}
    with edit_json(TRAIN_FILE) as content:
        content["annotations"][2].update(id=77, bbox=[0, 0, 250, 250])
    with pytest.raises(DataError, match="annotation 77 has the bbox"):
        read_source(str(TRAIN_FILE))


def test_real_coco_boxes_pass_the_check(sample_data_root):
    for path in (sample_data_root / "coco/annotations").glob("instances_*.json"):
        assert read_source(str(path))["annotations"] == read_coco(path)["annotations"]


def test_repeated_yolo_rows_count_once():
    copy_case("repeated_rows")
    cfg = resolve_config()
    assert count_objects(cfg) == count_objects(cfg, "val") == [5, 5]
    assert "10 repeated annotations" in run_logged(*CHECK_DATA)


def test_duplicate_annotations_need_equal_class_box_and_mask():
    copy_case("background_images")
    with edit_json(TRAIN_FILE) as content:
        original = dict(content["annotations"][0], category_id=1)
        duplicate = dict(original, id=99)
        other_class = dict(original, category_id=2)
        other_mask = dict(original, segmentation=[original["segmentation"][0][:6]])
        content["annotations"] = [original, duplicate, other_class, other_mask]
    content = read_source(str(TRAIN_FILE))
    assert len(content["annotations"]) == 3
    assert content["dropped_counts"] == {"repeated annotations": 1}


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("labels/val/classes.txt", "blue\nred\n"),
        ("labels/obj.names", "blue\nred\n"),
        ("classes.txt", "blue\nred\n"),
        ("a.yaml", "names: [blue, red]"),
    ],
)
def test_contradicting_class_lists_are_rejected_until_one_is_removed(path, text):
    root = copy_case("two_name_lists")
    (root / "labels/val/classes.txt").unlink()
    (root / path).write_text(text)
    message = run_failing_command(*CHECK_DATA)
    assert str(root / path) in message
    assert str(root / "data.yaml") in message
    (root / path).unlink()
    assert resolve_config().class_names == ["red", "blue"]


def test_longest_of_agreeing_class_lists_is_used():
    root = copy_case("two_name_lists")
    (root / "labels/val/classes.txt").write_text("red\r\n")
    assert find_class_list(root / "labels/val").names == {0: "red", 1: "blue"}


def compress_as_jpeg(mask):
    buffer = io.BytesIO()
    mask.save(buffer, "JPEG", quality=90)
    return Image.open(buffer)


BINARY_ENCODINGS = {
    "0/255": lambda mask: mask,
    "0/1": lambda mask: mask.point(lambda value: value // 255),
    "1 bit": lambda mask: mask.convert("1"),
    "16 bits": lambda mask: np.asarray(mask).astype(np.uint16) * 257,
    "white": lambda mask: mask.convert("RGB"),
    "red": lambda mask: np.asarray(mask)[..., None] * np.uint8([1, 0, 0]),
    "JPEG noise": compress_as_jpeg,
    "anti-aliased": lambda mask: mask.filter(ImageFilter.GaussianBlur(0.7)),
}


@pytest.mark.parametrize("encoding", BINARY_ENCODINGS)
def test_each_connected_region_of_a_binary_mask_is_an_object(encoding):
    root = copy_case("binary_masks")
    for path in root.glob("annotations/train/*.png"):
        save_image(BINARY_ENCODINGS[encoding](Image.open(path).convert("L")), path)
    content = read_source("data/annotations/train", photo_folder="data/images/train")
    assert [annotation["image_id"] for annotation in content["annotations"]] == [1] * 12 + [2] * 12


def test_disconnected_regions_with_one_id_are_one_object():
    root = copy_case("binary_masks")
    ids = np.zeros((256, 256), np.uint8)
    ids[:9, :9] = 1
    ids[20:29, :9] = 1
    save_image(ids, root / "annotations/val/val0.png")
    gray_levels = np.linspace(0, 255, 16).astype(np.uint8).repeat(16)
    ids[:] = np.where(gray_levels == 255, 254, gray_levels)
    ids[-9:, :9] = 255
    save_image(ids, root / "annotations/val/val1.png")
    cfg = resolve_config()
    assert count_objects(cfg) == [12, 12]
    assert count_objects(cfg, "val") == [1, 16]


def test_empty_training_label_directory_is_rejected():
    root = copy_case("binary_masks")
    for path in root.glob("annotations/train/*.png"):
        path.unlink()
    assert "annotations/train has no objects to train on" in run_failing_command(*CHECK_DATA)


def test_category_missing_from_validation_is_not_scored():
    copy_case("category_missing_from_val")
    assert "are not scored: green" in run_logged(*CHECK_DATA)
    cfg = resolve_config({"class_names": ["green", "blue", "red"], "val_evaluator.classwise": True})
    scores = score_ground_truth(cfg, extra_label=0)
    assert scores["coco/bbox_mAP"] == scores["coco/red_precision"] == 1
    assert "coco/green_precision" not in scores


def test_labels_beyond_the_datasets_classes_are_not_scored():
    copy_case("background_images")
    metainfo = dict(classes=("blue", "red"))
    options = {f"{split}_dataloader.dataset.metainfo": metainfo for split in ("train", "val")}
    cfg = resolve_config(options, "mask_rcnn_veca_b_coco")
    assert score_ground_truth(cfg, extra_label=79)["coco/bbox_mAP"] == 1


def test_nfd_file_names_are_resolved_with_one_listing_per_directory(monkeypatch):
    copy_case("background_images")
    names = [f"été/café {index}.png" for index in range(50)]
    Path("data/val2017", unicodedata.normalize("NFD", "été")).mkdir()
    for name in names:
        Path("data/val2017", unicodedata.normalize("NFD", name)).touch()
    with edit_json(VAL_FILE) as content:
        image = content["images"][0]
        content["images"] = [
            dict(image, id=index, file_name=name) for index, name in enumerate(names)
        ]
    cfg = resolve_config()
    directories = []
    list_directory = os.listdir

    def record_listing(path):
        directories.append(path)
        return list_directory(path)

    monkeypatch.setattr(os, "listdir", record_listing)
    samples = get_samples(build_dataset(cfg, "val"))
    assert len([path for path in directories if "val2017" in str(path)]) <= 2
    assert [os.path.isfile(sample["img_path"]) for sample in samples] == [True] * 50
