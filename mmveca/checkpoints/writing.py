"""Writing of checkpoints as built-in types and tensors, which load with `weights_only=True`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from os import PathLike
from types import FunctionType
from typing import Any

import numpy as np
import torch

from mmveca.checkpoints.reading import Checkpoint
from mmveca.files import write_atomically
from mmveca.paths import StrPath

# The two arrays of mmengine's HistoryBuffer, which are stored as tensors instead of a pickle.
HISTORY_FIELDS = ("log_history", "count_history")


def convert_to_builtin_types(value: Any) -> Any:
    """Return a copy of `value` that consists of built-in types and CPU tensors."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, OrderedDict) and hasattr(value, "_metadata"):  # a state dict
        state = OrderedDict((key, convert_to_builtin_types(item)) for key, item in value.items())
        vars(state)["_metadata"] = value._metadata
        return state
    if isinstance(value, Mapping):
        return {
            convert_to_builtin_types(key): convert_to_builtin_types(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [convert_to_builtin_types(item) for item in value]
    if isinstance(value, tuple):
        return tuple(convert_to_builtin_types(item) for item in value)
    if isinstance(value, type | FunctionType):
        # A pure-Python config has classes as its types, and a registry accepts their import paths.
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, PathLike):
        return str(value)
    return value


def write_checkpoint(checkpoint: Checkpoint, path: StrPath) -> None:
    """Write `checkpoint` atomically. An I/O error raises `WriteError`, and leaves `path` intact."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(convert_to_builtin_types(checkpoint), file)
        except RuntimeError as error:
            # torch's zip writer hides an OSError or a KeyboardInterrupt behind a RuntimeError.
            raise error.__context__ or error from None


def serialize_histories(hub_state: dict[str, Any]) -> dict[str, Any]:
    """Replace each `HistoryBuffer` in a message hub's state with a dict of tensors, in place."""
    histories = {}
    for name, buffer in hub_state["log_scalars"].items():
        tensors = [torch.as_tensor(array) for array in buffer.data]
        histories[name] = dict(zip(HISTORY_FIELDS, tensors, strict=True))
    hub_state["log_scalars"] = histories
    return hub_state


def deserialize_histories(hub_state: dict[str, Any]) -> dict[str, Any]:
    """Invert `serialize_histories`, in place."""
    from mmengine.logging import HistoryBuffer

    buffers = {}
    for name, history in hub_state["log_scalars"].items():
        arrays = [np.asarray(history[field]) for field in HISTORY_FIELDS]
        buffers[name] = HistoryBuffer(*arrays)
    hub_state["log_scalars"] = buffers
    return hub_state
