"""Resampling masks from an image to a box, for training, and back, for prediction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import FCNMaskHead, _do_paste_mask
from torch import Tensor, nn
from torchvision.ops import roi_align

from mmveca.data.labels.cropped_masks import CroppedMasks
from mmveca.heads.rcnn import device
from mmveca.nn.runtime import disable_autocast

PASTING_METHOD = "_predict_by_feat_single"  # of `FCNMaskHead`


def compute_mask_targets(
    masks: Sequence[CroppedMasks], gt_indices: Tensor, boxes: Tensor, size: int
) -> Tensor:
    """Return `[N, size, size]`: the fraction of each bin of a box that its object covers.

    Args:
        masks: One for each image.
        gt_indices: Each box's object, among all objects of the batch.
    """
    if not any(map(len, masks)):
        return boxes.new_zeros(len(boxes), size, size)
    if device.can_use_kernels(boxes):
        packed = [device.copy_to_device(array, boxes.device) for array in _pack_masks(masks)]
        return device.import_kernels().compute_mask_targets(*packed, gt_indices, boxes, size)
    objects = [(image, index) for image in masks for index in range(len(image))]
    host_indices = gt_indices.cpu().numpy()
    host_boxes = boxes.cpu()
    targets = torch.zeros(len(boxes), size, size)
    for gt_index in np.unique(host_indices):
        image, index = objects[gt_index]
        rows = torch.from_numpy(np.flatnonzero(host_indices == gt_index))
        limits = torch.tensor([image.width, image.height] * 2)
        clipped = host_boxes[rows].clamp(min=0).minimum(limits)
        bitmap = torch.from_numpy(image.render_mask(index)).float()[None, None]
        with disable_autocast(bitmap.device):
            targets[rows] = roi_align(bitmap, [clipped], size, aligned=True)[:, 0]
    return targets.to(boxes.device)


def _pack_masks(masks: Sequence[CroppedMasks]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return all crops' pixels, all index maps, and a record of eight integers for each object."""
    pixels = [np.zeros(1, np.uint8)]  # so that the array is never empty
    index_maps = []
    records = []
    pixel_offset = 1
    map_offset = 0
    for image in masks:
        index_maps += [image.row_map, image.column_map]
        for crop, top, left in image.crops:
            pixels.append(crop.ravel())
            records.append(
                (pixel_offset, top, left, *crop.shape, map_offset, image.height, image.width)
            )
            pixel_offset += crop.size
        map_offset += image.height + image.width
    all_pixels = np.concatenate(pixels, dtype=np.uint8, casting="unsafe")
    return all_pixels, np.concatenate(index_maps), np.array(records, np.int64)


def paste_masks(
    probabilities: Tensor, boxes: Tensor, height: int, width: int, threshold: float
) -> Tensor:
    """Return `[N, height, width]` binary masks, computing only the pixels around each box."""
    masks = boxes.new_zeros(len(boxes), height, width, dtype=torch.bool)
    if device.can_use_kernels(boxes):
        device.import_kernels().paste_masks(probabilities, boxes, masks, threshold)
        return masks
    for mask, source, box in zip(masks, probabilities, boxes, strict=True):
        pixels, top, left = DeferredMask(source, box, height, width, threshold).paste()
        mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return masks


class DeferredMask(NamedTuple):
    """The mask head's `probabilities` for one `box` in an image of `height` x `width`."""

    probabilities: Tensor
    box: Tensor
    height: int
    width: int
    threshold: float

    def paste(self) -> tuple[Tensor, int, int]:
        """Return the binary mask of the pixels around the box, and its top and left."""
        pasted, (rows, columns) = _do_paste_mask(
            self.probabilities[None, None], self.box[None], self.height, self.width
        )
        return pasted[0] >= self.threshold, int(rows.start), int(columns.start)


def list_deferred_masks(
    probabilities: Tensor, boxes: Tensor, height: int, width: int, threshold: float
) -> list[DeferredMask]:
    """Take the arguments of `paste_masks`, and return masks that are pasted later, on the CPU."""
    pairs = zip(probabilities.cpu(), boxes.cpu(), strict=True)
    return [DeferredMask(source, box, height, width, threshold) for source, box in pairs]


@contextmanager
def defer_mask_pasting(detector: nn.Module) -> Iterator[None]:
    """Make an R-CNN's `masks` a list of `DeferredMask`, instead of an `[N, H, W]` tensor.

    A detector with a user's own class is left as it is, because that class may read `masks`.
    """
    roi_head = getattr(detector, "roi_head", nn.Identity())
    heads = [module for module in roi_head.modules() if isinstance(module, FCNMaskHead)]
    packages = {type(part).__module__.partition(".")[0] for part in (detector, roi_head, *heads)}
    if not packages <= {"mmdet", "mmveca"}:
        heads = []
    for head in heads:
        setattr(head, PASTING_METHOD, partial(_predict_deferred_masks, head))
    try:
        yield
    finally:
        for head in heads:
            delattr(head, PASTING_METHOD)


def is_pasting_deferred(head: FCNMaskHead) -> bool:
    """Return whether `defer_mask_pasting` applies to `head`."""
    return PASTING_METHOD in vars(head)


def _predict_deferred_masks(
    head: FCNMaskHead,
    mask_preds: Tensor,
    bboxes: Tensor,
    labels: Tensor,
    img_meta: dict[str, Any],
    rcnn_test_cfg: Any,
    rescale: bool,
    activate_map: bool,
) -> list[DeferredMask]:
    """Replace `PASTING_METHOD`, which also rescales `bboxes` in place. `test_step` rescales."""
    assert rescale
    bboxes /= bboxes.new_tensor(img_meta["scale_factor"]).repeat(2)
    probabilities = torch.as_tensor(mask_preds) if activate_map else mask_preds.sigmoid()
    channels = torch.zeros_like(labels) if head.class_agnostic else labels
    probabilities = probabilities[range(len(labels)), channels.to(probabilities.device)]
    height, width = map(int, img_meta["ori_shape"][:2])
    return list_deferred_masks(probabilities, bboxes, height, width, rcnn_test_cfg.mask_thr_binary)
