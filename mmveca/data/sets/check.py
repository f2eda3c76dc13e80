"""The data check, which reads a dataset's files before a run and reports every error."""

from __future__ import annotations

import os
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from mmengine.dataset import BaseDataset
from tqdm import tqdm

from mmveca.checkpoints.reading import compute_sha256
from mmveca.config_tree import Options
from mmveca.console import get_logger, warn_once
from mmveca.data.labels.colors import ColorMaskError
from mmveca.data.pixels.pages import split_page_suffix
from mmveca.errors import DataError, format_truncated_list
from mmveca.heartbeat import announce_stage

MAX_FULL_CHECK_SIZE = 1000  # images, which take a few seconds to read
SAMPLE_SIZE = 300
MAX_THREADS = 8
MAX_COMPARED_IMAGES = 200_000  # a `stat` call for each ImageNet file would delay every start
PROBE_BYTES = 4096


class CheckableDataset:
    """The interface that a dataset implements for the data check.

    Attributes:
        histogram_unit: What the class histogram counts.
        reads_all_windows: If False, only a sample of the windows of a very large file is read.
    """

    histogram_unit = "images"
    reads_all_windows = False
    metainfo: Options

    def read_labels(self, index: int) -> Counter[int]:
        """Read one sample's files and count its labels. Raise `DataError` if a file is invalid."""
        raise NotImplementedError

    def compute_histogram(self, counts_by_sample: dict[int, Counter[int]], /) -> dict[str, int]:
        """Sum the results of `read_labels` by class name.

        A subclass raises `DataError` here for a problem that only the whole dataset shows.
        """
        totals: Counter[int] = Counter()
        for counts in counts_by_sample.values():
            totals.update(counts)
        classes = self.metainfo.get("classes") or ()
        return {name: totals[label] for label, name in enumerate(classes)}


def get_leaf_datasets(dataset: BaseDataset) -> list[BaseDataset]:
    """Return the datasets inside wrappers such as `ConcatDataset`, or else `[dataset]`."""
    if hasattr(dataset, "datasets"):
        return [leaf for child in dataset.datasets for leaf in get_leaf_datasets(child)]
    if hasattr(dataset, "dataset"):
        return get_leaf_datasets(dataset.dataset)
    return [dataset]


def run_quick_check(dataset: BaseDataset) -> None:
    """Check every sample of a small dataset, or a fixed random sample of a large one."""
    for leaf in get_leaf_datasets(dataset):
        if not isinstance(leaf, CheckableDataset):
            get_logger().warning(f"{type(leaf).__name__} has no data check (docs/own-data.md).")
            continue
        size = len(leaf)  # type: ignore[arg-type]
        indices: Sequence[int] = range(size)
        if size > MAX_FULL_CHECK_SIZE:
            indices = random.Random(0).sample(indices, SAMPLE_SIZE)
        with announce_stage("Checking the data"):
            check_samples(leaf, indices)
        get_logger().info(f"Data check: read {len(indices):,} of {size:,} samples, with no errors.")


def check_samples(
    dataset: CheckableDataset,
    indices: Sequence[int],
    *,
    progress_label: str | None = None,
    max_errors: int = 10,
) -> dict[str, int]:
    """Read the samples at `indices`, and return their class histogram.

    Raises:
        DataError: With the messages of up to `max_errors` invalid samples.
    """

    def read_sample(index: int) -> Counter[int] | DataError:
        try:
            return dataset.read_labels(index)
        except DataError as error:
            return error

    counts_by_sample = {}
    errors = []
    # Threads suffice, because the image decoders release the GIL.
    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
        results = pool.map(read_sample, indices)
        progress_bar = tqdm(results, progress_label, len(indices), disable=progress_label is None)
        for index, result in zip(indices, progress_bar, strict=True):
            if isinstance(result, DataError):
                errors.append(result)
            else:
                counts_by_sample[index] = result
    if errors:
        raise _merge_errors(errors, len(indices), max_errors)
    return dataset.compute_histogram(counts_by_sample)


def _merge_errors(errors: list[DataError], sample_count: int, max_errors: int) -> DataError:
    """Return one error for all samples, in which the color masks share one message."""
    heading = ""
    if len(errors) > 1:
        heading = f"{len(errors)} of {sample_count} samples have an error:\n"
    color_errors = [error for error in errors if isinstance(error, ColorMaskError)]
    if color_errors:
        color_error = ColorMaskError.merge_errors(color_errors)
        other_errors = [error for error in errors if not isinstance(error, ColorMaskError)]
        if not other_errors:
            return color_error
        errors = [color_error, *other_errors]
    return DataError(heading + format_truncated_list(errors, max_errors, "\n"))


def warn_if_images_duplicated(train_dataset: BaseDataset, held_out_dataset: BaseDataset) -> None:
    """Warn if held-out image files are byte-identical to training files.

    Files are compared by size, then by a block from their middle, and only then by their hash.
    """
    train_groups = _group_images_by_size(train_dataset)
    held_out_groups = _group_images_by_size(held_out_dataset)
    get_digest = cache(compute_sha256)
    duplicates = []
    for key in train_groups.keys() & held_out_groups.keys():
        train_probes = {path: _read_probe(path) for path in train_groups[key]}
        held_out_probes = {path: _read_probe(path) for path in held_out_groups[key]}
        shared_probes = set(train_probes.values()) & set(held_out_probes.values())
        train_paths_by_digest = {
            get_digest(path): path for path, probe in train_probes.items() if probe in shared_probes
        }
        for path in held_out_groups[key]:
            if held_out_probes[path] in shared_probes and get_digest(path) in train_paths_by_digest:
                duplicates.append(f"{path} is {train_paths_by_digest[get_digest(path)]}")
    if duplicates:
        warn_once(
            f"{len(duplicates):,} held-out image(s) are also in the training set, so the score "
            f"will be too high: {format_truncated_list(sorted(duplicates), 3, '; ')}."
        )


def _group_images_by_size(dataset: BaseDataset) -> dict[tuple[int, int | None], list[str]]:
    """Return the dataset's image paths by (file size in bytes, page number)."""
    groups = defaultdict(list)
    for leaf in get_leaf_datasets(dataset):
        if not hasattr(leaf, "get_data_info") or len(leaf) > MAX_COMPARED_IMAGES:
            continue
        if getattr(leaf, "split_cells", None):
            continue  # the splits are disjoint cells of the same raster
        for index in range(len(leaf)):
            path, page = split_page_suffix(str(leaf.get_data_info(index).get("img_path")))
            if os.path.isfile(path):
                groups[os.path.getsize(path), page].append(path)
    return groups


def _read_probe(path: str) -> bytes:
    """Read `PROBE_BYTES` from the middle of a file."""
    with open(path, "rb") as file:
        file.seek(os.fstat(file.fileno()).st_size // 2)
        return file.read(PROBE_BYTES)
