"""How `fit` measures a plan's speed and meets its time limit. Most tests use a fake clock."""

import re
from types import SimpleNamespace

import pytest
import torch
from fit_support import (
    PLAN_PATH,
    build_plan_runner,
    load_plan,
    override_cpu_defaults,
    run_fit,
    small_fit,  # noqa: F401
    write_short_plan,
    write_spot_dataset,
    write_street_dataset,
)
from support import one_stack

import mmveca
from mmveca import VECA
from mmveca.engine.loops import ResumableIterLoop
from mmveca.fitting import crop_timing, job, time_budget
from mmveca.fitting.crop_timing import FeatureCost
from mmveca.fitting.flags import FitFlags
from mmveca.fitting.semantic.recipe import SemanticRecipe
from mmveca.fitting.time_budget import Timing


def install_clock(monkeypatch, get_time):
    for module in (job, time_budget, crop_timing):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=get_time))


def test_step_count_fills_the_time_limit():
    write_spot_dataset(count=4)
    run_fit("--minutes", 600, "--plan-only")
    match = re.search(r"steps = (\d+) .* at (\S+) s per step", PLAN_PATH.read_text())
    assert int(match[1]) * float(match[2]) == pytest.approx(600 * 60, rel=0.06)


@one_stack
@pytest.mark.parametrize(
    ("feature_seconds", "image_count", "window_size", "step_count"),
    [(19, 24, 128, 328), (39, 12, 128, 324), (99, 24, 64, 30)],
    ids=["all images", "subsampled", "no cache"],
)
def test_feature_cache_takes_at_most_a_third_of_the_time_limit(
    monkeypatch, feature_seconds, image_count, window_size, step_count
):
    def measure_timing(cfg):
        if cfg.keep_features:
            return Timing(0, 0.125, 0), FeatureCost(24, feature_seconds, 1)
        return Timing(0, 2, 0), None

    write_spot_dataset("d/train", count=24)
    write_spot_dataset("d/val", count=1)
    monkeypatch.setattr(crop_timing, "measure_timing", measure_timing)
    install_clock(monkeypatch, lambda: 0)
    job.FitJob(FitFlags("d", "w", 1, pretrained="micro.pth"), SemanticRecipe).run_planning()
    runner = build_plan_runner()
    assert runner.cfg.train_cfg.max_iters == step_count
    assert len(runner.train_dataloader.dataset) == image_count
    assert runner.model.native.window == (window_size, window_size)


@one_stack
@pytest.mark.parametrize(
    ("feature_seconds", "validation_seconds", "expected_zoom"), [(6, 1, 2), (8, 1, 1), (2, 6, 1)]
)
def test_zoom_is_disabled_before_subsampling_images(
    monkeypatch, feature_seconds, validation_seconds, expected_zoom
):
    def measure_timing(cfg):
        area = cfg.model.backbone_zoom**2
        return Timing(0, 0.1, validation_seconds * area), FeatureCost(24, feature_seconds * area, 1)

    write_street_dataset("d/train", count=8)
    write_street_dataset("d/val", count=1)
    monkeypatch.setattr(crop_timing, "measure_timing", measure_timing)
    run_fit("--minutes", 1, "--plan-only")
    cfg = load_plan()
    assert (cfg.model.backbone_zoom, cfg.images, cfg.keep_features) == (expected_zoom, None, True)


@one_stack
def test_batch_is_halved_if_timing_runs_out_of_memory(monkeypatch):
    def measure_timing(cfg):
        if cfg.train_dataloader.batch_size > 2:
            raise torch.cuda.OutOfMemoryError
        return Timing(0, 1, 0), None

    write_spot_dataset(count=2)
    monkeypatch.setattr(crop_timing, "measure_timing", measure_timing)
    run_fit("--minutes", 1, "--plan-only")
    assert load_plan().train_dataloader.batch_size == 2


@one_stack
@pytest.mark.parametrize("uses_bf16", [False, True])
def test_stages_are_timed_with_their_own_windows_and_precision(monkeypatch, uses_bf16):
    """The clock advances for each input of the backbone: by 10 s in bf16, and by 1 s in fp32."""
    durations = []

    def record_forward(backbone, inputs, forward=VECA.forward):
        durations.append(len(inputs) * (10 if torch.is_autocast_enabled("cpu") else 1))
        return forward(backbone, inputs)

    write_spot_dataset("d/train", count=3)
    write_spot_dataset("d/val", count=2)
    monkeypatch.setattr(job, "has_native_bf16", lambda _: uses_bf16)
    write_short_plan()
    monkeypatch.setattr(VECA, "forward", record_forward)
    install_clock(monkeypatch, lambda: sum(durations))
    actual, cost = crop_timing.measure_timing(load_plan({"native.window": 96}))
    windows_per_image = 4
    assert cost.seconds == 3 * windows_per_image  # The features are always computed in fp32.
    assert actual.validation_seconds == 2 * windows_per_image * (10 if uses_bf16 else 1)
    assert actual.step_seconds == 0  # A step uses cached features.


@one_stack
@pytest.mark.parametrize(
    ("planned_step_seconds", "validation_seconds", "step_seconds"),
    [(1, 0, 0.5), (1, 0, 2), (0.01, 0, 1), (1.5, 6, 0.5)],
)
def test_run_meets_its_deadline_when_its_speed_changes(
    monkeypatch, planned_step_seconds, validation_seconds, step_seconds
):
    """Only steps advance the clock. The validation is assumed to speed up as the steps do."""
    learning_rates = []

    def record_learning_rate(loop, *arguments, run_iter=ResumableIterLoop.run_iter):
        learning_rates.append(max(loop.runner.optim_wrapper.get_lr()["lr"]))
        run_iter(loop, *arguments)

    write_spot_dataset(count=2)
    override_cpu_defaults(monkeypatch, crop=32, batch=2)
    planned_timing = Timing(0, planned_step_seconds, validation_seconds)
    monkeypatch.setattr(ResumableIterLoop, "run_iter", record_learning_rate)
    monkeypatch.setattr(crop_timing, "measure_timing", lambda _: (planned_timing, None))
    for module in (job, time_budget):
        monkeypatch.setattr(module, "MIN_STEPS", 2)
    install_clock(monkeypatch, lambda: len(learning_rates) * step_seconds)
    job.FitJob(FitFlags("d", "w", 0.25, pretrained="micro.pth"), SemanticRecipe).run()

    step_count = len(learning_rates)
    finish_seconds = validation_seconds * step_seconds / planned_step_seconds
    assert step_count * step_seconds + finish_seconds == pytest.approx(15, rel=0.15)
    assert learning_rates[-1] < learning_rates[-2] < learning_rates[-3] < max(learning_rates)
    assert learning_rates[-1] < max(learning_rates) / 2
    assert load_plan().train_cfg.max_iters == step_count
    assert torch.equal(
        mmveca.load_backbone("w/model.pth").blocks[-1].fc2.weight,
        mmveca.load_backbone("micro.pth").blocks[-1].fc2.weight,
    )
    log = run_fit("--minutes", 0.25)
    assert "Resumed from" in log
    assert "schedule differs" not in log


@pytest.mark.parametrize(("step_seconds", "expected"), [(2, 30), (1, 30), (0.8, 30), (0.25, 10)])
def test_finish_time_shrinks_only_with_much_faster_steps(step_seconds, expected):
    measured = Timing(startup_seconds=6, step_seconds=1, validation_seconds=24)
    assert measured.estimate_finish_seconds(step_seconds) == pytest.approx(expected)
