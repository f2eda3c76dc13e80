"""Segmentation of rasters of any size, depth and band count, from crops at native resolution."""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np
import torch
from mmengine.dataset import InfiniteSampler
from mmengine.registry import DATA_SAMPLERS, DATASETS, TRANSFORMS
from mmseg.datasets import PhotoMetricDistortion

from mmveca.config_tree import Options, Sample
from mmveca.data.labels.cells import read_pixels_in_cells
from mmveca.data.labels.colors import IGNORE_INDEX
from mmveca.data.labels.opening import open_labels
from mmveca.data.labels.readers import LabelReader
from mmveca.data.pixels.bands import BandStats, MultibandReader
from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.raster import ArrayRaster, Raster, Window
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.pixels.resampling import resize_bands
from mmveca.data.sets.check import get_leaf_datasets
from mmveca.data.sets.raster_images import RasterCache, RasterImagesMixin
from mmveca.data.sets.segmentation import LOAD_CROP_MESSAGE, CheckedSegDataset
from mmveca.errors import OptionError
from mmveca.heartbeat import announce_stage
from mmveca.option_checks import validate_float

MAX_ANCHOR_IMAGES = 2000
MAX_ANCHORS_PER_CLASS = 4096
MAX_ANCHORS_PER_WINDOW = 32
PIXELS_PER_ANCHOR = 256  # A small region gets fewer anchors than a large one.
MAX_CROP_ATTEMPTS = 10  # to find a crop that has a labeled pixel
SampleReaders = tuple[MultibandReader, LabelReader]


class Anchor(NamedTuple):
    """A labeled pixel that a crop can be made to contain."""

    img_path: str
    seg_map_path: str
    y: int
    x: int


@announce_stage("Sampling the pixels of each class")
def find_class_anchors(dataset: RasterSegDataset) -> list[list[Anchor]]:
    """Return a bounded, reproducible sample of pixels for each class that occurs in `dataset`."""
    generator = random.Random(0)
    anchors_by_label = defaultdict[int, list[Anchor]](list)
    for index in generator.sample(range(len(dataset)), min(len(dataset), MAX_ANCHOR_IMAGES)):
        sample = dataset.get_data_info(index)
        with dataset.open_sample(index) as (reader, label_reader):
            for window in label_reader.sample_windows(reader.raster):
                labels = label_reader.read(window, sample.get("label_map"))
                for label in np.flatnonzero(np.bincount(labels.ravel())[:IGNORE_INDEX]).tolist():
                    anchors = anchors_by_label[label]
                    anchors += _sample_anchors(sample, window, labels == label, generator)
                    if len(anchors) > 2 * MAX_ANCHORS_PER_CLASS:
                        anchors[:] = generator.sample(anchors, MAX_ANCHORS_PER_CLASS)
    return list(anchors_by_label.values())


def _sample_anchors(
    sample: Sample, window: Window, class_mask: np.ndarray, generator: random.Random
) -> list[Anchor]:
    """Return random pixels of `class_mask`, which covers `window`, in the image's coordinates."""
    indices = np.flatnonzero(class_mask)
    anchors = []
    for _ in range(min(math.ceil(len(indices) / PIXELS_PER_ANCHOR), MAX_ANCHORS_PER_WINDOW)):
        y, x = divmod(int(indices[generator.randrange(len(indices))]), window.width)
        anchors.append(
            Anchor(sample["img_path"], sample["seg_map_path"], window.top + y, window.left + x)
        )
    return anchors


@contextmanager
def _open_readers(sample: Sample) -> Iterator[SampleReaders]:
    """Open the image and the labels of a `RasterSegDataset`'s sample."""
    stats = sample["reading"].pixel_format
    with (
        open_image(sample["img_path"], pages=stats.pages) as raster,
        open_labels(sample["seg_map_path"], raster, sample["label_table"]) as label_reader,
    ):
        yield stats.create_reader(raster), label_reader


