"""The files in the work directory of a fit."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from mmveca.checkpoints.sources import list_resumable_checkpoints
from mmveca.console import warn_once
from mmveca.data.pixels.listing import read_lines
from mmveca.files import archive_files, check_output_path, protect_inputs, write_atomically
from mmveca.fitting.plan import read_plan

PLAN_NAME = "plan.py"


class FitDirectory:
    """The paths in a work directory, and the rules for what a previous fit left there."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.plan_path = self.path / PLAN_NAME
        self.model_path = self.path / "model.pth"
        self.train_list_path = self.path / "train.txt"
        self.val_list_path = self.path / "val.txt"
        self.preview_path = self.path / "labels.jpg"
        self.report_path = self.path / "report.html"
        self._last_checkpoint_path = self.path / "last_checkpoint"
        # A copy of the plan under which the checkpoints were written.
        self._plan_snapshot_path = self.path / ".plan_in_training"

    @property
    def output_paths(self) -> list[Path]:
        """The outputs that have a fixed name."""
        return [
            self.plan_path,
            self.model_path,
            self.train_list_path,
            self.val_list_path,
            self.preview_path,
            self._last_checkpoint_path,
            self.report_path,
            self.report_path.with_suffix(".csv"),
        ]

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoints from which training can resume, latest first."""
        return list_resumable_checkpoints(self.path)

    def check_outputs(self, input_paths: Iterable[str]) -> None:
        """Raise an error if an output would replace one of `input_paths`."""
        with protect_inputs(input_paths):
            for path in self.output_paths:
                # model.pth may be the --pretrained file, which the plan follows when it moves.
                if path != self.model_path:
                    check_output_path(path)

    def write_split_lists(self, train_names: list[str], val_names: list[str]) -> None:
        for path, names in ((self.train_list_path, train_names), (self.val_list_path, val_names)):
            with write_atomically(path) as temporary_path:
                temporary_path.write_text("".join(f"{name}\n" for name in names), "utf-8")

    def read_split_lists(self) -> dict[str, bool]:
        """Return whether each listed image is a validation image, or {} if a list is missing."""
        if not (self.train_list_path.exists() and self.val_list_path.exists()):
            return {}
        is_validation = dict.fromkeys(read_lines(self.train_list_path), False)
        is_validation.update(dict.fromkeys(read_lines(self.val_list_path), True))
        return is_validation

    def archive_fit(self, difference: str) -> dict[Path, Path]:
        """Move all outputs of a previous fit to a subdirectory, and return each one's new path.

        Args:
            difference: How that fit differs from the new one, such as "other flags".
        """
        new_paths = archive_files([*self.output_paths, *self.list_checkpoints()])
        if new_paths:
            archive_dir = _get_archive_directory(new_paths)
            warn_once(f"{self.path} held a fit with {difference}. It is now in {archive_dir}.")
        return new_paths

    def archive_unresumable_run(self) -> None:
        """Move a previous run's weights to a subdirectory, unless it can resume under the plan."""
        checkpoints = self.list_checkpoints()
        if self.is_plan_edited():
            cause = "The plan was edited"
        elif not checkpoints:
            cause = "There is no checkpoint to resume from"
        else:
            return
        new_paths = archive_files([*checkpoints, self.model_path, self._last_checkpoint_path])
        if new_paths:
            archive_dir = _get_archive_directory(new_paths)
            warn_once(f"{cause}, so training restarts. The previous run is in {archive_dir}.")

    def save_plan_snapshot(self) -> None:
        """Record the current plan as the one that is being trained."""
        with write_atomically(self._plan_snapshot_path) as temporary_path:
            temporary_path.write_bytes(self.plan_path.read_bytes())

    def is_plan_edited(self) -> bool:
        """Return whether the plan was changed or deleted since the last `save_plan_snapshot`."""
        if not self._plan_snapshot_path.exists():
            return False
        if not self.plan_path.exists():
            return True
        return self.plan_path.read_bytes() != self._plan_snapshot_path.read_bytes()


def choose_work_dir(name: str, data_root: str, plan_pattern: str = PLAN_NAME) -> Path:
    """Return `work_dirs/NAME`, with a suffix if its plans belong to another `data_root`.

    Args:
        plan_pattern: A glob that matches the plans within the directory.
    """
    default_dir = Path("work_dirs", name)
    suffix = hashlib.sha256(os.fsencode(data_root)).hexdigest()[:6]
    suffixed_dir = default_dir.with_name(f"{name}_{suffix}")
    if suffixed_dir.exists():
        return suffixed_dir
    for plan_path in default_dir.glob(plan_pattern):
        if read_plan(plan_path).get("asked", {}).get("data_root") != data_root:
            return suffixed_dir
    return default_dir


def _get_archive_directory(new_paths: dict[Path, Path]) -> Path:
    return next(iter(new_paths.values())).parent
