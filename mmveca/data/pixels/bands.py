"""A raster model's input: the bands that it reads, and their statistics on the training set."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmveca.arithmetic import subsample_evenly
from mmveca.console import warn_once
from mmveca.data.pixels.decoding import open_with_pillow
from mmveca.data.pixels.opening import is_read_by_gdal, open_image
from mmveca.data.pixels.raster import (
    SAMPLE_WINDOW_SIZE,
    BandReader,
    MaskedValues,
    PixelsAndMask,
    Raster,
)
from mmveca.errors import DataError, OptionError

RGB_BANDS = [1, 2, 3]
MAX_MEASURED_PIXELS = 2**27  # A larger training set is sampled, in proportion to each file's area.
MAX_ALPHA_SAMPLE_FILES = 64
MAX_PERCENTILE_SAMPLES = 4096  # values of one band in one window
OUTLIER_PERCENT = 0.5  # of the values at each end, which `BandStats.range` leaves out
DISPLAY_DEVIATIONS = 2.5  # A preview maps the mean minus and plus this many to black and white.
RESOLUTION_TOLERANCE = 1.25  # Resolutions within this ratio count as equal.
MAX_ZOOM = 32
# A raster is refused if the training set's peak value exceeds its own by more than this ratio.
MAX_PEAK_RATIO = 100
MAX_PEAK_RATIO_BELOW_RANGE = 8  # for a raster whose values are all below the training range


@dataclass
class BandStats:
    """The bands of a raster model. A config's `band_stats` and every checkpoint store the fields.

    Attributes:
        bands: The files' band numbers, from 1, in the order of the model's input channels.
        count: The number of data bands in the training files. 0 accepts any number.
        rgb: The indices in `bands` of red, green and blue. It is empty if they are unknown.
        pages: The config's `image_pages`.
        alpha: What a band that is marked as alpha holds: `data` or `transparency`.
        is_scaled: Whether the training files declare a scale or an offset. If it is None, as in
            checkpoints of release 0.2, no file's scales and offsets are applied.
        descriptions: The names of `bands` in the training files.
        resolution: The smallest and the largest pixel side of the training files, in meters.
        range: The minimum and the maximum of each band, without outliers.
    """

    bands: list[int]
    count: int
    dtype: str
    mean: list[float]
    std: list[float]
    rgb: list[int]
    pages: str | None = None
    alpha: str | None = None
    is_scaled: bool | None = None
    descriptions: list[str | None] | None = None
    resolution: list[float] | None = None
    range: list[list[float]] | None = None

    @classmethod
    def measure(
        cls,
        paths: Sequence[str],
        pixel_count: int,
        bands: Sequence[int] | None,
        rgb_bands: Sequence[int] | None,
        pages: str | None = None,
        applies_scales: bool = True,
    ) -> BandStats:
        """Measure the bands of the files in `paths`, without nodata or NaN.

        Args:
            pixel_count: The total area of the files, which determines how densely each is sampled.
            bands: The config's `image_bands`. None selects all data bands.
            rgb_bands: The config's `rgb_bands`.
        """
        alpha = _classify_alpha_band(paths, bands, pages)
        may_be_rgb = not rgb_bands and sorted(bands or RGB_BANDS) == RGB_BANDS
        if may_be_rgb and has_mixed_gray_and_color(paths, pages):
            rgb_bands = RGB_BANDS
        with open_image(paths[0], pages=pages) as raster:
            raster.set_alpha_as_data(alpha == "data" and not raster.trusts_alpha)
            data_bands = raster.data_bands
            if _has_one_gray_band(raster) and sorted(rgb_bands or ()) == RGB_BANDS:
                data_bands = RGB_BANDS
            else:
                raster.check_bands(bands or data_bands)
            bands = list(bands or data_bands)
            stats = cls(
                bands=bands,
                count=len(data_bands),
                dtype=str(raster.dtype),
                mean=[],
                std=[],
                rgb=_find_rgb_indices(rgb_bands, bands, raster),
                pages=pages,
                alpha=alpha,
                descriptions=_get_band_names(raster, bands),
            )
            if applies_scales:
                stats.is_scaled = raster.scaling is not None
        stats._measure_values(paths, pixel_count)
        return stats

    def _measure_values(self, paths: Sequence[str], pixel_count: int) -> None:
        """Fill in `mean`, `std`, `range` and `resolution` from a sample of each file's windows."""
        window_moments = []
        window_ranges = []
        resolutions = []
        for path in paths:
            with open_image(path, pages=self.pages) as raster:
                if self.descriptions and _has_unrelated_band_names(raster, self.descriptions):
                    # Names that differ between files, such as dates, do not identify a band.
                    self.descriptions = None
                file_bands = self.create_reader(raster).bands
                if raster.resolution:
                    resolutions.append(raster.resolution)
                for window in raster.sample_windows(_count_sampled_windows(raster, pixel_count)):
                    values = raster.read(file_bands, window).reshape(len(self.bands), -1)
                    window_ranges.append(_compute_robust_range(values))
                    window_moments.append(_compute_moments(values))
        if resolutions:
            self.resolution = [min(resolutions), max(resolutions)]
        counts, means, variances = np.transpose(window_moments, (1, 0, 2))
        for band, count in zip(self.bands, counts.sum(axis=0), strict=True):
            if not count:
                raise DataError(
                    f"In the training set, band {band} holds only nodata. Leave it out of "
                    "image_bands."
                )
        mean = np.average(means, axis=0, weights=counts)
        std = np.sqrt(np.average(variances + (means - mean) ** 2, axis=0, weights=counts))
        self.mean = mean.tolist()
        self.std = np.where(std > 0, std, 1).tolist()
        self.range = _merge_ranges(window_ranges).tolist()

    @property
    def is_8bit_rgb(self) -> bool:
        """Whether the input is 8-bit red, green and blue, which have a hue and a saturation."""
        is_rgb = len(self.bands) == 3 and sorted(self.rgb) == [0, 1, 2]
        return self.dtype == "uint8" and is_rgb and not self.is_scaled

    def create_reader(self, raster: Raster) -> MultibandReader:
        """Return a reader of `raster`, or raise `DataError` if it is unlike the training files."""
        if raster.alpha_band in self.bands:
            is_alpha_data = True
        elif self.count:
            is_alpha_data = raster.band_count == self.count
        else:
            is_alpha_data = self.alpha == "data"
        is_gray_with_alpha = raster.band_count == 2 and self.count == 3
        raster.set_alpha_as_data(is_alpha_data and not is_gray_with_alpha)
        if self.is_scaled is None or self.is_8bit_rgb:
            raster.scaling = None
        self._check_dtype(raster)
        return MultibandReader(raster, self, self._match_bands(raster))

    def _match_bands(self, raster: Raster) -> list[int]:
        """Return the bands of `raster` that the model reads: by name if possible, or by number."""
        model_names = _normalize_names(self.descriptions or ())
        file_names = _normalize_names(raster.descriptions)
        has_unique_names = all(model_names) and len(set(model_names)) == len(self.bands)
        if has_unique_names and all(file_names.count(name) == 1 for name in model_names):
            return [file_names.index(name) + 1 for name in model_names]
        names_by_number = _normalize_names(_get_band_names(raster, self.bands) or ())
        for model_name, file_name in zip(model_names, names_by_number, strict=False):
            if model_name and file_name and model_name != file_name:
                raise DataError(
                    f"The bands of {raster.name} are {list(raster.descriptions)}, and the model's "
                    f"are {self.descriptions}. Give the numbers of those that match, in the "
                    "model's order, as in --cfg-options "
                    f"image_bands={','.join(map(str, self.bands))}."
                )
        if self.count == len(self.rgb) == 3 and _has_one_gray_band(raster):
            return raster.data_bands * len(self.bands)
        has_same_count = self.count in (0, len(raster.data_bands))
        if not (has_same_count or (self.count == 1 and _is_gray_stored_as_rgb(raster))):
            raise self._make_mismatch_error(raster)
        raster.check_bands(self.bands)
        return self.bands

    def _make_mismatch_error(self, raster: Raster) -> DataError:
        return DataError(
            f"{raster.name} has {len(raster.data_bands)} band(s) of {raster.dtype}, and the "
            f"training files have {self.count or len(self.bands)} of {self.dtype}. Convert it to "
            "match. If only the order of the bands differs, list them in image_bands."
        )

    def _check_dtype(self, raster: Raster) -> None:
        is_scaled = raster.scaling is not None
        # Scaled integers and floats can hold the same values.
        if self.is_scaled and (is_scaled or raster.dtype.kind == "f"):
            return
        if is_scaled and self.dtype.startswith("float"):
            return
        if str(raster.dtype) != self.dtype:
            raise self._make_mismatch_error(raster)
        advice = "Check that their values are in the same units."
        if is_scaled:
            warn_once(
                f"{raster.name} declares a scale or offset, and the first training file does not. "
                + advice
            )
        elif self.is_scaled:
            warn_once(
                f"{raster.name} declares no scale or offset, and the first training file does. "
                + advice
            )

    def check_values(self, raster: Raster) -> None:
        """Raise `DataError` if the values of `raster` are in other units than those of training."""
        if self.is_8bit_rgb:
            return
        bands = self._match_bands(raster)
        samples = [
            raster.read(bands, window).reshape(len(bands), -1)[:, ::7]
            for window in raster.sample_windows(16)
        ]
        values = np.ma.concatenate(samples, axis=1)
        if not np.ma.masked_equal(values, 0).count():  # An empty tile has no units.
            return
        if self.range:
            training_range = np.array(self.range)
        else:
            training_range = np.array(self.mean)[:, None] + np.outer(self.std, (-3, 3))
        value_range = _merge_ranges([_compute_robust_range(values)])
        is_too_dim = _exceeds_peak_ratio(value_range, training_range)
        if is_too_dim or _is_mostly_out_of_range(values, training_range):
            raise DataError(
                f"The values of {raster.name} run from {value_range.min():.4g} to "
                f"{value_range.max():.4g}, and the model was trained on {training_range.min():.4g} "
                f"to {training_range.max():.4g}. Convert it to the training files' units. If it is "
                "in those, add --cfg-options native.check_values=False."
            )

    def compute_zoom(self, raster: Raster) -> float:
        """Return the factor that resamples `raster` to the nearest resolution of training."""
        if not (self.resolution and raster.resolution):
            return 1
        nearest = min(max(raster.resolution, self.resolution[0]), self.resolution[1])
        zoom = raster.resolution / nearest
        comparison = (
            f"A pixel of {raster.name} is {raster.resolution:.3g} m, and the model's "
            f"{nearest:.3g} m"
        )
        if not 1 / MAX_ZOOM <= zoom <= MAX_ZOOM:
            raise DataError(
                f"{comparison}, too far apart to resample. If its georeference is wrong, add "
                "--cfg-options native.resample=False."
            )
        if 1 / RESOLUTION_TOLERANCE <= zoom <= RESOLUTION_TOLERANCE:
            return 1
        warn_once(f"{comparison}, so it is resampled. Its labels keep its own grid.")
        return zoom


