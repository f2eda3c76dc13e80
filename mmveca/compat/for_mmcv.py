"""Patches for mmcv: a fallback `mmcv._ext` module, and deformable attention without a kernel.

mmcv-lite has no `mmcv._ext`, without which mmseg's and mmdet's models do not import. The fallback's
finder is the last on `sys.meta_path`, so a compiled `mmcv._ext` always takes priority. Remove the
fallback when mmcv has wheels for current torch.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

EXTENSION_MODULE = "mmcv._ext"
FALLBACK_ORIGIN = "mmveca's fallback ops"


def uses_fallback_ops() -> bool:
    """Return whether mmcv is installed without its compiled ops."""
    if find_spec("mmcv") is None:
        return False
    spec = find_spec(EXTENSION_MODULE)
    return spec is not None and spec.origin == FALLBACK_ORIGIN


def log_fallback_once() -> None:
    """Log that the fallback ops are in use, if they are, once per process."""
    if uses_fallback_ops():
        from mmveca.compat import mmcv_ops

        mmcv_ops.log_fallback_once()


class _FallbackImporter:
    """The finder and loader of the fallback `mmcv._ext`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name != EXTENSION_MODULE:
            return None
        if not any(Path(directory, "ops").is_dir() for directory in path or ()):
            return None
        return ModuleSpec(name, self, origin=FALLBACK_ORIGIN)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from mmveca.compat.mmcv_ops import find_op

        vars(module)["__getattr__"] = find_op


def install_fallback_importer() -> None:
    sys.meta_path.append(_FallbackImporter())


def patch_deformable_attention(module: Any) -> None:
    """Make mmcv's deformable attention run on devices and dtypes for which it has no kernel.

    mmcv-lite has no GPU kernel, so the layer uses the pure-torch implementation on every device.
    Compiled mmcv has no bf16 kernel, so under bf16 autocast the layer runs in fp32.
    """
    import torch
    from mmengine.utils import apply_to

    if uses_fallback_ops():
        module.IS_CUDA_AVAILABLE = False
        module.IS_MLU_AVAILABLE = False
    stock_forward = module.MultiScaleDeformableAttention.forward

    def is_bfloat16(value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16

    @wraps(stock_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        empty = self.value_proj.weight.new_empty(0, 0, dtype=torch.float32)
        if not is_bfloat16(empty @ empty):  # On any device, a product has autocast's dtype.
            return stock_forward(self, *args, **kwargs)
        args, kwargs = apply_to((args, kwargs), is_bfloat16, torch.Tensor.float)
        with torch.autocast(empty.device.type, enabled=False):
            return stock_forward(self, *args, **kwargs)

    module.MultiScaleDeformableAttention.forward = forward
