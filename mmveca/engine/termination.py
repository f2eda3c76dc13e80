"""Graceful handling of SIGTERM, which a scheduler sends some time before it kills a job.

SIGUSR1 is handled in the same way, because it is the signal that `srun` forwards to its tasks.
"""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from mmveca.heartbeat import suspend_heartbeat

STOP_SIGNALS = {getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)}


class Terminated(SystemExit):
    """The exit of a job that stopped cleanly on SIGTERM, with the shell's status for it, 143."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class StopRequest:
    """A context in which SIGTERM only sets `is_pending` and calls `callback`, if there is one."""

    def __init__(self, callback: Callable[[], None] | None = None) -> None:
        self.is_pending = False
        self._callback = callback
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():  # Others cannot set handlers.
            for number in STOP_SIGNALS:
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle_signal(self, *_: object) -> None:
        self.is_pending = True
        if self._callback is not None:
            self._callback()


def run_interruptible_command(command: Sequence[str]) -> int:
    """Run `command` and return its exit status.

    On SIGTERM, forward the signal, wait for the command to save and exit, and raise `Terminated`.
    """
    with (
        suspend_heartbeat(),
        subprocess.Popen(command) as child,
        StopRequest(child.terminate) as stop_request,
    ):
        status = child.wait()
    if stop_request.is_pending or status == Terminated().code:
        raise Terminated
    return status


def shield_workers(loader: DataLoader[Any]) -> None:
    """Make `loader`'s workers ignore SIGTERM unless their parent sends it.

    Slurm and torchrun signal every process of a job. When a worker dies, torch raises an exception
    in the parent, which then could not save a checkpoint.
    """
    loader.worker_init_fn = partial(_init_shielded_worker, loader.worker_init_fn)


def _init_shielded_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    if hasattr(signal, "sigwaitinfo"):  # not on macOS or Windows
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_wait_for_parent_signal, args=(os.getppid(),), daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _wait_for_parent_signal(parent_pid: int) -> None:
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent_pid:
        pass
    os._exit(0)
