"""Run-time checks that select an implementation: tracing, autocast, hardware, and user hooks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, wraps
from importlib.util import find_spec
from threading import RLock
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.modules import module as torch_module

from mmveca.console import warn_once

_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
STANDARD_TENSOR_TYPES = (nn.Parameter, Tensor, FakeTensor, type(None))
HAS_KERNEL_SUPPORT = torch.__version__ >= "2.9" and find_spec("triton") is not None
MAX_CACHED_SHAPES = 64  # for each cached function
Function = TypeVar("Function", bound=Callable[..., Any])
MAX_CUDNN_PLANS = 24  # approximately what one image size with eight core counts needs
_cudnn_planned_shapes: set[tuple[torch.Size, torch.Size]] = set()


def is_tracing() -> bool:
    """Return whether torch.compile, torch.export or the tracer is recording a graph."""
    return _is_compiling() or torch.jit.is_tracing()


def cache_by_shape(function: Function) -> Function:
    """Cache `function(*sizes, like)` by `sizes` and by the device and dtype of the tensor `like`.

    Callers must not modify a result. Traced code computes it, since its sizes may be symbolic.
    """
    recent: dict[Any, Any] = {}
    captured: dict[Any, Any] = {}  # CUDA graphs hold their addresses, so none is evicted.
    lock = RLock()

    @wraps(function)
    def get_cached(*arguments: Any) -> Any:
        like = arguments[-1]
        if is_tracing() or type(like) not in (Tensor, nn.Parameter) or _is_transformed():
            return function(*arguments)
        key = (*arguments[:-1], like.device, like.dtype)
        with lock:
            if key in captured:
                return captured[key]
            if like.is_cuda and torch.cuda.is_current_stream_capturing():
                if key not in recent:
                    # A tensor computed during capture has no values until the graph is replayed.
                    return function(*arguments)
                return captured.setdefault(key, recent.pop(key))
            if key not in recent:
                if len(recent) == MAX_CACHED_SHAPES:
                    del recent[next(iter(recent))]
                with torch.inference_mode(False), torch.no_grad(), disable_autocast(like.device):
                    recent[key] = function(*arguments)
            return recent[key]

    return cast(Function, get_cached)


def _is_transformed() -> bool:
    """Return whether new tensors may be fake or wrapped, by a dispatch mode or by `torch.func`."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


@dataclass
class _ExperimentalState:
    is_enabled: bool = os.environ.get("MMVECA_EXPERIMENTAL") == "1"


_experimental = _ExperimentalState()


def is_experimental_enabled() -> bool:
    """Return whether code paths that have not yet been tested on a GPU are enabled."""
    return _experimental.is_enabled


@contextmanager
def enable_experimental(condition: bool = True) -> Iterator[None]:
    """Within the block, and if `condition` holds, act as `MMVECA_EXPERIMENTAL=1` does."""
    was_enabled = _experimental.is_enabled
    _experimental.is_enabled = was_enabled or condition
    try:
        yield
    finally:
        _experimental.is_enabled = was_enabled


def is_experimental_gpu(device: torch.device) -> bool:
    """Return whether `device` is a GPU on which the experimental paths are enabled."""
    return device.type == "cuda" and is_experimental_enabled()


def supports_kernels(tensor: Tensor) -> bool:
    """Return whether the experimental Triton kernels are enabled, and can take `tensor`."""
    return is_experimental_enabled() and is_on_supported_gpu(tensor)


def is_on_supported_gpu(tensor: Tensor) -> bool:
    """Return whether Triton and CUDA graphs can take `tensor`: an NVIDIA GPU from Ampere on."""
    if not (HAS_KERNEL_SUPPORT and tensor.is_cuda and torch.version.cuda):
        return False
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return False
    if not is_tracing() and (
        type(tensor) is not Tensor or torch._C._are_functorch_transforms_active()
    ):
        return False
    return torch.cuda.get_device_capability(tensor.device)[0] >= 8


def try_kernels(run_kernels: Callable[[], object], operation_name: str) -> bool:
    """Return whether `run_kernels` succeeds, and warn if it does not."""
    try:
        run_kernels()
    except Exception as error:  # For example, Triton finds no C compiler.
        warn_once(
            f"{operation_name} runs several times slower on this GPU than it could. Its kernels "
            f"need Triton and a C compiler, and building them gave {error!r}."
        )
        return False
    return True


def requires_backward(module: nn.Module, inputs: Tensor) -> bool:
    """Return whether calling `module` on `inputs` saves activations for a backward pass."""
    return torch.is_grad_enabled() and (
        inputs.requires_grad or any(parameter.requires_grad for parameter in module.parameters())
    )


