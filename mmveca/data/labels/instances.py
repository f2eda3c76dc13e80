"""The objects in one mask, which has a value or a color for each object, or for each class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from mmveca.data.labels.coco import CocoRecord, ImageObjects
from mmveca.data.labels.colors import IGNORE_INDEX, ColorTable, pack_colors
from mmveca.data.labels.masks import (
    LabelTable,
    StoredMask,
    compute_brightness,
    convert_to_indices,
    get_void_values,
    make_lossy_mask_error,
    read_stored_mask,
)
from mmveca.data.labels.polygons import is_background
from mmveca.data.labels.readers import MaskReader
from mmveca.data.labels.rle import encode_crop
from mmveca.data.pixels.listing import is_lossy
from mmveca.data.pixels.opening import is_read_by_gdal, open_image
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.errors import DataError

WHITE_VALUES = (255, 65535)
BINARY_THRESHOLD = 128
NOISE_AMPLITUDE = 32  # JPEG compression leaves values this close to 0 and 255
MIN_NOISY_VALUE_COUNT = 8
MAX_SOLID_FRACTION = 0.1  # of the intermediate pixels; anti-aliasing forms no solid regions
MAX_CLASS_VALUES = 32  # A mask with more values than this has one for each object.
MIN_MAIN_REGION_FRACTION = 0.9  # of a value's pixels, for it to count as one region
COLOR_ID_OFFSET = 1 << 24  # is added to a packed color, so that blue (0x0000FF) is not 255
IdMap = NDArray[np.int32]  # `[H, W]`, with 0 for the background


class MaskValue(NamedTuple):
    """One foreground value of a mask, with its packed color and whether it is one region."""

    value: int
    color: int
    is_connected: bool


class NumberedMask(NamedTuple):
    """A mask that is read with one object for each value.

    Attributes:
        values: One entry for each object, or none if there are more than `MAX_CLASS_VALUES`.
    """

    objects: ImageObjects
    values: list[MaskValue]

    @property
    def is_black_and_white(self) -> bool:
        """Whether the only foreground value is the maximum of 8 or 16 bits."""
        return len(self.values) == 1 and self.values[0].value in WHITE_VALUES


def read_numbered_mask(path: str, reading: ReadingOptions) -> NumberedMask:
    """Read a mask, with one object for each value or color."""
    dropped_counts: Counter[str] = Counter()
    mask = read_stored_mask(path)
    ids = _convert_to_ids(mask, path, reading, dropped_counts)
    values = _get_foreground_values(ids).tolist()
    annotations = []
    mask_values = []
    for value, (crop, origin) in zip(values, _crop_objects(ids), strict=True):
        annotations.append(_make_annotation(crop, origin, ids.shape))
        if len(values) <= MAX_CLASS_VALUES:
            mask_values.append(MaskValue(value, _get_color(value, mask), _is_connected(crop)))
    height, width = ids.shape
    return NumberedMask(ImageObjects(height, width, annotations, dropped_counts), mask_values)


def read_binary_mask(path: str, reading: ReadingOptions) -> ImageObjects:
    """Read a mask, with one object for each 8-connected region of its foreground."""
    dropped_counts: Counter[str] = Counter()
    is_foreground = _convert_to_ids(read_stored_mask(path), path, reading, dropped_counts) != 0
    height, width = is_foreground.shape
    return ImageObjects(height, width, list(_extract_regions(is_foreground)), dropped_counts)


def read_class_mask(path: str, class_colors: object, classes: Sequence[str]) -> ImageObjects:
    """Read a mask of classes, with one object for each region. A `category` is a class name."""
    if is_lossy(path):
        raise make_lossy_mask_error([path])
    mask = read_stored_mask(path)
    labels = ColorTable(class_colors, classes).map_pixels_to_labels(mask.pixels, mask.palette, path)
    annotations = []
    for label, name in enumerate(classes):
        if not is_background(name):
            regions = _extract_regions(labels == label)
            annotations += [dict(region, category=name) for region in regions]
    height, width = labels.shape
    return ImageObjects(height, width, annotations, Counter())


def read_object_classes(path: str, class_path: str, reading: ReadingOptions) -> list[MaskValue]:
    """Return the most frequent value of the mask `class_path` within each object of `path`."""
    ids = _convert_to_ids(read_stored_mask(path), path, reading, Counter())
    class_mask = read_stored_mask(class_path)
    class_ids = _convert_to_ids(class_mask, class_path, ReadingOptions(), Counter())
    if class_ids.shape != ids.shape:
        raise DataError(f"{path} and {class_path} differ in size. Export both again.")
    classes = []
    for crop, (left, top) in _crop_objects(ids):
        values = class_ids[top : top + crop.shape[0], left : left + crop.shape[1]][crop]
        values, counts = np.unique(values, return_counts=True)
        value = int(values[counts.argmax()])
        classes.append(MaskValue(value, _get_color(value, class_mask), is_connected=True))
    return classes


def check_mask_grid(path: str, image_path: str, pages: str | None) -> None:
    """Reject a georeferenced mask that is not on its image's pixel grid."""
    if not (is_read_by_gdal(path) and is_read_by_gdal(image_path)):
        return
    with (
        open_image(image_path, pages=pages) as image,
        MaskReader(path, LabelTable([], False), image) as reader,
    ):
        if reader.is_resampled:
            raise DataError(
                f"{path} is not on the pixel grid of {image_path}, according to their "
                "georeferences. Resample it to that grid, as with gdalwarp -r near."
            )


