"""The `Recipe` for image classification."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.runner import Runner

from mmveca.config_tree import Options
from mmveca.console import warn_once
from mmveca.data.pixels.exclusion import EXCLUDE_KEY
from mmveca.data.pixels.listing import normalize_name, read_lines
from mmveca.data.pixels.pages import split_page_suffix
from mmveca.data.pixels.reading_options import RGB_KEYS
from mmveca.data.pixels.rgb import RGBFormat
from mmveca.data.sets.class_directories import get_class_name
from mmveca.data.sets.discovery import DatasetSplit, describe_validation_set
from mmveca.errors import DataError, OptionError, format_truncated_list
from mmveca.fitting.classification import discovery, inputs, preview, settings, timing
from mmveca.fitting.holdout import GRID_SIZE
from mmveca.fitting.plan import Choice, Plan, open_draft_config
from mmveca.fitting.recipe import Recipe, TrainedImages
from mmveca.fitting.time_budget import Timing
from mmveca.fitting.work_dir import FitDirectory

OPTION_KEYS = ("class_names", "rgb_bands", EXCLUDE_KEY, *RGB_KEYS)
# Of the time limit. The rest is for the imports, the report and the error of the estimates.
PLANNED_FRACTION = 0.8


class ClassificationRecipe(Recipe):
    """Plans a linear head on a VECA backbone, for images in one directory for each class."""

    task = "classes"
    min_useful_steps = settings.LINEAR_PROBE_LENGTH.min_steps
    find_split = staticmethod(discovery.find_split)

    def analyze_labels(self) -> Plan:
        self._start_time = time.monotonic()
        options = self.flags.options
        unused_keys = [key for key in options if key not in OPTION_KEYS]
        if unused_keys:
            raise OptionError(
                f"With --task classes, {', '.join(unused_keys)} would have no effect. Only "
                f"{', '.join(OPTION_KEYS)} apply."
            )
        self._class_names = self._find_class_names()
        plan = dict(class_names=Choice(self._class_names, "the names of the class directories"))
        plan |= inputs.choose_conversion(list(self.data.train.images.values()), options)
        chosen_options = {key: choice.value for key, choice in plan.items()}
        self._rgb_format = RGBFormat.parse({**options, **chosen_options})
        return plan

    def _find_class_names(self) -> list[str]:
        """Return the classes in the order of `class_names` if that is set, or else of the files."""
        class_names = list(_count_by_class(self.data.train.images))
        directory = os.path.normpath(os.path.join(self.data.root, self.data.train.source))
        if len(class_names) < 2:
            raise DataError(
                f"{directory} has only the class {class_names[0]}, and a classifier needs two. "
                + discovery.LAYOUT_ADVICE
            )
        if self.data.val:
            unknown_names = sorted(_count_by_class(self.data.val.images).keys() - set(class_names))
            if unknown_names:
                raise DataError(
                    f"The validation classes {format_truncated_list(unknown_names)} have no images "
                    f"in {directory}. Rename their directories, or list them after --exclude."
                )
        requested_names = self.flags.options.get("class_names")
        if not requested_names:
            return class_names
        requested_names = [normalize_name(str(name)) for name in np.ravel(requested_names)]
        if sorted(requested_names) != sorted(class_names):
            raise OptionError(
                f"class_names is {format_truncated_list(requested_names)}, and the classes in "
                f"{directory} are {format_truncated_list(class_names)}. It only sets their order. "
                "To rename a class, rename its directory, and to drop one, pass it to --exclude."
            )
        return requested_names

    def get_cell_class_counts(self) -> np.ndarray:
        return np.zeros((GRID_SIZE, GRID_SIZE, 0), int)  # No label has a position.

    def build_dataset_options(
        self, split: DatasetSplit, list_path: Path, cells: list[int] | None
    ) -> dict[str, Any]:
        return dict(
            data_root=self.data.root,
            data_prefix=dict(img_path=split.data_prefix["img_path"]),
            image_list=str(list_path),
        )

    def choose_settings(self) -> Plan:
        side_range = settings.get_classifier_defaults(self.device).side_range
        paths = list(self.data.train.images.values())
        plan = dict(size=inputs.choose_size(paths, self._rgb_format.pages, side_range))
        plan |= settings.choose_hyperparameters(self.device)
        return plan | settings.choose_weights(self.flags.pretrained, self.device)

    def summarize_labels(self, preview_path: Path) -> None:
        images = self.data.train.images
        preview.write_preview(images, self._class_names, self._rgb_format, preview_path)
        directory = FitDirectory(preview_path.parent)
        train_counts = _count_by_class(read_lines(directory.train_list_path))
        val_counts = _count_by_class(read_lines(directory.val_list_path))
        print("Classes: the names of the directories")
        print(preview.format_class_table(self._class_names, train_counts, val_counts))
        for counts, problem in (
            (train_counts, "no training image, so the model cannot predict them"),
            (val_counts, "no validation image, so the score does not cover them"),
        ):
            names = [name for name in self._class_names if not counts[name]]
            if names:
                warn_once(f"These classes have {problem}: {format_truncated_list(names)}.")
        print(f"Check the labels in {preview_path}")

    def adapt_to_time_limit(self, plan: Plan, time_limit: float) -> Timing:
        with open_draft_config(plan, self.flags.device) as cfg:
            measured = timing.measure_timing(cfg)
        if not plan["keep_features"].value:
            return measured

        class_counts = _count_listed_images(plan)
        image_seconds = measured.preparation_seconds / class_counts.total()
        available_seconds = (
            PLANNED_FRACTION * time_limit
            - (time.monotonic() - self._start_time)
            - 2 * measured.startup_seconds
            - measured.validation_seconds
            - self.min_useful_steps * measured.step_seconds
        )
        max_image_count = available_seconds / image_seconds
        limit = timing.choose_images_per_class(list(class_counts.values()), max_image_count)
        if limit:
            reason = f"caching all features would take {measured.preparation_seconds:.0f} s"
            plan["images_per_class"] = Choice(limit, reason)
            warn_once(
                f"Training uses up to {limit:,} images of each class, because {reason}. A larger "
                "--minutes allows more images."
            )
        image_count = self.count_training_images(plan, class_counts.total())
        return measured._replace(preparation_seconds=image_seconds * image_count)

    def get_max_useful_steps(self, plan: Plan) -> int:
        image_count = self.count_training_images(plan, _count_listed_images(plan).total())
        length = settings.get_training_length(plan)
        return length.compute_step_count(image_count, plan["batch"].value)

    def count_training_images(self, plan: Plan, listed_count: int) -> int:
        limit = plan["images_per_class"].value
        if limit is None:
            return listed_count
        return sum(min(count, limit) for count in _count_listed_images(plan).values())

    def describe_validation_set(self, runner: Runner) -> Options | None:
        dataset = runner.val_dataloader.dataset
        if not hasattr(dataset, "image_paths_by_name"):  # An edited plan can name any dataset.
            return None
        return describe_validation_set(
            self.data.root,
            dict(img_path=dataset.img_prefix),
            dataset.image_paths_by_name,
            suffixes=(),
            split_cells=None,
            reading=dataset.reading.to_dict(),
        )

    def get_trained_images(self, runner: Runner) -> TrainedImages:
        dataset = runner.train_dataloader.dataset
        paths = [dataset.get_data_info(index)["img_path"] for index in range(len(dataset))]
        return TrainedImages(paths, None)

    def report_leakage(self, runner: Runner, leaked_names: Sequence[str]) -> None:
        paths_by_name = runner.val_dataloader.dataset.image_paths_by_name
        leaked_paths = {paths_by_name.get(name) for name in leaked_names}
        all_results = []
        clean_results = []
        for prediction in runner.val_evaluator.metrics[0].image_predictions:
            is_correct = prediction.label == prediction.predicted_label
            all_results.append(is_correct)
            if split_page_suffix(prediction.path)[0] not in leaked_paths:
                clean_results.append(is_correct)
        clean_text = "no image remains"
        if clean_results:
            clean_text = f"it is {np.mean(clean_results):.2%}"
        print(
            f"{len(leaked_names)} of the {len(paths_by_name)} validation images have a "
            f"near-duplicate in training. With them, the accuracy is {np.mean(all_results):.2%}. "
            f"Without them, {clean_text}."
        )


def _count_by_class(image_names: Iterable[str]) -> Counter[str]:
    return Counter(map(get_class_name, image_names))


def _count_listed_images(plan: Plan) -> Counter[str]:
    """Return each class's number of images in the training list of `plan`."""
    return _count_by_class(read_lines(plan["train"].value["image_list"]))
