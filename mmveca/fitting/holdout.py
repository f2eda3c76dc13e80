"""Holding out validation images or cells that have no duplicate or overlapping tile in training."""

from __future__ import annotations

import hashlib
import math
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from mmveca.data.pixels.georeference import LONGITUDE_LATITUDE, GeoTransform
from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.raster import Raster
from mmveca.errors import DataError, OptionError
from mmveca.fitting.duplicates import Pair, compute_hashes, find_middle_slice, find_similar_pairs

DEFAULT_FOLD = (1, 5)
GRID_SIZE = 6  # A single image is split into this many rows and columns of cells.
CELL_SHUFFLE_COUNT = 200
MIN_OVERLAP = 0.01  # As a fraction of the smaller tile's area.
FOLD_TOLERANCE = 0.25  # The relative error in a fold's size above which groups are moved.
ROBOFLOW_SUFFIX = re.compile(r"\.rf\.[0-9a-zA-Z]+$")
ALL_TRAINED_MESSAGE = (
    "All validation data has already trained the --pretrained model, so the score would be too "
    "high. Omit --pretrained, or pass the --fold, --group and --seed that the model was fitted "
    "with, or pass other images with --val-images and --val-labels."
)
Group = list[int]  # The indices of images that must be in the same split.


class DuplicatePairs(NamedTuple):
    """The images that are near-duplicates of each other, or that overlap.

    Attributes:
        pairs: Pairs of image indices.
        centers: The longitude and latitude of each georeferenced image's center, by index.
        has_same_extent: Whether all images cover the same area, as in a time series.
    """

    pairs: list[Pair]
    centers: dict[int, tuple[float, float]]
    has_same_extent: bool = False


def find_duplicates(
    names: Sequence[str], paths: Sequence[str], pages: str | None = None
) -> DuplicatePairs:
    """Find duplicates by Roboflow's file names, by perceptual hashes and by geographic overlap."""
    hashes = []
    footprints = {}
    for index, path in enumerate(paths):
        with open_image(path + find_middle_slice(path, pages), pages=pages) as raster:
            hashes.append(compute_hashes(raster))
            footprint = _compute_footprint(raster)
        if footprint is not None:
            footprints[index] = footprint
    pairs = _find_roboflow_pairs(names) + find_similar_pairs(np.array(hashes))

    if len(footprints) == len(paths):
        corner_ranges = np.ptp(list(footprints.values()), axis=0)
        if not corner_ranges.round(9).any():
            return DuplicatePairs(pairs, {}, has_same_extent=True)
    centers = {index: tuple(corners.mean(axis=0)) for index, corners in footprints.items()}
    return DuplicatePairs(pairs + _find_overlapping_pairs(footprints), centers)


def find_leaked_indices(duplicates: DuplicatePairs, train_count: int) -> list[int]:
    """Return the later images that have a duplicate among the first `train_count` images."""
    return sorted({max(pair) for pair in duplicates.pairs if min(pair) < train_count <= max(pair)})


def _compute_footprint(raster: Raster) -> np.ndarray | None:
    """Return the `[4, 2]` longitudes and latitudes of the corners, if there is a georeference."""
    transform = GeoTransform(raster.georeference)
    if not transform.is_on_earth:
        return None
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], float) * (raster.width, raster.height)
    footprint = transform.pixels_to_map(corners, LONGITUDE_LATITUDE)
    if not np.isfinite(footprint).all():
        return None
    return footprint


def _strip_roboflow_suffix(name: str) -> str:
    """Return the name that Roboflow's augmented copies of one image share."""
    return ROBOFLOW_SUFFIX.sub("", name)


def _find_roboflow_pairs(names: Sequence[str]) -> list[Pair]:
    pairs = []
    first_indices: dict[str, int] = {}
    for index, name in enumerate(names):
        if ROBOFLOW_SUFFIX.search(name):
            first_index = first_indices.setdefault(_strip_roboflow_suffix(name), index)
            if first_index != index:
                pairs.append((first_index, index))
    return pairs