def _convert_to_ids(
    mask: StoredMask, path: str, reading: ReadingOptions, dropped_counts: Counter[str]
) -> IdMap:
    """Return the object ids of `mask`, and update `dropped_counts`."""
    void_values = [value for value in get_void_values(reading) if not isinstance(value, str)]
    if mask.pixels.ndim == 2 and (mask.nodata or void_values or mask.pixels.dtype.kind != "u"):
        is_void = ~(mask.pixels >= 0) | np.isin(mask.pixels, [*void_values, mask.nodata or 0])
        mask = mask._replace(pixels=np.where(is_void, 0, mask.pixels))
    if reading.label_threshold is not None:
        return _binarize(compute_brightness(mask), reading.label_threshold)
    if is_lossy(path):
        brightness = compute_brightness(mask)
        if _has_solid_gray_regions(brightness):
            raise make_lossy_mask_error([path])
        return _binarize(brightness, BINARY_THRESHOLD)
    if mask.pixels.ndim == 3 and (mask.pixels != mask.pixels[..., :1]).any():
        colors = pack_colors(mask.pixels)
        colors[colors != 0] += COLOR_ID_OFFSET
        return colors
    ids = convert_to_indices(mask, path)
    values = set(_get_foreground_values(ids).tolist())
    if mask.palette is None and _is_noisy_binary(ids, values):
        return _binarize(ids, BINARY_THRESHOLD)
    # PASCAL VOC marks object boundaries with 255. It is an object id if it continues the numbering.
    if len(values) > 1 and max(values) == IGNORE_INDEX and IGNORE_INDEX - 1 not in values:
        ids[ids == IGNORE_INDEX] = 0
        dropped_counts[f"regions of the value {IGNORE_INDEX}, which means ignore"] += 1
    return ids


def _binarize(values: np.ndarray, threshold: float) -> IdMap:
    return (values >= threshold) * np.int32(WHITE_VALUES[0])


def _is_noisy_binary(ids: IdMap, values: set[int]) -> bool:
    """Return whether `ids` is a 0/255 mask with compression noise or anti-aliased edges."""
    if len(values) < MIN_NOISY_VALUE_COUNT or max(values) != WHITE_VALUES[0]:
        return False
    has_low_values = min(values) < BINARY_THRESHOLD
    has_high_values = sorted(values)[-2] >= BINARY_THRESHOLD
    return has_low_values and has_high_values and not _has_solid_gray_regions(ids)


def _has_solid_gray_regions(values: np.ndarray) -> bool:
    center = values[1:-1, 1:-1]
    is_intermediate = (center >= NOISE_AMPLITUDE) & (center <= WHITE_VALUES[0] - NOISE_AMPLITUDE)
    neighbors = (values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:])
    is_solid = np.all([center == neighbor for neighbor in neighbors], axis=0)
    return bool((is_solid & is_intermediate).sum() > MAX_SOLID_FRACTION * is_intermediate.sum())


def _get_foreground_values(ids: IdMap) -> NDArray[np.int32]:
    return np.unique(ids[ids != 0])


def _get_color(value: int, mask: StoredMask) -> int:
    """Return the packed color in which a value of `_convert_to_ids` is displayed."""
    if mask.palette is not None:
        return int(pack_colors(mask.palette.take(value, 0, mode="clip")))
    if value >= COLOR_ID_OFFSET:
        return value % COLOR_ID_OFFSET
    return int(pack_colors(np.full(3, min(value, WHITE_VALUES[0]))))


def _is_connected(crop: np.ndarray) -> bool:
    _, _, statistics, _ = cv2.connectedComponentsWithStats(crop.view(np.uint8))
    areas = statistics[1:, cv2.CC_STAT_AREA]
    return bool(areas.max() >= MIN_MAIN_REGION_FRACTION * areas.sum())


def _crop_objects(ids: IdMap) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """Yield each id's mask within its box, and the box's (x, y), in the order of the ids."""
    from scipy import ndimage

    is_foreground = ids != 0
    labels = np.zeros_like(ids)  # `find_objects` allocates one entry for each number up to the last
    labels[is_foreground] = np.searchsorted(_get_foreground_values(ids), ids[is_foreground]) + 1
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), start=1):
        yield labels[rows, columns] == label, (columns.start, rows.start)


def _extract_regions(is_foreground: np.ndarray) -> Iterator[CocoRecord]:
    from scipy import ndimage

    ids, _ = ndimage.label(is_foreground, structure=np.ones((3, 3)))
    for crop, origin in _crop_objects(ids):
        yield _make_annotation(crop, origin, ids.shape)


def _make_annotation(crop: np.ndarray, origin: Sequence[int], size: Sequence[int]) -> CocoRecord:
    return dict(
        bbox=[*origin, crop.shape[1], crop.shape[0]],
        area=int(crop.sum()),
        segmentation=encode_crop(crop, origin, *size),
    )
