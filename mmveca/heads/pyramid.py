"""A feature pyramid from one feature map (Li et al., "Exploring Plain ViT Backbones", 2022)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmveca.config_tree import InitConfig
from mmveca.errors import OptionError
from mmveca.heads.convolutions import convolve
from mmveca.nn.fast import ScratchBuffer
from mmveca.nn.runtime import UnmodifiedCheck, disable_autocast, is_tracing

SCALES = (4, 2, 1, 0.5, 0.25)


@MODELS.register_module()
class ChannelLayerNorm(nn.LayerNorm):
    """LayerNorm over the channels of `[B, C, H, W]`. Usable as `norm_cfg=dict(type=...)`."""

    def forward(self, features: Tensor) -> Tensor:
        normalized = super().forward(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        # The memory format is preserved, because mmcv's compiled ops assume NCHW.
        if features.is_contiguous():
            return normalized.contiguous()
        return normalized


_is_unmodified_level = UnmodifiedCheck(
    nn.Sequential, nn.Conv2d, nn.ConvTranspose2d, nn.GELU, nn.MaxPool2d, ChannelLayerNorm
)


@MODELS.register_module()
class SimplePyramid(BaseModule):
    """A neck that resamples the backbone's last feature map by each of `scales`.

    It then subsamples the coarsest level until there are `num_outs` levels. With 16 px patches, the
    defaults give strides 4, 8, 16, 32 and 64, and `scales=(2, 1, 0.5)` gives 8 to 128.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int = 256,
        *,
        scales: Sequence[float] = (4, 2, 1, 0.5),
        num_outs: int = 5,
        init_cfg: InitConfig = None,
    ) -> None:
        super().__init__(init_cfg)
        if not isinstance(in_channels, int):
            raise OptionError(
                "SimplePyramid takes one feature map, so in_channels must be one number, not "
                f"{in_channels!r}. Set it to the backbone's width."
            )
        if not 0 < len(scales) <= num_outs:
            raise OptionError(
                f"SimplePyramid needs 1 to num_outs ({num_outs}) scales; got scales={scales}."
            )
        self.in_channels = in_channels
        self.num_outs = num_outs
        self.levels = nn.ModuleList(
            _build_level(in_channels, out_channels, scale) for scale in scales
        )

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return `num_outs` contiguous NCHW feature maps, as mmcv's compiled ops require."""
        outputs = self._compute_levels(self.select_input(feature_maps), keep_dtype=False)
        return tuple(output.contiguous() for output in outputs)

    def forward_channels_last(self, feature_map: Tensor) -> tuple[Tensor, ...]:
        """Compute the levels from `select_input`'s result, with no NCHW or fp32 copies."""
        return self._compute_levels(feature_map, keep_dtype=True)

    def select_input(self, feature_maps: Sequence[Tensor]) -> Tensor:
        """Return the last feature map as channels-last, which saves two copies in each norm."""
        channels = feature_maps[-1].shape[1]
        if channels != self.in_channels:
            raise OptionError(
                f"The backbone gives {channels} channels, and the neck expects "
                f"{self.in_channels}. Set model.neck.in_channels={channels}."
            )
        return feature_maps[-1].contiguous(memory_format=torch.channels_last)

    def _compute_levels(self, feature_map: Tensor, keep_dtype: bool) -> tuple[Tensor, ...]:
        scratch = ScratchBuffer()
        outputs = [_apply_level(level, feature_map, scratch, keep_dtype) for level in self.levels]
        while len(outputs) < self.num_outs:
            outputs.append(F.max_pool2d(outputs[-1], kernel_size=1, stride=2))
        return tuple(outputs)


def _apply_level(level: Any, features: Tensor, scratch: ScratchBuffer, keep_dtype: bool) -> Tensor:
    """Compute `level(features)`, with the faster convolutions unless `level` was modified."""
    if not _is_unmodified_level(level):
        return level(features)
    for layer in level:
        if keep_dtype and isinstance(layer, ChannelLayerNorm):
            features = _normalize_in_input_dtype(layer, features)
        else:
            features = convolve(layer, features, scratch)
    return features


def _normalize_in_input_dtype(norm: ChannelLayerNorm, features: Tensor) -> Tensor:
    """Apply `norm` without autocast's fp32 copies. The kernel still accumulates in fp32."""
    pixels = features.permute(0, 2, 3, 1)
    if is_tracing():
        # Inductor fuses these steps. Ending in a view would fail its layout optimization on a CPU,
        # which cannot order the symbolic strides of a view that the backward pass needs.
        normalized = F.layer_norm(pixels.float(), norm.normalized_shape, eps=norm.eps)
        scaled = normalized.permute(0, 3, 1, 2) * norm.weight[:, None, None]
        return (scaled + norm.bias[:, None, None]).to(features.dtype)
    weight = norm.weight.to(features.dtype)
    bias = norm.bias.to(features.dtype)
    with disable_autocast(features.device):
        normalized = F.layer_norm(pixels, norm.normalized_shape, weight, bias, norm.eps)
    return normalized.permute(0, 3, 1, 2)


def _build_level(in_channels: int, out_channels: int, scale: float) -> nn.Sequential:
    if scale not in SCALES:
        raise OptionError(f"SimplePyramid's scales are 4, 2, 1, 0.5 and 0.25, not {scale!r}.")
    resampling_layers: list[nn.Module] = []
    if scale == 4:
        resampling_layers = [
            _build_2x_upsampling(in_channels),
            ChannelLayerNorm(in_channels // 2),
            nn.GELU(),
            _build_2x_upsampling(in_channels // 2),
        ]
    elif scale == 2:
        resampling_layers = [_build_2x_upsampling(in_channels)]
    elif scale < 1:
        resampling_layers = [nn.MaxPool2d(int(1 / scale), ceil_mode=True)]
    return nn.Sequential(
        *resampling_layers,
        nn.Conv2d(in_channels // int(max(scale, 1)), out_channels, kernel_size=1, bias=False),
        ChannelLayerNorm(out_channels),
        nn.Conv2d(out_channels, out_channels, kernel_size=3, padding=1, bias=False),
        ChannelLayerNorm(out_channels),
    )


def _build_2x_upsampling(in_channels: int) -> nn.Module:
    return nn.ConvTranspose2d(in_channels, in_channels // 2, kernel_size=2, stride=2)
