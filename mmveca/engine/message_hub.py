"""A message hub that leaves logged tensors on their device until something reads them."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer, MessageHub
from torch import Tensor

MAX_PENDING_VALUES = 1000  # for each key, if nothing reads them


class DeferredMessageHub(MessageHub):
    """A `MessageHub` that converts the logged values to numbers only when they are read.

    For each value, mmengine's hub calls `item()`, which waits for the device, and copies the key's
    whole history. This hub does both once per read.
    """

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self._pending: dict[str, list[tuple[Tensor | float, int]]] = {}

    def update_scalar(self, key: str, value: Any, count: int = 1, resumed: bool = True) -> None:
        self._set_resumed_keys(key, resumed)
        if isinstance(value, Tensor):
            value = value.detach().reshape(())
        else:
            value = self._get_valid_value(value)
        self._pending.setdefault(key, []).append((value, count))
        if len(self._pending[key]) >= MAX_PENDING_VALUES:
            self._flush_key(key)

    def is_pending(self, key: str) -> bool:
        """Return whether reading `key` could wait for the device."""
        return key in self._pending

    @property
    def log_scalars(self) -> OrderedDict[str, HistoryBuffer]:
        self._flush_all()
        return self._log_scalars

    def get_scalar(self, key: str) -> HistoryBuffer:
        if key in self._pending:
            self._flush_key(key)
        if key in self._log_scalars:  # The base class reads `log_scalars`, which flushes all keys.
            return self._log_scalars[key]
        return super().get_scalar(key)

    def state_dict(self) -> dict[str, Any]:
        self._flush_all()
        return super().state_dict()

    def _flush_all(self) -> None:
        for key in list(self._pending):
            self._flush_key(key)

    def _flush_key(self, key: str) -> None:
        values, counts = zip(*self._pending.pop(key), strict=True)
        if all(isinstance(value, Tensor) for value in values):
            numbers = torch.stack(values).tolist()
        else:
            numbers = [self._get_valid_value(value) for value in values]
        if key not in self._log_scalars:
            self._log_scalars[key] = HistoryBuffer(numbers, counts)
            return
        history = self._log_scalars[key]
        history._log_history = np.append(history._log_history, numbers)[-history.max_length :]
        history._count_history = np.append(history._count_history, counts)[-history.max_length :]


# Each subclass has its own instances, but `MessageHub.get_current_instance` must return this hub.
DeferredMessageHub._instance_dict = MessageHub._instance_dict
