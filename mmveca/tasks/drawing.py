"""Palettes, blending, outlines and legends for overlays."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

OVERLAY_OPACITY = 0.55
MAX_LEGEND_FRACTION = 0.08  # of the image's area
HUE_STEP = (5**0.5 - 1) / 2  # With the golden ratio, any number of hues is evenly spread.
SATURATIONS_AND_VALUES = ((0.70, 0.95), (0.85, 0.72), (0.45, 0.98))
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
BLACK = (0, 0, 0)
WHITE = (255, 255, 255)


def generate_palette(count: int) -> NDArray[np.uint8]:
    """Return `[count, 3]` RGB colors, in which consecutive ones are easy to tell apart."""
    colors = []
    for index in range(count):
        hue = (0.58 + index * HUE_STEP) % 1
        saturation, value = SATURATIONS_AND_VALUES[index % len(SATURATIONS_AND_VALUES)]
        colors.append(colorsys.hsv_to_rgb(hue, saturation, value))
    return (255 * np.array(colors)).astype(np.uint8)


def blend_images(image: NDArray[np.uint8], overlay: NDArray[np.uint8]) -> Image.Image:
    """Blend an `[H, W, 3]` `overlay` over `image`."""
    return Image.blend(Image.fromarray(image), Image.fromarray(overlay), OVERLAY_OPACITY)


def select_contrast_color(color: ArrayLike) -> tuple[int, int, int]:
    """Return black for a light RGB `color`, and white for a dark one."""
    return BLACK if np.dot(color, LUMA_WEIGHTS) >= 110 else WHITE


def fill_mask(image: np.ndarray, mask: np.ndarray, origin: Sequence[int], value: ArrayLike) -> None:
    """Set `image` to `value` where `mask`, at `origin` as (x, y), is true and inside the image."""
    left, top = origin
    mask = mask[max(-top, 0) :, max(-left, 0) :]
    region = image[max(top, 0) :, max(left, 0) :][: mask.shape[0], : mask.shape[1]]
    region[mask[: region.shape[0], : region.shape[1]]] = value


def convert_box_to_mask(box: ArrayLike) -> tuple[np.ndarray, tuple[int, int]]:
    """Return a read-only mask of at least one pixel that fills `box`, and its origin as (x, y)."""
    left, top, right, bottom = np.round(np.asarray(box)).astype(int).tolist()
    return np.broadcast_to(True, (max(bottom - top, 1), max(right - left, 1))), (left, top)


def draw_outline(
    image: NDArray[np.uint8],
    mask: np.ndarray,
    origin: Sequence[int],
    color: ArrayLike,
    thickness: int = 1,
) -> None:
    """Draw the outline of `mask`, at `origin` as (x, y), into the `[H, W, 3]` `image`.

    The mask's outermost `thickness` pixels get `color`. A contrasting halo of one pixel surrounds
    them, so that the outline is visible on any background.
    """
    padded = np.pad(np.asarray(mask, bool), 1).astype(np.uint8)
    kernel = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    halo = cv2.dilate(padded, kernel) > padded
    outline = padded > cv2.erode(padded, kernel, iterations=thickness)
    padded_origin = (int(origin[0]) - 1, int(origin[1]) - 1)
    fill_mask(image, halo, padded_origin, select_contrast_color(color))
    fill_mask(image, outline, padded_origin, color)


def draw_box_outline(
    image: NDArray[np.uint8], box: ArrayLike, color: ArrayLike, thickness: int = 1
) -> None:
    """Draw the outline of `box`, as x1, y1, x2, y2, in the way of `draw_outline`."""
    draw_outline(image, *convert_box_to_mask(box), color, thickness)


def select_font(height: int, width: int) -> tuple[str, int]:
    """Return a font's path, and a font size in pixels for an image of this size."""
    from matplotlib.font_manager import findfont

    return str(findfont("DejaVu Sans")), max(11, min(height, width) // 36)


def draw_legend(
    image: Image.Image, entries: Sequence[tuple[str, np.ndarray]], min_entries: int = 0
) -> Image.Image:
    """Return a copy of `image` with a legend of `(text, color)` entries in its top left corner.

    Entries beyond `min_entries` are dropped once the legend covers `MAX_LEGEND_FRACTION`.
    """
    font_path, font_size = select_font(image.height, image.width)
    font = ImageFont.truetype(font_path, font_size)
    row_height = font_size + 4
    width = max((font.getlength(text) for text, _ in entries), default=0) + row_height + 6
    max_height = min(image.height, MAX_LEGEND_FRACTION * image.height * image.width / width)
    entries = entries[: max(int(max_height - 4) // row_height, min_entries)]
    image = image.copy()
    canvas = ImageDraw.Draw(image, "RGBA")
    if entries:
        canvas.rectangle((0, 0, width, 3 + len(entries) * row_height), (255, 255, 255, 200))
    for row, (text, color) in enumerate(entries):
        top = 3 + row * row_height
        canvas.rectangle((3, top, 3 + font_size, top + font_size), tuple(color.tolist()))
        canvas.text((3 + row_height, top - 1), text, fill="black", font=font)
    return image
