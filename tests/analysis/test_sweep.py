"""`mmveca sweep`, and the demo that ends with it."""

from functools import partial
from pathlib import Path

import pytest
from PIL import Image
from support import one_stack, read_json, run_command, run_failing_command

from mmveca.analysis.sweep import SweepPoint, SweepResult
from mmveca.data.sets import synthetic
from mmveca.report import format_table


def test_sweep_loads_the_checkpoint_once_and_scores_as_test_does(trained):
    config, checkpoint, _ = trained("distill")
    arguments = [config, checkpoint, "--work-dir", "run"]
    log = run_command("sweep", *arguments, "--cores", 64, 8, "--max-drop", 100)
    assert log.count("tensors from") == 1
    result = read_json("run/sweep.json")
    assert f"model.backbone.active_cores={result['chosen']}" in log
    assert [point["cores"] for point in result["points"]] == [8, 64]
    assert Image.open("run/sweep.png").width > 500

    run_command("test", *arguments, "--out", "scores.json")
    scores = read_json("scores.json")
    for point in result["points"]:
        assert point["score"] == scores[f"distill/loss_c{point['cores']}"]

    message = run_failing_command("sweep", *arguments, "--cores", 8, "--max-latency", 0)
    assert "No core count meets" in message
    message = run_failing_command("sweep", *arguments, "--cores", 8, "--metric", "mIoU")
    assert "no 'mIoU'. Set --metric to one of ['distill/loss'" in message


@pytest.mark.parametrize(("metric", "sign"), [("mIoU", 1), ("distill/loss", -1)])
@pytest.mark.parametrize(
    ("max_latency_ms", "max_drop", "expected_core_count"),
    [(25, None, 16), (99, None, 32), (None, 1, 16), (None, 5, 8), (25, 0.1, None), (5, None, None)],
)
def test_chosen_core_count_meets_both_limits(
    metric, sign, max_latency_ms, max_drop, expected_core_count
):
    rows = [(8, 40, 10), (16, 44, 20), (32, 45, 30), (64, 44.9, 40)]
    points = [SweepPoint(count, sign * score, latency, {}) for count, score, latency in rows]
    chosen = SweepResult(metric, "", points).choose_point(max_latency_ms, max_drop)
    assert (chosen and chosen.cores) == expected_core_count


def test_table_escapes_markdown_in_its_cells():
    row = format_table(["name"], [["<b>a|b</b>\n[x](y) _c_ coco/bbox_mAP"]]).splitlines()[2]
    assert row == r"| \<b\>a\|b\</b\> \[x\](y) \_c\_ coco/bbox_mAP |"


@one_stack
def test_demo_trains_predicts_and_sweeps(monkeypatch):
    write_small_dataset = partial(synthetic.write_synthetic_dataset, train=16, val=2)
    monkeypatch.setattr(synthetic, "write_synthetic_dataset", write_small_dataset)
    output = run_command("demo", "--max-iters", 2)
    assert "synthetic" in output.splitlines()[-1]
    points = read_json("work_dirs/demo/sweep.json")["points"]
    assert [point["cores"] for point in points] == [8, 16, 32, 64]
    assert len(list(Path("work_dirs/demo/predictions/overlays").iterdir())) == 2
