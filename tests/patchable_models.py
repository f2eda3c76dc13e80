"""Tiny models of transformers' and timm's real classes, for the tests of `patch_attention`."""

import pytest
import torch

SIZES = dict(
    hidden_size=32, num_hidden_layers=4, num_attention_heads=2, patch_size=8, image_size=64
)
VIT_SIZES = dict(SIZES, intermediate_size=40)
DPT_HEAD = dict(neck_hidden_sizes=[8, 8, 8, 8], fusion_hidden_size=8)
DEPTH_BACKBONE = dict(SIZES, model_type="dinov2", out_indices=[1, 2, 3, 4])
EOMT_OPTIONS = dict(SIZES, num_queries=5, num_blocks=2, num_upscale_blocks=1, num_labels=3)
# A model's class, its config's class, and the config's options
TRANSFORMERS_MODELS = {
    "dinov2": ("Dinov2Model", "Dinov2Config", SIZES),
    "dinov2 registers": ("Dinov2WithRegistersModel", "Dinov2WithRegistersConfig", SIZES),
    "dinov3": ("DINOv3ViTModel", "DINOv3ViTConfig", dict(VIT_SIZES, num_register_tokens=4)),
    "vit": ("ViTForImageClassification", "ViTConfig", VIT_SIZES),
    "siglip": ("SiglipVisionModel", "SiglipVisionConfig", VIT_SIZES),
    "eomt": ("EomtForUniversalSegmentation", "EomtConfig", EOMT_OPTIONS),
    "dpt": (
        "DPTForDepthEstimation",
        "DPTConfig",
        dict(VIT_SIZES, backbone_out_indices=[0, 1, 2, 3], **DPT_HEAD),
    ),
    "depth anything": (
        "DepthAnythingForDepthEstimation",
        "DepthAnythingConfig",
        dict(
            backbone_config=dict(DEPTH_BACKBONE, reshape_hidden_states=False),
            patch_size=8,
            reassemble_hidden_size=32,
            **DPT_HEAD,
        ),
    ),
}
TIMM_SIZES = dict(
    embed_dim=32,
    depth=4,
    num_heads=2,
    patch_size=8,
    img_size=64,
    num_classes=3,
    dynamic_img_size=True,
)
TIMM_MODELS = {
    "timm vit": "vit_tiny_patch16_224",
    "timm dinov2": "vit_small_patch14_reg4_dinov2",
    "timm dinov3": "vit_small_patch16_dinov3",
    "timm siglip": "vit_base_patch16_siglip_224",
    "timm eva02": "eva02_base_patch14_224",
}
FAMILIES = [*TRANSFORMERS_MODELS, *TIMM_MODELS]


def build_model(family, **options):
    """Build a model in eval mode, with weights large enough for attention to matter."""
    if family in TIMM_MODELS:
        model = build_timm_model(TIMM_MODELS[family], **{**TIMM_SIZES, **options})
    else:
        class_name, config_name, defaults = TRANSFORMERS_MODELS[family]
        model = build_transformers_model(class_name, config_name, **{**defaults, **options})
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim in (2, 4) and parameter.numel():
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def build_timm_model(name, **options):
    return pytest.importorskip("timm").create_model(name, **options)


def build_transformers_model(class_name, config_name, **options):
    import transformers

    if not hasattr(transformers, class_name):
        pytest.skip(f"this version of transformers has no {class_name}")
    model_class = getattr(transformers, class_name)
    config = getattr(transformers, config_name)(**options)
    model = model_class(config)
    if class_name.startswith("DPT") and config._attn_implementation != "sdpa":
        pytest.skip("this version of transformers computes DPT's attention itself")
    return model


def compute_output(model, images):
    """Return the model's main output."""
    output = model(images)
    if isinstance(output, torch.Tensor):
        return output
    return output.get("masks_queries_logits", output[0])
