"""The hooks that save a run's checkpoints and log its summary."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.evaluator import Evaluator
from mmengine.hooks import CheckpointHook, Hook
from mmengine.model import BaseModel
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmveca.checkpoints.reading import Checkpoint
from mmveca.checkpoints.sources import list_resumable_checkpoints
from mmveca.config_tree import Options
from mmveca.engine.curves import CURVES_FILE
from mmveca.engine.preflight import get_class_names
from mmveca.errors import format_truncated_list
from mmveca.files import write_csv
from mmveca.inference.scores import CLASS_SCORE_HEADER, Confusion
from mmveca.nn import VECANetwork
from mmveca.wrappers import get_backbone, unwrap_model


class _DeferredRemovalBackend:
    """A proxy for a file backend that records removals and does not perform them."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.pending_removals: list[str] = []

    def remove(self, path: str) -> None:
        self.pending_removals.append(path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """A `CheckpointHook` that deletes an old checkpoint only after it has written the new one.

    A checkpoint that is saved after a validation of the same step gets its `scores`, and a
    detector's `score_threshold`, in `meta["dataset_meta"]`.
    """

    file_backend: Any
    _validated_step: int | None = None
    _validation_results: Options
    _is_validation_unsaved = False
    _resumed_validated_step: int | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        meta = checkpoint.get("meta") or {}
        dataset_meta = meta.get("dataset_meta") or {}
        if runner._resume and ("scores" in dataset_meta or "score_threshold" in dataset_meta):
            self._resumed_validated_step = meta["iter"]

    def before_train(self, runner: Runner) -> None:
        self._discard_best_of_other_metric(runner)
        super().before_train(runner)

    def after_val_epoch(self, runner: Runner, metrics: Options) -> None:
        scores = {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}
        self._validation_results = dict(scores=scores)
        object_metrics = list_object_metrics(runner.val_evaluator)
        if object_metrics and object_metrics[0].score_threshold is not None:  # only on rank 0
            self._validation_results["score_threshold"] = object_metrics[0].score_threshold
        self._validated_step = runner.iter
        self._is_validation_unsaved = runner.iter != self._resumed_validated_step
        super().after_val_epoch(runner, metrics)

    def before_save_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        meta = checkpoint["meta"]
        if meta["iter"] == self._validated_step:
            meta["dataset_meta"] = {**(meta.get("dataset_meta") or {}), **self._validation_results}

    def after_train(self, runner: Runner) -> None:
        """Save the last checkpoint again, because mmengine saves it before the last validation."""
        if self.save_last and self._is_validation_unsaved and self._validated_step == runner.iter:
            step = runner.epoch if self.by_epoch else runner.iter
            self._save_checkpoint_with_step(
                runner, step, dict(epoch=runner.epoch, iter=runner.iter)
            )
        super().after_train(runner)

    def _discard_best_of_other_metric(self, runner: Runner) -> None:
        """If a resumed run had another `save_best`, keep its best file and ignore its score."""
        hub = runner.message_hub
        best_path = hub.get_info("best_ckpt")
        if not best_path or not self.save_best or "auto" in self.save_best:
            return
        key = self.save_best[0]
        prefix = f"best_{key}_{self.filename_tmpl}".replace("/", "_").partition("{")[0]
        if not Path(best_path).name.startswith(prefix):
            runner.logger.info(
                f"{best_path} was not selected by {key}, so it stays, and this run selects another "
                "best checkpoint."
            )
            hub.pop_info("best_ckpt")
            hub.pop_info("best_score")

    def save_current_step(self, runner: Runner) -> None:
        """Save a checkpoint between two steps, even in the middle of an epoch."""
        step_name = runner.iter
        if self.by_epoch:
            step_name = f"{runner.epoch + 1}_iter_{runner.iter}"
        meta = dict(epoch=runner.epoch, iter=runner.iter)
        self._save_checkpoint_with_step(runner, step_name, meta)

    def _save_checkpoint_with_step(self, runner: Runner, step: int | str, meta: Options) -> None:
        with self._defer_removals():
            super()._save_checkpoint_with_step(runner, step, meta)
        self._is_validation_unsaved = False

    def _save_best_checkpoint(self, runner: Runner, metrics: Options) -> None:
        if not self.save_best:
            return
        for key in self.key_indicators:
            if key != "auto" and key not in metrics:
                runner.logger.warning(
                    f"No best checkpoint is kept, because the evaluator returns no {key}. Set "
                    f"default_hooks.checkpoint.save_best to one of {', '.join(metrics)}."
                )
                return
        with self._defer_removals():
            super()._save_best_checkpoint(runner, metrics)

    @contextmanager
    def _defer_removals(self) -> Iterator[None]:
        """Perform the block's file removals after it, and only if it succeeds."""
        backend = self.file_backend
        deferring_backend = _DeferredRemovalBackend(backend)
        self.file_backend = deferring_backend
        try:
            yield
        finally:
            self.file_backend = backend
        for path in deferring_backend.pending_removals:
            backend.remove(path)


@HOOKS.register_module()
class Summary(Hook):
    """A hook that logs the data, the model and the output paths, and saves per-class scores."""

    priority = "LOWEST"

    def before_train(self, runner: Runner) -> None:
        runner.logger.info(f"Data: {_describe_data(runner)}.")
        runner.logger.info(f"Model: {_describe_model(unwrap_model(runner.model))}.")
        runner.logger.info(
            f"The work directory is {runner.work_dir}. The full log is {runner.logger.log_file}"
        )

    def after_val_epoch(self, runner: Runner, metrics: Options | None = None) -> None:
        _save_class_scores(runner.val_evaluator, Path(runner.work_dir, "val_by_class.csv"))

    def after_test_epoch(self, runner: Runner, metrics: Options | None = None) -> None:
        path = Path(runner.work_dir, "test_by_class.csv")
        is_saved = _save_class_scores(runner.test_evaluator, path)
        if is_saved:
            runner.logger.info(f"The per-class scores are in {path}")

    def after_train(self, runner: Runner) -> None:
        runtime_info = runner.message_hub.runtime_info
        best_paths = [path for key, path in runtime_info.items() if key.startswith("best_ckpt")]
        outputs = {
            "last checkpoint": list_resumable_checkpoints(runner.work_dir),
            "best checkpoint": best_paths,
            "plot": [Path(runner.work_dir, CURVES_FILE)],
        }
        for name, paths in outputs.items():
            if paths and paths[0] and Path(paths[0]).exists():
                runner.logger.info(f"The {name} is {paths[0]}")


def list_object_metrics(evaluator: Evaluator) -> list[Any]:
    """Return the evaluator's metrics that match detections to objects, as `FastCocoMetric` does."""
    metrics = getattr(evaluator, "metrics", ())
    return [metric for metric in metrics if getattr(metric, "matched_metric", None)]


def _describe_data(runner: Runner) -> str:
    dataset = runner.train_dataloader.dataset
    validation_count = 0
    if runner.val_loop is not None:
        validation_count = len(runner.val_dataloader.dataset)
    description = f"{len(dataset):,} training and {validation_count:,} validation images"
    classes = get_class_names(dataset)
    if classes:
        description += f", in {len(classes):,} class(es): {format_truncated_list(classes, 8)}"
    return description


def _describe_model(model: BaseModel) -> str:
    backbone = get_backbone(model)
    backbone_name = type(backbone).__name__
    if isinstance(backbone, VECANetwork):
        backbone_name = f"VECA {backbone.arch} with {backbone.variant}"
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    device = next(model.parameters()).device
    return (
        f"{type(model).__name__} on {backbone_name}. It has {parameter_count / 1e6:.1f}M "
        f"parameters, on {device}"
    )


def _save_class_scores(evaluator: Evaluator, path: Path) -> bool:
    """Write the per-class scores to `path`, and return whether a metric had any."""
    for metric in getattr(evaluator, "metrics", ()):
        confusion = getattr(metric, "confusion", None)  # Only rank 0 has one.
        if isinstance(confusion, Confusion):
            write_csv(path, CLASS_SCORE_HEADER, confusion.get_rows(metric.dataset_meta["classes"]))
            return True
    return False
