"""Small runs under `randomness.deterministic=True`, for the tests on a CPU and on a GPU."""

from contextlib import contextmanager
from pathlib import Path

import torch
from detectors import write_small_detector_config
from support import GATHERED_OPTIONS, run_command

CASES = {  # a family or a shipped config, and its backbone's options
    "upernet": ("seg", {}),
    "upernet_gathered": ("seg", GATHERED_OPTIONS),
    "mask_rcnn": ("det", {}),
    "mask2former_ade20k": ("mask2former_veca_b_ade20k", {}),
    "mask2former_coco": ("mask2former_veca_b_coco", {}),
}


def write_case_config(small_config, case):
    name, backbone_options = CASES[case]
    if name == "mask2former_veca_b_coco":
        return write_small_detector_config(name)
    overrides = {f"model.backbone.{key}": value for key, value in backbone_options.items()}
    return small_config(name, Path(case), **overrides)


@contextmanager
def restore_nondeterministic_mode():
    """Undo the global switches that mmengine sets for `randomness.deterministic`."""
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.deterministic = False


def train_deterministically(config, work_directory, step_count, *flags):
    """Train and validate, and return the last checkpoint's state dict."""
    command = ["train", config, "--max-iters", step_count, "--work-dir", work_directory, *flags]
    with restore_nondeterministic_mode():
        run_command(*command, "--cfg-options", "randomness.deterministic=True")
    return torch.load(f"{work_directory}/iter_{step_count}.pth", map_location="cpu")["state_dict"]
