"""The fallback ops: torchvision's kernels with the signatures of `mmcv._ext`. See `for_mmcv`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NoReturn

import torch
import torchvision
from torch import Tensor

from mmveca.console import get_logger
from mmveca.errors import UserError
from mmveca.nn.runtime import disable_autocast, upcast_to_float32

AVERAGE_POOLING = 1  # mmcv's pool_mode


class MissingOpError(UserError, NotImplementedError):
    """An op that only compiled mmcv has."""


def raise_missing_op(name: str, *_args: object, **_kwargs: object) -> NoReturn:
    raise MissingOpError(
        f"The mmcv op {name} needs compiled mmcv; only NMS, average RoIAlign, deformable "
        "attention and the sigmoid focal loss have fallbacks. "
        "Install it with `pip uninstall mmcv-lite && mim install mmcv==2.1.0`, which has wheels up "
        "to torch 2.1 (see docs/install.md)."
    )


@cache
def log_fallback_once() -> None:
    get_logger().info("mmcv has no compiled ops, so NMS and RoIAlign fall back to torchvision.")


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    log_fallback_once()
    boxes = upcast_to_float32(boxes)
    if offset:  # In this legacy convention, a box includes its last row and column.
        boxes = torch.cat((boxes[:, :2], boxes[:, 2:] + offset), dim=1)
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    _argmax_y: Tensor,
    _argmax_x: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    log_fallback_once()
    if pool_mode != AVERAGE_POOLING:
        raise_missing_op("roi_align_forward with pool_mode='max'")
    features = upcast_to_float32(features)
    size = (aligned_height, aligned_width)
    with disable_autocast(features.device):
        output[:] = torch.ops.torchvision.roi_align(
            features, rois.to(features.dtype), spatial_scale, *size, sampling_ratio, aligned
        )


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    _argmax_y: Tensor,
    _argmax_x: Tensor,
    grad_input: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != AVERAGE_POOLING:
        raise_missing_op("roi_align_backward with pool_mode='max'")
    grad = upcast_to_float32(grad_output)
    sizes = (aligned_height, aligned_width, *grad_input.shape)
    grad_input[:] = torch.ops.torchvision._roi_align_backward(
        grad, rois.to(grad.dtype), spatial_scale, *sizes, sampling_ratio, aligned
    )


def _compute_focal_loss(
    logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    """Return the `[N, classes]` losses. The label `classes` is the background.

    `weight` holds one weight for each class, or is empty.
    """
    targets = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    losses = torchvision.ops.sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha, gamma)
    if weight.numel() == 0:
        return losses
    return losses * weight[labels, None]


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, *, gamma: float, alpha: float
) -> None:
    output[:] = _compute_focal_loss(upcast_to_float32(logits), labels, weight, gamma, alpha)


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad: Tensor, *, gamma: float, alpha: float
) -> None:
    with torch.enable_grad():
        leaf = upcast_to_float32(logits).detach().requires_grad_()
        total_loss = _compute_focal_loss(leaf, labels, weight, gamma, alpha).sum()
        grad[:] = torch.autograd.grad(total_loss, leaf)[0]


_OPS: dict[str, Callable[..., object]] = {
    "nms": nms,
    "roi_align_forward": roi_align_forward,
    "roi_align_backward": roi_align_backward,
    "sigmoid_focal_loss_forward": sigmoid_focal_loss_forward,
    "sigmoid_focal_loss_backward": sigmoid_focal_loss_backward,
    "get_compiler_version": lambda: "n/a",  # the toolboxes' collect_env prints these two
    "get_compiling_cuda_version": lambda: "n/a",
}


def find_op(name: str) -> Callable[..., object]:
    """Return the op `name`, or a function that raises `MissingOpError`.

    mmcv checks on import that every op exists, so a missing one may fail only when it is called.
    """
    if name.startswith("__"):
        raise AttributeError(name)
    return _OPS.get(name) or partial(raise_missing_op, name)
