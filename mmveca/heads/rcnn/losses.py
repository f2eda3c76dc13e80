"""mmdet's classification and regression losses, on samples that include padding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmveca.heads.rcnn.boxes import Samples


def compute_class_weights(samples: Samples, cfg: Any) -> Tensor:
    """Return 0 for padding, `cfg.pos_weight` for positives if that is above 0, and otherwise 1."""
    weights = samples.is_sampled.float()
    if cfg["pos_weight"] > 0:
        weights.masked_fill_(samples.is_positive, cfg["pos_weight"])
    return weights


def sum_class_losses(head: Any, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of `head.loss_cls` over the rows of `logits`."""
    losses = head.loss_cls(logits.float(), labels, reduction_override="none")
    return (losses.flatten() * weights).sum()


def sum_box_losses(head: Any, deltas: Tensor, targets: Tensor, is_positive: Tensor) -> Tensor:
    """Sum `head.loss_bbox` over the positives. The other rows of `targets` may be NaN."""
    weights = is_positive[:, None]
    targets = torch.where(weights, targets, 0)
    return (head.loss_bbox(deltas.float(), targets, reduction_override="none") * weights).sum()
