"""The options of a prediction at native resolution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from mmengine.config import Config
from mmengine.model import BaseModel

from mmveca.arithmetic import round_up_size
from mmveca.config_tree import Options
from mmveca.data.pixels.bands import BandStats
from mmveca.data.pixels.opening import ImageSource, open_image
from mmveca.data.pixels.raster import BandReader, Raster
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.pixels.resampling import Resizing
from mmveca.data.pixels.rgb import RGBFormat
from mmveca.errors import DataError, OptionError
from mmveca.inference.geotiff import WindowWriter
from mmveca.inference.tiling import SIZE_DIVISOR, AdaptiveBatcher, choose_batch_size
from mmveca.option_checks import validate_choice, validate_float, validate_integer

CONTEXTS = ("windows", "whole")
NATIVE_KEYS = (
    "context",
    "window",
    "overlap",
    "tta",
    "resample",
    "check_values",
    "scale",
    "long_side",
)
MAX_RASTER_PIXELS = 2**36  # 570 times a Sentinel-2 tile. Its mask needs a 69 GB temporary file
MIN_WINDOW_SIZE = 32
MAX_WINDOW_SIZE = 8192
DEFAULT_OVERLAP = 0.25
MAX_OVERLAP = 0.9
MIN_SCALE = 1 / 256
MAX_SCALE = 8


@dataclass
class SlidingWindowOptions:
    """A config's `native` section, together with the format in which pixels are read.

    Attributes:
        context: One of `CONTEXTS`: core tokens for each window, or one set for the whole raster.
        window: The height and width of a window, in pixels.
        pixel_format: How a raster's bands become the model's input channels.
        show_progress: Show a progress bar for each raster.
        overlap: The overlap of adjacent windows, as a fraction of their size.
        tta: Average each window's logits with those of its horizontal flip.
        resample: Resample a raster to the spatial resolution of the training data.
        check_values: Reject a raster whose values are far outside the training range.
        resizing: A detector's `scale` and `long_side`. `window` is in the resized image's pixels.
        write_probabilities: Receives each window of the raster's `[classes, H, W]` probabilities.
    """

    context: str
    window: tuple[int, int]
    pixel_format: RGBFormat | BandStats
    show_progress: bool = False
    overlap: float = DEFAULT_OVERLAP
    tta: bool = False
    resample: bool = True
    check_values: bool = True
    resizing: Resizing = field(default_factory=Resizing)
    write_probabilities: WindowWriter | None = None
    _batchers: dict[torch.device, AdaptiveBatcher] = field(
        default_factory=dict, repr=False, compare=False
    )

    @classmethod
    def parse(
        cls, cfg: Config, options: Options, training_size: Sequence[int]
    ) -> SlidingWindowOptions:
        """Validate the `native` section in `options`. The default window is `training_size`."""
        unknown_keys = sorted(set(options) - set(NATIVE_KEYS))
        if unknown_keys:
            raise OptionError(
                f"native takes {', '.join(NATIVE_KEYS)}, not {', '.join(unknown_keys)}."
            )
        context = validate_choice("native.context", options.get("context") or "windows", CONTEXTS)
        height, width = (
            validate_integer("native.window", length, MIN_WINDOW_SIZE, MAX_WINDOW_SIZE)
            for length in np.broadcast_to(options.get("window") or training_size, 2).tolist()
        )
        overlap = options.get("overlap", DEFAULT_OVERLAP)
        overlap = validate_float("native.overlap", overlap, 0, MAX_OVERLAP)
        tta = bool(options.get("tta"))
        if tta and context == "whole":
            raise OptionError(
                "--tta flips each window, so it cannot be combined with --context whole. Leave "
                "one of them out."
            )
        scale = validate_float("native.scale", options.get("scale", 1.0), MIN_SCALE, MAX_SCALE)
        long_side = options.get("long_side")
        if long_side is not None:
            long_side = validate_integer("native.long_side", long_side, MIN_WINDOW_SIZE)
        return cls(
            context,
            (height, width),
            ReadingOptions.from_config(cfg).pixel_format,
            overlap=overlap,
            tta=tta,
            resample=bool(options.get("resample", True)),
            check_values=bool(options.get("check_values", True)),
            resizing=Resizing(scale, long_side),
        )

    @property
    def stride(self) -> tuple[int, int]:
        """The vertical and horizontal distance between adjacent windows, in pixels."""
        height, width = (round(length * (1 - self.overlap)) for length in self.window)
        return height, width

    @property
    def padded_window(self) -> tuple[int, int]:
        """The height and width of the network's input."""
        return round_up_size(self.window, SIZE_DIVISOR)

    def check_raster(self, raster: Raster) -> None:
        """Raise `DataError` if the values of `raster` are in other units than those of training."""
        if self.check_values and isinstance(self.pixel_format, BandStats):
            self.pixel_format.check_values(raster)

    def compute_zoom(self, raster: Raster) -> float:
        """Return the factor by which `raster` is resized before it is cut into windows."""
        zoom = self.resizing.compute_zoom(raster.size)
        is_resampled = self.resample and self.resizing.long_side is None
        if is_resampled and isinstance(self.pixel_format, BandStats):
            return zoom * self.pixel_format.compute_zoom(raster)
        return zoom

    def get_batcher(self, model: BaseModel) -> AdaptiveBatcher:
        """Return the batcher of the model's device, which keeps its size from raster to raster."""
        device = next(model.parameters()).device
        if device not in self._batchers:
            self._batchers[device] = AdaptiveBatcher(choose_batch_size(device, self.window))
        return self._batchers[device]

    @contextmanager
    def open(self, source: ImageSource) -> Iterator[BandReader]:
        """Open `source` for reading windows in `pixel_format`."""
        with open_image(source, pages=self.pixel_format.pages) as raster:
            if raster.height * raster.width > MAX_RASTER_PIXELS:
                raise DataError(
                    f"{raster.name} is {raster.width:,} x {raster.height:,} pixels, past the limit "
                    f"of {MAX_RASTER_PIXELS:,} at native resolution. Split it into smaller rasters."
                )
            yield self.pixel_format.create_reader(raster)
