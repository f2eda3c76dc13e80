"""Training a detector on crops of rasters of any size, depth and band count."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import cv2
import numpy as np
from mmengine.registry import DATASETS, TRANSFORMS

from mmveca.config_tree import Sample
from mmveca.data.labels.cells import read_pixels_in_cells
from mmveca.data.labels.cropped_masks import Crop, CroppedMasks
from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.raster import ArrayRaster, PixelReader, Window
from mmveca.data.pixels.resampling import Resizing, resize_bands
from mmveca.data.sets.detection import CheckedCocoDataset
from mmveca.data.sets.instance_loading import decode_annotation
from mmveca.data.sets.raster_images import RasterCache, RasterImagesMixin
from mmveca.data.sets.transforms import check_annotated_size
from mmveca.errors import OptionError
from mmveca.option_checks import validate_float

MAX_CACHED_WINDOWED_PIXELS = 2**22  # A larger raster that GDAL reads is read for each crop.
MIN_VISIBLE_SIZE = 3  # in pixels. An object that a crop's border cuts to less is dropped.
MAX_BITMAP_SIZE = 256  # in pixels. A larger mask is cached downsampled.
MAX_CACHED_BITMAPS = 4096
OPAQUE = 255


class ObjectArrays:
    """The objects of one image, without those that are ignored.

    Attributes:
        boxes: `[N, 4]` as x1, y1, x2, y2, in the image's own pixels.
        labels: `[N]` class indices.
    """

    def __init__(self, sample: Sample) -> None:
        instances = [instance for instance in sample["instances"] if not instance["ignore_flag"]]
        self.boxes = np.reshape([instance["bbox"] for instance in instances], (-1, 4))
        self.labels = np.array([instance["bbox_label"] for instance in instances], np.int64)
        self.image_size = (sample["height"], sample["width"])
        self._path = sample["img_path"]
        self._annotations = [instance.get("mask") for instance in instances]

    def __deepcopy__(self, _memo: object) -> ObjectArrays:
        return self  # Transforms copy a sample, and never change this object.

    @lru_cache(MAX_CACHED_BITMAPS)  # noqa: B019  One bound for all images is intended.
    def get_bitmap(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an object's mask from 0 to `OPAQUE`, and a 3 x 3 map from it to the image."""
        pixels, top, left = decode_annotation(self._annotations[index], self.image_size, self._path)
        if not pixels.size:
            pixels = np.zeros((1, 1), np.uint8)
        size = np.array(pixels.shape[::-1])
        bitmap_size = size.clip(max=MAX_BITMAP_SIZE)
        bitmap = cv2.resize(pixels * OPAQUE, bitmap_size.tolist(), interpolation=cv2.INTER_AREA)
        return bitmap, _translate(left, top) @ _scale(*(size / bitmap_size))


@DATASETS.register_module()
class RasterCocoDataset(CheckedCocoDataset, RasterImagesMixin):
    """A `CheckedCocoDataset` whose pipeline starts with `LoadObjectCrop`."""

    @cached_property
    def _samples(self) -> dict[int, Sample]:
        return {}

    def prepare_data(self, idx: int) -> Any:
        # `get_data_info` copies every annotation, too slow for each crop of a large raster.
        if idx not in self._samples:
            sample = self.get_data_info(idx)
            sample["objects"] = ObjectArrays(sample)
            del sample["instances"]
            self._samples[idx] = sample
        return self.pipeline(dict(self._samples[idx]))


@TRANSFORMS.register_module()
class LoadObjectCrop:
    """Loads one random window of a resized raster, and records it in the sample's `crop`.

    Args:
        crop_size: The crop's side, in the resized raster's pixels.
        scale: As in the config's `native`.
        long_side: As in the config's `native`.
        around_classes: The fraction of the crops that contain an object of a class that is drawn
            uniformly from those in the image.
        zoom: Scale the crop up or down by up to this factor.
    """

    reads_windows = True

    def __init__(
        self,
        crop_size: int,
        scale: float = 1.0,
        long_side: int | None = None,
        around_classes: float = 0.0,
        zoom: float = 1.0,
    ) -> None:
        self.crop_size = crop_size
        self.resizing = Resizing(scale, long_side)
        self.around_classes = validate_float("around_classes", around_classes, 0)
        self.zoom = validate_float("zoom", zoom, 1)
        self._cache = RasterCache[ArrayRaster]()

    def __call__(self, results: Sample) -> Sample:
        if "objects" not in results:
            raise OptionError(
                "LoadObjectCrop works only in a RasterCocoDataset. Set the dataset's type to that."
            )
        objects = results["objects"]
        resized_size = self.resizing.compute_size(objects.image_size)
        to_resized = _scale(*np.divide(resized_size, objects.image_size)[::-1])
        side = round(self.crop_size * self.zoom ** np.random.uniform(-1, 1))
        window = self._choose_window(objects, to_resized, resized_size, side)
        height, width = (max(round(length * self.crop_size / side), 1) for length in window.size)
        pixels = resize_bands(self._read_window(results, window), height, width)
        to_crop = _scale(width / window.width, height / window.height)
        return dict(
            results,
            img=pixels,
            img_shape=(height, width),
            crop=window,
            crop_matrix=to_crop @ _translate(-window.left, -window.top) @ to_resized,
        )

    def _choose_window(
        self, objects: ObjectArrays, to_resized: np.ndarray, image_size: Sequence[int], side: int
    ) -> Window:
        size = np.minimum(image_size, side)
        max_offsets = np.subtract(image_size, size)
        offsets = np.random.randint(max_offsets + 1)
        if len(objects.labels) and np.random.random() < self.around_classes:
            label = np.random.choice(np.unique(objects.labels))
            index = np.random.choice(np.flatnonzero(objects.labels == label))
            left, top, right, bottom = _transform_boxes(objects.boxes[[index]], to_resized)[0]
            # The window holds the whole object, or lies inside one that is larger.
            slack = size - (bottom - top, right - left)
            offsets = np.rint((top, left) - slack * np.random.random(2)).astype(int)
        return Window(*np.clip(offsets, 0, max_offsets).tolist(), *size.tolist())

    def _read_window(self, sample: Sample, window: Window) -> np.ndarray:
        """Return `[H, W, bands]` pixels, and cache the whole resized image if that is cheap."""
        cached = self._cache.get(sample["img_path"])
        if cached is None:
            with self._open_reader(sample) as (reader, is_decoded):
                stats = sample["reading"].pixel_format
                full_window = reader.raster.full_window
                if not is_decoded and np.prod(full_window.size) > MAX_CACHED_WINDOWED_PIXELS:
                    return read_pixels_in_cells(reader, window, sample["split_cells"], stats)[0]
                pixels, _ = read_pixels_in_cells(reader, full_window, sample["split_cells"], stats)
            cached = ArrayRaster(pixels.transpose(2, 0, 1), sample["img_path"])
            self._cache.add(sample["img_path"], cached, [cached])
        return cached.read_raw(cached.data_bands, window).transpose(1, 2, 0)

    @contextmanager
    def _open_reader(self, sample: Sample) -> Iterator[tuple[PixelReader, bool]]:
        """Yield a reader of the resized image, and whether its file had to be decoded whole."""
        stats = sample["reading"].pixel_format
        with open_image(sample["img_path"], pages=stats.pages) as raster:
            check_annotated_size(sample, raster.geometry)
            reader = self.resizing.wrap_reader(stats.create_reader(raster))
            yield reader, isinstance(raster, ArrayRaster)


