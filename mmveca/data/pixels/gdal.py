"""Rasters in any format that GDAL opens, read through rasterio."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from mmveca.data.pixels.decoding import (
    TRANSPOSING_ORIENTATIONS,
    UPRIGHT_ORIENTATION,
    UndecodableError,
)
from mmveca.data.pixels.georeference import GeoTransform
from mmveca.data.pixels.pages import (
    AmbiguousPagesError,
    read_page_orientations,
    select_pages,
    split_page_suffix,
)
from mmveca.data.pixels.raster import Georeference, Raster, Window
from mmveca.errors import DataError, OptionError, import_optional
from mmveca.paths import StrPath

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

CACHE_BYTES = 2**27  # GDAL's default is 5% of the machine's memory.
# A file for one of these drivers can refer to other files or to servers, whatever its suffix is.
# XYZ is listed because it accepts any text table.
INDIRECT_DRIVERS = """VRT GTI MRF DERIVED WMS WMTS WCS HTTP DAAS EEDAI PLMOSAIC OGCAPI STACIT STACTA
    NGW KMLSUPEROVERLAY PostGISRaster MEM XYZ"""
ROW_AXIS = -2
COLUMN_AXIS = -1
# For each EXIF orientation, the axes of the upright image that are stored in reverse order.
FLIPPED_AXES = {
    2: (COLUMN_AXIS,),
    3: (ROW_AXIS, COLUMN_AXIS),
    4: (ROW_AXIS,),
    6: (COLUMN_AXIS,),
    7: (ROW_AXIS, COLUMN_AXIS),
    8: (ROW_AXIS,),
}


def has_rasterio() -> bool:
    return find_spec("rasterio") is not None


@cache
def _list_direct_drivers() -> list[str]:
    import rasterio

    with rasterio.Env() as environment:
        return [name for name in environment.drivers() if name not in INDIRECT_DRIVERS.split()]


def open_with_gdal(path: StrPath, parent_paths: Sequence[str] = ()) -> DatasetReader:
    """Open a rasterio dataset that reads only local files.

    Args:
        path: A file, or GDAL's name for one of its pages.
        parent_paths: The VRT files that refer to `path`, to detect a cycle.
    """
    try:
        rasterio = import_optional("rasterio", f"Reading {path}", extra="raster")
    except OptionError as error:
        # As a `DataError`, it skips only this file when a directory is predicted.
        raise DataError(str(error)) from None
    if str(path).lower().endswith(".vrt"):
        _check_vrt_sources(os.path.abspath(path), parent_paths)
        drivers = ["VRT"]
    else:
        drivers = _list_direct_drivers()
    name = os.path.abspath(path) if os.path.exists(path) else path
    try:
        with rasterio.Env(), warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            return rasterio.DatasetReader(name, drivers)
    except rasterio.RasterioIOError as error:
        # rasterio raises one type for an unknown format and for a damaged file.
        if "not recognized as" in str(error):
            raise UndecodableError(
                f"{path} is empty or not an image. Replace it, or remove it."
            ) from None
        raise _make_damaged_file_error(path, error) from None


def _check_vrt_sources(path: str, parent_paths: Sequence[str]) -> None:
    """Raise `DataError` unless all sources of a VRT, at any depth, are other local files."""
    try:
        tree = ElementTree.parse(path)
    except ElementTree.ParseError as error:
        raise _make_damaged_file_error(path, error) from None
    for element in tree.iter():
        if element.tag.lower() not in ("sourcefilename", "sourcedataset"):
            continue
        attributes = {key.lower(): value for key, value in element.items()}
        source_path = element.text or ""
        if attributes.get("relativetovrt") == "1":
            source_path = os.path.join(os.path.dirname(path), source_path)
        if not os.path.isfile(source_path) or os.path.realpath(source_path) in parent_paths:
            raise DataError(
                f"{path} refers to {element.text}, which is not another file on this machine. "
                "Restore that file, or save the raster as a GeoTIFF."
            )
        with open(source_path, "rb") as file:
            header = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n")
        if header.startswith((b"<", b"{")):  # An XML or JSON source can refer to further ones.
            open_with_gdal(source_path, [*parent_paths, os.path.realpath(path)]).close()


def _make_damaged_file_error(path: StrPath, error: BaseException) -> DataError:
    return DataError(
        f"{path} is truncated or damaged, or GDAL cannot decode it ({error}). Copy it again, or "
        "remove it."
    )


def read_georeference(dataset: DatasetReader) -> Georeference:
    """Return the dataset's transform or ground control points (GCPs), its CRS and any RPCs."""
    gcps, gcp_crs = dataset.gcps
    georeference: Georeference = {}
    if (dataset.crs and not gcps) or not dataset.transform.is_identity:
        georeference.update(crs=dataset.crs, transform=dataset.transform)
    elif gcps:
        georeference.update(gcps=gcps, crs=gcp_crs)
    if dataset.rpcs:
        georeference["rpcs"] = dataset.rpcs
    return georeference


