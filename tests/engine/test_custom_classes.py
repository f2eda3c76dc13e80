"""Users' own loops, runners and adapters, and pure-Python configs that import their classes."""

import re
import time
from pathlib import Path

import pytest
import torch
from mmengine.registry import LOOPS, RUNNERS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from support import read_json, run_command, run_failing_command

import mmveca
from mmveca.engine.runner import VECARunner

STOCK_TYPES = {
    "ResumableIterLoop": "IterBasedTrainLoop",
    "SafeCheckpointHook": "CheckpointHook",
    "LoadPhoto": "LoadImageFromFile",
    "LoadMask": "LoadAnnotations",
    "VECASegmentor": "EncoderDecoder",
}


@LOOPS.register_module()
class CustomIterLoop(IterBasedTrainLoop):
    def run_iter(self, data_batch):
        print("custom step")
        super().run_iter(data_batch)


@LOOPS.register_module()
class CustomEpochLoop(EpochBasedTrainLoop):
    def run_epoch(self):
        print("custom step")
        super().run_epoch()


@RUNNERS.register_module()
class CustomRunner(VECARunner):
    def print_name(self):
        print(f"{type(self).__name__} is running")

    def train(self):
        self.print_name()
        return super().train()

    def test(self):
        self.print_name()
        return super().test()


def test_pure_python_config_trains_resumes_and_predicts(trained, small_config):
    text = trained("seg").config.read_text()
    modules_by_class = {
        "IterBasedTrainLoop": "mmengine.runner",
        "CheckpointHook": "mmengine.hooks",
        "LoadImageFromFile": "mmcv.transforms",
        "LoadAnnotations": "mmseg.datasets",
        "EncoderDecoder": "mmseg.models",
        "AdamW": "torch.optim",
        "VECA": "mmveca.backbone",
    }
    # A user's own config names the stock types, which the resolver then replaces.
    for shipped_name, stock_name in STOCK_TYPES.items():
        text = text.replace(f"type='{shipped_name}'", f"type='{stock_name}'")
    for name, module in modules_by_class.items():
        assert f"type='{name}'" in text
        text = f"from {module} import {name}\n" + text.replace(f"type='{name}'", f"type={name}")
    Path("pure.py").write_text(text)
    train = ["train", "pure.py", "--work-dir", "run", "--resume", "--max-iters"]
    assert "is not a resumable loop" not in run_command(*train, 2)
    assert "at step 2 of 3" in run_command(*train, 3)
    assert torch.load("run/iter_3.pth", weights_only=True)["meta"]["iter"] == 3
    image_path = small_config.data["mmseg"] / "images" / "validation" / "0.jpg"
    assert mmveca.Predictor("pure.py", "run/iter_3.pth")(image_path).segmentation.shape == (48, 64)


@pytest.mark.parametrize(
    ("name", "loop", "length_key", "last_checkpoint"),
    [
        ("seg", "CustomIterLoop", "max_iters", "iter_2.pth"),
        ("mask_rcnn_veca_b_coco", "CustomEpochLoop", "max_epochs", "epoch_2.pth"),
    ],
)
def test_subclass_of_a_stock_loop_runs_saves_and_resumes(
    small_config, tmp_path, name, loop, length_key, last_checkpoint
):
    config = small_config(name, tmp_path, param_scheduler=None, **{"train_cfg.type": loop})
    for count in (1, 2):
        log = run_command(
            "train", config, "--resume", "--cfg-options", f"train_cfg.{length_key}={count}"
        )
        assert log.count("custom step") == 1
        assert f"{loop} is not a resumable loop" in log
    assert Path("run", last_checkpoint).exists()
    if length_key == "max_epochs":
        assert "would have to replace CustomEpochLoop" in run_failing_command(
            "train", config, "--max-iters", 2
        )


def test_runner_type_selects_the_runner(trained):
    config, checkpoint, _ = trained("det")
    flags = ["--work-dir", "run", "--cfg-options"]
    for command in (["train", config, "--max-iters", 1], ["test", config, checkpoint]):
        assert "CustomRunner is running" in run_command(
            *command, *flags, "runner_type=CustomRunner"
        )
    time.sleep(1)  # Within the same second, a stock runner would reuse the previous logger.
    log = run_command("test", config, checkpoint, *flags, "runner_type=Runner")
    assert "does not derive from VECARunner" in log
    assert "segm_mAP: " in log
    assert "custom_imports" in run_failing_command(
        "train", config, *flags, "runner_type=Unregistered"
    )


@pytest.mark.parametrize("base", ["mmveca.configs.upernet_veca_b_ade20k", ".text"])
def test_read_base_on_a_shipped_config_suggests_a_working_base(base):
    Path("text.py").write_text('_base_ = "mmveca::upernet_veca_b_ade20k.py"')
    lines = ["from mmengine.config import read_base", "with read_base():"]
    Path("child.py").write_text("\n".join([*lines, f"    from {base} import *"]))
    suggested_config = run_failing_command("train", "child.py").splitlines()[-1].strip()
    Path("child.py").write_text(suggested_config)
    assert mmveca.load_config("child.py").model.backbone.type == "VECA"


@pytest.mark.parametrize("family", ["cls", "seg"])
def test_lora_trains_from_pretrained_weights_and_tests_without_them(trained, family):
    config = trained(family).config
    backbone = mmveca.load_config(config).model.backbone.to_dict()
    targets = [dict(type=name) for name in ("q_proj", "fc1", "fc2")]
    lora = dict(
        _delete_=True, type="mmpretrain.LoRAModel", module=backbone, rank=2, targets=targets
    )
    Path("lora.py").write_text(f"_base_ = {str(config)!r}\nmodel = dict(backbone={lora!r})")
    base = torch.load(trained("distill").checkpoint)["state_dict"]
    torch.save(base, "base.pth")
    flags = ["--work-dir", "run", "--cfg-options", "model.backbone.active_cores=16"]
    log = run_command("train", "lora.py", "--pretrained", "base.pth", "--max-iters", 4, *flags)
    Path("base.pth").unlink()

    state = torch.load("run/iter_4.pth")["state_dict"]
    for key, tensor in state.items():
        if "lora_up" in key:
            assert 0 < tensor.abs().max() < 0.01, key  # It was initialized to zero.
        elif key.startswith("backbone.") and "lora_down" not in key:
            torch.testing.assert_close(tensor, base[re.sub("module.|original_layer.", "", key)])
    assert "backbone.module.cores.tokens" in state
    run_command("test", "lora.py", "run/iter_4.pth", "--out", "scores.json", *flags)
    name, score = next(iter(read_json("scores.json").items()))
    assert f"{name}: {score:.4f}" in log
    predictor = mmveca.Predictor("lora.py", "run/iter_4.pth")
    image = torch.zeros(48, 64, 3).byte().numpy()
    assert predictor(image, cores=8).to_dict()["cores"] == 8
