"""`randomness.deterministic=True` and bf16 deformable attention on a real GPU."""

from pathlib import Path

import pytest
import torch
from determinism import (
    CASES,
    restore_nondeterministic_mode,
    train_deterministically,
    write_case_config,
)
from support import run_command
from torch.testing import assert_close

from mmveca.compat.determinism import use_deterministic_ops
from mmveca.devices import allow_tf32

pytestmark = pytest.mark.gpu
CUDA = ("--device", "cuda")


@pytest.mark.parametrize("flags", [(), ("--amp",)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_two_deterministic_runs_give_identical_weights(small_config, case, flags):
    config = write_case_config(small_config, case)
    first = train_deterministically(config, "first", 3, *CUDA, *flags)
    second = train_deterministically(config, "second", 3, *CUDA, *flags)
    assert_close(first, second, atol=0, rtol=0)


def test_a_position_table_without_antialiasing_trains_deterministically(small_config):
    backbone = dict(gathered_cores=True, position_table=6, position_antialias=False)
    overrides = {f"model.backbone.{key}": value for key, value in backbone.items()}
    config = small_config("seg", Path("config"), **overrides)
    first = train_deterministically(config, "first", 3, *CUDA)
    second = train_deterministically(config, "second", 3, *CUDA)
    assert_close(first, second, atol=0, rtol=0)


def test_the_deterministic_roi_align_repeats_and_matches_the_kernel_at_cocos_size():
    from mmcv.ops import roi_align

    features = torch.randn(2, 256, 200, 336, device="cuda", requires_grad=True)
    corners = torch.rand(1024, 2, device="cuda") * 700
    sizes = torch.rand(1024, 2, device="cuda") * 200
    image_indices = torch.randint(2, (1024, 1), device="cuda")
    rois = torch.cat((image_indices, corners, corners + sizes), dim=1)

    def compute_gradient():
        return torch.autograd.grad(roi_align(features, rois, 7, 0.25).sin().sum(), features)

    expected = compute_gradient()
    with restore_nondeterministic_mode(), allow_tf32(False):
        torch.use_deterministic_algorithms(True)
        with use_deterministic_ops():
            first = compute_gradient()
            second = compute_gradient()
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, expected, atol=1e-3, rtol=1e-3)


def test_cocos_mask2former_passes_fp32_to_the_compiled_kernel(small_config, monkeypatch):
    from mmcv.ops import multi_scale_deform_attn as attention

    dtypes = set()

    def run_mock_kernel(value, shapes, _level_starts, locations, weights, _im2col_step):
        dtypes.update((value.dtype, locations.dtype, weights.dtype))
        return attention.multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)

    monkeypatch.setattr(attention, "IS_CUDA_AVAILABLE", True)
    monkeypatch.setattr(attention.MultiScaleDeformableAttnFunction, "apply", run_mock_kernel)
    config = write_case_config(small_config, "mask2former_coco")
    run_command("train", config, "--max-iters", 2, "--work-dir", "run", "--amp", *CUDA)
    assert dtypes == {torch.float32}
