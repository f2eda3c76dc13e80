"""A raster's labels and probabilities, collected in memory or streamed to a file."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from mmengine.model import BaseModel
from numpy.typing import DTypeLike
from tqdm import tqdm

from mmveca.data.pixels.georeference import PixelAreas
from mmveca.data.pixels.raster import PixelReader, Raster, Window
from mmveca.data.pixels.resampling import ResampledReader
from mmveca.files import write_atomically
from mmveca.inference.geotiff import WindowWriter, create_geotiff
from mmveca.inference.options import SlidingWindowOptions
from mmveca.inference.preview import PreviewGrid
from mmveca.inference.whole_context import segment_with_whole_context
from mmveca.inference.windows import LabelBlock, segment_by_windows
from mmveca.paths import StrPath

if TYPE_CHECKING:
    from rasterio.io import DatasetWriter

SEGMENT_BY_CONTEXT = {"windows": segment_by_windows, "whole": segment_with_whole_context}


def predict_blocks(
    model: BaseModel, reader: PixelReader, options: SlidingWindowOptions
) -> Iterator[LabelBlock]:
    """Yield blocks of labels that cover the raster once, on its own pixel grid."""
    raster = reader.raster
    options.check_raster(raster)
    zoom = options.compute_zoom(raster)
    if zoom == 1:
        blocks = SEGMENT_BY_CONTEXT[options.context](model, reader, options)
    else:
        blocks = _segment_resampled(model, ResampledReader(reader, zoom), options)
    with tqdm(
        total=raster.height * raster.width,
        unit="px",
        unit_scale=True,
        leave=False,
        disable=not options.show_progress,
    ) as progress_bar:
        for block in blocks:
            yield block
            progress_bar.update(block.labels.size)


def _segment_resampled(
    model: BaseModel, reader: ResampledReader, options: SlidingWindowOptions
) -> Iterator[LabelBlock]:
    """Segment at the reader's resolution, and map the results back to the source's grid."""
    write = options.write_probabilities
    if write is not None:

        def write_on_source_grid(window: Window, probabilities: np.ndarray) -> None:
            for chunk, values, has_data in reader.map_to_source(window, probabilities):
                write(chunk, np.where(has_data, values, np.float32("nan")))

        options = replace(options, write_probabilities=write_on_source_grid)
    for block in SEGMENT_BY_CONTEXT[options.context](model, reader, options):
        for chunk, labels, has_data in reader.map_to_source(block.window, block.labels):
            yield LabelBlock(chunk, labels, has_data)


@dataclass
class LabelMap:
    """The segmentation of one raster.

    Attributes:
        labels: `[H, W]` class indices, or None if they were streamed to a file.
        preview: The labels of the pixels that `PreviewGrid` samples.
        pixel_counts: `[classes]`.
        nodata: The label of a pixel that has no data.
        hectares: `[classes]` areas, if the raster is georeferenced.
    """

    labels: np.ndarray | None
    preview: np.ndarray
    pixel_counts: np.ndarray
    nodata: int
    hectares: np.ndarray | None = None


def predict_labels(
    model: BaseModel,
    reader: PixelReader,
    options: SlidingWindowOptions,
    palette: np.ndarray,
    path: StrPath | None,
    classes: Sequence[str] = (),
) -> LabelMap:
    """Segment a raster into memory, or into a GeoTIFF at `path`. `palette` is `[classes, 3]`."""
    raster = reader.raster
    size = raster.size
    class_count = len(palette)
    dtype = np.min_scalar_type(class_count)
    preview_grid = PreviewGrid(raster)
    result = LabelMap(
        labels=None,
        preview=np.empty(preview_grid.size, dtype),
        pixel_counts=np.zeros(class_count, int),
        nodata=np.iinfo(dtype).max,
    )
    pixel_areas = PixelAreas.from_georeference(raster.georeference, size)
    if pixel_areas:
        result.hectares = np.zeros(class_count)

    def predict_and_summarize_blocks() -> Iterator[LabelBlock]:
        for window, labels, has_data in predict_blocks(model, reader, options):
            result.pixel_counts += np.bincount(labels[has_data], minlength=class_count)
            labels = np.where(has_data, labels, result.nodata).astype(dtype)
            if pixel_areas:
                result.hectares += pixel_areas.sum_by_label(
                    labels, class_count, window.top, window.left
                )
            preview_grid.paste_window(result.preview, window, labels)
            yield LabelBlock(window, labels, has_data)

    if path is not None:
        _write_label_geotiff(path, raster, predict_and_summarize_blocks(), palette, dtype, classes)
    else:
        result.labels = np.empty(size, dtype)
        for block in predict_and_summarize_blocks():
            result.labels[block.window.slices] = block.labels
    return result


def _write_label_geotiff(
    path: StrPath,
    raster: Raster,
    blocks: Iterable[LabelBlock],
    palette: np.ndarray,
    dtype: DTypeLike,
    classes: Sequence[str],
) -> None:
    """Write labels with the georeference of `raster`, a color table and the class names."""

    def add_metadata(file: DatasetWriter) -> None:
        file.write_colormap(1, {label: (*map(int, rgb), 255) for label, rgb in enumerate(palette)})
        file.update_tags(class_names=json.dumps(list(classes), ensure_ascii=False))
        file.update_tags(1, **{f"CLASS_{label}": name for label, name in enumerate(classes)})

    shape = (1, *raster.size)
    nodata = np.iinfo(dtype).max
    with create_geotiff(path, raster.georeference, shape, dtype, nodata, add_metadata) as write:
        for block in blocks:
            write(block.window, block.labels[None])


@contextmanager
def collect_probabilities(prediction: Any, target: bool | StrPath) -> Iterator[WindowWriter | None]:
    """Yield a writer for the windows of a `Prediction`'s `[classes, H, W]` probabilities.

    Args:
        target: False yields None. True fills in `prediction.probabilities`. A `.npy` path does so
            too, and saves them at the end. Any other path streams them to a GeoTIFF.
    """
    shape = (len(prediction.classes), *prediction.size)

    def set_band_names(file: DatasetWriter) -> None:
        file.descriptions = tuple(prediction.classes)

    def store_window(window: Window, values: np.ndarray) -> None:
        prediction.probabilities[(..., *window.slices)] = values

    if not target:
        yield None
    elif target is True or str(target).endswith(".npy"):
        prediction.probabilities = np.full(shape, np.nan, np.float32)
        yield store_window
        if target is not True:
            with write_atomically(target) as partial_path, partial_path.open("wb") as file:
                np.save(file, prediction.probabilities)
    else:
        with create_geotiff(
            target, prediction.georeference, shape, np.float32, np.nan, set_band_names
        ) as write:
            yield write
