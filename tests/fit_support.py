"""Helpers for the tests that run `mmveca fit`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import MICRO_ARCH, build_perturbed_network, run_command, save_image

import mmveca
from mmveca.engine import jobs
from mmveca.fitting import defaults, job

PLAN_PATH = Path("w/plan.py")


def override_cpu_defaults(monkeypatch, **changes):
    """Replace fields of the defaults that `fit` uses on a CPU, such as `crop` and `batch`."""
    monkeypatch.setattr(defaults, "CPU_DEFAULTS", defaults.CPU_DEFAULTS._replace(**changes))


def save_blank_figure(_figure, file, **_options):
    Image.new("RGB", (1, 1)).save(file, "PNG")


@pytest.fixture(autouse=True)
def small_fit(monkeypatch, request):
    """Make `fit` cheap, and write the backbone `micro.pth`. Import it to apply it to a module."""
    override_cpu_defaults(monkeypatch, crop=64, batch=4, pretrained="vit")
    monkeypatch.setattr(job, "has_native_bf16", lambda _: False)
    if not request.node.get_closest_marker("renders_plots"):  # It takes as long as a short fit.
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", save_blank_figure)
    torch.save(build_perturbed_network(MICRO_ARCH, patch_size=16).state_dict(), "micro.pth")


def run_fit(*flags, root="d"):
    """Run `fit` from `micro.pth` in the work directory `w`, and return its output."""
    return run_command("fit", root, "--work-dir", "w", "--pretrained", "micro.pth", *flags)


def write_short_plan(*flags, root="d"):
    return run_fit("--max-iters", 2, "--plan-only", *flags, root=root)


def load_plan(options=None):
    return mmveca.load_config(PLAN_PATH, options)


def build_plan_runner(options=None):
    return jobs.build_runner(load_plan(options))


def edit_plan(old_text, new_text):
    text = PLAN_PATH.read_text()
    assert old_text in text
    PLAN_PATH.write_text(text.replace(old_text, new_text))


def write_spot_dataset(root="d", count=10):
    """Write noise images of 128 px with a faint spot on 1% of the pixels, and masks of 0 and 255.

    Each two consecutive images share the prefix of their names, as in `p0_0` and `p0_1`.
    """
    rng = np.random.default_rng(0)
    for index in range(count):
        mask = np.zeros((128, 128), np.uint8)
        top, left = rng.integers(0, 128 - 13, 2)
        mask[top : top + 13, left : left + 13] = 255
        image = rng.integers(80, 160, (128, 128, 3)) + (mask > 0)[..., None] * [40, 0, -20]
        file_name = f"p{index // 2}_{index}.png"
        save_image(image.astype(np.uint8), Path(root, "images", file_name))
        save_image(mask, Path(root, "masks", file_name))
    return Path(root)


def write_street_dataset(root="d", count=10, size=(64, 96), pole_width=2):
    """Write images with one class in each half, and a vertical pole of a third class."""
    for index in range(count):
        mask = np.zeros(size, np.uint8)
        mask[size[0] // 2 :] = 1
        mask[:, 20 + index : 20 + index + pole_width] = 2
        noise = np.random.default_rng(index).integers(0, 50, (*size, 3), np.uint8)
        save_image(100 * mask[..., None] + noise, Path(root, "images", f"{index}.png"))
        save_image(mask, Path(root, "masks", f"{index}.png"))
