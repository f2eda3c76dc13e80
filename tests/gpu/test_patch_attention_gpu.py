"""`patch_attention` with the Triton kernels."""

import pytest
import torch
from patchable_models import build_model, compute_output
from support import record_calls, require_torch

import mmveca
from mmveca.nn import dispatch, runtime

pytestmark = [pytest.mark.gpu, require_torch("2.9")]
WIDTHS = {
    "dinov3": dict(hidden_size=128),
    "siglip": dict(hidden_size=128),
    "eomt": dict(hidden_size=128),
    "timm eva02": dict(embed_dim=128),
}


@pytest.mark.parametrize("is_experimental", [False, True])
@pytest.mark.parametrize("family", WIDTHS)
def test_kernels_agree_with_torch(monkeypatch, family, is_experimental):
    monkeypatch.setattr(runtime._experimental, "is_enabled", is_experimental)
    calls = []
    module_name = "fused" if is_experimental else "stable.fused"
    record_calls(monkeypatch, f"mmveca.nn.{module_name}.compute_attention", calls)
    model = build_model(family, **WIDTHS[family]).cuda()
    mmveca.patch_attention(model, cores=32, window=4)
    images = torch.randn(2, 3, 64, 64, device="cuda", requires_grad=True)

    def compute_output_and_gradient():
        with torch.autocast("cuda", torch.bfloat16):
            output = compute_output(model, images).float()
        return output, *torch.autograd.grad(output.sin().sum(), images)

    actual = compute_output_and_gradient()
    assert len(calls) == 4
    monkeypatch.setattr(dispatch.fused, "can_use_kernels", lambda *_: False)
    monkeypatch.setattr(dispatch.stable_fused, "can_use_kernels", lambda *_: False)
    for tensor, expected in zip(actual, compute_output_and_gradient(), strict=True):
        assert torch.cosine_similarity(tensor.flatten(), expected.flatten(), dim=0) > 0.98
