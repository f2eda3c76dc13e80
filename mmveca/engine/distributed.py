"""Device and process-group setup, and collective operations. CPU ranks use the gloo backend."""

from __future__ import annotations

import os
import subprocess
from datetime import timedelta
from typing import NamedTuple

import torch
from mmengine import dist
from mmengine.device import get_device
from torch import nn

from mmveca.compat.for_mmengine import set_default_device
from mmveca.config_tree import Options
from mmveca.devices import choose_device, has_gpu
from mmveca.errors import OptionError


class Launcher(NamedTuple):
    """The environment variables that a launcher sets, and the command that starts it."""

    rank_variable: str
    world_size_variable: str
    local_rank_variable: str
    command: str


LAUNCHERS = {
    "pytorch": Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "tools/dist_train.sh or torchrun"),
    "slurm": Launcher(
        "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "tools/slurm_train.sh or srun"
    ),
    "mpi": Launcher(
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "mpirun"
    ),
}
MMENGINE_DEVICE = get_device()  # the device type that mmengine detected, before any override
# This is gloo's default. NCCL's 600 seconds can be less than rank 0 needs to evaluate on COCO.
TIMEOUT_SECONDS = 1800


def set_up_process(launcher: str, env_cfg: Options) -> torch.device:
    """Select this process's device, join the process group, and return the device.

    `env_cfg.device` names the device. The default is this rank's GPU, or else the CPU.
    """
    device_name = env_cfg.get("device") or _get_default_device_name()
    local_rank = export_local_rank(launcher)
    if launcher != "none" and str(device_name).startswith("cuda"):
        device_name = f"cuda:{local_rank}"
    device = choose_device(device_name)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    set_default_device(device.type)
    init_process_group(launcher, env_cfg.get("dist_cfg", {}))
    return device


def _get_default_device_name() -> str:
    if has_gpu():
        return "cuda"
    if MMENGINE_DEVICE == "mps":  # MPS cannot run UperNet's pooling.
        return "cpu"
    return MMENGINE_DEVICE  # the CPU, or another vendor's accelerator


def export_local_rank(launcher: str) -> int:
    """Return this process's rank on its node, and copy it to `LOCAL_RANK` for mmengine."""
    if launcher in LAUNCHERS:
        local_rank = os.environ.get(LAUNCHERS[launcher].local_rank_variable)
        if local_rank:
            os.environ["LOCAL_RANK"] = local_rank
    return int(os.environ.get("LOCAL_RANK", "0"))


def is_cpu_run() -> bool:
    return get_device() == "cpu"


def init_process_group(launcher: str, dist_cfg: Options) -> None:
    """Join the process group, unless `launcher` is "none" or this process has joined already."""
    if dist.is_distributed():
        return
    if launcher == "none":
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise OptionError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no launcher, so each "
                "process would run alone and overwrite the others' files. Add --launcher pytorch."
            )
        return
    settings = LAUNCHERS[launcher]
    if settings.rank_variable not in os.environ:
        raise OptionError(
            f"--launcher {launcher} needs {settings.rank_variable} to be set. Start it with "
            f"{settings.command}."
        )
    dist_cfg = {"timeout": TIMEOUT_SECONDS, **dist_cfg}
    if is_cpu_run():
        _init_gloo_group(launcher, dist_cfg)
    else:
        dist.init_dist(launcher, **dist_cfg)


def _init_gloo_group(launcher: str, dist_cfg: Options) -> None:
    """Join a group of CPU ranks. mmengine's `init_dist` assumes an accelerator."""
    if "port" in dist_cfg:
        os.environ["MASTER_PORT"] = str(dist_cfg["port"])
    os.environ.setdefault("MASTER_PORT", "29500")
    if launcher == "slurm" and "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    torch.distributed.init_process_group(
        "gloo",
        rank=int(os.environ[LAUNCHERS[launcher].rank_variable]),
        world_size=int(os.environ[LAUNCHERS[launcher].world_size_variable]),
        timeout=timedelta(seconds=dist_cfg["timeout"]),
    )


def destroy_process_group() -> None:
    """Wait for all ranks, and leave the process group, if there is one."""
    if dist.is_distributed():
        dist.barrier()
        torch.distributed.destroy_process_group()


def all_reduce_flags(*flags: bool) -> list[bool]:
    """Return, for each of `flags`, whether it is true on any rank. Every rank must call this."""
    values = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(values, op="max")
    return values.bool().tolist()


def broadcast_buffers(model: nn.Module) -> None:
    """Copy rank 0's buffers, such as BatchNorm statistics, to every rank. Checkpoints hold them."""
    for buffer in model.buffers():
        dist.broadcast(buffer)
