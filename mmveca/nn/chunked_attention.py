"""Core attention over one chunk of patches at a time, with optional folding of the projections.

Given the core tokens, the patches are independent of each other, and the core tokens' softmax can
be accumulated chunk by chunk. Both classes give the same result as `CoreAttention`.

Shapes: as in `attention.py`, with `T` patches in a chunk.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mmveca.nn.projections import MultiHeadProjections
from mmveca.nn.runtime import upcast_to_float32
from mmveca.nn.tokens import TokenSubset


class AttentionScores(NamedTuple):
    """The `[B, H, C, T]` logits of both directions. One is None if its output is not needed."""

    patch_to_core: Tensor | None  # patch queries and core keys
    core_to_patch: Tensor | None  # core queries and patch keys

    def slice_patches(self, chunk: slice) -> AttentionScores:
        """Return the scores of the patches in `chunk`."""
        patch_to_core, core_to_patch = self
        if patch_to_core is not None:
            patch_to_core = patch_to_core[..., chunk]
        if core_to_patch is not None:
            core_to_patch = core_to_patch[..., chunk]
        return AttentionScores(patch_to_core, core_to_patch)


class ChunkedCoreAttention:
    """The state of one layer's attention, while its patches are processed in chunks.

    Args:
        attn: The layer's projections.
        cores: `[B, C, D]` normalized core tokens.
        rotations: `[B, C, d / 2, 2]`, their RoPE rotations.
        output_tokens: The tokens whose update is needed.
    """

    def __init__(
        self,
        attn: MultiHeadProjections,
        cores: Tensor,
        rotations: Tensor,
        output_tokens: TokenSubset,
    ) -> None:
        self.attn = attn
        self.updates_patches = output_tokens != "cores"
        self.updates_cores = output_tokens != "patches"
        scale = attn.head_dims**-0.5
        keys = attn.project_heads(attn.k_proj, cores, rotations)  # [B, H, C, d]
        if self.updates_patches:
            self.keys = keys * scale
            self.values = self._compute_core_values(cores)
        if self.updates_cores:
            self.queries = attn.project_heads(attn.q_proj, cores, rotations) * scale
            # The running softmax starts with the core tokens' attention to each other.
            self.pooled, self.log_mass = self._pool_with_softmax(self.queries @ keys.mT, cores)

    def compute_scores(self, patches: Tensor, rotations: Tensor) -> AttentionScores:
        """Compute the logits between the core tokens and `[B, T, D]` normalized patches."""
        attn = self.attn
        patch_to_core = None
        core_to_patch = None
        if self.updates_patches:
            patch_to_core = self.keys @ attn.project_heads(attn.q_proj, patches, rotations).mT
        if self.updates_cores:
            core_to_patch = self.queries @ attn.project_heads(attn.k_proj, patches, rotations).mT
        return AttentionScores(patch_to_core, core_to_patch)

    def process_chunk(self, patches: Tensor, scores: AttentionScores) -> Tensor | None:
        """Add `[B, T, D]` normalized patches to the running softmax, and return their update."""
        if scores.core_to_patch is not None:
            pooled, log_mass = self._pool_with_softmax(scores.core_to_patch, patches)
            chunk_fraction = torch.sigmoid(log_mass - self.log_mass)  # of the softmax mass so far
            self.pooled = torch.lerp(self.pooled, pooled, chunk_fraction)
            self.log_mass = torch.logaddexp(self.log_mass, log_mass)
        if scores.patch_to_core is None:
            return None
        return self._compute_patch_update(scores.patch_to_core.softmax(dim=2))

    def compute_core_update(self) -> Tensor:
        """Return the core tokens' `[B, C, D]` update. Call it after the last chunk."""
        heads = self._convert_pooled_to_heads(self.pooled.to(self.queries.dtype))
        return self.attn.project_output(heads)

    def process_all_patches(self, patches: Tensor, scores: AttentionScores) -> Tensor:
        """Process all patches as one chunk, and return the update of the `output_tokens`."""
        patch_update = self.process_chunk(patches, scores)
        if patch_update is None:
            return self.compute_core_update()
        if not self.updates_cores:
            return patch_update
        return torch.cat((self.compute_core_update(), patch_update), dim=1)

    def _pool_with_softmax(self, scores: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled tokens and the logarithm of the softmax's denominator, in fp32."""
        pooled = self._pool_tokens(scores.softmax(dim=-1), tokens)
        return upcast_to_float32(pooled), upcast_to_float32(scores).logsumexp(dim=-1, keepdim=True)

    # `FoldedCoreAttention` overrides the remaining methods.

    def _compute_core_values(self, cores: Tensor) -> Tensor:
        return self.attn.project_heads(self.attn.v_proj, cores)

    def _compute_patch_update(self, weights: Tensor) -> Tensor:
        return self.attn.project_output(weights.mT @ self.values)

    def _pool_tokens(self, weights: Tensor, tokens: Tensor) -> Tensor:
        return weights @ self.attn.project_heads(self.attn.v_proj, tokens)

    def _convert_pooled_to_heads(self, pooled: Tensor) -> Tensor:
        return pooled


class FoldedCoreAttention(ChunkedCoreAttention):
    """Attention that applies `v_proj` and `out_proj` to `H x C` vectors instead of `N` patches.

    Both projections are linear, so they commute with the attention's weighted sums.
    """

    def _compute_core_values(self, cores: Tensor) -> Tensor:
        """Apply each head's slice of `out_proj` to its values, which gives `[B, H * C, D]`."""
        values = self.attn.project_heads(self.attn.v_proj, cores)
        weight = self.attn.out_proj.weight.unflatten(1, (self.attn.num_heads, -1))
        return torch.einsum("bhcd,ehd->bhce", values, weight).flatten(1, 2)

    def _compute_patch_update(self, weights: Tensor) -> Tensor:
        return torch.baddbmm(self.attn.out_proj.bias, weights.flatten(1, 2).mT, self.values)

    def _pool_tokens(self, weights: Tensor, tokens: Tensor) -> Tensor:
        """Pool the tokens before `v_proj`, which gives `[B, H, C, D]`."""
        pooled = weights.flatten(1, 2) @ tokens
        return pooled.unflatten(1, (self.attn.num_heads, -1))

    def _convert_pooled_to_heads(self, pooled: Tensor) -> Tensor:
        num_heads = self.attn.num_heads
        weight = self.attn.v_proj.weight.unflatten(0, (num_heads, -1))
        values = torch.einsum("bhce,hde->bhcd", pooled, weight)
        # The bias is added once, because the pooling weights sum to one.
        return values + self.attn.v_proj.bias.view(num_heads, 1, -1)
