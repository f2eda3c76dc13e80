"""Coding, assigning, sampling and suppressing boxes, in tensors whose shapes the host knows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.structures.bbox import bbox_overlaps, get_box_tensor
from torch import Tensor
from torchvision.ops import nms

from mmveca.heads.rcnn import device

IGNORED = -1  # in an assignment, where 0 is the background and i + 1 the image's object i
MAX_IOU_ELEMENTS = 2**22  # in one IoU matrix of the torch implementation
MAX_KERNEL_NMS_BOXES = 8192  # a longer row does not fit into the registers of one program
MAX_LOG_SCALE = math.log(1000 / 16)  # `DeltaXYWHBBoxCoder.decode`'s `wh_ratio_clip`


class GroundTruth(NamedTuple):
    """A batch's objects, padded to the largest count `M` in one image, and at least to 1."""

    boxes: Tensor  # [B, M, 4]
    labels: Tensor  # [B, M]
    indices: Tensor  # [B, M], among all objects of the batch; -1 for padding
    counts: Tensor  # [B]


class Samples(NamedTuple):
    """The `S` sampled boxes of each image: positives, then negatives, then padding."""

    indices: Tensor  # [B, S], among the candidate boxes
    gt_indices: Tensor  # [B, S], among the image's objects; 0 unless positive
    is_positive: Tensor
    is_sampled: Tensor


def pad_ground_truth(instances: Sequence[Any]) -> GroundTruth:
    """Stack the `gt_instances` of a batch."""
    boxes = [get_box_tensor(objects.bboxes) for objects in instances]
    labels = [objects.labels for objects in instances]
    counts = np.array([len(image_labels) for image_labels in labels])
    is_object = np.arange(max(counts.max(), 1)) < counts[:, None]
    host_indices = np.where(is_object, is_object.cumsum().reshape(is_object.shape) - 1, -1)
    indices = device.copy_to_device(host_indices, boxes[0].device, torch.long)
    return GroundTruth(
        boxes=torch.cat([*boxes, boxes[0].new_zeros(1, 4)]).float()[indices],
        labels=torch.cat([*labels, labels[0].new_zeros(1)])[indices],
        indices=indices,
        counts=device.copy_to_device(counts, indices.device, torch.long),
    )


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Select `[B, S]` indices from `[B, N, 4]` boxes."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def make_rois(boxes: Tensor) -> Tensor:
    """Convert `[B, N, 4]` boxes to `[B * N, 5]` RoIs, which start with their image's index."""
    images = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    return torch.cat((images[:, None, None].expand(-1, boxes.shape[1], 1), boxes), 2).flatten(0, 1)


def get_delta_statistics(coder: Any, target: torch.device) -> Tensor:
    """Return `[2, 4]`: the means and standard deviations of a `DeltaXYWHBBoxCoder`."""
    return device.copy_to_device([coder.means, coder.stds], target, torch.float32)


