"""The errors that a user can fix, and helpers that raise or format them.

The commands print these errors without a traceback.
"""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

DEFAULT_MAX_PIXELS = 2**27  # eight times a 4096 x 4096 image
MAX_PIXELS_VARIABLE = "MMVECA_MAX_PIXELS"
NATIVE_ADVICE = "A raster of any size can be read by windows: see --native in docs/inference.md."
# The extra of mmveca that installs each toolbox.
TOOLBOX_EXTRAS = {"mmseg": "seg", "mmdet": "det", "mmpretrain": "pretrain"}


class UserError(Exception):
    """A problem with the input. The message names the cause and the fix."""


class OptionError(UserError, ValueError):
    """An option, a config or an input tensor is invalid."""


class WeightsError(UserError, RuntimeError):
    """A checkpoint cannot be read, or does not match the model."""


class DataError(UserError, ValueError):
    """A dataset, or one of its files, is invalid or ambiguous."""


class WriteError(UserError, OSError):
    """An output could not be written. Any earlier file at its path is intact."""


class DivergedError(UserError, FloatingPointError):
    """Training produced a value that is not finite."""


def suggest_close_match(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" to append to a message, or "" if no choice is similar."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    if not matches:
        return ""
    return f" Did you mean {matches[0]!r}?"


def format_truncated_list(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """Join the first `limit` items, and append the number of omitted ones."""
    parts = [str(item) for item in items[:limit]]
    if len(items) > limit:
        parts.append(f"and {len(items) - limit} more")
    return separator.join(parts)


def format_install_advice(extra: str) -> str:
    """Return the sentence that tells how to install mmveca's optional dependencies `extra`."""
    return f'In mmveca\'s source directory, run `pip install ".[{extra}]"`.'


def import_optional(package: str, purpose: str, *, extra: str) -> Any:
    """Import an optional dependency, or raise `OptionError` with the fix.

    Args:
        package: The module's dotted name.
        purpose: The feature that needs it, as the subject of the error message.
        extra: The extra of mmveca that installs it.
    """
    name = package.partition(".")[0]
    if find_spec(name) is None:
        raise OptionError(
            f"{purpose} needs {name}, which is not installed. {format_install_advice(extra)}"
        )
    try:
        return import_module(package)
    except ImportError as error:
        raise OptionError(
            f"{purpose} needs {name}, which is installed but fails to import: {error}. "
            "Run `mmveca doctor` for the fix."
        ) from error


def get_max_pixels() -> int:
    """Return the maximum number of pixels in an image that is read whole."""
    text = os.environ.get(MAX_PIXELS_VARIABLE, str(DEFAULT_MAX_PIXELS))
    if not text.isdecimal() or int(text) == 0:
        raise OptionError(f"{MAX_PIXELS_VARIABLE} must be a positive integer, not {text!r}.")
    return int(text)


def check_pixel_count(
    name: str, height: int, width: int, limit: int, advice: str = NATIVE_ADVICE
) -> None:
    """Raise `OptionError` if the image that `name` describes has more than `limit` pixels."""
    if height * width > limit:
        raise OptionError(
            f"{name} is {width} x {height} pixels, past the limit of {limit:,} per image. Scale it "
            f"down, or raise the limit with the environment variable {MAX_PIXELS_VARIABLE}. "
            f"{advice}"
        )
