"""The patch embedding, and the geometry of the patch grid."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmveca.nn.runtime import (
    UnmodifiedCheck,
    cache_by_shape,
    disable_autocast,
    is_experimental_gpu,
    is_tracing,
    upcast_to_float32,
)
from mmveca.nn.tokens import TokenSubset

HALO = 1  # A window's keys extend this many patches beyond each of its edges.
_is_unmodified_conv = UnmodifiedCheck(nn.Conv2d)


class Windows(NamedTuple):
    """A partition of the patch grid into `W` attention windows.

    Attributes:
        query_indices: `[W, Q]`, the patches of each window.
        key_indices: `[W, K]`, the patches that they attend to: the window's own and its halo.
        is_inside: `[W, K]`, False where a key would lie outside the image.
        output_indices: `[N]`, the index of each patch among the `W * Q` outputs.
    """

    query_indices: Tensor
    key_indices: Tensor
    is_inside: Tensor
    output_indices: Tensor


@cache_by_shape
def get_windows(rows: int, columns: int, side: int, like: Tensor) -> Windows:
    """Partition a grid of `rows` x `columns` patches into windows of `side` x `side`."""
    device = like.device
    height = side
    width = side
    if not is_tracing():
        # A window that is larger than the image would only add padding.
        height = min(side, rows)
        width = min(side, columns)

    def list_patches(halo: int) -> tuple[Tensor, Tensor]:
        y = _compute_window_ranges(rows, height, halo, device)[:, None, :, None]
        x = _compute_window_ranges(columns, width, halo, device)[None, :, None, :]
        is_inside = (y >= 0) & (y < rows) & (x >= 0) & (x < columns)
        indices = (y * columns + x) * is_inside
        return indices.flatten(2).flatten(0, 1), is_inside.flatten(2).flatten(0, 1)

    y = torch.arange(rows, device=device)[:, None]
    x = torch.arange(columns, device=device)
    window_indices = y // height * ((columns + width - 1) // width) + x // width
    output_indices = (window_indices * height + y % height) * width + x % width
    query_indices, _ = list_patches(0)
    key_indices, is_inside = list_patches(HALO)
    return Windows(query_indices, key_indices, is_inside, output_indices.flatten())


def _compute_window_ranges(length: int, side: int, halo: int, device: torch.device) -> Tensor:
    """Return `[windows, side + 2 halo]`, the indices that each window covers along one axis."""
    starts = side * torch.arange((length + side - 1) // side, device=device)
    return starts[:, None] + torch.arange(-halo, side + halo, device=device)


class Grid(NamedTuple):
    """The patch grid of one forward pass, and the settings that its layers share.

    Attributes:
        rotations: `[1, tokens, d / 2, 2]` RoPE rotations, or None if no channel is rotated.
        core_count: The number of gathered core tokens.
        windows: The attention windows of a network with gathered core tokens.
        core_mask: Set if the kernels of `fused.py` run. They read it instead of `core_count`, so
            that one compiled layer serves every core count.
        allow_kernels: Whether the kernels of `nn/stable` may run otherwise.
        fold_projections: With learned core tokens, whether attention is `FoldedCoreAttention`.
        output_tokens: With learned core tokens, the tokens that a layer computes and returns.
    """

    rows: int
    columns: int
    rotations: Any
    core_count: int = 0
    windows: Windows | None = None
    core_mask: Tensor | None = None
    allow_kernels: bool = True
    fold_projections: bool = False
    output_tokens: TokenSubset = "all"


class PatchEmbed(nn.Module):
    """A linear embedding of patches. The image is zero-padded at the right and the bottom.

    With a `table_side`, a learned position embedding of that side length is resized to the patch
    grid and added.
    """

    def __init__(
        self,
        in_channels: int,
        embed_dims: int,
        patch_size: int,
        *,
        norm: bool,
        table_side: int = 0,
        antialias: bool = False,
    ) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.proj = nn.Conv2d(in_channels, embed_dims, patch_size, stride=patch_size)
        self.pos_embed: nn.Parameter | None = None
        if table_side:
            self.pos_embed = nn.Parameter(torch.zeros(1, embed_dims, table_side, table_side))
        self.antialias = antialias
        if antialias:
            # The option cannot be inferred from the weights, so the state dict records it.
            self.register_buffer("antialiased", torch.tensor(1))
        self.norm = nn.LayerNorm(embed_dims) if norm else nn.Identity()

    def forward(self, images: Tensor, positions: Tensor | None = None) -> Tensor:
        """Embed `[B, channels, H, W]` images as `[B, rows, columns, D]`.

        If `images` is part of a larger image, `positions` gives its patches' positions there.
        """
        size = self.patch_size
        height, width = images.shape[-2:]
        bottom_padding = (height + size - 1) // size * size - height
        right_padding = (width + size - 1) // size * size - width
        # A traced graph always pads, because it must not branch on the image size.
        if is_tracing() or bottom_padding or right_padding:
            images = F.pad(images, (0, right_padding, 0, bottom_padding))
        is_traced_training = is_tracing() and torch.is_grad_enabled()
        prefers_matmul = is_experimental_gpu(images.device) or is_traced_training
        if prefers_matmul and _is_unmodified_conv(self.proj):
            patches = self._project_with_matmul(images)
        else:
            patches = self.proj(images).permute(0, 2, 3, 1)
        if self.pos_embed is not None:
            rows, columns = patches.shape[1:3]
            table = self._resize_table(upcast_to_float32(self.pos_embed), rows, columns, positions)
            patches = patches + table.to(self.pos_embed.dtype)
        return self.norm(patches)

    def _resize_table(
        self, table: Tensor, rows: int, columns: int, positions: Tensor | None
    ) -> Tensor:
        """Resize the position embedding to `[rows, columns, D]`, with one matmul for each axis."""
        side = table.shape[-1]
        if positions is None or self.antialias:
            y_matrix = _get_resampling_matrix(rows, side, self.antialias, table)
            x_matrix = _get_resampling_matrix(columns, side, self.antialias, table)
        else:
            positions = positions.view(rows, columns, 2).to(table.dtype)
            y_matrix = _compute_bicubic_weights(positions[:, 0, 1], side)
            x_matrix = _compute_bicubic_weights(positions[0, :, 0], side)
        with disable_autocast(table.device):
            resized_rows = y_matrix @ table[0].permute(1, 2, 0).flatten(1)
            return torch.bmm(x_matrix.expand(rows, -1, -1), resized_rows.unflatten(1, (side, -1)))

    def _project_with_matmul(self, images: Tensor) -> Tensor:
        """Apply `proj` as a linear layer.

        Inductor (torch 2.14) specializes the backward graph on the strides of a convolution's saved
        input, and so recompiles for every larger image. cuDNN is slow on three input channels.
        """
        size = (-1, self.patch_size)
        patches = images.unflatten(3, size).unflatten(2, size).permute(0, 2, 4, 1, 3, 5)
        return F.linear(patches.flatten(3), self.proj.weight.flatten(1), self.proj.bias)


@cache_by_shape
def _get_resampling_matrix(length: int, side: int, antialias: bool, like: Tensor) -> Tensor:
    """Return `F.interpolate`'s bicubic weights as `[length, side]`, in ops that ONNX supports."""
    targets = torch.arange(length, device=like.device, dtype=like.dtype) + 0.5
    if not antialias:
        return _compute_bicubic_weights(2 * targets / (targets[-1] + 0.5) - 1, side)
    sources = torch.arange(side, device=like.device, dtype=like.dtype) + 0.5
    step = side / (targets[-1] + 0.5)
    distances = (sources - step * targets[:, None]).abs() / step.clamp(min=1)
    weights = _evaluate_cubic_kernel(distances, -0.5)
    return weights / weights.sum(dim=1, keepdim=True)


