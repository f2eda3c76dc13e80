"""COCO evaluators with mmdet's options, which score with hotcoco and never report -1."""

from __future__ import annotations

import os
import shutil
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmengine.registry import METRICS
from tabulate import tabulate
from torch import Tensor

from mmveca.config_tree import Options, Sample
from mmveca.console import VERBOSE_ONLY, get_logger, redirect_stdout_to_log, warn_once
from mmveca.data.labels.rle import Rle, encode_masks
from mmveca.data.sets.annotation_sources import merge_sources, read_source
from mmveca.data.sets.coco_statistics import (
    AP_NAMES,
    AR_NAMES,
    MATCH_IOU,
    CocoEvaluation,
    DetectionLimits,
)
from mmveca.data.sets.detection import INFER_ADVICE, NameMatchedCoco
from mmveca.data.sets.object_scores import ObjectScores, group_matches
from mmveca.errors import DataError, OptionError, format_truncated_list, suggest_close_match
from mmveca.files import write_atomically

DEFAULT_PROPOSAL_NUMS = (100, 300, 1000)  # mmdet's
MAX_PENDING_IMAGES = 2  # each holds its full-size masks until they are encoded


@METRICS.register_module()
class FastCocoMetric(CocoMetric):
    """A replacement for `CocoMetric` with the same options and scores, minus the undefined ones.

    Args:
        proposal_nums: As in `CocoMetric`. None scores every detection, however many there are.
        with_f1: Also return `F1`, `count_error`, and the `score_threshold` at which they hold.

    Attributes:
        scores: The result of the last evaluation.
        matched_metric: "segm" if `metric` has it, or else "bbox" if it has that, or None.
        object_scores: The last evaluation's matches by `matched_metric`. Only rank 0 has them.
        evaluations: Its precision and recall, for each of "bbox" and "segm" in `metric`.
        fixed_threshold: The score threshold for `with_f1`. None selects the one with the best F1.
    """

    _coco_api: Any
    object_scores: ObjectScores | None = None
    fixed_threshold: float | None = None

    def __init__(
        self,
        proposal_nums: Sequence[int] | None = DEFAULT_PROPOSAL_NUMS,
        with_f1: bool = False,
        **options: Any,
    ) -> None:
        with redirect_stdout_to_log():
            super().__init__(proposal_nums=proposal_nums or DEFAULT_PROPOSAL_NUMS, **options)
        self.is_unlimited = proposal_nums is None
        self.with_f1 = with_f1
        self.matched_metric = next(
            (name for name in ("segm", "bbox") if name in self.metrics), None
        )
        self.scores: dict[str, float] = {}
        self.evaluations: dict[str, CocoEvaluation] = {}
        for item in self.metric_items or ():
            if item not in AP_NAMES + AR_NAMES:
                raise OptionError(
                    f"The evaluator's metric_items has {item!r}."
                    f"{suggest_close_match(item, AP_NAMES)} "
                    f"Choose from {', '.join(AP_NAMES + AR_NAMES)}."
                )
        self._encoder: ThreadPoolExecutor | None = None
        self._pending: deque[tuple[Sample, Future[list[Rle]]]] = deque()

    @property
    def score_threshold(self) -> float | None:
        """The threshold of the last evaluation's F1. None selects every detection."""
        if self.fixed_threshold is None and self.object_scores:
            return self.object_scores.best_threshold
        return self.fixed_threshold

    def process(self, data_batch: Any, data_samples: Sequence[Sample]) -> None:
        """Store the predictions. A thread encodes their masks during the next forward pass."""
        for sample in data_samples:
            instances = dict(sample["pred_instances"])
            masks = None
            if isinstance(instances.get("masks"), Tensor):
                masks = instances.pop("masks")
            super().process(data_batch, [{**sample, "pred_instances": instances}])
            _, prediction = self.results[-1]
            prediction.update(img_path=sample.get("img_path"), ori_shape=sample["ori_shape"])
            if masks is not None:
                self._encoder = self._encoder or ThreadPoolExecutor(1, "mask-encoder")
                self._pending.append((prediction, self._encoder.submit(encode_masks, masks)))
                self._collect_masks(MAX_PENDING_IMAGES)

    def evaluate(self, size: int) -> dict[str, float]:
        self._collect_masks(0)
        if self._encoder:
            self._encoder.shutdown()  # no thread may be alive when the data loaders fork
            self._encoder = None
        self.scores = super().evaluate(size)
        return self.scores

    def _collect_masks(self, max_pending: int) -> None:
        """Wait for the oldest encoded masks, until at most `max_pending` images are pending."""
        while len(self._pending) > max_pending:
            prediction, future = self._pending.popleft()
            prediction["masks"] = future.result()

    def results2json(self, results: list[Any], outfile_prefix: str) -> dict[str, str]:
        """Write mmdet's result files without overwriting a user's files at `outfile_prefix`."""
        paths = {}
        with TemporaryDirectory() as directory:
            temporary_prefix = f"{directory}/results"
            for metric, source_path in super().results2json(results, temporary_prefix).items():
                paths[metric] = outfile_prefix + source_path.removeprefix(temporary_prefix)
                with write_atomically(paths[metric]) as partial_path:
                    shutil.copyfile(source_path, partial_path)
        return paths

    def compute_metrics(self, results: list[tuple[Sample, Sample]]) -> dict[str, float]:
        """Score (ground truth, prediction) pairs. An image that is repeated counts once."""
        results_by_image = {}
        for sample, prediction in results:
            results_by_image[prediction["img_id"]] = (sample, prediction)
        results = list(results_by_image.values())
        if self._coco_api is None:
            with TemporaryDirectory() as directory, redirect_stdout_to_log():
                samples = [sample for sample, _ in results]
                self._coco_api = COCO(self.gt_to_coco_json(samples, os.path.join(directory, "gt")))
        classes = self.dataset_meta["classes"]
        self.cat_ids = self._coco_api.get_cat_ids(cat_names=classes)
        self.img_ids = self._coco_api.get_img_ids()
        predictions = [_drop_unused_labels(prediction, len(classes)) for _, prediction in results]
        self._check_predictions(predictions)
        if self.outfile_prefix is not None:
            self.results2json(predictions, self.outfile_prefix)
            get_logger().info(f"The predictions are in {self.outfile_prefix}.*.json")
        if self.format_only:
            return {}
        self._check_ground_truth()
        limits = self._choose_limits(predictions)
        scores = {}
        for metric in self.metrics:
            scores.update(self._compute_scores(metric, predictions, limits))
        if self.matched_metric:
            scores.update(self._score_objects(self.matched_metric, predictions, limits))
        return scores

    def _score_objects(
        self, metric: str, predictions: Sequence[Sample], limits: DetectionLimits
    ) -> dict[str, float]:
        """Set `object_scores`, and return the defined scores that `with_f1` adds."""
        evaluation = self.evaluations[metric]
        if not np.isclose(self.iou_thrs, MATCH_IOU).any():
            evaluation = self._run_evaluation(metric, predictions, [MATCH_IOU], limits)
        self.object_scores = group_matches(
            evaluation, self.cat_ids, predictions, keep_masks=metric == "segm"
        )
        threshold = self.score_threshold
        self.object_scores.keep_worst_masks(threshold)
        if not self.with_f1:
            return {}
        scores = dict(
            F1=self.object_scores.compute_f1(threshold),
            count_error=self.object_scores.compute_count_error(threshold),
            score_threshold=np.nan if threshold is None else threshold,
        )
        return {name: round(score, 3) for name, score in scores.items() if not np.isnan(score)}

    def _check_predictions(self, predictions: Sequence[Sample]) -> None:
        if any((prediction["labels"] >= len(self.cat_ids)).any() for prediction in predictions):
            raise DataError(
                f"The evaluator's ann_file has only {len(self.cat_ids)} of the dataset's classes, "
                "and mmdet assigns labels by their order in that file. Use CheckedCocoDataset "
                "with CheckedCocoMetric, which match them by name."
            )
        unknown_ids = {prediction["img_id"] for prediction in predictions} - set(self.img_ids)
        if unknown_ids:
            raise DataError(
                "The evaluator's ann_file has no images with the ids "
                f"{format_truncated_list(list(unknown_ids))}. Set it to the dataset's ann_file."
            )
        if "segm" in self.metrics and not self.format_only and "masks" not in predictions[0]:
            raise OptionError("The model predicts no masks. Set the evaluator's metric to 'bbox'.")

    def _check_ground_truth(self) -> None:
        """Raise `DataError` if no score is defined."""
        category_ids = set(self._coco_api.get_cat_ids(cat_names=self.dataset_meta["classes"]))
        if not any(
            annotation["category_id"] in category_ids and not annotation.get("iscrowd")
            for annotation in self._coco_api.anns.values()
        ):
            path = getattr(self._coco_api, "path", "The evaluator's ann_file")
            raise DataError(
                f"{path} has no annotations of the model's classes with iscrowd=0, so there is "
                f"nothing to score. {INFER_ADVICE} For COCO result files, set the evaluator's "
                "format_only=True and its outfile_prefix."
            )

    def _choose_limits(self, predictions: Sequence[Sample]) -> DetectionLimits:
        """Return the limits on detections per image, and warn if one truncates `predictions`."""
        if self.is_unlimited:
            max_count = max(len(prediction["labels"]) for prediction in predictions)
            max_dets = [*DEFAULT_PROPOSAL_NUMS[:2], max(DEFAULT_PROPOSAL_NUMS[2], max_count)]
            return DetectionLimits(max_dets, max_dets[-1])
        limits = DetectionLimits.from_proposal_nums(self.proposal_nums)
        class_counts = (np.bincount(prediction["labels"]) for prediction in predictions)
        if any((counts > limits.map_limit).any() for counts in class_counts):
            warn_once(
                "An image has more detections of one class than the evaluator's limit of "
                f"{limits.map_limit}, so mAP ignores the rest. To score them all, set "
                "val_evaluator.proposal_nums=None and test_evaluator.proposal_nums=None."
            )
        return limits

    def _compute_scores(
        self, metric: str, predictions: Sequence[Sample], limits: DetectionLimits
    ) -> dict[str, float]:
        if metric == "proposal_fast":
            recalls = self.fast_eval_recall(
                predictions, self.proposal_nums, self.iou_thrs, get_logger()
            )
            names = [f"AR@{proposal_count}" for proposal_count in self.proposal_nums]
            return dict(zip(names, recalls, strict=True))
        evaluation = self._run_evaluation(metric, predictions, self.iou_thrs, limits)
        statistics = evaluation.compute_statistics()
        summary = ", ".join(f"{name} {value:.3f}" for name, value in statistics.items())
        get_logger().info(f"{metric} with maxDets={limits.max_dets}: {summary}", extra=VERBOSE_ONLY)
        scores = {}
        if metric == "proposal":
            prefix = ""
            default_names = AR_NAMES
        else:
            prefix = f"{metric}_"
            default_names = AP_NAMES
            self.evaluations[metric] = evaluation
            if self.classwise:
                scores.update(self._score_classes(evaluation))
        for name in self.metric_items or default_names:
            if name in statistics:
                scores[prefix + name] = round(statistics[name], 3)
        return scores

    def _run_evaluation(
        self,
        metric: str,
        predictions: Sequence[Sample],
        iou_thresholds: Sequence[float],
        limits: DetectionLimits,
    ) -> CocoEvaluation:
        return CocoEvaluation(
            self._coco_api.dataset,
            self.cat_ids,
            predictions,
            metric,
            iou_thresholds,
            limits,
            with_matches=metric == self.matched_metric,
        )

    def _score_classes(self, evaluation: CocoEvaluation) -> dict[str, float]:
        """Log a table of the classes that have objects, and return the mAP of each."""
        scores = {}
        rows = []
        for label, category_id in enumerate(self.cat_ids):
            statistics = evaluation.compute_statistics(label)
            if statistics:
                name = self._coco_api.cats[category_id]["name"]
                scores[f"{name}_precision"] = round(statistics["mAP"], 3)
                rows.append([name, *map(statistics.get, AP_NAMES)])
        get_logger().info("\n" + tabulate(rows, ["category", *AP_NAMES], "psql", floatfmt=".3f"))
        return scores


