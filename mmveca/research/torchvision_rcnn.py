"""The R-CNN baseline of `tools/compare.py`. Stored plans import this module by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import BaseDetector
from mmengine.config import ConfigDict
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from mmveca.config_tree import InitConfig
from mmveca.errors import import_optional
from mmveca.heads.rcnn.masks import list_deferred_masks
from mmveca.inference.detector import PaddedWindowsMixin

STAGE_CHANNELS = [64, 128, 256, 512]


@MODELS.register_module()
class TimmResNetFPN(nn.Module):
    """timm's pretrained ResNet-18 with torchvision's feature pyramid, from stride 4.

    `rgb_channels` and `init_cfg` are unused. The resolver passes them to every backbone.
    """

    def __init__(
        self,
        out_channels: int,
        num_outs: int,
        frozen_parts: Sequence[str] = (),
        in_channels: int = 3,
        rgb_channels: Sequence[int] | None = None,
        init_cfg: InitConfig = None,
    ) -> None:
        super().__init__()
        timm = import_optional("timm", "The R-CNN baseline", extra="benchmark")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.num_outs = num_outs
        self.resnet = timm.create_model(
            "resnet18.a1_in1k",
            pretrained=True,
            features_only=True,
            out_indices=(1, 2, 3, 4),
            in_chans=in_channels,
        )
        for name in frozen_parts:
            self.resnet[name].requires_grad_(False)
        self.fpn = FeaturePyramidNetwork(STAGE_CHANNELS, out_channels, norm_layer=nn.BatchNorm2d)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        stages = self.resnet(images.contiguous(memory_format=torch.channels_last))
        levels = list(self.fpn(dict(enumerate(stages))).values())
        while len(levels) < self.num_outs:
            levels.append(nn.functional.max_pool2d(levels[-1], 2, ceil_mode=True))
        return {str(index): level for index, level in enumerate(levels[: self.num_outs])}


@MODELS.register_module()
class TorchvisionRCNN(PaddedWindowsMixin, BaseDetector):
    """torchvision's Mask R-CNN or Faster R-CNN, with the settings of an mmdet config.

    It has that config's anchors, widths, sampling and limits. The masks are pasted as mmveca's are.
    """

    def __init__(
        self,
        backbone: ConfigDict,
        rpn_head: ConfigDict,
        roi_head: ConfigDict,
        train_cfg: ConfigDict,
        test_cfg: ConfigDict,
        data_preprocessor: ConfigDict,
        neck: None = None,
        detail: None = None,
    ) -> None:
        super().__init__(data_preprocessor)
        self.backbone = MODELS.build(backbone)
        self.test_cfg = test_cfg
        anchors = rpn_head.anchor_generator
        sizes = [[size * scale for scale in anchors.scales] for size in anchors.base_sizes]
        model = MaskRCNN(
            self.backbone,
            rpn_anchor_generator=AnchorGenerator(sizes, [anchors.ratios] * len(sizes)),
            **_build_box_branch(roi_head),
            **_build_mask_branch(roi_head),
            **_translate_settings(train_cfg, test_cfg),
        )
        self.rpn = model.rpn
        self.roi_heads = model.roi_heads
        if not roi_head.mask_head:
            self.roi_heads.mask_head = None
            self.roi_heads.mask_predictor = None

    @property
    def with_mask(self) -> bool:
        return self.roi_heads.has_mask()

    def extract_feat(self, batch_inputs: Tensor) -> dict[str, Tensor]:
        return self.backbone(batch_inputs)

    def _forward(self, batch_inputs: Tensor, batch_data_samples: object = None) -> object:
        return self.extract_feat(batch_inputs)

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[Any]) -> dict[str, Tensor]:
        targets = []
        for sample in batch_data_samples:
            objects = sample.gt_instances
            target = dict(boxes=objects.bboxes, labels=objects.labels + 1)  # 0 is the background
            if self.with_mask:
                target["masks"] = objects.masks.to_tensor(torch.uint8, batch_inputs.device)
            targets.append(target)
        return self._run_stages(batch_inputs, batch_data_samples, targets)[1]

    def predict(self, batch_inputs: Tensor, batch_data_samples: list[Any]) -> list[Any]:
        outputs, _ = self._run_stages(batch_inputs, batch_data_samples, None)
        for sample, output in zip(batch_data_samples, outputs, strict=True):
            boxes = output["boxes"] / batch_inputs.new_tensor(sample.scale_factor).repeat(2)
            objects = InstanceData(
                bboxes=boxes, scores=output["scores"], labels=output["labels"] - 1
            )
            if self.with_mask:
                height, width = sample.ori_shape
                threshold = self.test_cfg.rcnn.mask_thr_binary
                probabilities = output["masks"][:, 0].float()
                objects.masks = list_deferred_masks(probabilities, boxes, height, width, threshold)
            sample.pred_instances = objects
        return batch_data_samples

    def _run_stages(
        self, inputs: Tensor, samples: list[Any], targets: list[dict[str, Tensor]] | None
    ) -> tuple[list[dict[str, Tensor]], dict[str, Tensor]]:
        """Run `GeneralizedRCNN.forward` without its own resizing and normalization."""
        images = ImageList(inputs, [sample.img_shape for sample in samples])
        features = self.extract_feat(inputs)
        proposals, rpn_losses = self.rpn(images, features, targets)
        outputs, losses = self.roi_heads(features, proposals, images.image_sizes, targets)
        return outputs, rpn_losses | losses


def _build_pooler(extractor: ConfigDict) -> MultiScaleRoIAlign:
    """Return a pooler that assigns boxes to levels as mmdet's `SingleRoIExtractor` does."""
    strides = extractor.featmap_strides
    layer = extractor.roi_layer
    names = [str(index) for index in range(len(strides))]
    pooler = MultiScaleRoIAlign(names, layer.output_size, layer.sampling_ratio)
    pooler.scales = [1 / stride for stride in strides]
    pooler.map_levels = LevelMapper(0, len(strides) - 1, extractor.finest_scale, canonical_level=0)
    return pooler


