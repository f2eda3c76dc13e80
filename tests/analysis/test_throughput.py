"""`benchmark --config`: its generated data, its baselines and its report."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from mmengine.config import Config
from support import (
    build_environment,
    hide_packages_except,
    one_stack,
    read_json,
    require_packages,
    run_command,
    run_failing_command,
    write_random_vit,
    write_segmentation_dataset,
)

from benchmarking.throughput import comparison, contenders, measure
from mmveca.config.flags import Flags
from mmveca.config.loading import read_config
from mmveca.config.resolver import format_config
from mmveca.config_tree import SPLITS, list_datasets

pytestmark = require_packages("timm")


def measure_contender(cfg, contender):
    """Return its figures from this process, and the text of its config."""
    text = format_config(contenders.derive_config(cfg, contender))
    Path(f"{contender}.py").write_text(text)
    return measure.measure_run(Config.fromfile(f"{contender}.py"), 1, 1), text


@one_stack
def test_the_command_times_a_config_beside_the_stock_baseline(trained):
    options = ["--steps", 2, "--val-images", 9, "--batch-size", 3, "--out-dir", "out"]
    config = trained("seg").config
    with patch.dict(os.environ, build_environment(hide_packages_except("mmseg", "timm"))):
        output = run_command("benchmark", "--config", config, *options)
    actual, stock = read_json("out/throughput.json")["results"]
    assert "on given data" in output
    assert f"| {stock['step_seconds'] / actual['step_seconds']:.2f} " in output
    assert f"| {3 / actual['step_seconds']:.4g} " in output
    assert f"| {160_000 * actual['step_seconds'] / 3600:.3g} " in output
    for result in (actual, stock):
        assert (result["batch_size"], result["val_image_count"]) == (3, 3)
        assert 0 < result["data_wait_seconds"] < result["step_seconds"] < result["startup_seconds"]
    assert Path("out/throughput.md").read_text().strip() in output


@pytest.mark.parametrize(
    ("name", "stock_types"),
    [
        ("seg", ("'EncoderDecoder'", "'UPerHead'", "'IoUMetric'", "'TimmViT'")),
        ("mask_rcnn_veca_b_coco", ("'MaskRCNN'", "'StandardRoIHead'", "'CocoMetric'")),
        ("cls", ("VisionTransformer'", "'EpochBasedTrainLoop'")),
    ],
)
def test_ours_and_the_baseline_run_on_generated_data(small_config, tmp_path, name, stock_types):
    cfg = read_config(small_config(name, tmp_path))
    for split in SPLITS:
        list_datasets(cfg, split)[0].data_root = "absent"
    workload = comparison.Workload(1, 1, 2)
    cfg, is_generated = comparison.prepare_config(
        cfg, Flags(), workload, torch.device("cpu"), tmp_path
    )
    assert is_generated
    for contender in ("ours", "stock"):
        result, text = measure_contender(cfg, contender)
        assert result["val_image_count"] == 2
        assert 0 < result["loss"] < 100
    assert [name for name in stock_types if name not in text] == []
    assert [name for name in ("VECARunner", "Resumable", "Fast", "Batched") if name in text] == []
    assert list(tmp_path.rglob("*.pth")) == []


@one_stack
@pytest.mark.parametrize("name", ["mask2former_veca_b_ade20k", "plan"])
def test_other_configs_run_on_their_own_data(small_config, tmp_path, name):
    if name == "plan":
        data = write_segmentation_dataset(Path("data"), ("train", "val"))
        options = ["--pretrained", write_random_vit(Path("vit")), "--max-iters", 3, "--plan-only"]
        run_command("fit", data, "--work-dir", "fit", *options)
    config = "fit/plan.py" if name == "plan" else small_config(name, tmp_path)
    cfg, is_generated = comparison.prepare_config(
        read_config(config), Flags(), comparison.Workload(1, 1, 2), torch.device("cpu"), tmp_path
    )
    assert not is_generated
    for contender in ("ours", "stock"):
        result = measure_contender(cfg, contender)[0]
        assert result["val_image_count"] == 2
        assert 0 < result["loss"] < 1000


def test_an_option_of_whole_runs_needs_a_config():
    assert "--steps needs --config" in run_failing_command("benchmark", "--steps", 3)
