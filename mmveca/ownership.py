"""A record of which files mmveca wrote, so that no other file is ever deleted or overwritten.

The record is an extended attribute that holds the file's name, size and modification time, so an
edit or a rename invalidates it. Where the file system has no extended attributes, the record lasts
only as long as the process, and a later process treats the file as a user's.
"""

from __future__ import annotations

import os
from pathlib import Path

ATTRIBUTE_NAME = "user.mmveca.signature"
NO_ATTRIBUTE_ERRORS = (AttributeError, OSError)  # Python has these calls only on Linux.
_unstored_signatures: set[bytes] = set()


def mark_as_output(path: Path, final_name: str) -> None:
    """Record that mmveca wrote `path`, which is about to be renamed to `final_name`."""
    signature = _compute_signature(path, final_name)
    try:
        os.setxattr(path, ATTRIBUTE_NAME, signature)
    except NO_ATTRIBUTE_ERRORS:
        _unstored_signatures.add(signature)


def is_unmodified_output(path: Path) -> bool:
    """Return whether mmveca wrote the existing file `path`, and nothing has changed it since."""
    signature = _compute_signature(path, path.name)
    try:
        return os.getxattr(path, ATTRIBUTE_NAME, follow_symlinks=False) == signature
    except NO_ATTRIBUTE_ERRORS:
        return signature in _unstored_signatures


def _compute_signature(path: Path, name: str) -> bytes:
    status = path.lstat()
    return os.fsencode(f"{status.st_size} {status.st_mtime_ns} {name}")
