"""The `Recipe` for semantic segmentation."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.registry import DATASETS, DefaultScope
from mmengine.runner import Runner

from mmveca.config.loading import read_config
from mmveca.config.resolver import resolve
from mmveca.config_tree import Options
from mmveca.data.pixels.pages import split_page_suffix
from mmveca.data.sets.check import run_quick_check
from mmveca.data.sets.discovery import DatasetSplit, describe_validation_set, find_split
from mmveca.data.sets.raster import RasterSegDataset
from mmveca.data.sets.segmentation import CheckedSegDataset
from mmveca.engine import jobs
from mmveca.fitting import crop_timing
from mmveca.fitting.holdout import GRID_SIZE
from mmveca.fitting.plan import Choice, Plan, open_draft_config
from mmveca.fitting.recipe import Recipe, TrainedImages
from mmveca.fitting.semantic import layer_selection, preview, settings
from mmveca.fitting.semantic.classes import find_classes
from mmveca.fitting.semantic.dataset_statistics import compute_statistics
from mmveca.fitting.time_budget import Timing
from mmveca.heartbeat import announce_stage
from mmveca.inference.scores import ImageScore, sum_confusions

ANALYSIS_CONFIG = "upernet_veca_b_raster.py"  # Only its training dataset is built.


class SemanticRecipe(Recipe):
    """Plans a VECA backbone with a detail path and a U-shaped head, trained on crops."""

    task = "semantic"
    min_useful_steps = 150
    find_split = staticmethod(find_split)

    @property
    def class_names(self) -> Sequence[str]:
        """The classes that `analyze_labels` found."""
        return self._dataset.label_table.classes

    def analyze_labels(self) -> Plan:
        options = self.flags.options
        samples = self.data.list_samples()
        class_list = self.data.train.find_class_list(self.data.root)
        self._classes = find_classes(samples, options, class_list, len(self.data.train.images))
        plan = {
            key: Choice(value, self._classes.description)
            for key, value in self._classes.config_keys.items()
        }
        plan |= self.rgb_bands_plan
        self._dataset = self._build_dataset(plan)
        self._statistics = compute_statistics(self._dataset)
        pixel_counts = self._classes.pixel_counts[: len(self.class_names)].tolist()
        plan["class_pixels"] = Choice(pixel_counts, "each class's pixel count in all the labels")
        return plan

    def _build_dataset(self, plan: Plan) -> RasterSegDataset:
        """Build and check a dataset of the whole training split, with the keys of `plan`."""
        overrides: dict[str, Any] = {
            "train_dataloader.dataset.data_root": self.data.root,
            "train_dataloader.dataset.data_prefix": self.data.train.data_prefix,
            "train_dataloader.dataset.names": list(self.data.train.images),
        }
        overrides.update(self.flags.options)
        overrides.update({key: choice.value for key, choice in plan.items()})
        cfg = resolve(read_config(ANALYSIS_CONFIG, overrides))
        with DefaultScope.overwrite_default_scope("mmseg"):
            dataset = DATASETS.build(cfg.train_dataloader.dataset)
            run_quick_check(dataset)
        return dataset

    def get_cell_class_counts(self) -> np.ndarray:
        return self._statistics.cell_class_counts

    def build_dataset_options(
        self, split: DatasetSplit, list_path: Path, cells: list[int] | None
    ) -> dict[str, Any]:
        options: dict[str, Any] = dict(
            data_root=self.data.root, data_prefix=split.data_prefix, ann_file=str(list_path)
        )
        if cells is not None:
            options["ground"] = dict(grid=GRID_SIZE, cells=cells)
        return options

    def choose_settings(self) -> Plan:
        weights = self.choose_weights()
        scale = weights.get("scale")
        return settings.choose_hyperparameters(self._statistics, self.device, scale) | weights

    def choose_weights(self) -> Plan:
        """Return the plan keys that depend on the starting weights."""
        return settings.choose_weights(self.flags.pretrained, self.device)

    def summarize_labels(self, preview_path: Path) -> None:
        preview.write_preview(self._dataset, preview_path, self._classes.pixel_counts)
        print(f"Classes: {self._classes.description}")
        print(preview.format_class_table(self._dataset, self._classes.pixel_counts))
        print(f"Check the labels in {preview_path}")

    @announce_stage("Choosing the backbone's output layers")
    def run_trials(self, plan: Plan) -> None:
        frozen_layers = plan["frozen"].value
        # A model that training starts from must keep the layers that its probe was trained on.
        if frozen_layers < layer_selection.MIN_LAYERS or "load_from" in plan:
            return
        trial_plan = layer_selection.build_trial_plan(plan, frozen_layers)
        with open_draft_config(trial_plan, self.flags.device) as cfg:
            runner = jobs.build_runner(cfg)
            plan.update(layer_selection.choose_layers(runner, self._statistics.band_count))

    def adapt_to_time_limit(self, plan: Plan, time_limit: float) -> Timing:
        return crop_timing.adapt_to_time_limit(plan, time_limit, self.flags.device)

    def describe_validation_set(self, runner: Runner) -> Options | None:
        dataset = runner.val_dataloader.dataset
        if not isinstance(dataset, CheckedSegDataset):  # An edited plan can name any dataset.
            return None
        return describe_validation_set(
            self.data.root,
            dataset.data_prefix,
            dataset.image_paths_by_stem,
            (dataset.img_suffix, dataset.seg_map_suffix),
            dataset.label_table.split_cells,
            dataset.reading.to_dict(),
        )

    def get_trained_images(self, runner: Runner) -> TrainedImages:
        dataset = runner.train_dataloader.dataset
        if not isinstance(dataset, RasterSegDataset):  # An edited plan can name any dataset.
            return TrainedImages([], None)
        return TrainedImages(dataset.paths, dataset.label_table.split_cells)

    def report_leakage(self, runner: Runner, leaked_names: Sequence[str]) -> None:
        paths_by_name = runner.val_dataloader.dataset.image_paths_by_stem
        leaked_paths = {paths_by_name.get(name) for name in leaked_names}
        all_scores = runner.val_evaluator.metrics[0].image_scores
        clean_scores = [
            score for score in all_scores if split_page_suffix(score.path)[0] not in leaked_paths
        ]
        clean_result = "no image remains"
        if clean_scores:
            clean_result = f"the mIoU is {_compute_miou(clean_scores):.2f}"
        print(
            f"{len(leaked_names)} of the {len(paths_by_name)} validation images have a "
            f"near-duplicate in training. With them, the mIoU is {_compute_miou(all_scores):.2f}. "
            f"Without them, {clean_result}."
        )


def _compute_miou(image_scores: Sequence[ImageScore]) -> float:
    return sum_confusions(score.confusion for score in image_scores).miou
