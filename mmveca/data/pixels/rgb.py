"""Conversion of images of any depth and band count to 8-bit RGB. Ambiguous files are refused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from mmveca.config_tree import Options
from mmveca.data.pixels.opening import ImageSource, open_image
from mmveca.data.pixels.pages import PAGE_MODES
from mmveca.data.pixels.raster import (
    ArrayRaster,
    BandReader,
    ImageGeometry,
    MaskedValues,
    PixelsAndMask,
    Raster,
)
from mmveca.errors import DataError, OptionError, check_pixel_count, get_max_pixels
from mmveca.option_checks import validate_choice, validate_integer
from mmveca.paths import StrPath

MAX_UINT16 = 2**16 - 1
MIN_FULL_RANGE_PEAK = 2**14  # A 16-bit file whose values stay below this holds 14 bits or fewer.
RASTER_ADVICE = "To train on all bands at full depth, use upernet_veca_b_raster.py."
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def parse_bands(
    bands: int | Sequence[int] | None, name: str = "image_bands"
) -> tuple[int, ...] | None:
    """Validate the band numbers of the config key `name`."""
    if bands is None:
        return None
    return tuple(validate_integer(f"Each of {name}", band) for band in np.ravel(bands).tolist())


def parse_pages(page_mode: str | None) -> str | None:
    """Validate a config's `image_pages`."""
    return page_mode and validate_choice("image_pages", page_mode, PAGE_MODES)


def _parse_range(value_range: Any) -> Any:
    """Validate a config's `image_range`."""
    if value_range in (None, "auto"):
        return value_range
    if isinstance(value_range, list | tuple) and len(value_range) == 2:
        low, high = value_range
        if isinstance(low, Real) and isinstance(high, Real) and low < high:
            return value_range
    raise OptionError(
        f"image_range is the lowest and the highest value, or auto; got {value_range!r}."
    )


@dataclass(frozen=True)
class RGBFormat:
    """The conversion of a file's values to 8-bit RGB.

    Attributes:
        bands: The config's `image_bands`: red, green and blue, or one gray band.
        range: Its `image_range`: the values that map to 0 and 255, or `auto` for each image's own
            extremes. An 8-bit file is never rescaled.
        pages: Its `image_pages`.
        applies_scales: Whether `range` is in the units of a file's declared scales and offsets.
    """

    bands: tuple[int, ...] | None = None
    range: Any = None
    pages: str | None = None
    applies_scales: bool = True

    @classmethod
    def parse(cls, options: Options) -> RGBFormat:
        """Validate the config keys in `options`."""
        bands = parse_bands(options.get("image_bands"))
        if bands is not None and len(bands) not in (1, 3):
            raise OptionError(
                f"image_bands names one band or three here, not {list(bands)}. {RASTER_ADVICE}"
            )
        return cls(
            bands=bands,
            range=_parse_range(options.get("image_range")),
            pages=parse_pages(options.get("image_pages")),
            applies_scales=options.get("apply_scales") in (None, True),
        )

    def create_reader(self, raster: Raster) -> RGBReader:
        """Return a reader of `raster`, or raise `DataError` if its bands or range are ambiguous."""
        if raster.alpha_band in (self.bands or ()):
            raster.set_alpha_as_data(True)
        if raster.dtype == np.uint8 or self.range is None or not self.applies_scales:
            raster.scaling = None
        bands = self.bands or raster.data_bands
        raster.check_bands(bands)
        if len(bands) not in (1, 3):
            raise _make_band_count_error(raster, bands)
        return RGBReader(raster, bands, self._select_value_range(raster, bands))

    def _select_value_range(self, raster: Raster, bands: Sequence[int]) -> Sequence[float] | None:
        """Return the values that map to 0 and 255, or None for the whole range of the dtype."""
        if raster.dtype == np.uint8:
            return None
        if self.range not in (None, "auto"):
            if raster.scaling is not None:
                _check_scaled_range(raster, bands, self.range)
            return self.range
        low, high, is_full_range = _measure_value_range(raster, bands)
        if self.range == "auto":
            return low, max(high, np.nextafter(low, np.inf))
        if not is_full_range:
            raise DataError(
                f"{raster.name} holds {raster.dtype} values from {low:g} to {high:g}, so it is "
                "unclear which values are black and white. Set the range, as in --cfg-options "
                f"image_range={min(low, 0):g},{high:g}, or use each image's own with "
                "image_range=auto."
            )
        return None


def _make_band_count_error(raster: Raster, bands: Sequence[int]) -> DataError:
    description = f"{raster.name} has {len(bands)} bands"
    if raster.alpha_band in bands:
        description += ", counting one that is marked as alpha and holds data"
    example = "1,2,3" if len(bands) > 2 else "1"
    return DataError(
        f"{description}, and this model takes RGB. Select three bands, or one for grayscale: "
        f"--cfg-options image_bands={example}. {RASTER_ADVICE}"
    )


