"""The box and mask branches, for a whole batch at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import StandardRoIHead
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor

from mmveca.arithmetic import round_up
from mmveca.data.labels.cropped_masks import CroppedMasks
from mmveca.heads.rcnn import boxes as box_ops
from mmveca.heads.rcnn.device import copy_to_device
from mmveca.heads.rcnn.losses import compute_class_weights, sum_box_losses, sum_class_losses
from mmveca.heads.rcnn.masks import (
    compute_mask_targets,
    is_pasting_deferred,
    list_deferred_masks,
    paste_masks,
)
from mmveca.heads.rcnn.pooling import RoIPooler

# Up to this many, a GPU runs the mask branch on every slot that could hold a positive. With more,
# the padding would cost more than one synchronisation to count the positives.
MAX_UNCOUNTED_MASK_ROIS = 512
# cuDNN plans each new shape, so a GPU's number of mask RoIs is rounded up to a multiple of these.
TRAINING_ROI_MULTIPLE = 128
PREDICTION_ROI_MULTIPLE = 32


@MODELS.register_module()
class BatchedRoIHead(StandardRoIHead):
    """Takes `StandardRoIHead`'s options and checkpoints, and adds `BatchedMaskRCNN`'s methods."""

    def sample_proposals(
        self, proposals: Tensor, is_valid: Tensor, truth: box_ops.GroundTruth
    ) -> tuple[Tensor, box_ops.Samples]:
        """Return the `[B, S, 4]` sampled boxes, and their assignment."""
        assigned = box_ops.assign_boxes(proposals, is_valid, truth, self.bbox_assigner)
        if self.bbox_sampler.add_gt_as_proposals:
            numbers = torch.arange(1, truth.boxes.shape[1] + 1, device=assigned.device)
            gt_assigned = torch.where(truth.indices >= 0, numbers, box_ops.IGNORED)
            assigned = torch.cat((gt_assigned, assigned), dim=1)
            proposals = torch.cat((truth.boxes, proposals), dim=1)
        samples = box_ops.sample_boxes(assigned, self.bbox_sampler)
        return box_ops.gather_boxes(proposals, samples.indices), samples

    def compute_batch_losses(
        self,
        pooler: RoIPooler,
        boxes: Tensor,
        samples: box_ops.Samples,
        truth: box_ops.GroundTruth,
    ) -> dict[str, Tensor]:
        """Compute the box branch's losses and accuracy."""
        rois = box_ops.make_rois(boxes)
        class_loss, accuracy, box_loss = self.compute_box_losses(
            pooler.extract_features(rois, self.bbox_roi_extractor),
            boxes.flatten(0, 1),
            box_ops.gather_boxes(truth.boxes, samples.gt_indices).flatten(0, 1),
            truth.labels.gather(1, samples.gt_indices).flatten(),
            samples.is_positive.flatten(),
            compute_class_weights(samples, self.train_cfg).flatten(),
            box_ops.get_delta_statistics(self.bbox_head.bbox_coder, rois.device),
        )
        return dict(loss_cls=class_loss, acc=accuracy, loss_bbox=box_loss)

    def compute_box_losses(
        self,
        features: Tensor,
        boxes: Tensor,
        gt_boxes: Tensor,
        gt_labels: Tensor,
        is_positive: Tensor,
        weights: Tensor,
        statistics: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the classification loss, the accuracy in percent and the regression loss."""
        head = self.bbox_head
        logits, deltas = head(features)
        if not head.reg_class_agnostic:
            deltas = box_ops.gather_boxes(deltas.unflatten(1, (-1, 4)), gt_labels[:, None])[:, 0]
        labels = torch.where(is_positive, gt_labels, head.num_classes)
        is_sampled = weights > 0
        total = is_sampled.sum().clamp(min=1)
        targets = box_ops.encode_boxes(boxes, gt_boxes, statistics)
        return (
            sum_class_losses(head, logits, labels, weights) / total,
            ((logits.argmax(dim=1) == labels) & is_sampled).sum() * 100 / total,
            sum_box_losses(head, deltas, targets, is_positive) / total,
        )

    def select_mask_samples(self, samples: box_ops.Samples) -> Tensor:
        """Return indices among the `B * S` samples: all positives, then any padding."""
        is_positive = samples.is_positive
        max_positives = int(self.bbox_sampler.num * self.bbox_sampler.pos_fraction)
        count = len(is_positive) * max_positives
        if not _needs_fixed_shapes(is_positive):
            count = max(int(is_positive.sum()), 1)
        elif count > MAX_UNCOUNTED_MASK_ROIS:
            count = round_up(max(int(is_positive.sum()), 1), TRAINING_ROI_MULTIPLE)
        return is_positive.flatten().byte().argsort(descending=True, stable=True)[:count]

    def compute_batch_mask_loss(
        self,
        pooler: RoIPooler,
        boxes: Tensor,
        samples: box_ops.Samples,
        truth: box_ops.GroundTruth,
        masks: Sequence[CroppedMasks],
    ) -> Tensor:
        """Compute the mask branch's loss, which is 0 if the batch has no positive."""
        selected = self.select_mask_samples(samples)
        is_positive = samples.is_positive.flatten()[selected]
        rois = box_ops.make_rois(boxes * samples.is_positive[..., None])[selected]
        features = pooler.extract_features(rois, self.mask_roi_extractor)
        labels = truth.labels.gather(1, samples.gt_indices).flatten()[selected]
        gt_indices = truth.indices.gather(1, samples.gt_indices).flatten()[selected].clamp(min=0)
        targets = compute_mask_targets(masks, gt_indices, rois[:, 1:], self.train_cfg.mask_size)
        return self.compute_mask_loss(features, labels, targets >= 0.5, is_positive)

    def compute_mask_loss(
        self, features: Tensor, labels: Tensor, targets: Tensor, is_positive: Tensor
    ) -> Tensor:
        """Return the mean binary cross-entropy over the positives' pixels."""
        logits = self._compute_mask_logits(features, labels)
        losses = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
        mean = (losses.mean(dim=(1, 2)) * is_positive).sum() / is_positive.sum().clamp(min=1)
        return self.mask_head.loss_mask.loss_weight * mean

    def _compute_mask_logits(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return `[N, H, W]`: the output of `mask_head` for each RoI's own class alone."""
        head = self.mask_head
        for conv in head.convs:
            features = conv(features)
        if head.upsample is not None:
            features = head.upsample(features)
        if head.upsample_method == "deconv":
            features = head.relu(features)
        if head.class_agnostic:
            labels = torch.zeros_like(labels)
        weights = head.conv_logits.weight.flatten(1).index_select(0, labels)
        logits = torch.bmm(weights[:, None], features.flatten(2)).float()
        logits = logits + head.conv_logits.bias.index_select(0, labels)[:, None, None]
        return logits.view(-1, *features.shape[2:])

    def detect_boxes(
        self, pooler: RoIPooler, proposals: Tensor, is_valid: Tensor, limits: Tensor
    ) -> list[InstanceData]:
        """Return each image's detections, in the coordinates of the network's input."""
        head = self.bbox_head
        rois = box_ops.make_rois(proposals)
        logits, deltas = head(pooler.extract_features(rois, self.bbox_roi_extractor))
        scores = logits.float().softmax(dim=1)[:, :-1].unflatten(0, is_valid.shape)
        scores = torch.where(is_valid[..., None], scores, -math.inf)
        scores, order = scores.transpose(1, 2).contiguous().sort(dim=2, descending=True)
        deltas = deltas.float().view(*is_valid.shape, -1, 4).transpose(1, 2)
        statistics = box_ops.get_delta_statistics(head.bbox_coder, rois.device)
        boxes = box_ops.decode_boxes(proposals[:, None], deltas, statistics, limits)
        boxes = boxes.expand(*order.shape, 4).gather(2, order[..., None].expand(*order.shape, 4))
        is_confident = scores > self.test_cfg.score_thr
        boxes, scores, labels = box_ops.select_boxes(boxes, scores, is_confident, self.test_cfg)
        return [
            InstanceData(
                bboxes=boxes[image, :count],
                scores=scores[image, :count],
                labels=labels[image, :count],
            )
            for image, count in enumerate((scores > -math.inf).sum(dim=1).tolist())
        ]

    def predict_probabilities(
        self, pooler: RoIPooler, detections: Sequence[InstanceData]
    ) -> Sequence[Tensor]:
        """Return the `[N, H, W]` mask probabilities of each image's detections."""
        rois = torch.cat(
            [F.pad(image.bboxes, (1, 0), value=index) for index, image in enumerate(detections)]
        )
        labels = torch.cat([image.labels for image in detections])
        multiple = PREDICTION_ROI_MULTIPLE if _needs_fixed_shapes(rois) else 1
        padding = round_up(max(len(rois), 1), multiple) - len(rois)
        features = pooler.extract_features(F.pad(rois, (0, 0, 0, padding)), self.mask_roi_extractor)
        logits = self._compute_mask_logits(features, F.pad(labels, (0, padding)))
        return logits[: len(rois)].sigmoid().split([len(image) for image in detections])

    def predict_batch(
        self,
        pooler: RoIPooler,
        proposals: Tensor,
        is_valid: Tensor,
        limits: Tensor,
        data_samples: Sequence[Any],
    ) -> list[InstanceData]:
        """Compute what `predict` returns with `rescale=True`."""
        detections = self.detect_boxes(pooler, proposals, is_valid, limits)
        if self.with_mask:
            probabilities = self.predict_probabilities(pooler, detections)
        factors = [tuple(sample.scale_factor) * 2 for sample in data_samples]
        scales = copy_to_device(factors, proposals.device, torch.float32)
        for index, image in enumerate(detections):
            image.bboxes = image.bboxes / scales[index]
            if self.with_mask:
                height, width = map(int, data_samples[index].ori_shape[:2])
                threshold = float(self.test_cfg.mask_thr_binary)
                paste = list_deferred_masks if is_pasting_deferred(self.mask_head) else paste_masks
                image.masks = paste(probabilities[index], image.bboxes, height, width, threshold)
        return detections


def _needs_fixed_shapes(tensor: Tensor) -> bool:
    """Return whether padding costs less than a new shape and a synchronisation, as on a GPU."""
    return tensor.is_cuda