def _find_overlapping_pairs(footprints: dict[int, np.ndarray]) -> list[Pair]:
    if not footprints:
        return []
    import shapely

    image_indices = list(footprints)
    polygons = shapely.make_valid(shapely.polygons(list(footprints.values())))
    matches = shapely.STRtree(polygons).query(polygons, "intersects")  # [2, pairs]
    matches = matches[:, matches[0] < matches[1]]
    overlap_areas = shapely.area(shapely.intersection(*polygons[matches]))
    smaller_areas = shapely.area(polygons[matches]).min(axis=0)
    matches = matches[:, overlap_areas > MIN_OVERLAP * smaller_areas]
    return [(image_indices[first], image_indices[second]) for first, second in matches.T]


def split_train_val(
    names: Sequence[str],
    duplicates: DuplicatePairs,
    fold: tuple[int, int] | None = None,
    group: str | None = None,
    seed: int = 0,
    previous_splits: Mapping[str, bool] | None = None,
    trained_names: Collection[str] = (),
    image_classes: Sequence[str] | None = None,
) -> tuple[list[str], list[str]]:
    """Return the training names and the validation names. An image that would leak is in neither.

    A group's fold is determined by a hash of its smallest name, so that it does not change when
    images are added, unless that leaves a fold far from its target size.

    Args:
        fold: `(number, count)` of the validation fold, where `number` starts at 1.
        group: A regular expression. Names with the same match are in the same split.
        previous_splits: Whether a previous fit held out each image, by name.
        trained_names: The images that trained the starting weights. Their groups are not held out.
        image_classes: The class of each image. With it, each class is split in proportion.
    """
    fold_number, fold_count = fold or DEFAULT_FOLD
    groups = _build_groups(names, duplicates, group, fold_count)
    min_group_count = fold_count if fold else 2
    if len(groups) < min_group_count:
        raise DataError(
            f"The images form {len(groups)} group(s), too few to hold out a fold, because "
            "duplicates and overlapping tiles stay together. Add other images, pass a validation "
            "set with --val-images and --val-labels, or change --fold or --group."
        )
    group_hashes = _hash_groups(names, groups, group, seed)
    fixed_splits = _find_fixed_splits(names, groups, previous_splits or {}, trained_names)
    strata = [list(range(len(groups)))]
    if image_classes:
        strata = _build_strata(groups, image_classes)
    folds = np.full(len(groups), -1)  # A group outside the strata always trains.
    first_fold = 0
    for stratum in strata:
        group_sizes = [len(groups[index]) for index in stratum]
        stratum_splits = {
            position: fixed_splits[index]
            for position, index in enumerate(stratum)
            if index in fixed_splits
        }
        folds[stratum] = _choose_folds(group_sizes, group_hashes[stratum], fold, stratum_splits)
        if fold:  # Otherwise all small strata would validate in the first folds.
            folds[stratum] = (folds[stratum] + first_fold) % fold_count
            first_fold += len(stratum)

    val_indices: set[int] = set()
    for group_index, members in enumerate(groups):
        if fixed_splits.get(group_index, folds[group_index] == fold_number - 1):
            val_indices.update(members)
    excluded_indices = set(val_indices)
    for pair in duplicates.pairs:
        if val_indices.intersection(pair):
            excluded_indices.update(pair)
    train_names = [name for index, name in enumerate(names) if index not in excluded_indices]
    val_names = [names[index] for index in sorted(val_indices)]

    if train_names and val_names:
        return train_names, val_names
    if previous_splits:
        return split_train_val(
            names, duplicates, fold, group, seed, None, trained_names, image_classes
        )
    if trained_names and not val_names:
        raise DataError(ALL_TRAINED_MESSAGE)
    if image_classes and not val_names:
        raise DataError(
            "No class has enough separate images to hold some out, because near-duplicates and "
            "the matches of --group stay together. Add other images, pass a validation set with "
            "--val-images, or change --fold or --group."
        )
    raise DataError(
        "Every image duplicates or overlaps a validation image. Add other images, or pass a "
        "validation set with --val-images and --val-labels."
    )


