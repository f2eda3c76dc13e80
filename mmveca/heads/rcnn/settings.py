"""The settings that the batched path implements. Any other one selects mmdet's own path."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from mmcv.cnn import Conv2d
from mmcv.ops import RoIAlign
from mmdet import models
from mmdet.models import task_modules
from mmdet.structures.mask import BitmapMasks
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmveca.heads.rcnn.roi_head import BatchedRoIHead
from mmveca.heads.rcnn.rpn import FastRPNHead
from mmveca.wrappers import has_user_hooks

BOX_HEADS = (models.ConvFCBBoxHead, models.Shared2FCBBoxHead, models.Shared4Conv1FCBBoxHead)
BOX_LOSSES = (models.L1Loss, models.SmoothL1Loss)

# A setting's name, and whether its value is supported. A check may rely on all earlier ones.
Checks = Iterator[tuple[str, bool]]


def find_unsupported_setting(checks: Checks) -> str | None:
    """Return the name of the first setting that fails its check."""
    return next((name for name, is_supported in checks if not is_supported), None)


def check_training(detector: Any, data_samples: Sequence[Any] = ()) -> Checks:
    """Check all that the batched losses depend on."""
    yield from _check_modules(detector)
    yield "model.train_cfg", bool(detector.train_cfg)
    rpn_head = detector.rpn_head
    roi_head = detector.roi_head
    proposal_cfg = detector.train_cfg.get("rpn_proposal", detector.test_cfg.rpn)
    yield from _check_nms("model.train_cfg.rpn_proposal", proposal_cfg)
    yield from _check_sampling("model.train_cfg.rpn", rpn_head.assigner, rpn_head.sampler)
    yield from _check_sampling(
        "model.train_cfg.rcnn", roi_head.bbox_assigner, roi_head.bbox_sampler
    )
    adds_objects = rpn_head.sampler.add_gt_as_proposals
    yield "model.train_cfg.rpn.sampler.add_gt_as_proposals", not adds_objects
    yield from _check_losses("model.rpn_head", rpn_head)
    yield from _check_losses("model.roi_head.bbox_head", roi_head.bbox_head)
    yield "model.roi_head.bbox_head.loss_cls", not roi_head.bbox_head.loss_cls.use_sigmoid
    # Padded RoIs would enter the batch statistics.
    has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in roi_head.modules())
    yield "BatchNorm in model.roi_head", not has_batch_norm
    if roi_head.with_mask:
        loss = roi_head.mask_head.loss_mask
        is_plain = type(loss) is models.CrossEntropyLoss and loss.class_weight is None
        yield "model.roi_head.mask_head.loss_mask", is_plain and loss.use_mask
        cfg = roi_head.train_cfg
        yield "model.train_cfg.rcnn.mask_size", isinstance(cfg.mask_size, int)
        yield "model.train_cfg.rcnn.soft_mask_target", not cfg.get("soft_mask_target")
        for sample in data_samples:
            yield "poly2mask=False", isinstance(sample.gt_instances.masks, BitmapMasks)


def check_prediction(detector: Any, data_samples: Sequence[Any], rescale: bool) -> Checks:
    """Check all that the batched prediction depends on."""
    yield "rescale=False", rescale
    yield "precomputed proposals", data_samples[0].get("proposals") is None
    yield from _check_modules(detector)
    roi_head = detector.roi_head
    yield from _check_nms("model.test_cfg.rpn", detector.rpn_head.test_cfg)
    yield from _check_nms("model.test_cfg.rcnn", roi_head.test_cfg)
    yield "model.roi_head.bbox_head.loss_cls", not roi_head.bbox_head.custom_cls_channels
    if roi_head.with_mask:
        yield "model.test_cfg.rcnn.mask_thr_binary", roi_head.test_cfg.mask_thr_binary >= 0


def _check_modules(detector: Any) -> Checks:
    """Require exact types, since a subclass may override a method that is not called here."""
    rpn_head: Any = getattr(detector, "rpn_head", None)
    roi_head = detector.roi_head
    yield "model.rpn_head.type", type(rpn_head) is FastRPNHead
    yield "model.roi_head.type", type(roi_head) is BatchedRoIHead
    yield "model.roi_head.shared_head", not roi_head.with_shared_head
    yield "model.rpn_head.loss_cls.use_sigmoid", rpn_head.use_sigmoid_cls
    yield from _check_hooks("model.rpn_head", *rpn_head.modules())
    layers = *rpn_head.get_convolutions(), rpn_head.rpn_cls, rpn_head.rpn_reg
    yield "a replaced layer in model.rpn_head", set(map(type, layers)) <= {Conv2d, nn.Conv2d}
    generator = rpn_head.prior_generator
    name = "model.rpn_head.anchor_generator"
    yield name, type(generator) is task_modules.AnchorGenerator
    yield f"{name}.strides", all(x == y == int(x) for x, y in generator.strides)
    yield from _check_coder("model.rpn_head", rpn_head)
    box_head = roi_head.bbox_head
    name = "model.roi_head.bbox_head"
    yield name, type(box_head) in BOX_HEADS and box_head.with_cls and box_head.with_reg
    yield from _check_coder(name, box_head)
    strides = rpn_head.get_strides()
    yield from _check_extractor("bbox_roi_extractor", roi_head.bbox_roi_extractor, strides)
    if roi_head.with_mask:
        yield from _check_extractor("mask_roi_extractor", roi_head.mask_roi_extractor, strides)
        name = "model.roi_head.mask_head"
        yield f"{name}.type", type(roi_head.mask_head) is models.FCNMaskHead
        yield f"{name}.upsample_cfg", roi_head.mask_head.upsample_method != "carafe"
        predictor = roi_head.mask_head.conv_logits
        yield f"{name}.predictor_cfg", type(predictor) is Conv2d and predictor.bias is not None
        yield from _check_hooks(name, roi_head.mask_head, predictor)


def _check_hooks(name: str, *modules: nn.Module) -> Checks:
    """Reject hooks on `modules`, which the batched path does not call."""
    yield f"a forward hook in {name}", not any(map(has_user_hooks, modules))


def _check_coder(name: str, head: Any) -> Checks:
    coder = head.bbox_coder
    yield f"{name}.bbox_coder.type", type(coder) is task_modules.DeltaXYWHBBoxCoder
    yield f"{name}.bbox_coder.clip_border", coder.clip_border
    yield f"{name}.bbox_coder.add_ctr_clamp", not coder.add_ctr_clamp


def _check_extractor(key: str, extractor: Any, strides: list[int]) -> Checks:
    name = f"model.roi_head.{key}"
    yield f"{name}.type", type(extractor) is models.SingleRoIExtractor
    yield (
        f"{name}.featmap_strides",
        list(extractor.featmap_strides) == strides[: extractor.num_inputs],
    )
    yield from _check_hooks(name, *extractor.modules())
    layer = extractor.roi_layers[0]
    yield (
        f"{name}.roi_layer",
        type(layer) is RoIAlign and layer.aligned and layer.pool_mode == "avg",
    )
    yield f"{name}.roi_layer.output_size", layer.output_size[0] == layer.output_size[1]


def _check_nms(name: str, cfg: Any) -> Checks:
    yield name, bool(cfg and cfg.get("nms"))
    is_greedy = cfg.nms.get("type", "nms") == "nms"
    yield f"{name}.nms", is_greedy and cfg.nms.keys() - {"type", "split_thr"} == {"iou_threshold"}
    yield f"{name}.max_per_img", cfg.max_per_img > 0


def _check_sampling(name: str, assigner: Any, sampler: Any) -> Checks:
    yield f"{name}.sampler.type", type(sampler) is task_modules.RandomSampler
    name += ".assigner"
    yield f"{name}.type", type(assigner) is task_modules.MaxIoUAssigner
    yield f"{name}.neg_iou_thr", isinstance(assigner.neg_iou_thr, float)
    yield f"{name}.ignore_iof_thr", assigner.ignore_iof_thr <= 0
    yield f"{name}.gt_max_assign_all", assigner.gt_max_assign_all
    yield f"{name}.perm_repeat_gt_cfg", assigner.perm_repeat_gt_cfg is None
    calculator = assigner.iou_calculator
    is_exact = type(calculator) is task_modules.BboxOverlaps2D and calculator.dtype is None
    yield f"{name}.iou_calculator", is_exact


def _check_losses(name: str, head: Any) -> Checks:
    yield f"{name}.reg_decoded_bbox", not head.reg_decoded_bbox
    for key, types in (("loss_cls", (models.CrossEntropyLoss,)), ("loss_bbox", BOX_LOSSES)):
        loss = getattr(head, key)
        yield f"{name}.{key}", type(loss) in types and loss.reduction == "mean"
