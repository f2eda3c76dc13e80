"""Edge-aware upsampling of logits: a joint bilateral filter with a learned guide.

Shapes: `B` images of `N` patches. Each patch has `P` output pixels, and `K` neighbors including
itself.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmveca.nn.runtime import disable_autocast

UPSAMPLING_FACTOR = 4
GUIDE_CHANNELS = 16  # of the embedding in which pixels and patches are compared
RANGE_WEIGHT = 0.25  # of the squared distance in that embedding
SPATIAL_WEIGHT = 1.5  # of the squared distance in patches


class GuidedUpsampling(nn.Module):
    """4x upsampling that weights the 3 x 3 neighboring patches by their similarity in a guide.

    No parameter is specific to a class, so the edges learned for one class apply to all classes.
    """

    distances: Tensor

    def __init__(self, guide_channels: int) -> None:
        super().__init__()
        # This embeds the guide. Stored checkpoints use its name as a key.
        self.looks = nn.Conv2d(guide_channels, GUIDE_CHANNELS, 1, bias=False)
        pixel_centers = (torch.arange(UPSAMPLING_FACTOR) + 0.5) / UPSAMPLING_FACTOR - 0.5
        neighbor_centers = torch.arange(-1.0, 2)
        pixel_offsets = torch.cartesian_prod(pixel_centers, pixel_centers)
        neighbor_offsets = torch.cartesian_prod(neighbor_centers, neighbor_centers)
        distances = (pixel_offsets[:, None] - neighbor_offsets).square().sum(dim=2)  # [P, K]
        self.register_buffer("distances", distances, persistent=False)

    def forward(self, logits: Tensor, guide: Tensor) -> Tensor:
        """Upsample `[B, C, h, w]` logits to `[B, C, 4 h, 4 w]`, with a `guide` of any size."""
        batch_size, class_count, rows, columns = logits.shape
        factor = UPSAMPLING_FACTOR
        size = (factor * rows, factor * columns)
        embedding = F.interpolate(self.looks(guide), size, mode="bilinear").to(self.distances.dtype)
        pixels = embedding.reshape(batch_size, GUIDE_CHANNELS, rows, factor, columns, factor)
        pixels = pixels.permute(0, 2, 4, 3, 5, 1).reshape(batch_size, -1, factor**2, GUIDE_CHANNELS)
        with disable_autocast(logits.device):
            neighbors = _unfold_neighbors(F.avg_pool2d(embedding, factor))
            # The distance omits the pixel's own squared norm, which is the same for all neighbors.
            squared_norms = neighbors.square().sum(dim=3)[:, :, None]
            range_distances = squared_norms - 2 * pixels @ neighbors.transpose(2, 3)
            scores = -RANGE_WEIGHT * range_distances - SPATIAL_WEIGHT * self.distances
            weights = scores.softmax(dim=3)  # [B, N, P, K]
            upsampled = weights @ _unfold_neighbors(logits.to(weights.dtype))
        upsampled = upsampled.reshape(batch_size, rows, columns, factor, factor, class_count)
        return upsampled.permute(0, 5, 1, 3, 2, 4).reshape(batch_size, class_count, *size)


def _unfold_neighbors(features: Tensor) -> Tensor:
    """Unfold `[B, C, h, w]` to `[B, N, K, C]`, with replicated edges."""
    neighbors = F.unfold(F.pad(features, (1, 1, 1, 1), mode="replicate"), 3)
    return neighbors.reshape(features.shape[0], features.shape[1], 9, -1).permute(0, 3, 2, 1)