def _build_box_branch(roi_head: ConfigDict) -> dict[str, nn.Module]:
    head = roi_head.bbox_head
    input_size = head.in_channels * head.roi_feat_size**2
    return dict(
        box_roi_pool=_build_pooler(roi_head.bbox_roi_extractor),
        box_head=faster_rcnn.TwoMLPHead(input_size, head.fc_out_channels),
        box_predictor=faster_rcnn.FastRCNNPredictor(head.fc_out_channels, head.num_classes + 1),
    )


def _build_mask_branch(roi_head: ConfigDict) -> dict[str, nn.Module]:
    head = roi_head.mask_head
    if not head:
        return dict(mask_head=nn.Identity(), mask_predictor=nn.Identity())
    width = head.conv_out_channels
    return dict(
        mask_roi_pool=_build_pooler(roi_head.mask_roi_extractor),
        mask_head=mask_rcnn.MaskRCNNHeads(head.in_channels, [width] * head.num_convs, dilation=1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(width, width, head.num_classes + 1),
    )


def _translate_settings(train_cfg: ConfigDict, test_cfg: ConfigDict) -> dict[str, float]:
    """Return torchvision's options for the sampling and the limits of an mmdet config."""
    return dict(
        rpn_pre_nms_top_n_train=train_cfg.rpn_proposal.nms_pre,
        rpn_post_nms_top_n_train=train_cfg.rpn_proposal.max_per_img,
        rpn_pre_nms_top_n_test=test_cfg.rpn.nms_pre,
        rpn_post_nms_top_n_test=test_cfg.rpn.max_per_img,
        rpn_fg_iou_thresh=train_cfg.rpn.assigner.pos_iou_thr,
        rpn_batch_size_per_image=train_cfg.rpn.sampler.num,
        box_batch_size_per_image=train_cfg.rcnn.sampler.num,
        box_positive_fraction=train_cfg.rcnn.sampler.pos_fraction,
        box_score_thresh=test_cfg.rcnn.score_thr,
        box_nms_thresh=test_cfg.rcnn.nms.iou_threshold,
        box_detections_per_img=test_cfg.rcnn.max_per_img,
    )
