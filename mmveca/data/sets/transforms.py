"""Pipeline transforms. Those that read files take their options from the sample."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from mmengine.registry import TRANSFORMS

from mmveca.config_tree import Options, Sample
from mmveca.data.labels.colors import IGNORE_INDEX
from mmveca.data.labels.masks import LabelTable
from mmveca.data.labels.opening import open_labels
from mmveca.data.pixels.decoding import UPRIGHT_ORIENTATION
from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.raster import ImageGeometry, Window
from mmveca.data.pixels.reading_options import RGB_KEYS, ReadingOptions
from mmveca.data.pixels.rgb import load_rgb_image
from mmveca.errors import DataError, OptionError

MAX_WINDOW_ATTEMPTS = 10  # to find a window in which most pixels have data


@TRANSFORMS.register_module()
class LoadPath:
    """A placeholder that returns the sample unchanged.

    For an array, the toolboxes' inference functions replace a pipeline's first transform.
    """

    def __call__(self, results: Sample) -> Sample:
        return results


@TRANSFORMS.register_module()
class LoadPhoto:
    """Loads a whole image as `[H, W, 3]` BGR, as `LoadImageFromFile` does for a clean file.

    It also applies the sample's `reading` options, and raises a `DataError` that names a bad file.

    Args:
        to_float32: Give float32 values instead of uint8.
        reading: The options for a sample that sets none, such as one that comes from a toolbox's
            inference API and not from a dataset.
    """

    def __init__(self, to_float32: bool = False, reading: Options | None = None) -> None:
        self.default_reading = ReadingOptions.from_config(reading or {})
        self.dtype = np.float32 if to_float32 else np.uint8

    def __call__(self, results: Sample) -> Sample:
        if "img" in results and not results.get("img_path"):
            return results
        reading = results.get("reading")
        if reading is None or not reading.to_dict(RGB_KEYS):
            reading = self.default_reading
        rgb, has_data, geometry = load_rgb_image(results["img_path"], reading.rgb_format)
        shape = rgb.shape[:2]
        check_annotated_size(results, geometry)
        bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR).astype(self.dtype, copy=False)
        results.update(
            img=bgr, img_shape=shape, ori_shape=shape, exif_orientation=geometry.orientation
        )
        return dict(results, geometry=geometry, has_data=has_data)


def check_annotated_size(sample: Sample, geometry: ImageGeometry) -> None:
    """Raise `DataError` if the sample's annotations declare another size than its image has."""
    actual_size = (geometry.height, geometry.width)
    if "height" not in sample or (sample["height"], sample["width"]) == actual_size:
        return
    size = f"{geometry.width} x {geometry.height}"
    if geometry.orientation != UPRIGHT_ORIENTATION:
        size += " once its EXIF rotation is applied"
    raise DataError(
        f"{sample['img_path']} is {size}, but its annotations say {sample['width']} x "
        f"{sample['height']}. Save the image as it was annotated, with no EXIF rotation."
    )


@TRANSFORMS.register_module()
class LoadMask:
    """Loads `[H, W]` labels, as mmseg's `LoadAnnotations` does for a clean file.

    It decodes a mask or polygons with the sample's `label_table`, which `CheckedSegDataset` sets.
    A sample without a `seg_map_path` is returned unchanged.

    Args:
        reduce_zero_label: If given, it must equal the dataset's, which is the one that applies.
    """

    def __init__(self, reduce_zero_label: bool | None = None) -> None:
        self.reduce_zero_label = reduce_zero_label

    def __call__(self, results: Sample) -> Sample:
        if not results.get("seg_map_path"):
            return results
        if "label_table" not in results:
            raise OptionError(
                "LoadMask works only in a CheckedSegDataset. With another dataset, use "
                "dict(type='LoadAnnotations')."
            )
        table = results["label_table"]
        height, width = results["ori_shape"]
        geometry = results.get("geometry") or ImageGeometry(results["img_path"], height, width, {})
        with open_labels(results["seg_map_path"], geometry, table) as label_reader:
            values, _ = label_reader.read_stored_values(Window(0, 0, height, width))
        labels = table.map_values_to_labels(values, results.get("label_map"))
        has_data = results.pop("has_data", None)
        if has_data is not None:
            labels[~has_data] = IGNORE_INDEX
        results["gt_seg_map"] = labels
        results["seg_fields"].append("gt_seg_map")
        return results


@dataclass
class RasterSample:
    """The data sample of `PackScene`: the paths from which a model reads windows.

    Attributes:
        label_table: Decodes `seg_map_path`. It is None unless a segmentation dataset gave it.
        split_cells: A detection dataset's `ground` option.
        pixels: An `[H, W, bands]` array, for a sample that has no file.
    """

    img_path: str
    seg_map_path: Any
    img_id: int | str | None
    label_map: dict[int, int] | None
    label_table: LabelTable | None
    split_cells: Options | None = None
    pixels: Any = None