def is_eager_cpu(tensor: Tensor) -> bool:
    """Return whether ops on `tensor` run eagerly on a CPU without autocast, so `out=` is safe."""
    if is_tracing() or tensor.device.type != "cpu":
        return False
    try:
        return not torch.is_autocast_enabled("cpu")
    except TypeError:  # before torch 2.4
        return not torch.is_autocast_cpu_enabled()


def is_onednn_faster_than_blas() -> bool:
    """Return whether this is an AMD CPU with AVX-512, on which oneDNN is faster than MKL."""
    return _is_amd_with_avx512() and bool(torch.backends.mkldnn.enabled)


@cache
def _is_amd_with_avx512() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # older torch
        return False
    cpu: Any = torch.cpu.get_capabilities()
    is_amd = cpu.get("cpu_name", "").startswith("AMD")
    return bool(is_amd and cpu.get("avx512_f") and torch.backends.mkl.is_available())


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Convert `tensor` to fp32, unless it is fp64."""
    if tensor.dtype == torch.float64:
        return tensor
    return tensor.float()


def _is_cpu_bf16_training(tensor: Tensor) -> bool:
    is_cpu_bf16 = tensor.device.type == "cpu" and tensor.dtype == torch.bfloat16
    return is_cpu_bf16 and tensor.requires_grad and not is_tracing()


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `scaled_dot_product_attention` with the fastest backend and precision."""
    if q.is_cuda and _is_compiling():
        # One compiled graph serves many shapes, and cuDNN would build a plan for each of them.
        backends = torch.nn.attention.SDPBackend
        allowed = [backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]
        with torch.nn.attention.sdpa_kernel(allowed):
            return scaled_dot_product_attention(q, k, v, bias)
    if q.is_cuda and not is_tracing() and _exceeds_cudnn_plan_limit(q, k):
        with _disable_cudnn_attention():
            return scaled_dot_product_attention(q, k, v, bias)
    if not _is_cpu_bf16_training(v):
        return scaled_dot_product_attention(q, k, v, bias)
    # On a CPU, attention's backward kernel is slower in bf16 than in fp32.
    if bias is not None:
        bias = bias.float()
    with disable_autocast(v.device):
        return scaled_dot_product_attention(q.float(), k.float(), v.float(), bias).to(v.dtype)


def _exceeds_cudnn_plan_limit(q: Tensor, k: Tensor) -> bool:
    """Return whether this shape came after the first `MAX_CUDNN_PLANS` distinct shapes.

    cuDNN takes up to a second to build a plan for each new shape.
    """
    shape = (q.shape, k.shape)
    if len(_cudnn_planned_shapes) < MAX_CUDNN_PLANS:
        _cudnn_planned_shapes.add(shape)
    return shape not in _cudnn_planned_shapes


@contextmanager
def _disable_cudnn_attention() -> Iterator[None]:
    cuda = torch.backends.cuda
    can_disable = getattr(cuda, "cudnn_sdp_enabled", bool)() and cuda.math_sdp_enabled()
    if can_disable:
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if can_disable:
            cuda.enable_cudnn_sdp(True)


def disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context without autocast on `device`. The meta device has no autocast."""
    if device.type == "meta":
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


class UnmodifiedCheck:
    """A predicate that a module and its descendants are unmodified instances of `classes`.

    An optimized implementation uses a module's weights without calling it. It is therefore correct
    only if there is no subclass, hook, replaced `forward` or tensor subclass that it would skip.
    """

    def __init__(self, *classes: type[nn.Module]) -> None:
        self.original_forwards: dict[type, Callable[..., Any]] = {
            module_class: module_class.forward for module_class in classes
        }

    def __call__(self, module: nn.Module) -> bool:
        return not has_global_hooks() and self._is_unmodified(module)

    def _is_unmodified(self, module: Any) -> bool:
        return (
            self.original_forwards.get(type(module)) is type(module).forward
            and "forward" not in module.__dict__
            and getattr(module, "_compiled_call_impl", None) is None
            and not has_hooks(module)
            and (is_tracing() or _has_standard_parameters(module))
            and all(
                child is None or self._is_unmodified(child) for child in module._modules.values()
            )
        )


def _has_standard_parameters(module: nn.Module) -> bool:
    parameters = module._parameters.values()
    return all(type(parameter) in STANDARD_TENSOR_TYPES for parameter in parameters)


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` itself has a forward or backward hook."""
    has_forward_hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(has_forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Return whether a hook is registered for all modules."""
    if is_tracing():  # torch.export registers its own global hooks.
        return False
    hooks = (
        *torch_module._global_forward_hooks.values(),
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_backward_hooks.values(),
        *torch_module._global_backward_pre_hooks.values(),
    )
    # The hooks of torch's FLOP counter only track module names, so they must not change what runs.
    return any(type(getattr(hook, "__self__", None)).__name__ != "ModuleTracker" for hook in hooks)
