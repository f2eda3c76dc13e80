"""The status line of a silent command. No test here depends on how fast the machine is."""

import io
import re
import sys
import threading
import time

import pytest

from mmveca import cli, heartbeat
from mmveca.heartbeat import ERASE_LINE, Heartbeat, announce_stage, run_heartbeat, suspend_heartbeat

TIMEOUT_SECONDS = 300  # reached only if a test fails


class FakeClock:
    def __init__(self):
        self.seconds = 0

    def __call__(self):
        return self.seconds


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    """A fake clock, which the stages' start times use too."""
    fake_clock = FakeClock()
    monkeypatch.setattr(heartbeat, "monotonic", fake_clock)
    return fake_clock


@pytest.fixture
def short_interval(monkeypatch):
    monkeypatch.setenv(heartbeat.INTERVAL_VARIABLE, "0.001")


def poll_at(seconds, clock, status_printer):
    """Advance the clock to `seconds`, and return everything that has been printed."""
    clock.seconds = seconds
    status_printer.print_status_if_due()
    return status_printer.stream.getvalue()


def wait_for_text(stream, text):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while text not in stream.getvalue():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def count_heartbeat_threads():
    return [thread.name for thread in threading.enumerate()].count("heartbeat")


def test_default_interval_is_below_ten_seconds(monkeypatch):
    monkeypatch.delenv(heartbeat.INTERVAL_VARIABLE)
    assert 0 < heartbeat._get_interval() < 10


def test_status_names_the_innermost_stage_after_each_silent_interval(clock):
    status_printer = Heartbeat(io.StringIO(), interval=8)
    with announce_stage("Exporting"):
        assert poll_at(7, clock, status_printer) == ""
        poll_at(8, clock, status_printer)
        poll_at(10, clock, status_printer)
        with announce_stage("Quantizing"):
            poll_at(16, clock, status_printer)
        with suspend_heartbeat():
            poll_at(24, clock, status_printer)
        heartbeat.update_stage("Exporting layer 2")
        output = poll_at(32, clock, status_printer)
    assert output == "Exporting (8 s)\nQuantizing (6 s)\nExporting layer 2 (32 s)\n"


@pytest.mark.parametrize(("text", "separator"), [("step 1\n", ""), ("\r50%|##  |", "\n")])
def test_output_postpones_the_status_which_starts_on_a_new_line(clock, text, separator):
    status_printer = Heartbeat(io.StringIO(), interval=8)
    with announce_stage("Training"):
        clock.seconds = 7
        status_printer.record_output(text)
        assert poll_at(14, clock, status_printer) == ""
        assert poll_at(15, clock, status_printer) == f"{separator}Training (15 s)\n"


def test_status_on_a_terminal_is_erased_by_the_next_status_or_output(clock):
    status_printer = Heartbeat(FakeTerminal(), interval=8)
    with announce_stage("Training"):
        poll_at(8, clock, status_printer)
        poll_at(16, clock, status_printer)
    status_printer.record_output("step 1\n")
    status_printer.record_output("step 2\n")
    expected = f"Training (8 s){ERASE_LINE}Training (16 s){ERASE_LINE}"
    assert status_printer.stream.getvalue() == expected


def test_writes_to_stdout_and_stderr_reach_the_heartbeat(monkeypatch, capsys):
    monkeypatch.setenv(heartbeat.INTERVAL_VARIABLE, str(TIMEOUT_SECONDS))
    recorded = []
    monkeypatch.setattr(Heartbeat, "record_output", lambda _, text: recorded.append(text))
    with run_heartbeat("Running"):
        print("result", end="", flush=True)
        print("warning", end="", file=sys.stderr)
    assert recorded == ["result", "warning"]
    assert capsys.readouterr() == ("result", "warning")


def test_silent_command_prints_its_stage_to_stderr_only(short_interval, monkeypatch, capsys):
    stderr = io.StringIO()
    monkeypatch.setattr(sys, "stderr", stderr)

    def run_silent_command(_args):
        wait_for_text(stderr, "Running mmveca configs (")
        with announce_stage("Reading the configs"):
            wait_for_text(stderr, "Reading the configs (")
        print("result")

    monkeypatch.setattr("mmveca.cli.basics.run_configs", run_silent_command)
    assert cli.main(["configs"]) == 0
    assert capsys.readouterr().out == "result\n"
    assert re.fullmatch(r"(\n|[\w ]+ \(\d+ s\)\n)+", stderr.getvalue())
    assert count_heartbeat_threads() == 0
    assert sys.stderr is stderr


@pytest.mark.parametrize(
    ("variable", "value", "expected_count"),
    [
        ("RANK", "0", 1),
        ("RANK", "1", 0),
        ("SLURM_PROCID", "1", 0),
        ("OMPI_COMM_WORLD_RANK", "1", 0),
        (heartbeat.INTERVAL_VARIABLE, "0", 0),
    ],
)
def test_one_thread_runs_on_rank_zero_only(
    short_interval, monkeypatch, variable, value, expected_count
):
    monkeypatch.setenv(variable, value)
    with run_heartbeat("Running demo"), run_heartbeat("Running train"):
        assert count_heartbeat_threads() == expected_count


def test_invalid_interval_is_rejected(monkeypatch, capsys):
    monkeypatch.setenv(heartbeat.INTERVAL_VARIABLE, "-1")
    assert cli.main(["configs"]) == 1
    assert f"{heartbeat.INTERVAL_VARIABLE} must be a number" in capsys.readouterr().err