@TRANSFORMS.register_module()
class LoadCropAnnotations:
    """Loads the objects that a crop shows. It follows `LoadObjectCrop` and any `RandomTurn`."""

    def __init__(self, with_mask: bool = True) -> None:
        self.with_mask = with_mask

    def __call__(self, results: Sample) -> Sample:
        objects = results["objects"]
        height, width = results["img_shape"]
        matrix = _compute_turn_matrix(results) @ results["crop_matrix"]
        full_boxes = _transform_boxes(objects.boxes, matrix)
        boxes = full_boxes.clip(0, (width, height) * 2)
        indices = np.flatnonzero(_is_visible(boxes, full_boxes))
        if self.with_mask:
            crops = [_warp_mask(objects, index, matrix, boxes[index]) for index in indices.tolist()]
            masks = CroppedMasks.from_crops(crops, height, width)
            is_cut = (boxes[indices] != full_boxes[indices]).any(axis=1)
            # The visible part of a mask can be smaller than its clipped box, or empty.
            boxes[indices[is_cut]] = masks[is_cut].get_bboxes().numpy()
            is_visible = _is_visible(boxes[indices], full_boxes[indices])
            indices = indices[is_visible]
            results["gt_masks"] = masks[is_visible]
        return dict(
            results,
            gt_bboxes=boxes[indices].astype(np.float32),
            gt_bboxes_labels=objects.labels[indices],
        )


def _is_visible(boxes: np.ndarray, full_boxes: np.ndarray) -> np.ndarray:
    """Return whether enough of each of the `[N, 4]` `full_boxes` remains in `boxes`."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    full_sizes = full_boxes[:, 2:] - full_boxes[:, :2]
    return (sizes >= np.minimum(full_sizes, MIN_VISIBLE_SIZE)).all(axis=1)


def _warp_mask(objects: ObjectArrays, index: int, matrix: np.ndarray, box: np.ndarray) -> Crop:
    """Return the part of an object's mask that `matrix` maps into `box`."""
    bitmap, to_image = objects.get_bitmap(index)
    left, top = np.floor(box[:2]).astype(int).tolist()
    size = (np.ceil(box[2:]).astype(int) - (left, top)).tolist()
    # OpenCV's coordinates are those of pixel centers.
    to_box = _translate(-left - 0.5, -top - 0.5) @ matrix @ to_image @ _translate(0.5, 0.5)
    warped = cv2.warpAffine(bitmap, to_box[:2], size)
    return Crop((warped > OPAQUE // 2).view(np.uint8), top, left)


def _compute_turn_matrix(sample: Sample) -> np.ndarray:
    """Return the 3 x 3 map of (x, y, 1) that the sample's `turn` has applied to its crop."""
    rotation_count, column_step = sample.get("turn", (0, 1))
    height, width = sample["img_shape"]
    matrix = np.eye(3)
    if column_step < 0:
        matrix = _translate(width, 0) @ _scale(-1, 1)
    for _ in range(rotation_count):  # from the last rotation back to the first
        matrix = matrix @ np.array([[0, 1, 0], [-1, 0, height], [0, 0, 1]])
        height, width = width, height
    return matrix


def _transform_boxes(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Map `[N, 4]` boxes by a 3 x 3 `matrix` that keeps them aligned with the axes."""
    corners = boxes.reshape(-1, 2, 2) @ matrix[:2, :2].T + matrix[:2, 2]
    return np.sort(corners, axis=1).reshape(-1, 4)


def _translate(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def _scale(x: float, y: float) -> np.ndarray:
    return np.diag([x, y, 1])