@dataclass
class RGBReader(BandReader):
    """Reads a raster as 8-bit BGR, as the toolboxes' loaders do.

    Attributes:
        value_range: The values that map to 0 and 255. None is the whole range of the dtype.
    """

    bands: Sequence[int]
    value_range: Sequence[float] | None

    def convert_values(self, values: MaskedValues) -> PixelsAndMask:
        """Return `[H, W, 3]` BGR and its `[H, W]` data mask."""
        bgr = self._quantize_to_rgb(values)[..., ::-1].copy()
        return bgr, ~np.ma.getmaskarray(values).all(axis=0)

    def convert_to_rgb(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return pixels[..., ::-1]

    def _quantize_to_rgb(self, values: MaskedValues) -> NDArray[np.uint8]:
        """Convert `[1 or 3, H, W]` values to `[H, W, 3]` uint8."""
        if self.value_range is not None:
            low, high = self.value_range
            filled = np.ma.filled(values.astype(np.float32), low)
            fractions = (filled - low) / max(high - low, 1e-30)
            planes = np.rint(255 * fractions.clip(0, 1))
        elif values.dtype == np.uint8:
            planes = values.data
        else:
            planes = values.filled(0) >> 8
        channels = list(planes.astype(np.uint8))
        if len(channels) == 1:
            channels *= 3
        return np.dstack(channels)


def _check_scaled_range(raster: Raster, bands: Sequence[int], value_range: Sequence[float]) -> None:
    """Raise if `value_range` is in the stored units of a raster that declares a scale."""
    low, high, _ = _measure_value_range(raster, bands)
    black, white = value_range
    is_within_one_level = 0 < high - low < (white - black) / 255
    if is_within_one_level and max(abs(low), abs(high)) < white / 255:
        raise DataError(
            f"With its declared scale, {raster.name} runs from {low:g} to {high:g}, which is all "
            f"black under image_range={black:g},{white:g}. Give the range in those units, or set "
            "apply_scales=False."
        )


def _measure_value_range(raster: Raster, bands: Sequence[int]) -> tuple[float, float, bool]:
    """Return a sample's minimum and maximum, and whether it uses the full 16-bit range."""
    low = np.inf
    high = -np.inf
    unsaturated_peak = 0.0
    is_widened_8bit = True
    fits_16_bits = raster.dtype in (np.uint16, np.int32)
    for window in raster.sample_windows():
        values = raster.read(bands, window).compressed()
        if not values.size:
            continue
        low = min(low, float(values.min()))
        high = max(high, _compute_robust_max(values))
        fits_16_bits &= bool(values.max() <= MAX_UINT16)
        if fits_16_bits:
            # A saturated or flagged pixel does not indicate the sensor's range.
            unsaturated = np.where(values < MAX_UINT16, values, 0)
            unsaturated_peak = max(unsaturated_peak, _compute_robust_max(unsaturated))
            is_widened_8bit &= not (values % 257).any()  # Both bytes of each value are equal.
    if low > high:  # The sample has no data.
        return 0, 1, fits_16_bits
    is_uint16 = fits_16_bits and low >= 0 and high <= MAX_UINT16
    uses_high_bits = unsaturated_peak >= MIN_FULL_RANGE_PEAK or is_widened_8bit
    return low, high, bool(is_uint16 and uses_high_bits)


def _compute_robust_max(values: np.ndarray) -> float:
    """Return the maximum, or the 99.9th percentile if a few hot pixels are far above it."""
    low = float(values.min())
    high = float(values.max())
    percentile = float(np.percentile(values, 99.9, method="lower"))
    if low < percentile < low + (high - low) / 4:
        return percentile
    return high


class RGBImage(NamedTuple):
    """A whole image in memory.

    Attributes:
        rgb: `[H, W, 3]` 8-bit RGB.
        has_data: `[H, W]`, or None if every pixel has data.
    """

    rgb: NDArray[np.uint8]
    has_data: NDArray[np.bool_] | None
    geometry: ImageGeometry


def load_rgb_image(source: ImageSource, rgb_format: RGBFormat | None = None) -> RGBImage:
    """Load a whole image, and convert it with `rgb_format` unless it is 8-bit RGB already."""
    rgb_format = rgb_format or RGBFormat()
    with open_image(source, pages=rgb_format.pages) as raster:
        is_rgb = raster.band_count == 3 and raster.dtype == np.uint8 and raster.nodata is None
        if is_rgb and isinstance(raster, ArrayRaster) and not rgb_format.bands:
            # The common case, as in ImageNet, needs no masked array.
            return RGBImage(raster.values.transpose(1, 2, 0).copy(), None, raster.geometry)
        check_pixel_limit(raster)
        bgr, has_data = rgb_format.create_reader(raster).read(raster.full_window)
        if has_data.all():
            has_data = None
        return RGBImage(bgr[..., ::-1].copy(), has_data, raster.geometry)


def read_rgb_array(
    source: StrPath | Image.Image, rgb_format: RGBFormat | None = None
) -> NDArray[np.uint8]:
    """Return a whole image as `[H, W, 3]` 8-bit RGB."""
    return load_rgb_image(source, rgb_format).rgb


def check_pixel_limit(raster: Raster) -> None:
    """Raise `DataError` if `raster` has too many pixels to be loaded whole."""
    try:
        check_pixel_count(raster.name, raster.height, raster.width, get_max_pixels())
    except OptionError as error:
        raise DataError(str(error)) from None


def resize_and_normalize(rgb: NDArray[np.uint8], size: Sequence[int]) -> torch.Tensor:
    """Convert `[H, W, 3]` RGB to a backbone's `[1, 3, *size]` input, normalized as ImageNet."""
    resized = Image.fromarray(rgb).resize((size[1], size[0]), Image.Resampling.BICUBIC)
    pixels = torch.from_numpy(np.array(resized)) / 255
    pixels = (pixels - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    return pixels.permute(2, 0, 1)[None]
