"""Running a detector so that each object's mask takes only the memory of its box."""

from __future__ import annotations

import cv2
import numpy as np
from mmengine.hooks.hook import DATA_BATCH
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import Tensor

from mmveca.errors import OptionError
from mmveca.inference.instance_merging import DetectedInstance


def run_detector(model: BaseModel, batch: DATA_BATCH) -> list[BaseDataElement]:
    """Run the model's `test_step`, and return outputs that only `extract_instances` can read."""
    from mmveca.heads.rcnn.masks import defer_mask_pasting

    with defer_mask_pasting(model):
        return type(model).test_step(model, batch)


def predicts_masks(model: BaseModel) -> bool:
    """Return whether a detector has a mask branch. mmdet's `with_mask` misses two kinds."""
    has_mask_loss = hasattr(getattr(model, "bbox_head", None), "loss_mask")  # as in RTMDet-Ins
    return has_mask_loss or hasattr(model, "panoptic_head") or getattr(model, "with_mask", False)


def extract_instances(
    output: BaseDataElement, min_score: float, offset: tuple[int, int] = (0, 0)
) -> list[DetectedInstance]:
    """Return the objects with at least `min_score`, by decreasing score, with box-sized masks.

    Args:
        output: One output of `run_detector`, or of a plain `test_step`.
        offset: The (x, y) that is added to all coordinates.
    """
    if "pred_instances" not in output:
        raise OptionError("This model gives no instances. Set model.test_cfg.instance_on=True.")
    detections = output.pred_instances
    scores = detections.scores.float().cpu().numpy()
    boxes = detections.bboxes.float().cpu().numpy()
    labels = detections.labels.tolist()
    order = np.argsort(-scores, kind="stable")
    instances = []
    for index in order[scores[order] >= min_score].tolist():
        instance = DetectedInstance(boxes[index], float(scores[index]), labels[index])
        if "masks" in detections:
            mask = detections.masks[index]
            pixels, top, left = (mask, 0, 0) if isinstance(mask, Tensor) else mask.paste()
            _set_cropped_mask(instance, pixels.bool().cpu().numpy(), left, top)
        if any(offset):
            instance.box = instance.box + np.tile(offset, 2)
            instance.origin = (instance.origin[0] + offset[0], instance.origin[1] + offset[1])
        instances.append(instance)
    return instances


def _set_cropped_mask(instance: DetectedInstance, pixels: np.ndarray, left: int, top: int) -> None:
    """Keep the part of `pixels`, at `left, top`, that holds the box and all of the foreground."""
    origin = np.array([left, top])
    x, y, width, height = cv2.boundingRect(pixels.view(np.uint8)) if pixels.size else (0, 0, 0, 0)
    foreground_box = np.tile(origin, 2) + np.array([x, y, x + width, y + height])
    if not instance.box.any():  # SOLO predicts no boxes
        instance.box = foreground_box.astype(np.float32)
    corners = instance.box.reshape(2, 2)
    if width:
        corners = np.concatenate((corners, foreground_box.reshape(2, 2)))
    start = (np.floor(corners.min(axis=0)).astype(int) - origin).clip(0, pixels.shape[::-1])
    stop = (np.ceil(corners.max(axis=0)).astype(int) - origin).clip(0)
    instance.mask = pixels[start[1] : stop[1], start[0] : stop[0]].copy()
    instance.origin = (left + int(start[0]), top + int(start[1]))
