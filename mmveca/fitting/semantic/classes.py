"""Inferring the classes of a dataset from its masks or polygons, and counting their pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmveca.config_tree import Options
from mmveca.data.labels.class_lists import ClassList
from mmveca.data.labels.colors import IGNORE_INDEX
from mmveca.data.labels.masks import LabelTable, StoredMask, get_void_values, parse_label_outside
from mmveca.data.labels.opening import open_labels
from mmveca.data.labels.polygon_files import (
    NO_CLASS,
    PolygonSelection,
    is_mostly_empty,
    is_polygon_file,
    read_polygon_file,
)
from mmveca.data.labels.polygons import BACKGROUND, collect_class_names
from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.errors import DataError, format_truncated_list
from mmveca.fitting.semantic.mask_classes import infer_mask_classes
from mmveca.fitting.semantic.mask_statistics import (
    GRAY_STEP,
    MaskStatistics,
    compute_mask_statistics,
    unpack_colors,
)
from mmveca.fitting.semantic.outliers import check_outliers

# Polygons that cover a smaller fraction of the images may be samples rather than a complete map.
MIN_POLYGON_COVERAGE = 0.1


class ClassSummary(NamedTuple):
    """The classes of a dataset.

    Attributes:
        config_keys: `class_names`, and any other config key that is needed to read the labels.
        description: How the classes were inferred.
        pixel_counts: `[256]` counts by label, including `IGNORE_INDEX`.
    """

    config_keys: dict[str, Any]
    description: str
    pixel_counts: np.ndarray


def find_classes(
    samples: Sequence[tuple[str, str]],
    options: Options,
    class_list: ClassList | None = None,
    train_count: int = 0,
) -> ClassSummary:
    """Read all labels, and infer their classes.

    Args:
        samples: Each sample's image path and label path.
        options: The user's config keys.
        class_list: The classes that the dataset declares in a file.
        train_count: How many of the first `samples` form the training split.
    """
    label_paths = sorted({label_path for _, label_path in samples})
    if all(is_polygon_file(path) for path in label_paths):
        return _find_polygon_classes(samples, label_paths, options)
    statistics = compute_mask_statistics(label_paths, options.get("image_pages"))
    check_outliers(samples[:train_count], statistics.summaries)
    check_outliers(samples[train_count:], statistics.summaries)
    config_keys, description = infer_mask_classes(statistics, samples, options, class_list)
    config_keys["class_names"] = list(config_keys["class_names"])
    table = _build_label_table({**options, **config_keys})
    return ClassSummary(config_keys, description, _count_mask_pixels(statistics, table))


def _build_label_table(options: Options) -> LabelTable:
    reduce_zero_label = bool(options.get("reduce_zero_label"))
    reading = ReadingOptions.from_config(options)
    return LabelTable(options["class_names"], reduce_zero_label, reading)


def _count_mask_pixels(statistics: MaskStatistics, table: LabelTable) -> np.ndarray:
    """Return the pixel count by label, by decoding the histogram's keys as a mask of one row."""
    values = np.array([value for value, _ in statistics.histogram])
    colors = np.array([color for _, color in statistics.histogram])
    nodata_values = statistics.nodata_values
    is_valid = np.array(
        [value not in nodata_values or table.is_class_value(value, None) for value in values]
    )
    has_palette_colors = (colors != GRAY_STEP * values.clip(0, 255)).any()
    if statistics.is_rgb or (table.color_table and has_palette_colors):
        values = unpack_colors(colors)
    decoded_mask = table.decode_mask(StoredMask(values[None]), "A mask", is_valid[None])[0]
    labels = table.map_values_to_labels(decoded_mask[0], None)
    pixel_counts = np.zeros(IGNORE_INDEX + 1, np.int64)
    np.add.at(pixel_counts, labels, list(statistics.histogram.values()))
    return pixel_counts


def _find_polygon_classes(
    samples: Sequence[tuple[str, str]], label_paths: Sequence[str], options: Options
) -> ClassSummary:
    config_keys: dict[str, Any] = {}
    reading = ReadingOptions.from_config(options)
    attribute_values: list[str] = []
    for path in label_paths:
        attribute_values += read_polygon_file(path, PolygonSelection.from_options(reading)).classes
    is_unfilled = NO_CLASS in attribute_values and is_mostly_empty(attribute_values)
    if reading.label_field is None and is_unfilled:
        # Ignore the attribute also in the few files in which it is filled.
        config_keys["label_field"] = False

    label_outside = parse_label_outside(reading.label_outside)
    selection = PolygonSelection.from_options(
        ReadingOptions.from_config({**options, **config_keys})
    )
    polygon_classes = collect_class_names(
        (read_polygon_file(path, selection) for path in label_paths),
        label_outside,
        get_void_values(reading),
        check_field=not options.get("class_names"),
    )
    class_names = list(options.get("class_names") or polygon_classes)
    config_keys["class_names"] = class_names
    table = _build_label_table({**options, **config_keys})
    pixel_counts, is_georeferenced = _count_polygon_pixels(samples, table, reading.image_pages)

    _check_classes_have_pixels(class_names, polygon_classes, pixel_counts)
    has_implicit_background = class_names[0] == BACKGROUND and BACKGROUND not in attribute_values
    if is_georeferenced and has_implicit_background and not label_outside and len(class_names) > 2:
        _check_polygon_coverage(pixel_counts)
    return ClassSummary(config_keys, "the classes of the polygons", pixel_counts)


def _count_polygon_pixels(
    samples: Sequence[tuple[str, str]], table: LabelTable, pages: str | None
) -> tuple[np.ndarray, bool]:
    """Return the pixel count by label, and whether any polygons are in map coordinates."""
    pixel_counts = np.zeros(IGNORE_INDEX + 1, np.int64)
    is_georeferenced = False
    for image_path, label_path in samples:
        with (
            open_image(image_path, pages=pages) as raster,
            open_labels(label_path, raster, table) as label_reader,
        ):
            is_georeferenced |= label_reader.uses_map_coordinates
            for value, count in label_reader.count_values(raster.sample_windows(None)).items():
                pixel_counts[table.map_value_to_label(value, None)] += count
    return pixel_counts, is_georeferenced


def _check_classes_have_pixels(
    class_names: Sequence[str], polygon_classes: Sequence[str], pixel_counts: np.ndarray
) -> None:
    """Reject a class whose polygons label no pixel, unless no class has any."""
    empty_classes = []
    for name, count in zip(class_names, pixel_counts, strict=False):
        if not count and name in polygon_classes and name != BACKGROUND:
            empty_classes.append(name)
    if empty_classes and pixel_counts[1:].any():
        raise DataError(
            f"The polygons of {format_truncated_list(empty_classes)} label no pixel: others cover "
            "them, or they are too small, or outside the images. Correct them, or add "
            f"--cfg-options label_void={empty_classes[0]}"
        )


def _check_polygon_coverage(pixel_counts: np.ndarray) -> None:
    coverage = pixel_counts[1:IGNORE_INDEX].sum() / max(pixel_counts.sum(), 1)
    if 0 < coverage < MIN_POLYGON_COVERAGE:
        raise DataError(
            f"The polygons cover only {coverage:.1%} of the images. If they are samples, add "
            "--cfg-options label_outside=unlabelled. If all the rest is background, add "
            "--cfg-options label_outside=background."
        )
