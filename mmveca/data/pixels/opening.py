"""`open_image`, through which all pixels are read. A file's content selects its decoder."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from mmveca.console import warn_once
from mmveca.data.pixels import decoding
from mmveca.data.pixels.decoding import TRANSPOSING_ORIENTATIONS, UndecodableError, open_with_pillow
from mmveca.data.pixels.gdal import (
    GDALRaster,
    has_rasterio,
    list_page_names,
    open_with_gdal,
    read_georeference,
)
from mmveca.data.pixels.georeference import GeoTransform
from mmveca.data.pixels.pages import read_page_orientations, split_page_suffix
from mmveca.data.pixels.raster import ArrayRaster, Raster
from mmveca.errors import DataError
from mmveca.paths import StrPath

ImageSource = StrPath | Image.Image | np.ndarray
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# JPEG, PNG, GIF, BMP and WebP. Pillow decodes these as the toolboxes' loaders and viewers do.
PILLOW_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"BM", b"RIFF")


def open_image(source: ImageSource, *, pages: str | None = None, indices: bool = False) -> Raster:
    """Open a path, a PIL image or an `[H, W, bands]` array.

    GDAL's formats are read by windows. JPEG, PNG, GIF, BMP and WebP are decoded whole.

    Args:
        pages: What the pages of a multi-page file are: `bands` or `slices`.
        indices: Read a palette image's indices instead of its colors.
    """
    if isinstance(source, np.ndarray):
        return ArrayRaster(np.atleast_3d(source).transpose(2, 0, 1), "The array")
    if is_read_by_gdal(source):
        with suppress(UndecodableError):  # Pillow supports a few formats that GDAL does not.
            return GDALRaster(str(source), indices=indices, pages=pages)
    return _decode_with_pillow(source, indices=indices)


def is_read_by_gdal(source: ImageSource) -> bool:
    """Return whether `open_image` reads `source` through GDAL, by windows."""
    if not (isinstance(source, str | os.PathLike) and has_rasterio()):
        return False
    signature = _read_signature(source)
    return bool(signature) and not signature.startswith(PILLOW_SIGNATURES)


def is_tiff(source: ImageSource) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    return _read_signature(source).startswith(TIFF_SIGNATURES)


def list_source_files(source: ImageSource) -> list[str]:
    """Return the files that an image is read from: its own, its sidecars and a VRT's sources."""
    if not isinstance(source, str | os.PathLike):
        filename = getattr(source, "filename", None)
        return [filename] if filename else []
    path, _ = split_page_suffix(str(source))
    paths = [path]
    if is_read_by_gdal(path) or has_georeference_sidecar(path):
        with suppress(DataError), open_with_gdal(path) as dataset:
            for other_path in dataset.files[1:]:
                if path.lower().endswith(".vrt"):
                    paths += list_source_files(other_path)
                else:
                    paths.append(other_path)
    return paths


def read_image_size(path: str, page_mode: str | None = None) -> tuple[int, int]:
    """Return the height and width after EXIF rotation, from the header alone."""
    if is_read_by_gdal(path):
        with suppress(UndecodableError), GDALRaster(path, pages=page_mode) as raster:
            return raster.size
    with open_with_pillow(split_page_suffix(path)[0]) as image:
        if decoding.get_orientation(image) in TRANSPOSING_ORIENTATIONS:
            return image.width, image.height
        return image.height, image.width


def list_slice_suffixes(path: str, page_mode: str | None) -> list[str]:
    """Return the suffixes `#1`, `#2`, ... that name a file's slices, or `[""]` for one image."""
    if page_mode != "slices":
        return [""]
    slice_count = 0
    with suppress(DataError):  # The error is reported when the file is read.
        if is_read_by_gdal(path):
            with open_with_gdal(path) as dataset:
                slice_count = len(list_page_names(dataset, path))
        else:
            with open_with_pillow(path) as image:
                slice_count = decoding.count_frames(image)
    if slice_count <= 1:
        return [""]
    return [f"#{page}" for page in range(1, slice_count + 1)]


def has_georeference_sidecar(image_path: StrPath) -> bool:
    """Return whether a world file or an `.aux.xml` exists for an image, and GDAL can read it."""
    path = str(image_path)
    stem, suffix = os.path.splitext(path)
    world_suffix = f"{suffix[:2]}{suffix[-1:]}w"  # such as .jgw for .jpg
    candidates = (f"{path}.aux.xml", f"{path}w", stem + world_suffix, f"{stem}.wld")
    return any(map(os.path.exists, candidates)) and has_rasterio()


def _read_signature(source: StrPath) -> bytes:
    """Return a file's first four bytes, or none if it cannot be read."""
    path, _ = split_page_suffix(str(source))
    if not os.path.isfile(path):
        return b""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4)
    return b""


def _decode_with_pillow(source: Any, *, indices: bool) -> ArrayRaster:
    """Decode a path or a PIL image whole, with the georeference of any sidecar."""
    is_path = not isinstance(source, Image.Image)
    file_source = source
    page = None
    if is_path:
        file_source, page = split_page_suffix(str(source))
    try:
        with open_with_pillow(file_source) as image:
            if is_path:
                if image.format == "TIFF" and len(read_page_orientations(file_source)) > 1:
                    raise UndecodableError(f"{source} has several pages")
                _seek_frame(image, file_source, page)
            values, orientation = decoding.decode_values(image, indices=indices)
            raster = ArrayRaster(values, str(source), trusts_alpha=image.format != "TIFF")
            raster.orientation = orientation
            if indices:
                raster.palette = decoding.get_palette(image)
    except UndecodableError:
        if is_tiff(source) and not has_rasterio():
            open_with_gdal(source)  # This raises the error that says what to install.
        raise
    if is_path and orientation == decoding.UPRIGHT_ORIENTATION and has_georeference_sidecar(source):
        with suppress(DataError), open_with_gdal(source) as dataset:
            raster.georeference = read_georeference(dataset)
            raster.nodata = dataset.nodata
            raster.resolution = GeoTransform(raster.georeference).compute_resolution(0, 0)
    return raster


def _seek_frame(image: Image.Image, path: str, page: int | None) -> None:
    """Seek to frame `page` of an animation, counted from 1. With None, keep the first frame."""
    frame_count = decoding.count_frames(image)
    if page is not None:
        if not 1 <= page <= frame_count:
            raise DataError(f"{path} has no frame {page}, only {frame_count}.")
        image.seek(page - 1)
    elif frame_count > 1:
        warn_once(
            f"{path} is an animation of {frame_count} frames, and only the first is read. To read "
            "each frame as an image, add --cfg-options image_pages=slices"
        )
