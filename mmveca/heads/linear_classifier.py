"""The classification head of `mmveca fit`."""

from __future__ import annotations

from collections.abc import Sequence

from mmengine.registry import MODELS
from mmpretrain.models import LinearClsHead
from torch import Tensor, nn


@MODELS.register_module()
class StandardizedLinearHead(LinearClsHead):
    """BatchNorm without affine parameters, followed by `LinearClsHead`, with the same options.

    Similar images have features with a large common mean and a small variance. Standardizing them
    lets one learning rate suit any dataset.
    """

    def __init__(self, num_classes: int, in_channels: int, **options: object) -> None:
        super().__init__(num_classes, in_channels, **options)
        self.norm = nn.BatchNorm1d(in_channels, affine=False)

    def pre_logits(self, feats: Sequence[Tensor]) -> Tensor:
        return self.norm(feats[-1].float())
