"""On a real GPU: `make test-gpu`. Without one these fail, and never skip."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from attention_kernels import ERRORS, KERNELS, SHAPES, check_kernels
from convergence import CONVERGENCE_RUNS
from detectors import DETECTOR_NAMES, check_detector
from recorder import read_recorded_steps
from support import (
    FAMILIES,
    MICRO_ARCH,
    REPOSITORY_ROOT,
    call_cli,
    find_free_port,
    record_calls,
    require_torch,
    run_command,
    spawn_process,
    wait_for_process,
    write_random_vit,
    write_segmentation_dataset,
    write_small_config,
)
from torch.testing import assert_close

import mmveca
from mmveca.devices import allow_tf32
from mmveca.engine.termination import Terminated
from mmveca.nn import Form, runtime
from mmveca.nn.stable import fused

pytestmark = pytest.mark.gpu
CUDA = ("--device", "cuda")


@pytest.mark.parametrize("form", [None, Form(fold=True), Form(fold=True, chunk_size=300)], ids=str)
@pytest.mark.parametrize("cores", [8, 64])
def test_cuda_agrees_with_the_cpu_in_fp32_and_bf16_and_never_synchronises(cores, form):
    network = mmveca.VECA("tiny", active_cores=cores).eval()
    images = torch.randn(2, 3, 512, 384)
    with torch.no_grad():
        expected = network(images)[0]
        network = network.cuda()
        images = images.cuda()
        network.form = form
        torch.cuda.set_sync_debug_mode("error")
        try:
            with allow_tf32(False):
                full = network(images)[0]
            with torch.autocast("cuda", torch.bfloat16):
                half = network(images)[0]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_close(full.cpu(), expected, atol=1e-4, rtol=0)
    assert 0 < (half.cpu() - expected).abs().mean() < 0.03


@pytest.mark.parametrize("window", [0, 8])
def test_gathered_cores_agree_with_the_cpu_repeat_exactly_and_never_synchronise(window):
    network = mmveca.VECA("tiny", gathered_cores=True, window=window).eval()
    images = torch.randn(2, 3, 512, 400)
    expected = network(images)[0]
    network = network.cuda()
    images = images.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with allow_tf32(False):
            full = network(images)[0]
            again = network(images)[0]
        with torch.autocast("cuda", torch.bfloat16):
            half = network(images)[0]
        half.square().mean().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(full, again)
    assert torch.cosine_similarity(full.cpu(), expected).mean() > 0.9999
    assert torch.cosine_similarity(half.cpu(), expected).mean() > 0.99
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@require_torch("2.9")
@pytest.mark.parametrize("dtype", ERRORS, ids=str)
@pytest.mark.parametrize("run_kernels", KERNELS)
def test_the_kernels_match_torch_in_fp64(dtype, run_kernels):
    for shape in [*SHAPES, (67, 50, 130, 8, 5), (20, 33, 9, 16, 1)]:
        check_kernels(*shape, dtype, "cuda", run_kernels)


@require_torch("2.9")
@pytest.mark.parametrize("with_cp", [False, True])
@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("is_experimental", [False, True])
def test_a_network_has_the_same_gradients_with_kernels_and_is_deterministic(
    monkeypatch, is_experimental, amp, with_cp
):
    network = mmveca.VECA("small", gathered_cores=True, with_cp=with_cp).cuda().eval()
    images = torch.randn(2, 3, 640, 500, device="cuda")
    calls = []
    results = []
    monkeypatch.setattr(runtime._experimental, "is_enabled", is_experimental)
    function_name = (
        "fused.compute_attention" if is_experimental else "stable.fused.compute_attention"
    )
    record_calls(monkeypatch, f"mmveca.nn.{function_name}", calls)
    for network.fast_forms in (False, True, True):
        with allow_tf32(), torch.autocast("cuda", torch.bfloat16, enabled=amp):
            (output,) = network(images)
            gradient = torch.autograd.grad(output.sin().sum(), network.blocks[0].attn.k_proj.weight)
        results.append((output, *gradient))
        assert bool(calls) == network.fast_forms
    assert torch.equal(results[1][0], results[2][0])
    for plain, actual in zip(*results[:2], strict=True):
        assert torch.cosine_similarity(plain.flatten(), actual.flatten(), dim=0) > 0.99


@require_torch("2.9")
def test_attention_falls_back_to_torch_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmveca.nn.stable.kernels", None)
    monkeypatch.delattr("mmveca.nn.stable.kernels", raising=False)
    monkeypatch.setattr(fused, "_try_compile_kernels", fused._try_compile_kernels.__wrapped__)
    warnings = []
    record_calls(monkeypatch, "mmveca.nn.runtime.warn_once", warnings)
    network = mmveca.VECA("small", gathered_cores=True).cuda().eval()
    images = torch.randn(1, 3, 160, 200, device="cuda")
    with allow_tf32(), torch.no_grad():
        actual = network(images)
        network.fast_forms = False
        assert_close(actual, network(images), atol=0, rtol=0)
    assert warnings


@pytest.mark.parametrize("family", ["seg", "det", "cls"])
def test_a_whole_model_predicts_as_on_the_cpu(trained, small_config, family):
    image = small_config.data["mmseg"] / "images" / "validation" / "0.jpg"
    cpu, gpu = (
        mmveca.Predictor(*trained(family)[:2], device=name, min_score=0)(image)
        for name in ("cpu", "cuda")
    )
    if family == "seg":
        assert (cpu.segmentation == gpu.segmentation).mean() > 0.99
    else:
        assert gpu.scores[0] == pytest.approx(cpu.scores[0], rel=1e-2)


@pytest.mark.parametrize("task", CONVERGENCE_RUNS)
def test_a_tiny_model_converges_in_bf16(task, tmp_path):
    CONVERGENCE_RUNS[task](tmp_path, *CUDA, "--amp").assert_converged()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_resumes_in_bf16(small_config, tmp_path, family):
    config = small_config(family, tmp_path, **{"train_dataloader.num_workers": 1})
    train = ["train", config, *CUDA, "--amp", "--max-iters", 6, "--resume"]

    def build_recorder_options(**fault_options):
        return ["--cfg-options", f"custom_hooks={[dict(type='Recorder', **fault_options)]}"]

    run_command(*train, "--work-dir", "uninterrupted", *build_recorder_options())
    with pytest.raises(Terminated):
        call_cli(*train, *build_recorder_options(terminate_at=3))
    log = run_command(*train, *build_recorder_options())
    assert re.search(r"\(train\) \[4/6\].* memory: \d+", log)
    assert "(val) [" in log
    assert read_recorded_steps("run") == read_recorded_steps("uninterrupted")


@pytest.mark.parametrize("name", DETECTOR_NAMES)
def test_a_documented_detector_has_all_required_ops(name):
    check_detector(name, *CUDA)


def test_fit_plans_for_the_gpu_and_converges():
    data = write_segmentation_dataset(Path("d"), ("train", "val"), (48, 8))
    vit_directory = write_random_vit(Path("vit"))
    predictor = mmveca.fit(
        data, max_iters=150, pretrained=vit_directory, device="cuda", work_dir="w"
    )
    assert mmveca.load_config("w/plan.py").frozen == -1
    assert predictor.scores["mIoU"] > 45


def test_probes_for_several_core_counts_train_together_in_bf16(tmp_path):
    data = write_segmentation_dataset(Path("d"), ("training", "validation"), (4, 2))
    config = write_small_config("linear_veca_b_ade20k", tmp_path, data, probe_cores=[8, 64])
    run_command("train", config, *CUDA, "--amp", "--max-iters", 3)
    assert "active_cores=8 of 64" in run_command("test", config, "run/probe_8.pth", *CUDA)


def test_windows_give_the_same_labels_in_little_memory(trained):
    predictor = mmveca.Predictor(*trained("seg")[:2], device="cuda")
    image = np.random.default_rng(0).integers(0, 256, (64, 16384, 3), np.uint8)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    expected = predictor(image, native=True).segmentation
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    limit = (peak + torch.cuda.memory_reserved()) / 2
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        assert (predictor(image, native=True).segmentation == expected).mean() > 0.999
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_attention_without_cudnn_agrees_and_leaves_the_setting(monkeypatch):
    q = torch.randn(1, 2, 99, 64, device="cuda").bfloat16()
    enabled = torch.backends.cuda
    expected = runtime.attend(q, q, q)
    before = getattr(enabled, "cudnn_sdp_enabled", bool)()
    monkeypatch.setattr(runtime, "_cudnn_planned_shapes", set())
    monkeypatch.setattr(runtime, "MAX_CUDNN_PLANS", 0)
    assert_close(runtime.attend(q, q, q), expected, atol=0.03, rtol=0.03)
    assert getattr(enabled, "cudnn_sdp_enabled", bool)() == before


def test_a_launched_run_uses_nccl(small_config, tmp_path):
    train = [
        REPOSITORY_ROOT / "tools" / "dist_train.sh",
        small_config("seg", tmp_path),
        1,
        "--max-iters",
        2,
    ]
    wait_for_process(spawn_process(*train, "--amp", env={"PORT": find_free_port()}))
    assert torch.load("run/iter_2.pth")["meta"]["iter"] == 2


@require_torch("2.9")
@pytest.mark.parametrize("training", [False, True])
def test_the_compiled_network_agrees_with_the_eager_one(training):
    options = dict(patch_size=4, coord_shift=0, coord_rescale=1)
    network = mmveca.VECA(MICRO_ARCH, **options).cuda().train(training)
    compiled = torch.compile(network, fullgraph=not training)
    for step, size in enumerate([(20, 24), (50, 41), (64, 64)]):
        images = torch.randn(2, 3, *size, device="cuda")
        results = []
        for model in (compiled, network):
            network.budget.step = step
            with allow_tf32(False), torch.set_grad_enabled(training):
                results.append([*model(images)])
                if training:
                    loss = results[-1][0].sin().mean()
                    results[-1] += torch.autograd.grad(loss, network.cores.tokens)
        assert_close(*results, atol=1e-4, rtol=0)
