"""`open_labels`, the entry point for reading an image's segmentation labels."""

from __future__ import annotations

from mmveca.data.labels.colors import IGNORE_INDEX
from mmveca.data.labels.masks import LabelTable
from mmveca.data.labels.polygon_files import is_polygon_file
from mmveca.data.labels.polygons import PolygonReader
from mmveca.data.labels.readers import LabelReader, MaskReader
from mmveca.data.pixels.raster import ImageGeometry, Raster
from mmveca.paths import StrPath


def open_labels(
    source: StrPath, image: Raster | ImageGeometry, label_table: LabelTable | None = None
) -> LabelReader:
    """Open the mask or polygon file `source` for reading on the pixel grid of `image`.

    Args:
        label_table: Maps the stored values to labels. By default, each value is its own label.
    """
    if label_table is None:
        class_names = [str(label) for label in range(IGNORE_INDEX)]
        label_table = LabelTable(class_names, reduce_zero_label=False)
    path = str(source)
    if is_polygon_file(path):
        return PolygonReader(path, label_table, image)
    return MaskReader(path, label_table, image)
