"""The detector that `fit` trains: Mask R-CNN with a detail path, for any number of bands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmengine.registry import MODELS
from torch import Tensor

from mmveca.arithmetic import round_up_size
from mmveca.config_tree import Options
from mmveca.heads.detail import FeatureLoader, build_detail_path
from mmveca.heads.mask_rcnn import BatchedMaskRCNN
from mmveca.inference.options import SlidingWindowOptions


@MODELS.register_module()
class MultibandDetPreprocessor(DetDataPreprocessor):
    """A `DetDataPreprocessor` whose `mean` and `std` may have any length."""

    def __init__(
        self, mean: Sequence[float] | None, std: Sequence[float] | None, **options: Any
    ) -> None:
        super().__init__(mean=[0.0], std=[1.0], **options)
        if mean is not None:
            self.mean = torch.tensor(mean).view(-1, 1, 1)
            self.std = torch.tensor(std).view(-1, 1, 1)


class PaddedWindowsMixin:
    """Describes the padding of a detector to the code that caches and times its windows."""

    data_preprocessor: Any

    def get_padded_size(self, size: Sequence[int], options: SlidingWindowOptions) -> Sequence[int]:
        """Return the height and width to which prediction pads a window of `size`."""
        return round_up_size(size, self.data_preprocessor.pad_size_divisor)


@MODELS.register_module()
class DetailMaskRCNN(PaddedWindowsMixin, BatchedMaskRCNN):
    """A `BatchedMaskRCNN` whose neck also receives the feature maps of a second encoder.

    Args:
        detail: That encoder, such as `DetailPath`. Its feature maps follow the backbone's.

    Attributes:
        load_cached_features: If set, training calls it instead of running the backbone.
    """

    load_cached_features: FeatureLoader | None = None

    def __init__(self, detail: Options, **options: object) -> None:
        super().__init__(**options)
        self.detail: Any = build_detail_path(self, detail)
        self._batch_features: tuple[Tensor, ...] | None = None

    @property
    def feature_stride(self) -> int:
        """The distance between neighboring features of the backbone, in the input's pixels."""
        return self.backbone.patch_size

    def extract_backbone_features(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return self.backbone(inputs)

    def extract_feat(self, batch_inputs: Tensor) -> Sequence[Tensor]:
        features = self._batch_features or self.extract_backbone_features(batch_inputs)
        feature_maps = self.neck((*features, *self.detail(batch_inputs)))
        return [level.contiguous() for level in feature_maps]  # mmcv's compiled ops need NCHW

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[Any]) -> dict[str, Tensor]:
        # mmdet calls `extract_feat` without the samples, which locate the cached features.
        if self.load_cached_features:
            padded_size = batch_inputs.shape[2:]
            self._batch_features = self.load_cached_features(batch_data_samples, padded_size)
        try:
            return super().loss(batch_inputs, batch_data_samples)
        finally:
            self._batch_features = None
