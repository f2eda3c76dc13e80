"""Deterministic replacements for the toolboxes' ops whose CUDA kernels add atomically.

Under `randomness.deterministic=True` torch raises in these ops, and compiled mmcv runs them
regardless. Remove each replacement when its library has a deterministic kernel.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decompositions
from torch.utils.checkpoint import checkpoint

from mmveca.errors import OptionError

MAX_POOLING = 0  # mmcv's pool_mode
ROI_CHUNK_SIZE = 64  # bounds the `[RoIs, bins, channels, width]` intermediate
_stock_adaptive_avg_pool2d = F.adaptive_avg_pool2d
_stock_grid_sample = F.grid_sample
_stock_cumsum = Tensor.cumsum


@contextmanager
def use_deterministic_ops() -> Iterator[None]:
    """Apply the replacements within the block, if torch's deterministic mode is on."""
    with ExitStack() as patches:
        if torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for older torch
            replacements = {
                "torch.nn.functional.adaptive_avg_pool2d": adaptive_avg_pool2d,
                "torch.nn.functional.grid_sample": grid_sample,
                "torch.Tensor.cumsum": cumsum,
                "mmcv._ext.roi_align_backward": roi_align_backward,
                # This selects deformable attention's torch form, which calls `grid_sample`.
                "mmcv.ops.multi_scale_deform_attn.IS_CUDA_AVAILABLE": False,
            }
            for target, replacement in replacements.items():
                patches.enter_context(patch(target, replacement))
        yield


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """Pool by torch's decomposition, whose backward pass is a deterministic `index_put`."""
    if not input.requires_grad:
        return _stock_adaptive_avg_pool2d(input, output_size)
    if not isinstance(output_size, Sequence):
        output_size = (output_size, output_size)
    size_pairs = zip(output_size, input.shape[-2:], strict=True)
    sizes = [size or input_size for size, input_size in size_pairs]  # None keeps the input's size
    return decompositions.adaptive_avg_pool2d(input, sizes)


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Sample by torch's decomposition. Its large index tensors are recomputed, and not stored."""
    if input.ndim != 4 or not (input.requires_grad or grid.requires_grad):
        return _stock_grid_sample(input, grid, mode, padding_mode, align_corners)
    return checkpoint(
        decompositions.grid_sampler_2d,
        input,
        grid,
        ("bilinear", "nearest", "bicubic").index(mode),
        ("zeros", "border", "reflection").index(padding_mode),
        bool(align_corners),
        use_reentrant=False,
    )


def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Sum an integer mask before the cast to `dtype`: torch 2.1 raises on a floating-point sum."""
    if dtype is None or input.is_floating_point():
        return _stock_cumsum(input, dim, dtype=dtype)
    return _stock_cumsum(input, dim).to(dtype)


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    _argmax_y: Tensor,
    _argmax_x: Tensor,
    grad_input: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Add RoIAlign's gradient to `grad_input` by matrix products, one for each axis."""
    if pool_mode == MAX_POOLING:
        raise OptionError(
            "RoIAlign with pool_mode='max' has no deterministic gradient. Set pool_mode='avg', or "
            "randomness.deterministic=False."
        )
    dtype = torch.promote_types(grad_output.dtype, torch.float32)
    height, width = grad_input.shape[2:]
    boxes = rois[:, 1:].to(dtype) * spatial_scale - 0.5 * aligned
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    if not aligned:
        box_sizes = box_sizes.clamp(min=1)
    for image_index, image_grad in enumerate(grad_input):
        roi_indices = (rois[:, 0] == image_index).nonzero()[:, 0]
        for first in range(0, len(roi_indices), ROI_CHUNK_SIZE):
            chunk = roi_indices[first : first + ROI_CHUNK_SIZE]
            x_weights = _compute_bin_weights(
                boxes[chunk, 0], box_sizes[chunk, 0], aligned_width, width, sampling_ratio
            )
            y_weights = _compute_bin_weights(
                boxes[chunk, 1], box_sizes[chunk, 1], aligned_height, height, sampling_ratio
            )
            with torch.autocast(grad_input.device.type, enabled=False):
                row_grads = torch.einsum("kcpq,kqx->kpcx", grad_output[chunk].to(dtype), x_weights)
                image_grad += torch.einsum("kpy,kpcx->cyx", y_weights, row_grads)


def _compute_bin_weights(
    starts: Tensor, lengths: Tensor, bin_count: int, pixel_count: int, sampling_ratio: int
) -> Tensor:
    """Return `[RoIs, bin_count, pixel_count]`: each pixel's weight in each bin, along one axis."""
    bin_sizes = (lengths / bin_count)[:, None, None]
    sample_counts = bin_sizes.ceil().clamp(min=0)
    if sampling_ratio > 0:
        sample_counts = torch.full_like(bin_sizes, sampling_ratio)
    divisors = sample_counts.clamp(min=1)
    bins = torch.arange(bin_count, device=starts.device)[:, None]
    samples = torch.arange(int(sample_counts.max()), device=starts.device)
    positions = starts[:, None, None] + (bins + (samples + 0.5) / divisors) * bin_sizes
    is_valid = (samples < sample_counts) & (positions >= -1) & (positions <= pixel_count)
    pixels = torch.arange(pixel_count, device=starts.device)
    distances = (positions.clamp(0, pixel_count - 1)[..., None] - pixels).abs()
    return ((1 - distances).clamp(min=0) * is_valid[..., None]).sum(dim=2) / divisors
