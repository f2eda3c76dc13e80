"""The paper's table: linear probes on a frozen backbone, by dataset and core count."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from mmveca import report
from mmveca.checkpoints.layouts import StoredBackbone
from mmveca.checkpoints.loading import is_weights_available, read_weights
from mmveca.checkpoints.reading import get_mmveca_metadata, read_checkpoint
from mmveca.config.checks import check_paths
from mmveca.config.flags import Flags
from mmveca.config.loading import load_config
from mmveca.config.resolver import resolve
from mmveca.config_tree import Options, get_backbone_config
from mmveca.engine.work_dir import lock_directory
from mmveca.errors import DataError, OptionError, UserError
from mmveca.files import compute_fingerprint, write_json
from mmveca.nn import Arch
from mmveca.research.leaderboards import PAPER_SOURCE, PROBES
from mmveca.research.reproduce import Reproduction, format_comparability, run_subprocess
from mmveca.weight_files.source import redact_local_path

PAPER_TEACHER = "facebook/dinov3-vitb16-pretrain-lvd1689m"
# With one window over the whole image and no core tokens, a converted ViT is the dense ViT.
DENSE_OPTIONS = {"model.backbone.window": 4096}
DENSE_CORE_COUNT = 0


@dataclass
class ProbeRun(Reproduction):
    """One training run on one dataset, which trains a probe for each of `core_counts`."""

    LEADERBOARDS_BY_NAME: ClassVar = PROBES
    core_counts: Sequence[int] = ()

    def build_test_commands(self, checkpoint: str = "") -> dict[str, list[str]]:
        """Return the command that tests each probe, by core count. `checkpoint` is not used."""
        options = [f"{key}={value}" for key, value in self._get_backbone_options().items()]
        commands = {}
        for name in map(str, self.core_counts):
            arguments = [str(self._get_probe_path(name)), "--out", str(self._get_scores_path(name))]
            commands[name] = self._build_command(
                "test", arguments, self.work_dir / "tests", options
            )
        return commands

    def list_caveats(self) -> list[str]:
        if not any(self.leaderboard.image_counts):
            return ["the paper does not report it"]
        return super().list_caveats()

    def train_and_score(self) -> tuple[dict[str, float], list[str]]:
        """Return the scores by core count, and their caveats. Finished steps are not repeated."""
        self._check_same_settings()
        test_commands = self.build_test_commands()
        needs_training = not all(self._get_probe_path(name).exists() for name in test_commands)
        self.maximize_batch_size(measure_memory=needs_training)
        caveats = self._record_caveats()
        if needs_training:
            run_subprocess(self.build_train_command())

        (metric,) = self.leaderboard.metrics
        scores = {}
        for name, command in test_commands.items():
            scores_path = self._get_scores_path(name)
            if not scores_path.exists():
                run_subprocess(command)
            scores[name] = json.loads(scores_path.read_bytes())[metric]
        return scores, caveats

    def _check_same_settings(self) -> None:
        """Record this run's settings, and refuse a work directory that was run with others."""
        weights = self.weights
        if weights and Path(weights).is_file():
            weights = compute_fingerprint([weights])
        settings = [weights, list(self.core_counts), self.max_iters, list(self.options)]
        path = self.work_dir / "asked.json"
        if path.exists() and json.loads(path.read_bytes()) != settings:
            raise OptionError(
                f"{self.work_dir} holds probes of other weights, cores or options. Use another "
                "--work-dir, or delete that directory."
            )
        write_json(path, settings)

    def _get_extra_train_options(self) -> dict[str, Any]:
        return {"probe_cores": list(self.core_counts), **self._get_backbone_options()}

    def _get_backbone_options(self) -> dict[str, Any]:
        return DENSE_OPTIONS if DENSE_CORE_COUNT in self.core_counts else {}

    def _get_probe_path(self, test_name: str) -> Path:
        return self.work_dir / f"probe_{test_name}.pth"

    def _list_backbone_caveats(self) -> list[str]:
        backbone = get_backbone_config(self.cfg)
        if backbone.get("gathered_cores"):
            return ["the backbone is a converted ViT, and not the paper's network"]
        if Arch.parse(backbone.get("arch")) != Arch.parse("base"):
            return ["the backbone is not Base"]
        if self.weights and not _is_authors_file(self.weights):
            return [f"{redact_local_path(self.weights)} is not the authors' file of weights"]
        return []


