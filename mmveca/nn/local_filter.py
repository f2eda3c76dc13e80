"""The depthwise filter of the `local_kernel` option, which checkpoints of release 0.3 contain.

It supplies the attention that a pretrained ViT pays to neighboring patches. Gathered core tokens
with a window have replaced it, so it has only this reference implementation.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn


class LocalFilter(nn.Module):
    """A depthwise convolution of the patches' values, added to their attention output."""

    def __init__(self, embed_dims: int, num_heads: int, kernel_size: int) -> None:
        super().__init__()
        self.radius = kernel_size // 2
        self.conv = nn.Conv2d(embed_dims, embed_dims, kernel_size, groups=embed_dims, bias=False)
        self.share = nn.Parameter(torch.ones(num_heads))  # scales each head's attention output

    def forward(self, attended: Tensor, values: Tensor, columns: int) -> Tensor:
        """Combine `attended` and `values`, both `[B, H, N, d]`, on a grid `columns` wide."""
        feature_map = values.transpose(1, 2).flatten(2).unflatten(1, (-1, columns))
        padded = self._replicate_edges(feature_map).permute(0, 3, 1, 2)
        filtered = self.conv(padded).permute(0, 2, 3, 1)
        filtered = filtered.flatten(1, 2).unflatten(2, (len(self.share), -1))  # [B, N, H, d]
        share = self.share.to(attended.dtype).unsqueeze(1)
        return torch.addcmul(filtered, share, attended.transpose(1, 2)).transpose(1, 2)

    def _replicate_edges(self, feature_map: Tensor) -> Tensor:
        """Pad `[B, rows, columns, D]` by `radius` on each side, by repeating its edges."""
        for dim in (1, 2):
            length = feature_map.shape[dim]
            indices = torch.arange(-self.radius, length + self.radius, device=feature_map.device)
            feature_map = feature_map.index_select(dim, indices.clamp(0, length - 1))
        return feature_map
