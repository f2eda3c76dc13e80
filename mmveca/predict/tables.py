"""The CSV files that `infer` derives from the entries of results.json."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mmveca.tasks.base import ResultEntry, Task
from mmveca.tasks.detection import OBJECT_FIELDS, Detection, flatten_object_entry

Row = tuple[object, ...]


class Table(NamedTuple):
    """A CSV file, whose `iter_rows` takes an entry that has `result_key`, and the class names."""

    file_name: str
    result_key: str
    header: tuple[str, ...]
    iter_rows: Callable[[ResultEntry, Sequence[str]], Iterator[Row]]


def _iter_area_rows(entry: ResultEntry, classes: Sequence[str]) -> Iterator[Row]:
    segments = {segment["label"]: segment for segment in entry["segments"]}
    total_pixels = sum(segment["pixels"] for segment in segments.values()) or 1
    is_georeferenced = any("hectares" in segment for segment in segments.values())
    for label, name in enumerate(classes):
        segment = segments.get(label, {})
        pixels = segment.get("pixels", 0)
        hectares = segment.get("hectares", 0) if is_georeferenced else None
        yield entry["image"], name, pixels, round(100 * pixels / total_pixels, 4), hectares


def _iter_count_rows(entry: ResultEntry, classes: Sequence[str]) -> Iterator[Row]:
    counts = Counter(object_entry["label"] for object_entry in entry["objects"])
    for label, name in enumerate(classes):
        yield entry["image"], name, counts[label]


def _iter_object_rows(entry: ResultEntry, _classes: Sequence[str]) -> Iterator[Row]:
    for fields in map(flatten_object_entry, entry["objects"]):
        yield entry["image"], *map(fields.get, OBJECT_FIELDS)


AREAS_HEADER = ("image", "class", "pixels", "percent", "hectares")
AREAS = Table("areas.csv", "segments", AREAS_HEADER, _iter_area_rows)
COUNTS = Table("counts.csv", "objects", ("image", "class", "count"), _iter_count_rows)
OBJECTS = Table("objects.csv", "objects", ("image", *OBJECT_FIELDS), _iter_object_rows)
TABLES = (AREAS, COUNTS, OBJECTS)


def select_tables(task: Task) -> list[Table]:
    """Return the tables that `infer` writes for `task`."""
    if isinstance(task, Detection):
        return [COUNTS, OBJECTS]
    if task.predicts_pixel_labels:
        return [AREAS]
    return []
