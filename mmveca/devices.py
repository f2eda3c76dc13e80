"""Device selection. An unusable GPU raises an error, and never causes a fallback to the CPU."""

from __future__ import annotations

import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mmveca.errors import OptionError

GPU_ALLOCATION_VARIABLES = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
# The values of CUDA_VISIBLE_DEVICES that hide every GPU. Slurm sets the last for a job without one.
NO_GPU_VALUES = ("", "-1", "NoDevFiles")
# This CUDA 12.8 build supports drivers from version 525, and every GPU from the V100 on.
INSTALL_OLDER_TORCH = "pip install torch==2.9.1 torchvision==0.24.1"
MIN_BF16_CAPABILITY = 8  # Ampere


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name`, or by default a GPU if there is one. A GPU is tested first."""
    if not name:
        name = "cuda" if has_gpu() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise OptionError(f"{name!r} is not a device. Use cpu, cuda or cuda:N.") from None
    if device.type == "cuda":
        _check_gpu_is_usable(device)
    return device


def has_gpu() -> bool:
    """Return whether an NVIDIA GPU is present or allocated, even one that torch cannot use."""
    return torch.cuda.is_available() or _detect_gpu() is not None


def check_bf16(device: torch.device) -> None:
    """Raise `OptionError` if `device` is an NVIDIA GPU without native bf16."""
    if device.type != "cuda" or not torch.version.cuda:
        return
    # `torch.cuda.is_bf16_supported` also accepts emulation, which is slower than fp32.
    if torch.cuda.get_device_capability(device)[0] < MIN_BF16_CAPABILITY:
        raise OptionError(
            f"The {torch.cuda.get_device_name(device)} has no bf16 support, which requires an "
            "Ampere or newer GPU. Remove --amp. To train in fp16, add --cfg-options "
            "optim_wrapper.type=AmpOptimWrapper"
        )


@contextmanager
def allow_tf32(enabled: bool = True) -> Iterator[None]:
    """Allow or forbid TF32 in a GPU's matrix products and convolutions, within the block."""
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
    try:
        previous_values = [backend.allow_tf32 for backend in backends]
    except RuntimeError:  # The user has set torch's newer `fp32_precision`, which takes priority.
        backends = ()
        previous_values = []
    try:
        for backend in backends:
            backend.allow_tf32 = enabled
        yield
    finally:
        for backend, value in zip(backends, previous_values, strict=True):
            backend.allow_tf32 = value


def _detect_gpu() -> str | None:
    """Look for an NVIDIA GPU without torch, and return the evidence for it, or None."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in NO_GPU_VALUES:
        return None
    if shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        result = subprocess.run(command, capture_output=True, text=True)
        first_line = result.stdout.partition("\n")[0]
        if (result.returncode == 0 and first_line) or "mismatch" in first_line:
            return f"nvidia-smi reports: {first_line}"
    elif any(Path("/dev").glob("nvidia[0-9]*")):
        return "/dev lists one"
    for variable in GPU_ALLOCATION_VARIABLES:
        if os.environ.get(variable):
            return f"{variable}={os.environ[variable]}"
    return None


def _check_gpu_is_usable(device: torch.device) -> None:
    """Run a kernel on `device`, and raise `OptionError` with the fix if that fails."""
    if not has_gpu():
        raise OptionError(f"torch sees no device {device} here. Use --device cpu.")
    if torch.cuda.is_available() and (device.index or 0) >= torch.cuda.device_count():
        raise OptionError(
            f"torch sees no device {device} here, only {torch.cuda.device_count()} GPU(s). Start "
            "one process per GPU, or use --device cpu."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's warnings would repeat the error below.
            torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the latter.
        cause = str(error).strip().partition("\n")[0]
        raise OptionError(
            f"There is an NVIDIA GPU ({_detect_gpu() or device}), but torch {torch.__version__} "
            f"cannot use it: {cause}\n{_suggest_gpu_fix(cause)}\n"
            "To run on the CPU instead, add --device cpu."
        ) from None


def _suggest_gpu_fix(cause: str) -> str:
    if "out of memory" in cause or "busy" in cause:
        return "Another process is using it: see nvidia-smi."
    if torch.version.cuda is None:
        return f"This torch was built without CUDA. Install a CUDA build: {INSTALL_OLDER_TORCH}"
    return (
        f"This torch was built for CUDA {torch.version.cuda}. Update the driver, or install a "
        f"build that supports drivers from 525 and GPUs from the V100 on: {INSTALL_OLDER_TORCH}"
    )
