"""A task that is registered outside the package: docs/examples/brightness.py."""

import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import MICRO_ARCH, REPOSITORY_ROOT, read_json, run_command

from mmveca.tasks import TASKS


@pytest.fixture
def importable_example(monkeypatch):
    """Put the example on `sys.path`, and unregister its task afterward."""
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "docs" / "examples")
    original_tasks = list(TASKS)
    yield
    TASKS[:] = original_tasks
    del sys.modules["brightness"]


def test_custom_task_works_with_train_infer_and_sweep(importable_example, small_config, tmp_path):
    overrides = {
        "custom_imports.imports": ["mmveca", "brightness"],
        "model": dict(
            _delete_=True, type="BrightnessModel", backbone=dict(type="VECA", arch=MICRO_ARCH)
        ),
        "val_evaluator": dict(_delete_=True, type="BrightnessError"),
        "test_evaluator": dict(_delete_=True, type="BrightnessError"),
    }
    config = small_config("cls", tmp_path, **overrides)
    run_command("train", config, "--max-iters", 3)
    checkpoint = "run/iter_3.pth"

    image_directory = small_config.data["mmpretrain"] / "val" / "ant"
    run_command("infer", config, checkpoint, image_directory, "--out-dir", "out")
    (result,) = read_json("out/results.json")["results"]
    assert np.isfinite(result["brightness"])
    assert Image.open(Path("out", result["overlay"])).size == (64, 48)

    run_command("sweep", config, checkpoint, "--cores", 8, 16, 64, "--max-latency", 1e9)
    sweep = read_json("run/sweep.json")
    errors = {point["cores"]: point["score"] for point in sweep["points"]}
    assert sweep["metric"] == "brightness/error"
    assert sweep["chosen"] == min(errors, key=errors.get) != max(errors, key=errors.get)
