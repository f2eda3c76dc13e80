"""The paper's learned core tokens and their positions.

The stored *coordinates* of a core token are unbounded. Its *position* in the image is their `tanh`.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmveca.nn.runtime import disable_autocast, upcast_to_float32

# These are the authors' values.
MIN_CANDIDATE_POINTS = 1000
MAX_INITIAL_POSITION = 0.95
INITIAL_STEP_SIZE = 0.01


def sample_farthest_points(count: int) -> Tensor:
    """Sample `[count, 2]` positions, starting at the center, so every prefix covers the image."""
    points = torch.empty(max(MIN_CANDIDATE_POINTS, 4 * count), 2, device="cpu")
    points.uniform_(-MAX_INITIAL_POSITION, MAX_INITIAL_POSITION)
    indices = [int(points.norm(dim=1).argmin())]
    min_distances = torch.full_like(points[:, 0], torch.inf)
    while len(indices) < count:
        distances = (points - points[indices[-1]]).norm(dim=1)
        min_distances = torch.minimum(min_distances, distances)
        indices.append(int(min_distances.argmax()))
    return points[indices]


class CoreBank(nn.Module):
    """The initial values and coordinates of all core tokens.

    They are rows of one parameter, so that DDP gets a gradient for it at every core count.
    """

    def __init__(self, max_cores: int, embed_dims: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(max_cores, embed_dims) * embed_dims**-0.5)
        self.coords = nn.Parameter(sample_farthest_points(max_cores).atanh().to(self.tokens.device))

    def forward(self, core_count: int, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the first `core_count` tokens, `[B, C, D]`, and their `[B, C, 2]` coordinates."""
        tokens = self.tokens.narrow(0, 0, core_count)
        coords = upcast_to_float32(self.coords.narrow(0, 0, core_count))
        return tokens.expand(batch_size, -1, -1), coords.repeat(batch_size, 1, 1)


class CoreMover(nn.Module):
    """A shift of each core token's coordinates by a linear function of the token."""

    def __init__(self, embed_dims: int) -> None:
        super().__init__()
        self.head = nn.Linear(embed_dims, 2)
        self.step = nn.Parameter(torch.full((1,), INITIAL_STEP_SIZE))

    def forward(self, coords: Tensor, cores: Tensor) -> Tensor:
        """Update `[B, C, 2]` coordinates from the `[B, C, D]` core tokens, in at least fp32."""
        with disable_autocast(cores.device):
            return coords + upcast_to_float32(self.step) * upcast_to_float32(self.head(cores))
