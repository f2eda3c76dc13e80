"""The mapping of each family of pretrained ViTs to VECA, and `mmveca convert`."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import require_packages, require_torch, run_command, run_failing_command
from torch.testing import assert_close
from vits import (
    DINOV3_OPTIONS,
    NORMALIZATION,
    TIMM_VIT,
    VIT_FAMILIES,
    write_family_vit,
    write_vit,
)

import mmveca
from mmveca.data.pixels.rgb import read_rgb_array, resize_and_normalize
from mmveca.distill.inherit import derive_network_options, inherit_weights
from mmveca.distill.pretrained_vit import open_pretrained_vit
from mmveca.nn import VECANetwork
from mmveca.nn.patches import Grid, get_patch_positions

pytestmark = require_packages("transformers")
POOLING_FAMILIES = ("timm pooled", "timm map")  # Their global feature is not a class token.


def build_inheriting_network(vit, paper_network=False):
    weights = vit.extract_weights()
    network = VECANetwork(**derive_network_options(weights, paper_network=paper_network)).eval()
    inherit_weights(network, weights, *vit.input_affine)
    return network, weights


def open_vit_with_16_px_patches(family):
    """Open a ViT with VECA's patch size, so that nothing is resampled."""
    model_name, options = VIT_FAMILIES[family]
    size_key = "img_size" if model_name.islower() else "image_size"
    return open_pretrained_vit(write_vit(model_name, {**options, size_key: 64, "patch_size": 16}))


def use_paper_network_arithmetic(vit):
    """Replace GELU by z * sigmoid(1.702 * z), and give every LayerNorm the paper's epsilon."""
    for module in vit.model.modules():
        if "GELU" in type(module).__name__:
            module.forward = lambda z: z * torch.sigmoid(1.702 * z)
        elif isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-5