@dataclass
class MultibandReader(BandReader):
    """Reads the `bands` of a raster as a raster model's input channels."""

    stats: BandStats
    bands: list[int]

    def convert_values(self, values: MaskedValues) -> PixelsAndMask:
        """Return `[H, W, bands]` with each band's mean for nodata, and where any band has data."""
        is_missing = np.ma.getmaskarray(values)
        dtype = np.uint8 if self.stats.is_8bit_rgb else np.float32
        filled = np.where(is_missing, np.array(self.stats.mean, dtype)[:, None, None], values.data)
        return np.ascontiguousarray(filled.transpose(1, 2, 0), dtype), ~is_missing.all(axis=0)

    def convert_to_rgb(self, pixels: np.ndarray) -> NDArray[np.uint8]:
        stats = self.stats
        if stats.rgb:
            channels = stats.rgb
        elif len(stats.bands) >= 3:
            channels = [0, 1, 2]
        else:
            channels = [0, 0, 0]
        rgb = pixels[..., channels]
        if stats.is_8bit_rgb:
            return rgb
        z_scores = (rgb - np.take(stats.mean, channels)) / np.take(stats.std, channels)
        fractions = 0.5 + z_scores / (2 * DISPLAY_DEVIATIONS)
        return np.rint(255 * fractions.clip(0, 1)).astype(np.uint8)


