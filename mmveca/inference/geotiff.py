"""A writer of cloud-optimized GeoTIFFs, which takes one window at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import Thread
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from mmveca.config_tree import Options
from mmveca.data.pixels.gdal import CACHE_BYTES
from mmveca.data.pixels.raster import Window
from mmveca.errors import import_optional
from mmveca.files import write_atomically
from mmveca.paths import StrPath

if TYPE_CHECKING:
    from rasterio.io import DatasetReader, DatasetWriter

BLOCK_SIZE = 256
MAX_CHUNK_ELEMENTS = 2**22
RAW_OPTIONS = dict(
    tiled=True,
    blockxsize=BLOCK_SIZE,
    blockysize=BLOCK_SIZE,
    interleave="band",
    sparse_ok=True,
    bigtiff="if_safer",
)
COG_OPTIONS = dict(
    driver="COG", compress="deflate", blocksize=BLOCK_SIZE, resampling="nearest", bigtiff="if_safer"
)

WindowWriter = Callable[[Window, np.ndarray], None]  # takes `[bands, H, W]` values


@contextmanager
def create_geotiff(
    path: StrPath,
    georeference: Options,
    shape: Sequence[int],
    dtype: DTypeLike,
    nodata: float | None = None,
    add_metadata: Callable[[DatasetWriter], None] | None = None,
) -> Iterator[WindowWriter]:
    """Yield a writer, which may write each pixel at most once.

    The file appears at `path` only after it has been read back with the right checksum.

    Args:
        shape: The band count, the height and the width.
        add_metadata: Is called with the open dataset before any pixel is written.
    """
    rasterio = import_optional("rasterio", "Writing a GeoTIFF", extra="raster")
    from rasterio._err import CPLE_BaseError
    from rasterio.shutil import copy

    band_count, height, width = shape
    profile = dict(georeference, count=band_count, height=height, width=width)
    profile.update(RAW_OPTIONS, dtype=dtype, nodata=nodata)
    if profile.get("gcps") and not profile["crs"]:
        profile["crs"] = rasterio.CRS()  # rasterio accepts GCPs only together with a CRS
    fill_value = np.array(nodata or 0, dtype)
    written_checksum = 0

    def write_window(window: Window, values: np.ndarray) -> None:
        nonlocal written_checksum
        checksum = _compute_checksum(values, fill_value)
        if checksum:  # a window that is all nodata stays unwritten in the sparse file
            written_checksum += checksum
            raw_file.write(values, window=rasterio.windows.Window.from_slices(*window.slices))

    with ExitStack() as stack:
        stack.enter_context(rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_PAM_ENABLED=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        partial_path = stack.enter_context(write_atomically(path))
        # Windows end inside TIFF blocks, and a compressed block cannot be updated in place. So the
        # pixels go to an uncompressed file first.
        raw_path = partial_path.with_suffix(".raw.partial")
        for temporary_path in (raw_path, partial_path.with_suffix(".partial.ovr.tmp")):
            stack.callback(temporary_path.unlink, missing_ok=True)
        try:
            with rasterio.open(raw_path, "w", "GTiff", **profile) as raw_file:
                if add_metadata:
                    add_metadata(raw_file)
                yield write_window
            _run_interruptibly(partial(copy, raw_path, partial_path, **COG_OPTIONS))
            with rasterio.open(partial_path) as file:  # GDAL does not report a late write error
                stored_checksum = sum(
                    _compute_checksum(values, fill_value) for _, values in read_chunks(file)
                )
        except (CPLE_BaseError, SystemError) as error:  # SystemError: GDAL named no cause
            raise OSError(str(error)) from error
        if stored_checksum != written_checksum:
            raise OSError("its checksum differs from that of the pixels that were written")


def read_chunks(file: DatasetReader) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield block-aligned windows that cover `file`, with their `[bands, H, W]` values."""
    chunk_width = max(MAX_CHUNK_ELEMENTS // (file.count * BLOCK_SIZE**2), 1) * BLOCK_SIZE
    for top in range(0, file.height, BLOCK_SIZE):
        for left in range(0, file.width, chunk_width):
            bottom = min(top + BLOCK_SIZE, file.height)
            right = min(left + chunk_width, file.width)
            values = file.read(window=((top, bottom), (left, right)))
            yield Window(top, left, bottom - top, right - left), values


def _compute_checksum(values: np.ndarray, fill_value: np.ndarray) -> int:
    """Return a checksum that is additive over chunks, and is 0 if all values are `fill_value`."""
    unsigned_dtype = f"u{fill_value.itemsize}"
    bits = np.asarray(values, fill_value.dtype).view(unsigned_dtype)
    return int((bits ^ fill_value.view(unsigned_dtype)).sum(dtype=np.uint64))


def _run_interruptibly(function: Callable[[], object]) -> None:
    """Run `function` in a thread, because Python cannot handle Ctrl-C during a call into GDAL."""
    future: Future[object] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run_function, daemon=True).start()
    future.result()
