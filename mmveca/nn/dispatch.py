"""The choice among the implementations of gathered attention: two sets of kernels, and torch."""

from __future__ import annotations

import torch
from torch import Tensor

from mmveca.nn import fused, gathered
from mmveca.nn.patches import Grid, get_windows
from mmveca.nn.stable import fused as stable_fused


def configure_gathering(grid: Grid, window: int, tokens: Tensor, num_heads: int) -> Grid:
    """Add to `grid` its windows, and its `core_mask` if `fused.py` can take these `tokens`.

    Only the batch size, the width, the dtype and the device of the `[B, ..., D]` tokens matter.
    """
    if not window:
        return grid
    grid = grid._replace(windows=get_windows(grid.rows, grid.columns, window, tokens))
    if grid.allow_kernels and grid.core_count and fused.can_use_kernels(tokens, num_heads):
        return grid._replace(core_mask=fused.create_core_mask(grid.core_count, tokens))
    return grid


def has_kernels(grid: Grid, q: Tensor) -> bool:
    """Return whether `compute_attention` runs Triton kernels for these queries."""
    return grid.core_mask is not None or stable_fused.can_use_kernels(q, grid)


def compute_attention(
    grid: Grid, q: Tensor, k: Tensor, v: Tensor, clusters: Tensor
) -> tuple[Tensor, Tensor]:
    """Return what `gathered.compute_attention` does, through the fastest implementation."""
    if grid.core_mask is not None:
        qkv = torch.stack([heads.transpose(1, 2) for heads in (q, k, v)], dim=2)
        return fused.compute_attention(grid, qkv, clusters)
    if stable_fused.can_use_kernels(q, grid):
        return gathered.compute_attention(grid, q, k, v, clusters, stable_fused.compute_attention)
    return gathered.compute_attention(grid, q, k, v, clusters)
