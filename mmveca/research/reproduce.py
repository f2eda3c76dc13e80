"""One leaderboard run: count the data, train, test at each core count, and write the report."""

from __future__ import annotations

import copy
import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from mmengine.config import Config
from mmengine.registry import DATASETS, DefaultScope

from mmveca import report
from mmveca.analysis.batch_size import find_max_batch_size
from mmveca.backbone import get_pretrained_source
from mmveca.checkpoints.reading import (
    compute_sha256,
    get_mmveca_metadata,
    read_checkpoint,
)
from mmveca.checkpoints.sources import list_resumable_checkpoints
from mmveca.config.flags import Flags
from mmveca.config.loading import load_config
from mmveca.config.resolver import resolve
from mmveca.config_tree import (
    Options,
    get_backbone_config,
    get_type_name,
    iter_nested_dicts,
    list_datasets,
)
from mmveca.devices import choose_device
from mmveca.diagnostics import get_installed_versions
from mmveca.engine.termination import run_interruptible_command
from mmveca.engine.work_dir import lock_directory
from mmveca.errors import OptionError, UserError
from mmveca.files import write_json
from mmveca.nn.budget import parse_train_cores
from mmveca.nn.network import describe_variant
from mmveca.nn.runtime import is_experimental_enabled
from mmveca.paths import config_path
from mmveca.predict.model_builder import build_model
from mmveca.research.leaderboards import LEADERBOARDS
from mmveca.tasks import get_task
from mmveca.wrappers import list_training_batch_norms

BATCH_SIZE_KEY = "train_dataloader.batch_size"
# Overriding a key that ends in one of these keeps a run comparable.
SCORE_NEUTRAL_OPTIONS = ("num_workers", "persistent_workers", "with_cp", BATCH_SIZE_KEY, "seed")


