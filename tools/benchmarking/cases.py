"""Latency and peak memory of benchmark cases, measured in interleaved rounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from tqdm import tqdm

from benchmarking.catalog import MODEL_SPECS
from benchmarking.models import ModelPool
from mmveca import profiling
from mmveca.errors import OptionError, check_pixel_count, get_max_pixels

# cuDNN's algorithm search, the allocator, the clock and torch.compile need a few calls to settle.
WARM_UP_CALLS = 3
MAX_REPEATED_SECONDS = 0.5
SIZE_DIVISOR = 32


@dataclass
class Case:
    """One model at one image size and core count. The fields are the keys in benchmark.json."""

    model: str
    cores: int | None
    mode: str
    size: int
    batch: int
    seconds: list[float] = field(default_factory=list)  # one value for each round
    peak_mb: float | None = None
    failure: str | None = None

    @property
    def label(self) -> str:
        label = MODEL_SPECS[self.model].label
        if not self.cores:
            return label
        noun = "core token" if self.cores == 1 else "core tokens"
        return f"{label}, {self.cores} {noun}"

    @property
    def median_seconds(self) -> float:
        return median(self.seconds)

    def compute_time_ratio(self, baseline: Case) -> float:
        """Return the median over rounds of this case's time divided by `baseline`'s."""
        rounds = zip(self.seconds, baseline.seconds, strict=True)
        return median(seconds / baseline_seconds for seconds, baseline_seconds in rounds)


def list_cases(
    model_names: Sequence[str],
    core_counts: Sequence[int],
    sizes: Sequence[int],
    mode: str,
    batch_size: int,
) -> list[Case]:
    """Validate the arguments, and return an unmeasured case for each of their combinations."""
    for size in sizes:
        check_pixel_count(f"--sizes {size}", size, size, get_max_pixels())
        if size % SIZE_DIVISOR:
            raise OptionError(f"Each of --sizes must be a multiple of {SIZE_DIVISOR}, not {size}.")
    if mode == "train":
        _check_can_train(model_names, batch_size)

    cases = []
    for size in sizes:
        for name in model_names:
            if not MODEL_SPECS[name].has_core_count:
                cases.append(Case(name, None, mode, size, batch_size))
                continue
            for core_count in sorted(set(core_counts), reverse=True):
                cases.append(Case(name, core_count, mode, size, batch_size))
    return cases


def _check_can_train(model_names: Sequence[str], batch_size: int) -> None:
    for name in model_names:
        spec = MODEL_SPECS[name]
        if spec.runtime != "torch" or spec.interface == "pipeline":
            raise OptionError(f"{name} cannot train. Remove it from --models, or use --mode infer.")
        has_batch_norm = spec.config is not None and name != "mask-rcnn"
        if has_batch_norm and batch_size == 1:
            raise OptionError(
                f"The BatchNorm in {name} cannot train on one image. Add --batch-size 2."
            )


def measure_cases(
    cases: Sequence[Case],
    pool: ModelPool,
    *,
    round_count: int,
    amp: bool = False,
    max_bytes: int | None = None,
) -> None:
    """Fill in the measurements of `cases`. A case that runs out of memory records a failure.

    Every round runs every case, so that drift in the machine's speed affects all alike. An untimed
    first round warms each case up and measures its peak memory.
    """
    with tqdm(total=len(cases) * (round_count + 1), unit="case") as progress_bar:
        for round_index in range(round_count + 1):
            for case in cases:
                progress_bar.set_description(f"{case.model} at {case.size} px")
                if case.failure is None:
                    run_pass = _build_pass(case, pool, amp)
                    _run_round(case, run_pass, pool.device, max_bytes, is_warm_up=round_index == 0)
                progress_bar.update()


def _run_round(
    case: Case,
    run_pass: Callable[[], None],
    device: torch.device,
    max_bytes: int | None,
    *,
    is_warm_up: bool,
) -> None:
    try:
        with profiling.limit_memory(device, max_bytes):
            if is_warm_up:
                _warm_up_case(case, run_pass, device)
            else:
                case.seconds.append(_time_pass(run_pass, device))
    except Exception as error:
        if not profiling.is_out_of_memory(error):
            raise
        case.failure = "out of memory"
        case.seconds = []
        case.peak_mb = None


def _time_pass(run_pass: Callable[[], None], device: torch.device) -> float:
    """Time one pass. A short one is repeated, since it reallocates what the last case freed."""
    seconds = profiling.measure_seconds(run_pass, device)
    if seconds > MAX_REPEATED_SECONDS:
        return seconds
    return profiling.measure_seconds(run_pass, device)


def _warm_up_case(case: Case, run_pass: Callable[[], None], device: torch.device) -> None:
    if device.type != "cpu" or case.model == "compiled":
        for _ in range(WARM_UP_CALLS):
            run_pass()
    peak_bytes = profiling.measure_peak_bytes(run_pass, device)
    # ONNX Runtime allocates from its own arena, which hides the peak.
    if peak_bytes is not None and MODEL_SPECS[case.model].runtime == "torch":
        case.peak_mb = round(peak_bytes / 1e6, 1)


def _build_pass(case: Case, pool: ModelPool, amp: bool) -> Callable[[], None]:
    """Return a function that runs one forward pass of `case`, and in training a backward pass."""
    device = pool.device
    is_training = case.mode == "train"
    model, forward = pool.prepare_model(case.model, case.size, case.cores, is_training)
    images = torch.randn(case.batch, 3, case.size, case.size, device=device)

    def run_pass() -> None:
        try:
            with (
                torch.set_grad_enabled(is_training),
                torch.autocast(device.type, torch.bfloat16, amp),
            ):
                output: Any = forward(images)
            if is_training:
                if isinstance(output, tuple | list):
                    output = output[-1]
                output.float().square().mean().backward()
        finally:
            if is_training:
                model.zero_grad()

    return run_pass
