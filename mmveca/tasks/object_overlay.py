"""A detector's overlay: a color for each object, and captions that hide no small object."""

from __future__ import annotations

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from mmveca.inference.instance_merging import DetectedInstance
from mmveca.tasks import drawing

MASK_OPACITY = 0.35
MIN_FONT_SIZE = 11
MAX_CAPTION_FRACTION = 0.12  # of the image's area, for all captions together
MIN_COVERABLE_AREA = 40  # in squares of the font size. No caption covers a smaller box
CAPTION_PADDING = 2  # pixels


def draw_objects(
    image: NDArray[np.uint8],
    instances: Sequence[DetectedInstance],
    classes: Sequence[str],
    step: int = 1,
) -> Image.Image:
    """Draw `instances`, sorted by decreasing score, on a copy of `image`.

    Args:
        image: `[H, W, 3]` RGB, with every `step`th row and column of the objects' raster.
    """
    if not instances:
        return Image.fromarray(image)
    colors = drawing.generate_palette(len(instances))
    boxes = np.array([instance.box for instance in instances]) / step
    median_side = np.median(np.sqrt((boxes[:, 2:] - boxes[:, :2]).clip(0).prod(axis=1)))
    font_path, max_font_size = drawing.select_font(*image.shape[:2])
    font_size = max(int(min(median_side / 5, max_font_size)), MIN_FONT_SIZE)

    # The order is reversed, so that the object with the highest score is drawn on top.
    indices = range(len(instances))[::-1]
    masks = [_subsample_mask(instance, step) for instance in instances]
    pixels = image.copy()
    for index in indices:
        drawing.fill_mask(pixels, *masks[index], colors[index])
    cv2.addWeighted(pixels, MASK_OPACITY, image, 1 - MASK_OPACITY, 0, dst=pixels)
    thickness = int(np.clip(round(median_side / 40), 1, font_size // 5))
    for index in indices:
        mask, origin = masks[index]
        if mask.any():
            drawing.draw_outline(pixels, mask, origin, colors[index], thickness)
        else:
            drawing.draw_box_outline(pixels, boxes[index], colors[index], thickness)

    overlay = Image.fromarray(pixels)
    captions = []
    for object_id, instance in enumerate(instances, 1):
        named = f"#{object_id} {classes[instance.label]}"
        captions.append([f"{named} {instance.score:.2f}", named, str(object_id)])
    _draw_captions(overlay, captions, boxes, colors, ImageFont.truetype(font_path, font_size))
    return overlay


def _subsample_mask(instance: DetectedInstance, step: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the mask and its origin in a preview. It is empty for an object without a mask."""
    if instance.mask is None:
        return np.zeros((0, 0), bool), (0, 0)
    left, top = instance.origin
    mask = instance.mask[-top % step :: step, -left % step :: step]
    return mask, (math.ceil(left / step), math.ceil(top / step))


def _draw_captions(
    image: Image.Image,
    captions: list[list[str]],
    boxes: np.ndarray,
    colors: NDArray[np.uint8],
    font: ImageFont.FreeTypeFont,
) -> None:
    """Draw, for each box in order, the first of its `captions` for which there is free space."""
    ascent, descent = font.getmetrics()
    height = ascent + descent
    widths = np.array([[font.getlength(text) for text in texts] for texts in captions])
    widths = np.ceil(widths).astype(int) + 2 * CAPTION_PADDING
    # A form is used only if all objects can have it. Even a small image allows one full caption.
    max_area = max(MAX_CAPTION_FRACTION * image.height * image.width, height * widths[0, 0])
    allowed_forms = np.flatnonzero(height * widths.sum(axis=0) <= max_area)

    is_occupied = np.zeros((image.height, image.width), bool)
    for box in boxes:
        mask, origin = drawing.convert_box_to_mask(box)
        if mask.size < MIN_COVERABLE_AREA * font.size**2:
            drawing.fill_mask(is_occupied, mask, origin, True)
    canvas = ImageDraw.Draw(image)
    for index, box in enumerate(boxes):
        for form in allowed_forms:
            width = widths[index, form]
            position = _find_free_position(is_occupied, box, width, height)
            if position is None:
                continue
            left, top = position
            is_occupied[top : top + height, left : left + width] = True
            color = tuple(colors[index].tolist())
            canvas.rectangle((left, top, left + width - 1, top + height - 1), color)
            text_color = drawing.select_contrast_color(color)
            canvas.text((left + CAPTION_PADDING, top), captions[index][form], text_color, font)
            break


def _find_free_position(
    is_occupied: NDArray[np.bool_], box: np.ndarray, width: int, height: int
) -> tuple[int, int] | None:
    """Return the (x, y) of a free rectangle of the image that touches `box`, if there is one."""
    left, top, right, bottom = np.round(box).astype(int).tolist()
    max_x = is_occupied.shape[1] - width
    max_y = is_occupied.shape[0] - height
    if min(max_x, max_y) < 0:
        return None
    candidates = [(left, top - height), (left, top), (left, bottom), (right, top)]
    for x, y in candidates:
        x = min(max(x, 0), max_x)
        y = min(max(y, 0), max_y)
        if not is_occupied[y : y + height, x : x + width].any():
            return x, y
    return None
