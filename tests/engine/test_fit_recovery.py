"""`fit` recovers from a damaged cache, a signal and divergence, and preserves the random state."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from fit_support import edit_plan, override_cpu_defaults
from support import (
    MICRO_ARCH,
    build_perturbed_network,
    call_cli,
    draw_sample,
    one_stack,
    run_command,
    save_image,
)

import mmveca
from mmveca.engine.loops import ResumableIterLoop
from mmveca.engine.termination import Terminated
from mmveca.fitting.feature_cache import FeatureCache

FIT_COMMAND = ["fit", "data", "--work-dir", "w", "--pretrained", "micro.pth", "--max-iters", 2]
DAMAGES = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed body": lambda content: content[:128] + bytes(64) + content[192:],
    "zeroed": lambda content: bytes(len(content)),
    "release 0.4": lambda content: content[:-24],
}


@pytest.fixture(autouse=True)
def small_inputs(monkeypatch):
    override_cpu_defaults(monkeypatch, crop=32, batch=2)
    torch.save(
        build_perturbed_network(MICRO_ARCH, patch_size=16, max_cores=8).state_dict(), "micro.pth"
    )
    for index in range(3):
        for image, directory in zip(draw_sample(index), ("images", "masks"), strict=True):
            save_image(image, Path("data", directory, f"{index}.png"))


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_cache_file_is_a_cache_miss(damage):
    path = Path("features/0123456789abcdef/0_0.npy")
    expected = np.ones((4, 4, 8), np.float16)
    FeatureCache(Path("features")).write(path, expected)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    cache = FeatureCache(Path("features"))
    assert cache.read(path) is None
    cache.write(path, expected)
    assert np.array_equal(cache.read(path), expected)
    assert cache.byte_count == path.stat().st_size
    assert os.listdir(path.parent) == [path.name]


@one_stack
def test_terminated_fit_resumes_with_the_same_command_and_rebuilds_damaged_features(monkeypatch):
    def stop_during_step(loop, *arguments, run_iter=ResumableIterLoop.run_iter):
        os.kill(os.getpid(), signal.SIGTERM)
        run_iter(loop, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ResumableIterLoop, "run_iter", stop_during_step)
        with pytest.raises(Terminated):
            run_command(*FIT_COMMAND)
    log = next(Path("w").glob("*/*.log")).read_text()
    assert "run the same command again" in log
    assert "--resume" not in log
    expected = {path: path.read_bytes() for path in Path("w/features").glob("*/*")}
    for path, damage in zip(expected, ("truncated", "zeroed body"), strict=True):
        path.write_bytes(DAMAGES[damage](expected[path]))
    assert "at step 1 of 2" in run_command(*FIT_COMMAND)
    assert {path: path.read_bytes() for path in expected} == expected


@one_stack
def test_diverged_fit_advises_editing_the_plan():
    run_command(*FIT_COMMAND, "--plan-only")
    edit_plan("rate = 0.002", "rate = 1e30")
    message = call_cli(*FIT_COMMAND).err
    assert "Lower `rate`" in message
    assert "--resume" not in message
    edit_plan("rate = 1e30", "rate = 0.002")
    assert "[2/2]" in run_command(*FIT_COMMAND)


def test_python_api_preserves_the_random_state_and_has_no_unused_lr_multiplier():
    def draw_numbers(action):
        random.seed(7)
        np.random.seed(7)
        torch.manual_seed(7)
        action()
        return random.random(), np.random.random(), torch.rand(1).item()

    actual = draw_numbers(lambda: mmveca.fit("data", work_dir="w", max_iters=1, pretrained="none"))
    assert actual == draw_numbers(lambda: None)
    assert "match no parameter" not in next(Path("w").glob("*/*.log")).read_text()