@dataclass
class Reproduction:
    """A run of `config` on the leaderboard `name`.

    Attributes:
        cfg: `config` loaded with `data_root`, `pretrained` and `options` applied.
        devices: The number of ranks.
        options: The `KEY=VALUE` pairs of `--cfg-options`.
    """

    LEADERBOARDS_BY_NAME: ClassVar = LEADERBOARDS

    name: str
    config: str
    cfg: Config
    devices: int
    data_root: str | None = None
    pretrained: str | None = None
    max_iters: int | None = None
    options: Sequence[str] = ()
    amp: bool = False
    tta: bool = False
    device: str | None = None

    def __post_init__(self) -> None:
        self.leaderboard = self.LEADERBOARDS_BY_NAME[self.name]
        self.work_dir = Path(self.cfg.work_dir)
        self.is_on_cpu = self.device == "cpu"  # a dry run may plan for another machine's GPUs
        self.batch_size: int = self.cfg.train_dataloader.batch_size
        self.recipe_batch_size: int | None = self.cfg.get("recipe", {}).get("batch_size")
        self._check_task()
        backbone = get_backbone_config(self.cfg)
        self.weights = self.pretrained or get_pretrained_source(backbone.get("init_cfg"))
        if str(self.weights).lower() == "none":
            self.weights = None
        if self.tta and self.name != "ade20k":
            raise OptionError(f"--tta is part of ADE20K's protocol, not {self.name}'s. Remove it.")

    @cached_property
    def image_counts(self) -> tuple[int, int]:
        """The sizes of the training and test sets, before any filtering."""
        return self._count_images("train"), self._count_images("test")

    @property
    def accumulation_steps(self) -> int:
        """The passes in a step that come nearest to the recipe's batch size, or 1 in a trial."""
        if self.max_iters or self.recipe_batch_size is None:
            return 1
        return max(round(self.recipe_batch_size / (self.devices * self.batch_size)), 1)

    def maximize_batch_size(self, *, measure_memory: bool = True) -> None:
        """On fewer devices than the recipe's, take the largest batch size that fits in memory.

        Args:
            measure_memory: If False, assume that any batch fits, as a dry run must.
        """
        is_fixed = any(option.startswith(f"{BATCH_SIZE_KEY}=") for option in self.options)
        if self.max_iters or is_fixed or self.recipe_batch_size is None:
            return
        device = choose_device(self.device)
        if device.type == "cuda" and not is_experimental_enabled():
            return  # The search has not been tested on a GPU.
        max_batch_size, remainder = divmod(self.recipe_batch_size, self.devices)
        if remainder or max_batch_size <= self.cfg.train_dataloader.batch_size:
            return
        if not measure_memory:
            self.batch_size = max_batch_size
            return
        cfg = copy.deepcopy(self.cfg)
        cfg.merge_from_dict(self._get_extra_train_options())
        cfg = resolve(cfg, Flags(amp=self.amp))
        self.batch_size = find_max_batch_size(cfg, device, self.devices)

    def list_caveats(self) -> list[str]:
        """Return the reasons why the scores are not comparable with the published ones."""
        leaderboard = self.leaderboard
        caveats = list(leaderboard.deviations)
        official_counts = (leaderboard.image_counts, leaderboard.alternative_image_counts)
        if self.image_counts not in official_counts:
            actual = "{:,} / {:,}".format(*self.image_counts)
            expected = "{:,} / {:,}".format(*leaderboard.image_counts)
            caveats.append(f"the data has {actual} images, not the official {expected}")
        if self.max_iters:
            caveats.append(f"the schedule was set to {self.max_iters:,} steps")
        effective_batch_size = self.devices * self.batch_size * self.accumulation_steps
        if effective_batch_size != self.recipe_batch_size:
            caveats.append(f"the effective batch is {effective_batch_size}, not the recipe's")
        caveats += self._list_batch_norm_caveats()
        if self.weights and leaderboard.from_scratch:
            caveats.append(f"the backbone started from {self.weights}, and theirs from scratch")
        if not self.weights and not leaderboard.from_scratch:
            caveats.append("the backbone started from random weights")
        caveats += self._list_backbone_caveats()
        overrides = [option for option in self.options if not _is_score_neutral(option)]
        if overrides:
            caveats.append(f"the config was overridden with {' '.join(overrides)}")
        if not _is_shipped(self.config):
            caveats.append(f"{self.config} is not a shipped config")
        return caveats

    def build_train_command(self) -> list[str]:
        flags = ["--resume", "--accumulate", str(self.accumulation_steps)]
        if self.batch_size != self.cfg.train_dataloader.batch_size:
            flags += ["--batch-size", str(self.batch_size)]
        if self.amp:
            flags.append("--amp")
        if self.pretrained:
            flags += ["--pretrained", self.pretrained]
        if self.max_iters:
            flags += ["--max-iters", str(self.max_iters)]
        options = [f"{key}={value}" for key, value in self._get_extra_train_options().items()]
        return self._build_command("train", flags, self.work_dir, options)

    def build_test_commands(self, checkpoint: str) -> dict[str, list[str]]:
        """Return each test's command by its name. It writes to `_get_scores_path(name)`."""
        commands = {}

        def add_command(name: str, flags: Sequence[str] = (), options: Sequence[str] = ()) -> None:
            arguments = [checkpoint, *flags, "--out", str(self._get_scores_path(name))]
            commands[name] = self._build_command(
                "test", arguments, self.work_dir / "tests", options
            )

        core_counts = _list_trained_core_counts(self.cfg)
        for count in core_counts:
            add_command(f"{count} cores", options=[f"model.backbone.active_cores={count}"])
        if not core_counts:
            add_command("single-scale")
        if self.tta:
            add_command("multi-scale", flags=["--tta"])
        return commands

    def run(self) -> str:
        """Train or resume, test, and return the report, which is also in the work directory."""
        with lock_directory(self.work_dir, ".reproduce.lock"):
            caveats = self._record_caveats()
            run_subprocess(self.build_train_command())
            checkpoint = list_resumable_checkpoints(self.work_dir)[0]
            scores = {}
            for name, command in self.build_test_commands(str(checkpoint)).items():
                run_subprocess(command)
                scores[name] = self._read_scores(name)
            return self._write_report(scores, caveats, checkpoint)

    def _check_task(self) -> None:
        """Raise `OptionError` if the config cannot give the leaderboard's metrics."""
        default_cfg = load_config(self.leaderboard.config)
        expected_task = get_task(default_cfg)
        actual_task = get_task(self.cfg)
        advice = f"Give a config such as {self.leaderboard.config}."
        if not isinstance(actual_task, type(expected_task)):
            raise OptionError(
                f"{self.name} is {expected_task.name}, and {self.config} is for "
                f"{actual_task.name}. {advice}"
            )
        missing_metrics = _get_coco_metrics(default_cfg) - _get_coco_metrics(self.cfg)
        if missing_metrics:
            raise OptionError(
                f"{self.config} does not measure {', '.join(sorted(missing_metrics))}, which "
                f"{self.name} reports. {advice}"
            )

    def _count_images(self, split: str) -> int:
        image_count = 0
        with DefaultScope.overwrite_default_scope(self.cfg.default_scope):
            for dataset_cfg in list_datasets(self.cfg, split):
                unfiltered_cfg = dict(dataset_cfg, filter_cfg=None, serialize_data=False)
                image_count += len(DATASETS.build(unfiltered_cfg))
        return image_count

    def _list_batch_norm_caveats(self) -> list[str]:
        """Check BatchNorm's batch size, which gradient accumulation does not increase."""
        synced_devices = 1 if self.is_on_cpu else self.devices  # SyncBN needs GPUs
        image_count = synced_devices * self.batch_size
        if self.recipe_batch_size in (None, image_count) or not _trains_batch_norm(self.cfg):
            return []
        return [
            f"BatchNorm sees {image_count} images at a time, not the recipe's "
            f"{self.recipe_batch_size}, which needs train_dataloader.batch_size times the GPUs to "
            f"be {self.recipe_batch_size}"
        ]

    def _list_backbone_caveats(self) -> list[str]:
        if get_backbone_config(self.cfg).get("frozen_stages", -1) != -1:
            return ["the backbone is frozen, and theirs were trained"]
        return []

    def _get_extra_train_options(self) -> dict[str, Any]:
        """Return the config overrides that a subclass adds to training."""
        return {}

    def _build_command(
        self, tool: str, flags: Sequence[str], work_dir: Path, options: Sequence[str] = ()
    ) -> list[str]:
        command = ["-m", "mmveca", tool, self.config, *flags, "--work-dir", str(work_dir)]
        if self.data_root:
            command += ["--data-root", self.data_root]
        if self.device:
            command += ["--device", self.device]
        if self.devices > 1:
            port = f"--master-port={os.environ.get('PORT', '29500')}"
            launcher = ["-m", "mmveca.compat.torchrun", f"--nproc-per-node={self.devices}", port]
            command = [*launcher, *command, "--launcher", "pytorch"]
        if self.options or options:
            command += ["--cfg-options", *self.options, *options]
        return [sys.executable, *command]

    def _get_scores_path(self, test_name: str) -> Path:
        return self.work_dir / "tests" / f"{test_name.replace(' ', '_')}.json"

    def _read_scores(self, test_name: str) -> dict[str, float]:
        """Return a finished test's values of the leaderboard's metrics, in percent."""
        scores = json.loads(self._get_scores_path(test_name).read_bytes())
        scale = self.leaderboard.scale
        return {metric: round(scale * scores[metric], 2) for metric in self.leaderboard.metrics}

    def _record_caveats(self) -> list[str]:
        """Store and return the caveats, including those of the launches that this one resumes."""
        self.is_on_cpu = choose_device(self.device).type == "cpu"
        path = self.work_dir / "caveats.json"
        earlier_caveats = []
        if list_resumable_checkpoints(self.work_dir):
            earlier_caveats = ["the run was begun by another tool"]
            if path.exists():
                earlier_caveats = json.loads(path.read_bytes())
        caveats = list(dict.fromkeys([*earlier_caveats, *self.list_caveats()]))
        write_json(path, caveats)
        return caveats

    def _describe_run(self, checkpoint_path: Path) -> dict[str, Any]:
        checkpoint = read_checkpoint(checkpoint_path)
        backbone = get_backbone_config(self.cfg)
        network = get_type_name(backbone)
        if network == "VECA":
            network = describe_variant(backbone)
        return {
            "config": self.config,
            "network": network,
            "pretrained": self.weights,
            "seed": checkpoint["meta"]["seed"],
            "iterations": checkpoint["meta"]["iter"],
            "effective_batch": get_mmveca_metadata(checkpoint)["run"]["batch_size"],
            "devices": self.devices,
            "precision": "bf16" if self.amp else "fp32",
            "protocol": self.leaderboard.protocol,
            "checkpoint": str(checkpoint_path),
            "sha256": compute_sha256(checkpoint_path),
            "commit": report.get_git_commit(),
            "versions": get_installed_versions(),
        }

    def _write_report(self, scores: Options, caveats: list[str], checkpoint_path: Path) -> str:
        """Write `report.json` and `report.md`, and return the latter's text."""
        metadata = self._describe_run(checkpoint_path)
        published = [
            dict(model=model, score=score, source=source)
            for model, score, source in self.leaderboard.published
        ]
        result = dict(comparable=not caveats, caveats=caveats, scores=scores, published=published)
        write_json(self.work_dir / "report.json", dict(format_version=1, **result, **metadata))

        rows = []
        for test_name, test_scores in scores.items():
            values = " / ".join(map(str, test_scores.values()))
            rows.append((f"ours, {test_name}", values, "this run"))
        for model, score, source in self.leaderboard.published:
            rows.append((model, score, f"quoted from {source}"))
        metadata["versions"] = ", ".join(map(" ".join, metadata["versions"].items()))
        sections = (
            f"# {self.name}",
            format_comparability(caveats),
            report.format_table(("model", " / ".join(self.leaderboard.metrics), "source"), rows),
            report.format_table(("run", ""), metadata.items()),
        )
        text = "\n\n".join(sections)
        report.write_text(self.work_dir / "report.md", text)
        return text


