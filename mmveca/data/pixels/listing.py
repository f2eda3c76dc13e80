"""Listing the images in a directory, without system files and sidecars, and reading text files."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from mmveca.console import get_logger, warn_once
from mmveca.data.pixels.exclusion import is_excluded
from mmveca.data.pixels.opening import read_image_size
from mmveca.data.pixels.pages import AmbiguousPagesError
from mmveca.errors import DataError, format_truncated_list
from mmveca.files import ARCHIVE_NAME
from mmveca.paths import StrPath

RASTER_SUFFIXES = (".tif", ".tiff", ".gtif", ".gtiff", ".btf", ".jp2", ".vrt", ".img", ".svs")
MASK_SUFFIXES = (".png", ".bmp", ".gif", *RASTER_SUFFIXES)  # lossless formats
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
IMAGE_SUFFIXES = (*JPEG_SUFFIXES, ".webp", ".ppm", ".pgm", *MASK_SUFFIXES)
UNSUPPORTED_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".dng", ".cr2", ".nef")
# Label and text files. A file with any other unknown suffix is opened to test if it is an image.
NON_IMAGE_PATTERN = re.compile(
    r"\.(txt|md|csv|xml|ya?ml|(geo)?json|shp|gpkg|fgb|names|cache)$", re.I
)
# A sidecar holds metadata for the file whose name or stem is the first group.
SIDECAR_PATTERN = re.compile(
    r"(.*?)(\.aux\.xml|\.(ovr|msk|aux|rrd|ige|hdr|prj|wld|(tf|jg|pg|j2|bp|gf|tiff?|png|jpe?g)w|rpb|imd"
    r"|qml|qix|sbn|sbx|shx|dbf|cpg|sta|stx|blw)|_rpc\.txt|\.\w+\.xml)",
    re.I | re.DOTALL,
)
SYSTEM_FILES = ("thumbs.db", "desktop.ini")
SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir")  # from macOS's zip files, and from Synology drives


class MissingDataError(DataError):
    """A file or directory that a dataset needs does not exist."""


def normalize_name(name: str) -> str:
    """Return the Unicode NFC form of a file name. macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", name)


def get_stem(name: str) -> str:
    """Return the normalized name without its suffix, by which images and labels are paired."""
    return normalize_name(os.path.splitext(name)[0])


def is_lossy(path: str) -> bool:
    return path.lower().endswith(JPEG_SUFFIXES)


def list_directories(directory: StrPath) -> list[str]:
    """Return the sorted names of the subdirectories, without hidden and system ones."""
    _require_directory(directory)
    names = []
    for entry in os.scandir(directory):
        if entry.is_dir() and not (
            _is_ignored(entry.name) or _is_cyclic_link(entry.path, directory)
        ):
            names.append(entry.name)
    return sorted(names, key=normalize_name)


def list_images(
    directory: StrPath, suffixes: Collection[str] | None = None, exclude: Sequence[str] = ()
) -> list[str]:
    """Return the sorted paths of images at any depth, relative to `directory`.

    Args:
        suffixes: List only files with these. By default, any file that opens as an image counts.
        exclude: The glob patterns of `exclude_files`.
    """
    accepted_suffixes = tuple(suffixes or IMAGE_SUFFIXES)
    image_names = []
    skipped_names = []
    for name in list_files(directory):
        if is_excluded(directory, name, exclude):
            continue
        if name.lower().endswith(accepted_suffixes):
            image_names.append(name)
        elif name.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES):
            raise DataError(f"{Path(directory, name)} cannot be read. Convert it to JPEG or PNG.")
        elif suffixes is None and not NON_IMAGE_PATTERN.search(name):
            if _is_image_file(os.path.join(directory, name)):
                image_names.append(name)
            else:
                skipped_names.append(name)
    if skipped_names:
        warn_once(
            f"In {directory}, these do not open as images, and are left out: "
            + format_truncated_list(skipped_names)
        )
    return image_names


def list_excluded_files(directory: StrPath, patterns: Sequence[str]) -> list[str]:
    """Return the paths, relative to `directory`, of the files that `patterns` match."""
    if not (patterns and os.path.isdir(directory)):
        return []
    return [name for name in list_files(directory) if is_excluded(directory, name, patterns)]


