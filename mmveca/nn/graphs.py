"""CUDA graphs, which replay all kernels of a pass in one launch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mmveca.console import warn_once
from mmveca.nn.runtime import has_global_hooks, has_hooks, is_on_supported_gpu, is_tracing

# A replay runs no Python. These packages' modules neither read values back nor keep Python state.
REPLAYABLE_PACKAGES = (
    "torch.nn.",
    "torchvision.",
    "timm.",
    "mmcv.cnn.",
    "mmengine.",
    "mmveca.",
    "mmseg.models.data_preprocessor",
    "mmseg.models.decode_heads.fcn_head",
    "mmseg.models.decode_heads.psp_head",
    "mmseg.models.decode_heads.uper_head",
    "mmseg.models.losses.",
    "mmseg.models.necks.",
)
EAGER_CALLS = 2  # at one size, before it is captured. They compile and tune the kernels
MAX_GRAPHS = 8
Result = TypeVar("Result")
Outputs = tuple[Tensor, ...]


def find_unreplayable_module(
    model: nn.Module, packages: tuple[str, ...] = REPLAYABLE_PACKAGES
) -> nn.Module | None:
    """Return a module whose hooks or custom code a replay would skip, if there is one."""
    if has_global_hooks():
        return model
    for module in model.modules():
        if has_hooks(module) or not type(module).__module__.startswith(packages):
            return module
    return None


def capture_graph(
    function: Callable[[], Result], pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Record `function` without running its kernels. Each replay refills its result."""
    graph = torch.cuda.CUDAGraph()
    torch.clear_autocast_cache()  # the graph must cast the weights itself, and keep its casts
    try:
        # A loader's thread may pin memory meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            result = function()
    finally:
        torch.clear_autocast_cache()
    return graph, result


class InferenceGraphs:
    """Replays a model's inference for input sizes that repeat. The graphs share one memory pool."""

    def __init__(self, packages: tuple[str, ...] = REPLAYABLE_PACKAGES) -> None:
        self._packages = packages
        self._lock = Lock()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Outputs]] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._model_state: list[object] = []
        self._is_replayable = False

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self._packages,)  # a copy of a model has other addresses

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self,
        function: Callable[[Tensor], Outputs],
        model: nn.Module,
        images: Tensor,
        settings: Hashable,
    ) -> Outputs:
        """Return `function(images)`, which may depend only on `model`'s tensors and `settings`."""
        if is_tracing() or torch.is_grad_enabled() or not is_on_supported_gpu(images):
            return function(images)
        if model.training or torch.cuda.is_current_stream_capturing():
            return function(images)
        key = (images.shape, images.dtype, images.device, settings, _get_precision_settings())
        with self._lock, torch.cuda.device(images.device):
            self._discard_graphs_if_changed(model)
            if key not in self._graphs and self._should_capture(key):
                self._capture(function, images, key)
            if key in self._graphs:
                graph, static_images, static_outputs = self._graphs[key]
                static_images.copy_(images)
                graph.replay()
                return tuple(output.clone() for output in static_outputs)
        return function(images)

    def _discard_graphs_if_changed(self, model: nn.Module) -> None:
        state: list[object] = [has_global_hooks()]
        _collect_state(model, state)
        if state != self._model_state:
            self._graphs.clear()
            self._call_counts.clear()
            self._model_state = state
            self._is_replayable = find_unreplayable_module(model, self._packages) is None

    def _should_capture(self, key: Hashable) -> bool:
        if not self._is_replayable or len(self._graphs) == MAX_GRAPHS:
            return False
        self._call_counts[key] += 1
        return self._call_counts[key] > EAGER_CALLS

    def _capture(self, function: Callable[[Tensor], Outputs], images: Tensor, key: Any) -> None:
        pool = next((entry[0].pool() for entry in self._graphs.values()), None)
        try:
            with torch.inference_mode(False), torch.no_grad():
                static_images = images.clone()
                graph, outputs = capture_graph(lambda: function(static_images), pool)
        except RuntimeError as error:
            self._is_replayable = False
            warn_once(f"Inference runs without CUDA graphs, since capturing one gave {error!r}.")
        else:
            self._graphs[key] = (graph, static_images, outputs)


def _get_precision_settings() -> Hashable:
    autocast_dtype = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    backends: Any = torch.backends
    return autocast_dtype, backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision


def _collect_state(module: nn.Module, state: list[object]) -> None:
    """Append what a graph depends on. It runs at each call, and `modules()` is slower."""
    state += (type(module), module.training, has_hooks(module), vars(module).get("forward"))
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None:
            state.append(tensor.data_ptr())
    for child in module._modules.values():
        if child is not None:
            _collect_state(child, state)