def _compute_bicubic_weights(positions: Tensor, side: int) -> Tensor:
    """Return `[len(positions), side]` weights at positions in (-1, 1), with replicated edges."""
    taps = torch.arange(-2, side + 2, device=positions.device)
    distances = ((positions[:, None] + 1) * side / 2 - 0.5 - taps).abs()
    is_source = taps.clamp(0, side - 1)[:, None] == torch.arange(side, device=positions.device)
    return (_evaluate_cubic_kernel(distances, -0.75)[:, :, None] * is_source).sum(dim=1)


def _evaluate_cubic_kernel(x: Tensor, a: float) -> Tensor:
    """Evaluate Keys' cubic convolution kernel with the parameter `a` at the distances `x`."""
    inner = ((a + 2) * x - (a + 3)) * x * x + 1
    outer = (((x - 5) * x + 8) * x - 4) * a
    return torch.where(x < 1, inner, outer) * (x < 2)


def compute_positions_at(
    row_indices: Tensor, column_indices: Tensor, grid_size: tuple[int, int]
) -> Tensor:
    """Return the part of `get_patch_positions(*grid_size)` at these rows and columns."""
    y = _normalize_indices(row_indices, grid_size[0])
    x = _normalize_indices(column_indices, grid_size[1])
    return torch.cartesian_prod(y, x).flip(1)


@cache_by_shape
def get_patch_positions(rows: int, columns: int, like: Tensor) -> Tensor:
    """Return the `[N, 2]` patch centers as (x, y), in row-major order. Each axis spans (-1, 1)."""
    y = _normalize_indices(torch.arange(rows, device=like.device, dtype=like.dtype), rows)
    x = _normalize_indices(torch.arange(columns, device=like.device, dtype=like.dtype), columns)
    x = x.unsqueeze(0).expand(rows, columns)
    y = y.unsqueeze(1).expand(rows, columns)
    return torch.stack((x, y), dim=-1).flatten(0, 1)


def _normalize_indices(indices: Tensor, length: int) -> Tensor:
    """Convert indices along an axis of `length` patches to centers in (-1, 1)."""
    return (2 * indices + 1) / length - 1


def jitter_positions(positions: Tensor, shift: float, rescale: float) -> Tensor:
    """Augment `[N, 2]` positions by a random shift of each axis and one log-uniform scale."""
    noise = 2 * torch.rand(3, device=positions.device, dtype=positions.dtype) - 1
    return (positions + shift * noise[:2]) * (math.log(rescale) * noise[2]).exp()
