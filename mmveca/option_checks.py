"""Type and range checks for option values. They raise an `OptionError` that names the option."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from mmveca.errors import OptionError, suggest_close_match


def validate_integer(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """Return `value` as an int, if it is an integer from `low` to `high`, inclusive."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if is_integer and value >= low and (high is None or value <= high):
        return int(value)
    if high is None:
        raise OptionError(f"{name} must be an integer of at least {low}, not {value!r}.")
    raise OptionError(f"{name} must be an integer from {low} to {high}, not {value!r}.")


def validate_float(name: str, value: Any, low: float, below: float = math.inf) -> float:
    """Return `value` as a float, if it is at least `low` and less than `below`."""
    if isinstance(value, Real) and low <= float(value) < below:
        return float(value)
    bounds = f"at least {low}"
    if below != math.inf:
        bounds += f" and below {below}"
    raise OptionError(f"{name} must be a number, {bounds}; got {value!r}.")


def validate_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Return `value`, if it is one of `choices`."""
    if value not in choices:
        raise OptionError(
            f"{name} must be one of {', '.join(choices)}, not {value!r}."
            + suggest_close_match(str(value), choices)
        )
    return value
