"""Detection of outlier samples, such as a figure whose JPEG and PNG pair up as image and mask."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median, mode

from mmveca.data.pixels.exclusion import make_pattern
from mmveca.errors import DataError, format_truncated_list
from mmveca.fitting.semantic.mask_statistics import MaskSummary

MIN_TYPICAL_RATIO = 4  # The number of typical samples per sample in an unusual directory.
MIN_SAMPLES_FOR_WARNING = 10
MAX_FOREGROUND_RATIO = 4  # Of a mask's foreground fraction to the largest among the typical masks.
MAX_UNKNOWN_FRACTION = 0.25  # Of a mask's foreground, in values that no typical mask has.


def check_outliers(pairs: Sequence[tuple[str, str]], summaries: Mapping[str, MaskSummary]) -> None:
    """Reject samples that are unusual in both directory and labels, and report a dominant one.

    Args:
        pairs: Each sample's image path and mask path.
        summaries: The pixel counts of each mask, by its path.
    """
    pairs = [(image, mask) for image, mask in pairs if summaries[mask].pixel_count]
    if not pairs:
        return
    misplaced = _find_misplaced_images([image for image, _ in pairs])
    typical = [summaries[mask] for image, mask in pairs if image not in misplaced]
    known_values = {value for summary in typical for value in summary.value_counts}
    background = mode(summary.value_counts.most_common(1)[0][0] for summary in typical)
    max_fraction = max(
        summary.count_other_than({background}) / summary.pixel_count for summary in typical
    )
    total_foreground = sum(summaries[mask].count_other_than({background}) for _, mask in pairs)

    outliers = []
    for image, mask in pairs:
        summary = summaries[mask]
        foreground = summary.count_other_than({background})
        is_dominant = 2 * foreground > total_foreground
        is_dense = foreground / summary.pixel_count > MAX_FOREGROUND_RATIO * max_fraction
        has_new_values = summary.count_other_than(known_values) > MAX_UNKNOWN_FRACTION * foreground
        if image in misplaced and (is_dominant or is_dense or has_new_values):
            outliers.append((image, mask))
        elif is_dominant and len(pairs) >= MIN_SAMPLES_FOR_WARNING:
            print(
                f"{mask} holds {foreground / total_foreground:.0%} of the foreground pixels of all "
                f"{len(pairs):,} masks. To exclude it, add {_format_exclusion([(image, mask)])}"
            )
    if outliers:
        names = format_truncated_list([f"{image} with the mask {mask}" for image, mask in outliers])
        raise DataError(
            f"These files differ from the other {len(typical):,} samples in both directory and "
            f"labels: {names}. If they are samples, move them to the others' directory. To exclude "
            f"them, add {_format_exclusion(outliers)}"
        )


def _find_misplaced_images(image_paths: Sequence[str]) -> set[str]:
    """Return the few images whose directory has an unusual depth, or unusually few images."""
    directories = [os.path.dirname(os.path.abspath(path)) for path in image_paths]
    sizes = Counter(directories)
    depths = {directory: len(Path(directory).parts) for directory in sizes}
    depth_counts = Counter(depths[directory] for directory in directories)
    typical_size = median(sizes[directory] for directory in directories)
    max_count = len(image_paths) / (MIN_TYPICAL_RATIO + 1)
    misplaced = set()
    for path, directory in zip(image_paths, directories, strict=True):
        has_rare_depth = depth_counts[depths[directory]] <= max_count
        is_small = sizes[directory] <= 2 and MIN_TYPICAL_RATIO * sizes[directory] <= typical_size
        if has_rare_depth or is_small:
            misplaced.add(path)
    if len(misplaced) > max_count:  # The layout is irregular, so no image is an outlier.
        return set()
    return misplaced


def _format_exclusion(pairs: Sequence[tuple[str, str]]) -> str:
    """Return the `--exclude` flag that excludes these images and masks."""
    patterns = [make_pattern(path) for pair in pairs for path in pair]
    return shlex.join(["--exclude", *patterns])
