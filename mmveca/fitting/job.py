"""The stages of `mmveca fit` that all tasks share."""

from __future__ import annotations

import gc
import math
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmveca.checkpoints.publishing import build_published_checkpoint
from mmveca.checkpoints.reading import read_checkpoint
from mmveca.checkpoints.sources import resolve_directory
from mmveca.checkpoints.writing import write_checkpoint
from mmveca.config.flags import Flags
from mmveca.config.plans import TASK_KEY
from mmveca.config_tree import Options
from mmveca.console import warn_once
from mmveca.data.pixels.exclusion import EXCLUDE_KEY
from mmveca.data.pixels.listing import read_lines
from mmveca.devices import choose_device
from mmveca.engine import jobs
from mmveca.engine.work_dir import RESUME_ADVICE_KEY, lock_directory
from mmveca.errors import DivergedError, OptionError
from mmveca.fitting import pretraining
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.plan import (
    CHECKPOINT_COUNT,
    Choice,
    Plan,
    read_plan,
    read_run_config,
    update_plan,
    write_plan,
)
from mmveca.fitting.recipe import Recipe
from mmveca.fitting.source_data import SourceData, check_exclusions, discover_data
from mmveca.fitting.task_selection import select_task
from mmveca.fitting.tasks import import_recipe_class
from mmveca.fitting.time_budget import MIN_STEPS, TimeBudgetHook, Timing
from mmveca.fitting.validation_split import ValidationSplit, choose_validation_split
from mmveca.fitting.work_dir import FitDirectory, choose_work_dir
from mmveca.heartbeat import announce_stage
from mmveca.predict.reports import Report
from mmveca.weight_files.source import parse_source

LOCK_NAME = ".fit.lock"
DEFAULT_CPU_MINUTES = 10
DEFAULT_GPU_MINUTES = 30
MIN_BATCH_SIZE = 2  # BatchNorm needs two samples.


class ResumeAdviceHook(Hook):
    """Makes the run's messages describe how to resume a fit, which has no `--resume` flag."""

    def before_run(self, runner: Runner) -> None:
        advice = "To continue, run the same command again."
        runner.message_hub.update_info(RESUME_ADVICE_KEY, advice, resumed=False)