def _is_authors_file(weights: str) -> bool:
    if not is_weights_available(weights):
        return False
    return StoredBackbone.from_checkpoint(read_weights(weights), weights).has_authors_layout


def _find_dense_weights(run: ProbeRun) -> str | None:
    """Return the weights of the dense ViT that `run`'s backbone comes from, or None if random."""
    if not run.weights or not Path(run.weights).is_file():
        return run.weights
    metadata = get_mmveca_metadata(read_checkpoint(run.weights))
    teacher = metadata.get("teacher") or {}
    # Distillation adapts the weights to gathered attention, so they are no dense control.
    is_distilled = teacher.get("steps") or (metadata.get("model") or {}).get("teacher")
    if get_backbone_config(run.cfg).get("gathered_cores") and not is_distilled:
        return run.weights
    return teacher.get("name", PAPER_TEACHER)


@dataclass
class ProbeTable:
    """The probes of every dataset under `data_root`, each with a dense ViT as its control.

    Attributes:
        dataset_names: Keys of `PROBES`. The default is all of them.
        cfg_options: The parsed `--cfg-options`.
        run_options: Further fields of each `ProbeRun`.
    """

    data_root: Path
    work_dir: Path
    core_counts: Sequence[int]
    pretrained: str | None
    dataset_names: Sequence[str] = ()
    cfg_options: Options = field(default_factory=dict)
    run_options: Options = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.available_names: list[str] = []
        self.notes: list[str] = []
        missing_datasets = []
        for name in self.dataset_names or PROBES:
            directory = self.data_root / PROBES[name].data_directory
            if directory.is_dir():
                self.available_names.append(name)
            else:
                missing_datasets.append(f"{name} ({directory})")
        if missing_datasets:
            self._add_note(f"No data was found for {', '.join(missing_datasets)}.")

    def describe_plan(self) -> str:
        """Return the commands that `run` would execute, with each dataset's caveats."""
        lines = []
        for name in self.available_names:
            try:
                runs = [run for run in self._plan_runs(name) if run is not None]
                for run in runs:
                    run.maximize_batch_size(measure_memory=False)
                lines.append(f"\n{name}: {format_comparability(runs[0].list_caveats())}\n")
            except UserError as error:
                lines.append(f"\nBefore {name} can run:\n{error}")
                continue
            for run in runs:
                commands = [run.build_train_command(), *run.build_test_commands().values()]
                lines += [shlex.join(command) for command in commands]
        return "\n".join([*lines, "", *self.notes])

    def run(self) -> str:
        """Train and test the probes, and return the report. It is rewritten after each dataset."""
        if not self.available_names:
            raise DataError(f"{self.notes[0]} Put a dataset there, or correct --data-root.")
        runs_by_name = {name: self._plan_runs(name) for name in self.available_names}
        results = {}
        with lock_directory(self.work_dir, ".reproduce.lock"):
            for name, (veca_run, dense_run) in runs_by_name.items():
                scores, caveats = veca_run.train_and_score()
                dense_score = None
                if dense_run:
                    dense_scores, _ = dense_run.train_and_score()
                    dense_score = dense_scores[str(DENSE_CORE_COUNT)]
                results[name] = dict(
                    metric=veca_run.leaderboard.metrics[0],
                    scores=scores,
                    dense=dense_score,
                    images=veca_run.image_counts,
                    caveats=caveats,
                )
                self._save_report(results)
        return self._format_report(results)

    def _plan_runs(self, name: str) -> tuple[ProbeRun, ProbeRun | None]:
        """Return VECA's run, and the dense control's run if its ViT can be loaded."""
        veca_run = self._build_run(name, self.work_dir / name, self.pretrained, self.core_counts)
        check_paths(veca_run.cfg, "train", "test", weights=True)
        dense_weights = _find_dense_weights(veca_run)
        if not dense_weights:
            return veca_run, None
        dense_work_dir = self.work_dir / f"{name}_dense"
        try:
            dense_run = self._build_run(name, dense_work_dir, dense_weights, [DENSE_CORE_COUNT])
        except UserError as error:
            self._add_note(f"There is no dense control. {str(error).splitlines()[0]}")
            return veca_run, None
        return veca_run, dense_run

    def _build_run(
        self, name: str, work_dir: Path, weights: str | None, core_counts: Sequence[int]
    ) -> ProbeRun:
        config = PROBES[name].config
        data_root = str(self.data_root / PROBES[name].data_directory)
        options = {**self.cfg_options, "work_dir": str(work_dir)}
        cfg = load_config(config, data_root=data_root, pretrained=weights, options=options)
        cfg = resolve(cfg, Flags(has_data=False))  # This adapts the backbone to its weights.
        return ProbeRun(
            name,
            config,
            cfg,
            data_root=data_root,
            pretrained=weights,
            core_counts=core_counts,
            **self.run_options,
        )

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _save_report(self, results: Options) -> None:
        """Write probes.md, probes.json and probes.png."""
        report.write_text(self.work_dir / "probes.md", self._format_report(results))
        pretrained = self.pretrained and redact_local_path(self.pretrained)
        content = dict(format_version=1, pretrained=pretrained, results=results)
        write_json(self.work_dir / "probes.json", content)
        self._save_plot(results)

    def _format_report(self, results: Options) -> str:
        count_labels = [f"core count {count}" for count in self.core_counts]
        header = ["benchmark", "backbone", *count_labels, "dense"]
        rows = []
        for name, result in results.items():
            rows += self._format_rows(name, result)
        sections = ["# Frozen probes", report.format_table(header, rows)]
        if any(PROBES[name].published for name in results):
            sections.append(f"The paper's rows are VECA-B and DINOv3-B, from {PAPER_SOURCE}.")
        sections += [report.escape_markdown(note) for note in self.notes]
        for name, result in results.items():
            sections.append(f"{name}: {format_comparability(result['caveats'])}")
        return "\n\n".join(sections)

    def _format_rows(self, name: str, result: Options) -> list[list[str]]:
        """Return a dataset's row of scores, and the paper's row if it reports that dataset."""
        label = f"{name}, {result['metric'].removeprefix('accuracy/')}"
        digit_count = 4 if result["metric"] == "rmse" else 2
        scores = [*result["scores"].values(), result["dense"]]
        cells = ["" if score is None else f"{score:.{digit_count}f}" for score in scores]
        rows = [[label, "this run", *cells]]
        published_scores = {model: score for model, score, _ in PROBES[name].published}
        if published_scores:
            models = [*map(str, self.core_counts), "DINOv3-B"]
            cells = [published_scores.get(model, "") for model in models]
            rows.append([label, "the paper's, quoted", *cells])
        return rows

    def _save_plot(self, results: Options) -> None:
        figure = report.create_figure(3.6 * len(results), 3)
        panels = figure.subplots(1, len(results), squeeze=False)[0]
        for axes, (name, result) in zip(panels, results.items(), strict=True):
            axes.plot(self.core_counts, list(result["scores"].values()), "o-", label="VECA")
            if result["dense"] is not None:
                axes.axhline(result["dense"], color="gray", linestyle="--", label="dense")
            axes.set_xscale("log", base=2)
            axes.set_xticks(self.core_counts, list(map(str, self.core_counts)))
            report.style_axes(axes, name, "core count", result["metric"])
            axes.legend(frameon=False)
        report.save_figure(figure, self.work_dir / "probes.png")
