"""Helpers for reports: Markdown tables, plots, and the hardware and commit of a measurement."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tabulate import tabulate

from mmveca.errors import import_optional
from mmveca.files import write_atomically
from mmveca.paths import StrPath, get_resource_root

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def escape_markdown(value: object) -> str:
    """Return `value` as one line of text that Markdown renders literally."""
    text = " ".join(str(value).split())
    return re.sub(r"([\\`*\[\]<>|&]|(?<!\w)_|_(?!\w))", r"\\\1", text)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table whose columns also align in a terminal."""
    escaped_header = list(map(escape_markdown, header))
    escaped_rows = [list(map(escape_markdown, row)) for row in rows]
    return tabulate(escaped_rows, escaped_header, tablefmt="github", disable_numparse=True)


def write_text(path: StrPath, text: str) -> None:
    """Write `text` atomically as UTF-8, with one final newline."""
    with write_atomically(path) as partial_path:
        partial_path.write_text(text.rstrip("\n") + "\n", "utf-8", errors="backslashreplace")


def create_figure(width: float, height: float) -> Figure:
    """Create a figure of this size in inches, without a display or pyplot's global state."""
    import_optional("matplotlib", "Plotting", extra="benchmark")
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=120, layout="constrained")


def style_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    """Label `axes`, and apply the style that all plots share."""
    axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def save_figure(figure: Figure, path: StrPath) -> None:
    """Save `figure` atomically, in the format of `path`'s suffix."""
    with write_atomically(path) as partial_path:
        figure.savefig(partial_path, format=Path(path).suffix[1:])


def describe_hardware(device: torch.device) -> str:
    """Return the GPU's name, or the CPU's name and the number of threads in use."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_get_cpu_name()}, {torch.get_num_threads()} of {os.cpu_count()} threads"


def _get_cpu_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        match = re.search(r"model name\s*: (.+)", cpuinfo_path.read_text())
        if match:
            return match[1]
    return platform.processor() or platform.machine()


def get_git_commit() -> str | None:
    """Return mmveca's git commit, or None if it does not run from a checkout."""
    root = get_resource_root()
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