def normalize_image(image, mean, std):
    return (image - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@pytest.mark.parametrize("family", VIT_FAMILIES)
@torch.no_grad()
def test_one_core_per_patch_or_one_global_window_reproduces_the_vit(family):
    vit = open_vit_with_16_px_patches(family)
    core_backbone = mmveca.load_backbone(vit.name, window=0)
    window_backbone = mmveca.load_backbone(vit.name, window=7, active_cores=0)
    # The 4 x 4 position embedding is downsampled, upsampled, and left unchanged.
    for rows, columns in ((3, 7), (4, 4)):
        images = torch.randn(2, 3, 16 * rows, 16 * columns)
        expected_global, expected_patches = vit(images, rows, columns)
        core_backbone.active_cores = rows * columns
        for backbone in (core_backbone, window_backbone):
            global_feature, patches = backbone.forward_tokens(images)
            assert_close(patches, expected_patches, atol=2e-4, rtol=0)
            if family not in POOLING_FAMILIES:
                assert_close(global_feature, expected_global, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", VIT_FAMILIES)
@torch.no_grad()
def test_paper_network_layer_matches_the_vit_when_every_token_is_a_core(family):
    vit = open_pretrained_vit(write_family_vit(family))
    use_paper_network_arithmetic(vit)
    network, weights = build_inheriting_network(vit, paper_network=True)
    with vit.record_layer_inputs() as layer_inputs:
        vit(torch.randn(1, 3, 48, 64), 3, 4)
    tokens, expected = layer_inputs[:2]

    positions = torch.zeros(1, tokens.shape[1], 2)  # RoPE is the identity at position 0.
    if weights.has_rope:
        positions[0, -12:] = get_patch_positions(3, 4, positions)
    empty_grid = Grid(0, 0, network.rope.compute_rotations(positions[:, :0]))
    actual = network.blocks[0](tokens, positions.atanh(), empty_grid)[0]
    assert (actual - expected).norm() / (expected - tokens).norm() < 1e-5


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
@torch.no_grad()
def test_similarity_to_a_real_vit_grows_with_the_core_count(sample_data_root, name):
    image = read_rgb_array(min((sample_data_root / "camvid" / "images" / "val").iterdir()))
    images = resize_and_normalize(image, (11 * 16, 20 * 16))
    expected = open_pretrained_vit(name)(images, 11, 20)[1]
    network = mmveca.load_backbone(name)
    cosines = {}
    for core_count in (1, 64, 256):
        network.active_cores = core_count
        patches = network.forward_tokens(images)[1]
        cosines[core_count] = F.cosine_similarity(patches, expected, dim=2).mean()
    assert cosines[1] < cosines[64] - 0.02
    assert cosines[64] > 0.97
    assert cosines[256] > 0.999  # Only the resampled patch embedding differs.


@pytest.mark.parametrize("family", ["dinov2", "dinov3", "timm"])
def test_patch_embedding_includes_the_vits_resizing_and_normalization(family):
    vit = open_pretrained_vit(write_family_vit(family))
    network, weights = build_inheriting_network(vit, paper_network=True)
    patch = torch.rand(1, 3, 16, 16)
    resized = F.interpolate(patch, vit.patch_embedding.kernel_size, mode="bicubic", antialias=True)
    expected = vit.patch_embedding(normalize_image(resized, **NORMALIZATION)).flatten()
    if not weights.has_rope:
        expected = expected + weights.stem["positions"][0, 1:].mean(dim=0)
    network_input = normalize_image(patch, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert_close(network.patch_embed(network_input).flatten(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["dinov2", "vit", "timm clip", "timm registers"])
def test_first_layer_receives_the_vits_patch_tokens(family):
    vit = open_vit_with_16_px_patches(family)
    images = torch.randn(1, 3, 64, 64)
    with vit.record_layer_inputs() as layer_inputs:
        vit(images, 4, 4)
    network, _ = build_inheriting_network(vit)
    actual = network.patch_embed(images).flatten(1, 2)
    assert_close(actual, layer_inputs[0][:, -16:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("global_pool", ["token", "avg", "max", "map"])
def test_global_feature_is_the_input_of_timms_classifier(global_pool):
    vit = open_pretrained_vit(write_vit(TIMM_VIT, dict(global_pool=global_pool)))
    images = torch.randn(2, 3, 64, 64)
    gain, offset = (tensor.view(3, 1, 1) for tensor in vit.input_affine)
    tokens = vit.model.forward_features(images * gain + offset)
    assert_close(vit(images, 4, 4)[0], vit.model.forward_head(tokens, pre_logits=True))


@require_torch("2.4")  # for fp16 autocast on the CPU
def test_vit_runs_in_fp32_under_fp16_autocast():
    vit = open_pretrained_vit(write_family_vit("dinov3"))
    images = torch.randn(1, 3, 32, 32)
    expected = vit(images, 2, 2)
    with torch.autocast("cpu", torch.float16):
        assert_close(vit(images, 2, 2), expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", VIT_FAMILIES)
def test_converted_checkpoint_equals_loading_the_vit_by_name(family):
    vit_path = write_family_vit(family)
    log = run_command("convert", Path(vit_path).absolute(), "--out", "veca.pth")
    assert "gathered core tokens" in log
    checkpoint = torch.load("veca.pth", weights_only=True)
    assert set(checkpoint) == {"meta", "state_dict"}
    expected_teacher = dict(name="vit", steps=0)
    if family.startswith("timm"):  # timm writes its architecture's licence into config.json.
        expected_teacher["license"] = "dinov3-license" if "dinov3" in family else "apache-2.0"
    assert checkpoint["meta"]["mmveca"]["teacher"] == expected_teacher

    torch.save(checkpoint["state_dict"], "bare.pth")  # The tensors alone determine the options.
    expected = mmveca.load_backbone(vit_path)
    images = torch.randn(1, 3, 160, 144)
    for path in ("veca.pth", "bare.pth"):
        backbone = mmveca.load_backbone(path)
        assert backbone.get_options() == expected.get_options()
        assert_close(backbone(images), expected(images), atol=0, rtol=0)


def test_converting_a_changed_vit_gives_new_weights_and_archives_the_old_file():
    command = ["convert", write_family_vit("dinov2"), "--out", "veca.pth"]
    run_command(*command)
    first_content = Path("veca.pth").read_bytes()
    first_weight = torch.load("veca.pth")["state_dict"]["backbone.final_norm.weight"]
    write_family_vit("dinov2")  # with other random weights
    run_command(*command)
    second_weight = torch.load("veca.pth")["state_dict"]["backbone.final_norm.weight"]
    assert not torch.equal(first_weight, second_weight)
    assert [path.read_bytes() for path in Path().glob("earlier_*/veca.pth")] == [first_content]


@pytest.mark.parametrize(
    ("model_name", "options", "cause"),
    [
        ("DeiT", dict(intermediate_size=8), "is a deit model"),
        ("Dinov2", dict(hidden_act="relu"), "relu, not GELU or SwiGLU"),
        ("Dinov2", dict(num_channels=4), "not square and in RGB"),
        ("Dinov2", dict(hidden_size=20), "multiple of 4"),
        ("DINOv3ViT", dict(DINOV3_OPTIONS, rope_theta=10.0), "rope_theta is 10"),
        ("vit_small_patch16_dinov3", dict(rope_temperature=10), "temperature=10"),
        (TIMM_VIT, dict(qk_norm=True), "q_norm"),
        (TIMM_VIT, dict(norm_layer="rmsnorm"), "not an affine LayerNorm"),
        ("eva02_tiny_patch14_224", dict(img_size=56), "not a VisionTransformer"),
    ],
)
def test_unsupported_vit_is_rejected_with_the_cause(model_name, options, cause):
    message = run_failing_command("convert", write_vit(model_name, options), "--out", "veca.pth")
    assert cause in message
    assert not Path("veca.pth").exists()


@pytest.mark.parametrize("output_path", [".", "veca.safetensors", "file/veca.pth"])
def test_unwritable_output_path_is_rejected_before_the_vit_is_loaded(output_path):
    Path("file").touch()
    message = run_failing_command("convert", "./missing", "--out", output_path)
    assert "--out" in message
    assert "could not be loaded" not in message
