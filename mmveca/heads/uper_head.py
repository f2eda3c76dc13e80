"""UperNet's head, with mmseg's parameters and results, for about half of the multiply-adds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmengine.model.utils import _BatchNormXd
from mmengine.registry import MODELS
from mmseg.models import UPerHead
from torch import Tensor, nn

from mmveca.heads.convolutions import convolve, is_cpu_inference, is_standard_conv
from mmveca.heads.upsampled import add_upsampled_convs, upsample_bilinear
from mmveca.heads.winograd import convolve_3x3
from mmveca.nn.fast import ScratchBuffer
from mmveca.nn.runtime import UnmodifiedCheck, is_experimental_gpu

NORM_TYPES = (nn.BatchNorm2d, nn.SyncBatchNorm, _BatchNormXd, nn.GroupNorm)
_has_unmodified_modules = UnmodifiedCheck(
    ConvModule, nn.Conv2d, *NORM_TYPES, nn.ReLU, nn.GELU, nn.SiLU
)


@MODELS.register_module()
class FastUPerHead(UPerHead):
    """A replacement for `UPerHead`, with the same options and checkpoints.

    A layer that has a hook, or that was replaced, runs through its own `forward`.
    """

    def _forward_feature(self, inputs: Sequence[Tensor]) -> Tensor:
        *finer_inputs, coarsest = self._transform_inputs(inputs)
        scratch = ScratchBuffer()
        pooled = torch.cat((coarsest, *self.psp_modules(coarsest)), dim=1)
        merged = _apply_conv_module(self.bottleneck, pooled, scratch)
        levels = [merged]
        for index in reversed(range(len(finer_inputs))):
            lateral = _apply_conv_module(self.lateral_convs[index], finer_inputs[index], scratch)
            merged = self._resize_like(merged, lateral)
            if is_cpu_inference(lateral):
                merged.add_(lateral)
            else:
                merged = lateral + merged
            levels.insert(0, _apply_conv_module(self.fpn_convs[index], merged, scratch))
        return self._fuse_levels(levels, scratch)

    def _fuse_levels(self, levels: list[Tensor], scratch: ScratchBuffer) -> Tensor:
        """Apply `fpn_bottleneck` to all levels at the finest size, which dominates mmseg's cost."""
        finest, *coarser_levels = levels
        module = self.fpn_bottleneck
        if not (_is_unmodified(module) and is_standard_conv(module.conv, 3)):
            resized = [self._resize_like(level, finest) for level in coarser_levels]
            return module(torch.cat((finest, *resized), dim=1))
        finest_weight, *coarser_weights = module.conv.weight.split(self.channels, dim=1)
        output = convolve_3x3(finest, finest_weight, module.conv.bias, scratch)
        output = add_upsampled_convs(output, coarser_levels, coarser_weights, self.align_corners)
        return _apply_norm_and_activation(module, output)

    def _resize_like(self, features: Tensor, like: Tensor) -> Tensor:
        # On a GPU, `interpolate` would run in fp32, and its backward pass uses atomic additions.
        if is_experimental_gpu(features.device):
            return upsample_bilinear(features, like.shape[2:], self.align_corners)
        return F.interpolate(
            features, like.shape[2:], mode="bilinear", align_corners=self.align_corners
        )


def _apply_conv_module(module: ConvModule, features: Tensor, scratch: ScratchBuffer) -> Tensor:
    """Compute `module(features)`, with the faster convolutions unless `module` was modified."""
    if not _is_unmodified(module):
        return module(features)
    return _apply_norm_and_activation(module, convolve(module.conv, features, scratch))


def _apply_norm_and_activation(module: ConvModule, features: Tensor) -> Tensor:
    """Apply the layers that follow the convolution. `features` may be modified in place."""
    norm = module.norm
    activation = getattr(module, "activate", None)
    if is_cpu_inference(features) and type(activation) is nn.ReLU and _is_eval_batch_norm(norm):
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias - norm.running_mean * scale
        torch.addcmul(shift[:, None, None], features, scale[:, None, None], out=features)
        return features.relu_()
    if norm is not None:
        features = norm(features)
    if activation is not None:
        features = activation(features)
    return features


def _is_unmodified(module: ConvModule) -> bool:
    return _has_unmodified_modules(module) and module.order == ("conv", "norm", "act")


def _is_eval_batch_norm(norm: Any) -> bool:
    """Return whether `norm` is an affine BatchNorm that uses its running statistics."""
    return getattr(norm, "running_var", None) is not None and norm.affine and not norm.training
