"""Mask R-CNN, with mmdet's parameters and results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import MaskRCNN
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmveca.console import warn_once
from mmveca.data.labels.cropped_masks import CroppedMasks
from mmveca.heads.pyramid import SimplePyramid
from mmveca.heads.rcnn import settings
from mmveca.heads.rcnn.boxes import pad_ground_truth
from mmveca.heads.rcnn.device import copy_to_device
from mmveca.heads.rcnn.pooling import RoIPooler
from mmveca.nn import VECANetwork
from mmveca.nn.runtime import is_experimental_enabled
from mmveca.wrappers import get_backbone, has_user_hooks, keep_boxes_in_float32


@MODELS.register_module()
class Float32BoxMaskRCNN(MaskRCNN):
    """mmdet's Mask R-CNN, with the same options and weights, and boxes in fp32 under autocast."""

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        keep_boxes_in_float32(self)


@MODELS.register_module()
class BatchedMaskRCNN(Float32BoxMaskRCNN):
    """Computes mmdet's losses and predictions for all images and levels at once.

    It needs a `FastRPNHead` and a `BatchedRoIHead`, whose mask branch is optional. With a setting
    that `rcnn/settings.py` does not accept, it logs the name and runs mmdet's implementation.
    """

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        if self._has_simple_pyramid() and isinstance(get_backbone(self), VECANetwork):
            get_backbone(self).channels_last = True  # the layout of the tokens and of the pyramid

    def get_compile_targets(self) -> list[tuple[nn.Module, str]]:
        """Return the methods after the backbone that `torch.compile` traces as one graph each."""
        if settings.find_unsupported_setting(settings.check_training(self)):
            return []
        targets = [
            (self.rpn_head, "score_anchors"),
            (self.rpn_head, "compute_patch_losses"),
            (self.roi_head, "compute_box_losses"),
        ]
        if self.roi_head.with_mask:
            targets.append((self.roi_head, "compute_mask_loss"))
        if self._has_simple_pyramid():
            targets.insert(0, (self.neck, "forward_channels_last"))
        return targets

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[Any]) -> dict[str, Tensor]:
        checks = settings.check_training(self, batch_data_samples)
        if not _can_batch(batch_inputs) or not _is_supported(checks, "trains"):
            return super().loss(batch_inputs, batch_data_samples)
        feature_maps = self._extract_channels_last(batch_inputs)
        pooler = RoIPooler(feature_maps, self.rpn_head.get_strides())
        anchors = self.rpn_head.build_anchors(feature_maps)
        instances = [sample.gt_instances for sample in batch_data_samples]
        truth = pad_ground_truth(instances)
        limits = _get_box_limits(batch_data_samples, "img_shape", batch_inputs.device)
        padded_limits = _get_box_limits(batch_data_samples, "pad_shape", batch_inputs.device)
        cfg = self.train_cfg.get("rpn_proposal", self.test_cfg.rpn)
        proposals, is_valid = self.rpn_head.propose_boxes(feature_maps, anchors, limits, cfg)
        boxes, samples = self.roi_head.sample_proposals(proposals, is_valid, truth)
        losses = self.rpn_head.compute_batch_losses(pooler, anchors, truth, limits, padded_limits)
        losses.update(self.roi_head.compute_batch_losses(pooler, boxes, samples, truth))
        if self.roi_head.with_mask:
            masks = [CroppedMasks.from_bitmaps(objects.masks) for objects in instances]
            losses["loss_mask"] = self.roi_head.compute_batch_mask_loss(
                pooler, boxes, samples, truth, masks
            )
        return losses

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[Any], rescale: bool = True
    ) -> list[Any]:
        checks = settings.check_prediction(self, batch_data_samples, rescale)
        if not _can_batch(batch_inputs) or not _is_supported(checks, "predicts"):
            return super().predict(batch_inputs, batch_data_samples, rescale)
        feature_maps = self._extract_channels_last(batch_inputs)
        pooler = RoIPooler(feature_maps, self.rpn_head.get_strides())
        anchors = self.rpn_head.build_anchors(feature_maps)
        limits = _get_box_limits(batch_data_samples, "img_shape", batch_inputs.device)
        cfg = self.rpn_head.test_cfg
        proposals, is_valid = self.rpn_head.propose_boxes(feature_maps, anchors, limits, cfg)
        results = self.roi_head.predict_batch(
            pooler, proposals, is_valid, limits, batch_data_samples
        )
        return self.add_pred_to_datasample(batch_data_samples, results)

    def _has_simple_pyramid(self) -> bool:
        """Return whether `extract_feat` is the backbone followed by an unhooked `SimplePyramid`."""
        if type(self).extract_feat is not MaskRCNN.extract_feat or not self.with_neck:
            return False
        return type(self.neck) is SimplePyramid and not has_user_hooks(self.neck)

    def _extract_channels_last(self, images: Tensor) -> Sequence[Tensor]:
        if self._has_simple_pyramid():
            return self.neck.forward_channels_last(self.neck.select_input(self.backbone(images)))
        return self.extract_feat(images)


def _can_batch(images: Tensor) -> bool:
    """Return whether the batched path may run on this device. On a GPU it is experimental."""
    return not images.is_cuda or is_experimental_enabled()


def _is_supported(checks: settings.Checks, action: str) -> bool:
    name = settings.find_unsupported_setting(checks)
    if name:
        warn_once(
            f"BatchedMaskRCNN {action} with mmdet's slower implementation, because of {name}."
        )
    return name is None


def _get_box_limits(data_samples: Sequence[Any], key: str, device: torch.device) -> Tensor:
    """Return `[B, 4]`: the width, height, width and height in each sample's shape `key`."""
    limits = [tuple(sample.get(key)[1::-1]) * 2 for sample in data_samples]
    return copy_to_device(limits, device, torch.float32)
