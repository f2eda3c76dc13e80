"""Attention scores that need no query or key projection of any patch.

RoPE rotates one half of each head by x, which is constant along a column, and the other half by y,
which is constant along a row. So for each line (row or column) of the grid, the core tokens' keys
and queries are rotated by the inverse of that line's angles and multiplied by the projection's
weight. A patch's score is then the sum of two dot products with its own token, one for its row and
one for its column. That costs `2 H C D` multiply-adds per patch instead of `D D`.

Shapes: as in `attention.py`, with `L` lines of `T` patches. Both directions of the attention are
computed together, as `G = H` or `G = 2 H` heads.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from mmveca.nn.chunked_attention import AttentionScores, ChunkedCoreAttention
from mmveca.nn.patches import Grid
from mmveca.nn.rope import rotate

# For the Base model with 8 core tokens, this is 9 MB of folded weights, which fit in the cache.
LINES_PER_CHUNK = 16
Norm = Callable[[Tensor], Tensor]


def compute_axial_scores(
    attention: ChunkedCoreAttention, patches: Tensor, norm: Norm, grid: Grid
) -> AttentionScores:
    """Compute `attention.compute_scores(norm(patches), grid.rotations)` for `[B, N, D]` patches."""
    attn = attention.attn
    core_vectors = []
    projections = []
    if attention.updates_patches:
        core_vectors.append(attention.keys)
        projections.append(attn.q_proj)
    if attention.updates_cores:
        core_vectors.append(attention.queries)
        projections.append(attn.k_proj)

    halves = (-1, 2, attn.head_dims // 2)
    weight = torch.cat([projection.weight for projection in projections])
    bias = torch.cat([projection.bias for projection in projections])
    x_cores, y_cores = torch.cat(core_vectors, dim=1).chunk(2, dim=-1)
    x_weight, y_weight = weight.unflatten(0, halves).unbind(1)
    x_bias, y_bias = bias.view(*halves, 1).unbind(1)

    rotations = grid.rotations.view(grid.rows, grid.columns, 2, -1, 2)
    rows = patches.unflatten(1, (grid.rows, grid.columns))
    columns = rows.transpose(1, 2)
    x_scores = _compute_line_scores(columns, norm, rotations[0, :, 0], x_cores, x_weight, x_bias)
    y_scores = _compute_line_scores(rows, norm, rotations[:, 0, 1], y_cores, y_weight, y_bias)
    scores = (y_scores + x_scores.transpose(1, 2)).flatten(1, 2).mT  # [B, G C, N]
    directions = scores.unflatten(1, (len(projections), attn.num_heads, -1)).unbind(1)
    patch_to_core = None
    core_to_patch = None
    if attention.updates_patches:
        patch_to_core = directions[0]
    if attention.updates_cores:
        core_to_patch = directions[-1]
    return AttentionScores(patch_to_core, core_to_patch)


def _compute_line_scores(
    lines: Tensor,  # [B, L, T, D]
    norm: Norm,
    rotations: Tensor,  # [L, d / 4, 2]
    cores: Tensor,  # [B, G, C, d / 2]
    weight: Tensor,  # [G, d / 2, D]
    bias: Tensor,  # [G, d / 2, 1]
) -> Tensor:
    """Compute one axis's term of the scores, `[B, L, T, G C]`."""
    batch_size, head_count, core_count, half_dims = cores.shape
    inverse_rotations = torch.stack((rotations[..., 0], -rotations[..., 1]), dim=-1)
    # [B, L, G C, d / 2]
    rotated = rotate(cores.flatten(1, 2).unsqueeze(1), inverse_rotations.unsqueeze(0))

    def fold_parameter(vectors: Tensor, parameter: Tensor) -> Tensor:
        """Multiply by `[G, d / 2, width]`, and return `[B L, width, G C]`."""
        product = vectors @ parameter
        return product.view(head_count * core_count, -1, parameter.shape[-1]).permute(1, 2, 0)

    scores = []
    for start in range(0, lines.shape[1], LINES_PER_CHUNK):
        chunk = slice(start, start + LINES_PER_CHUNK)
        vectors = rotated[:, chunk].permute(2, 0, 1, 3).reshape(head_count, -1, half_dims)
        folded_weight = fold_parameter(vectors, weight)
        folded_bias = fold_parameter(vectors, bias)
        products = torch.baddbmm(folded_bias, norm(lines[:, chunk]).flatten(0, 1), folded_weight)
        scores.append(products.unflatten(0, (batch_size, -1)))
    return torch.cat(scores, dim=1)
