"""Objects: torchvision's R-CNN on a pretrained ResNet-18, and connected components."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from mmveca.data.labels.coco import CocoContent, get_category_ids
from mmveca.data.sets.coco_statistics import CocoEvaluation, DetectionLimits
from mmveca.data.sets.discovery import DatasetSplit
from mmveca.data.sets.instance_loading import decode_annotation
from mmveca.data.sets.object_discovery import find_object_class_names, read_split_objects
from mmveca.data.sets.object_scores import ObjectScores, group_matches
from mmveca.errors import OptionError
from mmveca.files import write_atomically
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.job import FitJob
from mmveca.fitting.objects.recipe import BoxRecipe, InstanceRecipe
from mmveca.fitting.plan import Choice, Plan, read_plan
from mmveca.fitting.source_data import SourceData, discover_data
from mmveca.fitting.tasks import import_recipe_class
from mmveca.heartbeat import announce_stage
from mmveca.inference.instance_merging import DetectedInstance
from mmveca.inference.sliced_detection import encode_mask
from mmveca.predict.predictor import Predictor
from mmveca.research import torchvision_rcnn

# The keys of a result that the table shows, with their headings.
COLUMNS = dict(AP="AP", AP50="AP50", F1="F1", count_error="count error", minutes="minutes")
MAX_THRESHOLD_IMAGES = 40
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
UNLIMITED = DetectionLimits([100, 300, 10**5], map_limit=10**5)
Detector = Callable[[str], Sequence[DetectedInstance]]


class TorchvisionBoxRecipe(BoxRecipe):
    """The crops, anchors, widths, limits and schedule of `fit`, for torchvision's model."""

    def choose_weights(self, is_upright: bool) -> Plan:
        reason = "the model has no ViT"
        return dict(
            backbone=Choice({}, reason),
            backbone_rate=Choice(None, reason),
            frozen=Choice(-1, reason),
            layers=Choice(None, reason),
            keep_features=Choice(False, reason),
            detail=Choice(None, reason),
        )

    def choose_settings(self) -> Plan:
        plan = super().choose_settings()
        backbone = dict(
            _delete_=True,
            type="TimmResNetFPN",
            out_channels=plan["width"].value,
            num_outs=len(plan["anchor_sizes"].value),
            frozen_parts=plan["frozen_detail"].value,
        )
        model = dict(type="TorchvisionRCNN", backbone=backbone, neck=None, detail=None)
        imports = ["mmveca", torchvision_rcnn.__name__]
        return plan | dict(
            custom_imports=Choice(dict(imports=imports), "registers TorchvisionRCNN"),
            model=Choice(model, "torchvision's model"),
        )


class TorchvisionInstanceRecipe(TorchvisionBoxRecipe, InstanceRecipe):
    """The same, with the mask branch."""


def list_models(task: str) -> list[str]:
    if task == "boxes":
        return ["veca", "torchvision"]
    return ["veca", "torchvision", "components"]


def create_job(flags: FitFlags, model_name: str) -> FitJob:
    if model_name == "components":
        return FitJob(_write_semantic_labels(flags))
    if model_name == "veca":
        return FitJob(flags)
    if flags.task == "boxes":
        return FitJob(flags, TorchvisionBoxRecipe)
    return FitJob(flags, TorchvisionInstanceRecipe)


def _discover_objects(flags: FitFlags) -> tuple[SourceData, list[str]]:
    """Return the splits of the objects' labels, and their class names."""
    data = discover_data(flags, import_recipe_class(str(flags.task)).find_split)
    return data, find_object_class_names(data.root, data.splits, flags.options)


@announce_stage("Writing semantic masks")
def _write_semantic_labels(flags: FitFlags) -> FitFlags:
    """Merge the objects into masks of class indices, and return the flags that train on those."""
    data, class_names = _discover_objects(flags)
    directories: dict[str, Any] = {}
    for prefix, split in zip(("", "val_"), data.splits, strict=False):
        directory = Path(f"{flags.work_dir}-{prefix}masks-{data.stamp}").absolute()
        content = read_split_objects(data.root, split, flags.options, class_names)
        _write_class_masks(content, class_names, directory)
        directories[f"{prefix}images"] = split.data_prefix["img_path"]
        directories[f"{prefix}labels"] = str(directory)
    options = {**flags.options, "class_names": ["background", *class_names]}
    return replace(flags, task="semantic", options=options, **directories)


