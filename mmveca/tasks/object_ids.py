"""The image of object ids: 0 is the background, and 1 is the object with the highest score."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from mmveca.data.pixels.gdal import has_rasterio
from mmveca.data.pixels.raster import Georeference, Window
from mmveca.errors import OptionError
from mmveca.files import write_atomically
from mmveca.inference.geotiff import create_geotiff
from mmveca.inference.instance_merging import DetectedInstance
from mmveca.paths import StrPath
from mmveca.tasks.drawing import convert_box_to_mask, fill_mask

MAX_16_BIT_ID = 2**16 - 1
WINDOW_SIZE = 2048
FORMAT_BY_SUFFIX = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF"}


class ObjectIdImage:
    """Renders the ids of `instances`, which are sorted by decreasing score, in an image of `size`.

    Attributes:
        dtype: 16 bits, or 32 if there are more objects than `MAX_16_BIT_ID`.
    """

    def __init__(self, instances: Sequence[DetectedInstance], size: tuple[int, int]) -> None:
        self.size = size
        self.dtype = np.uint16 if len(instances) <= MAX_16_BIT_ID else np.int32
        self._masks = []
        self._starts = np.zeros((len(instances), 2), int)  # as (x, y)
        self._stops = np.zeros((len(instances), 2), int)
        for index, instance in enumerate(instances):
            mask = instance.mask
            origin = instance.origin
            if mask is None:
                mask, origin = convert_box_to_mask(instance.box)
            self._masks.append(mask)
            self._starts[index] = origin
            self._stops[index] = np.add(origin, mask.shape[::-1])

    def render_window(self, window: Window) -> np.ndarray:
        """Return the `[H, W]` ids in `window`. Where objects overlap, the lowest id wins."""
        ids = np.zeros(window.size, self.dtype)
        start = np.array([window.left, window.top])
        stop = start + window.size[::-1]
        is_inside = ((self._starts < stop) & (self._stops > start)).all(axis=1)
        for index in np.flatnonzero(is_inside)[::-1]:
            fill_mask(ids, self._masks[index], self._starts[index] - start, index + 1)
        return ids

    def save_image(self, path: StrPath, georeference: Georeference) -> None:
        """Write a PNG, or a TIFF. With rasterio that is a GeoTIFF, which is written by windows."""
        image_format = FORMAT_BY_SUFFIX.get(Path(path).suffix.lower())
        if image_format is None:
            raise OptionError(f"The path of object ids must end in .png or .tif, not {path}.")
        if image_format == "PNG" and len(self._masks) > MAX_16_BIT_ID:
            raise OptionError(
                f"A PNG holds {MAX_16_BIT_ID:,} ids, and there are {len(self._masks):,} objects. "
                f"Change the suffix of {path} to .tif."
            )
        if image_format == "TIFF" and has_rasterio():
            self._write_geotiff(path, georeference)
            return
        image = Image.fromarray(self.render_window(Window(0, 0, *self.size)))
        with write_atomically(path) as partial_path:
            image.save(partial_path, image_format)

    def _write_geotiff(self, path: StrPath, georeference: Georeference) -> None:
        height, width = self.size
        origins = product(range(0, height, WINDOW_SIZE), range(0, width, WINDOW_SIZE))
        with create_geotiff(path, georeference, (1, height, width), self.dtype) as write:
            for top, left in origins:
                window_size = (min(WINDOW_SIZE, height - top), min(WINDOW_SIZE, width - left))
                window = Window(top, left, *window_size)
                write(window, self.render_window(window)[None])
