"""Stem suffixes: the part of a file name that marks its role, as `_mask` in `tile7_mask.png`."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from mmveca.data.pixels.listing import get_stem
from mmveca.errors import DataError, format_truncated_list

SEPARATOR_PATTERN = re.compile(r"[-_. ]")
LAST_WORD_PATTERN = re.compile(r"[-_. ][^-_. /]*$")
MASK_WORD_PATTERN = re.compile(
    r"mask|label|annot|seg|truth|class|manual|(?<![a-z])(gt|[lm])(?![a-z])", re.IGNORECASE
)


def get_stem_suffix(suffix: str) -> str:
    """Return an `img_suffix` or a `seg_map_suffix` without its file extension."""
    if "." in suffix:
        return suffix.rpartition(".")[0]
    return suffix


def has_mask_suffix(stem: str) -> bool:
    """Return whether the last word of `stem` is typical of masks, such as `_gt` or `-label`."""
    return bool(MASK_WORD_PATTERN.search(_get_last_word(stem)))


def infer_stem_suffixes(
    image_names: Sequence[str], mask_names: Sequence[str], is_same_directory: bool, extension: str
) -> tuple[str, str]:
    """Return the stem suffixes that pair the images with the masks, such as `_sat` and `_mask`.

    Both are empty if the files already pair by stem, or if no suffixes pair them.

    Args:
        is_same_directory: Whether both lists come from one directory, and may therefore overlap.
        extension: The masks' file extension, which identifies them in such a directory.
    """
    if _are_paired_by_stem(image_names, mask_names, is_same_directory, extension):
        return "", ""
    image_stems = set(map(get_stem, image_names))
    if is_same_directory:
        image_stems = {stem for stem in image_stems if not has_mask_suffix(stem)}
    image_suffixes = [""]
    last_words = set(map(_get_last_word, image_stems))
    if len(last_words) == 1:
        image_suffixes += last_words
    for image_suffix in image_suffixes:
        base_names = {stem.removesuffix(image_suffix) for stem in image_stems}
        mask_suffixes = _collect_mask_suffixes(mask_names, base_names, is_same_directory)
        if len(mask_suffixes) > 1:
            raise DataError(
                f"The masks' names end in {format_truncated_list(mask_suffixes, 6)}, which "
                "suggests one file for each class. Merge each image's files into one mask. To "
                f"train on one of them, add --cfg-options seg_map_suffix={mask_suffixes[0]}.png"
            )
        if mask_suffixes:
            return image_suffix, mask_suffixes[0]
    return "", ""


def _are_paired_by_stem(
    image_names: Sequence[str], mask_names: Sequence[str], is_same_directory: bool, extension: str
) -> bool:
    images = set(image_names)
    masks = set(mask_names)
    if is_same_directory:
        masks = {name for name in masks if name.lower().endswith(extension.lower())}
        images -= masks
    pair_count = len(set(map(get_stem, images)) & set(map(get_stem, masks)))
    if is_same_directory and 2 * pair_count < min(len(images), len(masks)):
        return False  # a few pairs may be figures that were saved in two formats
    return pair_count > 0


def _collect_mask_suffixes(
    mask_names: Sequence[str], base_names: Collection[str], requires_mask_word: bool
) -> list[str]:
    """Return the distinct suffixes that follow the longest base name in each mask stem, sorted."""
    suffixes = set()
    for stem in map(get_stem, mask_names):
        separator_indices = [match.start() for match in SEPARATOR_PATTERN.finditer(stem)]
        for index in (len(stem), *reversed(separator_indices)):
            suffix = stem[index:]
            is_accepted = not requires_mask_word or MASK_WORD_PATTERN.search(suffix)
            if stem[:index] in base_names and is_accepted:
                suffixes.add(suffix)
                break
    return sorted(suffixes)


def _get_last_word(stem: str) -> str:
    """Return the last word of `stem` with its leading separator, or "" if it has only one word."""
    match = LAST_WORD_PATTERN.search(stem)
    if match is None:
        return ""
    return match[0]
