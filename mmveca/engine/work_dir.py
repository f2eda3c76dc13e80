"""The work directory: a lock against concurrent runs, and the archiving of an earlier run."""

from __future__ import annotations

import errno
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mmengine import dist
from mmengine.config import Config
from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmveca.checkpoints.reading import Checkpoint
from mmveca.checkpoints.sources import PUBLISHED_NAME
from mmveca.config_tree import iter_nested_dicts
from mmveca.console import get_logger
from mmveca.engine.curves import CURVES_FILE
from mmveca.errors import OptionError
from mmveca.files import archive_files, remove_output, remove_partial_files
from mmveca.paths import StrPath

CHECKPOINT_PATTERNS = ("iter_*.pth", "epoch_*.pth", "best_*.pth")
LOCK_CONTENT = re.compile(r"process \d+ on \S*")
RESUME_ADVICE_KEY = "resume_advice"  # in the message hub, from a command that has no --resume


def get_resume_advice(runner: Runner) -> str:
    """Return the sentence that tells the user how to continue this run."""
    return runner.message_hub.get_info(RESUME_ADVICE_KEY, "Continue with --resume.")


@contextmanager
def lock_directory(
    directory: StrPath, lock_name: str = ".lock", flag: str = "--work-dir"
) -> Iterator[None]:
    """Hold an exclusive lock on `directory` within the block. Every rank must call this.

    The kernel releases the lock when the process ends, even after a crash. The file `lock_name`
    only identifies the holder. The error message suggests `flag` for choosing another directory.
    """
    with ExitStack() as exit_stack:
        other_holder: list[Any] = [None]  # a list, for `broadcast_object_list`
        if dist.is_main_process():
            Path(directory).mkdir(parents=True, exist_ok=True)
            other_holder = [_acquire_lock(Path(directory, lock_name), exit_stack)]
        dist.broadcast_object_list(other_holder)
        if other_holder[0] is not None:
            raise OptionError(
                f"Another run ({other_holder[0]}) is using {directory}. Wait for it, stop it, or "
                f"give this one another {flag}."
            )
        yield


def _acquire_lock(path: Path, exit_stack: ExitStack) -> str | None:
    """Lock `path` until `exit_stack` closes. If another process holds it, describe that process."""
    is_new = not os.path.lexists(path)
    file = exit_stack.enter_context(path.open("a+", errors="replace"))
    host = socket.gethostname()
    file.seek(0)
    try:
        import fcntl

        # Unlike flock, lockf is not inherited by data workers, which can outlive a killed run.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        if getattr(error, "errno", None) in (errno.EACCES, errno.EAGAIN):
            return file.read()
        get_logger().warning(
            f"{path.parent} cannot be locked ({error}), so a second run could use it at the same "
            "time."
        )
        return None
    if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
        return _acquire_lock(path, exit_stack)  # The last holder has just removed this file.
    previous_holder = file.read()
    if not (is_new or LOCK_CONTENT.fullmatch(previous_holder)):
        return None  # Another program's file serves as the lock, and must stay unchanged.
    exit_stack.callback(path.unlink, missing_ok=True)
    if previous_holder and not previous_holder.endswith(f" on {host}"):
        get_logger().warning(
            f"A run ({previous_holder}) was killed in {path.parent}, or is still using it: some "
            "file systems lock only within one host. If it is still running, stop one of the two."
        )
    file.truncate(0)
    file.write(f"process {os.getpid()} on {host}")
    file.flush()
    return None


@HOOKS.register_module()
class TakeOverWorkDir(Hook):
    """A hook that archives an earlier run's files and writes this run's config.

    It acts only after the run has passed its checks and loaded its weights, so a run that cannot
    start moves nothing. `VECARunner` sets both attributes.

    Attributes:
        is_continuation: Whether the run resumes from the directory's latest checkpoint. Under
            another runner it stays None, and the hook does nothing.
        resumed_path: The checkpoint that the run resumes from, which is never moved.
    """

    priority = "LOWEST"  # after the checkpoint hook has set its `out_dir`

    def __init__(self) -> None:
        self.is_continuation: bool | None = None
        self.resumed_path: str | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        """Stop `max_keep_ckpts` from deleting files that only share a name with another run's."""
        runtime_info = checkpoint.get("message_hub", {}).get("runtime_info", {})
        if self.is_continuation is False and "keep_ckpt_ids" in runtime_info:
            runtime_info["keep_ckpt_ids"] = []

    def before_train(self, runner: Runner) -> None:
        dist.barrier()  # Every rank must have read its checkpoint before any file moves.
        if runner.rank != 0 or self.is_continuation is None:
            return
        work_dir = Path(runner.work_dir)
        remove_partial_files(work_dir, CHECKPOINT_PATTERNS)  # from a kill during a save
        source_config = Path(runner.cfg.filename or "")
        dumped_config = work_dir / source_config.name
        if not self.is_continuation:
            self._archive_earlier_run(runner, dumped_config)
            remove_output(work_dir / "last_checkpoint")  # mmengine would overwrite it.
        both_exist = dumped_config.is_file() and source_config.is_file()
        if not (both_exist and dumped_config.samefile(source_config)):
            runner.write_config()

    def _archive_earlier_run(self, runner: Runner, dumped_config: Path) -> None:
        checkpoints = self._list_earlier_checkpoints(runner)
        if not checkpoints:
            return
        work_dir = Path(runner.work_dir)
        other_paths = [dumped_config, work_dir / "last_checkpoint", work_dir / CURVES_FILE]
        new_paths = archive_files([*checkpoints, *filter(Path.is_file, other_paths)])
        _update_weight_paths(runner.resolved_config, new_paths)
        get_logger().warning(
            f"{work_dir} held an earlier run. Its checkpoints and config are now in "
            f"{new_paths[checkpoints[0]].parent}. {get_resume_advice(runner)}"
        )

    def _list_earlier_checkpoints(self, runner: Runner) -> list[Path]:
        """Return the existing checkpoints, except published ones and the one being resumed."""
        paths: set[Path] = set()
        for pattern in CHECKPOINT_PATTERNS:
            paths.update(Path(runner.work_dir).glob(pattern))
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook):
                hook_pattern = re.sub(r"\{.*\}", "*", hook.filename_tmpl)
                for pattern in (*CHECKPOINT_PATTERNS, hook_pattern):
                    paths.update(Path(hook.out_dir).glob(pattern))
        checkpoints = []
        for path in sorted(filter(Path.is_file, paths)):
            is_resumed = self.resumed_path and path.samefile(self.resumed_path)
            if not is_resumed and not PUBLISHED_NAME.fullmatch(path.name):
                checkpoints.append(path)
        return checkpoints


def _update_weight_paths(cfg: Config, new_paths: dict[Path, Path]) -> None:
    """If `cfg` loads its initial weights from a file that was moved, give it the new path."""
    replacements = {old.resolve(): str(new) for old, new in new_paths.items()}
    for section in (cfg, *iter_nested_dicts(cfg.get("model"))):
        for key in ("load_from", "checkpoint", "pretrained"):
            if isinstance(section.get(key), str):
                section[key] = replacements.get(Path(section[key]).resolve(), section[key])
