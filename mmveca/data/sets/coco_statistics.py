"""COCO's twelve statistics, computed by hotcoco and equal to those of pycocotools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import hotcoco
import numpy as np

from mmveca.config_tree import Sample
from mmveca.data.labels.coco import CocoContent, CocoRecord

COCO_LIMIT = 100  # detections of one class in one image
AP_NAMES = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")
# mmdet uses these names regardless of the actual limits.
AR_NAMES = ("AR@100", "AR@300", "AR@1000", "AR_s@1000", "AR_m@1000", "AR_l@1000")
ALL_AREAS = 0  # the index on COCO's area axis
AREA_INDICES = (1, 2, 3)  # small, medium and large objects
MATCH_IOU = 0.5
UNMATCHED = -1
IGNORED = -2  # a detection of a crowd, or one beyond the largest limit


class DetectionLimits(NamedTuple):
    """The three `maxDets` of pycocotools in ascending order, and the one that `mAP` uses."""

    max_dets: list[int]
    map_limit: int

    @classmethod
    def from_proposal_nums(cls, proposal_nums: Sequence[int]) -> DetectionLimits:
        """Build the limits from mmdet's `proposal_nums`.

        `mAP` uses 100 if it is listed. Otherwise it uses the largest, where pycocotools gives -1.
        """
        max_dets = sorted([*proposal_nums, max(proposal_nums), max(proposal_nums)])[:3]
        if COCO_LIMIT in max_dets:
            return cls(max_dets, map_limit=COCO_LIMIT)
        return cls(max_dets, map_limit=max_dets[-1])


class CocoEvaluation:
    """The precision and recall of `predictions`, for one kind of IoU.

    Args:
        category_ids: The id in `ground_truth` of each label, or None where it has none.
        predictions: For each image, `img_id`, `bboxes`, `scores` and `labels`, and for masks
            `masks` as RLEs. Every label indexes `category_ids`.
        metric: `bbox`, `segm`, or `proposal` for boxes regardless of their class.
        with_matches: Also set `matches`, which are at the threshold nearest to `MATCH_IOU`.

    Attributes:
        annotations: The annotations that are scored against, including crowds.
        matches: For the detections of all images in order, the index in `annotations` of the match,
            or `UNMATCHED` or `IGNORED`.
    """

    def __init__(
        self,
        ground_truth: CocoContent,
        category_ids: Sequence[Any],
        predictions: Sequence[Sample],
        metric: str,
        iou_thresholds: Sequence[float],
        limits: DetectionLimits,
        with_matches: bool = False,
    ) -> None:
        self.iou_thresholds = np.atleast_1d(iou_thresholds)
        self.limits = limits
        use_masks = metric == "segm"
        image_indices = _index_images(ground_truth["images"])
        scored_ids = set(category_ids)
        self.annotations: list[CocoRecord] = [
            annotation
            for annotation in ground_truth["annotations"]
            if annotation["category_id"] in scored_ids and annotation["image_id"] in image_indices
        ]
        objects = _load_ground_truth(
            ground_truth["images"], self.annotations, image_indices, category_ids, use_masks
        )
        detections = _load_predictions(objects, predictions, image_indices, use_masks)
        evaluator = hotcoco.COCOeval(objects, detections, "segm" if use_masks else "bbox")
        evaluator.params.max_dets = limits.max_dets
        evaluator.params.iou_thrs = self.iou_thresholds.tolist()
        evaluator.params.use_cats = metric != "proposal"
        evaluator.evaluate()
        evaluator.accumulate()
        arrays: Any = evaluator.eval
        self.precision = arrays["precision"]  # [IoU, recall, class, area, limit]
        self.recall = arrays["recall"]  # [IoU, class, area, limit]
        if with_matches:
            detection_count = sum(len(prediction["scores"]) for prediction in predictions)
            self.matches = _read_matches(evaluator, detection_count)

    def compute_statistics(self, label: int | None = None) -> dict[str, float]:
        """Return the defined statistics by mmdet's names, over all classes or for one `label`.

        A statistic is undefined if the ground truth has no object of that class and size.
        """
        precision = self.precision
        recall = self.recall
        if label is not None:
            precision = precision[:, :, label : label + 1]
            recall = recall[:, label : label + 1]
        # The selections follow the order of `AP_NAMES + AR_NAMES`.
        map_limit_index = self.limits.max_dets.index(self.limits.map_limit)
        selections = [precision[..., ALL_AREAS, map_limit_index]]
        for iou in (0.5, 0.75):
            selections.append(precision[..., ALL_AREAS, -1][np.isclose(self.iou_thresholds, iou)])
        selections += [precision[..., area_index, -1] for area_index in AREA_INDICES]
        selections += [recall[..., ALL_AREAS, limit_index] for limit_index in range(3)]
        selections += [recall[..., area_index, -1] for area_index in AREA_INDICES]
        statistics = {}
        for name, values in zip(AP_NAMES + AR_NAMES, selections, strict=True):
            defined_values = values[values > -1]
            if defined_values.size:
                statistics[name] = float(defined_values.mean())
        return statistics


def _read_matches(evaluator: hotcoco.COCOeval, detection_count: int) -> np.ndarray:
    """Return `CocoEvaluation.matches`. hotcoco numbers detections and annotations from 1."""
    # No score reaches `score_thr`, which skips hotcoco's search for labeling errors.
    diagnostics = evaluator.image_diagnostics(MATCH_IOU, score_thr=np.inf)
    matches = np.full(1 + detection_count, IGNORED)
    matches[list(diagnostics["dt_status"])] = UNMATCHED
    annotation_ids = diagnostics["dt_match"]
    matches[list(annotation_ids)] = np.subtract(list(annotation_ids.values()), 1)
    return matches[1:]


def _index_images(images: Sequence[CocoRecord]) -> dict[Any, int]:
    """Map each image id to an integer, because hotcoco takes no other ids.

    The integers follow the order of the ids, which breaks ties between equal scores.
    """
    image_ids = [image["id"] for image in images]
    image_ids.sort(key=lambda image_id: (isinstance(image_id, str), image_id))
    return {image_id: index for index, image_id in enumerate(image_ids)}


def _load_ground_truth(
    images: Sequence[CocoRecord],
    annotations: Sequence[CocoRecord],
    image_indices: dict[Any, int],
    category_ids: Sequence[Any],
    use_masks: bool,
) -> hotcoco.COCO:
    """Load the annotations with image indices as image ids, and labels as category ids."""
    labels = {category_id: label for label, category_id in enumerate(category_ids)}
    segmentations = None
    if use_masks:
        segmentations = [annotation.get("segmentation") or [] for annotation in annotations]
    return hotcoco.COCO.from_arrays(
        images=[
            dict(id=image_indices[image["id"]], height=image["height"], width=image["width"])
            for image in images
        ],
        categories=[dict(id=label, name=str(label)) for label in range(len(category_ids))],
        image_ids=[image_indices[annotation["image_id"]] for annotation in annotations],
        category_ids=[labels[annotation["category_id"]] for annotation in annotations],
        boxes=np.reshape([annotation["bbox"] for annotation in annotations], (-1, 4)),
        area=[annotation["area"] for annotation in annotations],
        iscrowd=[bool(annotation.get("iscrowd")) for annotation in annotations],
        segmentation=segmentations,
    )


def _load_predictions(
    ground_truth: hotcoco.COCO,
    predictions: Sequence[Sample],
    image_indices: dict[Any, int],
    use_masks: bool,
) -> hotcoco.COCO:
    """Load the detections as rows of image index, x, y, width, height, score and label."""
    tables = []
    for prediction in predictions:
        scores = prediction["scores"]
        if use_masks:
            scores = prediction.get("mask_scores", scores)
        image_column = np.full(len(scores), image_indices[prediction["img_id"]], np.float64)
        tables.append(
            np.column_stack((image_column, prediction["bboxes"], scores, prediction["labels"]))
        )
    table = np.concatenate(tables)
    table[:, 3:5] -= table[:, 1:3]  # from x2, y2 to width, height
    if not use_masks:
        return ground_truth.load_res(table)
    masks = [mask for prediction in predictions for mask in prediction["masks"]]
    results = ground_truth.load_res(table, segmentation=masks)
    # A detection's size range follows from its mask's area, and `load_res` sets the box's.
    results.update_anns(ids=np.arange(1, len(masks) + 1), area=hotcoco.mask.area(masks))
    return results
