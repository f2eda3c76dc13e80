"""What one layer passes to the next, outside the arguments of the model's own `forward`."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from mmveca.errors import OptionError
from mmveca.nn.budget import DEFAULT_GATHERED_CORES
from mmveca.nn.network import DEFAULT_WINDOW
from mmveca.nn.runtime import is_tracing
from mmveca.option_checks import validate_integer


class Settings(NamedTuple):
    """The arguments of `patch_attention`. None is the default value."""

    cores: int | None
    window: int | None

    @classmethod
    def validate(cls, cores: int | None, window: int | None) -> Settings:
        """Return the settings, or raise `OptionError`."""
        if cores is not None:
            cores = validate_integer("cores", cores, 0)
        if window is not None:
            window = validate_integer("window", window, 0)
        if cores == window == 0:
            raise OptionError(
                "With cores=0 and window=0, a patch would attend to no patch. Raise either one."
            )
        return cls(cores, window)

    @property
    def is_explicit(self) -> bool:
        """Whether the user gave either value, and so asked for gathering at every size."""
        return self.cores is not None or self.window is not None

    @property
    def core_count(self) -> int:
        """The number of core tokens."""
        return DEFAULT_GATHERED_CORES if self.cores is None else self.cores

    @property
    def window_side(self) -> int:
        """The side of a window, in patches."""
        return DEFAULT_WINDOW if self.window is None else self.window


class PassState(NamedTuple):
    """One forward pass, as it reaches a layer.

    Attributes:
        settings: The settings when the pass began.
        is_dense: Whether the image is too small to gather in any precision.
        layer_index: The index of the layer after the last one that ran.
        clusters: The `[B, H, N]` cluster indices of that last layer, if it gathered.
    """

    batch_size: int
    rows: int
    columns: int
    settings: Settings
    is_dense: bool
    layer_index: int = 0
    clusters: Tensor | None = None

    @property
    def patch_count(self) -> int:
        """The number of patches in one image."""
        return self.rows * self.columns


class PassStates:
    """The state of each thread's pass through one encoder.

    Activation checkpointing reruns a block during the backward pass, perhaps in another thread and
    after other forward passes. It keeps the block's input until then, so that tensor's storage
    identifies the state to restore.
    """

    def __init__(self) -> None:
        self._local = threading.local()
        self._saved: dict[tuple[StorageWeakRef, int], PassState] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the model no passes."""
        return PassStates, ()

    @property
    def current(self) -> PassState | None:
        """The state of this thread's pass."""
        return getattr(self._local, "state", None)

    @current.setter
    def current(self, state: PassState | None) -> None:
        self._local.state = state

    @torch.compiler.disable
    def track_input(self, tokens: Tensor, layer_index: int) -> None:
        """Save the state under a block's input `tokens`, or in a backward pass restore it."""
        if torch._C._are_functorch_transforms_active():
            return  # These tensors have no storage, and cannot be checkpointed.
        key = (StorageWeakRef(tokens.untyped_storage()), layer_index)
        if is_recomputing():
            self.current = self._saved.get(key, self.current)
            return
        self._discard_expired()
        state = self.current
        if state is not None and state.layer_index <= layer_index:
            self._saved[key] = state._replace(layer_index=layer_index)

    def _discard_expired(self) -> None:
        for key in list(self._saved):
            if key[0].expired():
                self._saved.pop(key, None)


def may_be_recomputed(tokens: Tensor) -> bool:
    """Return whether a backward pass may rerun the code that takes `tokens`."""
    # Reentrant checkpointing disables gradients in the first pass.
    return torch.is_grad_enabled() or tokens.requires_grad


def is_recomputing() -> bool:
    """Return whether this forward code runs within a backward pass."""
    return not is_tracing() and torch._C._current_graph_task_id() != -1
