"""Predicting a directory of images. A bad image is skipped, and an interruption loses no result."""

from __future__ import annotations

import errno
import hashlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from mmveca.data.pixels.listing import list_files
from mmveca.data.pixels.opening import list_slice_suffixes
from mmveca.data.pixels.pages import split_page_suffix
from mmveca.engine.termination import StopRequest, Terminated
from mmveca.engine.work_dir import lock_directory
from mmveca.errors import DataError, OptionError, UserError, WriteError
from mmveca.files import check_output_path, protect_inputs, write_csv, write_json
from mmveca.predict.output_directory import (
    FORMAT_VERSION,
    OUTPUT_SUBDIRECTORIES,
    RESULTS_FILE,
    STAGING_DIRECTORY,
    SUMMARY_FILES,
    OutputDirectory,
    get_subdirectory,
)
from mmveca.predict.tables import Table
from mmveca.tasks.base import ResultEntry

MAX_NAME_BYTES = 240  # file systems allow 255, and a suffix is added
SAVE_INTERVAL_SECONDS = 30  # at most this much work is lost if the process is killed
FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)

# Takes an output's kind and its suffix, records it in the image's entry, and returns its path.
OutputRegistrar = Callable[[str, str], Path]
# Predicts one image, saves its outputs, and returns the rest of its entry in results.json.
ImageProcessor = Callable[[Path, OutputRegistrar], ResultEntry]


def find_images(source: Path, out_dir: Path, pages: str | None = None) -> dict[str, Path]:
    """Return the file `source`, or the files under that directory, by their relative names.

    Sidecar files and the outputs in `out_dir` are omitted. `pages` is the config's `image_pages`.
    """
    file_path, _ = split_page_suffix(str(source))
    if os.path.isfile(file_path):
        directory = source.parent
        names = [source.name]
    elif source.is_dir():
        directory = source
        names = _list_input_files(directory, out_dir)
    else:
        raise DataError(f"{source} does not exist. Pass an image, or a directory of images.")
    images = {}
    for name in names:
        page_suffixes = [""]
        if (directory / name).exists():
            page_suffixes = list_slice_suffixes(str(directory / name), pages)
        for page_suffix in page_suffixes:
            images[name + page_suffix] = directory / (name + page_suffix)
    if not images:
        raise DataError(f"{directory} holds no images. Pass a directory of JPEG or PNG files.")
    return images


def _list_input_files(directory: Path, out_dir: Path) -> list[str]:
    output_names = (*OUTPUT_SUBDIRECTORIES, *SUMMARY_FILES)
    output_paths = [(out_dir / name).resolve() for name in output_names]
    names = []
    for name in list_files(directory):
        real_path = Path(os.path.realpath(directory / name))
        if not any(real_path.is_relative_to(path) for path in output_paths):
            names.append(name)
    return names


