"""The paper's attention: core tokens attend to all tokens, and patches only to the core tokens.

Shapes: `B` images, `C` core tokens, `N` patches, `D` channels, and `H` heads of `d` channels.
"""

from __future__ import annotations

import torch
from torch import Tensor

from mmveca.nn.chunked_attention import FoldedCoreAttention
from mmveca.nn.local_filter import LocalFilter
from mmveca.nn.patches import Grid
from mmveca.nn.projections import MultiHeadProjections
from mmveca.nn.runtime import attend
from mmveca.nn.tokens import TokenSubset, select_tokens, split_tokens


class CoreAttention(MultiHeadProjections):
    """Attention that computes `C (C + N) + N C` scores for each head, instead of `N x N`."""

    def __init__(self, embed_dims: int, num_heads: int, local_kernel: int = 0) -> None:
        super().__init__(embed_dims, num_heads)
        self.local: LocalFilter | None = None
        if local_kernel:
            self.local = LocalFilter(embed_dims, num_heads, local_kernel)

    def forward(self, tokens: Tensor, core_rotations: Tensor, grid: Grid) -> Tensor:
        """Return the residual update of the tokens that `grid.output_tokens` selects.

        The two early returns are cheaper ways to the same result. With `fast_forms=False`, the
        network takes neither.

        Args:
            tokens: `[B, C + N, D]`, already normalized.
            core_rotations: `[B, C, d / 2, 2]`, the RoPE rotations of the core tokens.
        """
        if grid.fold_projections:
            return self._attend_folded(tokens, core_rotations, grid)
        batch_size, core_count = core_rotations.shape[:2]
        patch_rotations = grid.rotations.expand(batch_size, -1, -1, -1)
        rotations = torch.cat((core_rotations, patch_rotations), dim=1)
        if grid.output_tokens != "all":
            return self._attend_subset(tokens, rotations, core_count, grid.output_tokens)

        q, k, v = self.project_qkv(tokens, rotations)  # [B, H, C + N, d]
        core_q, patch_q = split_tokens(q, core_count, dim=2)
        cores = attend(core_q, k, v)
        patches = attend(patch_q, k.narrow(2, 0, core_count), v.narrow(2, 0, core_count))
        if self.local is not None:
            _, patch_v = split_tokens(v, core_count, dim=2)
            patches = self.local(patches, patch_v, grid.columns)
        heads = torch.cat((cores.transpose(1, 2), patches.transpose(1, 2)), dim=1)
        return self.out_proj(heads.flatten(2))

    def _attend_folded(self, tokens: Tensor, core_rotations: Tensor, grid: Grid) -> Tensor:
        """Attend without applying `v_proj` or `out_proj` to any patch."""
        cores, patches = split_tokens(tokens, core_rotations.shape[1])
        # Each projection of a strided view would save its own copy for the backward pass.
        cores = cores.contiguous()
        patches = patches.contiguous()
        attention = FoldedCoreAttention(self, cores, core_rotations, grid.output_tokens)
        scores = attention.compute_scores(patches, grid.rotations)
        return attention.process_all_patches(patches, scores)

    def _attend_subset(
        self, tokens: Tensor, rotations: Tensor, core_count: int, subset: TokenSubset
    ) -> Tensor:
        """Attend from only the core tokens or only the patches, and skip the unused projections."""
        query_tokens = select_tokens(tokens, core_count, subset)
        query_rotations = select_tokens(rotations, core_count, subset)
        if subset == "patches":
            tokens = select_tokens(tokens, core_count, "cores")
            rotations = select_tokens(rotations, core_count, "cores")
        q = self.project_heads(self.q_proj, query_tokens, query_rotations)
        k = self.project_heads(self.k_proj, tokens, rotations)
        v = self.project_heads(self.v_proj, tokens)
        return self.project_output(attend(q, k, v))
