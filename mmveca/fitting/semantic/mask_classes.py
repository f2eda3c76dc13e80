"""The rules that infer classes from the values and colors in a dataset's masks.

docs/fit.md lists the cases. A color is an integer of the form 0xRRGGBB.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmveca.config_tree import Options
from mmveca.data.labels.class_lists import ClassList
from mmveca.data.labels.colors import (
    IGNORE_INDEX,
    format_hex_color,
    get_color_class_names,
    pack_colors,
)
from mmveca.data.labels.masks import get_void_values, make_lossy_mask_error
from mmveca.data.labels.polygons import BACKGROUND
from mmveca.data.pixels.listing import is_lossy
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.errors import DataError, format_truncated_list
from mmveca.fitting.semantic.mask_statistics import (
    GRAY_STEP,
    Histogram,
    MaskStatistics,
    compute_mask_statistics,
    has_instance_ids,
    read_center_window,
    select_inspected_samples,
    unpack_colors,
)

MAX_COLORS = 32
# Among many colors, one with a smaller fraction of the pixels is an antialiasing artifact.
MIN_COLOR_FRACTION = 1e-4
MAX_ARTIFACT_FRACTION = 0.02
MAX_HUE_DIFFERENCE = 0.4
MIN_GRAY_LEVEL_GAP = 50  # Gray levels that are meant to be visible are further apart than indices.
MID_GRAY = 128
VOC_VOID_COLOR = 0xE0E0C0
BINARY_CLASS_NAMES = (BACKGROUND, "foreground")
ConfigKeys = dict[str, Any]


def infer_mask_classes(
    statistics: MaskStatistics,
    samples: Sequence[tuple[str, str]],
    options: Options,
    class_list: ClassList | None,
) -> tuple[ConfigKeys, str]:
    """Return the config keys that read the masks, and a description of how they were inferred."""
    class_names = options.get("class_names")
    lossy_paths = [mask_path for _, mask_path in samples if is_lossy(mask_path)]
    if options.get("class_colors"):
        if lossy_paths:
            raise make_lossy_mask_error(lossy_paths)
        class_names = class_names or get_color_class_names(options["class_colors"])
        return dict(class_names=class_names), "from class_colors"
    if not statistics.histogram:
        raise DataError("Every mask is wholly transparent or nodata. Label at least two classes.")

    void_values = _find_void_values(statistics, options)
    void_keys: ConfigKeys = {}
    if void_values:
        void_keys["label_void"] = sorted(void_values, key=str)
    histogram = Counter(
        {key: count for key, count in statistics.histogram.items() if key[0] not in void_values}
    )

    threshold = options.get("label_threshold") or _find_binary_threshold(histogram, statistics)
    if lossy_paths and not threshold:
        if {value for value, _ in histogram} != {0, 255} or statistics.is_rgb:
            raise make_lossy_mask_error(lossy_paths)
        threshold = MID_GRAY  # The edges are aligned with JPEG's blocks, so there is no noise.
    if threshold:
        if not class_names and class_list and len(class_list.names) == 2:
            class_names = list(class_list.names.values())
        keys = dict(class_names=class_names or BINARY_CLASS_NAMES, label_threshold=threshold)
        return void_keys | keys, f"two classes, split at {threshold:g}"

    colors_by_value = dict(histogram.keys())
    color_counts: Counter[int] = Counter()
    for (_, color), count in histogram.items():
        color_counts[color] += count
    is_indexed = not statistics.is_rgb and len(colors_by_value) == len(histogram)
    is_colored = not is_indexed or any(color % GRAY_STEP for color in color_counts)
    if is_colored and class_list and class_list.colors:
        keys = _name_declared_colors(color_counts, class_list)
        return keys, f"the colors in {class_list.path.name}"
    if not is_indexed:
        if any(color not in VOC_INDEX_BY_COLOR for color in color_counts):
            keys = _name_frequent_colors(color_counts, class_names)
            return keys, "the colors of the masks, most frequent first"
        colors_by_value = {VOC_INDEX_BY_COLOR[color]: color for color in color_counts}

    values = sorted(colors_by_value)
    is_declared = class_list and set(values) <= {*class_list.names, IGNORE_INDEX}
    may_be_instances = is_indexed and not class_names and not is_declared
    if may_be_instances and has_instance_ids(samples, void_values, options.get("image_pages")):
        raise _make_instance_mask_error(values[-1], colors_by_value.get(0, 0))
    index_keys, names_by_value = _name_values(values, class_list, options)
    if index_keys and is_indexed:
        return void_keys | index_keys, "the masks' values, of which 255 is unlabelled"

    # The masks cannot be read as indices, so map each value or color to its class.
    for value, color in statistics.histogram:
        if value in void_values and 0 <= value <= 255:
            colors_by_value[value] = color
    class_colors: dict[str | int, str] = {}
    for value, color in sorted(colors_by_value.items()):
        key = format_hex_color(color) if is_colored else int(value)
        class_colors[key] = names_by_value.get(value, "ignore")
    if void_values - colors_by_value.keys():
        class_colors["other"] = "ignore"
    return void_keys | _build_color_keys(class_colors), "one for each value in the masks"


def are_instance_masks(
    samples: Sequence[tuple[str, str]], options: Options, class_list: ClassList | None
) -> bool:
    """Return whether a sample of the masks numbers its objects, and gives no semantic classes."""
    options = dict(options)
    class_names = options.get("class_names")
    if isinstance(class_names, str) or len(class_names or ()) == 1:
        del options["class_names"]  # One name is too few for semantic segmentation.
    if any(options.get(key) for key in ("class_names", "class_colors", "label_threshold")):
        return False
    pages = options.get("image_pages")
    samples = select_inspected_samples(samples)
    pixels, _, _, nodata = read_center_window(samples[0][1], pages)
    if pixels.ndim == 3 and (pixels != pixels[..., :1]).any():  # Each color is a class.
        return False
    void_values = [nodata, *get_void_values(ReadingOptions.from_config(options))]
    if not has_instance_ids(samples, void_values, pages):
        return False
    statistics = compute_mask_statistics([mask_path for _, mask_path in samples], pages)
    try:
        infer_mask_classes(statistics, samples, options, class_list)
    except DataError:
        return True
    return False


def _build_color_keys(class_colors: Mapping[Any, str]) -> ConfigKeys:
    return dict(class_names=get_color_class_names(class_colors), class_colors=class_colors)


def _make_instance_mask_error(max_id: float, background_color: int) -> DataError:
    class_colors = {format_hex_color(background_color): "background", "other": "object"}
    return DataError(
        f"The masks seem to number their objects, from 1 to {max_id:g}. To find each object, "
        "pass --task instances. To merge them into one class, add --cfg-options "
        f'"class_colors={class_colors}". If each number is a class, name them with --cfg-options '
        "class_names=..."
    )


def _find_void_values(statistics: MaskStatistics, options: Options) -> set[Any]:
    """Return the unlabelled values. A nodata value is a class if only one other value exists."""
    values = {value for value, _ in statistics.histogram}
    void_values: set[Any] = set(get_void_values(ReadingOptions.from_config(options)))
    void_values.update(value for value in values if value < 0)
    if len(values - void_values - statistics.nodata_values) > 1:
        void_values |= statistics.nodata_values & values
    return void_values


def _find_binary_threshold(histogram: Histogram, statistics: MaskStatistics) -> float | None:
    """Return the threshold for masks of two classes with noise or soft edges. Otherwise None."""
    level_counts: Counter[float] = Counter()
    for (value, color), count in histogram.items():
        level_counts[_get_brightness(value, color)] += count
    max_level = max(level_counts, default=0)
    is_blurred = sum(max_level / 2 <= level < max_level for level in level_counts) > 1
    may_be_indices = max_level < MID_GRAY and all(level % 1 == 0 for level in level_counts)
    if may_be_indices or not is_blurred:
        return None

    # An intermediate level that fills whole regions is a class, and not part of an edge.
    middle_levels = [level for level in level_counts if max_level / 6 < level < 5 * max_level / 6]
    middle_count = sum(level_counts[level] for level in middle_levels)
    interior_count = sum(statistics.interior_counts[level] for level in middle_levels)
    if interior_count > middle_count / 5 or _has_several_hues(histogram, max_level / 2):
        return None
    if max_level <= 1:
        return max_level / 2
    return int(max_level + 1) // 2


def _get_brightness(value: float, color: int) -> float:
    is_byte = 0 <= value <= 255 and value % 1 == 0
    if is_byte:  # It may be an index into a palette.
        return max(color.to_bytes(3, "big"))
    return value


def _has_several_hues(histogram: Histogram, min_brightness: float) -> bool:
    """Return whether the pixels above `min_brightness` have more than one hue, except artifacts."""
    rgb = unpack_colors(np.array([color for _, color in histogram]))
    brightness = rgb.max(axis=1)
    hues = rgb / brightness[:, None].clip(1)
    counts = np.array(list(histogram.values())) * (brightness > min_brightness)
    is_other_hue = np.abs(hues - hues[counts.argmax()]).max(axis=1) > MAX_HUE_DIFFERENCE
    return counts[is_other_hue].sum() > MAX_ARTIFACT_FRACTION * counts.sum()


def _name_declared_colors(color_counts: Counter[int], class_list: ClassList) -> ConfigKeys:
    """Map each color to its class in `class_list`."""
    names_by_color = {
        int(pack_colors(np.array(rgb))): name for name, rgb in class_list.colors.items()
    }
    names_by_color.setdefault(VOC_VOID_COLOR, "ignore")
    unknown_colors = [
        format_hex_color(color) for color in color_counts if color not in names_by_color
    ]
    if unknown_colors:
        raise DataError(
            f"The masks hold the colors {format_truncated_list(unknown_colors, 8)}, which "
            f"{class_list.path} lacks. Add them there, or name every color with --cfg-options "
            "class_colors=..."
        )
    class_colors = {}
    for color, name in names_by_color.items():
        if color in color_counts:
            class_colors[format_hex_color(color)] = name
    return _build_color_keys(class_colors)


def _name_frequent_colors(
    color_counts: Counter[int], class_names: Sequence[str] | None
) -> ConfigKeys:
    """Make each color a class, named by its hexadecimal digits, and ignore any artifacts."""
    has_artifacts = len(color_counts) > MAX_COLORS
    min_count = 0.0
    if has_artifacts:
        min_count = MIN_COLOR_FRACTION * color_counts.total()
    colors = [color for color, count in color_counts.most_common() if count > min_count]
    hex_colors = [format_hex_color(color) for color in colors]
    artifact_fraction = 1 - sum(color_counts[color] for color in colors) / color_counts.total()
    if class_names or len(colors) > MAX_COLORS or artifact_fraction > MAX_ARTIFACT_FRACTION:
        raise DataError(
            f"The masks hold {len(color_counts):,} colors, such as "
            f"{format_truncated_list(hex_colors, 8)}, and it is unclear which are classes. Name "
            "them with --cfg-options \"class_colors={'#FF0000': 'roof', 'other': 'ignore'}\". "
            "If each color is one object, pass --task instances."
        )
    class_colors = {hex_color: hex_color.removeprefix("#") for hex_color in hex_colors}
    if has_artifacts:
        class_colors["other"] = "ignore"
    return _build_color_keys(class_colors)


def _name_values(
    values: list[float], class_list: ClassList | None, options: Options
) -> tuple[ConfigKeys, dict[Any, str]]:
    """Assign a class to each of the sorted `values`.

    Returns:
        The config keys that read the values as class indices, which are empty if they are not
        indices, and each value's class name.
    """
    if len(values) < 2:
        raise DataError(f"Every mask holds only {values}. Label at least two classes.")
    class_names = options.get("class_names")
    labels = [int(value) for value in values if value != IGNORE_INDEX]
    index_limit = max(min(2 * len(labels), IGNORE_INDEX - 1), len(class_names or ()))
    is_dense = len(labels) > 1 and labels[-1] < index_limit  # They are indices with few gaps.
    has_too_many = len(values) > MAX_COLORS and not (is_dense or class_list)
    if any(value % 1 for value in values) or has_too_many or values[-1] > IGNORE_INDEX:
        raise DataError(
            f"The masks hold {len(values):,} values from {values[0]:g} to {values[-1]:g}, and it "
            "is unclear which are classes. Split them in two with --cfg-options label_threshold=N, "
            "or name them with \"class_colors={0: 'background', 'other': 'object'}\". "
            "If each value is one object, pass --task instances."
        )
    # Among small, close values, 255 means unlabelled. Among visible gray levels, it is a class.
    is_255_void = (
        len(labels) > 1 and labels[-1] < MID_GRAY and np.diff(labels).min() < MIN_GRAY_LEVEL_GAP
    )

    if class_list and not class_names:
        if len(class_list.names) == len(values) and not is_dense:
            is_keyed_by_value = is_255_void and set(labels) <= class_list.names.keys()
            is_positional = not is_keyed_by_value
        else:  # The list may omit the unlabelled 0, as the masks do.
            is_positional = len(labels) == len(class_list.names) == labels[-1]
        if is_positional:
            class_names = list(class_list.names.values())
    if class_list and not class_names:
        names_by_value = {label: class_list.get_name(label, "A mask") for label in labels}
        if IGNORE_INDEX in class_list.names:
            names_by_value[IGNORE_INDEX] = class_list.names[IGNORE_INDEX]
        if not is_dense or IGNORE_INDEX in names_by_value:
            return {}, names_by_value
        indices = range(int(labels[0] > 0), labels[-1] + 1)
        class_names = [class_list.names.get(index, f"class {index}") for index in indices]

    if is_dense:
        return _name_indices(labels, class_names, options)
    if is_255_void and len(class_names or labels) == len(labels):
        class_names = class_names or [f"class {label}" for label in labels]
        return {}, dict(zip(labels, class_names, strict=True))
    return {}, _name_gray_levels(values, class_names)


def _name_indices(
    labels: list[int], class_names: Sequence[str] | None, options: Options
) -> tuple[ConfigKeys, dict[Any, str]]:
    """Return the config keys and each index's name, for class indices that start at 0 or 1."""
    omits_zero = labels[0] > 0 and len(class_names or ()) <= labels[-1]
    first_index = int(options.get("reduce_zero_label", omits_zero))
    class_names = class_names or [f"class {index}" for index in range(first_index, labels[-1] + 1)]
    keys: ConfigKeys = dict(class_names=class_names)
    if first_index:
        keys["reduce_zero_label"] = True
    return keys, dict(enumerate(class_names, first_index))


def _name_gray_levels(values: list[float], class_names: Sequence[str] | None) -> dict[Any, str]:
    if not class_names and len(values) == 2:
        class_names = BINARY_CLASS_NAMES
    elif not class_names:
        class_names = [f"grey {value:g}" for value in values]
    if len(class_names) != len(values):
        raise DataError(
            f"The masks hold the values {format_truncated_list(values, 8)}, which are not the "
            f"indices of {len(class_names)} classes from 0. Save them as such indices, or map each "
            "value to its class with --cfg-options class_colors=..."
        )
    return dict(zip(values, class_names, strict=True))


def _compute_voc_color(index: int) -> int:
    """Return Pascal VOC's color, which spreads the bits of `index` over the channels' top bits."""
    color = 0
    for bit in range(8):
        depth, channel = divmod(bit, 3)
        color |= ((index >> bit) & 1) << (23 - 8 * channel - depth)
    return color


VOC_INDEX_BY_COLOR = {
    _compute_voc_color(index): index for index in (*range(MAX_COLORS), IGNORE_INDEX)
}
