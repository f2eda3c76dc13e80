"""Skeletons of timm's ViTs: models on the meta device, with shapes and options but no data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mmveca.distill.frozen_vit import import_vit_library

VIT_MODULES = ["vision_transformer", "deit", "eva"]  # the modules of timm that define plain ViTs


class _SkipInitialization(TorchFunctionMode):
    """Skips in-place operations, which take most of the time of building a model without data."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")  # `nn.init` passes it by keyword.
        is_in_place = func.__name__.endswith("_") and not func.__name__.endswith("__")
        if is_in_place and getattr(tensor, "is_meta", False):
            return tensor
        return func(*args, **kwargs)


def build_skeleton(architecture: str, **options: Any) -> Any:
    """Build timm's `architecture` on the meta device, without a classifier."""
    timm = import_vit_library("timm")
    with torch.random.fork_rng(devices=[]), torch.device("meta"), _SkipInitialization():
        return timm.create_model(architecture, num_classes=0, **options)


@cache
def build_one_layer_skeleton(architecture: str) -> Any:
    """Return the skeleton of `architecture` with only its first layer, or None if it has none."""
    try:
        return build_skeleton(architecture, depth=1)
    except AssertionError:  # Sapiens2 has an option for each layer. VECA cannot represent it.
        return None


def iter_one_layer_skeletons(patch_size: int | None = None) -> Iterator[tuple[str, Any]]:
    """Yield each ViT architecture in timm's registry, with its one-layer skeleton.

    To save time, skip those whose name states another `patch_size`, if that is given.
    """
    for architecture in import_vit_library("timm").list_models(module=VIT_MODULES):
        if patch_size and "_patch" in architecture and f"_patch{patch_size}_" not in architecture:
            continue
        skeleton = build_one_layer_skeleton(architecture)
        if skeleton is not None:
            yield architecture, skeleton
