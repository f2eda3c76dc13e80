"""Segmentation losses that mmseg lacks, or computes incorrectly."""

from __future__ import annotations

from collections.abc import Sequence, Sized

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmveca.errors import OptionError


def check_class_weight(class_weight: Sized, class_count: int) -> None:
    """Raise `OptionError` unless `class_weight` has one value for each class."""
    if len(class_weight) != class_count:
        raise OptionError(
            f"class_weight has {len(class_weight)} values for {class_count} classes. Set "
            f"class_weight to {class_count} values."
        )


@MODELS.register_module()
class WeightedCrossEntropy(nn.Module):
    """Cross-entropy with a weight for each class, for a segmentation head's `loss_decode`.

    mmseg 1.2.2's own `class_weight` fails on any mask with an ignored pixel.
    """

    loss_name = "loss_ce"
    use_sigmoid = False
    class_weight: Tensor

    def __init__(self, class_weight: Sequence[float], loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight
        self.register_buffer("class_weight", torch.tensor(class_weight).float(), persistent=False)

    def forward(
        self, logits: Tensor, labels: Tensor, weight: Tensor | None = None, ignore_index: int = 255
    ) -> Tensor:
        """Compute the loss of `[B, C, H, W]` logits. `labels` and `weight` are `[B, H, W]`."""
        check_class_weight(self.class_weight, logits.shape[1])
        is_labeled = labels != ignore_index
        pixel_weights = self.class_weight[labels * is_labeled] * is_labeled
        if weight is not None:
            pixel_weights = pixel_weights * weight
        losses = F.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none")
        total_weight = pixel_weights.sum().clamp(min=1e-6)
        return self.loss_weight * (losses * pixel_weights).sum() / total_weight


@MODELS.register_module()
class BatchDiceLoss(nn.Module):
    """One minus the mean of the classes' Dice scores over the whole batch, as in nnU-Net.

    mmseg's `DiceLoss` pools all classes in each image, so a rare class has almost no effect on it.
    """

    loss_name = "loss_dice"
    use_sigmoid = False

    def __init__(self, loss_weight: float = 1.0, smooth: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight
        self.smooth = smooth

    def forward(
        self, logits: Tensor, labels: Tensor, weight: Tensor | None = None, ignore_index: int = 255
    ) -> Tensor:
        """Compute the loss of `[B, C, H, W]` logits. `labels` and `weight` are `[B, H, W]`."""
        pixel_weights = (labels != ignore_index)[:, None].float()
        if weight is not None:
            pixel_weights = pixel_weights * weight[:, None]
        probabilities = logits.float().softmax(dim=1) * pixel_weights
        class_indices = torch.arange(logits.shape[1], device=logits.device)
        one_hot = labels[:, None] == class_indices[:, None, None]
        # `sum` adds pairwise. `index_add` would accumulate rounding errors over millions of pixels.
        intersections = (probabilities * one_hot).sum(dim=(0, 2, 3))
        total_areas = (probabilities + one_hot * pixel_weights).sum(dim=(0, 2, 3))
        dice = (2 * intersections + self.smooth) / (total_areas + self.smooth)
        return self.loss_weight * (1 - dice).mean()
