"""Identifying the `--pretrained` weights, and the images that have already trained them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from mmveca.checkpoints.reading import Checkpoint, compute_sha256, read_checkpoint
from mmveca.checkpoints.sources import find_checkpoint_file
from mmveca.config_tree import Options
from mmveca.data.pixels.listing import read_lines
from mmveca.data.pixels.pages import split_page_suffix
from mmveca.data.sets.discovery import compute_image_fingerprint
from mmveca.fitting.holdout import GRID_SIZE
from mmveca.fitting.plan import read_plan
from mmveca.fitting.source_data import SourceData
from mmveca.fitting.work_dir import FitDirectory
from mmveca.weight_files.source import parse_source

RECORD_KEY = "trained_images"  # A key of a checkpoint's `dataset_meta`.
ALL_CELLS_MASK = 2 ** (GRID_SIZE**2) - 1
SAMPLE_COUNT = 64
SAMPLE_BYTES = 2**16
# This maps an image file's digest to a bit mask of the grid cells that were trained on.
TrainingRecord = dict[str, int]


def digest_weights(source: str) -> str | None:
    """Return the digest of a local file, or of a directory's top-level files. Otherwise None."""
    source_path = Path(parse_source(source).location)
    paths = [source_path]
    if os.path.isdir(source_path):
        paths = sorted(source_path.glob("[!.]*"))
    digests = [compute_sha256(path) for path in paths if os.path.isfile(path)]
    if not digests:
        return None
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def digest_image(path: str) -> str:
    """Return a digest of the file's content. A file over 4 MiB is sampled at even intervals."""
    size = os.path.getsize(path)
    digest = hashlib.sha256(str(size).encode())
    with open(path, "rb") as file:
        for offset in range(0, size, max(size // SAMPLE_COUNT, SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:12]


def extend_record(
    record: TrainingRecord, paths: Iterable[str], split_cells: Options | None
) -> TrainingRecord:
    """Return a copy of `record` that also has the images at `paths`.

    Args:
        split_cells: The training dataset's `ground` option, if it used only some grid cells.
    """
    cell_mask = ALL_CELLS_MASK
    if split_cells and split_cells["grid"] == GRID_SIZE:
        cell_mask = sum(1 << cell for cell in split_cells["cells"])
    file_paths = {split_page_suffix(path)[0] for path in paths}
    extended_record = dict(record)
    for digest in sorted(digest_image(path) for path in file_paths):
        extended_record[digest] = record.get(digest, 0) | cell_mask
    return extended_record


def read_record(source: str | None, data: SourceData) -> TrainingRecord:
    """Return the images that trained the checkpoint `source`, or any model that it started from."""
    path = find_checkpoint_file(source) if source else None
    if path is None:
        return {}
    dataset_meta = _get_dataset_meta(read_checkpoint(path))
    if RECORD_KEY in dataset_meta:
        return dataset_meta[RECORD_KEY]
    if not dataset_meta:  # This is a backbone, which no fit has trained.
        return {}
    directory = FitDirectory(path.parent)
    return _infer_record(directory, dataset_meta.get("validation") or {}, data)


def _get_dataset_meta(checkpoint: Checkpoint) -> Options:
    meta = checkpoint.get("meta")
    if not isinstance(meta, Mapping):
        return {}
    return meta.get("dataset_meta") or {}


def _infer_record(directory: FitDirectory, validation: Options, data: SourceData) -> TrainingRecord:
    """Infer the record of an `iter_N.pth`, or of a `model.pth` of release 0.4.

    This uses train.txt in the checkpoint's `directory` if possible. Otherwise it assumes that all
    data outside the checkpoint's `validation` set was trained on.
    """
    val_paths = _find_fingerprinted_images(data, set(validation.get("marks", ())))
    plan = read_plan(directory.plan_path)
    has_same_data = bool(val_paths) or plan.get("asked", {}).get("data_root") == data.root
    if has_same_data and plan and directory.train_list_path.is_file():
        train_names = set(read_lines(directory.train_list_path))
        train_paths = [path for name, path in data.train.images.items() if name in train_names]
        return extend_record({}, train_paths, plan["train"].get("ground"))
    if not val_paths:
        return {}
    if validation["ground"]:
        train_cells = set(range(GRID_SIZE**2)) - set(validation["ground"]["cells"])
        return extend_record({}, val_paths, dict(grid=GRID_SIZE, cells=train_cells))
    return extend_record({}, set(data.train.images.values()) - val_paths, None)


def _find_fingerprinted_images(data: SourceData, fingerprints: set[str]) -> set[str]:
    """Return the paths of the images in `data` that have one of `fingerprints`."""
    if not fingerprints:
        return set()
    paths = set()
    for split in data.splits:
        for name, path in split.images.items():
            if compute_image_fingerprint(name, path) in fingerprints:
                paths.add(path)
    return paths
