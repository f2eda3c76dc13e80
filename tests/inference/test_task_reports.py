"""The reports of detectors and classifiers, and the error maps of segmentors."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.evaluator import Evaluator
from report_support import UNSAFE_NAMES, ParsedPage
from support import (
    STORED_FILES,
    one_stack,
    read_csv_rows,
    read_json,
    run_command,
    run_failing_command,
    save_image,
    write_coco_dataset,
    write_tiff,
)

import mmveca
from mmveca.data.labels.rle import encode_crop
from mmveca.predict.reports import Report, content, markup
from mmveca.predict.reports.content import FALSE_ALARM_COLOR, MISS_COLOR
from mmveca.predict.reports.object_marks import CORRECT, VIEW_SIZE
from mmveca.predict.reports.segmentation import WRONG_CLASS_COLOR

pytestmark = one_stack
STORED_DETECTOR = STORED_FILES / "v0.4" / "detector" / "iter_200.pth"
GRAY = (90, 90, 90)


@pytest.fixture(autouse=True)
def use_small_plots(monkeypatch):
    monkeypatch.setattr(markup, "PLOT_DPI", 20)


def write_report(metric, samples, classes, **config):
    """Evaluate `samples` with `metric`, and return the parsed report."""
    evaluator = Evaluator(metric)
    evaluator.dataset_meta = dict(classes=classes)
    runner = SimpleNamespace(cfg=Config(config), model=torch.nn.Identity(), work_dir=".")
    report = Report(runner, evaluator, "model.pth")
    metric.process({}, samples)
    report.write(evaluator.evaluate(len(samples)))
    return ParsedPage("report.html")


def find_color(view, color):
    """Return where `view` has `color`, apart from JPEG's noise."""
    return np.abs(view - color).max(axis=2) < 60


def get_color_box(view, color):
    rows, columns = find_color(view, color).nonzero()
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def write_detection_report(path, size, objects, detections, metric_name, **config):
    """Report on one image. Each mask is the lower left triangle of its square box.

    Args:
        objects: Rows of left, top, side and label.
        detections: The same, with a score.
    """
    from mmveca.data.sets.coco_metric import CheckedCocoMetric

    def encode_triangle(left, top, side):
        return encode_crop(np.tri(side, dtype=bool), (left, top), *size)

    annotations = [
        dict(
            id=index + 1,
            image_id=1,
            category_id=label,
            bbox=[left, top, side, side],
            segmentation=encode_triangle(left, top, side),
        )
        for index, (left, top, side, label) in enumerate(objects)
    ]
    ground_truth = dict(
        images=[dict(id=1, file_name=path.name, height=size[0], width=size[1])],
        annotations=annotations,
        categories=[dict(id=label, name=name) for label, name in enumerate(UNSAFE_NAMES)],
    )
    Path("gt.json").write_text(json.dumps(ground_truth))
    table = torch.tensor(detections).view(-1, 5)
    instances = dict(
        bboxes=torch.cat((table[:, :2], table[:, :2] + table[:, 2:3]), dim=1),
        labels=table[:, 3].long(),
        scores=table[:, 4],
        masks=[encode_triangle(*detection[:3]) for detection in detections],
    )
    sample = dict(img_id=1, img_path=str(path), ori_shape=size, pred_instances=instances)
    metric = CheckedCocoMetric("gt.json", metric=metric_name)
    return write_report(metric, [sample], UNSAFE_NAMES, **config)


@pytest.mark.parametrize("metric_name", ["bbox", "segm"])
def test_detection_report_marks_each_outcome_at_its_position(metric_name):
    path = save_image(np.full((96, 128, 3), GRAY, np.uint8), Path("<img src=x>.png"))
    objects = [(8, 8, 24, 0), (48, 8, 24, 1)]
    detections = [(8, 8, 24, 0, 0.8), (88, 56, 24, 0, 0.9), (8, 56, 24, 2, 0.2)]
    page = write_detection_report(path, (96, 128), objects, detections, metric_name)

    marked_view, plain_view = page.decode_views()
    assert find_color(plain_view, GRAY).all()
    scale = VIEW_SIZE / 128
    origins = {CORRECT.color: (8, 8), MISS_COLOR: (48, 8), FALSE_ALARM_COLOR: (88, 56)}
    for color, (left, top) in origins.items():
        expected_box = scale * np.array([left, top, left + 24, top + 24])
        assert get_color_box(marked_view, color) == pytest.approx(expected_box, abs=3)
    has_upper_right_corner = find_color(marked_view, MISS_COLOR)[49, 429]
    assert has_upper_right_corner == (metric_name == "bbox")

    assert "script" not in page.tags
    assert all(url.startswith("data:image/") for url in page.urls)
    # AP, AP50, F1, precision, recall, labelled and predicted
    expected_cells = ["0.500", "0.500", "0.667", "0.500", "1.000", "1", "2"]
    assert page.get_cells(UNSAFE_NAMES[0], 7) == expected_cells
    assert f"Labelled, but never found: {UNSAFE_NAMES[1]}." in page.texts
    assert f"Misses: {UNSAFE_NAMES[1]} (1). False alarms: {UNSAFE_NAMES[0]} (1)." in page.texts
    (row,) = read_csv_rows("report.csv")
    assert list(row.values()) == [str(path), "0.5", *"2211", *"110", *"200"]


