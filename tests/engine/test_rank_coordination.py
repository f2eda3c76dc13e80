"""Signals to the launcher, and ranks whose work directories differ."""

import os
import signal
import sys
from pathlib import Path

import pytest
from ranks import run_on_two_ranks
from support import (
    find_free_port,
    hide_packages_except,
    one_stack,
    spawn_process,
    wait_for_process,
    wait_until,
)

LAUNCHER = [sys.executable, "-m", "mmveca.compat.torchrun"]
# This worker logs each signal, and exits only after SIGTERM, once the file `saved` exists.
WORKER = """
exec > /dev/null 2>&1
echo $$ > pid
trap 'echo INT >> signals' INT
trap 'echo TERM >> signals; stopping=1' TERM
touch ready
until [ -n "$stopping" ] && [ -e saved ]; do sleep 0.05; done
touch exited
"""
RESUMING_RANK = """
import os, shutil, sys
from pathlib import Path
from mmveca import cli

config, checkpoint = sys.argv[1:]
work_directory = Path(f"node_{os.environ['RANK']}")
work_directory.mkdir()
command = ["train", config, "--launcher", "pytorch", "--max-iters", "5"]
command += ["--work-dir", str(work_directory), "--resume"]
if os.environ["RANK"] == "0":
    shutil.copy(checkpoint, work_directory)
assert cli.main(command) == 1
assert cli.main([*command, checkpoint]) == 0
"""


@pytest.fixture
def launcher():
    Path("worker.sh").write_text(WORKER)
    process = spawn_process(
        *LAUNCHER, f"--master-port={find_free_port()}", "--no-python", "bash", "worker.sh"
    )
    wait_until(Path("ready").exists, process)
    yield process
    process.kill()
    if is_worker_alive():
        os.kill(int(Path("pid").read_text()), signal.SIGKILL)


def is_worker_alive():
    try:
        os.kill(int(Path("pid").read_text()), 0)
    except ProcessLookupError:
        return False
    return True


def send_signal_and_wait(launcher, signal_number, expected_signals):
    log = Path("signals")
    log.touch()
    launcher.send_signal(signal_number)
    wait_until(lambda: log.read_text().split() == expected_signals, launcher)


def test_repeated_sigusr1_lets_the_ranks_save(launcher):
    send_signal_and_wait(launcher, signal.SIGUSR1, ["TERM"])
    send_signal_and_wait(launcher, signal.SIGUSR1, ["TERM", "TERM"])
    Path("saved").touch()
    assert "Traceback" not in wait_for_process(launcher, 143)
    assert Path("exited").exists()


def test_sigint_kills_an_unresponsive_rank(launcher):
    launcher.send_signal(signal.SIGINT)
    wait_for_process(launcher, 130)  # This wait would time out before the timeout for saving.
    assert not is_worker_alive()
    assert not Path("exited").exists()


@one_stack
def test_ranks_with_different_checkpoints_stop_and_then_resume_from_one_file(trained):
    Path("rank.py").write_text(RESUMING_RANK)
    env = hide_packages_except("mmseg")
    output = run_on_two_ranks("rank.py", *trained("seg")[:2], toolboxes=["mmseg"], env=env)
    assert output.count("rank 0 has step 4") == output.count("rank 1 has no checkpoint") == 2
    assert "at step 4 of 5" in output
