"""Selection of the Triton kernels, and host-to-device copies that do not synchronise."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mmveca.nn.runtime import supports_kernels, try_kernels


def import_kernels() -> Any:
    """Import `kernels.py`, and with it Triton, on first use."""
    return import_module("mmveca.heads.rcnn.kernels")


def can_use_kernels(tensor: Tensor) -> bool:
    """Return whether the Triton kernels can process `tensor`."""
    return supports_kernels(tensor) and tensor.dtype != torch.float64 and _try_kernel(tensor.device)


@cache
def _try_kernel(device: torch.device) -> bool:
    boxes = torch.zeros(1, 1, 4, device=device)
    return try_kernels(
        lambda: import_kernels().suppress_boxes(boxes, boxes[..., 0] == 0, 0.5, 1), "Mask R-CNN"
    )


def copy_to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy an array or nested list to `device`, through pinned memory if that is a GPU."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
