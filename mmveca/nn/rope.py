"""Two-dimensional rotary position embedding (RoPE).

A head's channels form adjacent pairs. The first half of the pairs is rotated by x, and the second
half by y. A tensor of *rotations* holds each pair's (cos, sin), so its shape ends in `[d / 2, 2]`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmveca.errors import OptionError
from mmveca.nn.runtime import cache_by_shape, is_tracing, upcast_to_float32
from mmveca.option_checks import validate_integer

PERIOD_BASE = 100.0
STILL_FRACTION = 0.125  # of the longest periods, which are not rotated by default


@dataclass(frozen=True)
class Rope:
    """The frequencies of the embedding.

    Attributes:
        periods: The number of channel pairs for each axis.
        still_periods: How many of the (shortest, longest) periods are not rotated.
    """

    periods: int
    still_periods: tuple[int, int]

    @classmethod
    def from_head_dims(cls, head_dims: int, still_periods: Sequence[int] | None) -> Rope:
        """Validate the `still_periods` option, and build the embedding for one head width."""
        periods = head_dims // 4
        if still_periods is None:
            still_periods = (0, round(STILL_FRACTION * periods))
        if not isinstance(still_periods, list | tuple) or len(still_periods) != 2:
            raise OptionError(f"still_periods must be (shortest, longest), not {still_periods!r}.")
        shortest = validate_integer("still_periods", still_periods[0], 0, periods)
        longest = validate_integer("still_periods", still_periods[1], 0, periods)
        return cls(periods, (shortest, longest))

    @property
    def is_identity(self) -> bool:
        """Whether no channel is rotated."""
        return sum(self.still_periods) >= self.periods

    def compute_rotations(self, positions: Tensor) -> Tensor:
        """Convert `[..., 2]` positions, as (x, y), to `[..., d / 2, 2]` rotations."""
        frequencies = _compute_frequencies(self.periods, *self.still_periods, positions)
        angles = (positions.unsqueeze(-1) * frequencies).flatten(-2)
        return torch.stack((angles.cos(), angles.sin()), dim=-1)


@cache_by_shape
def _compute_frequencies(periods: int, shortest: int, longest: int, like: Tensor) -> Tensor:
    """Return each pair's angular frequency. A buffer would lose precision to `model.half()`."""
    index = torch.arange(periods, device=like.device, dtype=like.dtype)
    frequencies = 2 * math.pi / PERIOD_BASE ** (index / periods)
    return frequencies * ((index >= shortest) & (index < periods - longest))


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """Rotate `[B, T, H, d]` heads by `[B or 1, T, d / 2, 2]` rotations, in at least fp32."""
    pairs = upcast_to_float32(heads).unflatten(-1, (-1, 2))
    rotations = rotations.unsqueeze(-3)  # the same for every head
    if is_tracing():
        # Inductor and ONNX do not support complex numbers.
        real, imaginary = pairs.unbind(-1)
        cos, sin = rotations.unbind(-1)
        rotated = torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), dim=-1)
    else:
        product = torch.view_as_complex(pairs) * torch.view_as_complex(rotations)
        rotated = torch.view_as_real(product)
    return rotated.flatten(-2).to(heads.dtype)
