"""The functions through which every output file is written, moved or deleted.

Writes are atomic, and never replace an input. Only an unmodified output of mmveca is ever
overwritten or deleted. Any other file, and an earlier run's results, are moved to an `earlier_*`
subdirectory.
"""

from __future__ import annotations

import csv
import errno
import filecmp
import hashlib
import json
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from mmveca.console import get_logger
from mmveca.errors import OptionError, UserError, WriteError
from mmveca.ownership import is_unmodified_output, mark_as_output
from mmveca.paths import StrPath

PARTIAL_SUFFIX = ".partial"
# A temporary name keeps this many characters of the real one, to stay within the length limit.
MAX_NAME_PREFIX = 50
# The temporary files of `write_atomically` and the GeoTIFF writer, and the ONNX writer's directory.
PARTIAL_NAME = re.compile(
    r"\.(?P<name>.+)\.(?P<pid>\d{1,9})(\.raw\.partial|\.partial(\.ovr\.tmp|[a-z0-9_]{8})?)"
)
ARCHIVE_FORMAT = "earlier_%Y%m%d_%H%M%S"
ARCHIVE_NAME = re.compile(r"earlier_\d{8}_\d{6}(_\d+)?")
PROCESS_START = time.localtime()
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FORMULA_PREFIXES = ("=", "+", "-", "@")
FileId = tuple[int, int]  # a device and an inode
_protected_inputs: ContextVar[tuple[dict[FileId, str], ...]] = ContextVar("inputs", default=())


@contextmanager
def protect_inputs(inputs: Iterable[Any]) -> Iterator[None]:
    """Forbid overwriting `inputs` within the block. Items that name no file are ignored."""
    paths_by_id = {}
    for path in inputs:
        file_id = _get_file_id(path)
        if file_id is not None:
            paths_by_id[file_id] = os.path.abspath(path)
    token = _protected_inputs.set((*_protected_inputs.get(), paths_by_id))
    try:
        yield
    finally:
        _protected_inputs.reset(token)


def check_output_path(path: StrPath) -> None:
    """Raise `OptionError` if `path` is a protected input, or a link to one."""
    file_id = _get_file_id(path)
    if file_id is None:
        return
    for paths_by_id in _protected_inputs.get():
        input_path = paths_by_id.get(file_id)
        # The input may have been deleted since, and its inode reused.
        if input_path is not None and _get_file_id(input_path) == file_id:
            raise OptionError(
                f"Writing {path} would replace the data in {input_path}, which is an input. "
                "Choose another path for the output."
            )


def _get_file_id(path: object) -> FileId | None:
    """Return the device and inode of the file that `path` resolves to, or None if there is none."""
    if not isinstance(path, str | os.PathLike):
        return None
    with suppress(OSError, ValueError):
        real_path = os.path.realpath(path)
        if os.path.isfile(real_path):
            status = os.stat(real_path)
            return status.st_dev, status.st_ino
    return None


