"""Single files with Meta's or timm's keys, as `convert`, `--pretrained` and Python take them."""

import argparse
import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import record_calls, require_packages, run_command, run_failing_command
from torch.testing import assert_close
from vits import TIMM_OPTIONS, TIMM_VIT, VIT_FAMILIES, write_vit

import mmveca
from mmveca.checkpoints.layouts import needs_conversion
from mmveca.console import get_logger
from mmveca.distill.distiller import VECADistiller
from mmveca.distill.pretrained_vit import open_pretrained_vit
from mmveca.distill.recognition import recognize_file
from mmveca.distill.timm_skeletons import build_skeleton
from mmveca.distill.vit_file import read_vit_file
from mmveca.errors import OptionError
from mmveca.weight_files.source import Source, add_source_options, parse_source, redact_local_path

pytestmark = require_packages("timm", "transformers")
MAE = "vit_base_patch16_224.mae"
DINOV3 = "vit_small_patch16_dinov3.lvd1689m"
IMAGENET = dict(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
# These turn the keys of transformers' files into Meta's, without timm's filters.
META_RENAMES = {
    r"embeddings\.patch_embeddings(\.projection)?": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.": "",
    r"^(encoder\.|model\.)?layer\.": "blocks.",
    r"^layernorm": "norm",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"attention\.(attention\.)?([qkv])\w+": r"attn.\2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    "weights_in": "w12",
    "weights_out": "w3",
}


def convert_to_meta_keys(tensors):
    """Return a DINOv2's tensors from transformers' file as Meta stores them."""
    state = {}
    for key, tensor in tensors.items():
        for pattern, replacement in META_RENAMES.items():
            key = re.sub(pattern, replacement, key)
        state[key] = tensor
    for key in [key for key in state if ".attn.q." in key]:
        query = state[key]
        parts = [state.pop(key.replace(".q.", f".{part}."), query * 0) for part in "qkv"]
        state[key.replace(".q.", ".qkv.")] = torch.cat(parts)
    return state


def convert_to_meta_dinov3_keys(tensors):
    names = dict(up_proj="fc1", down_proj="fc2")
    if any("gate_proj" in key for key in tensors):
        names = dict(gate_proj="w1", up_proj="w2", down_proj="w3")
    names["register_tokens"] = "storage_tokens"
    state = {
        ".".join(names.get(part, part) for part in key.split(".")): tensor
        for key, tensor in convert_to_meta_keys(tensors).items()
    }
    for key in [key for key in state if key.endswith("qkv.bias")]:
        mask = torch.tensor([1.0, 0.0, 1.0]).repeat_interleave(32)
        state[key] = state[key] + (1 - mask)  # The mask hides this bias of the keys.
        state[f"{key}_mask"] = mask
    state["rope_embed.periods"] = (100 ** (torch.arange(4) / 4)).bfloat16()
    return state


def build_meta_state(family):
    """Write the transformers ViT `family` to ./vit, and return its tensors under Meta's keys."""
    write_vit(*VIT_FAMILIES[family])
    Path("vit/preprocessor_config.json").unlink()  # Meta's models use ImageNet's normalization.
    tensors = load_file("vit/model.safetensors")
    if "dinov3" in family:
        return convert_to_meta_dinov3_keys(tensors)
    return convert_to_meta_keys(tensors)


def write_timm_file(model_name, options):
    """Write a timm ViT to ./vit with ImageNet's normalization, and its tensors to w.pth."""
    write_vit(model_name, dict(options, pretrained_cfg_overlay=IMAGENET))
    state = load_file("vit/model.safetensors")
    torch.save(state, "w.pth")
    return state


def recognize_full_size_file(architecture, file_name, **content):
    """Recognize a file with the shapes of `architecture`, whose tensors share one element."""
    shapes = build_skeleton(architecture).state_dict()
    state = {key: torch.zeros(()).expand(tensor.shape) for key, tensor in shapes.items()}
    torch.save(dict(content, state_dict=state), file_name)
    return recognize_file(read_vit_file(file_name), None, None)


def assert_same_backbone(source, expected_source, **options):
    actual = mmveca.load_backbone(source, **options)
    expected = mmveca.load_backbone(expected_source)
    assert actual.get_options() == expected.get_options()
    assert_close(actual.state_dict(), expected.state_dict(), atol=1e-6, rtol=1e-6)


@torch.no_grad()
def test_metas_dinov2_file_gives_the_features_of_the_model_by_name(monkeypatch):
    messages = []
    monkeypatch.setattr(get_logger(), "info", messages.append)
    name = "facebook/dinov2-small"
    tensors = load_file(parse_source(name).find_file("model.safetensors"))
    torch.save(convert_to_meta_keys(tensors), "dinov2_vits14_pretrain.pth")
    run_command("convert", "dinov2_vits14_pretrain.pth", "--out", "veca.pth")
    assert "timm's vit_small_patch14_dinov2.lvd142m, with head count 6" in messages[0]
    teacher = torch.load("veca.pth", weights_only=True)["meta"]["mmveca"]["teacher"]
    assert teacher == dict(name="dinov2_vits14_pretrain.pth", license="apache-2.0", steps=0)
    images = torch.randn(1, 3, 64, 96)
    expected = mmveca.load_backbone(name)(images)
    assert_close(mmveca.load_backbone("veca.pth")(images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("dinov2", "@num_heads=2"),
        ("dinov2 swiglu", "@model=vit_giant_patch14_dinov2@num_heads=2"),
        ("dinov2 registers", "@model=vit_small_patch14_reg4_dinov2.lvd142m@num_heads=2"),
        ("dinov3", f"@model={DINOV3}"),  # Its RoPE periods give the head count.
        ("dinov3 swiglu", "@model=vit_small_plus_patch16_dinov3"),
    ],
)
def test_metas_keys_give_the_backbone_and_the_teacher_of_transformers(family, options):
    torch.save(build_meta_state(family), "w.pth")
    assert_same_backbone(f"w.pth{options}", "vit")
    teacher = open_pretrained_vit(f"w.pth{options}")
    expected_teacher = open_pretrained_vit("vit")
    images = torch.randn(1, 3, 48, 80)
    for rows, columns in ((3, 5), (4, 4)):  # The first grid resizes the position embedding.
        expected = expected_teacher(images, rows, columns)
        assert_close(teacher(images, rows, columns), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_name", "options", "requested_name"),
    [
        (TIMM_VIT, dict(qkv_bias=False, patch_size=8), "vit_small_patch16_224.dino"),
        (TIMM_VIT, dict(global_pool="avg"), MAE),
        ("deit3_small_patch16_224", {}, "deit3_small_patch16_224"),
        ("deit_tiny_distilled_patch16_224", {}, "deit_tiny_distilled_patch16_224"),
        ("vit_small_plus_patch16_dinov3", {}, "vit_small_plus_patch16_dinov3"),
    ],
)
@torch.no_grad()
def test_timms_keys_give_the_backbone_of_timms_directory(model_name, options, requested_name):
    write_timm_file(model_name, options)
    source = f"w.pth@model={requested_name}"
    assert_same_backbone(source, "vit", num_heads=2)
    images = torch.randn(1, 3, 64, 64)
    expected = open_pretrained_vit("vit")(images, 4, 4)
    assert_close(open_pretrained_vit(f"{source}@num_heads=2")(images, 4, 4), expected)


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def replace_in_keys(pattern, replacement, state):
    return {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}


def scale_tensors(state):
    return {key: 2 * tensor for key, tensor in state.items()}


def test_containers_prefixes_and_formats_give_the_same_tensors():
    state = build_meta_state("dinov2")
    torch.save(state, "clean.pth")
    arguments = argparse.Namespace(output_dir=Path("run"), mean=None)
    chunked_state = replace_in_keys(r"blocks\.(\d)", r"blocks.\1.\1", state)
    contents = {
        "a.pt": dict(state_dict=add_prefix("module._orig_mod.", state), epoch=3),
        "b.bin": dict(model=add_prefix("_orig_mod.module.module.", state), args=arguments),
        "c.PTH": dict(model=dict(state_dict=replace_in_keys(r"(\.\d\.)", r"\1_orig_mod.", state))),
        "d.pth": dict(teacher={**add_prefix("backbone.", chunked_state), "x": torch.ones(1)}),
        "e.pth.tar": dict(state_dict=scale_tensors(state), state_dict_ema=state),
        "f.pth": {**state, "head.weight": torch.ones(3, 32), "decoder_norm.bias": torch.ones(8)},
        "g@2x.pth": {key: tensor.double() for key, tensor in state.items()},
        "i@epoch=3.ckpt": state,
        # mmengine's EMAHook swaps the two, so that `state_dict` has the averaged weights.
        "j.pth": dict(
            state_dict=add_prefix("backbone.", state),
            ema_state_dict=dict(
                add_prefix("module.backbone.", scale_tensors(state)), steps=torch.tensor(9)
            ),
        ),
    }
    for file_name, content in contents.items():
        torch.save(content, file_name)
    save_file(add_prefix("module.", state), "h.safetensors")
    expected = read_vit_file("clean.pth").state
    for file_name in (*contents, "h.safetensors"):
        assert_close(read_vit_file(file_name).state, expected, atol=0, rtol=0)
        assert mmveca.load_backbone(file_name, num_heads=2).arch.num_layers == 2


@pytest.mark.parametrize(
    ("architecture", "file_name", "expected_name", "expected_license"),
    [
        ("vit_giant_patch14_reg4_dinov2", "w.pth", "vit_giant_patch14_reg4_dinov2.lvd142m", None),
        ("deit3_small_patch16_224", "w.pth", "deit3_small_patch16_224.fb_in1k", None),
        ("vit_base_patch16_224", "mae_pretrain_vit_base (1).pth", MAE, "cc-by-nc-4.0"),
        (
            "vit_large_patch16_dinov3_qkvb",
            "dinov3_vitl16_pretrain_sat493m-eadcf0ff.pth",
            "vit_large_patch16_dinov3_qkvb.sat493m",
            "dinov3-license",
        ),
    ],
)
def test_shapes_or_the_published_file_name_identify_the_model(
    architecture, file_name, expected_name, expected_license
):
    candidate = recognize_full_size_file(architecture, file_name)
    assert candidate.name == expected_name
    assert candidate.num_heads == build_skeleton(architecture).blocks[0].attn.num_heads
    assert candidate.config.license == expected_license


@pytest.mark.parametrize(
    ("architecture", "expected_choices"),
    [
        ("vit_base_patch16_224", rf"(?s)(?=.*mean \(0.5, .*augreg)(?=.*mean \(0.485, .*{MAE})"),
        ("vit_large_patch16_dinov3", "(?s)lvd1689m.*sat493m"),
        ("vit_base_patch32_clip_224", "(?s)activation GELU.*activation QuickGELU"),
    ],
)
def test_models_with_equal_shapes_are_not_guessed(architecture, expected_choices):
    with pytest.raises(OptionError, match=expected_choices) as error:
        # One of timm's URLs ends in ViT-B_16.npz, but that name does not identify a model.
        recognize_full_size_file(architecture, "finetuned_ViT-B_16.pth")
    assert "`--model NAME`" in str(error.value)


def test_checkpoint_of_timms_training_script_states_its_model_and_normalization():
    arguments = argparse.Namespace(mean=[0.1, 0.2, 0.3], std=None)
    candidate = recognize_full_size_file("vit_base_patch16_224", "w.pth", arch=MAE, args=arguments)
    assert (candidate.config.mean, candidate.config.std) == ((0.1, 0.2, 0.3), IMAGENET["std"])


@pytest.mark.parametrize(
    "options", [dict(act_layer="quick_gelu"), dict(global_pool="max", fc_norm=False)], ids=str
)
@torch.no_grad()
def test_model_options_of_timms_training_script_are_applied(options):
    state = write_timm_file(TIMM_VIT, options)
    model_kwargs = dict(TIMM_OPTIONS, **options)
    arguments = argparse.Namespace(gp=model_kwargs.pop("global_pool", None))
    arguments.model_kwargs = model_kwargs
    torch.save(dict(state_dict=state, args=arguments), "w.pth")
    images = torch.randn(1, 3, 64, 64)
    expected = open_pretrained_vit("vit")(images, 4, 4)
    assert_close(open_pretrained_vit(f"w.pth@model=timm/{MAE}")(images, 4, 4), expected)


def test_following_each_errors_advice_converts_the_chosen_vit():
    state = write_timm_file(TIMM_VIT, {})
    torch.save(dict(student=scale_tensors(state), teacher=state), "w.pth")
    command = ["convert", "w.pth", "--out", "veca.pth"]
    source = "w.pth"
    for _ in range(2):  # The prefix is asked for first, and then the model and the head count.
        message = run_failing_command(*command).replace("NAME", MAE)
        message = re.sub(r"\bN\b", str(TIMM_OPTIONS["num_heads"]), message)
        command += shlex.split(re.search(r"add `(.*?)`", message)[1])
        source += re.search(r"append `(.*?)`", message)[1]
    assert "(cc-by-nc-4.0) applies" in run_command(*command)
    assert_same_backbone("veca.pth", "vit")
    assert_same_backbone(source, "vit")


def test_run_converts_its_file_once_and_its_checkpoint_keeps_the_licence(
    small_config, tmp_path, monkeypatch
):
    conversions = []
    record_calls(monkeypatch, "mmveca.distill.conversion.build_gathered_network", conversions)
    write_timm_file(TIMM_VIT, {})
    source = f"w.pth@model={MAE}@num_heads=2"
    config = small_config("seg", tmp_path)
    run_command("train", config, "--pretrained", tmp_path / source, "--max-iters", 1)
    assert len(conversions) == 1
    teacher = torch.load("run/iter_1.pth", weights_only=True)["meta"]["mmveca"]["teacher"]
    assert teacher == dict(name=source, license="cc-by-nc-4.0")
    expected_state = mmveca.load_backbone("vit").state_dict()
    trained_state = mmveca.load_backbone("run/iter_1.pth").state_dict()
    assert_close(trained_state, expected_state, atol=1e-4, rtol=0)


def test_file_initializes_a_configured_backbone_and_a_distiller():
    from mmveca.backbone import VECA

    file_name = "dinov3_vits16_pretrain_lvd1689m-08c60483.pth"
    torch.save(build_meta_state("dinov3"), file_name)
    expected = mmveca.load_backbone("vit")
    backbone = VECA(init_cfg=dict(type="Pretrained", checkpoint=file_name))
    backbone.init_weights()
    assert_close(backbone.state_dict(), expected.state_dict())

    teacher = f"{file_name}@model={DINOV3}"
    student_config = dict(expected.get_options(), type="VECA")
    distiller = VECADistiller(student_config, str(Path(teacher).absolute()), 32, inherit=True)
    distiller.init_weights()
    assert_close(distiller.backbone.state_dict(), expected.state_dict())
    assert distiller.source_model == dict(name=teacher, license="dinov3-license")


@pytest.mark.parametrize(
    ("changes", "arguments", "cause"),
    [
        ({}, "--model vit_base_patch16_224.mea", f"Did you mean '{MAE}'"),
        ({}, "--model resnet18", "not the name of a ViT"),
        ({}, "--model eva02_tiny_patch14_224 --num-heads 2", "not a VisionTransformer"),
        ({}, "--model vit_small_patch14_dinov2 --num-heads 2", 'Missing key.*"blocks.0.ls1.gamma"'),
        ({}, f"--model {MAE} --num-heads 3", "num_heads=3 does not divide"),
        ({}, "--num-heads 0", "positive integer"),
        ({"blocks.0.attn.qkv.lora_A": (2, 32)}, "", "no parameters for blocks.0.attn.qkv.lora_A"),
        ({"blocks.1.norm1.bias": (5,)}, f"--model timm/{MAE} --num-heads 2", "blocks.1.norm1.bias"),
        ({"pos_embed": (1, 13, 32)}, "", "not square"),
        ({"patch_embed.proj.weight": (32, 4, 16, 16)}, "", "not square and in RGB"),
    ],
)
def test_bad_file_or_flag_is_rejected_with_the_cause(changes, arguments, cause):
    state = write_timm_file(TIMM_VIT, {})
    torch.save({**state, **{key: torch.ones(shape) for key, shape in changes.items()}}, "w.pth")
    message = run_failing_command("convert", "w.pth", "--out", "veca.pth", *arguments.split())
    assert re.search(cause, message)
    assert not Path("veca.pth").exists()


@pytest.mark.parametrize(
    ("key", "cause"),
    [("rope_embed.periods", "base 100"), ("blocks.1.attn.qkv.bias_mask", "bias for the keys")],
)
def test_dinov3_tensor_that_timm_would_ignore_is_checked(key, cause):
    state = build_meta_state("dinov3")
    torch.save({**state, key: torch.ones_like(state[key])}, "w.pth")
    assert cause in run_failing_command("convert", "w.pth", "--out", "veca.pth")


def test_head_count_that_contradicts_the_rope_periods_is_rejected():
    torch.save(build_meta_state("dinov3"), "w.pth")
    with pytest.raises(OptionError, match="has 2 heads, not 4"):
        mmveca.load_backbone(f"w.pth@model={DINOV3}@num_heads=4")


def test_teacher_beside_a_nested_veca_backbone_is_not_converted():
    teacher_state = write_timm_file(TIMM_VIT, {})
    student_state = mmveca.load_backbone("vit").state_dict()
    torch.save(dict(network=student_state, teacher=teacher_state), "w.pth")
    assert not needs_conversion(torch.load("w.pth"))


@pytest.mark.parametrize(
    ("location", "options"),
    [
        ("https://example.invalid/w@epoch=3.pth", {}),
        ("https://example.invalid/w.pth?user=a@b=c", dict(model=f"timm/{MAE}", num_heads="2")),
        ("absent@epoch=3.pth", {}),
        ("w@prefix=a.pth", dict(prefix="teacher")),
        ("w@prefix=a.pth", dict(model="facebook/dinov2-base")),
    ],
)
def test_location_may_contain_an_at_sign_and_an_equals_sign(location, options):
    Path("w@prefix=a.pth").touch()
    assert parse_source(add_source_options(location, **options)) == Source(
        location, options=options
    )


def test_redaction_keeps_an_option_with_a_slash(tmp_path):
    source = f"w.pth@model=timm/{MAE}"
    assert redact_local_path(f"{tmp_path}/{source}") == source


def test_source_that_is_no_single_vit_file_is_explained():
    torch.save(build_meta_state("dinov2"), "w.pth")
    Path("alone.safetensors").write_bytes(Path("vit/model.safetensors").read_bytes())
    run_command("convert", "vit", "--out", "veca.pth")
    for source, cause in {
        "alone.safetensors": "needs the model's config.json",
        "veca.pth": "needs no conversion",
        "absent.pth": "absent.pth does not exist",
        "vit@num_heads=2": "Only a single file",
        "vit/model.safetensors@num_heads=2": "Only a single file",
        "w.pth@heads=2": "no option heads",
    }.items():
        assert cause in run_failing_command("convert", source, "--out", "other.pth")
    content = Path("w.pth").read_bytes()
    run_failing_command("convert", "w.pth@num_heads=2", "--out", "w.pth")
    assert Path("w.pth").read_bytes() == content


def test_url_is_converted_and_recorded_without_its_secrets(monkeypatch):
    state = build_meta_state("dinov2")
    requested_urls = []

    def download_mock_file(url, path):
        requested_urls.append(url)
        torch.save(state, path)

    monkeypatch.setenv("TORCH_HOME", "cache")
    monkeypatch.setattr(torch.hub, "download_url_to_file", download_mock_file)
    url = "https://user:password@example.invalid/w.pth?signature=abc"
    assert_same_backbone(url, "vit", num_heads=2)
    assert requested_urls == [url]
    run_command("convert", url, "--num-heads", 2, "--out", "veca.pth")
    teacher = torch.load("veca.pth", weights_only=True)["meta"]["mmveca"]["teacher"]
    assert teacher["name"] == redact_local_path(url) == "https://example.invalid/w.pth"