def test_tiny_objects_in_a_multiband_raster_get_a_legible_detail():
    values = np.zeros((5, 200, 3000), np.uint16)
    values[4, :, 2000:] = 1000
    band_stats = dict(
        bands=[1, 2, 3, 4, 5], count=5, dtype="uint16", mean=[1e3] * 5, std=[99] * 5, rgb=[4] * 3
    )
    objects = [(10, 10, 4, 0), (2900, 100, 4, 0), (2910, 100, 4, 0)]
    path = write_tiff("raster.tif", values)
    page = write_detection_report(path, (200, 3000), objects, [], "segm", band_stats=band_stats)
    overview, detail = page.decode_views()
    left, top, right, bottom = get_color_box(overview[:, :100], MISS_COLOR)
    assert min(right - left, bottom - top) >= 6  # The object covers one pixel here.
    left, top, right, bottom = get_color_box(detail, MISS_COLOR)
    assert (right - left, bottom - top) == pytest.approx((14 * 12, 4 * 12), abs=3)
    assert detail[0, 0] == pytest.approx([128] * 3, abs=5)  # the mean of band 5


def test_test_command_reports_at_the_stored_threshold():
    data_root = write_coco_dataset(Path("coco"))
    checkpoint = torch.load(STORED_DETECTOR)
    checkpoint["meta"]["dataset_meta"]["score_threshold"] = 0.123
    torch.save(checkpoint, "model.pth")
    arguments = ["test", "model.pth", "--data-root", data_root, "--work-dir", "run", "--report"]
    run_command(*arguments, "--out", "scores.json")
    scores = read_json("scores.json")
    assert scores["coco/score_threshold"] == 0.123

    predictor = mmveca.Predictor("model.pth", min_score=0.123)
    rows = read_csv_rows("run/report.csv")
    counts = np.array([len(predictor(row["image"]).labels) for row in rows])
    assert [int(row["predicted"]) for row in rows] == counts.tolist()
    labeled_counts = np.array([int(row["labelled"]) for row in rows])
    count_error = np.mean(abs(counts - labeled_counts) / labeled_counts)
    assert scores["coco/count_error"] == round(count_error, 3)
    assert "The checkpoint stores this threshold." in Path("run/report.html").read_text()

    message = run_failing_command(*arguments, "--cfg-options", "test_evaluator.metric=proposal")
    assert "--report needs an evaluator" in message


def test_classification_report_lists_the_most_confident_errors_first(monkeypatch):
    from mmveca.data.sets.accuracy import ImageAccuracy

    monkeypatch.setattr(content, "MAX_MATRIX_CLASSES", 3)
    samples = []
    # The head has a fourth output, for which the dataset has no class.
    for index, (label, predicted_label, confidence) in enumerate(
        [(0, 0, 0.99), (0, 1, 0.6), (0, 3, 0.9), (1, 1, 0.5), (2, 2, 0.5)]
    ):
        path = save_image(np.full((20, 40, 3), 50 * index, np.uint8), Path(f"{index}.png"))
        scores = torch.full([4], (1 - confidence) / 3)
        scores[predicted_label] = confidence
        samples.append(dict(img_path=str(path), gt_label=torch.tensor([label]), pred_score=scores))
    page = write_report(ImageAccuracy(), samples, UNSAFE_NAMES)

    assert "accuracy/top1 60.00" in page.texts
    assert "script" not in page.tags
    assert page.get_cells(UNSAFE_NAMES[0], 4) == ["33.3", "100.0", "3", "1"]
    assert page.get_cells("labelled as", 3) == [*UNSAFE_NAMES[:2], "class 3"]
    assert f"2.png: labelled {UNSAFE_NAMES[0]}, predicted class 3 (90%)" in page.texts
    assert [view.mean() for view in page.decode_views()] == pytest.approx([100, 50], abs=2)
    assert [row["correct"] for row in read_csv_rows("report.csv")] == list("10011")


def test_test_command_reports_on_a_classifier(trained):
    arguments = ["--report", "--work-dir", "run", "--out", "scores.json"]
    run_command("test", *trained("cls")[:2], *arguments)
    rows = read_csv_rows("run/report.csv")
    assert [row["labelled"] for row in rows] == [Path(row["image"]).parent.name for row in rows]
    accuracy = 100 * np.mean([row["labelled"] == row["predicted"] for row in rows])
    assert read_json("scores.json")["accuracy/top1"] == pytest.approx(accuracy)


@pytest.mark.parametrize(
    ("classes", "config", "background_label"),
    [
        (["roof", "_Background_", "pond"], {}, 1),
        (["road", "crack"], {}, 0),
        (["land", "roof", "pond"], dict(label_outside="background"), 0),
        (["roof", "pond"], dict(label_outside="unlabelled"), None),
        (["land", "roof", "pond"], {}, None),
    ],
)
def test_error_map_colors_each_error_and_the_background_is_not_tinted(
    classes, config, background_label
):
    from mmveca.inference.metric import SceneIoU

    side = 16 * len(classes)
    path = save_image(np.full((side, side, 3), GRAY, np.uint8), Path("image.png"))
    target, prediction = torch.tensor(np.indices((side, side)) // 16)[:, None]
    sample = dict(
        img_path=str(path), gt_sem_seg=dict(data=target), pred_sem_seg=dict(data=prediction)
    )
    page = write_report(SceneIoU(), [sample], classes, **config)
    _, labels, predictions, errors = (view[8::16, 8::16] for view in page.decode_views())
    for label, predicted_label in np.ndindex(len(classes), len(classes)):
        position = (label, predicted_label)
        assert (np.ptp(labels[position]) < 8) == (label == background_label)
        assert (np.ptp(predictions[position]) < 8) == (predicted_label == background_label)
        expected_color = WRONG_CLASS_COLOR
        if label == predicted_label:
            expected_color = np.divide(GRAY, 2)
        elif label == background_label:
            expected_color = FALSE_ALARM_COLOR
        elif predicted_label == background_label:
            expected_color = MISS_COLOR
        assert errors[position] == pytest.approx(expected_color, abs=8)
