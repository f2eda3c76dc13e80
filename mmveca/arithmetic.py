"""Rounding up to a multiple, and choosing evenly spaced items."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def round_up(value: float, multiple: float) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return round(math.ceil(value / multiple) * multiple)


def round_up_size(size: Sequence[int], multiple: int) -> tuple[int, int]:
    """Round up both sides of a (height, width)."""
    height, width = size
    return round_up(height, multiple), round_up(width, multiple)


def subsample_evenly(items: Sequence[Item], max_count: int) -> Sequence[Item]:
    """Return every nth of `items`, with the smallest n that leaves at most `max_count`."""
    return items[:: max(math.ceil(len(items) / max_count), 1)]
