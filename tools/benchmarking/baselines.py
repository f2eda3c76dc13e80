"""The backbones that VECA is compared with, each built by its own library."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from mmveca.errors import import_optional
from mmveca.nn import Arch

DINOV2_REGISTER_COUNT = 4
DINOV2_TABLE_SIDE = 37  # of the position embedding, in patches


def build_baseline(name: str, size: int, arch: str) -> nn.Module:
    """Build a baseline for images of `size` px. Only DINOv2 follows `arch`: the rest are Base."""
    if name == "dinov2":
        return Dinov2Baseline(get_dinov2_arch(arch))
    if name == "perceiver":
        return PerceiverBaseline()
    if name in ("swin", "vitdet"):
        models = import_optional("mmpretrain.models", f"--models {name}", extra="pretrain")
        if name == "swin":
            return models.SwinTransformer("base", drop_path_rate=0.0, pad_small_map=True)
        return models.ViTSAM("base", img_size=size, out_channels=0)  # SAM's encoder is ViTDet's.
    timm = import_optional("timm", f"--models {name}", extra="benchmark")
    if name == "maxvit":
        # By default, timm grows the attention window with the image size.
        window = max(side for side in range(1, 9) if size // 32 % side == 0)
        return timm.create_model(
            "maxvit_base_tf_224", img_size=size, transformer_window_size=(window, window)
        )
    if name == "deit":
        return timm.create_model("deit_base_patch16_224", dynamic_img_size=True)
    return timm.create_model("vit_base_patch16_dinov3")


def get_dinov2_arch(arch_name: str) -> Arch:
    """Return the named architecture with DINOv2's feed-forward width."""
    arch = Arch.parse(arch_name)
    return replace(arch, feedforward_channels=4 * arch.embed_dims)


def create_dinov2_config(arch: Arch, patch_size: int) -> Any:
    """Return transformers' config of DINOv2 with registers."""
    from transformers import Dinov2WithRegistersConfig

    return Dinov2WithRegistersConfig(
        hidden_size=arch.embed_dims,
        num_hidden_layers=arch.num_layers,
        num_attention_heads=arch.num_heads,
        num_register_tokens=DINOV2_REGISTER_COUNT,
        patch_size=patch_size,
        image_size=DINOV2_TABLE_SIDE * patch_size,
    )


class Dinov2Baseline(nn.Module):
    """transformers' DINOv2 with registers.

    Its patches are 14 px, so it takes a crop of 14/16 of each side to get VECA's token count.
    """

    def __init__(self, arch: Arch) -> None:
        super().__init__()
        transformers = import_optional("transformers", "--models dinov2", extra="distill")
        self.model = transformers.Dinov2WithRegistersModel(create_dinov2_config(arch, 14))

    def forward(self, images: Tensor) -> Tensor:
        height, width = (side // 16 * 14 for side in images.shape[2:])
        return self.model(images[..., :height, :width]).last_hidden_state


class PerceiverBaseline(nn.Module):
    """Perceiver IO with its convolutional stem, in its ImageNet configuration."""

    def __init__(self) -> None:
        super().__init__()
        transformers = import_optional("transformers", "--models perceiver", extra="distill")
        config = transformers.PerceiverConfig(
            num_blocks=8,
            num_self_attends_per_block=6,
            num_cross_attention_heads=1,
            num_latents=512,
            d_latents=1024,
            d_model=322,
            num_labels=1000,
        )
        self.model = transformers.PerceiverForImageClassificationConvProcessing(config)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits
