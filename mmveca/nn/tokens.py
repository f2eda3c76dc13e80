"""Slicing of token sequences, in which the core tokens precede the patch tokens."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

TokenSubset = Literal["all", "cores", "patches"]


def split_tokens(tokens: Tensor, core_count: int, dim: int = 1) -> tuple[Tensor, Tensor]:
    """Split `tokens` along `dim` into the first `core_count` tokens and the patch tokens."""
    # Unlike slicing, `split` compiles when `core_count` is a symbolic size.
    cores, patches = tokens.split([core_count, tokens.shape[dim] - core_count], dim)
    return cores, patches


def select_tokens(tokens: Tensor, core_count: int, subset: TokenSubset) -> Tensor:
    """Return one `subset` of the `[B, C + N, ...]` tokens."""
    if subset == "all":
        return tokens
    cores, patches = split_tokens(tokens, core_count)
    if subset == "cores":
        return cores
    return patches
