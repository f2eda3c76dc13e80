"""Choosing the task of a fit from its labels, of which only a sample is read.

Labels that allow semantic segmentation choose it. So do invalid ones, whose errors its recipe
reports.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from mmveca.config_tree import Options
from mmveca.data.labels.coco import BoxLabelError
from mmveca.data.labels.polygon_files import PolygonSelection, is_polygon_file, read_polygon_file
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.sets.discovery import find_split
from mmveca.data.sets.object_discovery import find_object_split
from mmveca.errors import DataError
from mmveca.fitting.classification.discovery import has_class_directories
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.semantic.mask_classes import are_instance_masks
from mmveca.fitting.semantic.mask_statistics import select_inspected_samples
from mmveca.fitting.source_data import discover_data


def select_task(flags: FitFlags) -> str:
    """Return `flags.task`, or else the task that the labels allow."""
    if flags.task:
        return flags.task
    try:
        return _select_by_labels(flags)
    except BoxLabelError:
        return "boxes"
    except DataError:
        return "semantic"


def _select_by_labels(flags: FitFlags) -> str:
    """Return the task, or raise `BoxLabelError` if the labels are boxes."""
    data = None
    with suppress(DataError):
        data = discover_data(flags, find_split)
    has_semantic_layout = data is not None
    try:
        data = data or discover_data(flags, partial(find_object_split, with_masks=True))
    except DataError:
        directory = os.path.join(flags.data_root, flags.images or "")
        if not flags.labels and has_class_directories(directory):
            return "classes"
        raise

    samples = data.list_samples()
    if not is_polygon_file(samples[0][1]):
        class_list = data.train.find_class_list(data.root)
        if are_instance_masks(samples, flags.options, class_list):
            return "instances"
    elif has_semantic_layout:
        _check_polygons(samples, flags.options)
        print("The labels are polygons. To find and count separate objects, add --task instances.")
    return "semantic"


def _check_polygons(samples: Sequence[tuple[str, str]], options: Options) -> None:
    """Raise `BoxLabelError` if a file has boxes. The recipe reuses the files that were parsed."""
    selection = PolygonSelection.from_options(ReadingOptions.from_config(options))
    # YOLO's file of an image without objects is empty or missing.
    paths = [path for _, path in samples if os.path.isfile(path) and os.path.getsize(path)]
    for path in select_inspected_samples(list(dict.fromkeys(paths))):
        read_polygon_file(path, selection)
