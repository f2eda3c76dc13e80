"""A workaround for `torch.optim.Muon`, which always orthogonalizes in bf16.

On a CPU without bf16 instructions, that is about 100 times slower than fp32. Remove this module
when Muon accepts a dtype.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Float32OnCpu(TorchFunctionMode):
    """A context in which `tensor.bfloat16()` returns an fp32 copy of a CPU tensor."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.bfloat16 and args[0].device.type == "cpu":
            return args[0].to(torch.float32, copy=True)
        return func(*args, **(kwargs or {}))