@contextmanager
def write_atomically(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path to write to. After the block, sync it and rename it to `path`."""
    path = Path(path)
    check_output_path(path)
    partial_path = path.parent / f".{path.name[:MAX_NAME_PREFIX]}.{os.getpid()}{PARTIAL_SUFFIX}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale_partial_files(path)
        yield partial_path
        with partial_path.open("rb+") as file:
            os.fsync(file.fileno())
        mark_as_output(partial_path, path.name)
        _archive_existing_target(partial_path, path)
        partial_path.replace(path)
    except OSError as error:
        if isinstance(error, UserError):
            raise
        raise _make_write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


def _make_write_error(path: Path, cause: OSError) -> WriteError:
    # GDAL and NumPy report a full disk without an errno.
    if cause.errno is None or cause.errno in DISK_FULL_ERRNOS:
        fix = f"Free some disk space in {path.parent}"
    else:
        fix = f"Check that you can write to {path.parent}"
    error = WriteError(
        f"{path} could not be written ({cause.strerror or cause}). Earlier files are intact. "
        f"{fix}, or choose another directory."
    )
    error.errno = cause.errno
    return error


def move_output(source: Path, target: Path) -> None:
    """Move the finished output `source` to `target`, and keep any user's file that is there."""
    _archive_existing_target(source, target)
    shutil.move(source, target, _copy_output)


def _archive_existing_target(source: Path, target: Path) -> None:
    """Move `target` aside, unless replacing it with `source` loses nothing that a user made."""
    if target.exists() and not target.is_file():
        raise FileExistsError(errno.EEXIST, "it is not a regular file", str(target))
    if os.path.lexists(target) and not is_unmodified_output(target):
        is_identical = target.exists() and filecmp.cmp(source, target, shallow=False)
        if target.is_symlink() or not is_identical:
            _archive_user_file(target)


def _copy_output(source: str, target: str) -> None:
    """Copy across file systems, where a rename fails, without writing through a hard link."""
    with write_atomically(target) as partial:
        shutil.copyfile(source, partial)


def remove_output(path: Path) -> None:
    """Delete the file `path` if it is an unmodified output, and otherwise move it aside."""
    if not os.path.lexists(path):
        return
    if is_unmodified_output(path):
        path.unlink()
    else:
        _archive_user_file(path)


def _archive_user_file(path: Path) -> None:
    """Move `path` to the subdirectory that holds the user files which this process displaced."""
    for archive_name in _generate_archive_names(PROCESS_START):
        directory = path.parent / archive_name
        if not os.path.lexists(directory / path.name):
            break
    directory.mkdir(exist_ok=True)
    path.rename(directory / path.name)
    get_logger().warning(
        f"{path} was edited, or mmveca has no record of writing it, so it was moved to {directory}"
    )


def _generate_archive_names(timestamp: time.struct_time) -> Iterator[str]:
    stem = time.strftime(ARCHIVE_FORMAT, timestamp)
    yield stem
    yield from (f"{stem}_{number}" for number in count(2))


def remove_partial_files(directory: Path, patterns: Sequence[str]) -> None:
    """Delete the temporary files of outputs that match `patterns`.

    The caller must hold the directory's lock, so that no other process is writing them.
    """
    for name, partial_files in _list_partial_files(directory).items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            for path in partial_files:
                _remove_partial_file(path)


def _remove_stale_partial_files(path: Path) -> None:
    """Delete the temporary files that killed processes left while they wrote `path`."""
    partial_files = _list_partial_files_once(path.parent.absolute())
    for partial_path, pid in partial_files.get(path.name[:MAX_NAME_PREFIX], {}).items():
        if not psutil.pid_exists(pid):
            _remove_partial_file(partial_path)


def _remove_partial_file(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.name.endswith(PARTIAL_SUFFIX):
            shutil.rmtree(path)
        else:
            path.unlink()


def _list_partial_files(directory: Path) -> dict[str, dict[Path, int]]:
    """Return each temporary file and its writer's process id, by the name of the output."""
    partial_files: dict[str, dict[Path, int]] = defaultdict(dict)
    for match in filter(None, map(PARTIAL_NAME.fullmatch, os.listdir(directory))):
        partial_files[match["name"]][directory / match[0]] = int(match["pid"])
    return partial_files


# A job may write many files to one directory, and listing it for each would take quadratic time.
_list_partial_files_once = lru_cache(maxsize=256)(_list_partial_files)


def compute_fingerprint(files: Iterable[StrPath]) -> str:
    """Return a hash that changes when one of `files` is added, removed, renamed or modified."""
    statuses = {os.path.abspath(path): os.stat(path) for path in files}
    entries = [(path, status.st_size, status.st_mtime_ns) for path, status in statuses.items()]
    return hashlib.sha256(ascii(sorted(entries)).encode()).hexdigest()[:16]


def archive_files(paths: Iterable[Path]) -> dict[Path, Path]:
    """Move an earlier run's files aside, and return the new path of each file that exists.

    Each file moves to a new subdirectory of its own directory, which is named after the latest
    modification time.
    """
    paths = [path for path in dict.fromkeys(paths) if path.exists()]
    if not paths:
        return {}
    latest_time = time.localtime(max(path.stat().st_mtime for path in paths))
    for archive_name in _generate_archive_names(latest_time):
        if not any((path.parent / archive_name).exists() for path in paths):
            break
    new_paths = {}
    for path in paths:
        archive_directory = path.parent / archive_name
        archive_directory.mkdir(exist_ok=True)
        new_paths[path] = path.rename(archive_directory / path.name)
    return new_paths


def write_json(path: StrPath, content: object) -> None:
    """Write `content` atomically as UTF-8 JSON."""
    with write_atomically(path) as partial_path:
        text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
        # Non-UTF-8 bytes in a file name become JSON escapes, which Python reads back unchanged.
        partial_path.write_text(text, "utf-8", errors="backslashreplace")


def write_csv(path: StrPath, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file for spreadsheets atomically. None and NaN become empty cells."""
    with (
        write_atomically(path) as partial_path,
        partial_path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_cell, header))
        writer.writerows(map(_escape_cell, row) for row in rows)


def _escape_cell(value: object) -> object:
    """Quote text that a spreadsheet would evaluate as a formula, and replace NaN with None."""
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES):
        return f"'{value}"
    is_nan = value != value  # `math.isnan` would raise for a value that is not a number
    return None if is_nan else value
