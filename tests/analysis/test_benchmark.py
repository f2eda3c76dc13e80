"""`tools/benchmark.py --models`. No test here compares times."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from support import (
    one_stack,
    read_json,
    record_calls,
    require_packages,
    run_command,
    run_failing_command,
)

from benchmarking import models
from benchmarking.catalog import MODEL_SPECS
from mmveca import profiling
from mmveca.analysis.cost import count_multiply_adds
from mmveca.nn import Arch

require_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SMALL_FLAGS = ["--arch", "tiny", "--sizes", 64, "--cores", 8, "--rounds", 1]
SMALL_HEAD_OPTIONS = {
    "upernet": {"model.decode_head.channels": 8},
    "head-stock": {"model.decode_head.channels": 8},
    "mask-rcnn": {
        "model.test_cfg.rpn.max_per_img": 4,
        "model.test_cfg.rcnn.max_per_img": 2,
        "model.roi_head.bbox_head.fc_out_channels": 8,
    },
}


@pytest.fixture
def small_heads(monkeypatch):
    for name, options in SMALL_HEAD_OPTIONS.items():
        spec = MODEL_SPECS[name]
        monkeypatch.setitem(MODEL_SPECS, name, replace(spec, options={**spec.options, **options}))


@one_stack
@pytest.mark.parametrize("mode", ["infer", "train"])
def test_benchmark_writes_a_table_a_json_file_and_a_plot(small_heads, mode):
    names = ["veca", "obvious", "gathered", "upernet", "head-stock", "light"]
    if mode == "infer":
        names.append("mask-rcnn")
    flags = [*SMALL_FLAGS, "--batch-size", 2, "--mode", mode, "--out-dir", "out"]
    run_command("benchmark", "--models", *names, *flags)
    (run,) = read_json("out/benchmark.json")["runs"]
    assert [row["model"] for row in run["rows"]] == names
    assert all(len(row["seconds"]) == 1 for row in run["rows"])
    assert "UperNet on VECA, 8 core tokens" in Path("out/benchmark.md").read_text()
    assert Path("out/benchmark.png").stat().st_size > 10_000


@one_stack
@require_packages("timm")
@pytest.mark.parametrize("interface", ["pipeline", "timm"])
def test_only_the_patched_model_of_each_library_gathers(monkeypatch, interface):
    calls = []
    record_calls(monkeypatch, "mmveca.nn.dispatch.compute_attention", calls)
    names = [interface, f"{interface}-default", f"{interface}-dense"]
    run_command("benchmark", "--models", *names, *SMALL_FLAGS, "--out-dir", "out")
    (run,) = read_json("out/benchmark.json")["runs"]
    assert [row["model"] for row in run["rows"]] == names
    # One model ran in the warm-up, and once or twice in the timed round.
    assert len(calls) / Arch.parse("tiny").num_layers in (2, 3)


@one_stack
@require_linux
def test_out_of_memory_is_recorded_and_the_other_cases_continue(monkeypatch):
    class OversizedModel(torch.nn.Module):
        def forward(self, images):
            return torch.empty(2 * 10**9, dtype=torch.uint8)

    monkeypatch.setattr(models, "build_baseline", lambda *_: OversizedModel())
    flags = [*SMALL_FLAGS, "--memory-limit", 0.5, "--device", "cpu"]
    output = run_command("benchmark", "--models", "vitdet", "veca", *flags)
    baseline_row, veca_row = read_json("work_dirs/benchmark/benchmark.json")["runs"][0]["rows"]
    assert baseline_row["failure"] == "out of memory"
    assert "out of memory" in output
    assert veca_row["failure"] is None
    assert len(veca_row["seconds"]) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sizes", 48], "multiple of 32, not 48"),
        (["--models", "onnx", "--mode", "train"], "onnx cannot train"),
        (["--models", "light", "--mode", "train"], "--batch-size 2"),
        (["--cuda-graphs", "--device", "cpu"], "--cuda-graphs needs a CUDA device"),
    ],
)
def test_impossible_case_is_rejected_before_any_measurement(flags, message):
    assert message in run_failing_command("benchmark", *flags)


@require_packages("timm")
@pytest.mark.parametrize("name", ["deit", "dinov3", "swin", "vitdet", "maxvit"])
def test_baseline_has_the_size_of_a_base_model(monkeypatch, name):
    # Swin reads its drop path rates back from a tensor, which the meta device cannot do.
    monkeypatch.setattr(torch, "linspace", partial(torch.linspace, device="cpu"))
    with torch.device("meta") as device:
        model, forward = models.ModelPool("base", device, 64).prepare_model(name, 512, None, False)
    assert 80e6 < sum(parameter.numel() for parameter in model.parameters()) < 125e6
    assert count_multiply_adds(lambda: forward(torch.empty(1, 3, 512, 512, device="meta"))) > 80e9


@require_linux
def test_peak_memory_includes_a_temporary_allocation():
    device = torch.device("cpu")
    peak_bytes = profiling.measure_peak_bytes(lambda: torch.ones(25_000_000).sum(), device)
    assert 90e6 < peak_bytes < 120e6
