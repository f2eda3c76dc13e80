"""Training and testing of each model family through the real commands."""

import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from recorder import read_recorded_steps
from support import (
    FAMILIES,
    REPOSITORY_ROOT,
    assert_console_is_brief,
    hide_packages_except,
    read_json,
    record_calls,
    require_packages,
    run_command,
    run_failing_command,
    run_python,
    save_image,
    write_segmentation_dataset,
    write_small_config,
)

import mmveca
from mmveca.compat.for_mmcv import uses_fallback_ops
from mmveca.config.flags import Flags

SCORE_NAMES = {
    "seg": "mIoU",
    "det": "coco/segm_mAP",
    "cls": "accuracy/top1",
    "distill": "distill/loss_c{core_count}",
}
RECORDER_HOOK = {"custom_hooks": [dict(type="Recorder")]}


def parse_logged_values(log, name):
    """Return every value that the log shows as `name: value`."""
    return [float(value) for value in re.findall(rf"[ /]{name}: (\S+)", log)]


def assert_parameters_got_gradients(checkpoint_path):
    """Assert that the optimizer's moments are finite, and nonzero for nearly all parameters.

    A short run leaves a few without a gradient, such as those of a level that gets no RoI.
    """
    states = torch.load(checkpoint_path)["optimizer"]["state"].values()
    moments = [state.get("exp_avg", state.get("momentum_buffer")) for state in states]
    assert all(moment.isfinite().all() for moment in moments)
    assert sum(bool(moment.any()) for moment in moments) > 0.9 * len(moments)


@pytest.mark.parametrize("family", FAMILIES)
def test_family_trains_and_tests_at_any_core_count(trained, family, monkeypatch):
    config, checkpoint, log = trained(family)
    assert len(re.findall(r"\(train\) \[\d/4\].* cores: \d+", log)) == 4
    assert_parameters_got_gradients(checkpoint)
    method_name = "forward_tokens" if family == "distill" else "forward"

    def run_test(core_count):
        """Return the log, the scores, and the backbone's first output."""
        options = [
            f"model.backbone.active_cores={core_count}",
            "model.backbone.init_cfg={'checkpoint': 'missing.pt'}",  # A test must not read it.
        ]
        flags = ["--work-dir", "run", "--out", "scores.json", "--cfg-options", *options]
        backbone_outputs = []
        with monkeypatch.context() as patch:
            record_calls(patch, f"mmveca.backbone.VECA.{method_name}", backbone_outputs)
            test_log = run_command("test", config, checkpoint, *flags)
        return test_log, read_json("scores.json"), backbone_outputs[0][0]

    _, default_scores, default_features = run_test(64)
    score_name = SCORE_NAMES[family].format(core_count=64)
    # The run's last validation used the same weights and images.
    assert f"{score_name}: {default_scores[score_name]:.4f}" in log
    test_log, scores, features = run_test(11)
    assert "active_cores=11 of 64" in test_log
    assert math.isfinite(scores[SCORE_NAMES[family].format(core_count=11)])
    assert features.isfinite().all()
    assert not torch.equal(features, default_features)


@pytest.mark.parametrize(
    ("name", "score"),
    [
        ("linear_veca_b_ade20k", "mIoU"),
        ("light_veca_b_ade20k", "mIoU"),
        ("upernet_veca_b_c256_ade20k", "mIoU"),
        ("mask_rcnn_veca_b_3x_coco", "segm_mAP"),
        ("mask_rcnn_veca_b_lsj_100e_coco", "segm_mAP"),
        ("linear_veca_b_in1k", "accuracy/top1"),
        ("veca_b_custom", "accuracy/top1"),
        pytest.param("upernet_dinov3_b_ade20k", "mIoU", marks=require_packages("timm")),
        pytest.param("mask_rcnn_dinov3_b_coco", "segm_mAP", marks=require_packages("timm")),
    ],
)
def test_recipe_trains_in_bf16_and_evaluates(small_config, tmp_path, trained, name, score):
    is_linear_probe = "linear" in name
    flags = ["--max-iters", 3]
    if is_linear_probe:
        flags += ["--pretrained", trained("cls").checkpoint]
    if torch.__version__ >= "2.2":  # Older CPU kernels lack bf16.
        flags += ["--amp"]
    log = run_command("train", small_config(name, tmp_path), *flags)
    losses = parse_logged_values(log, "loss")
    assert len(losses) == 3
    assert all(0 < loss < math.inf for loss in losses)
    assert_parameters_got_gradients("run/iter_3.pth")
    assert 0 <= parse_logged_values(log, score)[-1] <= 100
    if is_linear_probe:
        trained_weights = torch.load("run/iter_3.pth")["state_dict"]
        for key, tensor in torch.load(trained("cls").checkpoint)["state_dict"].items():
            if key.startswith("backbone"):
                assert torch.equal(trained_weights[key], tensor), key


