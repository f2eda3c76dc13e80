"""The linear probes for semantic segmentation and for depth estimation."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from mmveca import training_state
from mmveca.nn.runtime import disable_autocast

MIN_BIN_WEIGHT = 0.1
MEAN_ERROR_WEIGHT = 0.15  # of the squared mean log error, relative to the errors' variance
WARMUP_STEPS = 100  # in which the loss has no variance term


@MODELS.register_module()
class LinearProbeHead(BaseDecodeHead):
    """Channel dropout, BatchNorm and a 1 x 1 convolution, as in DINOv3's protocol."""

    def __init__(self, in_channels: int, **options: object) -> None:
        super().__init__(in_channels, channels=in_channels, **options)
        self.norm = nn.SyncBatchNorm(in_channels)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        features = self._transform_inputs(inputs)
        if self.dropout is not None:
            features = self.dropout(features)
        return self.conv_seg(self.norm(features))


@MODELS.register_module()
class LinearDepthHead(LinearProbeHead):
    """A probe that predicts a weighted mean of depth bins, with a scale-invariant log loss.

    Args:
        bins: The number of evenly spaced depths.
        span: The minimum and maximum depth in meters. Labels outside it are ignored.
    """

    def __init__(
        self,
        in_channels: int,
        bins: int = 256,
        span: Sequence[float] = (1e-3, 10),
        **options: object,
    ) -> None:
        super().__init__(in_channels, num_classes=bins, dropout_ratio=0, **options)
        self.num_classes = 1
        self.out_channels = 1
        self.span = span
        depths = torch.linspace(span[0], span[1], bins)[:, None, None]
        self.register_buffer("depths", depths, persistent=False)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Predict `[B, 1, h, w]` depths in meters."""
        weights = super().forward(inputs).float().relu() + MIN_BIN_WEIGHT
        with disable_autocast(weights.device):
            return (weights * self.depths).sum(1, keepdim=True) / weights.sum(1, keepdim=True)

    def loss_by_feat(self, depth: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        """Compute the scale-invariant log loss over the pixels with a valid depth label."""
        target = torch.stack([sample.gt_depth_map.data for sample in samples])
        depth = F.interpolate(depth, target.shape[2:], mode="bilinear")
        is_valid = (target > self.span[0]) & (target <= self.span[1])
        errors = depth[is_valid].log() - target[is_valid].log()
        valid_count = max(len(errors), 1)  # A batch may have no valid pixel.
        mean_error = errors.sum() / valid_count
        loss = MEAN_ERROR_WEIGHT * mean_error**2
        if not _is_in_warmup():
            loss = loss + (errors - mean_error).square().sum() / valid_count
        return dict(loss_depth=(loss + 1e-12).sqrt())


def _is_in_warmup() -> bool:
    seed_and_step = training_state.get_seed_and_step()
    if seed_and_step is None:
        return False
    _, step = seed_and_step
    return step < WARMUP_STEPS
