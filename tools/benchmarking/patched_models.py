"""DINOv2 as the users of transformers and timm call it, with and without `patch_attention`.

Its patches are 16 px, so that it has the layers and the token count of the `gathered` backbone.
"""

from __future__ import annotations

from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from benchmarking.baselines import (
    DINOV2_REGISTER_COUNT,
    DINOV2_TABLE_SIDE,
    create_dinov2_config,
    get_dinov2_arch,
)
from mmveca.errors import import_optional

PATCH_SIZE = 16


class PipelineModel(nn.Module):
    """transformers' classification pipeline, from PIL images at their own size to labels."""

    def __init__(self, arch_name: str, device: torch.device) -> None:
        super().__init__()
        transformers = import_optional("transformers", "--models pipeline", extra="distill")
        config = create_dinov2_config(get_dinov2_arch(arch_name), PATCH_SIZE)
        self.model = transformers.Dinov2WithRegistersForImageClassification(config)
        processor = transformers.BitImageProcessor(do_resize=False, do_center_crop=False)
        self.pipeline = transformers.pipeline(
            "image-classification", self.model, image_processor=processor, device=device
        )
        self._images: dict[int, Image.Image] = {}

    def forward(self, images: Tensor) -> Any:
        """Classify random PIL images with the batch size and the side of `images`."""
        batch_size, _, side, _ = images.shape
        if side not in self._images:
            pixels = torch.randint(256, (side, side, 3), dtype=torch.uint8)
            self._images[side] = Image.fromarray(pixels.numpy())
        return self.pipeline([self._images[side]] * batch_size, batch_size=batch_size)


def build_timm_model(arch_name: str, device: torch.device) -> nn.Module:
    """Build timm's DINOv2 with registers, for any image size."""
    timm = import_optional("timm", "--models timm", extra="benchmark")
    arch = get_dinov2_arch(arch_name)
    model = timm.create_model(
        "vit_base_patch14_reg4_dinov2",
        embed_dim=arch.embed_dims,
        depth=arch.num_layers,
        num_heads=arch.num_heads,
        reg_tokens=DINOV2_REGISTER_COUNT,
        patch_size=PATCH_SIZE,
        img_size=DINOV2_TABLE_SIDE * PATCH_SIZE,
        dynamic_img_size=True,
    )
    return model.to(device)


MODEL_BUILDERS = {"pipeline": PipelineModel, "timm": build_timm_model}
