"""The region proposal network, for a whole batch at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmdet.models import RPNHead
from mmengine.registry import MODELS
from torch import Tensor

from mmveca.heads.convolutions import convolve
from mmveca.heads.rcnn import boxes as box_ops
from mmveca.heads.rcnn.device import copy_to_device
from mmveca.heads.rcnn.losses import compute_class_weights, sum_box_losses, sum_class_losses
from mmveca.heads.rcnn.pooling import RoIPooler
from mmveca.heads.winograd import convolve_3x3
from mmveca.nn.fast import ScratchBuffer


class Anchors(NamedTuple):
    """One input size's `A` anchors, in mmdet's order: by level, row, column and base anchor."""

    boxes: Tensor  # [A, 4]
    levels: Tensor  # [A]
    cells: Tensor  # [A, 2], the column and the row in the level's feature map
    layout: Tensor  # [levels, 4], the first anchor's index, the width, the height and the stride
    counts: list[int]  # for each level


@MODELS.register_module()
class FastRPNHead(RPNHead):
    """Takes `RPNHead`'s options and checkpoints, and adds the methods of `BatchedMaskRCNN`."""

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = convolve(self.rpn_conv, x, ScratchBuffer()).relu()
        return self.rpn_cls(x).contiguous(), self.rpn_reg(x).contiguous()

    def get_strides(self) -> list[int]:
        return [stride for stride, _ in self.prior_generator.strides]

    def get_convolutions(self) -> list[Any]:
        if self.num_convs > 1:
            return [layer.conv for layer in self.rpn_conv]
        return [self.rpn_conv]

    def build_anchors(self, feature_maps: Sequence[Tensor]) -> Anchors:
        """Compute `prior_generator.grid_priors` for all levels together."""
        device = feature_maps[0].device
        sizes = [level.shape[2:] for level in feature_maps]
        counts = [size.numel() * self.num_base_priors for size in sizes]
        starts = accumulate(counts[:-1], initial=0)
        rows = zip(starts, sizes, self.get_strides(), strict=True)
        layout = copy_to_device([(start, *size[::-1], step) for start, size, step in rows], device)
        indices = torch.arange(sum(counts), device=device)
        levels = (indices >= layout[1:, :1]).sum(dim=0)
        first, width, _, stride = layout[levels].unbind(1)
        pixels = (indices - first) // self.num_base_priors
        cells = torch.stack((pixels % width, pixels // width), dim=1)
        base_anchors = copy_to_device(torch.stack(self.prior_generator.base_anchors), device)
        boxes = base_anchors[levels, indices % self.num_base_priors]
        return Anchors(
            boxes + (cells * stride[:, None]).repeat(1, 2), levels, cells, layout, counts
        )

    def score_anchors(self, *feature_maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `[B, A]` logits and `[B, A, 4]` deltas, with no gradient to the weights."""
        # Autocast would cache its copy of a parameter, which under `no_grad` has no gradient.
        weight = torch.cat((self.rpn_cls.weight, self.rpn_reg.weight)).detach().flatten(1)
        bias = torch.cat((self.rpn_cls.bias, self.rpn_reg.bias)).detach()
        padding = -len(bias) % 8  # tensor cores need aligned rows
        weight = F.pad(weight, (0, 0, 0, padding))
        bias = F.pad(bias, (0, padding))
        scratch = ScratchBuffer()
        outputs = []
        for level in feature_maps:
            for conv in self.get_convolutions():
                level = convolve_3x3(
                    level, conv.weight.detach(), conv.bias.detach(), scratch
                ).relu_()
            outputs.append(F.linear(level.permute(0, 2, 3, 1), weight, bias).flatten(1, 2))
        count = self.num_base_priors
        logits, deltas, _ = torch.cat(outputs, dim=1).split([count, 4 * count, padding], dim=2)
        return logits.flatten(1), deltas.reshape(len(deltas), -1, 4)

    @torch.no_grad()
    def propose_boxes(
        self, feature_maps: Sequence[Tensor], anchors: Anchors, limits: Tensor, cfg: Any
    ) -> tuple[Tensor, Tensor]:
        """Return `[B, N, 4]` proposals within the `[B, 4]` `limits`, and which are not padding."""
        logits, deltas = self.score_anchors(*(level.detach() for level in feature_maps))
        count = max(anchors.counts)
        by_level = logits.new_full((len(logits), len(anchors.counts), count), -math.inf)
        for index, level in enumerate(logits.split(anchors.counts, dim=1)):
            by_level[:, index, : level.shape[1]] = level
        if cfg.get("nms_pre", -1) > 0:
            count = min(count, cfg.nms_pre)
        scores, indices = by_level.topk(count, dim=2)
        indices = (indices + anchors.layout[:, :1]).clamp(max=logits.shape[1] - 1)
        deltas = box_ops.gather_boxes(deltas, indices.flatten(1)).view(*indices.shape, 4)
        statistics = box_ops.get_delta_statistics(self.bbox_coder, limits.device)
        boxes = box_ops.decode_boxes(anchors.boxes[indices], deltas.float(), statistics, limits)
        is_valid = (boxes[..., 2:] - boxes[..., :2]).amin(dim=-1) > cfg.get("min_bbox_size", -1)
        boxes, scores, _ = box_ops.select_boxes(boxes, scores, is_valid & (scores > -math.inf), cfg)
        return boxes, scores > -math.inf

    def compute_batch_losses(
        self,
        pooler: RoIPooler,
        anchors: Anchors,
        truth: box_ops.GroundTruth,
        limits: Tensor,
        padded_limits: Tensor,
    ) -> dict[str, Tensor]:
        """Compute the losses from the receptive fields of the sampled anchors alone.

        No other anchor has a gradient, so the dense convolutions need no backward pass.
        """
        origins = anchors.cells * anchors.layout[anchors.levels, 3:]
        is_valid = (origins < padded_limits[:, None, 2:]).all(dim=2)
        border = self.train_cfg["allowed_border"]
        if border >= 0:
            is_valid &= (anchors.boxes[:, :2] >= -border).all(dim=1)
            is_valid &= (anchors.boxes[:, 2:] < limits[:, None, 2:] + border).all(dim=2)
        assigned = box_ops.assign_boxes(anchors.boxes[None], is_valid, truth, self.assigner)
        samples = box_ops.sample_boxes(assigned, self.sampler)

        radius = len(self.get_convolutions())
        levels = anchors.levels[samples.indices]
        cells = anchors.cells[samples.indices]
        layout = anchors.layout[levels]
        fields = torch.cat((cells - radius, cells + (radius + 1)), dim=2) * layout[..., 3:]
        rois = box_ops.make_rois(fields.float())
        class_loss, box_loss = self.compute_patch_losses(
            pooler.align_rois(rois, levels.flatten(), 2 * radius + 1, sampling_ratio=1),
            cells.flatten(0, 1),
            layout.flatten(0, 1),
            samples.indices.flatten(),
            anchors.boxes[samples.indices.flatten()],
            box_ops.gather_boxes(truth.boxes, samples.gt_indices).flatten(0, 1),
            samples.is_positive,
            samples.is_sampled,
            compute_class_weights(samples, self.train_cfg),
            box_ops.get_delta_statistics(self.bbox_coder, limits.device),
        )
        return dict(loss_rpn_cls=class_loss, loss_rpn_bbox=box_loss)

    def compute_patch_losses(
        self,
        patches: Tensor,
        cells: Tensor,
        layout: Tensor,
        anchor_indices: Tensor,
        anchor_boxes: Tensor,
        gt_boxes: Tensor,
        is_positive: Tensor,
        is_sampled: Tensor,
        weights: Tensor,
        statistics: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Run the layers on a patch of features around each of the `B * S` sampled anchors."""
        convolutions = self.get_convolutions()
        for index, conv in enumerate(convolutions):
            radius = len(convolutions) - index
            positions = cells[..., None] + torch.arange(-radius, radius + 1, device=cells.device)
            is_column, is_row = ((positions >= 0) & (positions < layout[:, 1:3, None])).unbind(1)
            is_inside = is_row[:, None, :, None] & is_column[:, None, None, :]  # else zero padding
            patches = F.conv2d(patches * is_inside, conv.weight, conv.bias).relu()
        features = patches.flatten(1)
        logits = F.linear(features, self.rpn_cls.weight.flatten(1), self.rpn_cls.bias)
        deltas = F.linear(features, self.rpn_reg.weight.flatten(1), self.rpn_reg.bias)
        base_indices = (anchor_indices % self.num_base_priors)[:, None]
        logits = logits.gather(1, base_indices)
        deltas = box_ops.gather_boxes(deltas.unflatten(1, (-1, 4)), base_indices)[:, 0]

        # mmdet counts at least one positive and one negative in each image.
        counts = torch.stack((is_positive, is_sampled & ~is_positive)).sum(dim=2)
        total = counts.clamp(min=1).sum()
        is_positive = is_positive.flatten()
        class_loss = sum_class_losses(self, logits, is_positive[:, None].float(), weights.flatten())
        targets = box_ops.encode_boxes(anchor_boxes, gt_boxes, statistics)
        return class_loss / total, sum_box_losses(self, deltas, targets, is_positive) / total
