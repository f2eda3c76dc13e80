"""The linear projections that both kinds of attention share."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmveca.nn.rope import rotate
from mmveca.nn.runtime import UnmodifiedCheck, is_experimental_gpu

_is_unmodified_linear = UnmodifiedCheck(nn.Linear)


class MultiHeadProjections(nn.Module):
    """The query, key, value and output projections of attention with `H` heads of `d` channels."""

    def __init__(self, embed_dims: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.head_dims = embed_dims // num_heads
        self.q_proj = nn.Linear(embed_dims, embed_dims)
        self.k_proj = nn.Linear(embed_dims, embed_dims)
        self.v_proj = nn.Linear(embed_dims, embed_dims)
        self.out_proj = nn.Linear(embed_dims, embed_dims)

    def project_heads(
        self, projection: nn.Module, tokens: Tensor, rotations: Tensor | None = None
    ) -> Tensor:
        """Project `[B, T, D]` tokens to `[B, H, T, d]`, and apply the RoPE `rotations` if any."""
        heads = projection(tokens).unflatten(-1, (self.num_heads, self.head_dims))
        if rotations is not None:
            heads = rotate(heads, rotations)
        return heads.transpose(1, 2)

    def project_packed(self, tokens: Tensor) -> Tensor:
        """Project `[B, T, D]` to `[B, T, 3, H, d]`, in one matmul unless a layer was modified."""
        layers = (self.q_proj, self.k_proj, self.v_proj)
        if all(_is_unmodified_linear(layer) and layer.bias is not None for layer in layers):
            weight = torch.cat([layer.weight for layer in layers])
            bias = torch.cat([layer.bias for layer in layers])
            qkv = F.linear(tokens, weight, bias)
        else:
            qkv = torch.cat([layer(tokens) for layer in layers], dim=-1)
        return qkv.unflatten(-1, (3, self.num_heads, self.head_dims))

    def project_qkv(
        self, tokens: Tensor, rotations: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rotated queries, the rotated keys and the values, each `[B, H, T, d]`."""
        # Packing only saves kernel launches, so it does not help on a CPU.
        if not is_experimental_gpu(tokens.device):
            q = self.project_heads(self.q_proj, tokens, rotations)
            k = self.project_heads(self.k_proj, tokens, rotations)
            v = self.project_heads(self.v_proj, tokens)
            return q, k, v
        q, k, v = self.project_packed(tokens).unbind(2)
        if rotations is not None:
            q = rotate(q, rotations)
            k = rotate(k, rotations)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def project_output(self, heads: Tensor) -> Tensor:
        """Concatenate the `[B, H, T, d]` heads, and project them to `[B, T, D]`."""
        return self.out_proj(heads.transpose(1, 2).flatten(2))
