"""The optimized heads and their building blocks, compared with the toolboxes' implementations."""

from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import DefaultScope
from mmseg.models import UPerHead
from support import read_json, require_torch, run_command
from torch.testing import assert_close

import mmveca
from mmveca.analysis.cost import count_multiply_adds
from mmveca.heads import upsampled, winograd
from mmveca.heads.convolutions import MatmulAdaptiveAvgPool
from mmveca.heads.pyramid import SimplePyramid
from mmveca.heads.uper_head import FastUPerHead
from mmveca.nn.fast import ScratchBuffer
from mmveca.predict.model_builder import build_model

side_lengths = st.integers(1, 40)
sizes = st.tuples(side_lengths, side_lengths)


def assert_close_to_scale(actual, expected):
    """Allow an error of 1e-4 times the largest expected magnitude."""
    assert_close(actual, expected, atol=1e-4 * float(expected.detach().abs().max()), rtol=0)


def build_head_pair(in_channels=6, channels=4, **options):
    """Build `FastUPerHead` and `UPerHead` with equal weights, and no zero bias or identity norm."""
    options = {"norm_cfg": dict(type="BN"), "dropout_ratio": 0, "num_classes": 5, **options}
    options.update(in_channels=[in_channels] * 4, in_index=[0, 1, 2, 3], channels=channels)
    fast_head = FastUPerHead(**options)
    stock_head = UPerHead(**options)
    for tensor in stock_head.state_dict().values():
        if tensor.ndim == 1:
            tensor.add_(0.3 * torch.rand_like(tensor))
    fast_head.load_state_dict(stock_head.state_dict())
    return fast_head, stock_head


def create_feature_pyramid(rows, columns, channels=6):
    scales = (4, 2, 1, 0.5)
    return [torch.randn(2, channels, int(rows * scale), int(columns * scale)) for scale in scales]


@given(batch_size=st.integers(1, 2), size=sizes, tiles_per_chunk=st.sampled_from([3, 256]))
def test_winograd_convolution_equals_conv2d(batch_size, size, tiles_per_chunk):
    torch.manual_seed(0)
    features = torch.randn(batch_size, 5, *size)
    weight = torch.randn(7, 5, 3, 3)
    bias = torch.randn(7)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "TILES_PER_CHUNK", tiles_per_chunk)
        actual = winograd.convolve_winograd(features, weight, bias, ScratchBuffer())
    assert_close_to_scale(actual, F.conv2d(features, weight, bias, padding=1))


@given(
    input_size=sizes,
    output_size=sizes,
    align_corners=st.booleans(),
    band_size=st.sampled_from([5, 128]),
)
def test_convolving_before_upsampling_preserves_outputs_and_gradients(
    input_size, output_size, align_corners, band_size
):
    torch.manual_seed(0)
    shapes = [(2, 4, *output_size), (2, 3, *input_size), (4, 3, 3, 3)]
    inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    addend, features, weight = inputs
    resized = F.interpolate(features, output_size, mode="bilinear", align_corners=align_corners)
    assert_close(upsampled.upsample_bilinear(features, output_size, align_corners), resized)

    expected = addend + F.conv2d(resized, weight, padding=1)
    arguments = ([features], [weight], align_corners)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(upsampled, "BAND_SIZE", band_size)
        actual = upsampled.add_upsampled_convs(addend.clone(), *arguments)
        with torch.no_grad():
            assert_close(upsampled.add_upsampled_convs(addend.clone(), *arguments), expected)
    assert_close(actual, expected)
    expected_gradients = torch.autograd.grad(expected.sin().sum(), inputs)
    assert_close(torch.autograd.grad(actual.sin().sum(), inputs), expected_gradients)


@given(size=sizes, output_size=st.sampled_from([1, 3, 6, (2, None)]))
def test_matmul_pooling_equals_adaptive_average_pooling(size, output_size):
    features = torch.randn(2, 3, *size)
    pool = torch.nn.AdaptiveAvgPool2d(output_size)
    assert_close(MatmulAdaptiveAvgPool(pool)(features), pool(features))


@pytest.mark.parametrize("grid_size", [(8, 8), (9, 35), (2, 3)])
@torch.no_grad()
def test_fast_head_matches_mmseg_in_inference_at_a_width_that_enables_winograd(grid_size):
    fast_head, stock_head = build_head_pair(16, 128)
    features = create_feature_pyramid(*grid_size, 16)
    assert_close_to_scale(fast_head.eval()(features), stock_head.eval()(features))
    assert list(fast_head.state_dict()) == list(stock_head.state_dict())


