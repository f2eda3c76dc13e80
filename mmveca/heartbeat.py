"""A status line on stderr that shows what a command is doing whenever it has been silent.

The command's entry point calls `run_heartbeat`. Any other code names a long stage with
`announce_stage`, which prints nothing by itself.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from time import monotonic
from typing import Any, TextIO

from mmveca.errors import OptionError

INTERVAL_VARIABLE = "MMVECA_HEARTBEAT_SECONDS"  # 0 disables the heartbeat
DEFAULT_INTERVAL_SECONDS = 8
RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
ERASE_LINE = "\r\x1b[K"


@dataclass(eq=False)
class Stage:
    description: str | None  # None suspends the heartbeat
    start_time: float


_stages: list[Stage] = []  # the innermost one is last


@contextmanager
def announce_stage(description: str | None) -> Iterator[None]:
    """Name the current stage, such as "Exporting to ONNX". It also works as a decorator."""
    stage = Stage(description, monotonic())
    _stages.append(stage)
    try:
        yield
    finally:
        _stages.remove(stage)


def update_stage(description: str) -> None:
    """Change the current stage's description to show progress, and keep its start time."""
    if _stages:
        _stages[-1].description = description


def suspend_heartbeat() -> AbstractContextManager[None]:
    """Print no status line within the block, as when a subprocess writes to the same terminal."""
    return announce_stage(None)


class Heartbeat:
    """Prints the current stage and its duration after `interval` seconds without output.

    On a terminal, the next output erases the status line, so it does not fill the scrollback.
    """

    def __init__(self, stream: TextIO, interval: float) -> None:
        self.stream = stream
        self.interval = interval
        self._last_output_time = monotonic()
        self._is_at_line_start = True
        self._needs_erasing = False

    @property
    def remaining_seconds(self) -> float:
        """The time until the next status line is due."""
        return self._last_output_time + self.interval - monotonic()

    def record_output(self, text: str) -> None:
        """Restart the interval, because `text` is about to be written to stdout or stderr."""
        self.erase_status()
        self._last_output_time = monotonic()
        self._is_at_line_start = text.endswith("\n")

    def erase_status(self) -> None:
        if self._needs_erasing:
            self._needs_erasing = False
            self._write(ERASE_LINE)

    def print_status_if_due(self) -> None:
        if self.remaining_seconds > 0:
            return
        self._last_output_time = monotonic()
        stage = _stages[-1]
        if stage.description is None:
            return
        status = f"{stage.description} ({monotonic() - stage.start_time:.0f} s)"
        self.erase_status()
        if not self._is_at_line_start:  # a progress bar, for example
            self._write("\n")
            self._is_at_line_start = True
        if self.stream.isatty():
            self._write(status)
            self._needs_erasing = True
        else:
            self._write(status + "\n")

    def run_until(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(self.remaining_seconds):
            self.print_status_if_due()

    def _write(self, text: str) -> None:
        self.stream.write(text)
        self.stream.flush()


class _MonitoredStream:
    """A proxy for stdout or stderr that reports every write to a `Heartbeat`."""

    def __init__(self, stream: TextIO, heartbeat: Heartbeat) -> None:
        self._stream = stream
        self._heartbeat = heartbeat

    def write(self, text: str) -> int:
        if text:
            self._heartbeat.record_output(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def run_heartbeat(description: str) -> Iterator[None]:
    """Run the heartbeat's thread within the block, with `description` as the outermost stage.

    Only rank 0 prints. A nested call adds its stage to the heartbeat that is already running.
    """
    interval = _get_interval()
    is_nested = bool(_stages)
    with announce_stage(description):
        if is_nested or interval == 0 or _get_rank() != "0":
            yield
            return
        heartbeat = Heartbeat(sys.stderr, interval)
        stdout: Any = _MonitoredStream(sys.stdout, heartbeat)
        stderr: Any = _MonitoredStream(sys.stderr, heartbeat)
        stop_event = threading.Event()
        thread = threading.Thread(
            target=heartbeat.run_until, args=(stop_event,), name="heartbeat", daemon=True
        )
        thread.start()
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                yield
        finally:
            stop_event.set()
            thread.join()
            heartbeat.erase_status()


def _get_interval() -> float:
    text = os.environ.get(INTERVAL_VARIABLE, str(DEFAULT_INTERVAL_SECONDS))
    if not text.replace(".", "", 1).isdecimal():
        raise OptionError(
            f"{INTERVAL_VARIABLE} must be a number of seconds, not {text!r}. Set it to 0 to "
            "disable the status line."
        )
    return float(text)


def _get_rank() -> str:
    """Return the rank that a launcher assigned. The process group may not exist yet."""
    for name in RANK_VARIABLES:
        if name in os.environ:
            return os.environ[name]
    return "0"
