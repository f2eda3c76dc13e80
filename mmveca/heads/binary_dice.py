"""The Dice loss of a head with one output channel."""

from __future__ import annotations

from mmengine.registry import MODELS
from mmseg.models.losses import DiceLoss
from torch import Tensor

BACKGROUND_LOGIT = -1e4


@MODELS.register_module()
class BinaryDiceLoss(DiceLoss):
    """`DiceLoss` for one channel, where mmseg's one-hot encoding would select the background."""

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        *args: object,
        ignore_index: int = 255,
        **options: object,
    ) -> Tensor:
        target = target.view_as(pred)
        # Ignored pixels get a probability of 0, whether `pred` holds logits or probabilities.
        pred = pred.masked_fill(target == ignore_index, BACKGROUND_LOGIT * self.activate)
        return super().forward(pred, target == 1, *args, **options)
