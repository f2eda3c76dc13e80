"""The search for the checkpoint file behind a path, a directory or a name on the Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mmveca.checkpoints.saved_config import CONFIG_NAME, WEIGHTS_NAME, is_saved_config
from mmveca.console import get_logger
from mmveca.errors import WeightsError
from mmveca.paths import StrPath
from mmveca.weight_files.source import Source, parse_source, read_json_file

FIT_MODEL_NAME = "model.pth"
PUBLISHED_NAME = re.compile(r".*-[0-9a-f]{8}\.pth")
SOURCE_ADVICE = (
    "Give a checkpoint file, a work directory, or the directory or Hub name of a model that "
    "save_pretrained wrote."
)
VIT_ADVICE = "A pretrained ViT has no head, so train a model from it with --pretrained."
# A run reads its pretrained ViT several times, and needs to ask the Hub about it only once.
_foreign_repositories: set[tuple[str, str | None]] = set()


class NoCheckpointError(WeightsError):
    """A source leads to no checkpoint file. It may still be a pretrained ViT."""


class CheckpointFile(NamedTuple):
    """A file of weights, and the content of its `config.json` if `save_pretrained` wrote it."""

    path: Path
    config: dict[str, Any] | None = None


def locate_checkpoint(source: StrPath) -> CheckpointFile:
    """Return the file that `source` stands for, or raise `NoCheckpointError` with the cause.

    `source` is a file, a work directory, or a saved model's directory or name on the Hub.
    """
    parsed = parse_source(source)
    if parsed.is_name and "/" in parsed.location:
        return _download_saved_model(parsed, str(source))
    path = Path(os.path.expanduser(source))
    if path.is_file():
        if path.name == WEIGHTS_NAME:
            return CheckpointFile(path, _read_saved_config(path.with_name(CONFIG_NAME)))
        return CheckpointFile(path)
    if not path.is_dir():
        raise NoCheckpointError(f"{source} does not exist. {SOURCE_ADVICE}")
    config = _read_saved_config(path / CONFIG_NAME)
    if config:
        return CheckpointFile(_find_saved_weights(parsed, str(source)), config)
    if (path / CONFIG_NAME).is_file():  # A ViT's directory may also hold a best_*.pth.
        raise NoCheckpointError(
            f"{source} holds the {CONFIG_NAME} of another library. {SOURCE_ADVICE} {VIT_ADVICE}"
        )
    return CheckpointFile(_choose_trained_checkpoint(path))


def find_checkpoint_file(source: StrPath) -> Path | None:
    """Return the path that `locate_checkpoint` finds, or None for a URL, a ViT or a wrong name."""
    try:
        return locate_checkpoint(source).path
    except NoCheckpointError:
        return None


def resolve_directory(source: StrPath) -> str:
    """Return the checkpoint file in the directory `source`, or any other source unchanged.

    A run records the file, because the directory's latest or best checkpoint changes.
    """
    if os.path.isdir(os.path.expanduser(source)):
        return str(find_checkpoint_file(source) or source)
    return str(source)


def _read_saved_config(path: Path | None) -> dict[str, Any] | None:
    """Return the content of the `config.json` at `path`, if it exists and is mmveca's."""
    if path is None or not path.is_file():
        return None
    try:
        config = read_json_file(path)
    except WeightsError as error:  # The damaged file may be that of a ViT.
        raise NoCheckpointError(str(error)) from None
    if not is_saved_config(config):
        return None
    return config


def _find_saved_weights(parsed: Source, source: str) -> Path:
    path = parsed.find_file(WEIGHTS_NAME)
    if path is None:
        raise WeightsError(
            f"{source} has mmveca's {CONFIG_NAME}, but no {WEIGHTS_NAME}. Copy or upload that file "
            "too."
        )
    return path


def _download_saved_model(parsed: Source, source: str) -> CheckpointFile:
    repository = (parsed.location, parsed.revision)
    if repository not in _foreign_repositories:
        try:
            config_path = parsed.find_file(CONFIG_NAME)
        except WeightsError as error:
            raise NoCheckpointError(
                f"{source} does not exist as a path, and could not be fetched from the Hugging "
                f"Face Hub: {error}\n{SOURCE_ADVICE} A private repository needs `hf auth login`."
            ) from None
        config = _read_saved_config(config_path)
        if config_path and config:
            # The cache's directory is named after the commit, from which both files must come.
            commit = replace(parsed, revision=config_path.parent.name)
            return CheckpointFile(_find_saved_weights(commit, source), config)
        if config_path:
            _foreign_repositories.add(repository)
    raise NoCheckpointError(
        f"The repository {source} holds no model that mmveca saved. {SOURCE_ADVICE} {VIT_ADVICE}"
    )


def _choose_trained_checkpoint(work_dir: Path) -> Path:
    paths = list_trained_checkpoints(work_dir)
    if not paths:
        raise NoCheckpointError(
            f"{work_dir} is a directory with no {FIT_MODEL_NAME}, best_*.pth, iter_*.pth, "
            f"epoch_*.pth or {CONFIG_NAME} of mmveca. {SOURCE_ADVICE}"
        )
    get_logger().info(f"Using {paths[0]} from the work directory. To use another, give its path.")
    return paths[0]


def list_trained_checkpoints(work_dir: Path) -> list[Path]:
    """Return the model of `fit`, then the best checkpoints, and then the others, latest first."""
    best_paths = [
        path for path in work_dir.glob("best_*.pth") if not PUBLISHED_NAME.fullmatch(path.name)
    ]
    return [
        *work_dir.glob(FIT_MODEL_NAME),
        *_sort_latest_first(best_paths),
        *list_resumable_checkpoints(work_dir),
    ]


def _sort_latest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(
        paths, key=lambda path: (path.stat().st_mtime, len(path.name), path.name), reverse=True
    )


def list_resumable_checkpoints(work_dir: StrPath) -> list[Path]:
    """Return the training checkpoints in `work_dir`, latest first."""
    directory = Path(work_dir)
    paths = [*directory.glob("iter_*.pth"), *directory.glob("epoch_*.pth")]
    paths = [path for path in paths if "-" not in path.name]  # Published files end in `-HASH`.
    paths = _sort_latest_first(paths)
    last_path = _find_last_checkpoint(directory)
    if last_path is None:
        return paths
    return [last_path, *(path for path in paths if path != last_path)]


def _find_last_checkpoint(directory: Path) -> Path | None:
    """Return the file that mmengine's `last_checkpoint` in `directory` names, if it exists."""
    pointer_path = directory / "last_checkpoint"
    if not pointer_path.is_file():
        return None
    recorded_path = Path(os.fsdecode(pointer_path.read_bytes()).strip())
    # The directory may have been moved since the path was recorded.
    for path in (directory / recorded_path.name, recorded_path):
        if path.is_file():
            return path
    return None
