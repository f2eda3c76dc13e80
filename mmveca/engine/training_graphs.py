"""A training step whose forward and backward passes replay as one CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks.hook import DATA_BATCH
from mmengine.model import BaseModel, is_model_wrapper
from mmengine.optim import OptimWrapper
from torch import Tensor

from mmveca.console import get_logger
from mmveca.engine.optim import Bfloat16OptimWrapper
from mmveca.nn import VECANetwork
from mmveca.nn.graphs import capture_graph, find_unreplayable_module
from mmveca.nn.runtime import is_experimental_enabled, is_on_supported_gpu
from mmveca.wrappers import get_backbone, has_custom_method, unwrap_model

MIN_STEPS_FOR_GRAPHS = 200
EAGER_STEPS = 2  # with one batch shape, before it is captured
Losses = dict[str, Tensor]


def should_use_graphs(
    cfg: Config, model: BaseModel, optim_wrapper: OptimWrapper, remaining_steps: int
) -> bool:
    """Follow the config's `cuda_graphs`, and log why they cannot be used if they cannot."""
    setting = cfg.get("cuda_graphs")
    parameter = next(model.parameters())
    if setting is None:
        is_long = remaining_steps >= MIN_STEPS_FOR_GRAPHS
        is_allowed = is_experimental_enabled() and cfg.get("compile") is not False
        setting = parameter.is_cuda and is_long and is_allowed
    if not setting:
        return False
    obstacle = find_unsupported_reason(model, optim_wrapper)
    if obstacle is None and not is_on_supported_gpu(parameter.detach()):
        obstacle = "they need torch 2.9 or later and an NVIDIA GPU from Ampere on"
    if obstacle is not None:
        get_logger().info(f"Training runs without CUDA graphs: {obstacle}.")
    return obstacle is None


def find_unsupported_reason(model: BaseModel, optim_wrapper: OptimWrapper) -> str | None:
    """Return why a replay would differ from the model's `train_step`, if it would."""
    if is_model_wrapper(model):
        return "distributed training exchanges gradients during the backward pass"
    if not getattr(model, "has_static_loss", False) or has_custom_method(
        model, BaseModel, "train_step"
    ):
        return f"the loss of this {type(model).__name__} depends on more than its tensors"
    if type(optim_wrapper) not in (OptimWrapper, Bfloat16OptimWrapper):
        return f"optim_wrapper.type is {type(optim_wrapper).__name__}"
    if any(getattr(module, "with_cp", False) for module in model.modules()):
        return "with_cp=True reads the random generator's state"
    module = find_unreplayable_module(model)
    if module is not None:
        return f"a replay would skip the hooks or the custom code of a {type(module).__name__}"
    return None