def has_mixed_gray_and_color(paths: Sequence[str], pages: str | None) -> bool:
    """Return whether some files have one band of unsigned integers, and all the others three."""
    return {_count_unsigned_bands(path, pages) for path in paths} == {1, 3}


def _count_unsigned_bands(path: str, pages: str | None) -> int | None:
    """Return the number of data bands, or None for another dtype or an unreadable file."""
    with suppress(DataError):
        if is_read_by_gdal(path):
            with open_image(path, pages=pages) as raster:
                return len(raster.data_bands) if raster.dtype.kind == "u" else None
        with open_with_pillow(path) as image:  # This reads only the header.
            return 1 if Image.getmodebase(image.mode) == "L" else 3
    return None


def _has_one_gray_band(raster: Raster) -> bool:
    return len(raster.data_bands) == 1 and raster.dtype.kind == "u"


def _is_gray_stored_as_rgb(raster: Raster) -> bool:
    """Return whether `raster` has three bands that are equal up to JPEG's rounding."""
    if len(raster.data_bands) != 3:
        return False
    for window in raster.sample_windows():
        values = raster.read(raster.data_bands, window).filled(0)
        if np.ptp(values, axis=0).max() > 2:
            return False
    return True


def _classify_alpha_band(
    paths: Sequence[str], bands: Sequence[int] | None, pages: str | None
) -> str | None:
    """Return `data` or `transparency` for the whole dataset's alpha band, if it has one."""
    alpha_band = None
    pixel_counts = np.zeros(2, np.int64)
    for path in subsample_evenly(paths, MAX_ALPHA_SAMPLE_FILES):
        with open_image(path, pages=pages) as raster:
            pixel_counts += raster.count_alpha_values()
            alpha_band = alpha_band or raster.alpha_band
    if alpha_band is None:
        return None
    if alpha_band in (bands or ()):
        return "data"
    translucent_count, opaque_count = pixel_counts
    if translucent_count > opaque_count:
        message = (
            f"Band {alpha_band} of the training files is marked as alpha, but it is seldom opaque, "
            "so it is read as data, and hides no pixel."
        )
        if not bands:
            message += " To leave it out, list the other bands in image_bands."
        warn_once(message)
        return "data"
    warn_once(
        f"Band {alpha_band} of the training files is read as transparency, and its transparent "
        "pixels as nodata. If it holds data, list it in image_bands."
    )
    return "transparency"


