"""Reading, writing and updating `plan.py`, which holds a run's settings with their reasons.

`mmveca.config.plans` expands the settings into an mmengine config.
"""

from __future__ import annotations

import ast
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from mmveca.config.loading import read_config
from mmveca.config_tree import Options
from mmveca.errors import OptionError
from mmveca.files import write_atomically

HEADER = "# Written by `mmveca fit`. Edit any value, then run fit again, or train on this file."
MAX_LINE_LENGTH = 100
CHECKPOINT_COUNT = 5
DRAFT_STEPS = 100


class Choice(NamedTuple):
    """The value of one plan key, and the reason that is written beside it."""

    value: Any
    reason: str


Plan = dict[str, Choice]


def write_plan(plan: Plan, path: Path) -> None:
    """Write `plan` as literal assignments, with each reason as a comment."""
    lines = [HEADER, ""]
    for key, choice in plan.items():
        assignment = _format_assignment(key, choice.value)
        comment = _format_comment(choice.reason)
        line = f"{assignment}  {comment}"
        if len(line) <= MAX_LINE_LENGTH:
            lines.append(line)
        else:
            lines += [comment, assignment]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("\n".join(lines) + "\n", "utf-8")


def update_plan(path: Path, key: str, choice: Choice) -> None:
    """Replace the assignment to `key` in the plan at `path`, and preserve all other lines."""
    assignment = _find_assignments(path).get(key)
    if assignment is None:
        raise OptionError(f"{path} has no line `{key} = ...`. Add `{key} = {choice.value!r}`.")
    lines = path.read_text("utf-8-sig").split("\n")
    new_line = f"{_format_assignment(key, choice.value)}  {_format_comment(choice.reason)}"
    lines[assignment.lineno - 1 : assignment.end_lineno] = [new_line]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("\n".join(lines), "utf-8")


def read_plan(path: Path) -> Options:
    """Return the config of the plan at `path`, or an empty dict if there is no plan.

    A file that does not assign `asked` is a user's script of the same name, and is not executed.
    """
    if not path.is_file() or not re.search(rb"(?m)^asked\s*=", path.read_bytes()):
        return {}
    if "asked" not in _find_assignments(path):  # The match was inside a string.
        return {}
    return read_config(path)


@contextmanager
def open_draft_config(plan: Plan, device: str | None) -> Iterator[Config]:
    """Yield the config of an unfinished `plan`, for a silent run in a temporary directory."""
    values = {key: choice.value for key, choice in plan.items()}
    values["steps"] = DRAFT_STEPS
    with tempfile.TemporaryDirectory() as work_dir:
        cfg = read_run_config(Config(values), Path(work_dir), device)
        cfg.merge_from_dict(dict(check_data=False, log_level="ERROR"))
        yield cfg


def read_run_config(plan: Path | Config, work_dir: Path, device: str | None) -> Config:
    """Return the config of `plan` for a run in `work_dir` on `device`."""
    overrides = {"work_dir": str(work_dir)}
    if device:
        overrides["env_cfg.device"] = device
    return read_config(plan, overrides)


def _find_assignments(path: Path) -> dict[str, ast.Assign]:
    """Return the last top-level assignment to each variable, without executing the file."""
    try:
        module = ast.parse(path.read_bytes(), filename=path.name)
    except (SyntaxError, ValueError) as error:
        raise OptionError(
            f"{path} could not be read as a plan: {error}. Correct it, or move it away."
        ) from None
    assignments = {}
    for statement in module.body:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            assignments[statement.targets[0].id] = statement
    return assignments


def _format_assignment(key: str, value: object) -> str:
    # mmengine substitutes templates such as {{ fileDirname }}, even inside a string.
    return f"{key} = {value!r}".replace("{{", "{\\x7b")


def _format_comment(reason: str) -> str:
    # A reason can contain a file name, so mask line breaks, braces and non-ASCII characters.
    return "# " + re.sub(r"[^ -z]", "?", reason)