def list_files(directory: StrPath) -> list[str]:
    """Return sorted relative paths at any depth, without hidden files, system files or sidecars."""
    _require_directory(directory)
    paths = []
    followed_targets: set[str] = set()
    for parent, subdirectories, names in os.walk(
        directory, onerror=_warn_of_unreadable_directory, followlinks=True
    ):
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if not _is_ignored(name)
            and _should_descend(os.path.join(parent, name), directory, followed_targets)
        ]
        prefix = os.path.join(os.path.relpath(parent, directory), "").removeprefix(f".{os.sep}")
        paths += [prefix + name for name in _remove_sidecars(names) if not _is_ignored(name)]
    return sorted(paths, key=normalize_name)


def _require_directory(directory: StrPath) -> None:
    if not os.path.isdir(directory):
        raise MissingDataError(
            f"The directory {directory} does not exist. Lay the data out as in docs/own-data.md, "
            "or set --data-root to the directory that holds the splits."
        )


def _is_ignored(name: str) -> bool:
    """Return whether `name` is hidden, a system file, or the archive of an earlier run."""
    if name.startswith(".") or ARCHIVE_NAME.fullmatch(name):
        return True
    return name in SYSTEM_DIRECTORIES or name.lower() in SYSTEM_FILES


def _is_image_file(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        read_image_size(path, "bands")
    except AmbiguousPagesError:
        return True
    except DataError:
        return False
    return True


def _remove_sidecars(names: list[str]) -> list[str]:
    """Return `names` without the sidecars of other files among them."""
    described_names = {}
    for name in names:
        match = SIDECAR_PATTERN.fullmatch(name)
        if match:
            described_names[name] = match[1]
    if not described_names:
        return names
    primary_names = {name for name in names if name not in described_names}
    primary_names |= {os.path.splitext(name)[0] for name in primary_names}
    return [name for name in names if described_names.get(name) not in primary_names]


def _is_cyclic_link(path: str, root: StrPath) -> bool:
    """Return whether `path` is a link to a directory that contains the link itself, or `root`."""
    if not os.path.islink(path):
        return False
    target = Path(path).resolve()
    return any(
        Path(directory).resolve().is_relative_to(target)
        for directory in (os.path.dirname(path), root)
    )


def _should_descend(path: str, root: StrPath, followed_targets: set[str]) -> bool:
    """Return False for a link whose target is listed anyway. Add others to `followed_targets`."""
    if not os.path.islink(path):
        return True
    target = Path(path).resolve()
    resolved_root = Path(root).resolve()
    is_listed = False
    if target.is_relative_to(resolved_root):
        is_listed = not any(map(_is_ignored, target.relative_to(resolved_root).parts))
    if is_listed or str(target) in followed_targets or _is_cyclic_link(path, root):
        get_logger().warning(f"The link {path} is not followed: it would list images twice.")
        return False
    followed_targets.add(str(target))
    return True


def _warn_of_unreadable_directory(error: OSError) -> None:
    get_logger().warning(f"{error.filename} is left out: it cannot be listed ({error.strerror}).")


def read_text(path: StrPath) -> str:
    """Read a UTF-8 file, with or without a byte order mark, or raise `DataError`."""
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise _make_read_error(path, error, "Check the path.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def read_lines(path: StrPath) -> list[str]:
    """Return the stripped lines of a text file, without blank ones."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: StrPath) -> Any:
    """Parse a JSON file, or raise `DataError`."""
    try:
        # Given bytes, `json` detects a byte order mark and UTF-16.
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        advice = "Put the file there, or check --data-root and the dataset's paths."
        raise _make_read_error(path, error, advice) from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except RecursionError:
        raise DataError(f"{path} is nested too deeply to be labels. Export it again.") from None
    except ValueError as error:
        raise DataError(f"{path} is truncated or not JSON ({error}). Export it again.") from None


def _make_read_error(path: StrPath, error: OSError, advice: str) -> DataError:
    message = f"{path} cannot be read ({error.strerror}). {advice}"
    if isinstance(error, FileNotFoundError):
        return MissingDataError(message)
    return DataError(message)


def make_empty_split_error(directory: StrPath) -> DataError:
    return DataError(
        f"{directory} holds no images, so this split is empty. Put the images there, or check "
        "--data-root."
    )
