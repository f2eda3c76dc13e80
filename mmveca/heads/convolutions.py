"""Faster implementations of `nn.Conv2d` for CPU inference, and adaptive pooling as matmuls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from mmveca.heads.winograd import convolve_3x3
from mmveca.nn.fast import ScratchBuffer
from mmveca.nn.fast.linear import apply_linear, should_use_onednn
from mmveca.nn.runtime import UnmodifiedCheck, is_eager_cpu

_is_unmodified_conv = UnmodifiedCheck(nn.Conv2d)


def convolve(conv: Any, features: Tensor, scratch: ScratchBuffer) -> Tensor:
    """Compute `conv(features)` for any module. The `[B, C, H, W]` result may be channels-last."""
    if is_standard_conv(conv, 3):
        return convolve_3x3(features, conv.weight, conv.bias, scratch)
    if is_standard_conv(conv, 1) and should_use_onednn(features):
        pixels = apply_linear(features.permute(0, 2, 3, 1), conv.weight.flatten(1), conv.bias)
        return pixels.permute(0, 3, 1, 2)
    if is_standard_conv(conv, 1) and is_cpu_inference(features):
        # A matmul reads either memory format directly, whereas the convolution would reorder it.
        weight = conv.weight.flatten(1).T.expand(len(features), -1, -1)
        pixels = torch.bmm(features.flatten(2).mT, weight)
        if conv.bias is not None:
            pixels.add_(conv.bias)
        return pixels.unflatten(1, features.shape[2:]).permute(0, 3, 1, 2)
    return conv(features)


def is_standard_conv(conv: Any, kernel_size: int) -> bool:
    """Return whether `conv` is an unmodified, dense, size-preserving convolution of this size."""
    return (
        _is_unmodified_conv(conv)
        and conv.kernel_size == (kernel_size, kernel_size)
        and conv.padding == (kernel_size // 2, kernel_size // 2)
        and conv.stride == (1, 1)
        and conv.dilation == (1, 1)
        and conv.groups == 1
        and conv.padding_mode == "zeros"
    )


def is_cpu_inference(features: Tensor) -> bool:
    """Return whether `features` is processed eagerly on a CPU, without gradients."""
    return is_eager_cpu(features) and not torch.is_grad_enabled()


class MatmulAdaptiveAvgPool(nn.Module):
    """The equivalent of `pool` as two matmuls, which ONNX can export for any input size."""

    def __init__(self, pool: nn.AdaptiveAvgPool2d) -> None:
        super().__init__()
        size = pool.output_size
        self.output_size = size if isinstance(size, list | tuple) else (size, size)

    def forward(self, features: Tensor) -> Tensor:
        height, width = features.shape[2:]
        # A size of None keeps the input's length along that axis.
        y_matrix = compute_pooling_matrix(self.output_size[0] or height, height, features)
        x_matrix = compute_pooling_matrix(self.output_size[1] or width, width, features)
        return y_matrix @ features @ x_matrix.T


def compute_pooling_matrix(bin_count: int, length: int, like: Tensor) -> Tensor:
    """Return a `[bin_count, length]` matrix in which each bin averages the pixels it overlaps."""
    # Both the pixels' and the bins' edges are scaled by `bin_count`, to keep them integers.
    pixels = torch.arange(length, device=like.device)
    bin_starts = torch.arange(bin_count, device=like.device)[:, None] * length
    overlaps = ((pixels + 1) * bin_count > bin_starts) & (pixels * bin_count < bin_starts + length)
    weights = overlaps.to(like.dtype)
    return weights / weights.sum(dim=1, keepdim=True)
