"""The compiled and graph-replayed paths on a real GPU, against the plain ones."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import recorder  # noqa: F401
import torch
from kernel_loss import LOSS_SHAPES, check_loss_kernel
from mmengine.hooks import Hook
from support import (
    REPOSITORY_ROOT,
    WITHOUT_RANDOMNESS,
    call_cli,
    find_free_port,
    require_torch,
    run_command,
    spawn_process,
    wait_for_process,
)
from torch.testing import assert_close

import mmveca
from mmveca.config.flags import Flags
from mmveca.config.loading import read_config
from mmveca.engine import jobs
from mmveca.engine.termination import Terminated
from mmveca.nn import VECANetwork

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("experimental"), require_torch("2.9")]
ARCH = dict(embed_dims=64, num_layers=2, num_heads=1)


@pytest.fixture
def write_config(small_config, tmp_path):
    """Return a function that writes a UperNet whose heads have the kernels' 64 channels."""

    def write(**options):
        sizes = {
            "model.backbone.arch": ARCH,
            "model.neck.embed_dim": 64,
            "model.decode_head.in_channels": [64] * 4,
            "model.auxiliary_head.in_channels": 64,
        }
        return small_config("seg", tmp_path, **sizes, **WITHOUT_RANDOMNESS, **options)

    return write


class RecordLosses(Hook):
    """Also makes any synchronisation from step 6 to step 9 an error."""

    def __init__(self):
        self.losses = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses.append(outputs["loss"])
        torch.cuda.set_sync_debug_mode("error" if 4 <= runner.iter < 8 else "default")


def train(config, work_dir, flags, **options):
    options = {"default_hooks.logger.interval": 50, "train_cfg.max_iters": 12, **options}
    cfg = read_config(config, dict(options, work_dir=work_dir))
    cfg.param_scheduler = None
    hook = RecordLosses()
    try:
        runner = jobs.train(cfg, flags, [hook])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return torch.stack(hook.losses), runner.model, Path(runner.logger.log_file).read_text()


@pytest.mark.parametrize("shape", [*LOSS_SHAPES, (33, 20, 4, 150, False), (9, 7, 16, 150, True)])
def test_the_loss_kernel_equals_its_definition(shape):
    check_loss_kernel(*shape, "cuda")


@pytest.mark.parametrize(
    ("is_gathered", "accumulation", "is_compiled"),
    [(False, 1, False), (True, 3, False), (True, 1, True), (False, 1, True)],
)
def test_graphs_train_as_the_plain_path_and_neither_synchronises(
    write_config, is_gathered, accumulation, is_compiled
):
    config = write_config(
        **{
            "model.backbone.gathered_cores": is_gathered,
            "optim_wrapper.accumulative_counts": accumulation,
            "optim_wrapper.optimizer": dict(_delete_=True, type="SGD", lr=0.05),
            "optim_wrapper.clip_grad": dict(max_norm=5),
            "train_dataloader.num_workers": 1,
        }
    )
    expected_losses, expected_model, _ = train(config, "plain", Flags(compile=False))
    losses, model, log = train(config, "fast", Flags(compile=is_compiled), cuda_graphs=True)
    assert f"replays {5 if is_gathered else 8} CUDA graph(s)" in log
    assert ("Compiling 5 part(s)" in log) == is_compiled
    assert "Compiling failed" not in log
    assert expected_losses[-1] < 0.98 * expected_losses[0]
    assert_close(losses, expected_losses, atol=0, rtol=0.01)
    for name in ("conv_seg.weight", "fpn_bottleneck.bn.num_batches_tracked"):
        actual, expected = (part.decode_head.state_dict()[name] for part in (model, expected_model))
        assert_close(actual, expected, atol=0.02 * float(expected.abs().max()), rtol=0)


def test_a_run_with_graphs_validates_stops_and_resumes_without_them(write_config):
    arguments = ["train", write_config(), "--amp", "--max-iters", 12, "--resume", "--cfg-options"]
    stop = "custom_hooks=[{'type': 'Recorder', 'terminate_at': 10}]"
    with pytest.raises(Terminated):
        call_cli(*arguments, stop, "cuda_graphs=True", "train_cfg.val_interval=5")
    assert "at step 10 of 12" in run_command(*arguments, "cuda_graphs=False")


def test_graphs_are_disabled_under_ddp(write_config):
    command = [
        REPOSITORY_ROOT / "tools" / "dist_train.sh",
        write_config(),
        1,
        "--max-iters",
        4,
        "--amp",
    ]
    process = spawn_process(
        *command, "--cfg-options", "cuda_graphs=True", env={"PORT": find_free_port()}
    )
    assert "without CUDA graphs: distributed training" in wait_for_process(process)


@pytest.mark.parametrize("is_gathered", [False, True])
@torch.no_grad()
def test_a_backbone_replays_and_follows_each_change(is_gathered):
    network = VECANetwork(ARCH, gathered_cores=is_gathered, cuda_graphs=True).cuda().eval()

    def check_outputs(*size):
        reference = copy.deepcopy(network)
        reference.graphs = None
        batches = [torch.randn(1, 3, *size, device="cuda") for _ in range(5)]
        with torch.autocast("cuda", torch.bfloat16):
            outputs = [network(images) for images in batches]
            assert_close(outputs, [reference(images) for images in batches], atol=0, rtol=0)

    check_outputs(160, 200)
    check_outputs(64, 64)
    network.active_cores = 8
    check_outputs(160, 200)
    network.blocks[0].fc1.weight.mul_(2)
    check_outputs(160, 200)
    assert len(network.graphs) == 3
    network.blocks[0].fc1.weight.data = 3 * network.blocks[0].fc1.weight
    check_outputs(160, 200)
    assert len(network.graphs) == 1
    network.blocks[0].fc1.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    check_outputs(160, 200)
    assert len(network.graphs) == 0


def test_a_predictor_replays_a_graph_and_gives_the_same_labels(trained):
    predictor = mmveca.Predictor(*trained("seg")[:2], device="cuda")
    image = np.random.default_rng(0).integers(0, 256, (64, 150, 3), np.uint8)
    expected = predictor(image, probabilities=True).probabilities
    for _ in range(3):
        predictor(image[::-1].copy())
    assert len(predictor.model.window_graphs) == 1
    assert_close(predictor(image, probabilities=True).probabilities, expected)


def test_batched_validation_scores_as_the_cpu_does(trained):
    scores = []
    for device in ("cpu", "cuda"):
        options = ["--device", device, "--out", "scores.json", "--work-dir", device]
        run_command("test", *trained("seg")[:2], *options, "--cfg-options", "env_cfg.tf32=False")
        scores.append(json.loads(Path("scores.json").read_bytes()))
    assert scores[1] == pytest.approx(scores[0], abs=0.02)