class FitJob:
    """One fit: discovery, the validation split, the plan, training, `model.pth` and the report.

    Args:
        recipe_class: Implements the stages that depend on the task. By default, it is the
            recipe of `flags.task`, or of the task that the labels allow.
        start_time: When the time limit starts, on the clock of `time.monotonic`. By default, now.

    Attributes:
        scores: The last validation's scores, once `run` has returned.
    """

    def __init__(
        self,
        flags: FitFlags,
        recipe_class: type[Recipe] | None = None,
        start_time: float | None = None,
    ) -> None:
        self.start_time = time.monotonic() if start_time is None else start_time
        if recipe_class is None:
            recipe_class = import_recipe_class(select_task(flags))
        self.flags = replace(flags, task=recipe_class.task)
        self.device = choose_device(flags.device)
        self.directory = FitDirectory(_get_work_dir(flags))
        self.scores: dict[str, float] = {}
        self._recipe_class = recipe_class
        self._timing: Timing | None = None  # It is set only if this job times a new plan.
        self._max_steps = sys.maxsize

    @cached_property
    def data(self) -> SourceData:
        with announce_stage("Listing the images and labels"):
            return discover_data(self.flags, self._recipe_class.find_split)

    @cached_property
    def recipe(self) -> Recipe:
        return self._recipe_class(self.flags, self.data, self.device)

    @property
    def minutes(self) -> float:
        """The time limit of the whole job."""
        if self.flags.minutes:
            return self.flags.minutes
        if self.device.type == "cpu":
            return DEFAULT_CPU_MINUTES
        return DEFAULT_GPU_MINUTES

    @property
    def deadline(self) -> float:
        """When the last validation should end, on the clock of `time.monotonic`."""
        return self.start_time + 60 * self.minutes

    def run_planning(self) -> None:
        """Write the plan, and do not train."""
        with lock_directory(self.directory.path, LOCK_NAME):
            self._ensure_plan()

    def run(self, hooks: Sequence[Hook] = ()) -> Runner:
        """Plan, train or resume, and write `model.pth` and the report. Return the runner."""
        with lock_directory(self.directory.path, LOCK_NAME):
            self._ensure_plan()
            self.directory.archive_unresumable_run()
            self.directory.save_plan_snapshot()
            runner = self._train(hooks)
            if not self.directory.model_path.exists():  # A finished fit has published it already.
                self._publish_model(runner)
            self._write_report(runner)
        return runner

    def has_replaced_weights(self, plan: Options) -> bool:
        """Return whether the `pretrained` file differs from the one that `plan` was written for."""
        if not self._weights_digest:
            return False
        if "weights_digest" in plan:
            return plan["weights_digest"] != self._weights_digest
        # Release 0.4 stored no digest. It wrote train.txt once, just after it read the weights.
        list_path = self.directory.train_list_path
        modification_time = os.path.getmtime(parse_source(str(self.flags.pretrained)).location)
        return list_path.exists() and modification_time > list_path.stat().st_mtime

    @cached_property
    def _weights_digest(self) -> str | None:
        """The digest of `pretrained`, if it is a local file that this fit does not rewrite."""
        source = self.flags.pretrained and resolve_directory(self.flags.pretrained)
        directory = self.directory
        own_paths = [directory.path, directory.model_path, *directory.list_checkpoints()]
        if not source or Path(source).resolve() in [path.resolve() for path in own_paths]:
            return None
        return pretraining.digest_weights(source)

    def _ensure_plan(self) -> None:
        """Write a plan, unless one exists for the same flags, data and weights."""
        previous_plan = read_plan(self.directory.plan_path)
        if previous_plan.get("asked") != self.flags.to_record():
            difference = "other flags"
        elif previous_plan.get("data_stamp") != self.data.stamp:
            difference = "other data"
        elif self.has_replaced_weights(previous_plan):
            difference = f"an earlier version of {self.flags.pretrained}"
        else:
            print(f"Following {self.directory.plan_path}. To plan again, delete it.")
            plan = {key: Choice(value, "") for key, value in previous_plan.items()}
            self._print_length(plan)
            return
        self._create_plan(previous_plan, difference)

    def _create_plan(self, previous_plan: Options, difference: str) -> None:
        self._check_inputs(has_previous_plan=bool(previous_plan))
        data_stamp = self.data.stamp  # Files that change during planning invalidate the plan.
        plan = {TASK_KEY: Choice(self.recipe.task, "selects the keys that this plan has")}
        plan |= {key: Choice(value, "from the flags") for key, value in self.flags.options.items()}
        with announce_stage("Analyzing the labels"):
            plan |= self.recipe.analyze_labels()
        with announce_stage("Choosing the validation set"):
            split = self._choose_split(previous_plan)
        plan |= self._describe_split(split)
        with announce_stage("Reading the pretrained weights"):
            plan |= self.recipe.choose_settings()
        plan |= self._choose_shared_settings()

        # The inputs are valid, so the previous fit can be moved away.
        _update_moved_weights(plan, self.directory.archive_fit(difference))
        self.directory.write_split_lists(split.train.names, split.val.names)
        print(f"Training: {plan['train'].reason}")
        print(f"Validation: {plan['val'].reason}")
        for note in split.notes:
            print(note)
        self.recipe.summarize_labels(self.directory.preview_path)

        # If a later stage fails, the user can edit this draft and pass it to `train`. It has no
        # `data_stamp`, so `fit` does not follow it.
        plan["steps"] = Choice(MIN_STEPS, "a placeholder, because planning did not finish")
        plan["asked"] = Choice(self.flags.to_record(), "`fit` plans again if the flags change")
        write_plan(plan, self.directory.plan_path)

        self.recipe.run_trials(plan)
        plan["steps"] = self._choose_steps(plan)
        plan["data_stamp"] = Choice(data_stamp, "`fit` plans again if an image or a label changes")
        write_plan(plan, self.directory.plan_path)
        self._print_length(plan)

    def _print_length(self, plan: Plan) -> None:
        """Print the steps and the images that will train, and advise if the steps are too few."""
        step_count = plan["steps"].value
        listed_count = len(read_lines(self.directory.train_list_path))
        image_count = self.recipe.count_training_images(plan, listed_count)
        print(
            f"Plan: {self.recipe.task}, {step_count:,} steps with a batch size of "
            f"{plan['batch'].value}, on {image_count:,} of the {listed_count:,} training image(s)"
        )
        useful_steps = min(self.recipe.min_useful_steps, self._max_steps)
        if self._timing is None or step_count >= useful_steps:
            return
        seconds = self._timing.estimate_run_seconds(useful_steps, listed_count / image_count)
        seconds += time.monotonic() - self.start_time
        warn_once(
            f"{step_count:,} steps are too few to learn. For about {useful_steps:,} steps on all "
            f"images, pass --minutes {math.ceil(seconds / 60)}."
        )

    def _check_inputs(self, *, has_previous_plan: bool) -> None:
        input_paths = self.data.file_paths
        if not has_previous_plan:  # Otherwise a previous fit wrote the work directory's lists.
            input_paths += [os.path.join(self.data.root, part.source) for part in self.data.splits]
        self.directory.check_outputs(input_paths)
        check_exclusions(self.data, self.flags)

    def _choose_split(self, previous_plan: Options) -> ValidationSplit:
        previous_splits = {}
        if self.flags.has_same_split(previous_plan.get("asked", {})):
            previous_splits = self.directory.read_split_lists()
        record = pretraining.read_record(self.flags.pretrained, self.data)
        cell_class_counts = self.recipe.get_cell_class_counts()
        return choose_validation_split(
            self.data, self.flags, cell_class_counts, previous_splits, record
        )

    def _describe_split(self, split: ValidationSplit) -> Plan:
        """Return the plan keys `train` and `val`, and `leaked` if it applies."""
        train_options = self.recipe.build_dataset_options(
            split.train.source, self.directory.train_list_path, split.train.cells
        )
        val_options = self.recipe.build_dataset_options(
            split.val.source, self.directory.val_list_path, split.val.cells
        )
        train_reason = f"{len(split.train.names)} image(s), from {split.train.source.source}"
        val_reason = f"{len(split.val.names)} image(s), {split.description}"
        plan = dict(train=Choice(train_options, train_reason), val=Choice(val_options, val_reason))
        if split.leaked_names:
            reason = "the validation images that have a near-duplicate in training"
            plan["leaked"] = Choice(split.leaked_names, reason)
        return plan

    def _choose_shared_settings(self) -> Plan:
        plan = dict(
            bf16=Choice(has_native_bf16(self.device), "whether this device has bf16 arithmetic"),
            fused=Choice(torch.__version__ >= "2.4", "whether this torch has the fused AdamW"),
            checkpoints=Choice(CHECKPOINT_COUNT, "an interrupted run resumes from the latest"),
            randomness=Choice(dict(seed=self.flags.seed), "seeds the sampling and the new weights"),
        )
        if self._weights_digest:
            reason = "`fit` plans again if the --pretrained file changes"
            plan["weights_digest"] = Choice(self._weights_digest, reason)
        return plan

    def _choose_steps(self, plan: Plan) -> Choice:
        """Return the step count. Without `max_iters`, this times `plan` and may change it."""
        if self.flags.max_iters:
            return Choice(self.flags.max_iters, "from --max-iters")
        self._timing = self._measure_timing(plan)
        self._max_steps = self.recipe.get_max_useful_steps(plan)
        step_count = self._timing.estimate_step_count(self.deadline - time.monotonic())
        step_count = min(step_count, self._max_steps)
        if step_count < MIN_STEPS:
            warn_once(
                f"--minutes {self.minutes:g} is too short for the minimum of {MIN_STEPS} steps, so "
                "the run will take longer."
            )
        return self._describe_steps(max(step_count, MIN_STEPS))

    def _describe_steps(self, step_count: int) -> Choice:
        assert self._timing is not None
        if step_count >= self._max_steps:
            return Choice(step_count, "more steps would gain nothing")
        reason = f"for {self.minutes:g} minutes, at {self._timing.step_seconds:.2g} s per step"
        return Choice(step_count, reason)

    @announce_stage("Timing the training step")
    def _measure_timing(self, plan: Plan) -> Timing:
        """Time `plan`, and halve its batch size until the device has enough memory."""
        while True:
            try:
                return self.recipe.adapt_to_time_limit(plan, 60 * self.minutes)
            except torch.cuda.OutOfMemoryError:
                pass  # The traceback keeps the tensors alive until this block ends.
            plan["batch"] = _halve_batch_size(plan["batch"].value)

    def _train(self, extra_hooks: Sequence[Hook]) -> Runner:
        """Train under the plan file, and halve its batch size whenever memory runs out."""
        while True:
            hooks = [*extra_hooks, ResumeAdviceHook()]
            if self._timing:
                hooks.append(
                    TimeBudgetHook(
                        self.deadline, self._timing, self._sync_step_count, self._max_steps
                    )
                )
            flags = Flags(resume=bool(self.directory.list_checkpoints()))
            try:
                return jobs.train(self._read_config(), flags, hooks)
            except DivergedError as error:  # Its advice names a key and a flag of `train`.
                raise DivergedError(
                    "Training diverged: the loss or a weight is not finite. Lower `rate` and "
                    f"`backbone_rate` in {self.directory.plan_path}, and run the same command "
                    "again."
                ) from error
            except torch.cuda.OutOfMemoryError:
                pass  # The traceback keeps the tensors alive until this block ends.
            self._update_active_plan("batch", _halve_batch_size(self._read_config().batch))

    def _sync_step_count(self, runner: Runner) -> None:
        """Store the runner's new step count in the plan, so that an interrupted run resumes."""
        if self.directory.is_plan_edited():
            return
        self._update_active_plan("steps", self._describe_steps(runner.max_iters))
        cfg = self._read_config()
        runner.cfg.param_scheduler = cfg.param_scheduler
        runner.train_loop.dynamic_intervals = [cfg.train_cfg.val_interval]

    def _update_active_plan(self, key: str, choice: Choice) -> None:
        """Change one key of the plan without invalidating the run's checkpoints."""
        update_plan(self.directory.plan_path, key, choice)
        self.directory.save_plan_snapshot()

    def _read_config(self) -> Config:
        return read_run_config(self.directory.plan_path, self.directory.path, self.flags.device)

    @announce_stage("Writing model.pth")
    def _publish_model(self, runner: Runner) -> None:
        """Write `model.pth`, with fingerprints of the validation and training images."""
        last_path = self.directory.list_checkpoints()[0]
        checkpoint = build_published_checkpoint(read_checkpoint(last_path), str(last_path))
        dataset_meta = checkpoint["meta"]["dataset_meta"]
        validation = self.recipe.describe_validation_set(runner)
        if validation:
            dataset_meta["validation"] = validation
            if EXCLUDE_KEY in validation:  # These patterns do not reveal the user's directories.
                dataset_meta["reading"][EXCLUDE_KEY] = validation[EXCLUDE_KEY]

        init_cfg = runner.cfg.get("backbone", {}).get("init_cfg") or {}
        record = pretraining.read_record(init_cfg.get("checkpoint"), self.data)
        trained = self.recipe.get_trained_images(runner)
        record = pretraining.extend_record(record, trained.paths, trained.cells)
        dataset_meta[pretraining.RECORD_KEY] = record
        write_checkpoint(checkpoint, self.directory.model_path)

    @announce_stage("Writing the report")
    def _write_report(self, runner: Runner) -> None:
        self.scores = runner.val_evaluator.metrics[0].scores
        Report(runner, runner.val_evaluator, self.directory.model_path).write(self.scores)
        leaked_names = runner.cfg.get("leaked")
        if leaked_names:
            self.recipe.report_leakage(runner, leaked_names)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has hardware instructions for bf16."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu" and hasattr(torch.cpu, "_is_avx512_bf16_supported"):
        return torch.cpu._is_avx512_bf16_supported()
    return False