@dataclass
class DirectoryJob:
    """One run of `infer` over `images`.

    Attributes:
        tables: The CSV files to write when the job is complete.
        name_masks_by_stem: Name the mask of `a.jpg` `a.png`, as a training mask would be named,
            instead of `a.jpg.png`.
        network: The backbone's variant, for `results.json`.
        min_score: A detector's score threshold, for `results.json`.
        results: An entry for each predicted image.
        skipped: The path and the error message of each image that failed.
    """

    images: Mapping[str, Path]
    out_dir: Path
    classes: list[str]
    tables: Sequence[Table] = ()
    name_masks_by_stem: bool = False
    network: str | None = None
    min_score: float | None = None
    results: list[ResultEntry] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)

    def run(self, process_image: ImageProcessor) -> None:
        """Process each image in order, and write `results.json` and the tables."""
        input_files = (split_page_suffix(str(path))[0] for path in self.images.values())
        with lock_directory(self.out_dir, ".infer.lock", "--out-dir"), protect_inputs(input_files):
            output_directory = OutputDirectory(self.out_dir, self.tables)
            if self.name_masks_by_stem:
                self._check_mask_names(output_directory)
            output_directory.remove_incomplete_outputs()
            is_staged = output_directory.has_results or self.name_masks_by_stem
            self._write_directory = self.out_dir / STAGING_DIRECTORY if is_staged else self.out_dir
            self._process_all_images(process_image)
            if is_staged:
                with StopRequest():
                    output_directory.commit_staged_results(self.results)

    def _check_mask_names(self, output_directory: OutputDirectory) -> None:
        """Raise `OptionError` if two masks would share a name, or one would replace a user's."""
        names_by_stem: dict[str, str] = {}
        for name in self.images:
            first_name = names_by_stem.setdefault(_remove_extension(name), name)
            if first_name != name:
                raise OptionError(
                    f"{first_name} and {name} would have one mask. Rename one, or leave "
                    "--masks-as-trained out."
                )
            for suffix in (".png", ".tif"):
                mask_name = self._build_output_name("mask", name, suffix)
                is_earlier_output = mask_name in output_directory.entries_by_file
                if (self.out_dir / mask_name).exists() and not is_earlier_output:
                    raise output_directory.make_conflict_error(mask_name)

    def _build_output_name(self, kind: str, image_name: str, suffix: str) -> str:
        """Return an output's relative path. It keeps the extension, so a.jpg and a.png differ."""
        if self.name_masks_by_stem and kind == "mask":
            image_name = _remove_extension(image_name)
        return f"{get_subdirectory(kind)}/{_shorten_name(image_name)}{suffix}"

    def _process_all_images(self, process_image: ImageProcessor) -> None:
        self._save_results(complete=False)
        last_save_time = time.monotonic()
        try:
            # Stop at once, because one image can take longer than a scheduler's SIGTERM timeout.
            with StopRequest(_raise_terminated):
                for name, path in tqdm(self.images.items(), unit="image"):
                    self._process_or_skip(process_image, name, path)
                    if time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
                        self._save_results(complete=False)
                        last_save_time = time.monotonic()
        except BaseException:
            with suppress(WriteError):  # the first failure is the one to report
                self._save_results(complete=False)
            print(
                f"Stopped after {len(self.results)} of {len(self.images)} images. The partial "
                f"results are in {self._write_directory}",
                file=sys.stderr,
            )
            raise
        self._save_results(complete=True)
        if not self.results:
            raise DataError("No image could be read and predicted. See the errors above.")

    def _process_or_skip(self, process_image: ImageProcessor, name: str, path: Path) -> None:
        output_names: dict[str, str] = {}

        def register_output(kind: str, suffix: str) -> Path:
            output_names[kind] = self._build_output_name(kind, name, suffix)
            check_output_path(self.out_dir / output_names[kind])
            return self._write_directory / output_names[kind]

        try:
            entry = process_image(path, register_output)
        except Exception as error:
            if _is_fatal(error) or os.environ.get("MMVECA_TRACEBACK"):
                raise
            message = str(error) if isinstance(error, UserError) else repr(error)
            if str(path) not in message:
                message = f"{path}: {message}"
            tqdm.write(f"skipped: {message}", sys.stderr)
            self.skipped.append(dict(image=str(path), error=message))
        else:
            self.results.append(dict(image=str(path), **output_names, **entry))

    def _save_results(self, *, complete: bool) -> None:
        for file_name, result_key, header, iter_rows in self.tables:
            if complete and any(result_key in entry for entry in self.results):
                rows = (row for entry in self.results for row in iter_rows(entry, self.classes))
                write_csv(self._write_directory / file_name, header, rows)
        content = dict(
            format_version=FORMAT_VERSION,
            complete=complete,
            images=len(self.images),
            network=self.network,
            classes=self.classes,
            min_score=self.min_score,
            results=self.results,
            skipped=self.skipped,
        )
        write_json(self._write_directory / RESULTS_FILE, content)


def _is_fatal(error: Exception) -> bool:
    """Return whether `error` would recur for every image."""
    if isinstance(error, OptionError | WriteError):
        return True
    return getattr(error, "errno", 0) in FATAL_ERRNOS  # a write outside `write_atomically`


def _raise_terminated() -> None:
    raise Terminated


def _remove_extension(name: str) -> str:
    """Remove a file name's extension, and keep its `#page` suffix."""
    file_name, page = split_page_suffix(name)
    stem, _ = os.path.splitext(file_name)
    if page:
        return f"{stem}#{page}"
    return stem


def _shorten_name(name: str) -> str:
    """Truncate a file name of over `MAX_NAME_BYTES`, and add a hash to keep it unique."""
    directory, file_name = os.path.split(name)
    encoded_name = os.fsencode(file_name)
    if len(encoded_name) > MAX_NAME_BYTES:
        file_name = f"{file_name[:50]}~{hashlib.sha256(encoded_name).hexdigest()[:12]}"
    return Path(directory, file_name).as_posix()