@pytest.mark.parametrize(
    "options",
    [{}, dict(align_corners=True), dict(norm_cfg=None), dict(act_cfg=dict(type="LeakyReLU"))],
    ids=str,
)
@pytest.mark.parametrize("grid_size", [(5, 7), (34, 4)])
def test_fast_head_matches_mmseg_in_training(grid_size, options):
    features = [level.double().requires_grad_() for level in create_feature_pyramid(*grid_size)]
    results = []
    for head in build_head_pair(**options):
        logits = head.double()(features)
        gradients = torch.autograd.grad(logits.sin().sum(), [*features, *head.parameters()])
        results.append((logits, gradients, head.state_dict()))
    assert_close(*results)


@require_torch("2.2")
def test_fast_head_is_as_accurate_as_mmseg_under_autocast():
    fast_head, stock_head = build_head_pair(channels=16)
    features = create_feature_pyramid(6, 40)
    fp32_logits = stock_head(features)
    with torch.autocast("cpu", torch.bfloat16):
        fast_logits = fast_head(features)
        stock_logits = stock_head(features)
    assert (fast_logits - fp32_logits).norm() < 1.5 * (stock_logits - fp32_logits).norm()
    fast_logits.float().square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in fast_head.parameters())


@require_torch("2.9")
@pytest.mark.parametrize("training", [True, False])
def test_fast_head_compiles_to_one_graph(training):
    torch.compiler.reset()
    fast_head, stock_head = build_head_pair()
    compiled = torch.compile(fast_head.train(training), fullgraph=True, backend="aot_eager")
    features = create_feature_pyramid(13, 40)
    with torch.set_grad_enabled(training):
        actual = compiled(features)
        expected = stock_head.train(training)(features)
    assert_close_to_scale(actual, expected)
    if training:
        actual.sin().sum().backward()
        expected.sin().sum().backward()
        expected_gradient = stock_head.fpn_bottleneck.conv.weight.grad
        assert_close_to_scale(fast_head.fpn_bottleneck.conv.weight.grad, expected_gradient)


@pytest.mark.parametrize("name", ["fpn_bottleneck", "fpn_bottleneck.conv", "lateral_convs.0.bn"])
@torch.no_grad()
def test_fast_head_calls_forward_hooks(name):
    features = create_feature_pyramid(4, 4)
    outputs = []
    for head in build_head_pair():
        head.get_submodule(name).register_forward_hook(lambda _module, _inputs, output: 1 - output)
        outputs.append(head.eval()(features))
    assert_close_to_scale(*outputs)


def count_head_multiply_adds(head_type):
    cfg = mmveca.load_config("upernet_veca_b_ade20k", {"model.decode_head.type": head_type})
    with torch.device("meta"):
        model = build_model(cfg).requires_grad_(False)
        features = model.neck([torch.empty(1, 768, 32, 32)] * 4)
    return count_multiply_adds(lambda: model.decode_head(features))


def test_fast_head_needs_at_most_60_percent_of_the_multiply_adds():
    assert count_head_multiply_adds("FastUPerHead") <= 0.6 * count_head_multiply_adds("UPerHead")


def test_checkpoint_has_the_same_scores_with_the_stock_head(converged_run):
    run = converged_run("segmentation")
    flags = ["--work-dir", "run", "--out", "scores.json"]
    flags += ["--cfg-options", "model.decode_head.type=UPerHead"]
    run_command("test", run.config, run.checkpoint, *flags)
    assert read_json("scores.json") == pytest.approx(run.scores, abs=0.02)


@torch.no_grad()
def test_pyramid_and_rpn_match_their_standard_layers_in_inference():
    from mmdet.models import RPNHead

    from mmveca.heads.rcnn.rpn import FastRPNHead

    neck = SimplePyramid(32, 128)
    feature_map = torch.randn(2, 32, 9, 13)
    levels = neck([feature_map])
    for index, level_layers in enumerate(neck.levels):
        assert levels[index].is_contiguous()
        assert_close_to_scale(levels[index], level_layers(feature_map))

    anchors = dict(type="AnchorGenerator", scales=[8], ratios=[1.0], strides=[4, 8, 16, 32, 64])
    with DefaultScope.overwrite_default_scope("mmdet"):
        fast_rpn = FastRPNHead(128, feat_channels=128, anchor_generator=anchors)
        stock_rpn = RPNHead(128, feat_channels=128, anchor_generator=anchors)
    fast_rpn.load_state_dict(stock_rpn.state_dict())
    for actual, expected in zip(chain(*fast_rpn(levels)), chain(*stock_rpn(levels)), strict=True):
        assert_close_to_scale(actual, expected)