@TRANSFORMS.register_module()
class LoadCrop:
    """Loads one random window of a raster and of its labels. Pixels without data are ignored.

    It records the window in the sample's `crop`.

    Args:
        crop_size: The crop's side, or its height and width, in pixels.
        around_classes: The fraction of the crops that contain a pixel of a uniformly drawn class.
            If it is not 0, a crop that has no labeled pixel is also redrawn in that way.
        zoom: Scale the crop up or down by up to this factor.
    """

    def __init__(
        self, crop_size: int | Sequence[int] = 512, around_classes: float = 0.0, zoom: float = 1.0
    ) -> None:
        self.crop_size = np.broadcast_to(crop_size, 2).tolist()
        self.around_classes = validate_float("around_classes", around_classes, 0)
        self.zoom = validate_float("zoom", zoom, 1)
        self._cache = RasterCache[SampleReaders]()

    def __call__(self, results: Sample) -> Sample:
        if "class_anchors" not in results:
            raise OptionError(LOAD_CROP_MESSAGE)
        # The anchors are removed, because later transforms may deep-copy the sample.
        class_anchors = results.pop("class_anchors")
        scale = 1.0
        if self.zoom > 1:
            scale = self.zoom ** np.random.uniform(-1, 1)
        window_size = np.rint(np.multiply(self.crop_size, scale)).astype(int)
        use_anchor = bool(class_anchors) and np.random.random() < self.around_classes
        for _ in range(MAX_CROP_ATTEMPTS):
            anchor = None
            if use_anchor:
                anchor = _choose_item(_choose_item(class_anchors))
                results.update(img_path=anchor.img_path, seg_map_path=anchor.seg_map_path)
            window, pixels, labels = self._read_crop(results, window_size, anchor)
            if scale != 1:
                pixels, labels = _resize_crop(
                    pixels, labels, np.divide(self.crop_size, window_size)
                )
            if (labels != IGNORE_INDEX).any():
                break
            use_anchor = bool(class_anchors)
        results.update(
            img=pixels,
            gt_seg_map=labels,
            img_shape=labels.shape,
            ori_shape=labels.shape,
            crop=window,
        )
        results["seg_fields"].append("gt_seg_map")
        return results

    def _read_crop(
        self, sample: Sample, size: np.ndarray, anchor: Anchor | None
    ) -> tuple[Window, np.ndarray, np.ndarray]:
        """Return a random window of `size` that contains `anchor`, its pixels and its labels."""
        with self._open_cached(sample) as (reader, label_reader):
            max_offsets = np.subtract(reader.raster.size, size).clip(0)
            if anchor:
                offsets = (anchor.y, anchor.x) - np.random.randint(size)
            else:
                offsets = np.random.randint(max_offsets + 1)
            top, left = np.clip(offsets, 0, max_offsets).tolist()
            window = reader.raster.window(top, left, *size.tolist())
            split_cells = sample["label_table"].split_cells
            pixels, has_data = read_pixels_in_cells(reader, window, split_cells, reader.stats)
            labels = label_reader.read(window, sample.get("label_map"))
        return window, pixels, np.where(has_data, labels, IGNORE_INDEX)

    @contextmanager
    def _open_cached(self, sample: Sample) -> Iterator[SampleReaders]:
        """Open a sample's files, and cache those formats that have to be decoded whole."""
        key = (sample["img_path"], sample["seg_map_path"])
        cached_readers = self._cache.get(key)
        if cached_readers:
            yield cached_readers
            return
        with _open_readers(sample) as readers:
            yield readers
        reader, label_reader = readers
        # A reader of polygons has no raster of its own.
        rasters: set[Raster] = {reader.raster, getattr(label_reader, "mask", reader.raster)}
        decoded = [raster for raster in rasters if isinstance(raster, ArrayRaster)]
        if len(decoded) == len(rasters):
            self._cache.add(key, readers, decoded)