def format_comparability(caveats: Sequence[str]) -> str:
    """Return, as Markdown, whether a run with these caveats is comparable with published ones."""
    if not caveats:
        return "Comparable: the whole official data, under the shipped recipe."
    items = [f"- {report.escape_markdown(caveat)}" for caveat in caveats]
    return "**Not comparable** with the published scores:\n\n" + "\n".join(items)


def run_subprocess(command: list[str]) -> None:
    """Print and run `command`, and raise `UserError` if it fails."""
    print(f"$ {shlex.join(command)}", flush=True)
    status = run_interruptible_command(command)
    if status:
        raise UserError(f"That command ended with status {status}. Run reproduce again to resume.")


def _list_trained_core_counts(cfg: Config) -> Sequence[int]:
    """Return the core counts that training samples from, or none for another backbone."""
    backbone = get_backbone_config(cfg)
    if get_type_name(backbone) != "VECA":
        return []
    core_counts, _ = parse_train_cores(
        backbone.get("train_cores"),
        backbone.get("max_cores") or 64,
        bool(backbone.get("gathered_cores")),
    )
    return core_counts


def _trains_batch_norm(cfg: Config) -> bool:
    with torch.device("meta"):
        model = build_model(cfg)
    return bool(list_training_batch_norms(model))


def _get_coco_metrics(cfg: Config) -> set[str]:
    """Return the metrics of a config's COCO evaluators, such as `bbox` and `segm`."""
    metrics: set[str] = set()
    for evaluator in iter_nested_dicts(cfg.get("test_evaluator")):
        names = evaluator.get("metric", ())
        metrics.update([names] if isinstance(names, str) else names)
    return metrics


def _is_score_neutral(option: str) -> bool:
    return option.partition("=")[0].endswith(SCORE_NEUTRAL_OPTIONS)


def _is_shipped(config: str) -> bool:
    try:
        shipped_path = Path(config_path(Path(config).name))
    except OptionError:
        return False
    return not Path(config).is_file() or Path(config).resolve() == shipped_path.resolve()