@TRANSFORMS.register_module()
class PackScene:
    """The whole test pipeline at native resolution. It packs the paths, and reads no file."""

    def __call__(self, results: Sample) -> Sample:
        sample = RasterSample(
            img_path=results.get("img_path") or "",
            seg_map_path=results.get("seg_map_path"),
            img_id=results.get("img_id"),
            label_map=results.get("label_map"),
            label_table=results.get("label_table"),
            split_cells=results.get("split_cells"),
        )
        if not sample.img_path:
            sample.pixels = results["img"]
            # The toolboxes pass 8-bit color images in BGR order.
            if sample.pixels.dtype == np.uint8 and sample.pixels.shape[2:] == (3,):
                sample.pixels = sample.pixels[..., ::-1]
        return dict(inputs=0, data_samples=sample)


@TRANSFORMS.register_module()
class LoadWindow:
    """Loads a random square of an image of any size, at native resolution, as 8-bit BGR.

    Args:
        crop_size: The square's side in pixels. A smaller image is padded by reflection.
        fixed: Load the same square of an image every time, as validation needs.
    """

    def __init__(self, crop_size: int, fixed: bool = False) -> None:
        self.crop_size = crop_size
        self.fixed = fixed

    def __call__(self, results: Sample) -> Sample:
        rgb_format = results.get("reading", ReadingOptions()).rgb_format
        generator: Any = np.random.RandomState(0) if self.fixed else np.random
        with open_image(results["img_path"], pages=rgb_format.pages) as raster:
            reader = rgb_format.create_reader(raster)
            max_offsets = np.subtract(raster.size, self.crop_size).clip(0)
            for _ in range(MAX_WINDOW_ATTEMPTS):
                top, left = generator.randint(max_offsets + 1).tolist()
                window = raster.window(top, left, self.crop_size, self.crop_size)
                bgr, has_data = reader.read(window)
                if has_data.mean() > 0.5:
                    break
        padding = [(0, self.crop_size - length) for length in bgr.shape[:2]]
        bgr = np.pad(bgr, [*padding, (0, 0)], "symmetric")
        return dict(results, img=bgr, img_shape=bgr.shape[:2], ori_shape=bgr.shape[:2])


@TRANSFORMS.register_module()
class RandomTurn:
    """Rotates by a random multiple of 90 degrees, and flips horizontally with probability 0.5.

    It records `(rotation count, column step)` in the sample's `turn`. A step of -1 is a flip.

    Args:
        upright: Only flip, for images whose meaning a rotation would change.
    """

    def __init__(self, upright: bool = False) -> None:
        self.upright = upright

    def __call__(self, results: Sample) -> Sample:
        rotation_count = 0 if self.upright else np.random.randint(4)
        column_step = np.random.choice((1, -1))
        for key in ("img", *results.get("seg_fields", ())):
            results[key] = np.rot90(results[key], rotation_count)[:, ::column_step].copy()
        shape = results["img"].shape[:2]
        return dict(results, img_shape=shape, turn=(rotation_count, column_step))


@TRANSFORMS.register_module()
class JitterBands:
    """Scales the contrast and the brightness of all bands by the same random factors.

    Args:
        contrast: The contrast's factor is uniform in `1 - contrast` to `1 + contrast`.
        brightness: The same range for the factor of each band's mean.
    """

    def __init__(self, contrast: float = 0.15, brightness: float = 0.1) -> None:
        self.max_changes = np.array([contrast, brightness])

    def __call__(self, results: Sample) -> Sample:
        factors = np.random.uniform(1 - self.max_changes, 1 + self.max_changes)
        contrast, brightness = factors.tolist()
        pixels = results["img"].astype(np.float32)
        mean = pixels.reshape(-1, pixels.shape[2]).mean(axis=0)
        return dict(results, img=pixels * contrast + mean * (brightness - contrast))


@TRANSFORMS.register_module()
class NYUFrame:
    """Crops the blank border off an NYUv2 training image, and jitters its brightness."""

    # The start and the end of the valid rows and columns, as fractions of the image's size.
    VALID_RANGES = ((45 / 480, 472 / 480), (43 / 640, 608 / 640))

    def __call__(self, results: Sample) -> Sample:
        corners = np.rint(np.transpose(self.VALID_RANGES) * results["img"].shape[:2]).astype(int)
        (top, left), (bottom, right) = corners
        for key in ("img", *results["seg_fields"]):
            results[key] = results[key][top:bottom, left:right]
        jittered = results["img"] * np.random.uniform(0.75, 1.25)
        results.update(img=jittered.clip(0, 255).astype(np.uint8), img_shape=jittered.shape[:2])
        return results
