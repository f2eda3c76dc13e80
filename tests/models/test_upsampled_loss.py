"""The fused upsampling, cross-entropy and accuracy, compared with mmseg's loss."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import DefaultScope
from mmengine.structures import PixelData
from mmseg.models import FCNHead
from mmseg.structures import SegDataSample
from support import REPOSITORY_ROOT, require_torch, run_python
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mmveca.errors import OptionError
from mmveca.heads import upsampled_loss
from mmveca.heads.head_loss import can_fuse_loss, compute_head_loss

CLASS_WEIGHT = [0.5, 2.0, 1.0, 0.0, 3.0]
FUSED_OPTIONS = [
    {},
    dict(align_corners=True),
    dict(loss_decode=dict(type="CrossEntropyLoss", avg_non_ignore=True, loss_weight=0.4)),
    dict(loss_decode=[dict(type="CrossEntropyLoss", loss_name="loss_main")]),
    dict(loss_decode=dict(type="WeightedCrossEntropy", class_weight=CLASS_WEIGHT)),
    # mmseg's class weights work only where the ignored label is also a class.
    dict(ignore_index=1, loss_decode=dict(type="CrossEntropyLoss", class_weight=CLASS_WEIGHT)),
    dict(
        ignore_index=1,
        loss_decode=dict(type="CrossEntropyLoss", class_weight=CLASS_WEIGHT, avg_non_ignore=True),
    ),
]
side_lengths = st.integers(1, 9)


def build_head(num_classes=5, **options):
    with DefaultScope.overwrite_default_scope("mmseg"):
        head = FCNHead(
            1, in_channels=3, channels=8, num_classes=num_classes, dropout_ratio=0, **options
        )
    torch.nn.init.normal_(head.conv_seg.weight)
    return head


def create_samples(size, ignore_index=255, ignored_fraction=0.2):
    labels = torch.randint(5, (2, 1, *size))
    labels[torch.rand(labels.shape) < ignored_fraction] = ignore_index
    return [SegDataSample(gt_sem_seg=PixelData(data=label)) for label in labels]


def assert_equals_mmseg(head, features, samples):
    results = []
    for losses in (
        compute_head_loss(head, [features], samples, None),
        head.loss([features], samples, None),
    ):
        total = sum(value for name, value in losses.items() if "loss" in name)
        gradient = torch.autograd.grad(3 * total, features)[0]
        results.append(({name: value.mean() for name, value in losses.items()}, gradient))
    (actual_losses, actual_gradient), (expected_losses, expected_gradient) = results
    assert_close(actual_losses, expected_losses, atol=1e-6, rtol=1e-5, check_dtype=False)
    tolerance = 1e-5 * float(expected_gradient.abs().max())
    assert_close(actual_gradient, expected_gradient, atol=tolerance, rtol=0)


@pytest.mark.parametrize("options", FUSED_OPTIONS, ids=str)
@given(
    feature_size=st.tuples(side_lengths, side_lengths),
    label_size=st.tuples(st.integers(2, 40), st.integers(2, 40)),
    chunk_values=st.sampled_from([1, 700, 2**21]),
    ignored_fraction=st.sampled_from([0.0, 0.3, 1.0]),
)
def test_loss_accuracy_and_gradient_equal_mmseg(
    options, feature_size, label_size, chunk_values, ignored_fraction
):
    torch.manual_seed(0)
    head = build_head(**options).double()
    assert can_fuse_loss(head)
    features = torch.randn(2, 3, *feature_size).double().requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(upsampled_loss, "CPU_CHUNK_VALUES", chunk_values)
        samples = create_samples(label_size, head.ignore_index, ignored_fraction)
        assert_equals_mmseg(head, features, samples)


def test_fp32_loss_equals_mmseg_at_a_realistic_size():
    features = torch.randn(2, 3, 64, 48, requires_grad=True)
    assert_equals_mmseg(build_head(150), features, create_samples((256, 192)))


@pytest.mark.parametrize(
    "options",
    [
        dict(loss_decode=[dict(type="CrossEntropyLoss"), dict(type="BatchDiceLoss")]),
        dict(loss_decode=dict(type="CrossEntropyLoss", use_sigmoid=True)),
        dict(loss_decode=dict(type="CrossEntropyLoss", reduction="sum")),
        dict(sampler=dict(type="OHEMPixelSampler", thresh=0.1, min_kept=5)),
    ],
    ids=str,
)
def test_unsupported_losses_fall_back_to_mmseg(options):
    head = build_head(**options)
    assert not can_fuse_loss(head)
    assert_equals_mmseg(head, torch.randn(2, 3, 4, 4, requires_grad=True), create_samples((8, 8)))


def test_class_weights_work_with_ignored_pixels_and_a_wrong_count_is_rejected():
    features = [torch.randn(2, 3, 4, 4)]
    samples = create_samples((8, 8))
    losses = []
    for name in ("CrossEntropyLoss", "WeightedCrossEntropy"):
        torch.manual_seed(0)
        head = build_head(loss_decode=dict(type=name, class_weight=CLASS_WEIGHT))
        losses.append(compute_head_loss(head, features, samples, None)["loss_ce"])
    assert_close(losses[0], head.loss(features, samples, None)["loss_ce"])
    head = build_head(loss_decode=dict(type="CrossEntropyLoss", class_weight=[1, 2]))
    with pytest.raises(OptionError, match="Set class_weight to 5 values"):
        compute_head_loss(head, features, samples, None)


class MaxNumelRecorder(TorchDispatchMode):
    max_numel = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.numel())
        return result


def test_no_tensor_has_the_size_of_one_images_upsampled_logits():
    head = build_head(150)
    samples = create_samples((256, 256))
    with MaxNumelRecorder() as recorder:
        compute_head_loss(head, [torch.randn(2, 3, 64, 64)], samples, None)["loss_ce"].backward()
    assert 0 < recorder.max_numel < 150 * 256 * 256 / 4


@require_torch("2.9")
def test_kernel_matches_torch_in_the_triton_interpreter():
    pytest.importorskip("triton")
    run_python(REPOSITORY_ROOT / "tests" / "kernel_loss.py", env={"TRITON_INTERPRET": "1"})
