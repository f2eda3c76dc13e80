"""Bilinear upsampling, cross-entropy and accuracy as one operation.

It never materializes the upsampled logits, which for ADE20K take 157 MB per image and head. The
forward pass also computes the gradient, so nothing of that size is saved for the backward pass.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmveca.devices import allow_tf32
from mmveca.heads.upsampled import get_upsampling_matrix, list_bands
from mmveca.nn.runtime import disable_autocast, supports_kernels, try_kernels, upcast_to_float32

CPU_CHUNK_VALUES = 2**21  # 8 MB, which fits in the cache
ACCELERATOR_CHUNK_VALUES = 2**25
MAX_KERNEL_VALUES = 2**13  # in one row of a cell, which the kernel holds in registers
VALUES_PER_WARP = 1024


class LossOptions(NamedTuple):
    """The options of the cross-entropy and of the upsampling, under mmseg's names."""

    class_weight: Tensor | None = None
    ignore_index: int = 255
    align_corners: bool = False


def compute_upsampled_loss(
    logits: Tensor, labels: Tensor, options: LossOptions
) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy and the count of correct pixels.

    Args:
        logits: `[B, classes, h, w]`, which are upsampled bilinearly to the size of `labels`.
        labels: `[B, H, W]` class indices.
    """
    return _UpsampledLoss.apply(logits, labels, options)


class _UpsampledLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, options: LossOptions
    ) -> tuple[Tensor, Tensor]:
        pixels = logits.permute(0, 2, 3, 1).contiguous()
        compute_loss = compute_in_chunks
        if _can_use_kernel(pixels, labels, options):
            compute_loss = compute_with_kernel
        with disable_autocast(logits.device), allow_tf32(False):
            loss, correct_count, gradient = compute_loss(pixels, labels.contiguous(), options)
        ctx.save_for_backward(gradient)
        ctx.mark_non_differentiable(correct_count)
        ctx.logits_dtype = logits.dtype
        return loss, correct_count

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        d_pixels = torch.empty_like(gradient, dtype=ctx.logits_dtype)
        return torch.mul(gradient, d_loss, out=d_pixels).permute(0, 3, 1, 2), None, None


def compute_in_chunks(
    pixels: Tensor, labels: Tensor, options: LossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the correct count and the gradient of `[B, h, w, classes]` logits."""
    pixels = upcast_to_float32(pixels.detach())
    _, rows, columns, class_count = pixels.shape
    _, height, width = labels.shape
    y_matrix = get_upsampling_matrix(rows, height, options.align_corners, pixels)
    x_matrix = get_upsampling_matrix(columns, width, options.align_corners, pixels)
    chunk_values = CPU_CHUNK_VALUES if pixels.is_cpu else ACCELERATOR_CHUNK_VALUES
    chunk_height = max(chunk_values // (width * class_count), 1)
    class_weight = None if options.class_weight is None else options.class_weight.to(pixels.dtype)

    gradient = torch.zeros_like(pixels)
    losses = []
    correct_counts = []
    for index in range(len(pixels)):
        for band, start, stop in list_bands(rows, height, chunk_height):
            source = pixels[index, start:stop].requires_grad_()
            targets = labels[index, band].flatten()
            with torch.enable_grad():
                widened = torch.bmm(x_matrix.expand(len(source), -1, -1), source)
                upsampled = (y_matrix[band, start:stop] @ widened.flatten(1)).view(-1, class_count)
                loss = F.cross_entropy(
                    upsampled,
                    targets,
                    class_weight,
                    ignore_index=options.ignore_index,
                    reduction="none",  # `sum` adds pairwise, which is more accurate.
                ).sum()
            gradient[index, start:stop] += torch.autograd.grad(loss, source)[0]
            is_correct = upsampled.detach().max(dim=1).indices == targets
            correct_counts.append((is_correct & (targets != options.ignore_index)).sum())
            losses.append(loss.detach())
    return torch.stack(losses).sum(), torch.stack(correct_counts).sum().to(pixels.dtype), gradient


def compute_with_kernel(
    pixels: Tensor, labels: Tensor, options: LossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the same as `compute_in_chunks` in Triton. An invalid label gives a NaN loss."""
    from mmveca.heads.loss_kernel import compute_cell_loss  # imports Triton

    batch_size, rows, columns, class_count = pixels.shape
    scale = labels.shape[1] // rows
    block = _round_up_to_power_of_two(class_count)
    cell_count = (rows + 1) * (columns + 1)
    gradient = torch.zeros_like(pixels, dtype=torch.float32)
    totals = gradient.new_empty(batch_size, cell_count, 2)
    with torch.cuda.device_of(pixels):
        compute_cell_loss[cell_count, batch_size](
            *(pixels, labels, options.class_weight, gradient, totals),
            *(rows, columns, options.ignore_index, class_count, block, scale),
            num_warps=max(scale * block // VALUES_PER_WARP, 1),
        )
    loss, correct_count = totals.sum(dim=(0, 1))
    return loss.clone(), correct_count.clone(), gradient


def _can_use_kernel(pixels: Tensor, labels: Tensor, options: LossOptions) -> bool:
    _, rows, columns, class_count = pixels.shape
    scale = labels.shape[1] // rows
    return (
        supports_kernels(pixels)
        and pixels.dtype != torch.float64
        and labels.shape[1:] == (scale * rows, scale * columns)
        and scale == _round_up_to_power_of_two(max(scale, 2))
        and scale * _round_up_to_power_of_two(class_count) <= MAX_KERNEL_VALUES
        and not options.align_corners
        and not torch.are_deterministic_algorithms_enabled()  # The kernel uses atomic additions.
        and _try_compile_kernel(pixels.device)
    )


@cache
def _try_compile_kernel(device: torch.device) -> bool:
    pixels = torch.zeros(1, 1, 1, 2, device=device)
    labels = torch.zeros(1, 2, 2, dtype=torch.long, device=device)
    return try_kernels(
        lambda: compute_with_kernel(pixels, labels, LossOptions()), "The segmentation loss"
    )


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