def _write_class_masks(content: CocoContent, class_names: Sequence[str], directory: Path) -> None:
    category_ids = get_category_ids(content, class_names, directory, allow_missing=True)
    for image in content["images"]:
        mask_path = (directory / image["file_name"]).with_suffix(".png")
        if mask_path.exists():
            continue
        size = (image["height"], image["width"])
        labels = np.zeros(size, np.uint8)
        for annotation in content["annotations"]:
            if annotation["image_id"] == image["id"] and annotation["category_id"] in category_ids:
                pixels, top, left = decode_annotation(annotation["segmentation"], size, None)
                region = labels[top : top + pixels.shape[0], left : left + pixels.shape[1]]
                region[pixels > 0] = category_ids.index(annotation["category_id"]) + 1
        with write_atomically(mask_path) as path:
            Image.fromarray(labels).save(path, "PNG")


def measure_job(job: FitJob, flags: FitFlags) -> dict[str, Any]:
    """Run `job`, and return its length and its scores in percent on the objects of `flags`."""
    job.run_planning()
    if "ground" in read_plan(job.directory.plan_path)["val"]:
        raise OptionError("The validation set must consist of whole images. Pass more images.")
    runner = job.run()
    minutes = (time.monotonic() - job.start_time) / 60
    predictor = Predictor(
        job.directory.plan_path, job.directory.model_path, device=flags.device, min_score=0
    )
    scores = score_model(predictor, flags, job.directory.read_split_lists())
    return dict(scores, steps=runner.max_iters, minutes=minutes)


@announce_stage("Scoring the objects")
def score_model(
    predictor: Predictor, flags: FitFlags, is_validation: dict[str, bool]
) -> dict[str, float]:
    """Score the validation images at the threshold that has the best F1 on training images.

    Args:
        is_validation: Each image's split, by name.
    """
    data, class_names = _discover_objects(flags)
    train_names = [name for name in data.train.images if is_validation.get(name) is False]
    train_names = train_names[:: math.ceil(len(train_names) / MAX_THRESHOLD_IMAGES)]
    val_split = data.splits[-1]
    val_names = [name for name in val_split.images if is_validation.get(name)]
    detect = partial(_detect_objects, predictor)
    score_split = partial(_score_split, detect, flags, class_names)
    threshold = score_split(data.train.select_images(train_names))[0].best_threshold or 0
    scores, statistics = score_split(val_split.select_images(val_names))
    return dict(
        AP=100 * statistics["mAP"],
        AP50=100 * statistics["mAP_50"],
        F1=100 * scores.compute_f1(threshold),
        count_error=100 * scores.compute_count_error(threshold),
        threshold=threshold,
    )


def _detect_objects(predictor: Predictor, path: str) -> Sequence[DetectedInstance]:
    """Return a detector's objects, or the connected regions of a segmentor's classes."""
    if not predictor.task.predicts_pixel_labels:
        return predictor(path).objects
    prediction = predictor(path, probabilities=True)
    instances = []
    for label, probabilities in enumerate(prediction.probabilities[1:]):
        # With edges alone, regions that touch at a corner stay separate.
        regions, _ = ndimage.label(prediction.segmentation == label + 1)
        for number, (rows, columns) in enumerate(ndimage.find_objects(regions), start=1):
            mask = regions[rows, columns] == number
            box = np.array([columns.start, rows.start, columns.stop, rows.stop], float)
            score = float(probabilities[rows, columns][mask].mean())
            instances.append(DetectedInstance(box, score, label, mask, (columns.start, rows.start)))
    return instances


def _score_split(
    detect: Detector, flags: FitFlags, class_names: Sequence[str], split: DatasetSplit
) -> tuple[ObjectScores, dict[str, float]]:
    """Return the matches at an IoU of 0.5 and COCO's statistics, by mask if the task has masks."""
    content = read_split_objects(flags.data_root, split, flags.options, class_names)
    use_masks = flags.task == "instances"
    predictions = []
    for image in content["images"]:
        path = os.path.join(flags.data_root, split.data_prefix["img_path"], image["file_name"])
        instances = detect(path)
        size = (image["height"], image["width"])
        prediction = dict(
            img_id=image["id"],
            img_path=path,
            ori_shape=size,
            bboxes=np.reshape([instance.box for instance in instances], (-1, 4)),
            scores=np.array([instance.score for instance in instances]),
            labels=np.array([instance.label for instance in instances], int),
        )
        if use_masks:
            prediction["masks"] = [encode_mask(instance, *size) for instance in instances]
        predictions.append(prediction)
    category_ids = get_category_ids(content, class_names, split.source, allow_missing=True)
    metric = "segm" if use_masks else "bbox"
    evaluation = CocoEvaluation(
        content, category_ids, predictions, metric, IOU_THRESHOLDS, UNLIMITED, with_matches=True
    )
    scores = group_matches(evaluation, category_ids, predictions, keep_masks=False)
    return scores, evaluation.compute_statistics()
