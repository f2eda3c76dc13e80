"""Decoding an image file with Pillow, at its own bit depth and with its EXIF rotation applied."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mmveca.errors import (
    MAX_PIXELS_VARIABLE,
    DataError,
    OptionError,
    UserError,
    check_pixel_count,
    get_max_pixels,
)
from mmveca.paths import StrPath

ORIENTATION_TAG = 0x0112
UPRIGHT_ORIENTATION = 1
NON_UPRIGHT_ORIENTATIONS = range(2, 9)  # the EXIF orientations that flip or rotate
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # those that swap width and height
BITS_PER_SAMPLE_TAG = 258
SAMPLES_PER_PIXEL_TAG = 277
SAMPLE_FORMAT_TAG = 339
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP")  # A JPEG's further frames are previews or depth maps.
DIRECT_COLOR_MODES = ("L", "LA", "RGB", "RGBA")
INDEXED_MODES = ("1", "P", "PA")
WINDOWED_READING_ADVICE = (
    "This file has to be decoded whole. To read it by windows, convert it to a tiled TIFF with the "
    "raster extra, as in `rio convert IMAGE IMAGE.tif --co tiled=yes`, and predict on that at "
    "native resolution (docs/inference.md)."
)


class UndecodableError(DataError):
    """The file exists, but the library cannot decode it as an image."""


@contextmanager
def open_with_pillow(source: StrPath | Image.Image) -> Iterator[Image.Image]:
    """Open an image without decoding it. Errors in the block become `DataError`s that name it."""
    max_pixels = get_max_pixels()
    if Image.MAX_IMAGE_PIXELS and max_pixels > 2 * Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels  # Pillow refuses images above twice its own limit.
    try:
        with ExitStack() as stack:
            if isinstance(source, Image.Image):
                image = source
            else:
                image = stack.enter_context(Image.open(source))
            check_pixel_count(
                str(source), image.height, image.width, max_pixels, WINDOWED_READING_ADVICE
            )
            yield image
    except OptionError as error:
        raise DataError(str(error)) from None
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise DataError(
            f"{source} exceeds the limit of {max_pixels:,} pixels per image. Scale it down, or "
            f"raise the limit with the environment variable {MAX_PIXELS_VARIABLE}. "
            + WINDOWED_READING_ADVICE
        ) from None
    except FileNotFoundError:
        raise DataError(
            f"{source} does not exist. Restore it, or remove it from the dataset."
        ) from None
    except Image.UnidentifiedImageError:
        raise UndecodableError(
            f"{source} is empty or not an image. Replace it, or remove it."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's decoders raise all three.
        raise UndecodableError(
            f"{source} is truncated or damaged ({error}). Copy it again, or remove it."
        ) from None


def count_frames(image: Image.Image) -> int:
    """Return the number of frames of an animation, and 1 for any other image."""
    if image.format in ANIMATED_FORMATS:
        return getattr(image, "n_frames", 1)
    return 1


def parse_orientation(tag_value: Any) -> int:
    """Return the EXIF orientation of a tag's value. A missing or invalid value is upright."""
    if tag_value in NON_UPRIGHT_ORIENTATIONS:
        return int(tag_value)
    return UPRIGHT_ORIENTATION


def get_orientation(image: Image.Image) -> int:
    """Return the image's EXIF orientation, from 1 to 8."""
    try:
        return parse_orientation(image.getexif().get(ORIENTATION_TAG))
    except (SyntaxError, ValueError):  # Image viewers also ignore corrupt EXIF data.
        return UPRIGHT_ORIENTATION


def get_palette(image: Image.Image) -> np.ndarray | None:
    """Return the `[n, 3]` colors of a palette or bilevel image."""
    if image.mode == "1":
        return np.array([[0] * 3, [255] * 3])
    if image.mode.startswith("P"):
        return np.reshape(image.getpalette() or [], (-1, 3))
    return None


def decode_values(image: Image.Image, *, indices: bool = False) -> tuple[np.ndarray, int]:
    """Return upright `[bands, H, W]` values at the file's depth, and the orientation applied.

    Args:
        indices: Return a palette image's indices instead of its colors.
    """
    if _get_tiff_tag(image, SAMPLES_PER_PIXEL_TAG, 1) > len(image.getbands()):
        raise ValueError("it has more bands than Pillow reads; give its path instead")
    # Decoding discards the header, so these are read first.
    path = getattr(image, "filename", "")
    has_high_depth = _has_high_bit_depth(image)
    fits_16_bits = _get_tiff_tag(image, BITS_PER_SAMPLE_TAG, 32) <= 16
    image, orientation = _decode_upright(image)

    if not _has_numeric_mode(image):
        if has_high_depth:
            return _decode_16bit_color(path, orientation), orientation
        if not (image.mode in DIRECT_COLOR_MODES or (indices and image.mode in INDEXED_MODES)):
            image = image.convert("RGBA" if image.mode.startswith("P") else "RGB")
    dtype = np.uint8 if image.mode == "1" else None
    values = np.atleast_3d(np.asarray(image, dtype)).transpose(2, 0, 1)
    if image.mode == "I" and fits_16_bits:  # Pillow widens signed 16-bit values to 32 bits.
        return values.astype(np.int16), orientation
    return values.astype(values.dtype.newbyteorder("=")), orientation


def _get_tiff_tag(image: Image.Image, tag: int, default: int) -> int:
    """Return the value of a TIFF tag, or its maximum if it has one value for each band."""
    return max(np.ravel(getattr(image, "tag_v2", {}).get(tag, default)))


def _has_numeric_mode(image: Image.Image) -> bool:
    """Return whether Pillow holds one band of 16-bit or 32-bit integers or of floats."""
    return image.mode.startswith(("I", "F"))


def _has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether an image that is not yet decoded has signed values or more than 8 bits."""
    tiles: Any = getattr(image, "tile", None)
    # The fourth field of a tile is the decoder's raw mode, such as "RGB;16B".
    is_16bit_png = image.format == "PNG" and bool(tiles) and ";16" in str(tiles[0][3])
    return (
        _has_numeric_mode(image)
        or is_16bit_png
        or _get_tiff_tag(image, BITS_PER_SAMPLE_TAG, 8) > 8
        or _get_tiff_tag(image, SAMPLE_FORMAT_TAG, 1) > 1
    )


def _decode_upright(image: Image.Image) -> tuple[Image.Image, int]:
    """Return the upright image, and the EXIF orientation that was applied to get it."""
    applied_on_load = UPRIGHT_ORIENTATION
    if image.format == "TIFF":  # Pillow rotates a TIFF while loading it, and resets the tag.
        applied_on_load = get_orientation(image)
    image.load()
    orientation = get_orientation(image)
    return _apply_orientation(image, orientation), max(orientation, applied_on_load)


def _decode_16bit_color(path: str, orientation: int) -> np.ndarray:
    """Return `[3 or 4, H, W]` RGB(A) through OpenCV, because Pillow keeps only the high bytes."""
    import cv2

    bgr = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if bgr is None:
        raise ValueError("its 16-bit samples cannot be decoded")
    planes = []
    for channel in (2, 1, 0, 3)[: bgr.shape[2]]:
        plane = Image.fromarray(bgr[..., channel])
        planes.append(np.asarray(_apply_orientation(plane, orientation)))
    return np.stack(planes)


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == UPRIGHT_ORIENTATION:
        return image
    stripped = image.copy()
    stripped.info = {}  # Pillow would serialize the other tags, which fails for some cameras.
    stripped.getexif()[ORIENTATION_TAG] = orientation
    return ImageOps.exif_transpose(stripped)
