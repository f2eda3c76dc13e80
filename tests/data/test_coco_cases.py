"""COCO files as labeling tools write them. Every file that passes the check must be usable."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from detection_data import read_histogram_rows, run_logged
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.registry import DATASETS, DefaultScope
from pycocotools.mask import encode
from support import STORED_FILES, read_json, run_command, run_failing_command, write_small_config

from mmveca.data.labels.coco_segmentation import clean_segmentation
from mmveca.data.sets.detection import NameMatchedCoco
from mmveca.errors import DataError

CASES = STORED_FILES / "cases" / "coco"
CONFIG = "mask_rcnn_veca_b_custom"


def copy_case_to_both_splits(case):
    Path("data/custom/annotations").mkdir(parents=True, exist_ok=True)
    for split in ("train2017", "val2017"):
        shutil.copytree(CASES / "images", f"data/custom/{split}", dirs_exist_ok=True)
        shutil.copy(CASES / f"{case}.json", f"data/custom/annotations/instances_{split}.json")


def load_masks(path):
    """Return the masks that the dataset yields for training, and those that the metric scores."""
    dataset_config = dict(
        type="CheckedCocoDataset",
        ann_file=str(path),
        data_prefix=dict(img=str(CASES / "images")),
        metainfo=dict(classes=("red", "blue")),
        pipeline=[dict(type="LoadPhoto"), dict(type="LoadAnnotations", with_mask=True)],
    )
    training_masks = []
    with DefaultScope.overwrite_default_scope("mmdet"):
        dataset = DATASETS.build(dataset_config)
        for index in range(len(dataset)):
            training_masks.extend(dataset[index]["gt_masks"].masks)
    coco = NameMatchedCoco(str(path))
    scored_masks = [coco.annToMask(annotation) for annotation in coco.anns.values()]
    return training_masks, scored_masks


@pytest.mark.parametrize("case", ["flat_polygon", "point_pairs", "sliver", "unused_parent"])
def test_format_variant_gives_the_masks_and_classes_of_the_clean_file(case):
    np.testing.assert_equal(load_masks(CASES / f"{case}.json"), load_masks(CASES / "clean.json"))
    copy_case_to_both_splits(case)
    assert read_histogram_rows(CONFIG) == [["red", "2"], ["blue", "2"]] * 2


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("null_coordinate", "annotation 2 has a polygon"),
        ("rle_wrong_size", "annotation 2 has an RLE of size"),
        ("normalised_boxes", "fractions of the image"),
        ("all_crowd", "no objects to train on (4 objects marked iscrowd"),
        ("boxes_only", "faster_rcnn_veca_b_custom.py"),
    ],
)
def test_unusable_file_is_rejected(case, message):
    copy_case_to_both_splits(case)
    assert message in run_failing_command("check_data", CONFIG)


def test_dropped_polygons_are_counted_in_the_log():
    copy_case_to_both_splits("sliver")
    assert "1 polygons of fewer than three points" in run_logged("check_data", CONFIG)


def test_boxes_without_masks_train_a_box_detector(tmp_path):
    copy_case_to_both_splits("boxes_only")
    config = write_small_config("faster_rcnn_veca_b_custom", tmp_path)
    log = run_command("train", config, "--max-iters", 1)
    assert "loss_bbox: " in log
    assert "bbox_mAP: " in log
    assert "loss_mask" not in log


@given(st.lists(st.booleans(), min_size=35, max_size=35))
def test_every_rle_from_pycocotools_is_accepted(pixels):
    mask = np.reshape(pixels, (5, 7)).repeat(40, axis=0)
    rle = encode(np.asfortranarray(mask, np.uint8))
    rle["counts"] = rle["counts"].decode()
    assert clean_segmentation(rle, 200, 7) == (rle, 0)


SCALARS = st.sampled_from([0, 1, -5, 0.5, 30, 47.0, 1e12, float("nan"), None, "7"])
JSON_VALUES = st.recursive(SCALARS, lambda items: st.lists(items, max_size=8), max_leaves=12)
RLES = st.fixed_dictionaries(
    dict(size=st.just([48, 64]), counts=JSON_VALUES | st.text("01P`o", max_size=5))
)
FIELDS = ["bbox", "segmentation", "area", "iscrowd", "ignore", "category_id", "image_id"]
MUTATIONS = st.tuples(st.integers(0, 3), st.sampled_from(FIELDS), JSON_VALUES | RLES)


@settings(max_examples=60)
@given(st.lists(MUTATIONS, max_size=2))
def test_mutated_file_is_rejected_or_gives_consistent_masks(tmp_path_factory, mutations):
    content = read_json(CASES / "clean.json")
    for index, field, value in mutations:
        content["annotations"][index][field] = value
    path = tmp_path_factory.getbasetemp() / "mutated.json"
    path.write_text(json.dumps(content))
    try:
        training_masks, scored_masks = load_masks(path)
    except DataError:
        return
    assert {mask.tobytes() for mask in training_masks} <= {mask.tobytes() for mask in scored_masks}
    assert {mask.shape for mask in scored_masks} == {(48, 64)}


@pytest.mark.parametrize("height", [10**30, 1e308, 10**400], ids=["long", "float", "huge"])
def test_box_that_would_overflow_a_tensor_is_rejected(height):
    content = read_json(CASES / "clean.json")
    content["annotations"][0]["bbox"][3] = height
    Path("large.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match="has the bbox"):
        load_masks("large.json")
