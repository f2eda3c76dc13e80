"""Parameter and multiply-add counts, computed on the meta device.

On the meta device, fused attention falls back to matrix products, which torch's FLOP counter
counts. On a CPU it would count attention as zero. Elementwise operations are not counted.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from mmveca.nn import VECANetwork
from mmveca.predict.model_builder import build_model
from mmveca.tasks import get_task
from mmveca.wrappers import get_backbone


@dataclass
class Cost:
    """Parameter counts, and multiply-adds for one image. One multiply-add is two FLOPs.

    Attributes:
        size: The image's height and width in pixels.
        backbone_reference: Multiply-adds with every token through every layer, as papers count.
        backbone_as_run: Multiply-adds of the optimized inference path that a CPU takes.
        head: Multiply-adds of the neck and the heads.
    """

    size: tuple[int, int]
    parameters: int
    backbone_parameters: int
    backbone_reference: int
    backbone_as_run: int
    head: int

    @property
    def total(self) -> int:
        return self.backbone_reference + self.head


def count_multiply_adds(function: Callable[[], object]) -> int:
    """Call `function` without gradients, and return the multiply-adds that it performs."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops() // 2


def count_cost(cfg: Config, size: tuple[int, int] | None = None) -> Cost:
    """Count the cost of `cfg`'s model for one image of `size`, by default the config's own."""
    task = get_task(cfg)
    size = size or task.get_input_size(cfg)
    with torch.device("meta"):
        model = build_model(cfg)
    model.to("meta").requires_grad_(False)
    backbone = get_backbone(model)
    images = torch.empty(1, getattr(backbone, "in_channels", 3), *size, device="meta")
    # A segmentor may resize the images before its backbone.
    extract_features = getattr(model, "extract_backbone_features", backbone)

    features: list[Tensor] = []
    backbone_as_run = count_multiply_adds(lambda: features.extend(extract_features(images)))
    backbone_reference = backbone_as_run
    if isinstance(backbone, VECANetwork):
        backbone.fast_forms = False
        backbone_reference = count_multiply_adds(lambda: extract_features(images))
    with _keep_integer_values(model):
        head = count_multiply_adds(lambda: task.run_head(model, tuple(features), size))
    return Cost(
        size=size,
        parameters=_count_parameters(model),
        backbone_parameters=_count_parameters(backbone),
        backbone_reference=backbone_reference,
        backbone_as_run=backbone_as_run,
        head=head,
    )


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


class _HostIntegerMode(TorchDispatchMode):
    """Keeps int64 tensors off the meta device until an operation mixes them with a meta tensor."""

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_meta = [leaf.is_meta for leaf in tree_flatten(args)[0] if isinstance(leaf, Tensor)]
        if any(is_meta):
            if not all(is_meta):
                args = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
        elif op is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.long:
            kwargs = dict(kwargs, device=args[0].device)
        return op(*args, **kwargs)


def _keep_integer_values(model: nn.Module) -> AbstractContextManager[Any]:
    """Return a context in which deformable attention can read its feature map sizes back."""
    if any("Deformable" in type(module).__name__ for module in model.modules()):
        return _HostIntegerMode()
    return nullcontext()
