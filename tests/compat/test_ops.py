"""The fallback ops, compared with compiled mmcv and with torchvision."""

import mmcv._ext
import pytest
import torch
from mmcv import ops
from torch.testing import assert_close

from mmveca.compat import for_mmcv, mmcv_ops

compiled_only = pytest.mark.skipif(for_mmcv.uses_fallback_ops(), reason="needs compiled mmcv")
fallback_only = pytest.mark.skipif(not for_mmcv.uses_fallback_ops(), reason="mmcv is compiled")


def generate_boxes(count, extent):
    corners = extent * torch.rand(count, 2) - 4  # Some boxes extend past the image.
    return torch.cat((corners, corners + 0.1 + extent / 2 * torch.rand(count, 2)), dim=1)


def use_fallback_ops(monkeypatch):
    for name in ("nms", "roi_align_forward", "roi_align_backward"):
        monkeypatch.setattr(mmcv._ext, name, mmcv_ops.find_op(name))


@compiled_only
def test_compiled_mmcv_is_not_patched():
    assert mmcv._ext.__file__.endswith((".so", ".pyd"))
    assert len(ops.soft_nms(generate_boxes(5, 30), torch.rand(5))[1]) > 0


@compiled_only
@pytest.mark.parametrize("offset", [0, 1])
def test_nms_equals_the_compiled_op(offset, monkeypatch):
    boxes = generate_boxes(300, 30)
    scores = torch.rand(300)
    expected = ops.nms(boxes, scores, 0.4, offset, score_threshold=0.1)
    use_fallback_ops(monkeypatch)
    assert 10 < len(expected[1]) < 250
    assert_close(ops.nms(boxes, scores, 0.4, offset, score_threshold=0.1), expected)


@compiled_only
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align_equals_the_compiled_op_with_its_gradient(aligned, sampling_ratio, monkeypatch):
    features = torch.randn(2, 3, 15, 20, requires_grad=True)
    rois = torch.cat((torch.randint(2, (40, 1)), generate_boxes(40, 60)), dim=1)
    output_gradient = torch.randn(40, 3, 7, 5)

    def compute_output_and_gradient():
        pooled = ops.roi_align(features, rois, (7, 5), 0.25, sampling_ratio, "avg", aligned)
        return pooled, torch.autograd.grad((pooled * output_gradient).sum(), features)

    expected = compute_output_and_gradient()
    use_fallback_ops(monkeypatch)
    assert_close(compute_output_and_gradient(), expected)


@fallback_only
def test_fallback_accepts_bf16_and_channels_last():
    features = torch.randn(1, 4, 8, 8).to(memory_format=torch.channels_last)
    rois = torch.tensor([[0.0, 1, 1, 6, 7]])
    expected = ops.roi_align(features.contiguous(), rois, 2)
    assert_close(ops.roi_align(features.bfloat16(), rois, 2).float(), expected, atol=0.02, rtol=0)


@fallback_only
def test_missing_op_error_names_the_op_and_the_fix():
    with pytest.raises(NotImplementedError, match=r"softnms .*mim install mmcv"):
        ops.soft_nms(generate_boxes(3, 10), torch.rand(3))
    with pytest.raises(NotImplementedError, match="pool_mode='max'"):
        ops.roi_align(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5), 2, 1.0, 0, "max")


FPN = dict(type="mmdet.FPN", in_channels=[32], out_channels=8, num_outs=2)
NECKS = {
    "none": None,
    "simple_pyramid": dict(type="SimplePyramid", in_channels=32, out_channels=8),
    "fpn": FPN,
    "fpn_with_layer_norm": dict(FPN, norm_cfg=dict(type="ChannelLayerNorm")),
}


@pytest.mark.parametrize("neck", NECKS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_roi_align_on_veca_feature_maps_matches_torchvision(neck, layout):
    from mmdet.registry import MODELS
    from support import MICRO_ARCH
    from torchvision.ops import roi_align

    images = torch.randn(2, 3, 96, 128).contiguous(memory_format=layout).requires_grad_()
    feature_maps = MODELS.build(dict(type="VECA", arch=MICRO_ARCH)).eval()(images)
    if NECKS[neck]:
        feature_maps = MODELS.build(NECKS[neck])(feature_maps)
    rois = torch.cat((torch.randint(2, (20, 1)), generate_boxes(20, 100)), dim=1)
    for level in feature_maps:
        assert level.is_contiguous()  # mmcv's compiled ops assume this layout.
        scale = level.shape[-1] / 128
        output_gradient = torch.randn(20, level.shape[1], 3, 3)
        actual = ops.roi_align(level, rois, 3, scale, 2)
        expected = roi_align(level, rois, 3, scale, 2, aligned=True)
        assert_close(actual, expected, atol=1e-4, rtol=0)
        actual_gradient = torch.autograd.grad(actual, images, output_gradient, retain_graph=True)
        expected_gradient = torch.autograd.grad(
            expected, images, output_gradient, retain_graph=True
        )
        assert_close(actual_gradient, expected_gradient, atol=1e-3, rtol=1e-3)
