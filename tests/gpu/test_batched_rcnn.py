"""The batched Mask R-CNN and its kernels on a real GPU."""

import warnings

import pytest
import torch
from rcnn_kernels import check_kernels
from rcnn_support import BATCHES, build_detector, check_losses, check_predictions, generate_batch

from mmveca.heads.rcnn.device import can_use_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("experimental")]


@pytest.fixture
def detector(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # it defaults to TF32
    return build_detector().cuda()


def test_kernels_equal_their_definitions():
    assert can_use_kernels(torch.zeros(1, device="cuda"))
    check_kernels("cuda", [torch.bfloat16], box_count=2000, channel_count=256, mask_size=28)


@pytest.mark.parametrize("name", ["mixed_sizes", "one_empty_image", "only_empty_images", "ties"])
def test_assignments_losses_and_gradients_equal_mmdets(detector, name):
    # A mask target whose bin is exactly half covered depends on the order of summation.
    check_losses(detector, generate_batch(*BATCHES[name]), mask_tolerance=2e-2)


def test_predictions_equal_mmdets(detector):
    detections = check_predictions(detector, generate_batch(*BATCHES["mixed_sizes"]))
    assert all(image.masks.any() for image in detections)


@pytest.mark.parametrize(("batch_size", "expected_count"), [(2, 0), (16, 1)])
def test_a_bf16_step_synchronises_at_most_once(batch_size, expected_count):
    detector = build_detector({"train_cfg.rcnn.sampler.num": 512}).cuda()
    batch = generate_batch(*[(64, 96, index) for index in range(batch_size)])
    data = detector.data_preprocessor(batch, training=True)

    def run_step():
        with torch.autocast("cuda", torch.bfloat16):
            losses = detector(**data, mode="loss")
        detector.parse_losses(losses)[0].backward()

    run_step()
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run_step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    messages = [
        str(record) for record in records if "called a synchronizing" in str(record.message)
    ]
    assert len(messages) == expected_count, messages
    assert all(parameter.grad.isfinite().all() for parameter in detector.neck.parameters())


def test_2000_objects_need_little_memory(detector):
    data = detector.data_preprocessor(generate_batch((800, 1333, 2000)), training=True)
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    loss, _ = detector.parse_losses(detector(**data, mode="loss"))
    loss.backward()
    assert loss.isfinite()
    assert torch.cuda.max_memory_allocated() - baseline < 2**30  # one IoU matrix takes 2 GiB
