"""A `pickle_module` for `torch.load` that constructs only data, and never runs code.

torch's `weights_only` rejects mmengine's checkpoints, and before torch 2.6 it can be bypassed.
"""

from __future__ import annotations

import codecs
import collections
import pathlib
import pickle
from typing import Any

import numpy as np
import torch


class ForbiddenGlobalError(pickle.UnpicklingError):
    """The file names a function or a class that is not plain data."""


class _HistoryBufferSubstitute(dict[str, Any]):
    """A dict with the two arrays of a pickled mmengine `HistoryBuffer`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(log_history=state["_log_history"], count_history=state["_count_history"])


class _ConfigDictSubstitute(dict[Any, Any]):
    """A dict with the items of a pickled mmengine `ConfigDict`."""

    def __setstate__(self, state: object) -> None:
        """Ignore the attributes, which are internal state. Pickle sets the items separately."""


class _NamespaceSubstitute(dict[str, Any]):
    """A dict with the attributes of the `argparse.Namespace` that a training script stored."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


def _check_history_getattr(owner: object, name: str) -> None:
    """Allow only the `getattr` calls with which a `HistoryBuffer` pickles its own methods."""
    if owner is not _HistoryBufferSubstitute or name not in ("min", "max", "mean", "current"):
        raise ForbiddenGlobalError("builtins.getattr")


def _make_empty_array(*_arguments: object) -> np.ndarray:
    """Return the array whose state a NumPy pickle then sets.

    NumPy's own constructor is unsafe, since it can interpret raw bytes as object pointers.
    """
    return np.empty(0)


def _make_safe_dtype(*arguments: Any) -> Any:
    """Construct a numeric, boolean or string dtype, and reject any that can contain objects."""
    dtype = np.dtype(*arguments)
    if dtype.kind not in "biufcSU":
        raise ForbiddenGlobalError(f"a NumPy array of {dtype}")
    return dtype


_REBUILD_SCALAR: Any = np.float32(0).__reduce__()[0]
_ALLOWED_GLOBALS: dict[str, object] = {
    "_codecs.encode": codecs.encode,  # Pickle protocol 2 stores bytes as calls to it.
    "argparse.Namespace": _NamespaceSubstitute,
    "builtins.bytes": bytes,
    "builtins.getattr": _check_history_getattr,
    "builtins.set": set,
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
    "mmengine.config.config.ConfigDict": _ConfigDictSubstitute,
    "mmengine.logging.history_buffer.HistoryBuffer": _HistoryBufferSubstitute,
    "numpy.core.multiarray._reconstruct": _make_empty_array,
    "numpy.core.multiarray.scalar": _REBUILD_SCALAR,
    "numpy.dtype": _make_safe_dtype,
    "numpy.ndarray": None,
    "pathlib.PosixPath": pathlib.PurePosixPath,
    "pathlib._local.PosixPath": pathlib.PurePosixPath,  # Python 3.13
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    **{str(value): value for value in vars(torch).values() if type(value) is torch.dtype},
}


class Unpickler(pickle.Unpickler):
    """An unpickler that resolves only the names in `_ALLOWED_GLOBALS`."""

    def find_class(self, module: str, name: str) -> object:
        module = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise ForbiddenGlobalError(f"{module}.{name}")
        return _ALLOWED_GLOBALS[f"{module}.{name}"]
