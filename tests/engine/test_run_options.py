"""The custom-data configs at any `arch`, OpenMMLab's usual flags, and a run's outputs."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.optim import build_optim_wrapper
from PIL import Image
from support import MICRO_ARCH, build_perturbed_network, one_stack, run_command, run_failing_command

import mmveca
from mmveca.analysis.sweep import SweepPoint, SweepResult
from mmveca.config.flags import Flags
from mmveca.paths import list_shipped_configs
from mmveca.predict.model_builder import build_model

CUSTOM_DATA_CONFIGS = [
    path.name for path in list_shipped_configs() if re.search("custom|raster", path.name)
]


@one_stack
@pytest.mark.parametrize("name", CUSTOM_DATA_CONFIGS)
@pytest.mark.parametrize(("arch", "layer_count"), [("tiny", 6), ("large", 24)])
def test_arch_sets_every_size_of_a_custom_data_model(name, arch, layer_count):
    cfg = mmveca.load_config(name, {"model.backbone.arch": arch})
    if arch == "large":
        assert cfg.model.backbone.init_cfg.checkpoint == "pretrain/veca_l.pt"
    else:
        assert cfg.model.backbone.init_cfg is None  # No weights are published for this `arch`.
    with torch.device("meta"):
        model = build_model(cfg)
        features = model.extract_feat(torch.empty(2, 3, 64, 64))
        for head in ("decode_head", "auxiliary_head", "rpn_head", "head"):
            if hasattr(model, head):
                getattr(model, head)(features)
    assert max(index % layer_count for index in model.backbone.out_indices) == layer_count - 1


def test_arch_comes_from_the_weights_in_training_resuming_and_testing(small_config):
    torch.save(build_perturbed_network(patch_size=16).state_dict(), "micro.pth")
    data = ["veca_b_custom.py", "--data-root", small_config.data["mmpretrain"], "--work-dir", "run"]
    options = ["--cfg-options", "train_dataloader.batch_size=2"]
    for split in ("train", "val", "test"):
        options.append(f"{split}_dataloader.num_workers=0")
        options.append(f"{split}_dataloader.persistent_workers=False")
    log = run_command("train", *data, "--pretrained", "micro.pth", "--max-iters", 5, *options)
    assert f"width {MICRO_ARCH['embed_dims']}" in log
    assert log.count("accuracy/top1: ") == 5
    Path("micro.pth").unlink()
    assert "Resumed from" in run_command("train", *data, "--resume", "--max-iters", 6, *options)
    (best,) = Path("run").glob("best_*.pth")
    assert "accuracy/top1" in run_command("test", data[0], best, *data[1:], *options)


@pytest.mark.parametrize("name", CUSTOM_DATA_CONFIGS)
@pytest.mark.parametrize("steps", [None, 7, 300])
def test_run_of_any_length_validates_several_times_and_saves_the_best(name, steps):
    cfg = mmveca.load_config(name)
    cfg.recipe.steps_per_epoch = 1000  # so that no data is needed
    cfg = mmveca.resolve(cfg, Flags(max_iters=steps, has_data=False))
    length = cfg.train_cfg.get("max_iters") or cfg.train_cfg.max_epochs
    assert math.ceil(length / cfg.train_cfg.val_interval) >= 4
    task_metric = mmveca.tasks.get_task(cfg).metric
    expected = "coco/segm_mAP" if name.startswith("mask_rcnn") else task_metric
    assert cfg.default_hooks.checkpoint.save_best == expected


@pytest.mark.parametrize(
    ("name", "batch"),  # mmdet's base states 16, mmpretrain's 1,024, and mmseg's nothing
    [("upernet_veca_b_ade20k", 16), ("mask_rcnn_veca_b_lsj_100e_coco", 64), ("veca_b_custom", 32)],
)
def test_auto_scale_lr_uses_the_recipe_batch_size_as_its_base(name, batch):
    cfg = mmveca.resolve(mmveca.load_config(name), Flags(auto_scale_lr=True, has_data=False))
    assert cfg.auto_scale_lr == dict(enable=True, base_batch_size=batch)


def test_auto_scale_lr_scales_the_learning_rate(trained):
    learning_rates = []
    for flags in ([], ["--auto-scale-lr"]):
        run_command("train", trained("seg").config, "--max-iters", 1, "--work-dir", "run", *flags)
        learning_rates.append(torch.load("run/iter_1.pth")["optimizer"]["param_groups"][0]["lr"])
    assert learning_rates[1] == pytest.approx(learning_rates[0] * 2 / 16)


def test_custom_keys_apply_on_top_of_layer_decay(trained):
    cfg = mmveca.load_config(trained("seg").config)
    keys = {"blocks.1": dict(lr_mult=3), "blocks.1.fc1": dict(lr_mult=0.1, decay_mult=2)}
    cfg.optim_wrapper.paramwise_cfg = dict(layer_decay_rate=0.5, custom_keys=keys)
    model = build_model(cfg)
    base = cfg.optim_wrapper.optimizer
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    blocks = model.backbone.blocks
    expected = {blocks[0].fc1: (1 / 4, 1), blocks[1].fc2: (3 / 2, 1), blocks[1].fc1: (0.1 / 2, 2)}
    for layer, factors in expected.items():
        (group,) = [group for group in groups if id(layer.weight) in map(id, group["params"])]
        actual = (group["lr"] / base.lr, group["weight_decay"] / base.weight_decay)
        assert actual == pytest.approx(factors)


@pytest.mark.parametrize("family", ["seg", "det", "cls"])
def test_show_dir_overlays_match_the_predictor(trained, family):
    config, checkpoint, _ = trained(family)
    runner = mmveca.engine.jobs.prepare_test(mmveca.load_config(config), checkpoint)
    dataset = runner.test_dataloader.dataset
    run_command("test", config, checkpoint, "--work-dir", "run", "--show-dir", "overlays")
    overlays = sorted(Path("overlays").rglob("*.png"))
    assert len(overlays) == len(dataset) == 3
    expected = mmveca.Predictor(checkpoint)(dataset.get_data_info(0)["img_path"]).overlay()
    assert (np.asarray(Image.open(overlays[0])) == np.asarray(expected)).mean() > 0.99


@one_stack
def test_show_dir_never_replaces_the_masks(trained, small_config):
    masks = small_config.data["mmseg"] / "annotations" / "validation"
    test = ["test", *trained("seg")[:2], "--work-dir", "run"]
    assert "would replace the data" in run_failing_command(*test, "--show-dir", masks)


@one_stack
def test_verbose_shows_the_whole_log(trained):
    train = ["train", trained("cls").config, "--work-dir", "run", "--max-iters", 1]
    assert "System environment" in run_command(*train, "--verbose")


def test_plot_of_a_resumed_run_has_every_step(small_config, trained, tmp_path):
    assert "The plot is" not in trained("seg").log
    train = ["train", small_config("seg", tmp_path, plot=True), "--resume", "--max-iters"]
    assert "The plot is" in run_command(*train, 2)
    first = Path("run/curves.png").read_bytes()
    run_command(*train, 4)
    assert Path("run/curves.png").read_bytes() != first
    curves = torch.load("run/iter_4.pth")["message_hub"]["runtime_info"]["curves"]
    assert list(curves["losses"]["loss"]) == [1, 2, 3, 4]


def test_sweep_ignores_timing_noise_and_does_not_magnify_a_small_gap():
    points = [
        SweepPoint(8, 61.00, 10.2, {}, 0.3),
        SweepPoint(32, 61.06, 9.9, {}),
        SweepPoint(64, 61.03, 10.4, {}),
    ]
    sweep = SweepResult("mIoU", "a CPU", points)
    assert sweep.choose_point(None, 0.5).cores == 8
    assert not sweep.has_latency_difference()
    low, high = sweep.plot_curves().axes[0].get_ylim()
    assert high - low > 5
