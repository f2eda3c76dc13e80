"""The checks of `mmveca doctor`. This module must import even if torch or a toolbox does not."""

from __future__ import annotations

import platform
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from itertools import chain

from packaging.version import Version

from mmveca.errors import TOOLBOX_EXTRAS, UserError
from mmveca.version import __version__

STOCK_MMCV = ("mmcv", "mmcv-lite", "mmcv-full")
MMENGINE = ("mmengine", "mmengine-lite", "onedl-mmengine")
TOOLBOX_FORKS = {
    "mmsegmentation": "onedl-mmsegmentation",
    "mmdet": "onedl-mmdetection",
    "mmpretrain": "onedl-mmpretrain",
}
# The distributions in each group install into the same directory.
CONFLICTING_DISTRIBUTIONS = ((*STOCK_MMCV, "onedl-mmcv"), MMENGINE, *TOOLBOX_FORKS.items())
REPORTED_DISTRIBUTIONS = (
    "torch",
    "torchvision",
    *chain.from_iterable(CONFLICTING_DISTRIBUTIONS),
    "numpy",
    "opencv-python",
    "opencv-python-headless",
    "transformers",
    "timm",
    "onnxruntime",
    "openmim",
    "setuptools",
)
REINSTALL_MMCV = "pip uninstall -y mmcv mmcv-lite mmcv-full && pip install mmcv-lite==2.1.0"
FIXES_BY_ERROR = {  # Each key is a regular expression for a third-party error's message.
    r"libGL|libgthread|libglib|libxcb": (
        "This OpenCV build needs display libraries. "
        "pip install --force-reinstall --no-deps opencv-python-headless"
    ),
    r"torchvision": (
        "torchvision is missing or was built for another torch. Install the two together: "
        "pip install --force-reinstall torch torchvision"
    ),
    r"undefined symbol|libcudart|implementation for device": (
        "mmcv was compiled for another torch or device. Use torchvision's ops instead: "
        f"{REINSTALL_MMCV}"
    ),
    r"'ftfy'|'regex'": "mmseg has two undeclared dependencies. pip install ftfy regex",
    r"MMCV==": f"The toolboxes support only mmcv 2.0 and 2.1. {REINSTALL_MMCV}",
    r"[Nn]um[Pp]y": "A package was built for NumPy 1. pip install 'numpy<2' 'opencv-python<4.11'",
}
DEFAULT_FIX = (
    'Install the tested versions in a new environment: pip install -c constraints.txt ".[all]"'
)


def get_installed_versions() -> dict[str, str]:
    """Return the versions of Python, mmveca and the installed `REPORTED_DISTRIBUTIONS`."""
    versions = {"python": platform.python_version(), "mmveca": __version__}
    for name in REPORTED_DISTRIBUTIONS:
        distribution = next(iter(metadata.distributions(name=name)), None)
        if distribution is not None:
            versions[name] = distribution.version
    return versions


