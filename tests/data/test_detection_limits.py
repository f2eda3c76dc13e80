"""The custom-data detectors predict and score every object, and warn when a limit is reached."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from detection_data import (
    CASES,
    TINY_DETECTOR,
    TRAIN_FILE,
    VAL_FILE,
    copy_case,
    edit_json,
    resolve_config,
    run_logged,
    score_ground_truth,
)
from support import read_json, run_command, run_failing_command

import mmveca
from mmveca.data.sets import object_limits

LIMIT_WARNING = "A prediction reached the limit model.test_cfg.rcnn.max_per_img="
NEGATIVE_SCORE = re.compile(r"[ =]-1\.0")


def get_limits(cfg):
    test_cfg = cfg.model.test_cfg
    return test_cfg.rcnn.max_per_img, test_cfg.rpn.max_per_img, test_cfg.rpn.nms_pre


def test_limits_are_derived_from_the_maximum_object_count():
    copy_case("crowded")
    cfg = resolve_config(config="faster_rcnn_veca_b_custom")
    assert get_limits(cfg) == (300, 1200, 3000)
    assert cfg.model.train_cfg.rpn_proposal.max_per_img == 1200
    assert cfg.model.train_cfg.rpn_proposal.nms_pre == 3000
    assert get_limits(resolve_config({"model.test_cfg.rcnn.max_per_img": 500})) == (500, 2000, 5000)
    assert get_limits(resolve_config({"model.test_cfg.rpn.nms_pre": 7})) == (300, 1200, 7)
    leaderboard_cfg = resolve_config({"class_names": cfg.class_names}, "mask_rcnn_veca_b_coco")
    assert get_limits(leaderboard_cfg) == (100, 1000, 1000)
    assert "proposal_nums" not in leaderboard_cfg.val_evaluator


def test_limits_are_derived_from_yolo_labels_with_mmdets_defaults_as_minimum():
    root = copy_case("repeated_rows")
    assert get_limits(resolve_config()) == (100, 1000, 1000)
    rows = [f"0 {(index + 1) / 500} 0.5 0.01 0.01" for index in range(400)]
    (root / "labels/train/train1.txt").write_text("\n".join(rows))
    assert get_limits(resolve_config()) == (600, 2400, 6000)


@pytest.mark.parametrize("proposal_nums", [None, [300, 500, 1000], [2000]])
def test_perfect_predictions_of_a_crowded_image_score_one(proposal_nums):
    copy_case("crowded")
    with edit_json(VAL_FILE) as content:
        for annotation in content["annotations"]:
            annotation["category_id"] = content["categories"][0]["id"]
    options = {}
    if proposal_nums is not None:
        options["val_evaluator.proposal_nums"] = proposal_nums
    assert score_ground_truth(resolve_config(options))["coco/bbox_mAP"] == 1


def test_evaluator_warns_of_its_limit_and_the_advice_removes_it(monkeypatch):
    copy_case("crowded")
    with edit_json(VAL_FILE) as content:
        annotation = content["annotations"][0]
        boxes = [[5 * (index % 40), 5 * (index // 40), 4, 4] for index in range(1200)]
        content["annotations"] = [dict(annotation, bbox=box, segmentation=None) for box in boxes]
    warnings = []
    monkeypatch.setattr("mmveca.data.sets.coco_metric.warn_once", warnings.append)
    config = "faster_rcnn_veca_b_custom"
    cfg = resolve_config({"val_evaluator.proposal_nums": [100, 300, 1000]}, config)
    assert score_ground_truth(cfg)["coco/bbox_mAP"] < 0.1
    assert "val_evaluator.proposal_nums=None" in warnings.pop()
    cfg = resolve_config({"val_evaluator.proposal_nums": None}, config)
    assert score_ground_truth(cfg)["coco/bbox_mAP"] == 1
    assert warnings == []


@pytest.fixture(scope="module")
def crowded_run(tmp_path_factory):
    """Train for one step on the crowded case, and return the checkpoint and the console output."""
    work_dir = tmp_path_factory.mktemp("crowded")
    flags = ["--data-root", CASES / "crowded", "--pretrained", "none", "--work-dir", work_dir]
    log = run_command("train", TINY_DETECTOR, *flags, "--max-iters", 1)
    return work_dir / "iter_1.pth", log


def test_checkpoint_keeps_its_limits_without_the_training_data(crowded_run):
    checkpoint, log = crowded_run
    assert f"{LIMIT_WARNING}300" in log
    assert get_limits(mmveca.Predictor(TINY_DETECTOR, checkpoint).cfg) == (300, 1200, 3000)
    output = run_logged(
        "infer", checkpoint, CASES / "crowded/val2017", "--out-dir", "out", "--min-score", 0
    )
    assert len(read_json("out/results.json")["results"][0]["objects"]) == 300
    assert f"{LIMIT_WARNING}300" in output


@pytest.mark.parametrize("flags", [[], ["--native"]])
def test_limit_is_reported_only_if_it_truncates_objects_above_min_score(crowded_run, flags):
    command = ["infer", crowded_run[0], CASES / "crowded/val2017", *flags]
    options = ["--cfg-options", "model.test_cfg.rcnn.max_per_img=5", "model.test_cfg.rpn.nms_pre=9"]
    log = run_logged(*command, "--out-dir", "a", "--min-score", 0, *options)
    assert f"{LIMIT_WARNING}5," in log
    log = run_logged(*command, "--out-dir", "b", "--min-score", 0.99, *options)
    assert LIMIT_WARNING not in log


def test_unused_queries_do_not_count_towards_a_limit(monkeypatch):
    warnings = []
    monkeypatch.setattr(object_limits, "warn_once", warnings.append)
    object_limits.warn_if_limit_reached(dict(max_per_image=2), torch.tensor([0.9, 0.001]))
    assert warnings == []
    object_limits.warn_if_limit_reached(dict(max_per_image=2), torch.tensor([0.9, 0.8]))
    assert "model.test_cfg.max_per_image=2" in warnings[0]


def test_undefined_scores_are_omitted_from_the_log(crowded_run):
    checkpoint, console = crowded_run
    log = next(checkpoint.parent.glob("*/*.log")).read_text()
    assert "coco/segm_mAP_s: " in console
    assert "mAP_l" not in console  # the data has no large objects
    assert not NEGATIVE_SCORE.search(log[log.index("Data: ") :])


def test_stock_evaluator_config_omits_undefined_scores():
    copy_case("crowded")
    stock = dict(type="CocoMetric", ann_file=str(VAL_FILE), proposal_nums=[300, 500, 1000])
    stock["with_f1"] = False  # The own-data config adds scores that mmdet does not have.
    scores = score_ground_truth(resolve_config({"val_evaluator": stock}))
    assert scores["coco/bbox_mAP"] == 1
    assert set(scores.values()) == {1}


@pytest.mark.parametrize("missing_keys", [[], ["annotations"], ["annotations", "categories"]])
def test_test_set_without_annotations_is_rejected(crowded_run, missing_keys):
    copy_case("crowded")
    TRAIN_FILE.unlink()
    with edit_json(VAL_FILE) as content:
        content["annotations"] = []
        for key in missing_keys:
            del content[key]
    command = ["test", TINY_DETECTOR, crowded_run[0], "--data-root", "data"]
    message = run_failing_command(*command)
    assert str(VAL_FILE) in message
    assert "mmveca infer" in message


def test_test_set_without_annotations_is_predicted_with_format_only(crowded_run):
    copy_case("crowded")
    TRAIN_FILE.unlink()
    with edit_json(VAL_FILE) as content:
        del content["annotations"]
        del content["categories"]
    command = ["test", TINY_DETECTOR, crowded_run[0], "--data-root", "data"]
    options = ["test_evaluator.format_only=True", "test_evaluator.outfile_prefix=out/result"]
    run_command(*command, "--cfg-options", *options, "model.test_cfg.rcnn.max_per_img=3")
    assert len(read_json("out/result.segm.json")) == 3


def test_yolo_split_without_labels_is_rejected():
    root = copy_case("repeated_rows")
    shutil.rmtree(root / "labels/val")
    assert "mmveca infer" in run_failing_command("check_data", TINY_DETECTOR, "--data-root", root)
    Path(root, "labels/val").mkdir()
    with pytest.raises(ValueError, match="mmveca infer"):
        score_ground_truth(resolve_config())
