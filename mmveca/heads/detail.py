"""A convolutional encoder for detail finer than a patch, and a feature pyramid on both encoders."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel, BaseModule
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement
from torch import Tensor, nn
from torchvision.models import resnet18

from mmveca.checkpoints.loading import adapt_kernel_to_bands, list_state_mismatches
from mmveca.checkpoints.reading import read_checkpoint
from mmveca.config_tree import InitConfig, Options
from mmveca.console import get_logger
from mmveca.errors import OptionError, WeightsError, format_truncated_list, import_optional
from mmveca.wrappers import get_backbone

DETAIL_CHANNELS = (64, 64, 128, 256)  # at strides 2, 4, 8 and 16
CHANNEL_DROPOUT = 0.2  # of the backbone's features, which a small training set would overfit
RESNET_PARTS = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3")
BAND_OPTIONS = ("in_channels", "rgb_channels")  # the detail path inherits these from the backbone
# Takes a training batch's samples and its padded (height, width). Returns the backbone's output.
FeatureLoader = Callable[[list[BaseDataElement], Sequence[int]], tuple[Tensor, ...]]


def build_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def resize_like(features: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(features, like.shape[2:], mode="bilinear", align_corners=False)


def read_resnet_weights(source: str) -> dict[str, Tensor]:
    """Read a state dict from a file, a URL, or one of timm's repositories on Hugging Face."""
    if source.startswith("timm/") and not os.path.exists(source):
        hub = import_optional("huggingface_hub", source, extra="distill")
        try:
            source = hub.hf_hub_download(source, "model.safetensors")
        except Exception as error:  # The client raises its own exception types.
            raise WeightsError(
                f"{source} could not be downloaded ({type(error).__name__}).\nFetch its "
                "model.safetensors on a machine with a network, and copy ~/.cache/huggingface from "
                "there. To start from random weights, add --pretrained none."
            ) from None
    return read_checkpoint(source)


@MODELS.register_module()
class DetailPath(BaseModule):
    """A ResNet-18 up to stride 16, for a model's `detail` option or as a backbone.

    Args:
        pretrained: A ResNet-18 with torchvision's keys, from any source of `read_resnet_weights`.
        rgb_channels: As in `VECA`.
        frozen_parts: The names in `RESNET_PARTS` whose parameters are frozen. Their BatchNorm
            statistics are still updated.
    """

    is_init: bool

    def __init__(
        self,
        in_channels: int = 3,
        pretrained: str | None = None,
        rgb_channels: Sequence[int] | None = None,
        init_cfg: InitConfig = None,
        frozen_parts: Sequence[str] = (),
    ) -> None:
        super().__init__(init_cfg)
        unknown_parts = set(frozen_parts) - set(RESNET_PARTS)
        if unknown_parts:
            raise OptionError(f"frozen_parts takes any of {RESNET_PARTS}, and not {unknown_parts}.")
        self.in_channels = in_channels
        self.pretrained = pretrained
        self.rgb_channels = rgb_channels
        resnet = resnet18()
        resnet.conv1 = nn.Conv2d(
            in_channels, DETAIL_CHANNELS[0], kernel_size=7, stride=2, padding=3, bias=False
        )
        self.resnet = nn.ModuleDict({name: getattr(resnet, name) for name in RESNET_PARTS})
        for name in frozen_parts:
            self.resnet[name].requires_grad_(False)

    def init_weights(self) -> None:
        if self.pretrained and not self.is_init:
            self._load_weights(self.pretrained)
        super().init_weights()

    def _load_weights(self, source: str) -> None:
        expected = self.resnet.state_dict()
        stored = read_resnet_weights(source)
        state_dict = {name: tensor for name, tensor in stored.items() if name in expected}
        if self.rgb_channels is not None and "conv1.weight" in state_dict:
            state_dict["conv1.weight"] = adapt_kernel_to_bands(
                state_dict["conv1.weight"], self.in_channels, list(self.rgb_channels)
            )
        mismatches = list_state_mismatches(expected, state_dict)
        if mismatches:
            summary = format_truncated_list(mismatches, 3, "; ")
            raise WeightsError(
                f"{source} does not fit the detail path: {summary}. "
                "Use a ResNet-18 from timm or torchvision."
            )
        self.resnet.load_state_dict(state_dict)
        get_logger().info(f"Loaded {len(state_dict)} detail tensors from {source}.")

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the feature maps at strides 2, 4, 8 and 16 of `[B, C, H, W]` images."""
        features = images.contiguous(memory_format=torch.channels_last)  # the faster format
        outputs = []
        for name, module in self.resnet.items():
            features = module(features)
            if name == "relu" or name.startswith("layer"):
                outputs.append(features)
        return tuple(outputs)


def build_detail_path(model: BaseModel, config: Options | None) -> nn.Module | None:
    """Build the `detail` option of `model`, for the same bands as its backbone."""
    if not config:
        return None
    defaults = {key: getattr(get_backbone(model), key, None) for key in BAND_OPTIONS}
    defaults = {key: value for key, value in defaults.items() if value is not None}
    return MODELS.build({**defaults, **config})


@MODELS.register_module()
class DetailPyramid(BaseModule):
    """A feature pyramid on a `DetailPath`, which the backbone's features enter at stride 16.

    Its inputs are the backbone's feature maps, followed by the detail path's.

    Args:
        in_channels: The width of each backbone feature map.
        num_outs: The number of levels. Their strides double from 4.
    """

    def __init__(self, in_channels: Sequence[int], out_channels: int, num_outs: int) -> None:
        super().__init__()
        widths = DETAIL_CHANNELS[1:]
        if num_outs < len(widths):
            raise OptionError(f"DetailPyramid has at least {len(widths)} levels, not {num_outs}.")
        self.join = nn.Sequential(
            nn.BatchNorm2d(sum(in_channels), affine=False),
            nn.Dropout2d(CHANNEL_DROPOUT),
            nn.Conv2d(sum(in_channels), out_channels, 1),
        )
        self.laterals = nn.ModuleList(nn.Conv2d(width, out_channels, 1) for width in widths)
        self.levels = nn.ModuleList(
            build_conv_block(out_channels, out_channels) for _ in range(num_outs)
        )

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        backbone_features = torch.cat(list(inputs[: -len(DETAIL_CHANNELS)]), dim=1)
        features = self.join(backbone_features.contiguous(memory_format=torch.channels_last))
        details = inputs[-len(self.laterals) :]
        merged: list[Tensor] = []
        for lateral, detail in zip(self.laterals[::-1], details[::-1], strict=True):
            features = lateral(detail) + resize_like(features, detail)
            merged.insert(0, features)
        outputs = [level(source) for level, source in zip(self.levels, merged, strict=False)]
        for level in self.levels[len(merged) :]:
            outputs.append(level(F.max_pool2d(outputs[-1], 2, ceil_mode=True)))
        return tuple(outputs)
