"""A torchrun that exits with its workers' status: `python -m mmveca.compat.torchrun ARGUMENTS`.

On SIGTERM, or when a worker fails with its own message, torchrun prints a traceback and exits with
status 1. It has one shutdown timeout for all signals, and SIGUSR1 or a repeated signal ends it but
not its workers. Remove this module when torchrun returns its workers' status and accepts a timeout
for each signal.
"""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import PContext, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

SAVE_TIMEOUT_SECONDS = 600  # after SIGTERM; a scheduler's own limit usually comes first
INTERRUPT_TIMEOUT_SECONDS = 5  # after any other signal, on which the workers save nothing
_stock_close = PContext.close


def close_workers(context: Any, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
    """Send `death_sig` to the workers, and kill those that exceed that signal's timeout."""
    if death_sig == signal.SIGTERM:
        timeout = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", SAVE_TIMEOUT_SECONDS))
    elif death_sig is not None:  # None means that a worker has exited
        timeout = INTERRUPT_TIMEOUT_SECONDS
    try:
        _stock_close(context, death_sig, timeout)
    except SignalException as further_signal:
        close_workers(context, further_signal.sigval)


def main() -> int:
    """Run torchrun, and return the exit status. That of signal N is 128 + N, as in a shell."""
    PContext.close = close_workers  # type: ignore[assignment]
    if hasattr(signal, "SIGUSR1"):  # not on Windows
        signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        if status > 0:
            return status
        return 128 - status  # A worker that a signal killed has the negated signal number.
    return 0


if __name__ == "__main__":
    sys.exit(main())
