"""Mask R-CNN's Triton kernels, compared with their definitions in torch.

As a program, it runs them on the CPU if TRITON_INTERPRET is set, and else builds them for sm_90.
"""

import math
import os
from types import SimpleNamespace
from unittest import mock

import torch
from rcnn_support import TIED_BOXES, generate_batch
from torch.testing import assert_close

from mmveca.heads.rcnn import boxes as box_ops
from mmveca.heads.rcnn import device as kernel_selection
from mmveca.heads.rcnn.masks import compute_mask_targets, paste_masks
from mmveca.heads.rcnn.pooling import RoIPooler

POOLING_ERRORS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def run_both(compute, device):
    """Return `compute(device)` with the kernels, and `compute("cpu")` without them."""
    with mock.patch.object(kernel_selection, "can_use_kernels", return_value=True):
        actual = compute(device)
    return actual, compute("cpu")


def generate_boxes(*shape, extent):
    corners = torch.rand(*shape, 2, 2) * extent
    return corners.sort(dim=-2).values.flatten(-2)


def check_assignment(device):
    samples = generate_batch((64, 64, TIED_BOXES), (64, 64, 0), (64, 64, 9))["data_samples"]
    boxes = generate_boxes(3, 600, extent=32).round() * 2  # many ties, and some empty boxes
    is_valid = torch.rand(3, 600) < 0.9
    for thresholds, box_rows in (((0.7, 0.3, 0.3, True), 1), ((0.5, 0.5, 0.5, False), 3)):
        keys = "pos_iou_thr", "neg_iou_thr", "min_pos_iou", "match_low_quality"
        assigner = SimpleNamespace(**dict(zip(keys, thresholds, strict=True)))

        def assign(device, assigner=assigner, boxes=boxes[:box_rows]):
            truth = box_ops.pad_ground_truth([sample.gt_instances.to(device) for sample in samples])
            return box_ops.assign_boxes(boxes.to(device), is_valid.to(device), truth, assigner)

        actual, expected = run_both(assign, device)
        assert (expected > 0).sum() > 5
        assert torch.equal(actual.cpu(), expected)


def check_suppression(device, box_count=70):
    boxes = generate_boxes(3, box_count, extent=50)
    boxes[:, 5] = boxes[:, 2]
    boxes[:, 7:9] = 0
    is_valid = torch.rand(3, box_count) < torch.tensor([[0.0], [0.3], [1.0]])

    def suppress(device):
        return box_ops.suppress_boxes(boxes.to(device), is_valid.to(device), 0.4, box_count // 3)

    actual, expected = run_both(suppress, device)
    assert 0 < expected.sum() < is_valid.sum()
    assert torch.equal(actual.cpu(), expected)


def check_pooling(device, dtype, channel_count=20):
    strides = [4, 8]
    levels = [torch.randn(2, channel_count, 48 // step, 80 // step).to(dtype) for step in strides]
    boxes = [[1, 3.3, 2, 40, 31], [0, -20, -9, 99, 60], [1, 0, 0, 0, 0], [1, 70, 9, 70.5, 47]]
    rois = torch.tensor(boxes)
    roi_levels = torch.tensor([0, 1, 0, 1])
    settings = (3, 1), (7, 0), (14, 0)  # the output size, and the sampling ratio
    upstream = [torch.randn(4, channel_count, size, size).to(dtype) for size, _ in settings]

    def pool(device):
        inputs = [level.to(device, copy=True).requires_grad_() for level in levels]
        pooler = RoIPooler(inputs, strides)
        indices = rois.to(device), roi_levels.to(device)
        outputs = [pooler.align_rois(*indices, *setting) for setting in settings]
        gradients = torch.autograd.grad(outputs, inputs, [part.to(device) for part in upstream])
        return [tensor.detach().float().cpu() for tensor in (*outputs, *gradients)]

    for actual, expected in zip(*run_both(pool, device), strict=True):
        assert (actual - expected).norm() < POOLING_ERRORS[dtype] * expected.norm()


def check_mask_targets(device, size=6):
    samples = generate_batch((40, 90, 2), (32, 32, 0), (50, 30, 1))["data_samples"]
    masks = [sample.gt_instances.masks.flip().pad((64, 96)) for sample in samples]
    boxes = torch.tensor([[-5, -5, 120, 70], [20.5, 3, 70, 33], [0, 0, 0, 0], [2, 7.7, 28, 45]])
    gt_indices = torch.tensor([0, 1, 0, 2])

    def compute_targets(device):
        return compute_mask_targets(masks, gt_indices.to(device), boxes.to(device), size)

    actual, expected = run_both(compute_targets, device)
    assert (expected.flatten(1).amax(dim=1) > 0).tolist() == [True, True, False, True]
    assert_close(actual.cpu(), expected, rtol=0, atol=1e-5)


def check_pasting(device):
    boxes = torch.tensor([[0, 0, 70, 50], [20.3, 31, 44, 47.5], [9, 2, 9, 12], [66, 4.2, 69.9, 5]])
    probabilities = torch.rand(4, 28, 28)
    for threshold in (0.5, 0.1):

        def paste(device, threshold=threshold):
            return paste_masks(probabilities.to(device), boxes.to(device), 50, 70, threshold)

        actual, expected = run_both(paste, device)
        assert expected.sum() > 1000
        assert torch.equal(actual.cpu(), expected)


def check_kernels(device, dtypes, **sizes):
    check_assignment(device)
    check_suppression(device, sizes.get("box_count", 70))
    for dtype in dtypes:
        check_pooling(device, dtype, sizes.get("channel_count", 20))
    check_mask_targets(device, sizes.get("mask_size", 6))
    check_pasting(device)


def build_kernels():
    """Build each kernel for an H100, with the arguments that its launcher passes."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    built = {}

    def build_kernel(kernel, *arguments, grid, warmup, **options):
        signature = {}
        constants = {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            signature[parameter.name] = (
                "constexpr" if parameter.is_constexpr else mangle_type(value)
            )
            if parameter.is_constexpr:
                constants[parameter.name] = value
        source = ASTSource(kernel, signature, constants)
        binary = triton.compile(source, GPUTarget("cuda", 90, 32), options)
        built[kernel.__name__] = max(binary.metadata.shared, built.get(kernel.__name__, 0))

    kernels = kernel_selection.import_kernels()
    boxes = torch.zeros(1, 2000, 4)
    flags = torch.ones(1, 2000, dtype=torch.bool)
    indices = torch.zeros(1, dtype=torch.long)
    with mock.patch.object(JITFunction, "run", build_kernel):
        kernels.assign_boxes(boxes, flags, boxes, indices, (0.7, 0.3, math.inf))
        kernels.suppress_boxes(boxes, flags, 0.7, 1000)
        pooled = torch.zeros(1, 7, 7, 256, dtype=torch.bfloat16)
        kernels.align_rois(pooled, pooled, boxes, indices, indices, 0, is_backward=False)
        kernels.align_rois(pooled.float(), pooled, boxes, indices, indices, 0, is_backward=True)
        kernels.compute_mask_targets(flags.byte(), indices.int(), indices, indices, boxes[0], 28)
        kernels.paste_masks(torch.zeros(1, 28, 28), boxes[0], flags[None], 0.5)
    assert built.keys() == {name for name in vars(kernels) if name.endswith("_kernel")}
    assert max(built.values()) <= 101_376  # bytes of shared memory on a consumer GPU


if __name__ == "__main__":
    torch.manual_seed(0)
    if os.environ.get("TRITON_INTERPRET"):
        check_kernels("cpu", [torch.float32, torch.float16])
    else:
        build_kernels()
