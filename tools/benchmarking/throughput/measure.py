"""One contender's timed run: `python -m benchmarking.throughput.measure JOB_DIRECTORY`.

Each has a process of its own, so that its start-up time and its peak memory are its own.
"""

from __future__ import annotations

import json
import resource
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from benchmarking.throughput import dense  # noqa: F401
from mmveca.devices import allow_tf32
from mmveca.engine import distributed
from mmveca.engine.runner import VECARunner
from mmveca.errors import OptionError
from mmveca.files import write_json
from mmveca.nn.runtime import enable_experimental
from mmveca.profiling import synchronize_device
from mmveca.tasks import get_task
from mmveca.wrappers import keep_boxes_in_float32


class ThroughputTimer(Hook):
    """Times `step_count` steps of the config's own schedule after a warm-up, then ends the run."""

    priority = "LOWEST"

    def __init__(self, device: torch.device, warm_up_steps: int, step_count: int) -> None:
        self.device = device
        self.warm_up_steps = warm_up_steps
        self.step_count = step_count
        self.result: dict[str, Any] = {}
        self._start_time = 0.0

    def after_train_iter(self, runner: Runner, *_args: object, **_options: object) -> None:
        completed_steps = runner.iter + 1
        if completed_steps == self.warm_up_steps:
            synchronize_device(self.device)
            self.result["startup_seconds"] = time.time() - psutil.Process().create_time()
            self._start_time = time.perf_counter()
        elif completed_steps == self.warm_up_steps + self.step_count:
            synchronize_device(self.device)
            waits = runner.message_hub.get_scalar("train/data_time").data[0][-self.step_count :]
            self.result.update(
                step_seconds=(time.perf_counter() - self._start_time) / self.step_count,
                data_wait_seconds=fmean(waits),
                peak_bytes=self._get_peak_bytes(),
                loss=float(runner.message_hub.get_scalar("train/loss").mean(self.step_count)),
            )
            raise _TimingFinished

    def before_train(self, runner: Runner) -> None:
        if runner.max_iters < self.warm_up_steps + self.step_count:
            raise OptionError(
                f"The run has {runner.max_iters} steps, too few for a warm-up of "
                f"{self.warm_up_steps} and --steps {self.step_count}. Lower --steps."
            )

    def before_train_iter(self, runner: Runner, *_args: object, **_options: object) -> None:
        if runner.iter == self.warm_up_steps // 2 and self.device.type == "cuda":
            torch.cuda.empty_cache()  # the workspaces of cuDNN's search

    def _get_peak_bytes(self) -> int:
        if self.device.type == "cuda":  # unlike the allocated bytes, this includes graphs' pools
            return torch.cuda.memory_reserved(self.device)
        units = 1 if sys.platform == "darwin" else 1024
        return units * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class _TimingFinished(Exception):  # noqa: N818
    """Ends training before its last checkpoint and validation."""


def measure_run(cfg: Config, warm_up_steps: int, step_count: int) -> dict[str, Any]:
    """Return the figures of `ThroughputTimer`, and the time of one validation."""
    device = distributed.set_up_process("none", cfg.get("env_cfg", {}))
    is_stock = cfg.runner_type == "Runner"
    runner = (Runner if is_stock else VECARunner).from_cfg(cfg)
    if is_stock and get_task(cfg).name == "detection":
        keep_boxes_in_float32(runner.model)  # without which mmdet cannot score in bf16
    if is_stock and device.type == "cuda":
        torch.set_autocast_gpu_dtype(torch.bfloat16)
    timer = ThroughputTimer(device, warm_up_steps, step_count)
    runner.register_hook(timer)
    uses_tf32 = cfg.get("env_cfg", {}).get("tf32", True)
    with allow_tf32(uses_tf32), enable_experimental(not is_stock and bool(cfg.get("compile"))):
        try:
            runner.train()
        except _TimingFinished:
            runner.train_dataloader._iterator = None  # stops the workers
        result = dict(
            timer.result,
            batch_size=cfg.train_dataloader.batch_size,
            worker_count=runner.train_dataloader.num_workers,
            max_iters=runner.max_iters,
        )
        if runner.val_loop is not None:
            result["val_image_count"] = len(runner.val_dataloader.dataset)
            result["val_seconds"] = _time_validation(runner, device)
    return result


def _time_validation(runner: Runner, device: torch.device) -> float:
    """Time a second pass, scoring included. The first starts the workers and warms up."""
    for _ in range(2 if device.type == "cuda" else 1):
        start_time = time.perf_counter()
        runner.val_loop.run()
        synchronize_device(device)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    job_directory = Path(sys.argv[1])
    job = json.loads((job_directory / "job.json").read_bytes())
    figures = measure_run(Config.fromfile(job_directory / "config.py"), **job)
    write_json(job_directory / "result.json", figures)
