"""The work directory's lock, and the archiving of an earlier run's files."""

import errno
import fcntl
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import (
    one_stack,
    run_command,
    run_failing_command,
    start_endless_run,
    wait_for_process,
    wait_until,
)

import mmveca
from mmveca.checkpoints.writing import write_checkpoint
from mmveca.errors import WriteError


def read_run_files(directory):
    """Return the content of each checkpoint and config in `directory`, by name."""
    paths = [path for path in Path(directory).iterdir() if path.suffix in (".pth", ".py")]
    return {path.name: path.read_bytes() for path in paths}


@pytest.fixture
def train_command(trained):
    """Copy a completed run to `run`, and return the command that trains there again."""
    config, checkpoint, _ = trained("distill")
    shutil.copytree(checkpoint.parent, "run")
    return ["train", config, "--work-dir", "run", "--max-iters", 4]


@one_stack
def test_new_run_archives_the_earlier_run(train_command):
    original_files = read_run_files("run")
    assert {"config.py", "iter_4.pth", "best_distill_loss_iter_4.pth"} <= set(original_files)
    published = Path(run_command("publish", "run/iter_4.pth").strip())
    run_failing_command(*train_command, "--pretrained", "run/config.py")
    assert not list(Path("run").glob("earlier_*"))  # A run that cannot start moves nothing.

    log = run_command(*train_command, "--pretrained", "run/iter_4.pth")
    (archive,) = Path("run").glob("earlier_*")
    assert str(archive) in log
    assert read_run_files(archive) == original_files
    assert published.exists()
    assert read_run_files("run")["iter_4.pth"] != original_files["iter_4.pth"]
    pretrained_path = mmveca.load_config("run/config.py").model.backbone.init_cfg.checkpoint
    assert Path(pretrained_path).samefile(archive / "iter_4.pth")
    run_command(*train_command, "--resume")
    assert len(list(Path("run").glob("earlier_*"))) == 1


@one_stack
def test_resuming_an_older_checkpoint_archives_the_later_ones(train_command):
    run_command(*train_command, "--resume", "--max-iters", 6)
    later_checkpoint = read_run_files("run")["iter_6.pth"]
    run_command(*train_command, "--resume", "run/iter_4.pth", "--max-iters", 6)
    assert read_run_files(*Path("run").glob("earlier_*"))["iter_6.pth"] == later_checkpoint
    assert Path("run/iter_4.pth").exists()


@one_stack
def test_resuming_in_another_directory_keeps_the_original_best_checkpoint(train_command):
    checkpoint = torch.load("run/iter_4.pth")
    (best,) = Path("run").glob("best_*")
    checkpoint["message_hub"]["runtime_info"].update(best_score=99.0, best_ckpt=str(best.resolve()))
    torch.save(checkpoint, "run/iter_4.pth")
    run_command(
        *train_command, "--resume", "run/iter_4.pth", "--work-dir", "branch", "--max-iters", 5
    )
    assert list(Path("branch").glob("best_*"))
    assert best.exists()


@one_stack
def test_source_config_in_the_work_directory_is_not_overwritten(trained):
    text = f"_base_ = {str(trained('cls').config)!r}  # a user's comment\n"
    Path("user_config.py").write_text(text)
    run_command("train", "user_config.py", "--work-dir", ".", "--max-iters", 1)
    assert Path("user_config.py").read_text() == text


@one_stack
def test_lock_rejects_a_concurrent_run_and_is_released_by_sigkill(trained):
    config = trained("seg").config
    second_command = ["train", config, "--work-dir", "run", "--max-iters", 1]
    process = start_endless_run(
        config, "train_dataloader.num_workers=1", "default_hooks.logger.interval=1"
    )
    try:
        wait_until(lambda: any(Path("run").glob("*/vis_data/scalars.json")), process)
        Path("run/.iter_9.pth.1.partial").touch()
        assert f"Another run (process {process.pid} on" in run_failing_command(*second_command)
        assert Path("run/.iter_9.pth.1.partial").exists()
    finally:
        process.kill()
    process.wait()
    run_command(*second_command)  # The killed run's data worker may still be alive.
    wait_for_process(process, -signal.SIGKILL)


def test_file_system_without_locks_causes_a_warning(train_command, monkeypatch):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", raise_no_locks)
    assert "cannot be locked" in run_command(*train_command)


@pytest.mark.parametrize(
    ("error", "expected_type", "message"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (OSError(errno.ENOSPC, "full"), WriteError, "Free some disk space"),
        (OSError(errno.EIO, "broken"), WriteError, "Check that you can write"),
    ],
)
def test_failed_save_reports_the_original_error(monkeypatch, error, expected_type, message):
    class FailingFile:
        def __init__(self, file):
            self.file = file
            self.flush = file.flush
            self.write_count = 0

        def write(self, data):
            self.write_count += 1
            if self.write_count == 8:
                raise error
            return self.file.write(data)

    stock_save = torch.save
    monkeypatch.setattr(torch, "save", lambda content, file: stock_save(content, FailingFile(file)))
    with pytest.raises(expected_type, match=message):
        write_checkpoint({str(index): torch.ones(100) for index in range(9)}, "a.pth")
    assert not list(Path().iterdir())
