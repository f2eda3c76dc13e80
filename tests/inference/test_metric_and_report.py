"""`SceneIoU`, the scores by class, and the HTML report."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from report_support import UNSAFE_NAMES, ParsedPage
from support import read_csv_rows, read_json, run_command

import mmveca


def copy_run_with_unsafe_names(run):
    """Write `model.pth` and `data`, with names that need escaping. Class 1 is never predicted."""
    data_root = Path(shutil.copytree(run.config.parent / "data", "data"))
    for path in data_root.glob("*/val/0.*"):
        path.rename(path.with_stem("<img src=x>"))
    checkpoint = torch.load(run.checkpoint)
    dataset_meta = checkpoint["meta"]["dataset_meta"]
    dataset_meta["classes"] = [*UNSAFE_NAMES, *dataset_meta["classes"][3:]]
    checkpoint["state_dict"]["decode_head.conv_seg.bias"][1] = -99
    torch.save(checkpoint, "model.pth")
    shutil.copy(run.checkpoint.with_name("curves.png"), ".")


def count_intersection_and_union(predictor, image_path, **options):
    """Return `[2, classes]` pixel counts, computed independently of the metric."""
    prediction = predictor(image_path, **options).segmentation
    mask_path = Path("data/annotations/val", f"{Path(image_path).stem}.png")
    target = np.asarray(Image.open(mask_path), int) - 1
    counts = np.zeros((2, len(predictor.classes)))
    for label in range(len(predictor.classes)):
        is_predicted = (prediction == label) & (target >= 0)
        is_labeled = target == label
        counts[:, label] = (is_predicted & is_labeled).sum(), (is_predicted | is_labeled).sum()
    return counts


@given(st.integers(0, 999), st.integers(2, 30))
def test_scores_match_mmseg(seed, class_count):
    from mmseg.evaluation import IoUMetric

    from mmveca.inference.metric import SceneIoU

    generator = torch.Generator().manual_seed(seed)
    targets, predictions = torch.randint(0, class_count, (2, 12, 1, 5, 7), generator=generator)
    targets[:, :, 0] = 255
    targets[0] = 255
    samples = [
        dict(gt_sem_seg=dict(data=target), pred_sem_seg=dict(data=prediction))
        for target, prediction in zip(targets, predictions, strict=True)
    ]

    def evaluate_metric(metric):
        metric.dataset_meta = dict(classes=[str(label) for label in range(class_count)])
        metric.process({}, samples)
        return metric.evaluate(len(samples))

    names = ["mIoU", "mDice", "mFscore"]
    metric = SceneIoU(iou_metrics=names)
    expected = evaluate_metric(IoUMetric(iou_metrics=names))
    assert evaluate_metric(metric) == pytest.approx(expected, abs=0.011)
    assert sum(score.thumbnails is not None for score in metric.image_scores) == 8


def test_validation_logs_the_worst_classes_and_saves_all(trained):
    run = trained("seg")
    assert re.search(r"The worst \d+ of 150 classes", run.log)
    assert "Labelled, but never predicted: " in run.log
    assert len(read_csv_rows(run.checkpoint.parent / "val_by_class.csv")) == 150


@pytest.mark.parametrize("native", [False, True])
def test_report_has_correct_scores_and_escapes_names(converged_run, native):
    copy_run_with_unsafe_names(converged_run("segmentation"))
    arguments = ["model.pth", "--data-root", "data", "--work-dir", "run"]
    if native:
        arguments += ["--native", "--tta"]
        plot_count = 1
    else:
        run_command("sweep", *arguments, "--cores", 1, 8)
        plot_count = 2
    output = run_command("test", *arguments, "--report", "--out", "scores.json")
    assert f"never predicted: {UNSAFE_NAMES[1]}" in output

    predictor = mmveca.Predictor("model.pth")
    image_rows = read_csv_rows("run/report.csv")
    total_counts = 0
    for row in image_rows:
        counts = count_intersection_and_union(predictor, row["image"], native=native, tta=native)
        total_counts += counts
        intersection, union = counts[:, counts[1] > 0]
        assert float(row["mIoU"]) == pytest.approx(100 * np.mean(intersection / union), abs=0.1)

    intersection, union = total_counts
    iou = 100 * intersection / union
    dice = 200 * intersection / (intersection + union)
    class_rows = read_csv_rows("run/test_by_class.csv")
    assert [row["class"] for row in class_rows[:3]] == ["'=1+1", *UNSAFE_NAMES[1:]]
    assert [float(row["IoU"]) for row in class_rows] == pytest.approx(iou, abs=0.1)
    assert [float(row["Dice"]) for row in class_rows] == pytest.approx(dice, abs=0.1)
    assert read_json("scores.json")["mIoU"] == pytest.approx(iou.mean(), abs=0.1)

    page = ParsedPage("run/report.html")
    assert "script" not in page.tags
    assert set(UNSAFE_NAMES) <= set(page.texts)
    assert len(page.urls) == 4 * 8 + plot_count
    assert all(url.startswith("data:image/") for url in page.urls)
    captions = [text for text in page.texts if ": mIoU " in text]
    worst_row = min(image_rows, key=lambda row: float(row["mIoU"]))
    assert captions[0].startswith(f"{Path(worst_row['image']).name}: ")
    first_class_cells = page.texts[page.texts.index(UNSAFE_NAMES[0]) :]
    precision, recall = map(float, first_class_cells[3:5])
    predicted_pixels = int(class_rows[0]["predicted pixels"])
    labeled_pixels = int(class_rows[0]["labelled pixels"])
    assert precision == pytest.approx(100 * intersection[0] / predicted_pixels, abs=0.2)
    assert recall == pytest.approx(100 * intersection[0] / labeled_pixels, abs=0.2)

    if not native:
        first_report = Path("run/report.html").read_bytes()
        run_command("test", shutil.copy("model.pth", "other.pth"), *arguments[1:], "--report")
        assert next(Path("run").glob("earlier_*/report.html")).read_bytes() == first_report
