"""Console filtering: a run's log file gets every message, and the console the important ones."""

from __future__ import annotations

import io
import logging
import re
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

# The prefixes of the libraries' routine messages and harmless warnings. All others are shown.
ROUTINE_MESSAGE = re.compile(
    r"""\s*(
    -+\nSystem\ environment | Config:\n | Hooks\ will\ be\ executed | Exp\ name:
    | Distributed\ training\ is\ not\ used | paramwise_options | Checkpoints\ will\ be\ saved
    | "(FileClient|HardDiskBackend)" | The\ prefix\ is\ not\ set | Failed\ to\ search\ registry
    | The\ previous\ best\ checkpoint | Evaluating\ \w+\.\.\. | \w+_mAP_copypaste
    | The\ testing\ results\ of\ the\ whole\ dataset\ is\ empty
    | ``build_loss``\ would | Default\ ``avg_non_ignore`` | The\ draw\ is\ False
    | For\ binary\ segmentation,\ we\ suggest | `reduce_zero_label`\ will | Failed\ to\ add\ <class
    | pkg_resources\ is\ deprecated | Fail\ to\ import\ ``MultiScaleDeformableAttention``
    | torch\.meshgrid:\ in\ an\ upcoming | 'pin_memory'\ argument\ is\ set
    | This\ DataLoader\ will\ create
    | (Iter|Epoch)\(val\)\ [^:]*eta:  # Validation's progress, which the heartbeat shows instead.
    )""",
    re.VERBOSE,
)
PER_CLASS_TABLE = re.compile(r"per class results:|\n\+-+\+")  # It has one line for each class.
DEVELOPER_WARNINGS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, SyntaxWarning)
# Pass this as a log record's `extra` to keep the record off a filtered console.
VERBOSE_ONLY = dict(verbose_only=True)


def get_logger() -> logging.Logger:
    """Return the current run's logger, or a standard one if mmengine has not been imported."""
    if "mmengine.logging" in sys.modules:
        return sys.modules["mmengine.logging"].MMLogger.get_current_instance()
    return logging.getLogger("mmveca")


@dataclass
class _ConsoleState:
    """The process-wide state of the console.

    Attributes:
        is_filtered: Whether routine messages are hidden.
        buffered_warnings: The hidden warnings, until a run opens its log file. None afterward.
        issued_warnings: The texts that `warn_once` has logged, in order, as the keys.
    """

    is_filtered: bool = False
    buffered_warnings: list[str] | None = field(default_factory=list)
    issued_warnings: dict[str, object] = field(default_factory=dict)


_state = _ConsoleState()


@contextmanager
def filter_console(enabled: bool = True) -> Iterator[None]:
    """Send routine messages and harmless warnings only to the log file, within the block."""
    was_filtered = _state.is_filtered
    outer_buffer = _state.buffered_warnings
    stock_show_warning = warnings.showwarning

    def show_warning(message: Any, category: Any, filename: str, lineno: int, *args: Any) -> None:
        is_routine = issubclass(category, DEVELOPER_WARNINGS) or ROUTINE_MESSAGE.match(str(message))
        if not is_routine:
            stock_show_warning(message, category, filename, lineno, *args)
            return
        text = warnings.formatwarning(message, category, filename, lineno, "").strip()
        if _state.buffered_warnings is None:
            get_logger().warning(text, extra=VERBOSE_ONLY)
        else:
            _state.buffered_warnings.append(text)

    _state.is_filtered = enabled
    _state.buffered_warnings = []
    _state.issued_warnings = {}
    if enabled:
        warnings.showwarning = show_warning  # type: ignore[assignment]
    try:
        yield
    finally:
        _state.is_filtered = was_filtered
        _state.buffered_warnings = outer_buffer
        warnings.showwarning = stock_show_warning


def warn_once(text: str) -> None:
    """Log a warning unless it has been logged already. A later run's log file also gets it."""
    token = object()
    # `setdefault` is atomic, so of several threads only one finds its own token.
    if _state.issued_warnings.setdefault(text, token) is token:
        get_logger().warning(text)


def configure_logger(logger: logging.Logger, runner: object) -> None:
    """Filter the console of `runner`'s new logger, and write the earlier warnings to its file."""
    runner_reference = weakref.ref(runner)  # mmengine never releases a logger.

    def should_show(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if getattr(record, "verbose_only", False) or ROUTINE_MESSAGE.match(text):
            return False
        is_training = getattr(runner_reference(), "is_training", False)
        return not (is_training and PER_CLASS_TABLE.match(text))

    for handler in logger.handlers:
        if isinstance(handler, logging.FileHandler):
            for text in list(_state.issued_warnings):
                record = logger.makeRecord(logger.name, logging.WARNING, "", 0, text, (), None)
                handler.handle(record)
        elif _state.is_filtered and handler.level > logging.DEBUG:
            handler.addFilter(should_show)
    if _state.is_filtered:
        buffered_warnings = _state.buffered_warnings or []
        _state.buffered_warnings = None
        for text in buffered_warnings:
            logger.warning(text, extra=VERBOSE_ONLY)


@contextmanager
def log_as_verbose() -> Iterator[None]:
    """Keep every record that is logged within the block off a filtered console."""

    def mark_record(record: logging.LogRecord) -> bool:
        vars(record).update(VERBOSE_ONLY)
        return True

    logger = get_logger()
    logger.addFilter(mark_record)
    try:
        yield
    finally:
        logger.removeFilter(mark_record)


@contextmanager
def redirect_stdout_to_log() -> Iterator[None]:
    """Log what a library such as pycocotools prints. Only `--verbose` shows it on the console."""
    buffer = io.StringIO()
    try:
        with redirect_stdout(buffer):
            yield
    finally:
        # Until a run has configured its logger, no handler would filter the record.
        is_discarded = _state.is_filtered and _state.buffered_warnings is not None
        if buffer.getvalue() and not is_discarded:
            get_logger().info("\n" + buffer.getvalue().rstrip(), extra=VERBOSE_ONLY)


@contextmanager
def redirect_logs_to_stderr() -> Iterator[None]:
    """Send logs and prints to stderr within the block, so that stdout holds only the result."""
    from mmengine.logging import MMLogger

    with redirect_stdout(sys.stderr):
        # A logger binds `sys.stdout` when it is created, so a new one must become the current one.
        MMLogger.get_instance(f"mmveca_{uuid4().hex}", logger_name="mmengine")
        yield
