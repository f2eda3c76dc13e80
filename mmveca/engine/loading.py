"""Data loader settings, and the transfer of batches to a GPU without synchronization."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmengine.config import Config, ConfigDict
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mmveca.arithmetic import round_up
from mmveca.config.overrides import get_override_paths
from mmveca.nn.runtime import is_experimental_gpu

RESERVED_CPUS = 2  # for the training loop and the thread that pins batches
MAX_WORKERS = 16
ALIGNMENT = 64  # bytes
# The preprocessors that swap channels by indexing with a list, and the attribute that enables it.
CHANNEL_SWAP_FLAGS = {
    "SegDataPreProcessor": "channel_conversion",
    "DetDataPreprocessor": "_channel_conversion",
}


def choose_worker_count(cfg: Config, device: torch.device) -> int:
    """Return the training loader's `num_workers`, from the machine if `auto_workers` allows."""
    loader = cfg.train_dataloader
    worker_count = loader.get("num_workers", 0)
    is_overridden = ("train_dataloader", "num_workers") in get_override_paths(cfg)
    if is_overridden or worker_count != (cfg.get("auto_workers") or {}).get("default"):
        return worker_count
    cpus_per_rank = max(_count_available_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)
    if device.type != "cpu":
        # A step's time grows with the batch, so small batches need few workers.
        useful_count = min(loader.get("batch_size", 1), cpus_per_rank - RESERVED_CPUS, MAX_WORKERS)
        worker_count = max(worker_count, useful_count)
    return min(worker_count, cpus_per_rank)


def _count_available_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):  # not on macOS or Windows
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def adapt_loader_config(loader: ConfigDict, device: torch.device) -> ConfigDict:
    """Pin batches on a GPU, and disable the options that torch would reject or warn about."""
    loader = dict(loader)
    if not loader.get("num_workers"):
        loader["persistent_workers"] = False
    if device.type == "cpu":
        loader["pin_memory"] = False
    elif is_experimental_gpu(device):
        loader.setdefault("pin_memory", True)
    return loader


class PackedBatch:
    """A batch whose tensors share one buffer.

    A worker sends each tensor through a separate socket, and torch does not pin the tensors inside
    a data sample. A single buffer needs one transfer, and is pinned as a whole.
    """

    def __init__(self, batch: object) -> None:
        tensors: list[tuple[Tensor, int]] = []
        self.byte_count = 0

        def reserve_space(value: object) -> tuple[int, torch.dtype, torch.Size] | None:
            if type(value) is not Tensor or value.layout != torch.strided:
                return None
            offset = self.byte_count
            tensors.append((value, offset))
            self.byte_count += round_up(value.nbytes, ALIGNMENT)
            return offset, value.dtype, value.shape

        stream = io.BytesIO()
        pickler: Any = type("Pickler", (pickle.Pickler,), {})(stream, pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = reserve_space
        pickler.dump(batch)
        self.structure = stream.getvalue()
        # Allocating in shared memory, as `default_collate` does, saves a copy.
        storage = torch.UntypedStorage._new_shared(max(self.byte_count, 1))
        self.buffer = torch.empty(0, dtype=torch.uint8).set_(storage)
        for tensor, offset in tensors:
            _view_tensor(self.buffer, (offset, tensor.dtype, tensor.shape)).copy_(tensor)

    def unpack(self, buffer: Tensor) -> Any:
        """Return the batch, with views of `buffer` as its tensors."""
        unpickler: Any = type("Unpickler", (pickle.Unpickler,), {})(io.BytesIO(self.structure))
        unpickler.persistent_load = partial(_view_tensor, buffer)
        return unpickler.load()

    def pin_memory(self) -> Any:
        """Return the original batch in pinned memory. torch's loader calls this."""
        return self.unpack(self.buffer.pin_memory())


def _view_tensor(buffer: Tensor, location: tuple[int, torch.dtype, torch.Size]) -> Tensor:
    offset, dtype, shape = location
    return buffer[offset : offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)


def _collate_and_pack(collate: Callable[[Any], Any], samples: Any) -> PackedBatch:
    return PackedBatch(collate(samples))


def pack_batches(loader: DataLoader[Any], device: torch.device) -> None:
    """Make the workers pack their batches if `loader` pins. It still yields ordinary batches."""
    if loader.num_workers and loader.pin_memory and is_experimental_gpu(device):
        loader.collate_fn = partial(_collate_and_pack, loader.collate_fn)


def make_non_blocking(preprocessor: Any) -> None:
    """Make a data preprocessor copy its inputs, and swap their channels, without blocking."""
    preprocessor._non_blocking = True
    flag = CHANNEL_SWAP_FLAGS.get(type(preprocessor).__name__)
    if flag and getattr(preprocessor, flag):
        preprocessor.forward = partial(_preprocess_with_flip, preprocessor, flag)


def _preprocess_with_flip(
    preprocessor: nn.Module, flag: str, data: dict[str, Any], training: bool = False
) -> Any:
    """Call the preprocessor with `flip` instead of its list index, which is a blocking copy."""
    forward = type(preprocessor).forward
    images = data["inputs"]
    if not isinstance(images, list | tuple) or any(len(image) != 3 for image in images):
        return forward(preprocessor, data, training)
    flipped = [image.to(preprocessor.device, non_blocking=True).flip(0) for image in images]
    setattr(preprocessor, flag, False)
    try:
        return forward(preprocessor, dict(data, inputs=flipped), training)
    finally:
        setattr(preprocessor, flag, True)
