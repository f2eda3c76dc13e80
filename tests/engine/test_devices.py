"""Device selection and precision, with the GPU simulated on a CPU machine."""

import os
from pathlib import Path

import pytest
import torch
from mmengine.device import get_device
from support import FAMILIES, call_cli, read_json, require_torch, run_command, run_failing_command
from torch._subclasses import FakeTensorMode

import mmveca
from mmveca import devices
from mmveca.engine import distributed, jobs
from mmveca.errors import OptionError
from mmveca.predict.model_builder import build_model
from mmveca.tasks import get_task

requires_cuda_build = pytest.mark.skipif(
    torch.version.cuda is None, reason="needs a CUDA build of torch"
)


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    """Simulate a GPU that nvidia-smi lists and torch cannot initialize."""
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 470.57'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    torch.cuda.is_available()  # CUDA reads the variable only once, so it stays hidden from torch.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_unusable_gpu_fails_every_command_unless_device_is_cpu(trained, request):
    config, checkpoint, _ = trained("cls")
    request.getfixturevalue("old_driver")
    train = ["train", config, "--work-dir", "run", "--max-iters", 1]
    test = ["test", config, checkpoint, "--work-dir", "run"]
    for command in (train, test, ["reproduce", "in1k"], ["benchmark"]):
        message = run_failing_command(*command)
        for phrase in ("V100, 470.57", "pip install torch", "--device cpu"):
            assert phrase in message
    status, out, _ = call_cli("doctor")
    assert status == 1
    assert "Fix: There is an NVIDIA GPU" in out
    run_command(*train, "--device", "cpu")
    assert "device" not in mmveca.load_config("run/config.py").env_cfg


def test_allocated_gpu_is_detected_unless_hidden(old_driver, monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'No devices were found'; exit 6\n")
    assert devices.choose_device(None).type == "cpu"
    monkeypatch.setenv("SLURM_JOB_GPUS", "0,1")
    with pytest.raises(OptionError, match="SLURM_JOB_GPUS=0,1"):
        devices.choose_device(None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device(None).type == "cpu"


def test_apple_machine_trains_on_the_cpu(trained, monkeypatch):
    config = trained("seg").config
    monkeypatch.setattr(distributed, "MMENGINE_DEVICE", "mps")
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "mps")
    runner = jobs.train(mmveca.load_config(config, {"work_dir": "run"}), jobs.Flags(max_iters=1))
    assert runner.iter == 1
    assert runner.device.type == get_device() == "cpu"
    assert {parameter.device.type for parameter in runner.model.parameters()} == {"cpu"}


@requires_cuda_build
def test_bf16_requires_ampere(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(OptionError, match="T4 has no bf16"):
        devices.check_bf16(torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    devices.check_bf16(torch.device("cuda"))


@pytest.mark.parametrize("launcher", ["mpi", "slurm"])
def test_rank_uses_its_local_gpu_and_a_30_minute_timeout(launcher, monkeypatch):
    monkeypatch.setenv(distributed.LAUNCHERS[launcher].rank_variable, "11")
    monkeypatch.setenv(distributed.LAUNCHERS[launcher].local_rank_variable, "3")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "cpu")  # so that it is restored afterward
    monkeypatch.setattr(devices, "_check_gpu_is_usable", lambda _: None)
    recorded = {}
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: recorded.update(gpu=device.index))
    monkeypatch.setattr("mmengine.dist.init_dist", lambda _, **options: recorded.update(options))
    distributed.set_up_process(launcher, dict(device="cuda", dist_cfg=dict(backend="nccl")))
    assert recorded == dict(gpu=3, backend="nccl", timeout=1800)
    assert os.environ["LOCAL_RANK"] == "3"  # mmengine takes DDP's `device_ids` from it.


@require_torch("2.2")
@pytest.mark.parametrize("family", FAMILIES)
def test_amp_and_tf32_apply_to_training_and_validation(trained, family):
    cfg = mmveca.load_config(trained(family).config, {"work_dir": "run"})
    runner = jobs.build_runner(mmveca.resolve(cfg, jobs.Flags(max_iters=1, amp=True)))
    recorded = set()

    def record_precision(module, _inputs, output):
        recorded.add((module.training, output.dtype, torch.backends.cuda.matmul.allow_tf32))

    runner.backbone.patch_embed.proj.register_forward_hook(record_precision)
    runner.train()
    assert recorded == {(True, torch.bfloat16, True), (False, torch.bfloat16, True)}


@require_torch("2.2")
def test_evaluation_uses_fp32_unless_amp_is_set(trained):
    config, checkpoint, _ = trained("distill")
    test = ["test", config, checkpoint, "--work-dir", "run", "--out"]
    run_command(*test, "fp32.json")
    run_command(*test, "bf16.json", "--amp")
    run_command(*test, "dumped.json", "--cfg-options", "optim_wrapper.type=Bfloat16OptimWrapper")
    assert read_json("dumped.json") == read_json("fp32.json") != read_json("bf16.json")


@requires_cuda_build
@require_torch("2.4")
@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_forward_pass_on_fake_cuda_tensors_does_not_mix_devices(trained, family, training, amp):
    cfg = mmveca.load_config(trained(family).config)
    model = build_model(cfg).train(training).requires_grad_(False)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, original in tensors.items():
                    if original is not None:
                        tensors[name] = torch.empty(
                            original.shape, dtype=original.dtype, device="cuda"
                        )
        images = torch.empty(2, 3, 96, 64, device="cuda")
        torch.set_autocast_enabled("cuda", amp)
        try:
            outputs = get_task(cfg).run_head(model, model.backbone(images), (96, 64))
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert {tensor.device.type for tensor in torch.utils._pytree.tree_leaves(outputs)} == {"cuda"}


def test_classification_batches_are_stacked_in_the_workers(trained):
    for name in ("veca_b_in1k", "distill_veca_b_in1k"):
        loader = mmveca.load_config(name).train_dataloader
        assert (loader.pin_memory, loader.persistent_workers) == (True, True)
    for family in ("cls", "distill"):
        options = {"work_dir": "run", "train_dataloader.num_workers": 1}
        runner = jobs.build_runner(mmveca.load_config(trained(family).config, options))
        batch = next(iter(runner.train_dataloader))["inputs"]
        assert batch.shape[:2] == (2, 3)
        assert batch.is_shared()  # Only a batch that a worker stacked is in shared memory.
