"""Replacements for two mmdet transforms, which avoid full-size masks and slow copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs
from mmengine.registry import TRANSFORMS

from mmveca.config_tree import Sample
from mmveca.data.labels.cropped_masks import Crop, CroppedMasks, decode_crop
from mmveca.data.labels.rle import encode_segmentation
from mmveca.errors import DataError


@TRANSFORMS.register_module()
class LoadCroppedAnnotations(LoadAnnotations):
    """A `LoadAnnotations` that returns its bitmaps as `CroppedMasks`."""

    def _load_masks(self, results: Sample) -> None:
        if not self.poly2mask:
            super()._load_masks(results)
            return
        crops = [
            decode_annotation(mask, results["ori_shape"], results.get("img_path"))
            for mask in self._process_masks(results)
        ]
        results["gt_masks"] = CroppedMasks.from_crops(crops, *results["ori_shape"])


def decode_annotation(annotation: Any, image_size: Sequence[int], image_path: str | None) -> Crop:
    """Decode one object's polygons or RLE."""
    height, width = image_size
    rle = encode_segmentation(annotation, height, width)
    if list(rle["size"]) != [height, width]:
        raise DataError(
            f"A mask of {image_path} has size={rle['size']}, but the image's "
            f"height and width are {[height, width]}. Export the masks at the image's size."
        )
    return decode_crop(rle)


@TRANSFORMS.register_module()
class FastPackDetInputs(PackDetInputs):
    """A `PackDetInputs` that transposes an 8-bit color image with OpenCV, which is faster."""

    def transform(self, results: Sample) -> Sample:
        image = results.get("img")
        if image is None or image.shape[2:] != (3,) or image.dtype != np.uint8:
            return super().transform(results)
        if image.strides[1] < 0:  # a flipped view, which NumPy would copy one pixel at a time
            image = cv2.flip(image[:, ::-1], 1)
        planes = np.empty((3, *image.shape[:2]), np.uint8)
        cv2.split(image, list(planes))
        return super().transform({**results, "img": planes.transpose(1, 2, 0)})
