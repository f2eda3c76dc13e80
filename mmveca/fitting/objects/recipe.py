"""The recipes for instance masks and for boxes."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmengine.runner import Runner

from mmveca.arithmetic import subsample_evenly
from mmveca.config_tree import Options
from mmveca.data.pixels.bands import BandStats
from mmveca.data.pixels.opening import open_image
from mmveca.data.pixels.reading_options import ReadingOptions
from mmveca.data.sets.detection import CheckedCocoDataset
from mmveca.data.sets.discovery import DatasetSplit
from mmveca.data.sets.object_crops import RasterCocoDataset
from mmveca.data.sets.object_discovery import (
    build_object_dataset_options,
    describe_object_validation_set,
    find_object_class_names,
    find_object_split,
    read_split_objects,
)
from mmveca.data.sets.raster_images import measure_bands
from mmveca.errors import DataError
from mmveca.fitting import crop_timing
from mmveca.fitting.defaults import choose_detail_weights, read_starting_weights
from mmveca.fitting.holdout import GRID_SIZE
from mmveca.fitting.objects import preview, settings
from mmveca.fitting.objects.object_statistics import ObjectStatistics
from mmveca.fitting.plan import Choice, Plan
from mmveca.fitting.recipe import Recipe, TrainedImages
from mmveca.fitting.time_budget import Timing

MAX_MEASURED_IMAGES = 16  # for the band statistics of the preview
TIMED_DETECTIONS_PER_OBJECT = 2


class BoxRecipe(Recipe):
    """Plans Faster R-CNN on a VECA backbone and a detail path, trained on crops."""

    task = "boxes"
    min_useful_steps = 250
    with_masks: ClassVar[bool] = False

    @classmethod
    def find_split(
        cls, root: str, split: str, reading: Options, directories: Sequence[str | None]
    ) -> DatasetSplit | None:
        return find_object_split(root, split, reading, directories, with_masks=cls.with_masks)

    @property
    def _image_directory(self) -> str:
        return os.path.join(self.data.root, self.data.train.data_prefix["img_path"])

    def _list_image_paths(self) -> list[str]:
        """Return the training images' paths, with one for each slice of a stack."""
        images = self._objects["images"]
        return [os.path.join(self._image_directory, image["file_name"]) for image in images]

    def analyze_labels(self) -> Plan:
        root = self.data.root
        options = self.flags.options
        self.class_names = find_object_class_names(root, self.data.splits, options)
        self._objects = read_split_objects(root, self.data.train, options, self.class_names)
        self._statistics = ObjectStatistics.from_coco(self._objects, self.class_names)
        if not len(self._statistics.labels):
            dropped_counts = self._objects["dropped_counts"]
            causes = "; ".join(f"{count:,} {cause}" for cause, count in dropped_counts.items())
            advice = "Check --labels and class_names."
            if causes:
                advice = f"These were dropped: {causes}."
            raise DataError(
                f"The labels in {self.data.train.data_prefix['seg_map_path']} have no object of "
                f"the classes {self.class_names} to train on. {advice}"
            )
        plan = dict(class_names=Choice(self.class_names, "from the labels"))
        return plan | self.rgb_bands_plan

    @cached_property
    def _band_stats(self) -> BandStats:
        """The statistics of a few training images. The run measures all of them."""
        values = {key: choice.value for key, choice in self.rgb_bands_plan.items()}
        paths = subsample_evenly(self._list_image_paths(), MAX_MEASURED_IMAGES)
        return measure_bands(paths, ReadingOptions.from_config({**self.flags.options, **values}))

    def get_cell_class_counts(self) -> np.ndarray:
        return self._statistics.count_objects_by_cell()

    def build_dataset_options(
        self, split: DatasetSplit, list_path: Path, cells: list[int] | None
    ) -> dict[str, Any]:
        options = build_object_dataset_options(self.data.root, split)
        options["image_list"] = str(list_path)
        if cells is not None:
            options["ground"] = dict(grid=GRID_SIZE, cells=cells)
        return options

    def choose_settings(self) -> Plan:
        first_path = self._list_image_paths()[0]
        with open_image(first_path, pages=self._band_stats.pages) as raster:
            is_georeferenced = bool(raster.georeference)
        band_count = len(self._band_stats.bands)
        plan = settings.choose_hyperparameters(
            self._statistics, self.device, band_count, is_georeferenced
        )
        return plan | self.choose_weights(plan["upright"].value)

    def choose_weights(self, is_upright: bool) -> Plan:
        """Return the plan keys that depend on the starting weights."""
        weights = read_starting_weights(self.flags.pretrained, self.device)
        model_config = weights.model_config
        is_same_model = (
            model_config.get("type") == "DetailMaskRCNN"
            and bool(model_config["roi_head"].get("mask_head")) == self.with_masks
        )
        plan = weights.plan | choose_detail_weights(weights, is_same_model)
        if is_same_model:
            return plan | settings.inherit_model_settings(model_config)
        return plan | dict(layers=settings.choose_layers(weights.layer_count, is_upright))

    def summarize_labels(self, preview_path: Path) -> None:
        preview.write_preview(
            self._objects, self.class_names, self._image_directory, self._band_stats, preview_path
        )
        print(preview.format_class_table(self._objects, self.class_names))
        print(f"Check the labels in {preview_path}")

    def adapt_to_time_limit(self, plan: Plan, time_limit: float) -> Timing:
        # An untrained detector fills its limit, whereas a trained one finds about the true count.
        limit = plan["max_objects"]
        objects_per_image = len(self._statistics.labels) / len(self._statistics.image_sizes)
        typical_count = math.ceil(TIMED_DETECTIONS_PER_OBJECT * objects_per_image)
        plan["max_objects"] = limit._replace(value=min(typical_count, limit.value // 2))
        try:
            return crop_timing.adapt_to_time_limit(plan, time_limit, self.flags.device)
        finally:
            plan["max_objects"] = limit

    def describe_validation_set(self, runner: Runner) -> Options | None:
        dataset = runner.val_dataloader.dataset
        if not isinstance(dataset, CheckedCocoDataset):  # An edited plan can name any dataset.
            return None
        return describe_object_validation_set(dataset, self.data.root)

    def get_trained_images(self, runner: Runner) -> TrainedImages:
        dataset = runner.train_dataloader.dataset
        if not isinstance(dataset, RasterCocoDataset):  # An edited plan can name any dataset.
            return TrainedImages([], None)
        return TrainedImages(dataset.paths, dataset.split_cells)

    def report_leakage(self, runner: Runner, leaked_names: Sequence[str]) -> None:
        scores = runner.val_evaluator.metrics[0].object_scores
        val_images = self.data.splits[-1].images
        clean_paths = [path for name, path in val_images.items() if name not in leaked_names]
        clean_scores = scores.select_images(clean_paths)
        clean_result = "no image remains"
        if clean_scores.images:
            clean_result = f"it is {clean_scores.compute_f1(scores.best_threshold):.3f}"
        print(
            f"{len(leaked_names)} of the {len(scores.images)} validation images have a "
            "near-duplicate in training. With them, the F1 is "
            f"{scores.compute_f1(scores.best_threshold):.3f}. Without them, {clean_result}."
        )


class InstanceRecipe(BoxRecipe):
    """Adds the mask branch."""

    task = "instances"
    with_masks = True