def _build_groups(
    names: Sequence[str], duplicates: DuplicatePairs, pattern: str | None, fold_count: int
) -> list[Group]:
    """Return the connected components of images that are duplicates or match `pattern` alike.

    A component of overlapping tiles that has most of the images is cut into `fold_count` strips.
    """
    components = DisjointSet(range(len(names)))
    for pair in duplicates.pairs:
        components.merge(*pair)
    first_indices: dict[str, int] = {}
    for index, name in enumerate(names):
        components.merge(first_indices.setdefault(_get_group_key(name, pattern), index), index)

    groups = []
    for component in components.subsets():
        members = sorted(component)
        is_large = len(members) > max(len(names) / 2, fold_count - 1)
        is_georeferenced = all(index in duplicates.centers for index in members)
        if is_large and is_georeferenced and not pattern:
            groups += _cut_into_strips(members, duplicates.centers, fold_count)
        else:
            groups.append(members)
    return groups


def _build_strata(groups: Sequence[Group], image_classes: Sequence[str]) -> list[list[int]]:
    """Return the indices of the groups, partitioned by the rarest class that each group has.

    A stratum of one group is left out, because holding it out could remove a class from training.
    """
    classes_by_group = [{image_classes[index] for index in members} for members in groups]
    group_counts = Counter(name for classes in classes_by_group for name in classes)
    strata = defaultdict(list)
    for group_index, classes in enumerate(classes_by_group):
        rarest_class = min(classes, key=lambda name: (group_counts[name], name))
        strata[rarest_class].append(group_index)
    return [strata[name] for name in sorted(strata) if len(strata[name]) > 1]


def _cut_into_strips(
    members: Group, centers: Mapping[int, tuple[float, float]], strip_count: int
) -> list[Group]:
    """Split a mosaic's tiles into equal groups along its longer axis."""
    points = np.array([centers[index] for index in members])
    axes_by_extent = np.ptp(points, axis=0).argsort()
    order = np.lexsort(points.T[axes_by_extent].round(7))  # The last key is the primary one.
    return [strip.tolist() for strip in np.array_split(np.array(members)[order], strip_count)]


def _get_group_key(name: str, pattern: str | None) -> str:
    """Return the first capture group of `pattern` in `name`, or else the whole match."""
    if not pattern:
        return name
    try:
        match = re.search(pattern, name)
    except re.error as error:
        raise OptionError(f"--group {pattern} is not a regular expression: {error}.") from None
    if not match:
        raise DataError(f"--group {pattern} matches nothing in {name}. Make it match every name.")
    if match.re.groups:
        return match[1]
    return match[0]


def _hash_groups(
    names: Sequence[str], groups: Sequence[Group], pattern: str | None, seed: int
) -> np.ndarray:
    """Return a hash in [0, 1) of each group's smallest key."""
    keys = [_get_group_key(_strip_roboflow_suffix(name), pattern) for name in names]
    hashes = []
    for members in groups:
        smallest_key = min(keys[index] for index in members)
        digest = hashlib.sha256(os.fsencode(f"{seed} {smallest_key}")).digest()
        hashes.append(int.from_bytes(digest[:6], "big") / 2**48)
    return np.array(hashes)


def _choose_folds(
    group_sizes: Sequence[int],
    group_hashes: np.ndarray,
    fold: tuple[int, int] | None,
    fixed_splits: Mapping[int, bool],
) -> np.ndarray:
    """Return each group's fold, counted from 0. `fixed_splits` is from `_find_fixed_splits`."""
    _, fold_count = fold or DEFAULT_FOLD
    preferred_folds = _assign_folds(group_hashes, fold_count)
    if fold:
        # The assignment must be the same for every fold of a cross-validation.
        fractions = [1 / fold_count] * fold_count
        fixed_folds = {}
    else:
        # Only two folds matter: fold 0 validates, and fold 1 trains.
        fractions = [1 / fold_count, 1 - 1 / fold_count]
        preferred_folds = preferred_folds.clip(0, 1)
        fixed_folds = {index: int(not is_val) for index, is_val in fixed_splits.items()}
    return _balance_folds(group_sizes, group_hashes, preferred_folds, fractions, fixed_folds)