@require_packages("timm")
def test_dinov3_baseline_loads_timm_weights_strictly():
    from safetensors.torch import save_file

    from mmveca.dinov3 import TimmDINOv3
    from mmveca.errors import WeightsError

    def build_backbone():
        return TimmDINOv3(embed_dim=32, depth=1, num_heads=2, init_cfg=dict(checkpoint="timm"))

    state = build_backbone().vit.state_dict()
    model = build_backbone()
    save_file(state, "timm")
    model.init_weights()
    torch.testing.assert_close(model.vit.state_dict(), state)
    del state["norm.bias"]
    save_file(state, "timm")
    with pytest.raises(WeightsError, match=r"norm\.bias is missing"):
        build_backbone().init_weights()


@pytest.mark.one_stack
def test_scripts_resume_and_test_without_the_pretrained_file(trained):
    config = trained("seg").config
    tools = REPOSITORY_ROOT / "tools"
    shutil.copy(trained("cls").checkpoint, "pretrained.pth")
    flags = ["--work-dir", "run", "--pretrained", "pretrained.pth"]
    log = run_python(tools / "train.py", config, *flags, "--max-iters", 2)
    assert_console_is_brief(log, "run")
    assert "backbone tensors from pretrained.pth" in log
    assert log.count("fall back to torchvision") == uses_fallback_ops()
    Path("pretrained.pth").unlink()
    log = run_command("train", config, *flags, "--max-iters", 6, "--resume")
    assert re.findall(r"\(train\) \[(\d)/6\]", log) == ["3", "4", "5", "6"]
    validation_score = re.findall(r"mIoU: \S+", log)[-1]
    command = [tools / "test.py", "run/config.py", "run/iter_6.pth"]
    assert validation_score in run_python(*command, env=hide_packages_except("mmseg"))


def test_tta_averages_twelve_views(trained, monkeypatch):
    config, checkpoint, _ = trained("seg")
    views = []
    record_calls(monkeypatch, "mmveca.inference.forward.compute_image_logits", views)
    assert "mIoU: " in run_command("test", config, checkpoint, "--tta", "--work-dir", "run")
    assert len(views) == 12 * 3
    assert "tta_pipeline" in run_failing_command("test", *trained("det")[:2], "--tta")


def test_tta_keeps_the_score_of_a_converged_model(converged_run):
    config, checkpoint, scores, _ = converged_run("segmentation")
    pipeline = mmveca.load_config("upernet_veca_b_ade20k").tta_pipeline
    Path("inherited.py").write_text(f"_base_ = {str(config)!r}\ntta_pipeline = {pipeline!r}")
    run_command(
        "test", "inherited.py", checkpoint, "--tta", "--work-dir", "run", "--out", "tta.json"
    )
    assert scores["mIoU"] - 5 < read_json("tta.json")["mIoU"] != scores["mIoU"]


@pytest.mark.parametrize(
    ("name", "key", "sizes"),
    [
        ("upernet_veca_t_demo", "scale", [(4 * n, n) for n in (48, 72, 96, 120, 144, 168)]),
        ("upernet_veca_t_camvid", "scale_factor", [(n / 4, n / 4) for n in range(2, 8)]),
        ("upernet_veca_b_ade20k", "scale", [(4 * n, n) for n in range(256, 897, 128)]),
    ],
)
def test_tta_scales_are_relative_to_the_test_size(name, key, sizes):
    cfg = mmveca.resolve(mmveca.load_config(name), Flags(tta=True, has_data=False))
    assert [step[key] for step in cfg.test_dataloader.dataset.pipeline[1]["transforms"][0]] == sizes


@pytest.mark.parametrize("bias", [-9, 9])
def test_one_channel_head_predicts_the_same_labels_with_tta(tmp_path, bias):
    data = write_segmentation_dataset(tmp_path / "data", ("train", "val"))
    for path in data.glob("annotations/*/*.png"):
        save_image(np.full((48, 64), bias > 0, np.uint8), path)
    options = {"class_names": ["no", "yes"], "model.decode_head.out_channels": 1}
    config = write_small_config("upernet_veca_b_custom", tmp_path, data, **options)
    train = ["train", config, "--max-iters", 1]
    assert "use_sigmoid=True" in run_failing_command(*train)
    run_command(*train, "--cfg-options", "model.decode_head.loss_decode.use_sigmoid=True")
    checkpoint = torch.load("run/iter_1.pth")
    checkpoint["state_dict"]["decode_head.conv_seg.bias"].fill_(bias)
    torch.save(checkpoint, "confident.pth")
    for flags in ([], ["--tta"]):
        assert "aAcc: 100.0" in run_command("test", config, "confident.pth", *flags)


def test_mismatched_checkpoint_is_rejected_in_testing_and_adapted_in_training(trained):
    config, checkpoint, _ = trained("det")
    flags = ["--work-dir", "run", "--cfg-options"]
    assert "does not fit" in run_failing_command(
        "test", trained("seg").config, checkpoint, *flags[:2]
    )
    assert "trained on the classes sun, house" in run_failing_command(
        "test", config, checkpoint, *flags, "class_names=tree,house,sun"
    )
    options = [f"load_from={checkpoint}", "class_names=sun", "model.rpn_head.feat_channels=4"]
    log = run_command("train", config, "--max-iters", 1, *flags, *options)
    assert re.search(r"Classes kept from .*: sun\. New classes: none", log)
    assert re.search(r"WARNING - Not taken from .*rpn_conv\.bias is \[8\], not \[4\]", log)