def _split_boxes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centres and the sizes."""
    starts, ends = boxes.chunk(2, dim=-1)
    return (starts + ends) * 0.5, ends - starts


def encode_boxes(boxes: Tensor, gt_boxes: Tensor, statistics: Tensor) -> Tensor:
    """Compute `DeltaXYWHBBoxCoder.encode`, which itself synchronises to copy `statistics`."""
    centres, sizes = _split_boxes(boxes)
    gt_centres, gt_sizes = _split_boxes(gt_boxes)
    deltas = torch.cat(((gt_centres - centres) / sizes, (gt_sizes / sizes).log()), dim=-1)
    return (deltas - statistics[0]) / statistics[1]


def decode_boxes(boxes: Tensor, deltas: Tensor, statistics: Tensor, limits: Tensor) -> Tensor:
    """Compute `DeltaXYWHBBoxCoder.decode` on `[B, G, N, 4]`, clipping to `[B, 4]` `limits`."""
    centres, sizes = _split_boxes(boxes)
    shifts, log_scales = (deltas * statistics[1] + statistics[0]).chunk(2, dim=-1)
    centres = centres + sizes * shifts
    radii = sizes * log_scales.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp() * 0.5
    decoded = torch.cat((centres - radii, centres + radii), dim=-1)
    return decoded.clamp(min=0).minimum(limits[:, None, None])


def assign_boxes(boxes: Tensor, is_valid: Tensor, truth: GroundTruth, assigner: Any) -> Tensor:
    """Return the `[B, N]` `gt_inds` of a `MaxIoUAssigner`, for `[B or 1, N, 4]` boxes.

    A box is `IGNORED` where `is_valid` is false. Memory does not grow with the number of objects.
    """
    min_iou = assigner.min_pos_iou if assigner.match_low_quality else math.inf
    thresholds = float(assigner.pos_iou_thr), float(assigner.neg_iou_thr), float(min_iou)
    if device.can_use_kernels(boxes):
        kernels = device.import_kernels()
        return kernels.assign_boxes(boxes, is_valid, truth.boxes, truth.counts, thresholds)
    boxes = boxes.expand(len(is_valid), -1, -1)
    rows = [
        _assign_image(boxes[image], is_valid[image], truth.boxes[image, :count], *thresholds)
        for image, count in enumerate(truth.counts.tolist())
    ]
    return torch.stack(rows).masked_fill(~is_valid, IGNORED)


def _assign_image(
    boxes: Tensor,
    is_valid: Tensor,
    gt_boxes: Tensor,
    positive_iou: float,
    negative_iou: float,
    min_positive_iou: float,
) -> Tensor:
    best_match = torch.zeros_like(is_valid, dtype=torch.int32)
    forced_match = torch.zeros_like(best_match)
    max_iou = torch.full_like(boxes[:, 0], -1)
    numbers = torch.arange(1, len(gt_boxes) + 1, dtype=torch.int32, device=boxes.device)
    chunk_size = max(MAX_IOU_ELEMENTS // len(boxes), 1)
    for start in range(0, len(gt_boxes), chunk_size):
        chunk = slice(start, start + chunk_size)
        iou = bbox_overlaps(gt_boxes[chunk], boxes).masked_fill_(~is_valid, -1)
        chunk_max, chunk_match = iou.max(dim=0)
        best_match = torch.where(chunk_max > max_iou, numbers[chunk][chunk_match], best_match)
        max_iou = max_iou.maximum(chunk_max)
        gt_max_iou = iou.amax(dim=1, keepdim=True)
        is_forced = (iou == gt_max_iou) & (gt_max_iou >= min_positive_iou)
        forced_match = forced_match.maximum((is_forced * numbers[chunk, None]).amax(dim=0))
    assigned = torch.where(max_iou < negative_iou, 0, IGNORED).int()
    assigned = torch.where(max_iou >= positive_iou, best_match, assigned)
    return torch.where(forced_match > 0, forced_match, assigned)


def sample_boxes(assigned: Tensor, sampler: Any) -> Samples:
    """Draw from the distribution of a `RandomSampler`, by taking the largest of random keys."""
    count = min(sampler.num, assigned.shape[1])
    keys = torch.rand(assigned.shape, device=assigned.device)
    is_candidate = torch.stack((assigned > 0, assigned == 0))
    top_keys, top_indices = torch.where(is_candidate, keys, -1).topk(count, dim=2)
    positive_count, negative_count = (top_keys >= 0).sum(dim=2, keepdim=True)
    positive_count = positive_count.clamp(max=int(sampler.num * sampler.pos_fraction))
    if sampler.neg_pos_ub >= 0:
        limit = positive_count.clamp(min=1).double() * sampler.neg_pos_ub
        negative_count = negative_count.minimum(limit.long())
    negative_ranks = torch.arange(count, device=assigned.device) - positive_count
    is_positive = negative_ranks < 0
    negatives = top_indices[1].gather(1, negative_ranks.clamp(min=0))
    indices = torch.where(is_positive, top_indices[0], negatives)
    gt_indices = (assigned.gather(1, indices).long() - 1) * is_positive
    return Samples(indices, gt_indices, is_positive, negative_ranks < negative_count)


def suppress_boxes(boxes: Tensor, is_valid: Tensor, iou_threshold: float, max_kept: int) -> Tensor:
    """Mark the first `max_kept` boxes that NMS keeps in each row of `[R, N, 4]`, best first."""
    if device.can_use_kernels(boxes) and boxes.shape[1] <= MAX_KERNEL_NMS_BOXES:
        return device.import_kernels().suppress_boxes(boxes, is_valid, iou_threshold, max_kept)
    is_kept = torch.zeros_like(is_valid)
    valid_first = is_valid.byte().argsort(dim=1, descending=True, stable=True)
    scores = -torch.arange(boxes.shape[1], dtype=boxes.dtype, device=boxes.device)
    for row, count in enumerate(is_valid.sum(dim=1).tolist()):
        indices = valid_first[row, :count]
        kept = nms(boxes[row, indices], scores[:count], iou_threshold)[:max_kept]
        is_kept[row].index_fill_(0, indices[kept], True)
    return is_kept


def select_boxes(
    boxes: Tensor, scores: Tensor, is_valid: Tensor, cfg: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Run NMS within each group, and keep the `cfg.max_per_img` best boxes of each image.

    Args:
        boxes: `[B, G, N, 4]`, with each of the `G` levels or classes in descending order of score.

    Returns:
        The boxes, their scores and their groups. Padding has an empty box and a score of -inf.
    """
    count = min(cfg.max_per_img, scores[0].numel())
    threshold = float(cfg.nms["iou_threshold"])
    is_kept = suppress_boxes(boxes.flatten(0, 1), is_valid.flatten(0, 1), threshold, count)
    kept_scores = torch.where(is_kept.view_as(scores), scores, -math.inf)
    top_scores, indices = kept_scores.flatten(1).topk(count, dim=1)
    top_boxes = gather_boxes(boxes.flatten(1, 2), indices)
    top_boxes = torch.where(top_scores[..., None] > -math.inf, top_boxes, 0)
    return top_boxes, top_scores, indices // scores.shape[2]
