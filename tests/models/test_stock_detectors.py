"""mmdet's detectors other than Mask R-CNN, on the VECA backbone."""

import pytest
import torch
from detectors import (
    DETECTOR_NAMES,
    check_detector,
    load_example_config,
    write_small_detector_config,
)
from support import one_stack, run_command, run_failing_command
from torch.testing import assert_close

from mmveca.compat import for_mmcv

MISMATCHED_NECK_OPTIONS = {"model.neck.scales": (4, 2, 1, 0.5), "model.neck.num_outs": 5}
MISMATCHED_STRIDES = "4, 8, 16, 32, 64"


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_documented_detector_trains_and_predicts(name):
    check_detector(name)


@one_stack
@pytest.mark.parametrize(("name", "level_count"), [("retinanet", 5), ("dino", 4)])
def test_training_rejects_mismatched_strides_and_suggests_a_neck(name, level_count):
    config = write_small_detector_config(load_example_config(name, **MISMATCHED_NECK_OPTIONS))
    message = run_failing_command("train", config, "--max-iters", 1)
    assert MISMATCHED_STRIDES in message
    assert f"scales=[2, 1, 0.5], num_outs={level_count}" in message


def test_checkpoint_trained_with_mismatched_strides_is_scored_with_a_warning(monkeypatch):
    cfg = load_example_config("retinanet", **MISMATCHED_NECK_OPTIONS)
    config = write_small_detector_config(cfg)
    with monkeypatch.context() as patch:
        # Earlier releases did not check the strides.
        patch.setattr("mmveca.engine.preflight.check_feature_strides", lambda _: None)
        run_command("train", config, "--max-iters", 1, "--work-dir", "run")
    log = run_command("test", config, "run/iter_1.pth")
    assert MISMATCHED_STRIDES in log
    assert "coco/bbox_mAP" in log


@pytest.mark.skipif(not for_mmcv.uses_fallback_ops(), reason="the compiled op needs CUDA")
def test_fallback_for_the_cuda_focal_loss_equals_the_cpu_loss():
    from mmdet.models.losses import focal_loss

    logits = torch.randn(9, 4, requires_grad=True)
    labels = torch.arange(9) % 5
    expected = focal_loss.FocalLoss(alpha=0.3)(logits, labels)
    actual = focal_loss.sigmoid_focal_loss(logits, labels, alpha=0.3)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(3 * actual, logits), torch.autograd.grad(3 * expected, logits))
