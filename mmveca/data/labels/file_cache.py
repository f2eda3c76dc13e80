"""A process-wide cache of what was parsed from label files, which is valid until they change."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mmveca.data.pixels.pages import split_page_suffix
from mmveca.files import compute_fingerprint

MAX_CACHE_BYTES = 2**27
# These files hold a shapefile's attributes and CRS, or an image's georeference.
SIDECAR_SUFFIXES = (".dbf", ".prj", ".tfw", ".pgw", ".jgw", ".wld")
Result = TypeVar("Result")


class FileCache:
    """Stores pickled results, which are compact, and which give each caller its own copy."""

    def __init__(self) -> None:
        self._entries: dict[str, bytes] = {}
        self._byte_count = 0

    def read(self, parse: Callable[..., Result], paths: Sequence[str], *arguments: Any) -> Result:
        """Return `parse(*paths, *arguments)`. The `repr` of each argument must identify it."""
        key = repr((parse, paths, arguments, compute_file_version(*paths)))
        if key in self._entries:
            return pickle.loads(self._entries[key])
        result = parse(*paths, *arguments)
        if self._byte_count > MAX_CACHE_BYTES:
            self._entries.clear()
            self._byte_count = 0
        self._entries[key] = pickle.dumps(result)
        self._byte_count += len(key) + len(self._entries[key])
        return result


def compute_file_version(*paths: str) -> str:
    """Return a hash that changes with the files at `paths`, or their sidecars. None need exist."""
    candidates = []
    for path, _ in map(split_page_suffix, paths):
        stem, _ = os.path.splitext(path)
        candidates += [path, f"{path}.aux.xml", *(stem + suffix for suffix in SIDECAR_SUFFIXES)]
    return compute_fingerprint(filter(os.path.exists, candidates))


read_cached = FileCache().read
