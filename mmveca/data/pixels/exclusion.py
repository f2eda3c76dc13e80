"""The glob patterns in a config's `exclude_files`, which leave files out of a dataset."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from mmveca.config_tree import Options
from mmveca.errors import OptionError
from mmveca.paths import StrPath

EXCLUDE_KEY = "exclude_files"


def parse_patterns(options: Options) -> list[str]:
    """Return the patterns of `options["exclude_files"]`, which is one pattern or a list."""
    values = options.get(EXCLUDE_KEY)
    if values is None:
        return []
    if not isinstance(values, list | tuple):
        values = [values]
    patterns = [str(value) for value in values]
    if not all(PurePath(pattern).parts for pattern in patterns):
        raise OptionError(
            f"{EXCLUDE_KEY} has an empty pattern: {patterns}. Name a file or a directory."
        )
    return patterns


def is_excluded(directory: StrPath, name: str, patterns: Sequence[str]) -> bool:
    """Return whether a pattern matches the end of the file's path, with or without its suffix.

    A pattern may also match one of the subdirectories in `name`, the path within `directory`.
    """
    if not patterns:
        return False
    subdirectories = [str(parent) for parent in PurePath(name).parents][:-1]
    candidates = [name, os.path.splitext(name)[0], *subdirectories]
    paths = [Path(os.path.abspath(directory), candidate) for candidate in candidates]
    return any(path.match(pattern) for path in paths for pattern in patterns)


def make_pattern(path: str) -> str:
    """Return a pattern for `path`, without the characters that `--cfg-options` would parse."""
    return re.sub(r"[^\w./-]", "?", os.path.abspath(path))


def make_pattern_relative(pattern: str, root: str) -> str:
    """Return `pattern` without its leading parts, if those match the absolute directory `root`."""
    parts = PurePath(pattern).parts
    depth = len(PurePath(root).parts)
    if len(parts) > depth and PurePath(root).match(os.path.join(*parts[:depth])):
        return os.path.join(*parts[depth:])
    return pattern
