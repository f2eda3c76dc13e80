"""The parts of a plain ViT, found in any library's tree of modules."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from mmveca.errors import OptionError
from mmveca.nn import VECANetwork

# The attributes of modules that move patches away from their row-major positions at the end.
REORDERING_ATTRIBUTES = {
    "detection_tokens": "appends detection tokens to the patches",
    "random_masking": "shuffles its patches",
}
RELATIVE_POSITION_NAMES = ("rel_pos", "relative_position")


class Encoder(NamedTuple):
    """One plain ViT.

    Attributes:
        projection: The convolution whose output is the grid of patches.
        blocks: The transformer layers, in the order in which they run.
        attentions: The self-attention module of each block.
    """

    projection: nn.Module
    blocks: list[nn.Module]
    attentions: list[nn.Module]


def find_encoders(model: nn.Module) -> list[Encoder]:
    """Return each plain ViT in `model`, or raise `OptionError` with the reason that there is none.

    A ViT is the innermost module that contains both a patch embedding and a stack of blocks. That
    excludes a text encoder or a decoder beside it.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(
            f"patch_attention takes a torch.nn.Module, not {type(model).__name__}. For a "
            "transformers pipeline, pass its `model` attribute."
        )
    encoders = [_describe_encoder(module) for module in _iter_encoder_modules(model)]
    if not encoders:
        raise OptionError(
            f"No attention was replaced in {type(model).__name__}, because it has no convolutional "
            "patch embedding beside a list of attention blocks. Pass a whole plain ViT, such as "
            "DINOv2, or a model that contains one."
        )
    return encoders


def _iter_encoder_modules(module: nn.Module) -> Iterator[nn.Module]:
    inner_modules = [inner for child in module.children() for inner in _iter_encoder_modules(child)]
    if inner_modules:
        yield from inner_modules
    elif _list_projections(module) and _list_stacks(module):
        yield module


def _list_projections(module: nn.Module) -> list[nn.Module]:
    """List the last convolution of each embedding module. A hybrid ViT's has a CNN before it."""
    if "Embed" not in type(module).__name__:
        return [inner for child in module.children() for inner in _list_projections(child)]
    convolutions: list[nn.Module] = [
        inner
        for name, inner in module.named_modules()
        if isinstance(inner, nn.Conv2d) and "lora_" not in name  # An adapter can be disabled.
    ]
    return convolutions[-1:]


def _list_attentions(module: nn.Module) -> list[nn.Module]:
    """List the innermost attention modules."""
    attentions = [inner for child in module.children() for inner in _list_attentions(child)]
    if not attentions and "Attention" in type(module).__name__:
        return [module]
    return attentions


def _list_stacks(module: nn.Module) -> list[nn.Module]:
    """List the containers of attention blocks."""
    containers = (nn.ModuleList, nn.Sequential)
    stacks = (inner for inner in module.modules() if isinstance(inner, containers))
    return [stack for stack in stacks if _list_attentions(stack)]


def _describe_encoder(module: nn.Module) -> Encoder:
    cause = _find_unsupported_feature(module)
    if cause:
        raise OptionError(
            f"patch_attention cannot replace the attention of {type(module).__name__}, which "
            f"{cause}. It needs a plain ViT, such as DINOv2, in which every block attends to the "
            "whole image with no mask or bias."
        )
    (stack,) = _list_stacks(module)
    blocks = [block for block in stack.children() if _list_attentions(block)]
    attentions = _list_attentions(stack)
    for attention in attentions:
        _check_implementation(attention)
    return Encoder(_list_projections(module)[0], blocks, attentions)


def _find_unsupported_feature(module: nn.Module) -> str | None:
    """Describe what the modules show that gathered attention cannot do. A call may show more."""
    if isinstance(module, VECANetwork):
        return "already attends through core tokens"
    stack, *other_stacks = _list_stacks(module)
    widths = {_get_width(attention) for attention in _list_attentions(stack)}
    if other_stacks or len(widths) > 1 or len(_list_projections(module)) > 1:
        return "is hierarchical, with several stages of blocks"
    if any(len(_list_attentions(block)) > 1 for block in stack.children()):
        return "has several attention modules in one block"
    if any(isinstance(inner, nn.Conv2d) for inner in stack.modules()):
        return "is hierarchical or convolutional, with convolutions inside its blocks"
    if any(getattr(block, "window_size", 0) for block in stack.children()):
        return "attends within windows"
    for name, _ in module.named_parameters():
        if any(word in name for word in RELATIVE_POSITION_NAMES):
            return f"adds a relative position bias to its attention ({name})"
    for attribute, cause in REORDERING_ATTRIBUTES.items():
        if any(hasattr(inner, attribute) for inner in module.modules()):
            return cause
    return None


def _get_width(attention: nn.Module) -> int | None:
    linears = (inner for inner in attention.modules() if isinstance(inner, nn.Linear))
    return next((linear.in_features for linear in linears), None)


def _check_implementation(attention: nn.Module) -> None:
    """Raise `OptionError` if `attention` is configured to bypass torch's attention function."""
    config = getattr(attention, "config", None)
    implementation = getattr(config, "_attn_implementation", "sdpa")
    if implementation != "sdpa":
        raise OptionError(
            f"No attention was replaced, because the model's attn_implementation is "
            f"{implementation!r}. Load it with attn_implementation='sdpa'."
        )
    if not getattr(attention, "fused_attn", True):
        raise OptionError(
            "No attention was replaced, because timm's fused attention is off. Call "
            "timm.layers.set_fused_attn(True) before creating the model."
        )
