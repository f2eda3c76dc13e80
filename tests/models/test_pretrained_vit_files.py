"""Everything in a pretrained ViT's files is either used as its library uses it, or rejected."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import require_packages, run_command, run_failing_command
from torch.testing import assert_close
from vits import TIMM_VIT, write_vit

import mmveca
from mmveca.data.pixels.rgb import IMAGENET_MEAN, IMAGENET_STD
from mmveca.distill.pretrained_vit import open_pretrained_vit

pytestmark = require_packages("transformers")
VIT_OPTIONS = dict(intermediate_size=40, image_size=64, patch_size=16)
CONVERT_COMMAND = ("convert", "vit", "--out", "veca.pth")


def add_tensor(key):
    tensors = load_file("vit/model.safetensors")
    save_file({**tensors, key: torch.ones(2, 32)}, "vit/model.safetensors", dict(format="pt"))


@pytest.mark.parametrize(
    "key",
    [
        "encoder.layer.0.attention.attention.query.lora_A.default.weight",
        "encoder.layer.7.output.dense.weight",
        "adapter.weight",
    ],
)
def test_unexpected_tensor_is_rejected(key):
    write_vit("ViT", VIT_OPTIONS)
    add_tensor(key)
    assert "would drop" in run_failing_command(*CONVERT_COMMAND)


def test_unexpected_tensor_in_timm_format_is_rejected():
    write_vit(TIMM_VIT, {})
    add_tensor("blocks.0.attn.qkv.lora_A.weight")
    assert "lora_A" in run_failing_command(*CONVERT_COMMAND)


def test_siglip_without_attention_pooling_ignores_only_that_pooling():
    write_vit("vit_base_patch16_siglip_gap_224", {})
    add_tensor("attn_pool.latent")
    mmveca.load_backbone("./vit")
    path = "vit/model.safetensors"
    tensors = load_file(path)
    add_tensor("blocks.0.attn.qkv.lora_A.weight")
    assert "lora_A" in run_failing_command(*CONVERT_COMMAND)
    del tensors["blocks.1.mlp.fc1.weight"]
    save_file(tensors, path)
    assert "blocks.1.mlp.fc1.weight" in run_failing_command(*CONVERT_COMMAND)


def test_unmerged_adapter_is_rejected_and_a_classifier_head_is_ignored():
    write_vit("ViT", VIT_OPTIONS)
    add_tensor("classifier.weight")
    Path("vit/adapter_config.json").write_text("{}")
    assert "merge_and_unload" in run_failing_command(*CONVERT_COMMAND)
    Path("vit/adapter_config.json").unlink()
    run_command(*CONVERT_COMMAND)


@pytest.mark.parametrize("model_name", ["ViT", "Dinov2"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(image_mean=0, image_std=1),
        dict(image_std=[0.2, 0.3, 0.4]),
        dict(do_rescale=False, image_mean=[120, 110, 100], image_std=60),
        dict(rescale_factor=1 / 127.5, image_mean=[1, 1, 1], image_std=[1, 1, 1]),
        dict(do_normalize=False, do_rescale=False),
        dict(feature_extractor_type="ViTFeatureExtractor"),
        dict(image_processor_type="BitImageProcessor"),
    ],
    ids=str,
)
def test_input_normalization_matches_the_image_processor(model_name, settings):
    import transformers

    write_vit(model_name, VIT_OPTIONS)
    Path("vit/preprocessor_config.json").write_text(json.dumps(settings))
    image = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    processor = transformers.AutoImageProcessor.from_pretrained("vit")
    expected = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt")
    gain, offset = open_pretrained_vit("vit").input_affine
    normalized = torch.tensor((image / 255 - IMAGENET_MEAN) / IMAGENET_STD).float()
    actual = (normalized * gain + offset).permute(2, 0, 1)
    assert_close(actual, expected.pixel_values[0].float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("model_name", "options"),
    [("ViT", dict(VIT_OPTIONS, image_size=(128, 32))), (TIMM_VIT, dict(img_size=(128, 32)))],
)
def test_non_square_position_embedding_is_rejected(model_name, options):
    write_vit(model_name, options)
    assert "not square" in run_failing_command(*CONVERT_COMMAND)


@pytest.mark.parametrize(
    ("model_name", "options"),
    [
        ("ViT", dict(VIT_OPTIONS, hidden_act="gelu_new")),
        ("ViT", dict(VIT_OPTIONS, hidden_act="gelu_pytorch_tanh")),
        (TIMM_VIT, dict(act_layer="gelu_tanh")),
    ],
)
@torch.no_grad()
def test_tanh_gelu_is_converted_exactly(model_name, options):
    vit = open_pretrained_vit(write_vit(model_name, options))
    run_command(*CONVERT_COMMAND)
    backbone = mmveca.load_backbone("veca.pth", active_cores=0)
    images = torch.randn(2, 3, 64, 64)
    assert backbone.feedforward == "gelu_tanh"
    assert_close(backbone.forward_tokens(images), vit(images, 4, 4), atol=2e-5, rtol=0)


def test_clipped_gelu_is_rejected():
    write_vit("ViT", dict(VIT_OPTIONS, hidden_act="gelu_10"))
    assert "gelu_10, not GELU" in run_failing_command(*CONVERT_COMMAND)


@torch.no_grad()
def test_global_feature_is_the_patch_mean_with_registers_and_no_class_token():
    options = dict(class_token=False, reg_tokens=2, global_pool="avg", fc_norm=False)
    vit = open_pretrained_vit(write_vit(TIMM_VIT, options))
    run_command(*CONVERT_COMMAND)
    backbone = mmveca.load_backbone("veca.pth", active_cores=0, out_type="cls_token")
    images = torch.randn(2, 3, 64, 64)
    expected = vit(images, 4, 4)[0]
    assert_close(backbone(images)[0], expected, atol=2e-4, rtol=0)
    assert_close(backbone.forward_tokens(images)[0], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("std", [[0.5, float("nan"), 0.5], [0.5, None, 0.5], "n/a", [1, 1], 0])
def test_invalid_normalization_is_rejected(std):
    write_vit("Dinov2", {})
    Path("vit/preprocessor_config.json").write_text(json.dumps(dict(image_std=std)))
    assert "Correct its" in run_failing_command(*CONVERT_COMMAND)


def write_bin_files(shard_count):
    """Replace the ViT's safetensors file by the pickled files that older transformers wrote."""
    tensors = load_file("vit/model.safetensors")
    Path("vit/model.safetensors").unlink()
    if shard_count == 1:
        torch.save(tensors, "vit/pytorch_model.bin")
        return
    weight_map = {
        key: f"pytorch_model-{index % shard_count}.bin" for index, key in enumerate(tensors)
    }
    for file_name in set(weight_map.values()):
        shard = {key: tensor for key, tensor in tensors.items() if weight_map[key] == file_name}
        torch.save(shard, Path("vit", file_name))
    Path("vit/pytorch_model.bin.index.json").write_text(json.dumps(dict(weight_map=weight_map)))


