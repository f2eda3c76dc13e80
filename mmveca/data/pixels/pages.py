"""Files that hold several images: a pyramid, bands, or slices. `stack.tif#3` names one slice."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from tifffile import TiffFile, TiffFileError, TiffPage

from mmveca.data.pixels.decoding import ORIENTATION_TAG, parse_orientation
from mmveca.errors import DataError

PAGE_MODES = ("bands", "slices")  # the values of `image_pages`
MAX_OVERVIEW_SCALE = 0.55  # of the first page's width


class AmbiguousPagesError(DataError):
    """A file has several pages, and `image_pages` does not say how they can be read."""


def split_page_suffix(name: str) -> tuple[str, int | None]:
    """Split `stack.tif#3` into the file's path and the page number, which counts from 1."""
    match = re.fullmatch(r"(.+)#(\d+)", name, re.DOTALL)
    if match and not os.path.exists(name):
        return match[1], int(match[2])
    return name, None


def select_pages(
    path: str, page_names: Sequence[str], page: int | None, page_mode: str | None
) -> Sequence[str]:
    """Return those of a file's `page_names` that make up one image.

    Args:
        page: The page number that the image's name asks for, if any.
        page_mode: The config's `image_pages`.
    """
    if page is not None:
        if not 1 <= page <= len(page_names):
            raise DataError(
                f"{path} has no page {page}. Give an image and its mask the same number of pages."
            )
        return page_names[page - 1 : page]
    if not page_names:
        raise DataError(f"{path} holds no raster. Replace it, or remove it.")
    if len(page_names) == 1 or page_mode == "bands":
        return page_names
    if page_mode == "slices":
        raise DataError(f"{path} holds {len(page_names)} slices. Name one of them, as in {path}#1.")
    raise AmbiguousPagesError(
        f"{path} has {len(page_names)} pages. Set image_pages=bands if they are the channels of "
        "one image, or image_pages=slices if they are separate images."
    )


def read_page_orientations(path: str) -> dict[int, int]:
    """Map TIFF page numbers to EXIF orientations, without overviews, thumbnails or masks."""
    status = os.stat(path)
    return _read_page_orientations(os.path.abspath(path), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=4096)  # A large file's image directories take megabytes to read.
def _read_page_orientations(path: str, *_cache_key: int) -> dict[int, int]:
    orientations = {}
    # A damaged file is reported when its pixels are read.
    with suppress(TiffFileError), TiffFile(path) as file:
        pages = [page.aspage() for page in file.pages]
        for number, page in enumerate(pages, start=1):
            if number == 1 or not _is_auxiliary_page(page, pages[0]):
                orientations[number] = parse_orientation(page.tags.valueof(ORIENTATION_TAG))
    return orientations


def _is_auxiliary_page(page: TiffPage, first_page: TiffPage) -> bool:
    """Return whether `page` is a mask, an overview, or a slide's label or thumbnail."""
    if page.is_reduced or page.is_mask:
        return True
    scale = page.imagewidth / first_page.imagewidth
    has_same_aspect = abs(page.imagelength - scale * first_page.imagelength) <= 2
    if scale <= MAX_OVERVIEW_SCALE and has_same_aspect:
        return True
    is_smaller = page.imagewidth * page.imagelength < first_page.imagewidth * first_page.imagelength
    return is_smaller and first_page.is_tiled and not page.is_tiled
