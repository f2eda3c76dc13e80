"""The COCO evaluators, compared with pycocotools and with mmdet's `CocoMetric`."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from detection_data import edit_json
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from mmdet.evaluation import CocoMetric
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import encode
from support import read_json

from mmveca.data.labels.rle import encode_masks
from mmveca.data.sets import coco_metric, object_scores
from mmveca.data.sets.coco_metric import CheckedCocoMetric, FastCocoMetric
from mmveca.data.sets.coco_statistics import AP_NAMES, AR_NAMES, CocoEvaluation, DetectionLimits

CLASSES = ("a", "b", "c")
CATEGORY_IDS = (2, 5, 9)
IMAGE_SIZE = 160
ALL_NAMES = AP_NAMES + AR_NAMES


def draw_triangle(box):
    """Return the mask of the triangle in the upper left half of `box`."""
    left, top, right, bottom = box
    y, x = np.ogrid[:IMAGE_SIZE, :IMAGE_SIZE]
    return (x >= left) & (y >= top) & ((x - left) / (right - left) + (y - top) / (bottom - top) < 1)


def generate_samples(object_counts=(0, 6, 20, 130)):
    """Write gt.json and return predictions, with tied scores, crowds and objects of all sizes."""
    generator = np.random.default_rng(0)
    images = []
    annotations = []
    samples = []
    for index, count in enumerate(object_counts):
        image_id = 90 - 7 * index
        images.append(
            dict(id=image_id, file_name=f"{index}.jpg", height=IMAGE_SIZE, width=IMAGE_SIZE)
        )
        origins = generator.uniform(0, 20, (count, 2))
        boxes = np.hstack((origins, origins + generator.uniform(8, 140, (count, 1))))
        boxes[: count // 6, 2:] = IMAGE_SIZE
        class_probabilities = None
        if count > 100:  # so that one class exceeds COCO's limit of 100 detections
            class_probabilities = (0.9, 0.05, 0.05)
        labels = generator.choice(3, count, p=class_probabilities)
        for box, label in zip(boxes.tolist(), labels, strict=True):
            left, top, right, bottom = box
            mask = draw_triangle(box)
            is_crowd = len(annotations) % 23 == 5
            rle = encode(np.asfortranarray(mask, np.uint8))
            rle["counts"] = rle["counts"].decode()
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=image_id,
                    category_id=CATEGORY_IDS[label],
                    bbox=[left, top, right - left, bottom - top],
                    area=int(mask.sum()),
                    iscrowd=int(is_crowd),
                    segmentation=rle if is_crowd else [[left, top, right, top, left, bottom]],
                )
            )
        boxes = np.vstack((boxes, [[1, 1, 30, 30]])) + generator.uniform(-3, 3, (count + 1, 4))
        instances = dict(
            bboxes=torch.tensor(boxes).float(),
            labels=torch.tensor([*labels, 0]),
            scores=torch.tensor(generator.uniform(size=count + 1).round(1)).float(),
            masks=torch.tensor(np.array([draw_triangle(box) for box in boxes])),
        )
        samples.append(
            dict(img_id=image_id, ori_shape=(IMAGE_SIZE, IMAGE_SIZE), pred_instances=instances)
        )
    categories = [
        dict(id=category_id, name=name)
        for category_id, name in zip(CATEGORY_IDS, CLASSES, strict=True)
    ]
    content = dict(info={}, images=images, annotations=annotations, categories=categories)
    Path("gt.json").write_text(json.dumps(content))
    return samples


def evaluate_samples(metric_type, samples, ann_file="gt.json", **options):
    metric = metric_type(ann_file=ann_file, **options)
    metric.dataset_meta = dict(classes=CLASSES)
    for sample in samples:
        metric.process({}, [sample])
    return metric.evaluate(len(samples))


@pytest.mark.parametrize("max_dets", [[1, 10, 100], [100, 300, 1000], [110, 500, 2000]])
@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_all_twelve_statistics_match_pycocotools(iou_type, max_dets):
    samples = generate_samples()
    stock = CocoMetric("gt.json")
    stock.cat_ids = CATEGORY_IDS
    stock.process({}, samples)
    predictions = [prediction for _, prediction in stock.results]
    detections = read_json(stock.results2json(predictions, "stock")[iou_type])
    if iou_type == "segm":
        for detection in detections:
            del detection["bbox"]  # as mmdet does, so that the area is the mask's
    ground_truth = COCO("gt.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes(detections), iou_type)
    reference.params.maxDets = max_dets
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    expected = reference.stats
    if 100 not in max_dets:
        assert expected[0] == -1
        expected[0] = reference.eval["precision"][:, :, :, 0, -1].mean()
    assert 0 < expected.min() < expected.max() < 1

    limits = DetectionLimits.from_proposal_nums(max_dets)
    evaluation = CocoEvaluation(
        read_json("gt.json"), CATEGORY_IDS, predictions, iou_type, stock.iou_thrs, limits
    )
    assert list(evaluation.compute_statistics().values()) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("options", "object_counts"),
    [
        (dict(metric=["bbox", "segm"], classwise=True, metric_items=ALL_NAMES), (0, 6, 20)),
        (dict(metric=["bbox"], iou_thrs=np.array([0.3, 0.5]), prefix="loose"), (0, 6, 20)),
        (dict(metric="proposal"), (0, 6, 20)),
        (dict(metric="proposal_fast"), (20,)),
    ],
)
def test_scores_and_result_files_match_mmdet(options, object_counts):
    samples = generate_samples(object_counts)
    stock = evaluate_samples(CocoMetric, samples, outfile_prefix="stock", **options)
    expected = {name: score for name, score in stock.items() if score != -1}
    for metric_type in (FastCocoMetric, CheckedCocoMetric):
        scores = evaluate_samples(metric_type, samples, outfile_prefix="actual", **options)
        assert scores == expected
        for suffix in ("bbox.json", "segm.json"):
            assert read_json(f"actual.{suffix}") == read_json(f"stock.{suffix}")


def test_ground_truth_comes_from_the_samples_without_ann_file():
    samples = generate_samples((6, 20))
    for sample in samples:
        boxes = sample["pred_instances"]["bboxes"][::2].tolist()
        sample["instances"] = [dict(bbox=box, bbox_label=0) for box in boxes]
    expected = evaluate_samples(CocoMetric, samples, None)
    assert 0 < expected["coco/bbox_mAP"] < 1
    assert evaluate_samples(FastCocoMetric, samples, None).items() <= expected.items()


def test_string_image_ids_give_the_same_scores():
    samples = generate_samples((6, 20))
    expected = evaluate_samples(CheckedCocoMetric, samples, metric=["bbox", "segm"])
    content = read_json("gt.json")
    for records, key in (
        (content["images"], "id"),
        (content["annotations"], "image_id"),
        (samples, "img_id"),
    ):
        for record in records:
            record[key] = f"image {record[key]}"
    Path("gt.json").write_text(json.dumps(content))
    assert evaluate_samples(CheckedCocoMetric, samples, metric=["bbox", "segm"]) == expected


def test_no_detections_score_zero():
    samples = generate_samples((6, 20))
    expected = evaluate_samples(CheckedCocoMetric, samples, metric=["bbox", "segm"])
    for sample in samples:
        instances = sample["pred_instances"]
        sample["pred_instances"] = {key: values[:0] for key, values in instances.items()}
    scores = evaluate_samples(CheckedCocoMetric, samples, metric=["bbox", "segm"])
    assert scores == dict.fromkeys(expected, 0)


@given(arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=6)))
def test_mask_encoding_matches_pycocotools(masks):
    expected = [encode(np.asfortranarray(mask, np.uint8)) for mask in masks]
    for rle in expected:
        rle["counts"] = rle["counts"].decode()
    assert encode_masks(torch.tensor(masks)) == expected


def test_process_returns_before_its_masks_are_encoded(monkeypatch):
    samples = generate_samples((6, 6, 6, 6, 6))
    encoding_allowed = threading.Event()

    def encode_when_allowed(masks):
        assert encoding_allowed.wait(timeout=30)
        return encode_masks(masks)

    monkeypatch.setattr(coco_metric, "encode_masks", encode_when_allowed)
    metric = CheckedCocoMetric("gt.json", metric="segm")
    metric.dataset_meta = dict(classes=CLASSES)
    metric.process({}, samples[:1])
    encoding_allowed.set()
    metric.process({}, samples[1:])
    encoded_count = sum("masks" in prediction for _, prediction in metric.results)
    assert encoded_count == len(samples) - coco_metric.MAX_PENDING_IMAGES
    assert metric.evaluate(len(samples))["coco/segm_mAP"] > 0
    assert not [thread for thread in threading.enumerate() if "mask-encoder" in thread.name]


def run_metric(samples, **options):
    metric = CheckedCocoMetric("gt.json", **options)
    metric.dataset_meta = dict(classes=CLASSES)
    metric.process({}, samples)
    assert metric.evaluate(len(samples)) == metric.scores
    return metric


def match_with_pycocotools(iou_type):
    """Return rows of image id, score and match flag, and the number of objects by image id."""
    ground_truth = COCO("gt.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes(f"out.{iou_type}.json"), iou_type)
    reference.params.maxDets = [1000]
    reference.params.iouThrs = [0.5]
    reference.params.areaRng = reference.params.areaRng[:1]
    reference.evaluate()
    rows = []
    object_counts = dict.fromkeys(ground_truth.imgs, 0)
    for result in filter(None, reference.evalImgs):
        object_counts[result["image_id"]] += int((result["gtIgnore"] == 0).sum())
        for index in np.flatnonzero(~result["dtIgnore"][0]):
            is_matched = result["dtMatches"][0, index] > 0
            rows.append((result["image_id"], result["dtScores"][index], is_matched))
    return np.array(rows), object_counts


@pytest.mark.parametrize(
    ("iou_type", "options"),
    [("bbox", {}), ("segm", {}), ("bbox", dict(iou_thrs=np.array([0.9])))],
)
def test_f1_and_count_error_match_pycocotools(iou_type, options):
    samples = generate_samples()
    for sample in samples:  # Most detections with low scores get a wrong class.
        instances = sample["pred_instances"]
        instances["labels"][instances["scores"] < 0.35] = 2
    metric = run_metric(
        samples, metric=sorted({"bbox", iou_type}), outfile_prefix="out", with_f1=True, **options
    )
    rows, object_counts = match_with_pycocotools(iou_type)

    def compute_f1(threshold):
        kept_rows = rows[rows[:, 1] >= threshold]
        return 2 * kept_rows[:, 2].sum() / (len(kept_rows) + sum(object_counts.values()))

    thresholds = np.arange(0.05, 1, 0.1)  # The scores are multiples of 0.1.
    actual = metric.object_scores
    assert list(map(actual.compute_f1, thresholds)) == list(map(compute_f1, thresholds))
    for image in actual.images:
        is_matched = image.matches >= 0
        assert (image.object_labels[image.matches[is_matched]] == image.labels[is_matched]).all()
    best_threshold = max(thresholds, key=compute_f1)
    assert thresholds[0] < best_threshold < thresholds[-1]
    assert actual.best_threshold == pytest.approx(best_threshold)
    kept_ids = rows[rows[:, 1] >= best_threshold, 0]
    errors = [
        abs((kept_ids == image_id).sum() - count) / count
        for image_id, count in object_counts.items()
        if count
    ]
    assert metric.scores["coco/count_error"] == round(np.mean(errors), 3)
    assert metric.scores["coco/F1"] == round(compute_f1(best_threshold), 3)
    assert metric.scores["coco/score_threshold"] == round(best_threshold, 3)


def test_subset_has_the_scores_of_its_own_evaluation():
    samples = generate_samples((6, 20, 9))
    for index, sample in enumerate(samples):
        sample["img_path"] = f"images/{index}.jpg"
    all_scores = run_metric(samples).object_scores
    subset = all_scores.select_images(["./images/0.jpg", "images/2.jpg"])
    expected = run_metric(samples[::2]).object_scores.compute_f1(0.5)
    assert subset.compute_f1(0.5) == expected != all_scores.compute_f1(0.5)
    assert np.isnan(all_scores.select_images([]).compute_f1(0.5))


def test_no_true_positive_gives_no_threshold():
    samples = generate_samples((6, 20))
    for sample in samples:
        sample["pred_instances"]["bboxes"] += 1000
    metric = run_metric(samples, with_f1=True)
    assert metric.object_scores.best_threshold is None
    assert metric.scores["coco/F1"] == 0


def test_ignored_objects_are_not_counted():
    samples = generate_samples((4,))
    all_counts = run_metric(samples).object_scores.count_matches(None)
    with edit_json("gt.json") as content:
        content["annotations"][0]["ignore"] = 1
    counts = run_metric(samples).object_scores.count_matches(None)
    assert list(counts) == [count - 1 for count in all_counts]


def test_only_the_worst_images_keep_their_masks():
    scores = run_metric(generate_samples((3,) * 9), metric="segm").object_scores
    worst_images = scores.list_worst_images(scores.best_threshold)
    assert len(worst_images) == object_scores.WORST_IMAGE_COUNT
    masked_images = [image for image in scores.images if image.masks is not None]
    assert set(map(id, masked_images)) == set(map(id, worst_images))
