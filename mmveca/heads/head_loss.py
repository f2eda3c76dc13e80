"""A segmentation head's `loss`, computed by `upsampled_loss.py` if that gives mmseg's result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.losses import CrossEntropyLoss
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from mmveca.heads.losses import WeightedCrossEntropy, check_class_weight
from mmveca.heads.upsampled_loss import LossOptions, compute_upsampled_loss
from mmveca.nn.runtime import UnmodifiedCheck, cache_by_shape

EPSILON = torch.finfo(torch.float32).eps  # mmseg adds it to each denominator
_is_unmodified_loss = UnmodifiedCheck(CrossEntropyLoss, WeightedCrossEntropy)


def can_fuse_loss(head: Any) -> bool:
    """Return whether the head's loss is one softmax cross-entropy, computed as mmseg does."""
    for method_name in ("loss", "loss_by_feat", "_stack_batch_gt"):
        if getattr(type(head), method_name, None) is not getattr(BaseDecodeHead, method_name):
            return False
    loss = _get_loss_module(head)
    return (
        head.sampler is None
        and _is_unmodified_loss(loss)
        and not (loss.use_sigmoid or getattr(loss, "use_mask", False))
        and getattr(loss, "reduction", "mean") == "mean"
    )


def compute_head_loss(
    head: Any, features: Sequence[Tensor], samples: list[SegDataSample], train_cfg: Any
) -> dict[str, Tensor]:
    """Compute `head.loss(features, samples, train_cfg)`, with the fused loss if it applies."""
    if not can_fuse_loss(head):
        return head.loss(features, samples, train_cfg)
    logits = head.forward(features)
    labels = head._stack_batch_gt(samples).squeeze(1)
    loss = _get_loss_module(head)
    class_weight = _get_class_weight(loss, logits)
    options = LossOptions(class_weight, head.ignore_index, head.align_corners)
    loss_sum, correct_count = compute_upsampled_loss(logits, labels, options)

    is_labeled = labels != head.ignore_index
    labeled_count = is_labeled.sum()
    averages_labeled_only = getattr(loss, "avg_non_ignore", True)
    if class_weight is not None:
        # mmseg fails on an ignored label that is not a class index. Here its weight is zero.
        has_weight = is_labeled if averages_labeled_only else labels < len(class_weight)
        denominator = (class_weight[labels * has_weight] * has_weight).sum()
    elif averages_labeled_only:
        denominator = labeled_count
    else:
        denominator = labels.numel()
    return {
        loss.loss_name: loss.loss_weight * loss_sum / (denominator + EPSILON),
        "acc_seg": 100 * (correct_count + EPSILON) / (labeled_count + EPSILON),
    }


def _get_loss_module(head: BaseDecodeHead) -> Any:
    losses = head.loss_decode
    if isinstance(losses, nn.ModuleList) and len(losses) == 1:
        return losses[0]
    return losses


def _get_class_weight(loss: Any, logits: Tensor) -> Tensor | None:
    class_weight = loss.class_weight
    if class_weight is None:
        return None
    check_class_weight(class_weight, logits.shape[1])
    if isinstance(class_weight, Tensor):
        return class_weight
    return _copy_to_device(tuple(class_weight), logits)


@cache_by_shape
def _copy_to_device(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Copy `values` once, since each copy from the host synchronizes with the device."""
    return torch.tensor(values, dtype=torch.float32, device=like.device)
