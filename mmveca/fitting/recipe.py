"""The interface between `FitJob` and the task-specific parts of `mmveca fit`."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from mmengine.runner import Runner

from mmveca.config_tree import Options
from mmveca.data.pixels.bands import has_mixed_gray_and_color
from mmveca.data.sets.discovery import DatasetSplit
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.plan import Choice, Plan
from mmveca.fitting.source_data import SourceData
from mmveca.fitting.time_budget import Timing


class TrainedImages(NamedTuple):
    """The image files that a run trained on. `cells` is None unless it used only some cells."""

    paths: Sequence[str]
    cells: Options | None


class Recipe(ABC):
    """The stages of a fit that depend on its task.

    `FitJob` calls the methods in the order of their definition. If it reuses an existing plan, it
    calls only `count_training_images` and those that take a runner, so these must not depend
    on the others.
    """

    task: ClassVar[str]  # The plan's `fit_task`, a key of `config.plans.SETTINGS_BY_TASK`.
    min_useful_steps: ClassVar[int]  # With fewer steps, `fit` advises a longer time limit.

    def __init__(self, flags: FitFlags, data: SourceData, device: torch.device) -> None:
        self.flags = flags
        self.data = data
        self.device = device

    @classmethod
    @abstractmethod
    def find_split(
        cls, root: str, split: str, reading: Options, directories: Sequence[str | None]
    ) -> DatasetSplit | None:
        """Find one split's images and labels, as `discovery.find_split` does for masks."""

    @abstractmethod
    def analyze_labels(self) -> Plan:
        """Read the labels, and return the plan keys on classes and on reading files."""

    @cached_property
    def rgb_bands_plan(self) -> Plan:
        """The plan key `rgb_bands`, if the images' headers show both grayscale and color."""
        options = self.flags.options
        if options.get("rgb_bands") or options.get("image_bands"):
            return {}
        # This checks both splits, whereas `band_stats` is measured on the training split.
        image_paths = [path for split in self.data.splits for path in split.images.values()]
        if not has_mixed_gray_and_color(image_paths, options.get("image_pages")):
            return {}
        return dict(rgb_bands=Choice([1, 2, 3], "some images are grayscale, and read as RGB"))

    @abstractmethod
    def get_cell_class_counts(self) -> np.ndarray:
        """Return `[GRID_SIZE, GRID_SIZE, classes]` label counts, by position in the image."""

    @abstractmethod
    def build_dataset_options(
        self, split: DatasetSplit, list_path: Path, cells: list[int] | None
    ) -> dict[str, Any]:
        """Return the options of a dataset that reads the images of `split` named in `list_path`.

        If `cells` is not None, the dataset reads only those grid cells of each image.
        """

    @abstractmethod
    def choose_settings(self) -> Plan:
        """Return the plan keys of the model and its training, including `backbone` and `batch`.

        This reads the starting weights, so that a fit without them fails before it moves a file.
        """

    @abstractmethod
    def summarize_labels(self, preview_path: Path) -> None:
        """Print the classes, and draw sample images with their labels at `preview_path`."""

    def run_trials(self, plan: Plan) -> None:  # noqa: B027
        """Update the keys of `plan` that are chosen by running the model on training data."""

    @abstractmethod
    def adapt_to_time_limit(self, plan: Plan, time_limit: float) -> Timing:
        """Reduce the fixed costs of `plan` to suit `time_limit` seconds, and return its timing."""

    def get_max_useful_steps(self, plan: Plan) -> int:
        """Return the step count beyond which training gains nothing, and so ends early."""
        return sys.maxsize

    def count_training_images(self, plan: Plan, listed_count: int) -> int:
        """Return how many of the `listed_count` images in train.txt `plan` trains on."""
        subset = plan.get("images")
        if subset is None or subset.value is None:
            return listed_count
        return len(range(*subset.value))

    @abstractmethod
    def describe_validation_set(self, runner: Runner) -> Options | None:
        """Return the record with which `test` finds the validation set, if there can be one."""

    @abstractmethod
    def get_trained_images(self, runner: Runner) -> TrainedImages:
        """Return the images that `runner` trained on."""

    @abstractmethod
    def report_leakage(self, runner: Runner, leaked_names: Sequence[str]) -> None:
        """Print the score with and without the validation images in `leaked_names`."""
