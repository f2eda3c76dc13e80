"""Running the contenders one after another, and reporting them."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope

from benchmarking.catalog import CONTENDER_LABELS
from benchmarking.throughput.contenders import derive_config
from benchmarking.throughput.data import use_generated_data
from mmveca import report
from mmveca.backbone import get_pretrained_source
from mmveca.checkpoints.loading import is_weights_available
from mmveca.config.flags import Flags
from mmveca.config.resolver import format_config, resolve
from mmveca.config_tree import get_backbone_config, list_datasets
from mmveca.engine.loading import choose_worker_count
from mmveca.files import write_json

TOOLS_DIRECTORY = Path(__file__).resolve().parents[2]  # The child process imports from it.
HEADER = (
    *("contender", "training images/s", "ratio", "data wait ms", "peak GB", "start-up s"),
    *("schedule h", "validation images/s", "ratio"),
)
Figures = dict[str, Any]


@dataclass
class Workload:
    """How much is timed. A `val_image_count` of 0 skips validation."""

    warm_up_steps: int
    step_count: int
    val_image_count: int

    @classmethod
    def choose(
        cls, device: torch.device, step_count: int | None, val_image_count: int | None
    ) -> Workload:
        """Fill in the device's defaults. A GPU's warm-up covers compiling and graph capture."""
        workload = cls(1, 3, 4) if device.type == "cpu" else cls(20, 100, 200)
        workload.step_count = step_count or workload.step_count
        if val_image_count is not None:
            workload.val_image_count = val_image_count
        return workload


def prepare_config(
    cfg: Config, flags: Flags, workload: Workload, device: torch.device, directory: Path
) -> tuple[Config, bool]:
    """Return the resolved config to time, and whether its data had to be generated."""
    roots = [dataset.get("data_root") or "." for dataset in list_datasets(cfg, "train")]
    is_generated = flags.data_root is None and not all(Path(root).is_dir() for root in roots)
    if is_generated:
        total_steps = workload.warm_up_steps + workload.step_count
        # Enough for one epoch, with the batches that the workers fetch in advance.
        image_counts = dict(
            train=cfg.train_dataloader.batch_size * (total_steps + 2),
            val=max(workload.val_image_count, 1),
        )
        use_generated_data(cfg, directory / "data", image_counts)
    source = get_pretrained_source(get_backbone_config(cfg).get("init_cfg"))
    if flags.pretrained is None and not (source and is_weights_available(source)):
        flags = replace(flags, pretrained="none")  # the weights' values hardly affect the time
    cfg = resolve(cfg, replace(flags, required_inputs=("train", "val", "weights")))
    cfg.train_dataloader.num_workers = choose_worker_count(cfg, device)
    if not cfg.train_dataloader.num_workers:
        cfg.train_dataloader.persistent_workers = False
    cfg.update(auto_workers=None, resume=False, check_data=False)
    cfg.default_hooks.checkpoint.update(interval=-1, save_last=False, save_best=None)
    cfg.train_cfg.update(val_begin=sys.maxsize, val_interval=sys.maxsize)
    if not workload.val_image_count:
        cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    elif not is_generated:
        for dataset in list_datasets(cfg, "val"):
            with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
                if len(DATASETS.build(dataset)) > workload.val_image_count:
                    dataset["indices"] = workload.val_image_count
    return cfg, is_generated


def run_contender(
    cfg: Config, contender: str, workload: Workload, device: torch.device, directory: Path
) -> Figures:
    """Time one contender in a new process. A failure is returned with its last line of output."""
    job_directory = directory / contender
    job_directory.mkdir()
    contender_cfg = derive_config(cfg, contender, device.type == "cuda")
    contender_cfg.setdefault("env_cfg", {})
    contender_cfg.work_dir = str(job_directory / "run")
    text = format_config(contender_cfg)
    text += f"env_cfg = dict(env_cfg, device={str(device)!r})\n"  # which a dump leaves out
    (job_directory / "config.py").write_text(text, "utf-8")
    job = dict(warm_up_steps=workload.warm_up_steps, step_count=workload.step_count)
    write_json(job_directory / "job.json", job)
    command = [sys.executable, "-m", "benchmarking.throughput.measure", str(job_directory)]
    import_paths = filter(None, [str(TOOLS_DIRECTORY), os.environ.get("PYTHONPATH")])
    process = subprocess.run(
        command,
        env=dict(os.environ, PYTHONPATH=os.pathsep.join(import_paths)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    figures = dict(contender=contender, log=process.stdout)
    if process.returncode != 0:
        last_line = process.stdout.strip().rpartition("\n")[2]
        return dict(figures, failure=last_line or f"exit status {process.returncode}")
    return dict(figures, **json.loads((job_directory / "result.json").read_bytes()))


def format_table(results: Sequence[Figures]) -> str:
    """Return a table whose ratios are to the stock baseline, or else to the first row."""
    measured = [result for result in results if "failure" not in result]
    baselines = [result for result in measured if result["contender"] == "stock"] or measured
    rows = [_format_row(result, baselines[0]) for result in measured]
    failures = [
        f"{CONTENDER_LABELS[result['contender']]} failed: {result['failure']}"
        for result in results
        if "failure" in result
    ]
    return "\n\n".join([report.format_table(HEADER, rows), *failures])


def _format_row(result: Figures, baseline: Figures) -> tuple[str, ...]:
    validation = ("", "")
    if "val_seconds" in result:
        speed = result["val_image_count"] / result["val_seconds"]
        validation = (f"{speed:.3g}", f"{baseline['val_seconds'] / result['val_seconds']:.2f}")
    return (
        CONTENDER_LABELS[result["contender"]],
        f"{result['batch_size'] / result['step_seconds']:.4g}",
        f"{baseline['step_seconds'] / result['step_seconds']:.2f}",
        f"{1000 * result['data_wait_seconds']:.1f}",
        f"{result['peak_bytes'] / 1e9:.1f}",
        f"{result['startup_seconds']:.0f}",
        f"{result['max_iters'] * result['step_seconds'] / 3600:.3g}",
        *validation,
    )