def test_evaluation_warns_of_unused_options_and_keeps_the_dumped_config(trained):
    config, checkpoint, _ = trained("cls")
    shutil.copytree(checkpoint.parent, "run")
    dumped = Path("run/config.py").read_text()
    assert "momentum=0.5" in dumped  # EMA's momentum, rescaled to four steps
    options = ["model.backbone.train_cores=4", "model.backbone.active_cores=4", "val_cfg.fp16=True"]
    log = run_command("test", config, checkpoint, "--work-dir", "run", "--cfg-options", *options)
    assert "was trained at, 8" in log
    assert "val_cfg.fp16 has no effect" in log
    assert Path("run/config.py").read_text() == dumped


def test_max_iters_rescales_an_epoch_based_schedule(small_config, tmp_path):
    run_command(
        "train", small_config("mask_rcnn_veca_b_coco", tmp_path, **RECORDER_HOOK), "--max-iters", 24
    )
    relative_learning_rates = [step["lr"] / 1e-4 for step in read_recorded_steps("run")]
    assert relative_learning_rates == pytest.approx([0.001] + [1] * 15 + [0.1] * 6 + [0.01] * 2)


def test_accumulation_matches_a_large_batch(small_config, tmp_path):
    config = small_config("seg", tmp_path, **RECORDER_HOOK, **{"recipe.batch_size": 4})
    flags = ["--max-iters", 4, "--work-dir"]
    assert "The recipe's is 4" in run_command("train", config, *flags, "small", "--max-iters", 1)
    run_command(
        "train", config, *flags, "large_batch", "--cfg-options", "train_dataloader.batch_size=4"
    )
    log = run_command("train", config, *flags, "accumulated", "--accumulate")
    assert "x 2 accumulated. That is the recipe's" in log
    assert "does not apply to BatchNorm" in log
    large_steps = read_recorded_steps("large_batch")
    small_steps = read_recorded_steps("accumulated")
    for step, first, second in zip(large_steps, small_steps[::2], small_steps[1::2], strict=True):
        assert first["images"] + second["images"] == step["images"]
        assert first["cores"] == second["cores"] == step["cores"]
    assert small_steps[3]["lr"] == pytest.approx(large_steps[1]["lr"])
    assert small_steps[7]["lr"] == pytest.approx(large_steps[3]["lr"])
    states = torch.load("accumulated/iter_8.pth")["optimizer"]["state"].values()
    assert {int(state["step"]) for state in states} == {4}


def test_splits_with_different_palettes_are_rejected(tmp_path):
    data_root = write_segmentation_dataset(tmp_path / "data", counts=(2, 1))
    for split, shift in dict(training=0, validation=3).items():
        for path in data_root.glob(f"annotations/{split}/*.png"):
            mask = Image.fromarray(np.array(Image.open(path)))
            mask.putpalette(np.roll(np.arange(3 * 64), shift).tolist())
            mask.save(path)
    config = write_small_config("upernet_veca_b_ade20k", tmp_path, data_root)
    message = run_failing_command("train", config, "--max-iters", 1)
    assert re.search(r"Palette index \d+ is .*(training.*validation|validation.*training)", message)


def test_console_of_a_short_run_does_not_grow_with_the_validation_set(tmp_path):
    data_root = write_segmentation_dataset(tmp_path / "data", counts=(2, 40))
    config = write_small_config("upernet_veca_b_ade20k", tmp_path, data_root)
    console = run_command("train", config, "--max-iters", 2)
    assert_console_is_brief(console, "run")
    assert console.count("(val) [") == 1
    assert "(val) [39/40]" in next(Path("run").glob("*/*.log")).read_text()


@pytest.mark.parametrize(
    ("name", "directory", "loss_name", "class_count", "score"),
    [
        ("upernet_veca_b_ade20k", "ade/ADEChallengeData2016", "decode.loss_ce", 150, "mIoU"),
        ("mask_rcnn_veca_b_coco", "coco", "loss_cls", 81, "segm_mAP"),
        ("veca_b_in1k", "imagenette", "loss", 1000, "accuracy/top1"),
    ],
)
def test_training_on_real_images_starts_at_the_chance_loss(
    sample_data_root, tmp_path, name, directory, loss_name, class_count, score
):
    options = {"val_dataloader.dataset.indices": 8}
    config = write_small_config(name, tmp_path, sample_data_root / directory, **options)
    log = run_command("train", config, "--max-iters", 2)
    assert_console_is_brief(log, "run")
    assert " and 8 validation images" in log
    # mmseg also averages over the unlabeled pixels, whose loss is 0.
    assert 0.5 < parse_logged_values(log, loss_name)[0] / math.log(class_count) < 1.1
    assert_parameters_got_gradients("run/iter_2.pth")
    assert 0 <= parse_logged_values(log, score)[-1] <= 100