@METRICS.register_module()
class CheckedCocoMetric(FastCocoMetric):
    """A `FastCocoMetric` that matches labels to categories by name, as `CheckedCocoDataset` does.

    Args:
        ann_file: If it is None in a config, the resolver sets it to the dataset's.
        sources: The arguments of `read_source` for each dataset, which the resolver sets for
            concatenated datasets, YOLO files and instance masks. They override `ann_file`.
    """

    def __init__(self, ann_file: str, sources: Any = (), **options: Any) -> None:
        super().__init__(**options)
        sources = sources or [dict(ann_file=ann_file)]
        content = merge_sources([read_source(**source) for source in sources])
        self._coco_api = NameMatchedCoco(ann_file, content, allow_missing_classes=True)

    @property
    def dataset_meta(self) -> Any:
        return self._dataset_meta

    @dataset_meta.setter
    def dataset_meta(self, dataset_meta: Options) -> None:
        """Check the ground truth when a loop is built, before any image is predicted."""
        self._dataset_meta = dataset_meta
        if not self.format_only:
            self._check_ground_truth()


def _drop_unused_labels(prediction: Sample, class_count: int) -> Sample:
    """Remove the detections from a head's outputs beyond the dataset's `class_count` classes."""
    indices = np.flatnonzero(prediction["labels"] < class_count)
    filtered_prediction = dict(prediction)
    for key in prediction.keys() & {"bboxes", "scores", "labels", "mask_scores"}:
        filtered_prediction[key] = prediction[key][indices]
    if "masks" in prediction:
        filtered_prediction["masks"] = [prediction["masks"][index] for index in indices]
    return filtered_prediction
