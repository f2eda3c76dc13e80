"""The output directory of `infer`: its layout, and the replacement of an earlier job's results."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mmveca.errors import OptionError
from mmveca.files import (
    archive_files,
    check_output_path,
    move_output,
    remove_output,
    remove_partial_files,
)
from mmveca.ownership import is_unmodified_output
from mmveca.predict.tables import TABLES, Table
from mmveca.tasks.base import ResultEntry

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
SUMMARY_FILES = (RESULTS_FILE, *(table.file_name for table in TABLES))
STAGING_DIRECTORY = "results.partial"  # a rerun writes here until it is complete
SUBDIRECTORY_BY_KIND = {
    "overlay": "overlays",
    "mask": "masks",
    "object_ids": "object_ids",
    "polygon": "polygons",
    "depth": "depths",
    "probabilities": "probabilities",
}
OUTPUT_SUBDIRECTORIES = (*SUBDIRECTORY_BY_KIND.values(), STAGING_DIRECTORY)
OUTPUT_PATTERNS = (*SUMMARY_FILES, "*.png", "*.tif", "*.npy", "*.geojson")


def get_subdirectory(kind: str) -> str:
    """Return the subdirectory for one kind of output. A custom task may add kinds."""
    return SUBDIRECTORY_BY_KIND.get(kind, f"{kind}s")


class OutputDirectory:
    """An output directory and its record of earlier jobs. Create it only while holding its lock.

    Args:
        tables: The tables that this job writes. A user's file with another table's name is ignored.

    Attributes:
        has_results: Whether an earlier job wrote a `results.json` here.
        latest_entries: The entries of that file.
        table_names: The file names of this job's tables, and of the earlier job's.
        entries_by_file: For each earlier output, by relative path, the last entry that lists it.
    """

    def __init__(self, path: Path, tables: Sequence[Table]) -> None:
        self.path = path
        self.has_results = (path / RESULTS_FILE).exists()
        latest_entries = _read_entries(path / RESULTS_FILE) if self.has_results else []
        if latest_entries is None:
            raise self.make_conflict_error(RESULTS_FILE)
        self.latest_entries = latest_entries
        self.table_names = []
        for table in TABLES:
            table_path = path / table.file_name
            is_earlier_output = self.has_results and _has_header(table_path, table.header)
            if table in tables and table_path.exists() and not is_earlier_output:
                raise self.make_conflict_error(table.file_name)
            if table in tables or is_earlier_output:
                self.table_names.append(table.file_name)

        archived_entries = []
        for results_path in sorted(path.glob(f"earlier_*/{RESULTS_FILE}")):
            archived_entries += _read_entries(results_path) or []
        self.entries_by_file: dict[str, ResultEntry] = {}
        for entry in (*archived_entries, *latest_entries):
            for name in _list_output_files(entry):
                self.entries_by_file[name] = entry

    def make_conflict_error(self, name: str) -> OptionError:
        """Return the error for a file that `infer` would overwrite but did not write."""
        return OptionError(
            f"{self.path / name} already exists, and no earlier job lists it as an output. Move "
            "it, or choose another --out-dir."
        )

    def remove_incomplete_outputs(self) -> None:
        """Clean up after a job that was killed, or that stopped before it could commit."""
        remove_partial_files(self.path, SUMMARY_FILES)
        for name in OUTPUT_SUBDIRECTORIES:
            for directory, _, _ in os.walk(self.path / name):
                remove_partial_files(Path(directory), OUTPUT_PATTERNS)
        self._remove_staging_directory()

    def commit_staged_results(self, entries: Sequence[ResultEntry]) -> None:
        """Move the staged outputs into place.

        Earlier outputs for the same images are deleted. Those for other images are kept, and are
        archived if a new output takes their path.
        """
        images = {_get_image_path(entry) for entry in entries}
        new_files = [name for entry in entries for name in _list_output_files(entry)]
        image_by_file = {
            name: _get_image_path(entry) for name, entry in self.entries_by_file.items()
        }
        displaced_images = {image_by_file.get(name) for name in new_files} - images
        stale_files = [name for name, image in image_by_file.items() if image in images]
        displaced_files = [
            name for name, image in image_by_file.items() if image in displaced_images
        ]

        had_other_images = any(
            _get_image_path(entry) not in images for entry in self.latest_entries
        )
        if displaced_files or had_other_images:
            names = (RESULTS_FILE, *self.table_names, *displaced_files)
            archived_paths = archive_files(self.path / name for name in names)
            archive_directory = archived_paths[self.path / RESULTS_FILE].parent
            print(f"The results of earlier images are now in {archive_directory}", file=sys.stderr)
        for name in {*stale_files, *self.table_names} - set(new_files):
            with suppress(OptionError):  # the file is one of this job's inputs
                check_output_path(self.path / name)
                remove_output(self.path / name)
        for name in (*new_files, *self.table_names, RESULTS_FILE):
            staged_path = self.path / STAGING_DIRECTORY / name
            if staged_path.exists():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                move_output(staged_path, self.path / name)
        self._remove_staging_directory()

    def _remove_staging_directory(self) -> None:
        """Delete the unmodified outputs in it, and archive it if anything else remains."""
        staging = self.path / STAGING_DIRECTORY
        tree = [] if staging.is_symlink() else list(os.walk(staging, topdown=False))
        paths = [Path(directory, name) for directory, _, names in tree for name in names]
        for path in paths:
            check_output_path(path)
        for path in filter(is_unmodified_output, paths):
            path.unlink()
        for directory, _, _ in tree:
            if not os.listdir(directory):
                os.rmdir(directory)
        if staging.exists():
            print(
                f"{staging} holds files that were edited, or that mmveca has no record of "
                f"writing, so it was moved to {archive_files([staging])[staging]}",
                file=sys.stderr,
            )


def _has_header(path: Path, header: Sequence[str]) -> bool:
    """Return whether `path` is a CSV file that starts with `header`."""
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline().strip() == ",".join(header)
    return False


def _list_output_files(entry: ResultEntry) -> list[str]:
    """Return the relative paths of an entry's outputs.

    Only paths inside their kind's subdirectory count, so that an edited `results.json` cannot cause
    the deletion of any other file.
    """
    return [
        name
        for kind, name in entry.items()
        if isinstance(name, str)
        and kind != "image"
        and name.startswith(f"{get_subdirectory(kind)}/")
        and ".." not in Path(name).parts
    ]


def _get_image_path(entry: ResultEntry) -> str:
    return os.path.abspath(entry["image"])


def _read_entries(path: Path) -> list[ResultEntry] | None:
    """Return the entries of a `results.json`, or None if `infer` did not write that file."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        content = json.loads(path.read_bytes())
        has_known_version = content["format_version"] == FORMAT_VERSION
        has_known_keys = {"classes", "skipped"} <= set(content)
        if has_known_version and has_known_keys and all(map(_get_image_path, content["results"])):
            return content["results"]
    return None
