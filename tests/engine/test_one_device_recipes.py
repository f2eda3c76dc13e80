"""The 40,000-step configs, `--batch-size`, `--image-size` and the duration estimate."""

import re
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import FAMILIES, run_command, run_failing_command

import mmveca
from mmveca.analysis import batch_size
from mmveca.config.flags import Flags
from mmveca.config_tree import flatten_config, iter_nested_dicts
from mmveca.engine import duration
from mmveca.errors import OptionError

CPU = torch.device("cpu")


def resolve_image_size(name, *sides):
    cfg = mmveca.load_config(name, pretrained="none")
    return mmveca.resolve(cfg, Flags(image_size=sides, has_data=False))


def list_values(tree, key):
    return [part[key] for part in iter_nested_dicts(tree) if key in part]


@pytest.mark.parametrize("head", ["upernet", "light"])
@pytest.mark.parametrize("size", "sbl")
def test_a_40k_config_changes_only_the_schedule(head, size):
    short = flatten_config(mmveca.load_config(f"{head}_veca_{size}_40k_ade20k").to_dict())
    long = flatten_config(mmveca.load_config(f"{head}_veca_{size}_ade20k").to_dict())
    changes = {".".join(key): value for key, value in short.items() if long.get(key) != value}
    changes.pop("work_dir", None)
    assert long.keys() <= short.keys()
    assert changes == {
        "steps": 40_000,
        "train_cfg.max_iters": 40_000,
        "param_scheduler.1.end": 40_000,
        "train_cfg.val_interval": 4_000,
        "default_hooks.checkpoint.interval": 4_000,
    }


@pytest.mark.parametrize(
    ("free_megabytes", "world_size", "expected"),
    [
        (10_000, 1, 16),
        (2_500, 1, 16),
        (2_000, 1, 8),
        (900, 1, 4),
        (10, 1, 2),
        (4_000, 4, 4),
        (2_000, 4, 2),
    ],
)
def test_the_search_finds_the_largest_batch_and_never_exceeds_the_free_memory(
    small_config, tmp_path, monkeypatch, free_megabytes, world_size, expected
):
    def simulate_pass(_model, batch, *_):
        image_count = len(batch["inputs"])
        peak_bytes = (200 + 100 * image_count) * 1e6
        assert image_count == 2 or peak_bytes < free_megabytes * 1e6
        return peak_bytes

    monkeypatch.setattr(batch_size, "_measure_pass", simulate_pass)
    monkeypatch.setattr(batch_size, "get_free_bytes", lambda _: int(free_megabytes * 1e6) + 10**8)
    cfg = mmveca.resolve(mmveca.load_config(small_config("seg", tmp_path)))
    assert batch_size.find_max_batch_size(cfg, CPU, world_size) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_batch_size_auto_measures_real_passes(small_config, tmp_path, family):
    config = small_config(family, tmp_path, **{"recipe.batch_size": 4})
    Path("dump.py").write_text(
        run_command("train", config, "--batch-size", "auto", "--print-config")
    )
    cfg = mmveca.load_config("dump.py")
    assert cfg.train_dataloader.batch_size == 4
    assert cfg.optim_wrapper.accumulative_counts == 1


def test_batch_size_auto_accumulates_what_does_not_fit(trained, monkeypatch):
    monkeypatch.setattr(batch_size, "get_free_bytes", lambda _: 0)
    arguments = ["train", trained("seg").config, "--work-dir", "run", "--max-iters", 1]
    log = run_command(*arguments, "--batch-size", "auto", "--cfg-options", "recipe.batch_size=4")
    assert "2 images x 2 accumulated" in log
    assert "Effective batch" in log


def test_batch_size_sets_the_loader_and_rejects_conflicts(trained):
    arguments = ["train", trained("seg").config, "--work-dir", "run", "--max-iters", 1]
    assert "3 images x 1 accumulated" in run_command(*arguments, "--batch-size", 3)
    override = ["--cfg-options", "train_dataloader.batch_size=4"]
    assert "--batch-size would" in run_failing_command(*arguments, "--batch-size", 3, *override)
    message = run_failing_command(*arguments, "--batch-size", "auto", "--accumulate", 3)
    assert "cannot divide recipe.batch_size=16" in message


def test_image_size_rescales_training_and_testing_in_proportion():
    cfg = resolve_image_size("mask_rcnn_veca_b_3x_coco", 400, 1000)
    (scales,) = list_values(cfg.train_dataloader, "scales")
    assert scales == [(1000, short_side) for short_side in range(240, 401, 16)]
    assert list_values([cfg.val_dataloader, cfg.test_dataloader], "scale") == [(1000, 400)] * 2
    again = mmveca.resolve(cfg, Flags(image_size=(400, 1000), has_data=False))
    assert again.to_dict() == cfg.to_dict()


@pytest.mark.parametrize("name", ["mask_rcnn_veca_b_lsj_100e_coco", "mask2former_veca_b_coco"])
def test_image_size_moves_the_square_frame(name):
    cfg = resolve_image_size(name, 500)
    loaders = [cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader]
    assert set(list_values(loaders, "scale") + list_values(loaders, "crop_size")) == {(500, 500)}
    assert cfg.model.data_preprocessor.pad_size_divisor == 512
    assert set(list_values(cfg.model.data_preprocessor, "size")) <= {(512, 512)}
    with pytest.raises(OptionError, match="--image-size 640"):
        resolve_image_size(name, 640, 480)


def test_image_size_reaches_the_model_and_the_checkpoint(trained, small_config):
    config = trained("det").config
    run_command("train", config, "--work-dir", "run", "--max-iters", 1, "--image-size", 96)
    predictor = mmveca.Predictor("run/iter_1.pth")
    shapes = []
    predictor.model.backbone.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    predictor(small_config.data["mmdet"] / "val2017" / "0.jpg")
    assert shapes == [(1, 3, 96, 96)]
    message = run_failing_command("train", trained("seg").config, "--image-size", 96)
    assert "model.data_preprocessor.size" in message


def test_train_logs_the_expected_time_once(trained, monkeypatch):
    clock = count(step=900)  # each reading is 15 minutes after the last
    monkeypatch.setattr(duration, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    arguments = ["--work-dir", "run", "--max-iters", 6, "--cfg-options", "train_cfg.val_interval=9"]
    log = run_command("train", trained("seg").config, *arguments)
    assert re.findall(r"Expected training time: (.*) iterations", log) == [
        "2.0 hours for the remaining 4"
    ]