def read_converted_state(source):
    run_command("convert", source, "--out", "veca.pth")
    return torch.load("veca.pth", weights_only=True)["state_dict"]


@pytest.mark.parametrize("shard_count", [1, 3])
def test_bin_files_convert_like_safetensors(shard_count):
    expected = read_converted_state(write_vit("Dinov2", {}))
    write_bin_files(shard_count)
    assert_close(read_converted_state("vit"), expected, atol=0, rtol=0)


def test_missing_shard_is_named_and_a_shard_never_runs_code():
    class DirectoryCreation:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    write_vit("Dinov2", {})
    write_bin_files(2)
    Path("vit/pytorch_model-1.bin").unlink()
    assert "has no pytorch_model-1.bin" in run_failing_command(*CONVERT_COMMAND)
    torch.save(dict(extra=DirectoryCreation()), "vit/pytorch_model-1.bin")
    assert "could run code" in run_failing_command(*CONVERT_COMMAND)
    assert not Path("ran").exists()


def test_shard_index_may_name_only_files_in_its_directory():
    write_vit("Dinov2", {})
    outside_path = Path("vit/model.safetensors").rename("outside.safetensors")
    for file_name in (f"../{outside_path}", str(outside_path.absolute()), 3):
        index = dict(weight_map={"layernorm.weight": file_name})
        Path("vit/model.safetensors.index.json").write_text(json.dumps(index))
        assert "not a file name" in run_failing_command(*CONVERT_COMMAND)


@pytest.mark.parametrize("model_name", ["Dinov2", TIMM_VIT])
def test_weight_file_of_a_directory_is_read_with_that_directorys_config(model_name):
    expected = read_converted_state(write_vit(model_name, {}))
    assert_close(read_converted_state("vit/model.safetensors"), expected, atol=0, rtol=0)
    assert mmveca.load_backbone("vit/model.safetensors").arch.num_heads == 2


@pytest.mark.parametrize("model_name", ["Dinov2", TIMM_VIT])
def test_json_files_may_have_a_byte_order_mark(model_name):
    expected = read_converted_state(write_vit(model_name, {}))
    texts = {path: path.read_text() for path in Path("vit").glob("*.json")}
    for encoding in ("utf-8-sig", "utf-16"):
        for path, text in texts.items():
            path.write_text(text, encoding, newline="\r\n")
        assert_close(read_converted_state("vit"), expected, atol=0, rtol=0)


def cache_as_repository(repository, revision):
    """Move the ViT's directory into the Hub's cache, as a download of `revision` leaves it."""
    root = Path("hub", f"models--{repository.replace('/', '--')}")
    commit = hashlib.sha1(revision.encode()).hexdigest()
    for directory in ("refs", "snapshots"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    (root / "refs" / revision).write_text(commit)
    Path("vit").rename(root / "snapshots" / commit)


@pytest.mark.parametrize(
    ("model_name", "name", "repository"),
    [
        ("Dinov2", "owner/model", "owner/model"),
        (TIMM_VIT, "hf-hub:owner/model", "owner/model"),
        ("test_vit", "test_vit.r160_in1k", "timm/test_vit.r160_in1k"),
    ],
)
def test_revision_selects_the_weights_and_is_recorded(monkeypatch, model_name, name, repository):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    options = {}
    if model_name == "test_vit":  # A name in timm's registry has that architecture's own sizes.
        options = dict(embed_dim=64, depth=6, img_size=160, num_classes=1000)
    expected_weights = {}
    for revision in ("main", "v1.0"):
        backbone = mmveca.load_backbone(write_vit(model_name, options))
        expected_weights[revision] = backbone.final_norm.weight
        if model_name == "Dinov2":
            write_bin_files(2)
        cache_as_repository(repository, revision)

    assert_close(mmveca.load_backbone(name).final_norm.weight, expected_weights["main"])
    state = read_converted_state(f"{name}@v1.0")
    assert_close(state["backbone.final_norm.weight"], expected_weights["v1.0"])
    assert torch.load("veca.pth")["meta"]["mmveca"]["teacher"]["name"] == f"{name}@v1.0"
    message = run_failing_command("convert", f"{name}@v2", "--out", "other.pth")
    assert f"{name}@v2 could not be loaded" in message
