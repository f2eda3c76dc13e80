"""Small ViTs of the real classes, saved as their libraries save pretrained models."""

import json
from pathlib import Path

import pytest
import torch

TRANSFORMERS_OPTIONS = dict(
    hidden_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=14, image_size=56
)
TIMM_OPTIONS = dict(embed_dim=32, depth=2, num_heads=2, img_size=64, num_classes=3)
NORMALIZATION = dict(mean=[0.2, 0.5, 0.7], std=[0.1, 0.5, 0.9])  # far from ImageNet's
TIMM_VIT = "vit_tiny_patch16_224"
DINOV3_OPTIONS = dict(num_register_tokens=4, intermediate_size=40, patch_size=16)
# Each has the arguments of `write_vit`.
VIT_FAMILIES = {
    "dinov2": ("Dinov2", {}),
    "dinov2 swiglu": ("Dinov2", dict(use_swiglu_ffn=True)),
    "dinov2 registers": ("Dinov2WithRegisters", dict(num_register_tokens=2)),
    "dinov3": ("DINOv3ViT", DINOV3_OPTIONS),
    "dinov3 swiglu": ("DINOv3ViT", dict(DINOV3_OPTIONS, use_gated_mlp=True, hidden_act="silu")),
    "vit": ("ViT", dict(intermediate_size=40, layer_norm_eps=1e-2)),
    "timm": (TIMM_VIT, {}),
    "timm clip": (TIMM_VIT, dict(pre_norm=True, patch_size=32, act_layer="quick_gelu")),
    "timm pooled": (TIMM_VIT, dict(class_token=False, global_pool="avg", qkv_bias=False)),
    "timm registers": (TIMM_VIT, dict(reg_tokens=2, no_embed_class=True, init_values=0.5)),
    "timm swiglu": ("vit_giant_patch14_dinov2", dict(mlp_ratio=4, img_size=56)),
    "timm distilled": ("deit_tiny_distilled_patch16_224", {}),
    "timm map": (TIMM_VIT, dict(class_token=False, global_pool="map")),
    "timm dinov3": ("vit_small_patch16_dinov3_qkvb", {}),
    "timm dinov3 swiglu": ("vit_small_plus_patch16_dinov3", {}),
}
VIT_DIRECTORY = "./vit"


def write_vit(model_name, options):
    """Save a ViT with noise in every parameter to `VIT_DIRECTORY`, and return that path.

    A lowercase `model_name` is timm's, and any other is the prefix of a transformers class.
    """
    if model_name.islower():
        _write_timm_vit(model_name, {**TIMM_OPTIONS, **options})
    else:
        _write_transformers_vit(model_name, {**TRANSFORMERS_OPTIONS, **options})
    return VIT_DIRECTORY


def write_family_vit(family):
    return write_vit(*VIT_FAMILIES[family])


def _write_timm_vit(model_name, options):
    timm = pytest.importorskip("timm")
    normalization = options.pop("pretrained_cfg_overlay", NORMALIZATION)
    model = timm.create_model(model_name, pretrained_cfg_overlay=normalization, **options)
    _perturb_parameters(model)
    timm.models._hub.save_for_hf(model, VIT_DIRECTORY, model_args=options, safe_serialization=True)


def _write_transformers_vit(class_prefix, options):
    import transformers

    if not hasattr(transformers, f"{class_prefix}Model"):
        pytest.skip(f"this version of transformers has no {class_prefix}")
    config = getattr(transformers, f"{class_prefix}Config")(**options)
    model = getattr(transformers, f"{class_prefix}Model")(config)
    _perturb_parameters(model)
    model.save_pretrained(VIT_DIRECTORY)
    settings = dict(image_mean=NORMALIZATION["mean"], image_std=NORMALIZATION["std"])
    Path(VIT_DIRECTORY, "preprocessor_config.json").write_text(json.dumps(settings))


@torch.no_grad()
def _perturb_parameters(model):
    for parameter in model.parameters():
        parameter.add_(0.15 * torch.randn_like(parameter))
