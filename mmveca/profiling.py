"""Wall-time and memory measurement on a CPU or a GPU."""

from __future__ import annotations

import ctypes
import gc
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

PROCESS_STATUS_PATH = Path("/proc/self/status")
MEMINFO_PATH = Path("/proc/meminfo")
CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")
DEFAULT_MEMORY_FRACTION = 0.8  # of the free memory
OUT_OF_MEMORY_PHRASES = (  # torch's CPU allocator and oneDNN raise a plain RuntimeError
    "out of memory",
    "allocate memory",
    "bad_alloc",
    "could not create a primitive",
)


def synchronize_device(device: torch.device) -> None:
    """Wait for all the work that is queued on `device`."""
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the wall time of `function`, with `device` synchronized before and after it."""
    synchronize_device(device)
    start_time = time.perf_counter()
    function()
    synchronize_device(device)
    return time.perf_counter() - start_time


def measure_peak_bytes(function: Callable[[], object], device: torch.device) -> int | None:
    """Call `function`, and return its peak memory above what was allocated before the call.

    On a GPU this counts torch's allocations. On a CPU it counts the process's resident set, and
    returns None on systems other than Linux.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        baseline_bytes = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - baseline_bytes
    try:
        # Without malloc_trim, reusing freed memory would not raise the resident set.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM.
    except OSError:
        function()
        return None
    baseline_bytes = _read_bytes_field(PROCESS_STATUS_PATH, "VmRSS")
    function()
    return _read_bytes_field(PROCESS_STATUS_PATH, "VmHWM") - baseline_bytes


def get_free_bytes(device: torch.device) -> int | None:
    """Return the memory that this process can still allocate on `device`, or None if unknown."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    if device.type == "cpu" and MEMINFO_PATH.exists():
        return _get_free_host_bytes()
    return None


@contextmanager
def limit_memory(device: torch.device, max_bytes: int | None = None) -> Iterator[None]:
    """Make CPU allocations beyond `max_bytes` raise, before Linux's OOM killer ends the process.

    `max_bytes` defaults to most of the free memory. This does nothing for other devices.
    """
    if device.type != "cpu" or not MEMINFO_PATH.exists():
        yield
        return
    import resource

    max_bytes = max_bytes or int(DEFAULT_MEMORY_FRACTION * _get_free_host_bytes())
    allocated_bytes = _read_bytes_field(PROCESS_STATUS_PATH, "VmData")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(ValueError):  # The hard limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (allocated_bytes + max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation on any device."""
    if isinstance(error, MemoryError):
        return True
    message = str(error).lower()
    return any(phrase in message for phrase in OUT_OF_MEMORY_PHRASES)


def _get_free_host_bytes() -> int:
    free_bytes = _read_bytes_field(MEMINFO_PATH, "MemAvailable")
    if not CGROUP_LIMIT_PATH.exists():
        return free_bytes
    container_limit = CGROUP_LIMIT_PATH.read_text().strip()
    if not container_limit.isdecimal():  # "max" means no limit.
        return free_bytes
    resident_bytes = _read_bytes_field(PROCESS_STATUS_PATH, "VmRSS")
    return min(free_bytes, int(container_limit) - resident_bytes)


def _read_bytes_field(path: Path, field: str) -> int:
    """Read a `FIELD: N kB` line of a /proc file, in bytes."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", path.read_text())[0])
