"""The `reproduce` command for leaderboards."""

import dataclasses
from pathlib import Path

import pytest
import torch
from support import (
    read_json,
    run_command,
    run_failing_command,
)

import mmveca
from mmveca.checkpoints.reading import compute_sha256
from mmveca.nn.runtime import enable_experimental
from mmveca.research import reproduce


def test_a_dry_run_prints_the_plan_and_changes_nothing():
    out = run_command(
        "reproduce", "ade20k", "--dry-run", "--devices", 2, "--tta", "--data-root", "a b"
    )
    train, *tests = [line for line in out.splitlines() if "-m mmveca" in line]
    for part in (
        "--nproc-per-node=2",
        "--resume --accumulate 1 --batch-size 8",
        "--data-root 'a b'",
    ):
        assert part in train
    assert len(tests) == 9
    assert "No data at a b" in out
    assert not list(Path().iterdir())


def test_only_the_whole_recipe_is_comparable(small_config):
    cfg = mmveca.load_config("upernet_veca_b_ade20k", data_root=small_config.data["mmseg"])

    def format_caveats(has_official_counts=True, **changes):
        job = reproduce.Reproduction(
            "ade20k", "upernet_veca_b_ade20k", cfg, **{"devices": 8, **changes}
        )
        if has_official_counts:
            job.leaderboard = dataclasses.replace(job.leaderboard, image_counts=(6, 3))
        return " ".join(job.list_caveats())

    assert format_caveats() == format_caveats(options=["train_dataloader.num_workers=9"]) == ""
    assert "6 / 3 images, not the official 20,210 / 2,000" in format_caveats(
        has_official_counts=False
    )
    assert "100 steps" in format_caveats(max_iters=100)
    assert "batch is 18" in format_caveats(devices=3)
    assert "random weights" in format_caveats(pretrained="none")
    assert "overridden" in format_caveats(options=["model.backbone.arch=small"])


@pytest.mark.parametrize(
    ("fields", "max_fitting_size", "expected_flags", "has_caveat"),
    [
        (dict(devices=1), 16, "--accumulate 1 --batch-size 16 ", False),
        (dict(devices=1), 4, "--accumulate 4 --batch-size 4 ", True),
        (dict(devices=2), 8, "--accumulate 1 --batch-size 8 ", False),
        (dict(devices=8), None, "--accumulate 1 --work-dir", False),
        (dict(devices=3), None, "--accumulate 3 --work-dir", True),
        (dict(devices=1, max_iters=5), None, "--accumulate 1 --max-iters", True),
        (dict(devices=1, options=["train_dataloader.batch_size=2"]), None, "8 --work-dir", True),
    ],
)
def test_fewer_devices_take_the_largest_batch_and_accumulate_the_rest(
    small_config, monkeypatch, fields, max_fitting_size, expected_flags, has_caveat
):
    monkeypatch.setattr(reproduce, "find_max_batch_size", lambda *_: max_fitting_size)
    name = "upernet_veca_b_40k_ade20k"
    cfg = mmveca.load_config(name, data_root=small_config.data["mmseg"], pretrained="none")
    job = reproduce.Reproduction("ade20k", name, cfg, **fields)
    job.maximize_batch_size()
    assert expected_flags in " ".join(job.build_train_command())
    assert any("BatchNorm sees" in caveat for caveat in job.list_caveats()) == has_caveat


def test_on_a_gpu_the_batch_size_search_is_experimental(monkeypatch):
    monkeypatch.setattr(reproduce, "choose_device", lambda _: torch.device("cuda"))
    name = "upernet_veca_b_ade20k"
    job = reproduce.Reproduction("ade20k", name, mmveca.load_config(name), devices=1)
    job.maximize_batch_size(measure_memory=False)
    assert job.batch_size == 2
    with enable_experimental():
        job.maximize_batch_size(measure_memory=False)
    assert job.batch_size == 16


@pytest.mark.one_stack
def test_a_coco_run_uses_the_recipes_batch_size_and_is_reported(
    small_config, tmp_path, monkeypatch
):
    options = {"model.backbone.train_cores": 16, "recipe.batch_size": 4, "param_scheduler": None}
    options |= {"train_cfg.max_iters": 2, "train_cfg.val_interval": 2}
    config = small_config("det", tmp_path, **options)
    monkeypatch.setattr(reproduce, "run_subprocess", lambda command: run_command(*command[3:]))
    out = run_command("reproduce", "coco", "--config", config, "--work-dir", "run", "--devices", 1)

    report = read_json("run/report.json")
    assert not report["comparable"]
    assert list(report["scores"]["16 cores"]) == ["coco/bbox_mAP", "coco/segm_mAP"]
    assert (report["seed"], report["effective_batch"]) == (0, 4)
    assert report["sha256"] == compute_sha256("run/iter_2.pth")
    assert "Not comparable" in out
    assert "quoted from JackYFL/ViT-Split" in Path("run/report.md").read_text()
    assert mmveca.load_config("run/config.py").train_dataloader.batch_size == 4


def test_imagenet_is_comparable_only_from_scratch(small_config):
    def format_caveats(name="veca_b_in1k", **changes):
        cfg = mmveca.load_config(name, data_root=small_config.data["mmpretrain"])
        job = reproduce.Reproduction("in1k", name, cfg, devices=8, **changes)
        job.leaderboard = dataclasses.replace(job.leaderboard, image_counts=(12, 3))
        return " ".join(job.list_caveats())

    assert format_caveats() == format_caveats(pretrained="none") == ""
    assert "started from distilled.pth" in format_caveats(pretrained="distilled.pth")
    assert "started from pretrain/veca_b.pt" in format_caveats("linear_veca_b_in1k")


@pytest.mark.parametrize(
    ("board", "flags", "message"),
    [
        ("ade20k", ["--config", "mask_rcnn_veca_b_coco"], "is for detection"),
        ("in1k", ["--config", "distill_veca_b_in1k"], "is for distillation"),
        ("coco", ["--cfg-options", "test_evaluator.metric=bbox"], "does not measure segm"),
    ],
)
def test_a_config_that_cannot_give_the_leaderboards_metrics_is_rejected(board, flags, message):
    assert message in run_failing_command("reproduce", board, *flags)
