"""Helpers for a built model: unwrapping DDP and adapters, and keeping detector boxes in fp32."""

from __future__ import annotations

from typing import Any

from mmengine.model import BaseModel, is_model_wrapper
from mmengine.utils import apply_to
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

DETECTOR_HEADS = ("rpn_head", "bbox_head", "mask_head")


def unwrap_model(model: BaseModel) -> BaseModel:
    """Return the model inside a wrapper such as DDP, or `model` itself."""
    return model.module if is_model_wrapper(model) else model


def get_backbone(model: BaseModel) -> Any:
    """Return the backbone inside any wrappers and adapters such as LoRA, or None."""
    backbone = getattr(unwrap_model(model), "backbone", None)
    while isinstance(getattr(backbone, "module", None), nn.Module):
        backbone = backbone.module  # type: ignore[union-attr]
    return backbone


def list_training_batch_norms(model: nn.Module) -> list[nn.Module]:
    """Put `model` in training mode, and return its BatchNorm layers that are not frozen."""
    modules = model.train().modules()
    return [module for module in modules if isinstance(module, _BatchNorm) and module.training]


def has_adapter(model: BaseModel) -> bool:
    """Return whether an adapter such as `mmpretrain.LoRAModel` wraps the backbone."""
    return get_backbone(model) is not getattr(unwrap_model(model), "backbone", None)


def keep_frozen_weights(model: BaseModel) -> Any:
    """Stop an adapter from omitting the frozen weights from checkpoints, and return `model`."""
    if has_adapter(model):
        model.backbone._state_dict_hooks.clear()
    return model


def has_custom_method(module: nn.Module, stock_class: type, name: str) -> bool:
    """Return whether `module`'s method `name` comes from neither `stock_class` nor mmveca."""
    method = getattr(type(module), name, None)
    is_from_mmveca = getattr(method, "__module__", "").startswith("mmveca.")
    return method is not getattr(stock_class, name) and not is_from_mmveca


def keep_boxes_in_float32(detector: BaseModel) -> None:
    """Cast a detector's feature maps and head outputs to fp32. The layers stay under autocast.

    mmdet gives anchors and RoIs the dtype of the features and scores, and bf16 rounds x = 1101.3
    to 1104. mmcv's compiled RoIAlign also has no bf16 kernel.
    """
    modules = [getattr(detector, "neck", None) or detector.backbone]
    for name, module in detector.named_modules():
        if name.rpartition(".")[2] not in DETECTOR_HEADS:
            continue
        if isinstance(module, nn.ModuleList):  # A cascade has one head for each stage.
            modules.extend(module)
        else:
            modules.append(module)
    for module in modules:
        if _cast_outputs_to_float32 not in module._forward_hooks.values():
            module.register_forward_hook(_cast_outputs_to_float32)


def has_user_hooks(module: nn.Module) -> bool:
    """Return whether `module` has a forward hook other than that of `keep_boxes_in_float32`."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return any(hook is not _cast_outputs_to_float32 for hook in hooks)


def _cast_outputs_to_float32(_module: nn.Module, _inputs: object, outputs: object) -> object:
    return apply_to(outputs, _is_float_tensor, Tensor.float)


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