def _choose_item(items: list[Any]) -> Any:
    """Draw from NumPy's global generator, which the data loader seeds."""
    return items[np.random.randint(len(items))]


def _resize_crop(
    pixels: np.ndarray, labels: np.ndarray, factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Scale `[H, W, bands]` pixels and `[H, W]` labels by a vertical and a horizontal factor."""
    height, width = np.rint(labels.shape * factors).clip(1).astype(int).tolist()
    labels = cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return resize_bands(pixels, height, width), labels


@TRANSFORMS.register_module()
class JitterPhotos:
    """mmseg's `PhotoMetricDistortion`, with the same options, applied to 8-bit RGB only.

    Other inputs are measurements without a hue or a saturation, and stay unchanged.
    """

    def __init__(self, **options: object) -> None:
        self.distortion = PhotoMetricDistortion(**options)

    def __call__(self, results: Sample) -> Sample:
        pixel_format = results.get("reading", ReadingOptions()).pixel_format
        if not isinstance(pixel_format, BandStats):  # The image was loaded as BGR.
            return self.distortion(results)
        if pixel_format.is_8bit_rgb:
            bgr_channels = pixel_format.rgb[::-1]
            pixels = results["img"].copy()
            distorted = self.distortion(dict(img=pixels[..., bgr_channels].copy()))
            pixels[..., bgr_channels] = distorted["img"]
            results["img"] = pixels
        return results


@DATASETS.register_module()
class RasterSegDataset(CheckedSegDataset, RasterImagesMixin):
    """A `CheckedSegDataset` whose training pipeline starts with `LoadCrop`.

    Args:
        ground: `dict(grid=, cells=)`, to divide one raster between splits. The raster is cut into
            `grid` rows and columns, numbered in row-major order from 0, and only `cells` keep
            their labels. A training crop shows no pixel of the other cells.
    """

    TRANSFORM_REPLACEMENTS: ClassVar[Mapping[str, str]] = {
        "LoadAnnotations": "LoadMask",
        "PhotoMetricDistortion": "JitterPhotos",
    }
    supports_load_crop = True

    def __init__(self, *args: Any, ground: Options | None = None, **options: Any) -> None:
        self.class_anchors: list[list[Anchor]] = []
        super().__init__(*args, **options)
        self.label_table.split_cells = ground
        uses_anchors = any(
            isinstance(transform, LoadCrop) and transform.around_classes
            for transform in self.pipeline.transforms
        )
        # Without `band_stats`, the resolver has built this dataset only to measure them.
        if uses_anchors and self.reading.band_stats:
            self.class_anchors = find_class_anchors(self)

    def get_data_info(self, idx: int) -> Sample:
        sample = super().get_data_info(idx)
        sample["class_anchors"] = self.class_anchors
        return sample

    @property
    def split_cells(self) -> Options | None:
        """The `ground` option."""
        return self.label_table.split_cells

    @contextmanager
    def open_sample(self, index: int) -> Iterator[SampleReaders]:
        """Open the readers of one sample's pixels and labels."""
        with _open_readers(self.get_data_info(index)) as readers:
            yield readers

    def read_labels(self, index: int) -> Counter[int]:
        return self._read_labels_by_windows(index)


@DATA_SAMPLERS.register_module()
class AreaSampler(InfiniteSampler):
    """Draws each raster in proportion to its area, so that all pixels are about equally likely."""

    def _infinite_indices(self) -> Iterator[int]:
        area_by_path: dict[str, int] = {}
        for leaf in get_leaf_datasets(self.dataset):
            area_by_path.update(zip(leaf.paths, leaf.areas, strict=True))
        areas = [
            area_by_path[self.dataset.get_data_info(index)["img_path"]]
            for index in range(len(self.dataset))
        ]
        weights = torch.tensor(areas, dtype=torch.float64)
        generator = torch.Generator().manual_seed(self.seed)
        while True:
            indices = torch.multinomial(weights, 1024, replacement=True, generator=generator)
            yield from indices.tolist()
