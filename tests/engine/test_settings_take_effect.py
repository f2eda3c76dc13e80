"""Schedulers, nested keys and `data_root` either take effect or are rejected."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
from mmengine.registry import PARAM_SCHEDULERS
from support import STORED_FILES, one_stack, run_command, run_failing_command

import mmveca
from mmveca.config.flags import Flags
from mmveca.config.loading import read_config
from mmveca.config.resolver import format_config
from mmveca.config_tree import SPLITS, get_nested_value, list_datasets
from mmveca.engine import jobs
from mmveca.errors import OptionError

SEG = "upernet_veca_b_custom.py"
DET = "mask_rcnn_veca_b_coco.py"
CLS = "veca_b_in1k.py"
read_shipped_config = cache(read_config)


def write_child(parent, *lines, name="child.py"):
    base = str(parent) if Path(parent).exists() else f"mmveca::{parent}"
    Path(name).write_text("\n".join([f"_base_ = {base!r}", *lines]))
    return name


def list_data_roots(config, options=None, **flags):
    cfg = mmveca.resolve(read_config(config, options), Flags(has_data=False, **flags))
    return [dataset.data_root for split in SPLITS for dataset in list_datasets(cfg, split)]


def list_learning_rates(scheduler_config, step_count):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = PARAM_SCHEDULERS.build(dict(end=step_count, optimizer=optimizer) | scheduler_config)
    learning_rates = []
    for _ in range(step_count):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return learning_rates


@pytest.mark.parametrize(
    ("scheduler", "message", "fix"),
    [
        (dict(type="LinearLR", end=160_000), "by_epoch=False", dict(by_epoch=False)),
        (dict(type="CosineAnnealingLR", convert_to_iter_based=True), "end", dict(end=80_000)),
    ],
)
def test_epoch_scheduler_is_rejected_in_an_iteration_loop(small_config, scheduler, message, fix):
    def build_command(scheduler):
        config = small_config("seg", Path("job"), param_scheduler=[scheduler])
        return ["train", config, "--max-iters", 3]

    error_message = run_failing_command(*build_command(scheduler))
    assert re.search(f"param_scheduler.0 .*{message}", error_message)
    log = run_command(*build_command(scheduler | fix))
    assert len(set(re.findall(r"base_lr: (\S+)", log))) == 3
    assert "The run ends" not in log


def test_epoch_checkpoint_interval_is_rejected_in_an_iteration_loop(trained):
    options = ["--work-dir", "run", "--cfg-options", "default_hooks.checkpoint.by_epoch=True"]
    assert "Set by_epoch=False" in run_failing_command("train", trained("seg").config, *options)


@pytest.mark.parametrize("step_count", [10, 40])
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", [SEG, CLS])
def test_max_iters_rescales_a_one_cycle_schedule(name, accumulation, step_count):
    length = {CLS: dict(total_steps=300), SEG: dict(total_steps=160_000, by_epoch=False)}[name]
    cfg = read_config(read_shipped_config(name), {"recipe.steps_per_epoch": 100})
    cfg.param_scheduler = [dict(type="OneCycleLR", eta_max=1.0, pct_start=0.1, **length)]
    cfg = mmveca.resolve(cfg, Flags(max_iters=step_count, accumulate=accumulation, has_data=False))
    learning_rates = list_learning_rates(dict(*cfg.param_scheduler), step_count * accumulation)
    assert max(learning_rates) == pytest.approx(1.0)
    assert learning_rates[-1] < 1e-4


def test_one_cycle_schedule_keeps_the_layer_decay(trained):
    cfg = read_config(trained("seg").config, dict(work_dir="run"))
    runner = jobs.build_runner(cfg)
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    groups = runner.optim_wrapper.optimizer.param_groups
    ratios = [group["lr"] / cfg.optim_wrapper.optimizer.lr for group in groups]
    runner.build_param_scheduler(dict(type="OneCycleLR", eta_max=0.5, by_epoch=False, end=100))
    assert min(ratios) < 0.7
    assert [group["max_lr"] for group in groups] == pytest.approx([0.5 * ratio for ratio in ratios])


def test_max_iters_keeps_a_plateau_scheduler_stepping_per_validation():
    cfg = read_config(read_shipped_config(CLS), {"recipe.steps_per_epoch": 100})
    cfg.param_scheduler = [dict(type="ReduceOnPlateauLR", monitor="accuracy/top1")]
    (scheduler,) = mmveca.resolve(cfg, Flags(max_iters=50, has_data=False)).param_scheduler
    assert scheduler.get("by_epoch", True)
    assert scheduler.end == 300


@one_stack
@pytest.mark.parametrize(
    ("name", "key", "correct_key"),
    [
        (DET, "model.test_cfg.rcnn.max_per_image", "max_per_img"),
        (DET, "model.test_cfg.rcn.score_thr", "rcnn"),
        (DET, "model.test_cfg.score_thr", "model.test_cfg.rcnn.score_thr"),
        (DET, "model.train_cfg.rpn_proposal.nms_pree", "nms_pre"),
        (DET, "model.train_cfg.rcnn.sampler.pos_frac", "pos_fraction"),
        (SEG, "model.test_cfg.strid", "stride"),
        (SEG, "model.data_preprocessor.test_cfg.size_divisr", "size_divisor"),
        (SEG, "val_evaluator.iou_metric", "iou_metrics"),
        (SEG, "env_cfg.cudnn_benchmarks", "cudnn_benchmark"),
        (SEG, "recipe.batchsize", "batch_size"),
        (SEG, "default_hooks.checkpont.interval", "checkpoint"),
        (SEG, "optim_wrapper.paramwise_cfg.layer_decay_rat", "layer_decay_rate"),
        (SEG, "train_dataloader.dataset.data_prefix.img_pth", "img_path"),
    ],
)
def test_misspelled_nested_override_is_rejected(name, key, correct_key):
    with pytest.raises(OptionError, match=f"no effect.*{correct_key}"):
        read_config(read_shipped_config(name), {key: 1})


@one_stack
@pytest.mark.parametrize(
    ("name", "key"),
    [
        (DET, "model.test_cfg.rcnn.nms.class_agnostic"),
        (DET, "model.train_cfg.rcnn.soft_mask_target"),
        (DET, "model.train_cfg.rpn.sampler.neg_pos_ub"),
        (DET, "auto_scale_lr.enable"),
        (SEG, "model.data_preprocessor.test_cfg.size"),
        (SEG, "val_evaluator.nan_to_num"),
        (SEG, "env_cfg.tf32"),
        (SEG, "env_cfg.dist_cfg.timeout"),
        (SEG, "env_cfg.resource_limit"),
        (SEG, "train_dataloader.prefetch_factor"),
        (SEG, "optim_wrapper.paramwise_cfg.backbone_lr"),
        (SEG, "optim_wrapper.paramwise_cfg.custom_keys.any_module.lr_mult"),
    ],
)
def test_new_key_that_is_read_is_accepted(name, key):
    cfg = read_config(read_shipped_config(name), {key: 1})
    assert get_nested_value(cfg, tuple(key.split("."))) == 1


def test_misspelled_key_is_rejected_in_a_dict_option_and_in_a_file():
    with pytest.raises(OptionError, match="Did you mean 'max_per_img'"):
        read_config(read_shipped_config(DET), {"model.test_cfg.rcnn": dict(max_per_image=3)})
    child = write_child(DET, "model = dict(test_cfg=dict(rcnn=dict(max_per_image=3)))")
    with pytest.raises(OptionError, match="Did you mean 'max_per_img'"):
        read_config(child)


@pytest.mark.parametrize("name", [SEG, DET, CLS, "linear_veca_b_voc.py"])
def test_data_root_applies_in_a_child_a_grandchild_an_option_and_a_dump(name):
    child = write_child(name, "data_root = 'first'")
    assert set(list_data_roots(child)) == {"first"}
    assert set(list_data_roots(write_child(child, name="grandchild.py"))) == {"first"}
    assert set(list_data_roots(read_shipped_config(name), dict(data_root="x"))) == {"x"}

    cfg = mmveca.resolve(read_shipped_config(name), Flags(has_data=False))
    text = re.sub(r"(?m)^data_root=.*", "", format_config(cfg))
    Path("dump.py").write_text(text + "data_root = 'edited'")
    assert set(list_data_roots("dump.py")) == {"edited"}
    assert set(list_data_roots("dump.py", data_root="flag")) == {"flag"}
    assert set(list_data_roots(write_child("dump.py", "data_root = 'second'"))) == {"second"}
    cfg.data_root = "assigned"
    assert set(list_data_roots(cfg)) == {"assigned"}


def test_dataset_root_takes_precedence_over_top_level_data_root():
    dataset_line = "val_dataloader = dict(dataset=dict(data_root='own'))"
    child = write_child(DET, "data_root = 'shared'", dataset_line)
    assert list_data_roots(child) == ["shared", "own", "shared"]
    Path("dump.py").write_text(format_config(mmveca.resolve(read_config(child))))
    assert list_data_roots("dump.py") == ["shared", "own", "shared"]
    options = {"data_root": "moved", "train_dataloader.dataset.data_root": "kept"}
    assert list_data_roots("dump.py", options) == ["kept", "own", "moved"]
    assert Path(read_config("dump.py", options).test_evaluator.ann_file).parts[0] == "moved"
    with pytest.raises(OptionError, match="data_root is set to 'a', but --data-root"):
        list_data_roots(child, dict(data_root="a"), data_root="b")


def test_data_root_applies_when_it_equals_an_unused_inherited_value():
    cfg = read_shipped_config(SEG)
    assert cfg.data_root not in list_data_roots(cfg)
    assert set(list_data_roots(cfg, dict(data_root=cfg.data_root))) == {cfg.data_root}


def test_explicitly_used_data_root_moves_only_those_datasets():
    dataset_line = "train_dataloader = dict(dataset=dict(data_root=data_root))"
    child = write_child(DET, "data_root = 'extra'", dataset_line)
    assert list_data_roots(child) == ["extra", "data/coco/", "data/coco/"]


def test_old_dump_applies_data_root_only_if_its_dataset_directory_is_missing():
    text = (STORED_FILES / "v0.4/run/config.py").read_text()
    Path("dump.py").write_text(text + "data_root = 'moved'")
    assert set(list_data_roots("dump.py")) == {"moved"}
    Path("data").mkdir()
    assert set(list_data_roots("dump.py")) == {"data"}