def find_version_conflicts(versions: Mapping[str, str]) -> list[str]:
    """Return a message with a fix for each known conflict among the installed `versions`."""
    constrained_names = versions.keys() & {*STOCK_MMCV, *MMENGINE, "torch", "numpy"}
    releases = {name: Version(versions[name]).release[:2] for name in constrained_names}
    conflicts = []
    for group in CONFLICTING_DISTRIBUTIONS:
        installed = [name for name in group if name in versions]
        if len(installed) > 1:
            conflicts.append(
                f"{' and '.join(installed)} overwrite each other's files. Run `pip uninstall -y "
                f"{' '.join(installed)}`, then install only one."
            )

    has_stock_toolbox = any(name in versions for name in TOOLBOX_FORKS)
    has_fork = any(name in versions for name in TOOLBOX_FORKS.values())
    supports_mmcv_2_2 = has_fork and not has_stock_toolbox
    for name in STOCK_MMCV:
        if name not in releases:
            continue
        if releases[name] < (2, 0) or (releases[name] >= (2, 2) and not supports_mmcv_2_2):
            conflicts.append(
                f"mmseg and mmdet reject {name} {versions[name]}. {REINSTALL_MMCV} (or, for "
                "compiled ops, mim install mmcv==2.1.0)"
            )

    for name in MMENGINE:
        if name in releases and releases[name] != (0, 10):
            conflicts.append(f"mmveca needs {name} 0.10. pip install '{name}>=0.10.7,<0.11'")
    if "torch" in releases:
        if releases["torch"] < (2, 1):
            conflicts.append("mmveca needs torch 2.1 or later. pip install -U torch torchvision")
        if releases["torch"] < (2, 3) and releases.get("numpy", ()) >= (2, 0):
            conflicts.append(f"torch {versions['torch']} cannot use NumPy 2. pip install 'numpy<2'")
    if "openmim" in versions and find_spec("pkg_resources") is None:
        conflicts.append("mim needs pkg_resources. pip install 'setuptools>=77,<81'")
    return conflicts


def suggest_fix(error: Exception) -> str:
    """Return the fix for the error that a check raised."""
    if isinstance(error, UserError):
        return str(error)
    for pattern, fix in FIXES_BY_ERROR.items():
        if re.search(pattern, str(error)):
            return fix
    return DEFAULT_FIX


def build_checks(device_name: str | None) -> dict[str, Callable[[], str]]:
    """Return the checks by name. Each returns a description of its success, or raises."""
    checks: dict[str, Callable[[], str]] = {"forward pass": partial(_check_forward, device_name)}
    if find_spec("mmcv"):
        checks["NMS"] = partial(_check_nms, device_name)
        checks["RoIAlign"] = partial(_check_roi_align, device_name)
    for toolbox in TOOLBOX_EXTRAS:
        checks[toolbox] = partial(_check_toolbox, toolbox)
    return checks


def _check_forward(device_name: str | None) -> str:
    import torch

    from mmveca.devices import choose_device
    from mmveca.nn import VECANetwork

    device = choose_device(device_name)
    network = VECANetwork("tiny").eval()
    images = torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        expected = network(images)[0]
        actual = network.to(device)(images.to(device))[0].cpu()
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=0)  # A GPU may use TF32.
    return f"VECA-tiny on {device}"


def _check_nms(device_name: str | None) -> str:
    import torch
    from mmcv.ops import nms

    from mmveca.devices import choose_device

    corners = [[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]]
    boxes = torch.tensor(corners, device=choose_device(device_name))
    _, kept_indices = nms(boxes, boxes.new_tensor([0.8, 0.9, 0.7]), 0.5)
    torch.testing.assert_close(kept_indices.tolist(), [1, 2])
    return _describe_ops()


def _check_roi_align(device_name: str | None) -> str:
    import torch
    from mmcv.ops import roi_align

    from mmveca.devices import choose_device

    device = choose_device(device_name)
    features = torch.arange(16.0, device=device).view(1, 1, 4, 4).requires_grad_()
    mean = roi_align(features, features.new_tensor([[0, 0, 0, 4, 4]]), 1)
    (gradient,) = torch.autograd.grad(mean.sum(), features)
    torch.testing.assert_close([mean.item(), gradient.sum().item()], [7.5, 1.0])
    return _describe_ops()


def _describe_ops() -> str:
    from mmveca.compat.for_mmcv import uses_fallback_ops

    if uses_fallback_ops():
        return "torchvision's kernel, as a fallback"
    return "mmcv's compiled op"


def _check_toolbox(toolbox: str) -> str:
    if find_spec(toolbox) is None:
        return f'not installed (optional: pip install ".[{TOOLBOX_EXTRAS[toolbox]}]")'
    import_module(f"{toolbox}.models")
    import_module(f"{toolbox}.datasets")
    return "models and datasets import"
