"""Choosing the validation set of a fit: the dataset's own, held-out images, or held-out cells."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from mmveca.data.sets.class_directories import get_class_name
from mmveca.data.sets.discovery import DatasetSplit
from mmveca.errors import DataError
from mmveca.fitting import holdout
from mmveca.fitting.duplicates import find_equal_label_pairs
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.holdout import GRID_SIZE, DuplicatePairs, find_duplicates
from mmveca.fitting.pretraining import TrainingRecord, digest_image
from mmveca.fitting.source_data import SourceData

Candidate = TypeVar("Candidate")


@dataclass
class Subset:
    """Images of `source` by name. If `cells` is not None, only those grid cells of each image."""

    source: DatasetSplit
    names: list[str]
    cells: list[int] | None = None


@dataclass
class ValidationSplit:
    """The training and validation subsets of a fit.

    Attributes:
        description: How the validation subset was chosen.
        notes: Sentences to print for the user.
        leaked_names: The validation images that have a near-duplicate in the training subset.
    """

    train: Subset
    val: Subset
    description: str
    notes: list[str]
    leaked_names: list[str] = field(default_factory=list)


def choose_validation_split(
    data: SourceData,
    flags: FitFlags,
    cell_class_counts: np.ndarray,
    previous_splits: Mapping[str, bool],
    record: TrainingRecord,
) -> ValidationSplit:
    """Split `data` so that nothing in the validation subset has trained the starting weights.

    Args:
        cell_class_counts: `[GRID_SIZE, GRID_SIZE, classes]` label counts.
        previous_splits: Whether a previous fit held out each image, by name.
        record: The images that trained the starting weights.
    """
    if data.val and not (flags.fold or flags.group):
        return _use_existing_split(data.train, data.val, flags, record)
    duplicates = _find_duplicates([data.train], flags)
    if duplicates.has_same_extent and not (flags.group or _has_image_classes(flags)):
        return _hold_out_cells(data.train, flags, cell_class_counts, record)
    return _hold_out_images(data.train, flags, duplicates, previous_splits, record)


def _has_image_classes(flags: FitFlags) -> bool:
    """Return whether each whole image has one class, and so has no label file or grid cells."""
    return flags.task == "classes"


def _use_existing_split(
    train: DatasetSplit, val: DatasetSplit, flags: FitFlags, record: TrainingRecord
) -> ValidationSplit:
    duplicates = _find_duplicates([train, val], flags)
    notes = []
    if duplicates.has_same_extent:
        notes.append("The training and validation images cover the same geographic extent.")
    is_trained = [bool(mask) for mask in _get_trained_cell_masks(val, record)]
    val_names = _drop_trained(list(val.images), is_trained, notes)

    all_names = [*train.images, *val.images]
    leaked_indices = holdout.find_leaked_indices(duplicates, len(train.images))
    leaked_names = sorted({all_names[index] for index in leaked_indices} & set(val_names))
    if leaked_names:
        notes.append(f"{len(leaked_names)} validation image(s) have a near-duplicate in training.")
    return ValidationSplit(
        train=Subset(train, list(train.images)),
        val=Subset(val, val_names),
        description=f"from {val.source}",
        notes=notes,
        leaked_names=leaked_names,
    )


def _hold_out_cells(
    split: DatasetSplit, flags: FitFlags, cell_class_counts: np.ndarray, record: TrainingRecord
) -> ValidationSplit:
    """Split by grid cell, for a single image or for images of the same geographic extent."""
    trained_cell_mask = 0
    for mask in _get_trained_cell_masks(split, record):
        trained_cell_mask |= mask
    candidates = holdout.choose_validation_cells(cell_class_counts, flags.fold, flags.seed)
    is_trained = [bool(trained_cell_mask & (1 << cell)) for cell in candidates]
    notes: list[str] = []
    val_cells = _drop_trained(candidates, is_trained, notes)
    train_cells = [cell for cell in range(GRID_SIZE**2) if cell not in val_cells]
    names = list(split.images)
    return ValidationSplit(
        train=Subset(split, names, train_cells),
        val=Subset(split, names, val_cells),
        description=f"separate grid cells: {_describe_fold(flags)}",
        notes=notes,
    )


def _hold_out_images(
    split: DatasetSplit,
    flags: FitFlags,
    duplicates: DuplicatePairs,
    previous_splits: Mapping[str, bool],
    record: TrainingRecord,
) -> ValidationSplit:
    names = list(split.images)
    masks = _get_trained_cell_masks(split, record)
    trained_names = {name for name, mask in zip(names, masks, strict=True) if mask}
    image_classes = None
    if _has_image_classes(flags):
        image_classes = list(map(get_class_name, names))
    train_names, val_names = holdout.split_train_val(
        names,
        duplicates,
        flags.fold,
        flags.group,
        flags.seed,
        previous_splits,
        trained_names,
        image_classes,
    )
    notes = []
    if trained_names:
        notes.append(
            f"{len(trained_names)} image(s) trained the --pretrained model, so they are excluded "
            "from validation."
        )
    unused_count = len(names) - len(train_names) - len(val_names)
    if unused_count:
        notes.append(f"{unused_count} image(s) overlap a validation image, so they are not used.")
    return ValidationSplit(
        train=Subset(split, train_names),
        val=Subset(split, val_names),
        description=f"{len(val_names) / len(names):.0%} of all: {_describe_fold(flags)}",
        notes=notes,
    )


def _find_duplicates(splits: Sequence[DatasetSplit], flags: FitFlags) -> DuplicatePairs:
    """Find near-duplicates by pixels and by labels. The indices run through all of `splits`."""
    names: list[str] = []
    image_paths: list[str] = []
    label_paths: list[str] = []
    for split in splits:
        names += split.images
        image_paths += split.images.values()
        label_paths += [split.labels[name] for name in split.images]
    if len(names) == 1:
        return DuplicatePairs([], {}, has_same_extent=True)
    duplicates = find_duplicates(names, image_paths, flags.options.get("image_pages"))
    if not _has_image_classes(flags):
        duplicates.pairs.extend(find_equal_label_pairs(label_paths, flags.options))
    return duplicates


def _get_trained_cell_masks(split: DatasetSplit, record: TrainingRecord) -> list[int]:
    """Return each image's bit mask of the cells that trained the starting weights."""
    if not record:  # This avoids reading every file.
        return [0] * len(split.images)
    return [record.get(digest_image(path), 0) for path in split.images.values()]


def _drop_trained(
    candidates: list[Candidate], is_trained: Sequence[bool], notes: list[str]
) -> list[Candidate]:
    """Return the images or cells that did not train the starting weights, and add to `notes`."""
    remaining = [item for item, flag in zip(candidates, is_trained, strict=True) if not flag]
    if not remaining:
        raise DataError(holdout.ALL_TRAINED_MESSAGE)
    if len(remaining) < len(candidates):
        notes.append(
            f"{len(candidates) - len(remaining)} of {len(candidates)} validation images or cells "
            "trained the --pretrained model, so they are excluded from validation."
        )
    return remaining


def _describe_fold(flags: FitFlags) -> str:
    if flags.fold:
        number, count = flags.fold
        return f"fold {number} of {count}, with seed {flags.seed}"
    return f"held out, with seed {flags.seed}"
