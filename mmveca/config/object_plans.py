"""The plan keys of `mmveca fit --task instances` and `--task boxes`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from mmveca.config.plan_settings import MAX_CROP_ZOOM, CropSettings

FINEST_STRIDE = 4
PROPOSALS_PER_REGION = 4  # in training, for each region that the box head samples
ANCHORS_PER_REGION = 2  # the RPN's samples, for each region that the box head samples
CANDIDATES_PER_PROPOSAL = 2  # in each level, before NMS
BOX_HEAD_WIDTH_RATIO = 4


@dataclass(frozen=True)
class BoxSettings(CropSettings):
    """The plan keys for Faster R-CNN."""

    BASE_CONFIG = "_base_/fit_objects.py"
    WITH_MASKS: ClassVar[bool] = False

    long_side: int | None
    overlap: float
    anchor_sizes: list[float]
    anchor_ratios: list[float]
    regions: int
    proposals: int
    max_objects: int
    nms_iou: float

    def build_config(self) -> dict[str, Any]:
        config = super().build_config()
        config["native"] = dict(
            window=self.window, overlap=self.overlap, scale=self.scale, long_side=self.long_side
        )
        for key in ("val_evaluator", "test_evaluator"):
            config[key] = dict(metric=["bbox", "segm"] if self.WITH_MASKS else "bbox")
        return config

    def build_model(self) -> dict[str, Any]:
        strides = [FINEST_STRIDE * 2**level for level in range(len(self.anchor_sizes))]
        anchors = dict(strides=strides, base_sizes=self.anchor_sizes, ratios=self.anchor_ratios)
        return super().build_model() | dict(
            neck=dict(
                in_channels=[None] * len(self.layers or ()),
                out_channels=self.width,
                num_outs=len(strides),
            ),
            rpn_head=dict(
                in_channels=self.width, feat_channels=self.width, anchor_generator=anchors
            ),
            roi_head=self._build_roi_head(strides),
            train_cfg=dict(
                rpn=dict(sampler=dict(num=ANCHORS_PER_REGION * self.regions)),
                rpn_proposal=_build_proposal_limits(PROPOSALS_PER_REGION * self.regions),
                rcnn=dict(sampler=dict(num=self.regions)),
            ),
            test_cfg=dict(
                rpn=_build_proposal_limits(self.proposals),
                rcnn=dict(max_per_img=self.max_objects, nms=dict(iou_threshold=self.nms_iou)),
            ),
        )

    def _build_roi_head(self, strides: list[int]) -> dict[str, Any]:
        extractor = dict(out_channels=self.width, featmap_strides=strides)
        head: dict[str, Any] = dict(
            bbox_roi_extractor=extractor,
            bbox_head=dict(
                in_channels=self.width, fc_out_channels=BOX_HEAD_WIDTH_RATIO * self.width
            ),
            mask_roi_extractor=None,
            mask_head=None,
        )
        if self.WITH_MASKS:
            head["mask_roi_extractor"] = extractor
            head["mask_head"] = dict(in_channels=self.width, conv_out_channels=self.width // 2)
        return head

    def build_pipeline(self) -> list[dict[str, Any]]:
        return [
            dict(
                type="LoadObjectCrop",
                crop_size=self.crop,
                scale=self.scale,
                long_side=self.long_side,
                around_classes=self.around_classes,
                zoom=MAX_CROP_ZOOM,
            ),
            dict(type="RandomTurn", upright=self.upright),
            dict(type="JitterBands"),
            dict(type="LoadCropAnnotations", with_mask=self.WITH_MASKS),
            dict(type="PackDetInputs", meta_keys=("img_path", "img_shape", "crop", "turn")),
        ]


@dataclass(frozen=True)
class InstanceSettings(BoxSettings):
    """The plan keys for Mask R-CNN."""

    WITH_MASKS = True


def _build_proposal_limits(proposal_count: int) -> dict[str, int]:
    return dict(nms_pre=CANDIDATES_PER_PROPOSAL * proposal_count, max_per_img=proposal_count)
