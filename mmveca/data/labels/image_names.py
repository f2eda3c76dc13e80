"""Matching of image files with the names under which a label file lists them.

A listed name may lack directories, or include those of the machine that exported it.
"""

from __future__ import annotations

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product, takewhile
from pathlib import Path

from mmveca.data.pixels.listing import normalize_name


def group_by_basename(listed_names: Iterable[str]) -> dict[str, list[str]]:
    """Return the index that `find_listed_name` searches."""
    names_by_basename = defaultdict(list)
    for name in listed_names:
        names_by_basename[name.rpartition("/")[2]].append(name)
    return dict(names_by_basename)


def find_listed_name(image_path: str, names_by_basename: Mapping[str, list[str]]) -> str | None:
    """Return the listed name that refers to the image, or None if no single name does."""
    candidates = names_by_basename.get(_split_path(image_path)[-1], [])
    image_path = os.path.abspath(image_path)
    candidates = [name for name in candidates if not _refers_to_other_file(name, image_path)]
    return select_by_path_tail(image_path, candidates)


def select_by_path_tail(path: str, candidates: Sequence[str]) -> str | None:
    """Return the candidate that shares the most trailing components with `path`, unless tied.

    Among equally long tails, one that is a whole candidate takes precedence.
    """
    ranks = []
    for candidate in candidates:
        tail_length = _count_common_tail(path, candidate)
        ranks.append((tail_length, tail_length == len(_split_path(candidate))))
    if not ranks or ranks.count(max(ranks)) > 1:
        return None
    return candidates[ranks.index(max(ranks))]


def _split_path(path: str) -> list[str]:
    return normalize_name(path).replace(os.sep, "/").split("/")


def _count_common_tail(path: str, other_path: str) -> int:
    pairs = zip(reversed(_split_path(path)), reversed(_split_path(other_path)), strict=False)
    return len(list(takewhile(bool, (part == other_part for part, other_part in pairs))))


def _refers_to_other_file(listed_name: str, image_path: str) -> bool:
    """Return whether a longer tail of `listed_name` locates a file with other content."""
    parts = _split_path(listed_name)
    starts = range(len(parts) - _count_common_tail(image_path, listed_name))
    for start, directory in product(starts, Path(image_path).parents):
        path = directory.joinpath(*parts[start:])
        if os.path.isfile(path) and os.path.isfile(image_path):
            return not filecmp.cmp(path, image_path)
    return False
