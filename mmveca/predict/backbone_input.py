"""An image file as the input of a backbone that runs without its model's pipeline."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mmveca.data.pixels.bands import BandStats
from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.pixels.rgb import check_pixel_limit, read_rgb_array, resize_and_normalize
from mmveca.paths import StrPath


class BackboneInput:
    """The image at `path`, with the bands and the normalization of `reading_options`.

    Attributes:
        rgb: The image as 8-bit RGB, for display.
    """

    def __init__(self, path: StrPath, reading_options: ReadingOptions) -> None:
        self._bands: Tensor | None = None
        pixel_format = reading_options.pixel_format
        if not isinstance(pixel_format, BandStats):
            self.rgb = read_rgb_array(path, pixel_format)
            return
        with open_image(path, pages=pixel_format.pages) as raster:
            check_pixel_limit(raster)
            reader = pixel_format.create_reader(raster)
            pixels, _ = reader.read(raster.full_window)
            self.rgb = reader.convert_to_rgb(pixels)
        centered = torch.from_numpy(pixels) - torch.tensor(pixel_format.mean)
        normalized = centered / torch.tensor(pixel_format.std)
        self._bands = normalized.permute(2, 0, 1)[None].float()

    def build_tensor(self, size: Sequence[int]) -> Tensor:
        """Return the normalized `[1, channels, *size]` input."""
        if self._bands is None:
            return resize_and_normalize(self.rgb, size)
        return F.interpolate(self._bands, tuple(size), mode="bicubic", antialias=True)
