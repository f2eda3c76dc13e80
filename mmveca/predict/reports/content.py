"""The base class of a task's part of the report."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from PIL import Image

from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.raster import Window
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.errors import DataError
from mmveca.inference.scores import Confusion
from mmveca.predict.reports import markup

PLACEHOLDER_GRAY = (225, 225, 225)
MISS_COLOR = (255, 214, 0)
FALSE_ALARM_COLOR = (255, 40, 130)
MAX_MATRIX_CLASSES = 150
CsvContent = tuple[Sequence[str], Iterable[Sequence[object]]]  # a header and rows


class ReportContent(ABC):
    """The sections of `report.html` and the rows of `report.csv`, from an evaluated metric.

    Attributes:
        images: The metric's result for each image, with a `path`.
        score_decimals: The number of decimals of the metric's scores.
    """

    images: Sequence[Any]
    score_decimals = 2

    def __init__(self, metric: Any, cfg: Config) -> None:
        self.metric = metric
        self.reading = ReadingOptions.from_config(cfg)
        self.classes = list(metric.dataset_meta.get("classes") or ())

    @staticmethod
    @abstractmethod
    def accepts_metric(metric: Any) -> bool:
        """Return whether `metric` will keep the results that this class shows."""

    @abstractmethod
    def build_csv(self) -> CsvContent:
        """Return the header of `report.csv`, and a row for each image."""

    @abstractmethod
    def render_sections(self) -> Iterator[str]:
        """Yield the HTML between the scores and the training curves."""

    def render_class_name(self, label: int) -> str:
        """Render the table cell that names a class."""
        return markup.render_cells([self.classes[label]])[0]

    def render_confusion_matrix(self, confusion: Confusion, unit: str) -> Iterator[str]:
        """Yield the section of `confusion`, which counts `unit`, such as "pixels"."""
        counts = confusion.counts[:-1, :-1]
        fractions = counts / counts.sum(1, keepdims=True).clip(1)
        totals = counts.sum(0) + counts.sum(1)
        labels = np.flatnonzero(totals).tolist()
        yield f"<h2>Confusion matrix</h2><p>Each row shows, in percent, what the {unit} that are"
        yield "labelled as its class were predicted to be."
        if len(labels) > MAX_MATRIX_CLASSES:
            error_counts = totals - 2 * counts.diagonal()
            labels.sort(key=lambda label: -error_counts[label])
            labels = sorted(labels[:MAX_MATRIX_CLASSES])
            yield f"Only the {MAX_MATRIX_CLASSES} classes with the most errors are shown."
        rows = []
        for target in labels:
            cells = [
                _render_matrix_cell(fractions[target, predicted], predicted == target)
                for predicted in labels
            ]
            rows.append([self.render_class_name(target), *cells])
        header = ["labelled as", *(self.classes[label] for label in labels)]
        yield f"</p>{markup.render_table(header, rows, 'matrix')}"

    def format_image_name(self, path: str) -> str:
        """Return `path` relative to the directory of all images, so that a page can be shared."""
        return os.path.relpath(path or self._image_root, self._image_root)

    @cached_property
    def _image_root(self) -> str:
        return os.path.commonpath({Path(image.path).absolute().parent for image in self.images})

    def read_rgb(
        self, path: str, size: int | Sequence[int], window: Window | None = None
    ) -> np.ndarray:
        """Return the image, or its `window`, as RGB. It is gray if only a custom loader reads it.

        Args:
            size: The result's height and width, or its longer side.
        """
        pixel_format = self.reading.pixel_format
        try:
            with open_image(path, pages=pixel_format.pages) as raster:
                window = raster.window(*(window or raster.full_window))
                if isinstance(size, int):
                    size = scale_size(window.size, size)
                read_size = np.minimum(size, window.size).tolist()
                rgb = pixel_format.create_reader(raster).read_rgb(window, read_size)
        except DataError:
            return np.full((*np.broadcast_to(size, 2), 3), PLACEHOLDER_GRAY, np.uint8)
        height, width = size
        return np.array(Image.fromarray(rgb).resize((width, height)))


def scale_size(size: Sequence[int], longer_side: int) -> list[int]:
    """Scale a height and a width, so that the larger one is `longer_side`."""
    return [math.ceil(length * longer_side / max(size)) for length in size]


def _render_matrix_cell(fraction: float, is_correct: bool) -> str:
    if fraction < 0.005:
        return "<td></td>"
    rgb = "60,140,230" if is_correct else "235,120,40"
    opacity = 0.1 + 0.6 * fraction
    return f'<td style="background:rgba({rgb},{opacity:.2f})">{100 * fraction:.0f}</td>'
