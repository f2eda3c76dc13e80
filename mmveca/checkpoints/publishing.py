"""Checkpoints for distribution: a published model, and a converted backbone."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

from mmveca.checkpoints.layouts import StoredBackbone, get_state_dict
from mmveca.checkpoints.reading import (
    FORMAT_VERSION,
    Checkpoint,
    compute_sha256,
    get_mmveca_metadata,
    read_checkpoint,
)
from mmveca.checkpoints.sources import resolve_directory
from mmveca.checkpoints.writing import write_checkpoint
from mmveca.distill.conversion import convert_vit
from mmveca.errors import OptionError, WeightsError
from mmveca.files import archive_files, check_output_path, move_output
from mmveca.nn.network import describe_variant
from mmveca.paths import StrPath
from mmveca.version import __version__
from mmveca.weight_files.source import redact_local_path

# A "/" in the values of these keys is part of a class name, or of a path relative to the dataset.
UNREDACTED_KEYS = ("classes", "class_colors", "validation")


def publish_checkpoint(source: StrPath, target: StrPath | None = None) -> Path:
    """Write the result of `build_published_checkpoint` to `TARGET-HASH.pth`, and return that path.

    `target` is a file name or a directory, and defaults to `source`.
    """
    source = resolve_directory(source)
    checkpoint = build_published_checkpoint(read_checkpoint(source), source)
    source = os.path.expanduser(source)
    if not os.path.exists(source):  # A URL or a name on the Hub has no directory to write to.
        source = Path(source).name
    target = Path(target or source)
    if target.is_dir():
        target /= Path(source).name
    stem = target.name.removesuffix(".pth").removesuffix(".pt").removesuffix(".safetensors")
    temporary_path = target.with_name(f".{stem}.unhashed")
    write_checkpoint(checkpoint, temporary_path)
    published_path = target.with_name(f"{stem}-{compute_sha256(temporary_path)[:8]}.pth")
    move_output(temporary_path, published_path)
    return published_path


def build_published_checkpoint(checkpoint: Checkpoint, source: str) -> Checkpoint:
    """Return the weights, class names and model description of `checkpoint`, with no local paths.

    The optimizer state, the logs and the config's text are omitted.
    """
    if "state_dict" not in checkpoint:
        raise WeightsError(
            f"{source} has no state_dict, so no training run wrote it. Use a checkpoint from a "
            "work directory."
        )
    metadata = get_mmveca_metadata(checkpoint)
    if metadata:
        backbone_options = metadata["backbone"]
    else:
        backbone_options = StoredBackbone.from_checkpoint(checkpoint, source).infer_options(None)
    meta = {
        "mmveca": dict(
            format_version=FORMAT_VERSION,
            version=__version__,
            backbone=backbone_options,
            **{key: metadata.get(key) for key in ("model", "scope", "inference", "teacher")},
        )
    }
    if "dataset_meta" in checkpoint.get("meta", {}):
        meta["dataset_meta"] = checkpoint["meta"]["dataset_meta"]
    return {"meta": _redact_paths(meta), "state_dict": get_state_dict(checkpoint)}


def _redact_paths(value: Any) -> Any:
    """Return a copy of `value` with `redact_local_path` applied to each path in it."""
    if isinstance(value, dict):
        return {
            key: item if key in UNREDACTED_KEYS else _redact_paths(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(_redact_paths(item) for item in value)
    if isinstance(value, str) and "/" in value:
        return redact_local_path(value)
    return value


def convert_pretrained_vit(name: StrPath) -> Checkpoint:
    """Return a backbone checkpoint converted from the pretrained ViT `name`."""
    network, source_model = convert_vit(name)
    metadata = dict(
        format_version=FORMAT_VERSION,
        version=__version__,
        backbone=network.get_options(),
        teacher=dict(source_model, steps=0),
    )
    state = {f"backbone.{key}": tensor for key, tensor in network.state_dict().items()}
    return dict(meta=dict(mmveca=metadata), state_dict=state)


def check_checkpoint_path(path: Path) -> None:
    """Raise `OptionError` unless a checkpoint can be written to `path`, the value of `--out`."""
    if path.is_dir() or path.suffix not in (".pth", ".pt"):
        raise OptionError(f"--out must name a .pth or .pt file, such as veca.pth, and not {path}.")
    check_output_path(path)
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise OptionError(f"{path} cannot be written in {directory}. Choose another --out.")


def write_converted_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write `checkpoint` to `path`, archive any file that was there, and print how to use it."""
    if path.exists():
        print(f"The earlier {path} is now {archive_files([path])[path]}")
    write_checkpoint(checkpoint, path)
    metadata = get_mmveca_metadata(checkpoint)
    print(f"Wrote {path}: VECA with {describe_variant(metadata['backbone'])}.")
    source_model = metadata["teacher"]
    license_name = source_model.get("license", "not known")
    print(f"The licence of {source_model['name']} ({license_name}) applies to it.")
    print(f"Fine-tune it with: mmveca train CONFIG --pretrained {shlex.quote(str(path))}")