def _find_rgb_indices(
    rgb_bands: Sequence[int] | None, bands: list[int], raster: Raster
) -> list[int]:
    """Return the indices in `bands` of red, green and blue, or none if they are unknown."""
    if rgb_bands is None:
        is_8bit_rgb = raster.dtype == np.uint8 and len(raster.data_bands) == 3
        if not (is_8bit_rgb and set(RGB_BANDS) <= set(bands)):
            return []
        rgb_bands = RGB_BANDS
    if len(rgb_bands) != 3 or not set(rgb_bands) <= set(bands):
        raise OptionError(
            f"rgb_bands names red, green and blue among the bands in use, {bands}; got "
            f"{list(rgb_bands)}."
        )
    return [bands.index(band) for band in rgb_bands]


def _get_band_names(raster: Raster, bands: Sequence[int]) -> list[str | None] | None:
    """Return the name of each of `bands`, or None if none has a name."""
    name_by_band = dict(enumerate(raster.descriptions, start=1))
    names = [name_by_band.get(band) for band in bands]
    return names if any(names) else None


def _normalize_names(names: Sequence[str | None]) -> list[str]:
    return [(name or "").strip().lower() for name in names]


def _has_unrelated_band_names(raster: Raster, model_names: Sequence[str | None]) -> bool:
    """Return whether `raster` has band names, and none of them is among `model_names`."""
    file_names = set(_normalize_names(raster.descriptions)) - {""}
    return bool(file_names) and file_names.isdisjoint(_normalize_names(model_names))


