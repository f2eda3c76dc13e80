"""A check that each head receives feature maps of the strides that its config declares.

A plain ViT has one stride, so a head that was configured for a pyramid can run without an error
and still compute wrong anchors or RoIs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.model import BaseModel
from torch import nn

from mmveca.errors import TOOLBOX_EXTRAS, OptionError
from mmveca.heads.pyramid import SCALES
from mmveca.nn import VECANetwork

# The side of the dummy feature map, in patches. At 16 times the patch stride, one cell remains.
DUMMY_GRID_SIZE = 16
DETR_STRIDES = (8, 16, 32, 64, 128)


class StrideDeclaration(NamedTuple):
    """The strides that one module expects, and whether the actual strides satisfy it."""

    strides: Sequence[float]
    is_satisfied: bool


def check_feature_strides(model: BaseModel) -> None:
    """Raise `OptionError` if a module after a VECA backbone expects other strides than it gets."""
    backbone = getattr(model, "backbone", None)
    if not isinstance(backbone, VECANetwork) or backbone.out_type != "featmap":
        return
    if backbone.output_cls_token:
        _check_class_token_is_used(model)
    if getattr(model, "detail", None):  # The second encoder adds feature maps of its own.
        return
    actual_strides = _measure_strides(model, backbone)
    for name, declaration in _iter_model_declarations(model, actual_strides):
        if not declaration.is_satisfied:
            raise OptionError(
                f"model.{name} expects feature maps of the strides "
                f"{_format_numbers(declaration.strides)}, and gets "
                f"{_format_numbers(actual_strides)}. {_suggest_neck(declaration.strides, backbone)}"
            )


def _check_class_token_is_used(model: BaseModel) -> None:
    """Raise `OptionError` if a stock module would get the pairs that only `DPTHead` accepts."""
    names = ["decode_head", "auxiliary_head", "rpn_head", "bbox_head", "head"]
    if getattr(model, "neck", None):
        names = ["neck"]
    for name in names:
        module_class = type(getattr(model, name, None))
        package = module_class.__module__.partition(".")[0]
        if package in (*TOOLBOX_EXTRAS, "mmveca") and module_class.__name__ != "DPTHead":
            raise OptionError(
                f"model.{name} is a {module_class.__name__}, which takes feature maps, but "
                "model.backbone.output_cls_token=True pairs each with a class token, as DPTHead "
                f"needs. Remove that option, or model.{name}."
            )


@torch.no_grad()
def _measure_strides(model: BaseModel, backbone: VECANetwork) -> list[float]:
    """Return the strides of the neck's outputs in pixels, by running it on dummy feature maps."""
    shape = (1, backbone.embed_dims, DUMMY_GRID_SIZE, DUMMY_GRID_SIZE)
    feature_maps = [backbone.final_norm.weight.new_zeros(shape)] * len(backbone.out_indices)
    neck = getattr(model, "neck", None)
    if neck:
        training_modes = {module: module.training for module in neck.modules()}
        try:
            feature_maps = neck.eval()(tuple(feature_maps))
        except (AssertionError, IndexError, RuntimeError) as error:
            raise OptionError(
                f"{type(neck).__name__} cannot take the backbone's {len(feature_maps)} feature "
                f"map(s) of {backbone.embed_dims} channels ({error!r}). Make its in_channels match "
                "model.backbone.out_indices, or use a SimplePyramid."
            ) from None
        finally:
            for module, is_training in training_modes.items():
                module.training = is_training
    image_size = DUMMY_GRID_SIZE * backbone.patch_size
    tensors = [output for output in feature_maps if isinstance(output, torch.Tensor)]
    return [image_size / tensor.shape[-1] for tensor in tensors]


def _iter_model_declarations(
    model: nn.Module, actual_strides: list[float]
) -> Iterator[tuple[str, StrideDeclaration]]:
    """Yield each declaration in `model`, with its config key relative to `model`."""
    if actual_strides:
        for name, module in model.named_modules():
            for declaration in _iter_module_declarations(name, module, actual_strides):
                yield name, declaration
    level_count = getattr(model, "num_feature_levels", 0)  # a deformable DETR
    if level_count:
        is_satisfied = level_count == len(actual_strides)
        yield "num_feature_levels", StrideDeclaration(DETR_STRIDES[:level_count], is_satisfied)


def _iter_module_declarations(
    name: str, module: Any, actual_strides: list[float]
) -> Iterator[StrideDeclaration]:
    """Yield the strides that `module` declares, in any of the toolboxes' conventions."""
    # A dense detection head generates anchors for each level.
    prior_generator = getattr(module, "prior_generator", None)
    if prior_generator:
        strides = [np.ravel(stride)[0] for stride in prior_generator.strides]
        yield StrideDeclaration(strides, strides == actual_strides)

    # An RoI extractor reads the first levels. A semantic one reads another head's output.
    strides = list(getattr(module, "featmap_strides", None) or ())
    if strides and hasattr(module, "roi_layers"):
        is_prefix = strides == actual_strides[: len(strides)]
        yield StrideDeclaration(strides, is_prefix or "semantic" in name)

    # An mmseg head selects levels by `in_index`, and uses only the ratios of its strides.
    strides = list(getattr(module, "feature_strides", None) or ())
    if strides:
        selected_strides = np.take(actual_strides, module.in_index, mode="wrap")
        yield StrideDeclaration(strides, _are_proportional(strides, selected_strides))
    elif hasattr(module, "in_index") and np.max(module.in_index) >= len(actual_strides):
        strides = [4 * 2**level for level in range(np.max(module.in_index) + 1)]
        yield StrideDeclaration(strides, False)

    # Mask2Former's pixel decoder reads every level.
    level_count = getattr(module, "num_input_levels", 0)
    if level_count:
        strides = list(getattr(module, "strides", actual_strides))[:level_count]
        has_all_levels = level_count == len(actual_strides)
        is_satisfied = has_all_levels and _are_proportional(strides, actual_strides)
        yield StrideDeclaration(strides, is_satisfied)


def _are_proportional(first: Any, second: Any) -> bool:
    return len(set(np.divide(first, second))) == 1


def _suggest_neck(strides: Sequence[float], backbone: VECANetwork) -> str:
    """Return advice with a `SimplePyramid` config that produces `strides`, if one can."""
    scales = [backbone.patch_size / stride for stride in strides]
    # `num_outs` adds the coarser levels by pooling.
    explicit_scales = [scale for scale in scales if scale >= 0.5] or scales[:1]
    is_octave_pyramid = all(np.diff(np.log2(scales)) == -1)
    if not (is_octave_pyramid and set(explicit_scales) <= set(SCALES)):
        return "Give it the strides that it gets, or change the neck."
    return (
        'Set model.neck = dict(_delete_=True, type="SimplePyramid", '
        f"in_channels={backbone.embed_dims}, scales=[{_format_numbers(explicit_scales)}], "
        f"num_outs={len(scales)})."
    )


def _format_numbers(numbers: Sequence[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers)
