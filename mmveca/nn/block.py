"""The transformer layers: `Block` for learned core tokens, and `GatheredBlock` for gathered ones.

Their `forward` methods run in training, on a GPU and in traced graphs. `fast/layer.py` has a second
implementation for inference on a CPU, and for inputs so large that a GPU needs chunks. It is not
used for a layer with a hook or a subclass. After changing the computation in this file, make the
same change there or set `fast_forms=False`.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmveca.nn import dispatch, fused
from mmveca.nn.arch import Arch
from mmveca.nn.attention import CoreAttention
from mmveca.nn.learned_cores import CoreMover
from mmveca.nn.patches import Grid
from mmveca.nn.projections import MultiHeadProjections
from mmveca.nn.rope import Rope
from mmveca.nn.tokens import select_tokens

Activation = Callable[[Tensor], Tensor]


def swiglu(hidden: Tensor) -> Tensor:
    """Gate the second half of the channels by the SiLU of the first half."""
    gate, value = hidden.chunk(2, dim=-1)
    return F.silu(gate) * value


class DropPath(nn.Module):
    """Stochastic depth. Its rate is a tensor, so that all layers share one compiled graph."""

    keep_rate: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.register_buffer("keep_rate", torch.tensor(1.0 - rate), persistent=False)

    def forward(self, update: Tensor) -> Tensor:
        if not self.training:
            return update
        noise = torch.rand(update.shape[0], 1, 1, device=update.device)
        return update * ((noise < self.keep_rate) / self.keep_rate)


class BaseBlock(nn.Module):
    """The norms, the feed-forward network and the residual connections of a layer."""

    def __init__(self, arch: Arch, drop_path_rate: float | None, activation: Activation) -> None:
        super().__init__()
        self.arch = arch
        self.activation = activation
        self.drop_path: DropPath | None = None
        if drop_path_rate is not None:
            self.drop_path = DropPath(drop_path_rate)

    def _add_sublayers(self, attention: nn.Module) -> None:
        embed_dims = self.arch.embed_dims
        hidden_dims = self.arch.feedforward_channels
        fc1_dims = 2 * hidden_dims if self.activation is swiglu else hidden_dims
        self.norm_attn = nn.LayerNorm(embed_dims)
        self.attn = attention
        self.norm_ffn = nn.LayerNorm(embed_dims)
        self.fc1 = nn.Linear(embed_dims, fc1_dims)
        self.fc2 = nn.Linear(hidden_dims, embed_dims)

    def feed_forward(self, tokens: Tensor) -> Tensor:
        """Apply the feed-forward network to `[B, T, D]` normalized tokens."""
        return self.fc2(self.activation(self.fc1(tokens)))

    def add_residual(self, tokens: Tensor, update: Tensor) -> Tensor:
        """Return `tokens + update`, with stochastic depth in training."""
        if self.drop_path is not None:
            update = self.drop_path(update)
        return tokens + update


class Block(BaseBlock):
    """The paper's layer: a move of the core tokens, attention, and a feed-forward network."""

    attn: CoreAttention

    def __init__(
        self,
        arch: Arch,
        rope: Rope,
        *,
        moves_cores: bool,
        drop_path_rate: float | None,
        local_kernel: int = 0,
        activation: Activation = swiglu,
    ) -> None:
        super().__init__(arch, drop_path_rate, activation)
        self.rope = rope
        self.mover = CoreMover(arch.embed_dims) if moves_cores else None
        self._add_sublayers(CoreAttention(arch.embed_dims, arch.num_heads, local_kernel))

    def forward(self, tokens: Tensor, coords: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """Update the `[B, C + N, D]` tokens and the `[B, C, 2]` coordinates of the core tokens.

        In the last layer, `grid.output_tokens` may select only the core tokens or the patches.
        """
        coords, core_rotations = self.move_cores(tokens, coords)
        update = self.attn(self.norm_attn(tokens), core_rotations, grid)
        tokens = select_tokens(tokens, coords.shape[1], grid.output_tokens)
        tokens = self.add_residual(tokens, update)
        tokens = self.add_residual(tokens, self.feed_forward(self.norm_ffn(tokens)))
        return tokens, coords

    def move_cores(self, tokens: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        """Return the core tokens' new coordinates, and the RoPE rotations at their positions."""
        if self.mover is not None:
            coords = self.mover(coords, tokens.narrow(1, 0, coords.shape[1]))
        return coords, self.rope.compute_rotations(coords.tanh())


class GatheredAttention(MultiHeadProjections):
    """Attention of each patch to the global tokens, to its window and to gathered core tokens."""

    def forward(self, tokens: Tensor, clusters: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """Return the update of `[B, G + N, D]` normalized tokens, and this layer's clusters."""
        if grid.core_mask is not None and grid.rotations is None:
            # The kernels read the packed projections in place.
            outputs, clusters = fused.compute_attention(grid, self.project_packed(tokens), clusters)
        else:
            q, k, v = self.project_qkv(tokens, grid.rotations)
            outputs, clusters = dispatch.compute_attention(grid, q, k, v, clusters)
        return self.out_proj(outputs.flatten(2)), clusters


class GatheredBlock(BaseBlock):
    """A standard ViT layer, with `GatheredAttention` instead of dense attention."""

    def __init__(self, arch: Arch, *, drop_path_rate: float | None, activation: Activation) -> None:
        super().__init__(arch, drop_path_rate, activation)
        self._add_sublayers(GatheredAttention(arch.embed_dims, arch.num_heads))

    def forward(self, tokens: Tensor, clusters: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """Update the `[B, G + N, D]` tokens and the `[B, H, N]` cluster indices."""
        update, clusters = self.attn(self.norm_attn(tokens), clusters, grid)
        tokens = self.add_residual(tokens, update)
        tokens = self.add_residual(tokens, self.feed_forward(self.norm_ffn(tokens)))
        return tokens, clusters
