"""RoIAlign on all levels of a feature pyramid at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mmcv.ops
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torchvision.ops import roi_align

from mmveca.heads.rcnn import device
from mmveca.nn.runtime import disable_autocast


class RoIPooler:
    """Pools RoIs from one batch's `[B, C, H, W]` feature maps.

    With the kernels, the maps become the rows of one `[pixels, C]` table in their own dtype, and
    the gradients of all calls accumulate in one fp32 buffer.
    """

    def __init__(self, feature_maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        self.strides = strides
        self.uses_kernels = device.can_use_kernels(feature_maps[0]) and not _is_deterministic()
        if not self.uses_kernels:
            self.feature_maps = [level.float().contiguous() for level in feature_maps]
            return
        layout = []
        first_pixel = 0
        for level, stride in zip(feature_maps, strides, strict=True):
            layout.append((first_pixel, *level.shape[2:], stride))
            first_pixel += level.numel() // level.shape[1]
        self.layout = device.copy_to_device(layout, feature_maps[0].device, torch.long)
        self.gradients: list[Tensor] = []
        self.table = _BuildTable.apply(self.gradients, *feature_maps)

    def extract_features(self, rois: Tensor, extractor: Any) -> Tensor:
        """Compute what a `SingleRoIExtractor` returns for `[N, 5]` RoIs."""
        layer = extractor.roi_layers[0]
        levels = extractor.map_roi_levels(rois, extractor.num_inputs)
        return self.align_rois(rois, levels, layer.output_size[0], layer.sampling_ratio)

    def align_rois(self, rois: Tensor, levels: Tensor, size: int, sampling_ratio: int) -> Tensor:
        """Pool each RoI from its level into `[N, C, size, size]`, with aligned RoIAlign."""
        if self.uses_kernels:
            indices = rois.contiguous(), levels.contiguous(), self.layout
            pooled = _AlignRoIs.apply(self.table, self.gradients, indices, size, sampling_ratio)
            return pooled.permute(0, 3, 1, 2)
        sorted_levels, order = levels.clamp(0, len(self.strides) - 1).sort(stable=True)
        numbers = torch.arange(len(self.strides), device=levels.device)
        groups = rois[order].split((sorted_levels == numbers[:, None]).sum(dim=1).tolist())
        with disable_autocast(rois.device):
            parts = [
                _align_level(level, group, size, stride, sampling_ratio)
                for level, group, stride in zip(
                    self.feature_maps, groups, self.strides, strict=True
                )
            ]
        return torch.cat(parts).index_select(0, order.argsort())


def _is_deterministic() -> bool:
    return torch.is_grad_enabled() and torch.are_deterministic_algorithms_enabled()


def _align_level(level: Tensor, rois: Tensor, size: int, stride: int, ratio: int) -> Tensor:
    if _is_deterministic() and len(rois):  # `compat/determinism.py` replaces mmcv's gradient
        return mmcv.ops.roi_align(level, rois.contiguous(), size, 1 / stride, ratio, "avg", True)
    if _is_deterministic():
        return level.new_zeros(0, level.shape[1], size, size) + level[:0].sum()  # for DDP
    return roi_align(level, rois, size, 1 / stride, ratio, aligned=True)


class _BuildTable(torch.autograd.Function):
    """Concatenates the levels' pixels. Its backward pass runs after that of each `_AlignRoIs`."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *feature_maps: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients = gradients
        levels = [level.permute(0, 2, 3, 1) for level in feature_maps]
        ctx.shapes = [level.shape for level in levels]
        table = torch.cat([level.flatten(0, 2) for level in levels])
        ctx.dtype = table.dtype
        return table

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        parts = ctx.gradients.pop().to(ctx.dtype).split([shape[:3].numel() for shape in ctx.shapes])
        levels = [part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True)]
        return None, *(level.permute(0, 3, 1, 2) for level in levels)


class _AlignRoIs(torch.autograd.Function):
    """Passes the table's gradient through the shared list `gradients`, and not through autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        gradients: list[Tensor],
        indices: tuple[Tensor, Tensor, Tensor],
        size: int,
        sampling_ratio: int,
    ) -> Tensor:
        ctx.gradients = gradients
        ctx.table_shape = table.shape
        ctx.arguments = *indices, sampling_ratio
        pooled = table.new_empty(len(indices[0]), size, size, table.shape[1])
        device.import_kernels().align_rois(table, pooled, *ctx.arguments, is_backward=False)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if not ctx.gradients:
            ctx.gradients.append(gradient.new_zeros(ctx.table_shape, dtype=torch.float32))
        kernels = device.import_kernels()
        kernels.align_rois(
            ctx.gradients[0], gradient.contiguous(), *ctx.arguments, is_backward=True
        )
        return (None,) * 5
