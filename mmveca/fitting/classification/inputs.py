"""Choosing how a classifier's images are converted to 8-bit RGB, and to which size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmveca.config_tree import Options
from mmveca.console import warn_once
from mmveca.data.pixels.listing import is_lossy
from mmveca.data.pixels.opening import open_image, read_image_size
from mmveca.data.pixels.rgb import RGBFormat
from mmveca.fitting.duplicates import find_middle_slice
from mmveca.fitting.plan import Choice, Plan
from mmveca.fitting.preview import select_evenly

MAX_MEASURED_IMAGES = 64
SIZE_MULTIPLE = 16
MAX_ASPECT_RATIO = 4


def choose_conversion(paths: Sequence[str], options: Options) -> Plan:
    """Return `image_bands` and `image_range`, if the images need them and `options` lack them."""
    plan = {}
    if options.get("rgb_bands") and not options.get("image_bands"):
        plan["image_bands"] = Choice(options["rgb_bands"], "from rgb_bands")
        options = {**options, "image_bands": options["rgb_bands"]}
    rgb_format = RGBFormat.parse(options)
    ranges: list[Any] = []
    # A JPEG file is always 8-bit RGB or grayscale.
    for path in _sample_paths([path for path in paths if not is_lossy(path)], rgb_format.pages):
        with open_image(path, pages=rgb_format.pages) as raster:
            bands = raster.data_bands
            if not rgb_format.bands and len(bands) not in (1, 3):
                plan["image_bands"] = _choose_bands(path, bands)
                rgb_format = replace(rgb_format, bands=tuple(plan["image_bands"].value))
            if rgb_format.range is None and raster.dtype != np.uint8:
                ranges.append(replace(rgb_format, range="auto").create_reader(raster).value_range)
    if ranges:
        value_range = [float(np.min(ranges)), float(np.max(ranges))]
        reason = f"the values that become black and white, from {len(ranges)} training image(s)"
        plan["image_range"] = Choice(value_range, reason)
    return plan


def _choose_bands(path: str, bands: Sequence[int]) -> Choice:
    chosen_bands = list(bands[: 3 if len(bands) > 3 else 1])
    warn_once(
        f"{path} has {len(bands)} bands, and a classifier reads three or one, so it reads "
        f"{chosen_bands}. To choose others, add --cfg-options image_bands=R,G,B with their numbers."
    )
    return Choice(chosen_bands, "the bands that are read as red, green and blue, or as gray")


def choose_size(paths: Sequence[str], pages: str | None, side_range: tuple[int, int]) -> Choice:
    """Return the input's height and width, from the images' median area and aspect ratio.

    Args:
        side_range: The limits of the square root of the input's area, in pixels.
    """
    sizes = np.array([read_image_size(path, pages) for path in _sample_paths(paths, pages)])
    side = np.clip(np.sqrt(np.median(sizes.prod(axis=1))), *side_range)
    aspect_ratio = np.median(sizes[:, 1] / sizes[:, 0])
    stretch = math.sqrt(np.clip(aspect_ratio, 1 / MAX_ASPECT_RATIO, MAX_ASPECT_RATIO))
    lengths = (side / stretch, side * stretch)
    size = [SIZE_MULTIPLE * round(length / SIZE_MULTIPLE) for length in lengths]
    height, width = np.median(sizes, axis=0)
    return Choice(size, f"the input's height and width, for images of {width:.0f} x {height:.0f}")


def _sample_paths(paths: Sequence[str], pages: str | None) -> list[str]:
    """Return evenly spaced `paths`, each with the suffix of its middle slice if it is a stack."""
    sampled_paths = [paths[index] for index in select_evenly(len(paths), MAX_MEASURED_IMAGES)]
    return [path + find_middle_slice(path, pages) for path in sampled_paths]