def _get_work_dir(flags: FitFlags) -> Path:
    if flags.work_dir:
        return Path(flags.work_dir)
    name = Path(flags.data_root).resolve().name
    if flags.fold:
        number, count = flags.fold
        name += f"_fold_{number}_of_{count}"
    return choose_work_dir(name, flags.data_root)


def _update_moved_weights(plan: Plan, new_paths: dict[Path, Path]) -> None:
    """Point `plan` at the new path of its starting weights, if they were archived."""
    init_cfg = plan["backbone"].value.get("init_cfg")
    if not init_cfg:
        return
    for old_path, new_path in new_paths.items():
        if Path(init_cfg["checkpoint"]).resolve() == old_path.resolve():
            init_cfg["checkpoint"] = str(new_path)
            if "load_from" in plan:
                plan["load_from"] = plan["load_from"]._replace(value=str(new_path))


def _halve_batch_size(batch_size: int) -> Choice:
    """Free the memory of a run that ran out of it, and return the batch size to try next."""
    if batch_size <= MIN_BATCH_SIZE:
        raise OptionError(
            f"The device ran out of memory at a batch size of {batch_size}. Free some memory, or "
            "pass a smaller backbone, such as --pretrained facebook/dinov2-with-registers-small."
        )
    warn_once(f"The device ran out of memory at a batch size of {batch_size}, so it is halved.")
    gc.collect()  # Reference cycles keep the failed runner's tensors alive.
    return Choice(max(batch_size // 2, MIN_BATCH_SIZE), "halved after running out of memory")