class GDALRaster(Raster):
    """A raster that is read from its file by windows. It takes the options of `open_image`."""

    def __init__(self, path: StrPath, *, indices: bool = False, pages: str | None = None) -> None:
        self.name = str(path)
        self._pages = _open_pages(self.name, pages)
        self._first_page = self._pages[0]
        if any(page.dtypes[0].startswith("complex") for page in self._pages):
            raise DataError(f"{path} holds complex numbers. Save their amplitude as float32.")
        self._read_band_properties()
        mask_flags = [flag.name for flag in self._first_page.mask_flag_enums[0]]
        self._has_mask = mask_flags == ["per_dataset"]
        self._color_lookup: np.ndarray | None = None
        self._read_color_interpretation(indices)

        self.georeference = read_georeference(self._first_page)
        # A georeference describes the stored pixels, so such a file is never rotated.
        if self._first_page.driver == "GTiff" and not self.georeference:
            self.orientation = _read_tiff_orientation(self.name)
        self.height, self.width = self._first_page.shape
        if self.orientation in TRANSPOSING_ORIENTATIONS:
            self.width, self.height = self._first_page.shape

    def _read_band_properties(self) -> None:
        # For each band of the raster: its page, and its band number within that page.
        self._band_sources = [(page, band) for page in self._pages for band in page.indexes]
        self.band_count = len(self._band_sources)
        self.nodata = self._first_page.nodata
        self.dtype = np.result_type(*(dtype for page in self._pages for dtype in page.dtypes))
        self.descriptions = [name for page in self._pages for name in page.descriptions]
        scales = [scale for page in self._pages for scale in page.scales]
        offsets = [offset for page in self._pages for offset in page.offsets]
        if any(scale != 1 for scale in scales) or any(offset != 0 for offset in offsets):
            self.scaling = np.array([scales, offsets])

    def _read_color_interpretation(self, indices: bool) -> None:
        """Find the alpha band, and expand a palette to three bands unless `indices` is set."""
        roles = [role.name for page in self._pages for role in page.colorinterp]
        if "alpha" in roles and self.band_count > 1:
            self.alpha_band = roles.index("alpha") + 1
        if roles != ["palette"]:
            return
        colors = np.array([rgba[:3] for rgba in self._first_page.colormap(1).values()], np.uint8)
        if indices:
            self.palette = colors
            return
        self._color_lookup = colors
        self.band_count = 3
        self.dtype = np.dtype(np.uint8)
        self.scaling = None
        # The nodata value is an index and not a color, so GDAL's mask takes its place.
        self._has_mask = self._has_mask or self.nodata is not None
        self.nodata = None

    def __exit__(self, *_: object) -> None:
        for page in self._pages:
            page.close()

    def read_raw(self, bands: Sequence[int], window: Window) -> np.ndarray:
        if self._color_lookup is not None:
            colors = self._color_lookup[self._read_upright(self._first_page.read, 1, window)]
            return colors.transpose(2, 0, 1)[np.subtract(bands, 1)]
        if len(self._pages) == 1 and len(set(self._first_page.dtypes)) == 1:
            return self._read_upright(self._first_page.read, list(bands), window)
        planes = []
        for band in bands:
            page, page_band = self._band_sources[band - 1]
            planes.append(self._read_upright(page.read, page_band, window))
        return np.stack(planes).astype(self.dtype)

    def read_valid_mask(self, window: Window) -> NDArray[np.bool_]:
        is_valid = super().read_valid_mask(window)
        if self._has_mask:
            is_valid &= self._read_upright(self._first_page.read_masks, 1, window) > 0
        return is_valid

    @cached_property
    def resolution(self) -> float | None:  # type: ignore[override]
        description = self._first_page.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
        # An Aperio slide gives its microns per pixel in the description.
        match = re.search(r"\|MPP = (\d*\.?\d+)", description)
        if match:
            return 1e-6 * float(match[1])
        return GeoTransform(self.georeference).compute_resolution(self.width / 2, self.height / 2)

    def _read_upright(
        self, read: Callable[..., np.ndarray], bands: int | list[int], window: Window
    ) -> np.ndarray:
        """Call rasterio's `read` for a `window` of the upright image, and rotate the result."""
        import rasterio

        flipped_axes = FLIPPED_AXES.get(self.orientation, ())
        top = window.top
        left = window.left
        if ROW_AXIS in flipped_axes:
            top = self.height - window.top - window.height
        if COLUMN_AXIS in flipped_axes:
            left = self.width - window.left - window.width
        ranges = ((top, top + window.height), (left, left + window.width))
        is_transposed = self.orientation in TRANSPOSING_ORIENTATIONS
        if is_transposed:
            ranges = ranges[::-1]
        try:
            with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES):
                values = read(bands, window=ranges)
        except rasterio.RasterioIOError as error:
            raise _make_damaged_file_error(self.name, error.__cause__ or error) from None
        if is_transposed:
            values = values.swapaxes(ROW_AXIS, COLUMN_AXIS)
        return np.flip(values, flipped_axes)


def list_page_names(dataset: DatasetReader, path: str) -> list[str]:
    """Return GDAL's name for each image in a multi-page file. A pyramid is one image."""
    subdatasets = dataset.tags(ns="SUBDATASETS")
    names = [name for key, name in subdatasets.items() if key.endswith("_NAME")]
    if dataset.driver == "GTiff" and names:
        page_numbers = read_page_orientations(path)
        return [f"GTIFF_DIR:{page}:{os.path.abspath(path)}" for page in page_numbers] or names
    if dataset.count:
        return []
    return names


def _open_pages(name: str, page_mode: str | None) -> list[DatasetReader]:
    """Open the pages whose bands make up the image `name`, which may end in `#PAGE`."""
    path, page = split_page_suffix(name)
    dataset = open_with_gdal(path)
    page_names = list_page_names(dataset, path)
    if len(page_names) < 2 and dataset.count and page in (None, 1):
        return [dataset]
    dataset.close()
    selected_names = select_pages(path, page_names, page, page_mode)
    datasets = [open_with_gdal(page_name) for page_name in selected_names]
    if len({dataset.shape for dataset in datasets}) > 1:
        raise AmbiguousPagesError(
            f"The pages of {path} differ in size, so they cannot be bands. Set image_pages=slices."
        )
    return datasets


def _read_tiff_orientation(name: str) -> int:
    path, page = split_page_suffix(name)
    orientations = list(read_page_orientations(path).values())
    if not orientations:
        return UPRIGHT_ORIENTATION
    return orientations[(page or 1) - 1]