def _count_sampled_windows(raster: Raster, pixel_count: int) -> int:
    """Return the windows to sample, so that `pixel_count` pixels give `MAX_MEASURED_PIXELS`."""
    row_count = math.ceil(raster.height / SAMPLE_WINDOW_SIZE)
    column_count = math.ceil(raster.width / SAMPLE_WINDOW_SIZE)
    return math.ceil(row_count * column_count * MAX_MEASURED_PIXELS / pixel_count)


def _compute_moments(values: MaskedValues) -> list[np.ndarray]:
    """Return each band's count, mean and variance of the valid `[bands, n]` values."""
    mean = values.mean(axis=1, dtype=np.float64)
    variance = values.var(axis=1, dtype=np.float64)
    return [values.count(axis=1), np.ma.filled(mean, 0), np.ma.filled(variance, 0)]


def _compute_robust_range(values: MaskedValues) -> list[Any]:
    """Return `[bands, 2]` percentiles of `[bands, n]` values, with NaN for a band without data."""
    ranges: list[Any] = []
    for band in values:
        sample = band[:: len(band) // MAX_PERCENTILE_SAMPLES + 1].compressed().astype(float)
        if sample.size:
            ranges.append(np.percentile(sample, (OUTLIER_PERCENT, 100 - OUTLIER_PERCENT)))
        else:
            ranges.append([np.nan, np.nan])
    return ranges


def _merge_ranges(ranges: list[Any]) -> np.ndarray:
    """Return the `[bands, 2]` range that spans `[windows, bands, 2]` ranges, ignoring NaN."""
    lows, highs = np.transpose(ranges, (2, 0, 1))
    return np.nan_to_num(np.stack([np.fmin.reduce(lows), np.fmax.reduce(highs)], axis=1))


def _is_mostly_out_of_range(values: MaskedValues, training_range: np.ndarray) -> bool:
    """Return whether, in at least half of the bands, most values are far from the range."""
    low, high = training_range.T[..., None]
    margin = np.maximum(high - low, np.abs(training_range).max(axis=1, keepdims=True) / 4)
    is_outside = (values < low - margin) | (values > high + margin)
    is_band_outside = is_outside.mean(axis=1).filled(0) > 0.5
    return bool(2 * is_band_outside.sum() >= len(values))


def _exceeds_peak_ratio(value_range: np.ndarray, training_range: np.ndarray) -> bool:
    """Return whether the peak of `[bands, 2]` `value_range` is far below that of training."""
    peak_ratio = np.abs(training_range).max() / max(np.abs(value_range).max(), 1e-30)
    if (value_range[:, 1] < training_range[:, 0]).all():
        return bool(peak_ratio > MAX_PEAK_RATIO_BELOW_RANGE)
    return bool(peak_ratio > MAX_PEAK_RATIO)
