"""The U-Net baseline of `tools/compare.py`. Stored plans import this module by name."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmveca.config_tree import InitConfig
from mmveca.errors import import_optional


@MODELS.register_module()
class SmpUNet(nn.Module):
    """segmentation_models_pytorch's U-Net on timm's pretrained ResNet-18, without a classifier.

    `rgb_channels` and `init_cfg` are unused. The resolver passes them to every backbone.
    """

    def __init__(
        self,
        in_channels: int = 3,
        rgb_channels: Sequence[int] | None = None,
        init_cfg: InitConfig = None,
    ) -> None:
        super().__init__()
        smp = import_optional("segmentation_models_pytorch", "The U-Net", extra="benchmark")
        self.in_channels = in_channels
        self.unet = smp.Unet("tu-resnet18.a1_in1k", in_channels=in_channels)
        self.unet.segmentation_head = nn.Identity()
        # Remove the last ReLU, as `UShapedHead` does. With it, short runs miss rare classes.
        self.unet.decoder.blocks[-1].conv2[-1] = nn.Identity()

    def forward(self, images: Tensor) -> tuple[Tensor]:
        """Map `[B, C, H, W]` images to `[B, 16, H, W]` features, channels-last as in `fit`."""
        return (self.unet(images.contiguous(memory_format=torch.channels_last)),)
