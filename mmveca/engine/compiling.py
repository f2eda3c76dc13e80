"""Compiling the parts of a model for training, each on its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmengine.config import Config
from torch import nn

from mmveca.console import get_logger
from mmveca.errors import OptionError
from mmveca.nn.runtime import is_experimental_gpu
from mmveca.wrappers import get_backbone, unwrap_model

MIN_TORCH = "2.9"
MIN_STEPS_TO_COMPILE = 5000  # for Base, an estimate of what repays a cold compilation
MAX_GRAPHS_PER_METHOD = 16  # for frozen layers, core counts and image sizes
CompileTarget = tuple[nn.Module, str]


def should_compile(cfg: Config, device: torch.device, remaining_steps: int) -> bool:
    """Follow the config's `compile`. Without one, compile long experimental runs on a GPU."""
    setting = cfg.get("compile")
    if setting is None:
        is_supported = is_experimental_gpu(device) and torch.__version__ >= MIN_TORCH
        return is_supported and remaining_steps >= MIN_STEPS_TO_COMPILE
    if not isinstance(setting, bool | dict):
        raise OptionError(
            f"compile must be True, False, None or a dict of torch.compile's options, not "
            f"{setting!r}."
        )
    if setting is not False and torch.__version__ < MIN_TORCH:
        get_logger().warning(
            f"Training runs without compiling, which needs torch {MIN_TORCH} or later. This is "
            f"torch {torch.__version__}."
        )
        return False
    return setting is not False


def list_compile_targets(model: nn.Module) -> list[CompileTarget]:
    """Return what the model and its backbone name in `get_compile_targets`."""
    owners = (get_backbone(model), unwrap_model(model))
    targets = [item for owner in owners for item in getattr(owner, "get_compile_targets", list)()]
    # SyncBatchNorm exchanges statistics in Python, which would break a graph at every norm.
    return [
        (module, name)
        for module, name in targets
        if not any(isinstance(part, nn.SyncBatchNorm) for part in module.modules())
    ]


class ModelCompiler:
    """Replaces methods of a model by compiled ones, between `enable` and `disable`.

    The parameters and the state dict stay as they are, so a run resumes with or without it.
    """

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        self._methods: dict[CompileTarget, Callable[..., Any]] = {}
        for module, name in list_compile_targets(model):
            if name not in vars(module):  # or the user has replaced it
                method = getattr(module, name)
                compiled = torch.compile(method, **options)
                self._methods[module, name] = partial(self._call, compiled, method)
        get_logger().info(
            f"Compiling {len(self._methods)} part(s) of the model. The first step takes up to a "
            "few minutes, and less once they are cached. To skip that, add --no-compile."
        )

    def enable(self) -> None:
        for (module, name), method in self._methods.items():
            vars(module)[name] = method

    def disable(self) -> None:
        for module, name in self._methods:
            vars(module).pop(name, None)

    def _call(
        self, compiled: Callable[..., Any], method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        try:
            # Compiling the backward graph now makes its failures surface here too.
            with (
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
                torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS_PER_METHOD),
            ):
                return compiled(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            self.disable()
            self._methods.clear()
            cause = str(error).strip().partition("\n")[0]
            get_logger().warning(f"Compiling failed, so training goes on without it: {cause}")
        return method(*args, **kwargs)
