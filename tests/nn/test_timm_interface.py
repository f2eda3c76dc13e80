"""`feature_info` and `forward_intermediates`, against timm and under code written for it."""

import itertools

import pytest
import torch
from support import (
    GATHERED_OPTIONS,
    MICRO_ARCH,
    REPOSITORY_ROOT,
    build_perturbed_network,
    require_packages,
)
from torch.testing import assert_close

import mmveca
from mmveca.errors import OptionError

VARIANTS = {
    "learned": dict(train_cores=[2, 16]),
    "gathered": GATHERED_OPTIONS,
    "no_prefix": dict(GATHERED_OPTIONS, global_tokens=0),
}
FLAGS = ("return_prefix_tokens", "norm", "stop_early", "intermediates_only", "output_dict")


def write_backbone(variant, **options):
    network = build_perturbed_network(
        dict(MICRO_ARCH, num_layers=4), **VARIANTS[variant], **options
    )
    meta = dict(mmveca=dict(backbone=network.get_options()))
    torch.save(dict(meta=meta, state_dict=network.state_dict()), "backbone.pth")
    return "backbone.pth"


@require_packages("timm")
@pytest.mark.parametrize(
    "prefix_options", [dict(reg_tokens=2), dict(class_token=False, global_pool="avg")], ids=str
)
@torch.no_grad()
def test_converted_vit_returns_what_timm_does_for_every_argument(prefix_options):
    import timm
    from timm.models._features import FeatureGetterNet

    sizes = dict(embed_dim=16, depth=3, num_heads=2, img_size=48, num_classes=0, fc_norm=False)
    model_args = dict(sizes, dynamic_img_size=True, dynamic_img_pad=True, **prefix_options)
    vit = timm.create_model("deit_tiny_patch16_224", **model_args).eval()
    for parameter in vit.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    timm.models._hub.save_for_hf(vit, "vit", model_args=model_args, safe_serialization=True)
    backbone = mmveca.load_backbone("vit", active_cores=0)  # One window covers the image.
    images = torch.randn(2, 3, 40, 61)

    cases = [dict(indices=indices) for indices in (None, 2, [-1, 0, 0], range(2))]
    cases.append(dict(output_fmt="NLC"))
    for values in itertools.product((False, True), repeat=len(FLAGS)):
        cases.append(dict(zip(FLAGS, values, strict=True), indices=[1, 0]))
    for case in cases:
        actual = backbone.forward_intermediates(images, **case)
        expected = vit.forward_intermediates(images, **case)
        assert type(actual) is type(expected), case
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert_close(backbone.forward_features(images), vit.forward_features(images), atol=1e-4, rtol=0)
    for name in ("num_prefix_tokens", "embed_dim", "num_features"):
        assert getattr(backbone, name) == getattr(vit, name)

    actual_net = FeatureGetterNet(backbone, [0, 2])
    expected_net = FeatureGetterNet(vit, [0, 2], prune=False)
    assert_close(actual_net(images), expected_net(images), atol=1e-4, rtol=1e-4)
    actual_info = mmveca.load_backbone("vit", out_indices=[0, 2]).feature_info
    assert actual_info == expected_net.feature_info.info
    for name in ("channels", "reduction", "module_name", "get_dicts"):
        for idx in (None, 1, [2, 1]):
            expected = getattr(expected_net.feature_info, name)(idx=idx)
            assert getattr(actual_info, name)(idx=idx) == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_intermediates_are_the_layers_outputs_and_agree_with_forward(variant):
    backbone = mmveca.load_backbone(write_backbone(variant), out_indices=(1, 3))
    images = torch.randn(2, 3, 18, 29)
    options = dict(indices=[1, 3], return_prefix_tokens=True, output_dict=True)
    with torch.no_grad():  # The fast forms run, and must not overwrite an earlier layer's output.
        raw = backbone.forward_intermediates(images, output_fmt="NLC", **options)
        normalized = backbone.forward_intermediates(images, norm=True, **options)
        assert_close(normalized["image_intermediates"], backbone(images))
        global_feature, patches = backbone.forward_tokens(images)
    prefix_count = backbone.num_prefix_tokens
    assert normalized["image_intermediates"][0].shape == (2, 32, 5, 8)
    assert_close(raw["image_features"][:, prefix_count:], patches)
    assert ("image_intermediates_prefix" in raw) == (variant != "no_prefix")

    layer_outputs = []
    backbone.blocks[1].register_forward_hook(lambda *call: layer_outputs.append(call[2][0]))
    backbone(images)
    assert_close(raw["image_intermediates"][0], layer_outputs[0][:, -40:], atol=1e-4, rtol=1e-4)
    if prefix_count:
        expected_prefix = layer_outputs[0][:, :prefix_count]
        assert_close(raw["image_intermediates_prefix"][0], expected_prefix, atol=1e-4, rtol=1e-4)
        assert_close(raw["image_features"][:, 0], global_feature)


def test_token_count_is_constant_while_training_samples_the_core_count():
    backbone = mmveca.load_backbone(write_backbone("learned")).train()
    core_counts = set()
    for _ in range(8):
        assert backbone.forward_features(torch.randn(1, 3, 8, 8)).shape == (1, 1 + 4, 32)
        core_counts.add(backbone.budget.last_drawn)
    assert core_counts == {2, 16}


@pytest.mark.parametrize("variant", VARIANTS)
def test_output_cls_token_pairs_each_feature_map_with_the_global_feature(variant):
    path = write_backbone(variant)
    images = torch.randn(2, 3, 18, 29)

    def run_backbone(**options):
        return mmveca.load_backbone(path, out_indices=(3, 1), **options)(images)

    expected = list(zip(run_backbone(), run_backbone(out_type="cls_token"), strict=True))
    assert_close(run_backbone(output_cls_token=True), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(OptionError, match="needs out_type='featmap'"):
        run_backbone(output_cls_token=True, out_type="avg_featmap")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(indices=5), "last layers, indices must be an integer from 1 to 4"),
        (dict(indices=[4]), "each of indices must be an integer from -4 to 3"),
        (dict(indices=[]), "indices is empty"),
        (dict(output_fmt="NHWC"), "one of NCHW, NLC"),
        (dict(attn_mask=torch.ones(5, 5)), "neither attn_mask nor is_causal"),
        (dict(is_causal=True), "neither attn_mask nor is_causal"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    backbone = mmveca.load_backbone(write_backbone("learned"))
    with pytest.raises(OptionError, match=message):
        backbone.forward_intermediates(torch.zeros(1, 3, 8, 8), **options)


@require_packages("segmentation_models_pytorch")
@pytest.mark.parametrize("variant", ["learned", "gathered"])
def test_documented_smp_dpt_trains_every_layer(variant, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "docs" / "examples")
    from smp_dpt import build_dpt

    widths = dict(decoder_intermediate_channels=(8,) * 4, decoder_fusion_channels=8)
    model = build_dpt(write_backbone(variant, patch_size=16), 3, **widths)
    logits = model(torch.randn(2, 3, 64, 96))
    assert logits.shape == (2, 3, 64, 96)
    torch.nn.functional.cross_entropy(logits, torch.randint(3, (2, 64, 96))).backward()
    for name, parameter in model.encoder.model.named_parameters():
        if not name.startswith("final_norm"):  # As with timm's ViTs, the decoder omits it.
            assert parameter.grad.any(), name
