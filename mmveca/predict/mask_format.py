"""Masks in the format of a model's training masks: indices, gray values or colors."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from mmengine.config import Config
from PIL import Image

from mmveca.config_tree import Options
from mmveca.data.labels.colors import IGNORE_INDEX, ColorTable
from mmveca.data.pixels.gdal import open_with_gdal, read_georeference
from mmveca.errors import OptionError
from mmveca.inference.geotiff import create_geotiff, read_chunks

if TYPE_CHECKING:
    from rasterio.io import DatasetWriter


class MaskFormat:
    """The mapping from class indices to the values that the training masks stored.

    Attributes:
        table: `[classes + 1, bands]` stored values. The last row is for pixels with no data.
    """

    def __init__(self, dataset_meta: Options, cfg: Config, classes: Sequence[str]) -> None:
        reading_options = dataset_meta.get("reading") or {}
        class_colors = reading_options.get("class_colors") or cfg.get("class_colors")
        if class_colors:
            self.table = _build_color_table(class_colors, classes)
        else:
            reduce_zero_label = dataset_meta.get("reduce_zero_label", cfg.get("reduce_zero_label"))
            self.table = _build_index_table(len(classes), bool(reduce_zero_label))

    def encode_labels(self, labels: np.ndarray) -> Image.Image:
        """Convert `[H, W]` class indices to a mask image."""
        values = self.table.take(labels, axis=0, mode="clip")
        if values.shape[2] == 1:
            values = values[..., 0]
        return Image.fromarray(values)

    def convert_geotiff(self, path: Path) -> None:
        """Convert a GeoTIFF of class indices, in place."""
        fill_value = self.table[-1]
        # GDAL's nodata is one value for all bands, and it must not occur in any class.
        nodata = None
        if not np.ptp(fill_value) and fill_value[0] not in self.table[:-1]:
            nodata = int(fill_value[0])
        with open_with_gdal(path) as source:
            georeference = read_georeference(source)
            shape = (len(fill_value), *source.shape)
            tags = source.tags()

        def copy_tags(file: DatasetWriter) -> None:
            file.update_tags(**tags)

        with (
            create_geotiff(path, georeference, shape, fill_value.dtype, nodata, copy_tags) as write,
            open_with_gdal(path) as source,
        ):
            for window, labels in read_chunks(source):
                write(window, self.table.T.take(labels[0], axis=1, mode="clip"))


def _build_color_table(class_colors: Any, classes: Sequence[str]) -> np.ndarray:
    """Return each class's color and then nodata's. If all are gray, the table has one band."""
    palette = ColorTable(class_colors, classes).palette
    for label, name in enumerate(classes):
        if label not in palette:
            raise OptionError(
                f"The class {name!r} had no color of its own in the training masks. Leave "
                "--masks-as-trained out."
            )
    unused_value = min(set(range(256)) - set(np.ravel(list(palette.values()))), default=0)
    nodata_color = palette.get(IGNORE_INDEX, [unused_value] * 3)
    table = np.array([*(palette[label] for label in range(len(classes))), nodata_color], np.uint8)
    if np.ptp(table, axis=1).any():
        return table
    return table[:, :1]


def _build_index_table(class_count: int, reduce_zero_label: bool) -> np.ndarray:
    """Return each class's stored index and then nodata's, as one band."""
    dtype = np.min_scalar_type(class_count)
    if reduce_zero_label:
        values = [*range(1, class_count + 1), 0]
    else:
        values = [*range(class_count), np.iinfo(dtype).max]
    return np.array(values, dtype)[:, None]
