"""Run-length encoding of masks in COCO's format, with work proportional to each object's box."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Rle = dict[str, Any]  # `size` as [height, width], and `counts` as a compressed string


def encode_crop(crop: np.ndarray, origin: Sequence[int], height: int, width: int) -> Rle:
    """Encode a `height` x `width` mask that is empty except for `crop`, at `origin` as (x, y)."""
    from pycocotools.mask import frPyObjects

    padded = np.zeros((crop.shape[1], crop.shape[0] + 2), bool)  # column-major, like the format
    padded[:, 1:-1] = crop.T
    columns, rows = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), len(crop) + 1)
    offsets = (columns + origin[0]) * height + rows + origin[1]
    # A run that continues into the next column ends and starts at one offset. Drop both.
    repeat_indices = np.flatnonzero(offsets[1:] == offsets[:-1])
    offsets = np.delete(offsets, np.concatenate((repeat_indices, repeat_indices + 1)))
    boundaries = np.concatenate(([0], offsets[offsets < height * width], [height * width]))
    counts = np.diff(boundaries).tolist()
    encoded = frPyObjects(dict(size=[height, width], counts=counts), height, width)
    return dict(size=encoded["size"], counts=encoded["counts"].decode())


def encode_segmentation(segmentation: Rle | list[list[float]], height: int, width: int) -> Rle:
    """Return a COCO annotation's `segmentation` as an RLE, by rasterizing it if it is polygons."""
    from pycocotools.mask import frPyObjects, merge

    if isinstance(segmentation, dict):
        return segmentation
    encoded = merge(frPyObjects(segmentation, height, width))
    return dict(size=encoded["size"], counts=encoded["counts"].decode())


def encode_masks(masks: Tensor) -> list[Rle]:
    """Encode `[N, H, W]` masks. Only the pixels within each one's box leave their device."""
    if len(masks) == 0:
        return []
    height, width = masks.shape[1:]
    masks = masks.bool()
    values = masks.view(torch.uint8)  # `amax` on bytes is vectorized, and `any` is not
    row_slices = map(_find_nonzero_slice, values.amax(2).cpu().numpy())
    column_slices = map(_find_nonzero_slice, values.amax(1).cpu().numpy())
    boxes = list(zip(row_slices, column_slices, strict=True))
    crops = [mask[box] for mask, box in zip(masks, boxes, strict=True)]
    pixels = torch.cat([crop.flatten() for crop in crops]).cpu()
    flat_crops = pixels.split([crop.numel() for crop in crops])
    encodings = []
    for flat_crop, crop, (rows, columns) in zip(flat_crops, crops, boxes, strict=True):
        origin = (columns.start, rows.start)
        encodings.append(encode_crop(flat_crop.view(crop.shape).numpy(), origin, height, width))
    return encodings


def _find_nonzero_slice(values: np.ndarray) -> slice:
    """Return the shortest slice that contains all nonzero entries of the 1D array `values`."""
    indices = np.flatnonzero(values)
    if len(indices) == 0:
        return slice(0, 0)
    return slice(int(indices[0]), int(indices[-1]) + 1)