def _assign_folds(group_hashes: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each group's fold according to its hash, regardless of the groups' sizes."""
    group_count = len(group_hashes)
    if group_count >= 2 * fold_count:
        return (group_hashes * fold_count).astype(int)
    # So few hashes would be distributed unevenly, so use their ranks instead.
    ranks = group_hashes.argsort().argsort()
    fold_starts = np.arange(1, fold_count) * max(group_count, fold_count) // fold_count
    return np.searchsorted(fold_starts, ranks, side="right")


def _find_fixed_splits(
    names: Sequence[str],
    groups: Sequence[Group],
    previous_splits: Mapping[str, bool],
    trained_names: Collection[str],
) -> dict[int, bool]:
    """Return whether a group validates, by index, for the groups whose split is already decided."""
    fixed_splits = {}
    for group_index, members in enumerate(groups):
        member_names = [names[index] for index in members]
        was_held_out = [previous_splits[name] for name in member_names if name in previous_splits]
        if any(name in trained_names for name in member_names):
            fixed_splits[group_index] = False
        elif was_held_out:
            fixed_splits[group_index] = all(was_held_out)
    return fixed_splits


def _balance_folds(
    group_sizes: Sequence[int],
    group_hashes: np.ndarray,
    preferred_folds: np.ndarray,
    fractions: Sequence[float],
    fixed_folds: Mapping[int, int],
) -> np.ndarray:
    """Return each group's fold, so that each fold has about its fraction of the images.

    Groups are assigned from the largest to the smallest. A group gets its preferred fold unless
    that would overfill the fold, or leave too few images for the others. It then gets the fold
    that is furthest below its target size.
    """
    image_count = sum(group_sizes)
    target_sizes = image_count * np.array(fractions)
    min_sizes = []
    max_sizes = []
    for target in target_sizes.round(6):
        min_sizes.append(max(min(int(target), math.ceil(target * (1 - FOLD_TOLERANCE))), 1))
        max_sizes.append(max(math.ceil(target), int(target * (1 + FOLD_TOLERANCE))))

    order = sorted(
        range(len(group_sizes)),
        key=lambda index: (index not in fixed_folds, -group_sizes[index], group_hashes[index]),
    )
    folds = np.zeros(len(group_sizes), int)
    fold_sizes = np.zeros(len(fractions), int)
    for position, index in enumerate(order):
        fold = fixed_folds.get(index, preferred_folds[index])
        if index not in fixed_folds:
            new_sizes = fold_sizes.copy()
            new_sizes[fold] += group_sizes[index]
            shortfall = (min_sizes - new_sizes).clip(0).sum()
            if new_sizes[fold] > max_sizes[fold] or shortfall > image_count - new_sizes.sum():
                fold = int((target_sizes - fold_sizes).argmax())
            if fold_sizes[fold] and len(order) - position <= (fold_sizes == 0).sum():
                fold = int(fold_sizes.argmin())  # Each remaining group must fill an empty fold.
        folds[index] = fold
        fold_sizes[fold] += group_sizes[index]
    return folds


def choose_validation_cells(
    cell_class_counts: np.ndarray, fold: tuple[int, int] | None, seed: int
) -> list[int]:
    """Return the indices of the labelled grid cells that validate, in row-major order.

    Among many shuffles of the cells, this takes the one in whose folds the most classes can be both
    trained and validated.

    Args:
        cell_class_counts: `[GRID_SIZE, GRID_SIZE, classes]` label counts.
    """
    fold_number, fold_count = fold or DEFAULT_FOLD
    counts = cell_class_counts.reshape(-1, cell_class_counts.shape[2])
    labelled_cells = np.flatnonzero(counts.any(axis=1)).tolist()
    min_cell_count = fold_count if fold else 2
    if len(labelled_cells) < min_cell_count:
        raise DataError(
            f"Only {len(labelled_cells)} of the image's {GRID_SIZE**2} grid cells have labels, too "
            "few to hold out a fold. Label another part of the image, or add an image."
        )
    class_totals = counts.sum(axis=0)

    def count_usable_classes(order: list[int]) -> int:
        usable_count = 0
        for start in range(fold_count):
            val_counts = counts[order[start::fold_count]].sum(axis=0)
            usable_count += int(((val_counts > 0) & (2 * val_counts < class_totals)).sum())
        return usable_count

    rng = random.Random(seed)
    shuffles = [rng.sample(labelled_cells, len(labelled_cells)) for _ in range(CELL_SHUFFLE_COUNT)]
    best_order = max(shuffles, key=count_usable_classes)
    return sorted(best_order[fold_number - 1 :: fold_count])