class _AttachGradients(torch.autograd.Function):
    """Hands autograd the gradients that a replay has computed.

    Accumulation, clipping and the optimizer then work as they do after any backward pass.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *_parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, d_loss)


class TrainingGraphs:
    """One graph for each core count, all in one memory pool and for one batch shape."""

    def __init__(self, model: BaseModel) -> None:
        self.model = unwrap_model(model)
        backbone = get_backbone(model)
        is_elastic = isinstance(backbone, VECANetwork) and backbone.training
        self._budget = backbone.budget if is_elastic else None
        self._graphs: dict[int | None, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._inputs: tuple[Tensor, ...] = ()
        self._parameters: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self._loss_names: list[str] = []
        self._signature: object = None
        self._repeat_count = 0
        self._required_repeats: float = EAGER_STEPS
        self._is_announced = False

    def release(self) -> None:
        """Free the graphs' memory. They are captured again after a few more steps."""
        self._graphs.clear()
        self._inputs = ()
        self._gradients = []
        self._repeat_count = 0

    def run_step(self, batch: DATA_BATCH, optim_wrapper: OptimWrapper) -> Losses:
        """Do what the model's `train_step` does."""
        with optim_wrapper.optim_context(self.model):
            data = self.model.data_preprocessor(batch, True)
            inputs = self.model.get_loss_inputs(data["inputs"], data["data_samples"])
            self._update_graphs(inputs, optim_wrapper)
            if self._graphs:
                loss, losses = self._replay(inputs)
            else:
                loss, losses = self.model.parse_losses(self.model(**data, mode="loss"))
        optim_wrapper.update_params(loss)
        return losses

    def _update_graphs(self, inputs: tuple[Tensor, ...], optim_wrapper: OptimWrapper) -> None:
        # Hooks may freeze a part, or put a norm into eval mode, in the middle of a run.
        signature = (
            [(tensor.shape, tensor.dtype) for tensor in inputs],
            [module.training for module in self.model.modules()],
            [(tensor.requires_grad, tensor.data_ptr()) for tensor in self.model.parameters()],
        )
        if signature != self._signature:
            if self._graphs:  # shapes that keep changing must not be captured again and again
                self._required_repeats *= 2
            self.release()
            self._signature = signature
        self._repeat_count += 1
        if self._graphs or self._repeat_count <= self._required_repeats:
            return
        obstacle = find_unsupported_reason(self.model, optim_wrapper)
        try:
            if obstacle is None:
                self._capture_all(inputs)
        except RuntimeError as error:
            obstacle = f"capturing one gave {error!r}"
        if obstacle is not None:
            self.release()
            self._required_repeats = float("inf")
            get_logger().warning(f"Training goes on without CUDA graphs: {obstacle}.")

    def _capture_all(self, inputs: tuple[Tensor, ...]) -> None:
        self._inputs = tuple(tensor.clone() for tensor in inputs)
        counts = sorted(set(self._budget.budgets), reverse=True) if self._budget else [None]
        self._warm_up(counts)
        pool = torch.cuda.graph_pool_handle()
        for count in counts:  # the largest first, so that the others fit into its blocks
            self._graphs[count] = capture_graph(partial(self._compute_gradients, count), pool)
        if not self._is_announced:
            get_logger().info(f"Training replays {len(counts)} CUDA graph(s).")
            self._is_announced = True

    def _warm_up(self, counts: list[Any]) -> None:
        """Compile and tune every count's kernels, and leave the model's state as it was."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            self._find_trained_parameters(counts[0])
            for count in counts[1:]:
                self._compute_gradients(count)
        finally:
            for buffer, value in buffers:
                buffer.copy_(value)

    def _find_trained_parameters(self, count: int | None) -> None:
        """Give a gradient buffer to each parameter that the loss depends on."""
        candidates = [tensor for tensor in self.model.parameters() if tensor.requires_grad]
        losses = self._compute_losses(count)
        gradients = _differentiate(losses["loss"], candidates)
        pairs = zip(candidates, gradients, strict=True)
        self._parameters = [tensor for tensor, gradient in pairs if gradient is not None]
        self._gradients = [torch.empty_like(tensor) for tensor in self._parameters]
        self._loss_names = list(losses)

    def _compute_losses(self, count: int | None) -> Losses:
        hold_count: Callable[[Any], AbstractContextManager[object]] = nullcontext
        if self._budget:
            hold_count = self._budget.hold_count
        with hold_count(count):
            return self.model.parse_losses(self.model.compute_static_loss(*self._inputs))[1]

    def _compute_gradients(self, count: int | None) -> Tensor:
        """Fill the gradient buffers, and return the logged values as one tensor."""
        losses = self._compute_losses(count)
        gradients = _differentiate(losses["loss"], self._parameters)
        # One gradient with other strides than its buffer would make this copy them one by one.
        torch._foreach_copy_(self._gradients, [gradient.contiguous() for gradient in gradients])
        return torch.stack([value.detach().float() for value in losses.values()])

    def _replay(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Losses]:
        for static_input, tensor in zip(self._inputs, inputs, strict=True):
            static_input.copy_(tensor)
        graph, static_values = self._graphs[self._budget.draw_count() if self._budget else None]
        graph.replay()
        losses = dict(zip(self._loss_names, static_values.clone(), strict=True))
        return _AttachGradients.apply(losses["loss"], self._gradients, *self._parameters), losses


def _differentiate(loss: Tensor, parameters: list[Tensor]) -> tuple[Tensor, ...]:
    with torch.autocast(loss.device.type, enabled=False):
        return torch.autograd.grad(loss, parameters, allow_unused=True)
