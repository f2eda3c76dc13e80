"""Linear layers in oneDNN, and a feed-forward network that reuses its memory."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mmveca.nn.block import swiglu
from mmveca.nn.runtime import is_eager_cpu, is_onednn_faster_than_blas


def should_use_onednn(inputs: Tensor) -> bool:
    """Return whether oneDNN's linear kernel supports `inputs`, and is the faster one here."""
    return _can_use_onednn(inputs) and is_onednn_faster_than_blas()


def _can_use_onednn(inputs: Tensor) -> bool:
    return (
        is_eager_cpu(inputs)
        and inputs.dtype == torch.float32
        and not torch.is_grad_enabled()  # the kernel has no backward pass
        and torch.backends.mkldnn.is_available()
    )


def _apply_onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _can_use_onednn(input):
        return F.linear(input, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(input, weight.contiguous(), bias, "none", [], "")


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` in the library that is faster on this machine."""
    if should_use_onednn(inputs):
        return _apply_onednn_linear(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


class OneDnnLinearMode(TorchFunctionMode):
    """A thread-local context in which `F.linear` runs in oneDNN, except on `excluded_weights`."""

    def __init__(self, *excluded_weights: Tensor) -> None:
        super().__init__()
        self.excluded_weights = excluded_weights

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not any(args[1] is weight for weight in self.excluded_weights):
            func = _apply_onednn_linear
        return func(*args, **(kwargs or {}))


class ScratchBuffer:
    """Memory that all chunks and layers of one forward pass reuse.

    The CPU allocator returns large blocks to the operating system. The resulting page faults took
    up to a sixth of the Base model's time at 1024 px.
    """

    def __init__(self) -> None:
        self._memory: Tensor | None = None

    def get_matrix(self, rows: int, columns: int, like: Tensor) -> Tensor:
        """Return an uninitialized `[rows, columns]` view, which is valid until the next call."""
        if self._memory is None or self._memory.numel() < rows * columns:
            self._memory = like.new_empty(rows * columns)
        return self._memory[: rows * columns].view(rows, columns)


def apply_feed_forward(
    fc1: nn.Linear, fc2: nn.Linear, tokens: Tensor, scratch: ScratchBuffer | None
) -> Tensor:
    """Compute `BaseBlock.feed_forward` for inference, with the hidden layer in `scratch` if any."""
    if scratch is None:
        in_place = tokens.is_cpu and not torch.is_grad_enabled()
        return fc2(_apply_activation(fc1(tokens), fc2, in_place=in_place))
    rows = tokens.flatten(0, 1)
    hidden = scratch.get_matrix(len(rows), fc1.out_features, like=rows)
    torch.addmm(fc1.bias, rows, fc1.weight.T, out=hidden)
    return fc2(_apply_activation(hidden, fc2, in_place=True)).view_as(tokens)


def _apply_activation(hidden: Tensor, fc2: nn.Linear, *, in_place: bool) -> Tensor:
    """Apply SwiGLU if `hidden` is twice as wide as the input of `fc2`, and GELU otherwise."""
    if hidden.shape[-1] == fc2.in_features:
        if in_place:
            return torch.ops.aten.gelu_(hidden)
        return F.gelu(hidden)
    if in_place:
        gate, value = hidden.chunk(2, dim=-1)
        return F.silu(gate, inplace=True).mul_(value)
    return swiglu(hidden)
