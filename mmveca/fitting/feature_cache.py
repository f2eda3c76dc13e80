"""A disk cache of feature maps, whose files carry an ownership marker and a checksum."""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from mmveca.console import warn_once
from mmveca.files import write_atomically

# A file is a `.npy` array, then this marker, then a CRC-32. NumPy ignores the bytes after an array.
MARKER = b"mmveca feature cache"
CHECKSUM_BYTES = 4
TRAILER_BYTES = len(MARKER) + CHECKSUM_BYTES
FILE_PATTERN = f"{'[0-9a-f]' * 16}/[0-9]*_[0-9]*.npy"


class FeatureCache:
    """Arrays at `DIGEST/TOP_LEFT.npy` under `directory`, which may also hold a user's files.

    Attributes:
        byte_count: The total size of the cache's own files.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.byte_count = sum(self._find_files().values())
        self._verified_versions: dict[Path, tuple[int, int]] = {}

    def read(self, path: Path) -> np.ndarray | None:
        """Return the array at `path`, or None if the file is missing or fails its checksum."""
        try:
            version = _get_version(path)
            if self._verified_versions.get(path) != version and not self._verify_file(path):
                return None
            self._verified_versions[path] = version
            return np.load(path, mmap_mode="r")
        except FileNotFoundError:  # Another rank may have just deleted a damaged file.
            return None

    def write(self, path: Path, array: np.ndarray) -> None:
        """Write `array` atomically, followed by the marker and the checksum."""
        buffer = io.BytesIO()
        np.save(buffer, array)
        content = buffer.getvalue()
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content + _compute_trailer(path, content))
        self.byte_count += len(content) + TRAILER_BYTES

    def prune(self, used_directories: Collection[Path]) -> None:
        """Delete the cache's own files outside `used_directories`, and nothing else."""
        for path, size in self._find_files().items():
            if path.parent not in used_directories:
                path.unlink()
                self.byte_count -= size
                with suppress(OSError):  # The directory is not empty.
                    path.parent.rmdir()

    def _verify_file(self, path: Path) -> bool:
        """Return whether `path` is intact. Delete it if not, as only the cache uses its name."""
        content = path.read_bytes()
        if content[-TRAILER_BYTES:] == _compute_trailer(path, content[:-TRAILER_BYTES]):
            return True
        warn_once(f"Files in {self.directory} have no valid checksum, so they are computed again.")
        if _has_marker(path):
            self.byte_count -= len(content)
        path.unlink(missing_ok=True)
        return False

    def _find_files(self) -> dict[Path, int]:
        """Return the size of each file that ends with the marker."""
        sizes = {}
        for path in self.directory.glob(FILE_PATTERN):
            with suppress(OSError):  # Rank 0 may be pruning.
                if _has_marker(path):
                    sizes[path] = path.stat().st_size
        return sizes


def _get_version(path: Path) -> tuple[int, int]:
    stat_result = path.stat()
    return stat_result.st_size, stat_result.st_mtime_ns


def _has_marker(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TRAILER_BYTES, 0))
        return file.read(len(MARKER)) == MARKER


def _compute_trailer(path: Path, content: bytes) -> bytes:
    """Return the marker and a checksum that covers the name too, to detect swapped files."""
    name_checksum = zlib.crc32(f"{path.parent.name}/{path.name}".encode())
    return MARKER + zlib.crc32(content, name_checksum).to_bytes(CHECKSUM_BYTES, "big")
