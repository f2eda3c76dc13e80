"""Safe reading of checkpoint files, and the search for a checkpoint to resume from."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmveca.checkpoints.saved_config import parse_saved_config
from mmveca.checkpoints.sources import list_resumable_checkpoints, locate_checkpoint
from mmveca.console import get_logger
from mmveca.errors import WeightsError
from mmveca.paths import StrPath
from mmveca.upgrade import upgrade_checkpoint
from mmveca.weight_files.source import is_url, parse_source
from mmveca.weight_files.tensor_file import read_tensor_file

if TYPE_CHECKING:
    from mmengine.config import Config

Checkpoint = dict[str, Any]  # a file's content: built-in types and tensors
FORMAT_VERSION = 1  # the version of the schema of `meta["mmveca"]`
HASH_CHUNK_BYTES = 1 << 20


def read_checkpoint(source: StrPath) -> Checkpoint:
    """Read a `torch.save` or safetensors file onto the CPU, without running any code from it.

    `source` is a URL, or any source of `locate_checkpoint`. For any other kind of file,
    `WeightsError` says what it is.
    """
    path = source
    config = None
    if not is_url(source):
        path, config = locate_checkpoint(source)
    checkpoint = read_tensor_file(path)
    if config:
        _check_format_version(config.get("format_version"), source)
        checkpoint = dict(meta=parse_saved_config(config, str(source)), state_dict=checkpoint)
    else:
        metadata = get_mmveca_metadata(checkpoint)
        _check_format_version(metadata.get("format_version", FORMAT_VERSION), source)
    upgrade_checkpoint(checkpoint)
    return checkpoint


def _check_format_version(version: object, source: StrPath) -> None:
    if not isinstance(version, int):
        raise WeightsError(
            f"The format_version of {source} is {version!r}, not an integer. Save the model again."
        )
    if version > FORMAT_VERSION:
        raise WeightsError(
            f"{source} has format version {version}, and this mmveca reads up to {FORMAT_VERSION}. "
            "Upgrade mmveca."
        )


def get_mmveca_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return `meta["mmveca"]`, which describes the model and the run, or an empty dict."""
    meta = checkpoint.get("meta")
    if not isinstance(meta, dict):
        return {}
    return meta.get("mmveca", {})


def get_trained_classes(checkpoint: Checkpoint) -> list[str]:
    """Return the class names that the training run stored, or an empty list."""
    dataset_meta = checkpoint.get("meta", {}).get("dataset_meta") or {}
    return list(dataset_meta.get("classes") or ())


def compute_sha256(path: StrPath) -> str:
    """Return the hexadecimal SHA-256 digest of a file."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for chunk in iter(lambda: file.read(HASH_CHUNK_BYTES), b""):
            digest.update(chunk)
    return digest.hexdigest()


def list_resume_candidates(cfg: Config) -> list[str]:
    """Return the checkpoints to try for `cfg.resume`, in order.

    `resume` is False, a checkpoint's path, a run's directory, or True for the work directory.
    """
    resume = cfg.get("resume", False)
    if isinstance(resume, str | Path):
        return [str(path) for path in list_resumable_checkpoints(resume)] or [str(resume)]
    if not resume:
        return []
    return [str(path) for path in list_resumable_checkpoints(cfg.work_dir)]


def read_first_resumable(candidates: list[str]) -> tuple[str, Checkpoint]:
    """Return the path and content of the first usable candidate, or raise the last one's error."""
    for path in candidates[:-1]:
        try:
            return path, _read_resumable(path)
        except WeightsError as error:
            get_logger().warning(f"{error} Trying the checkpoint before it.")
    return candidates[-1], _read_resumable(candidates[-1])


def _read_resumable(path: str) -> Checkpoint:
    if parse_source(path).is_name:  # A model on the Hub has no optimizer state.
        raise WeightsError(f"{path} does not exist. Give --resume a checkpoint or its directory.")
    checkpoint = read_checkpoint(path)
    if not {"meta", "optimizer", "message_hub"} <= set(checkpoint):
        raise WeightsError(
            f"{path} holds no optimizer state, so it cannot be resumed. To start a new run from "
            "its weights, use --pretrained FILE or --cfg-options load_from=FILE."
        )
    return checkpoint
