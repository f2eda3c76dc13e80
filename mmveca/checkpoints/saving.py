"""`save_pretrained`: a directory of safetensors, a JSON config and a model card."""

from __future__ import annotations

import filecmp
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from mmveca.checkpoints.layouts import get_state_dict
from mmveca.checkpoints.model_card import BACKBONE_TASK, render_model_card
from mmveca.checkpoints.publishing import build_published_checkpoint
from mmveca.checkpoints.reading import Checkpoint
from mmveca.checkpoints.saved_config import (
    CONFIG_NAME,
    WEIGHTS_NAME,
    build_saved_config,
    is_saved_config,
)
from mmveca.checkpoints.sources import list_trained_checkpoints
from mmveca.checkpoints.writing import convert_to_builtin_types
from mmveca.config_tree import Options
from mmveca.console import get_logger
from mmveca.distill.licenses import find_license
from mmveca.errors import OptionError, WeightsError, format_truncated_list
from mmveca.files import archive_files, write_atomically, write_json
from mmveca.nn import VECANetwork
from mmveca.nn.timm_interface import TimmCompatibleNetwork
from mmveca.paths import StrPath
from mmveca.report import write_text
from mmveca.weight_files.source import read_json_file

CARD_NAME = "README.md"
TensorShapes = set[tuple[str, torch.Size]]  # the keys of a state dict, each with its shape


class Backbone(TimmCompatibleNetwork):
    """What `load_backbone` returns: a `VECANetwork` with timm's interface and `save_pretrained`.

    Attributes:
        reading: The reading options of the images that the weights were trained on, if known.
    """

    reading: Options | None = None

    def save_pretrained(self, directory: StrPath) -> Path:
        """Write the weights, the options and a model card to `directory`, and return its path."""
        with torch.device("meta"):
            expected_shapes = get_tensor_shapes(VECANetwork(**self.get_options()))
        check_tensor_shapes(self, expected_shapes)
        options = dict(
            self.get_options(),
            active_cores=self.budget.requested_count,
            out_indices=list(self.out_indices),
            out_type=self.out_type,
            output_cls_token=self.output_cls_token,
        )
        meta: dict[str, Any] = dict(mmveca=dict(backbone=options, teacher=self.source_model))
        if self.reading:
            meta["dataset_meta"] = dict(reading=self.reading)
        checkpoint = dict(meta=meta, state_dict=self.state_dict(prefix="backbone."))
        return write_saved_model(checkpoint, directory, BACKBONE_TASK)


def get_tensor_shapes(model: nn.Module) -> TensorShapes:
    state = get_state_dict(model.state_dict())
    return {(key, tensor.shape) for key, tensor in state.items()}


def check_tensor_shapes(model: nn.Module, expected_shapes: TensorShapes) -> None:
    """Raise `OptionError` if layers of `model` were replaced, so that its file would not load."""
    keys = sorted({key for key, _ in get_tensor_shapes(model) ^ expected_shapes})
    if keys:
        raise OptionError(
            "The saved model would not load, because its config cannot rebuild these added, "
            f"removed or resized tensors: {format_truncated_list(keys, 4)}. Merge an adapter such "
            "as LoRA into the weights first, and save before compiling, pruning or quantizing."
        )


def write_saved_model(checkpoint: Checkpoint, directory: StrPath, task_name: str) -> Path:
    """Write `checkpoint` to `directory` without local paths, and archive another model there."""
    directory = Path(directory).expanduser()
    earlier_config = _read_earlier_config(directory)
    checkpoint = build_published_checkpoint(convert_to_builtin_types(checkpoint), str(directory))
    meta = checkpoint["meta"]
    _remove_private_paths(meta.get("dataset_meta", {}))
    source_model = meta["mmveca"]["teacher"]
    if source_model and not source_model.get("license"):
        source_model["license"] = find_license(source_model["name"])
    config = build_saved_config(meta)
    card = render_model_card(meta, task_name)
    # safetensors rejects tensors that share memory, and other memory formats.
    tensors = {key: tensor.contiguous().clone() for key, tensor in checkpoint["state_dict"].items()}

    weights_path = directory / WEIGHTS_NAME
    with write_atomically(weights_path) as partial_path:
        partial_path.write_bytes(safetensors.torch.save(tensors, metadata=dict(format="pt")))
        if weights_path.exists():
            has_same_weights = filecmp.cmp(partial_path, weights_path, shallow=False)
            if not has_same_weights or earlier_config != config:
                _archive_saved_model(directory)
        write_json(directory / CONFIG_NAME, config)
    write_text(directory / CARD_NAME, card)
    return directory


def _read_earlier_config(directory: Path) -> dict[str, Any] | None:
    """Return the config of the model saved in `directory`, or reject one that has another use."""
    if directory.is_file():
        raise OptionError(f"{directory} is a file. Give save_pretrained a directory.")
    with suppress(FileNotFoundError, NotADirectoryError, WeightsError):
        config = read_json_file(directory / CONFIG_NAME)
        if is_saved_config(config):
            return config
    paths = [directory / CONFIG_NAME, directory / WEIGHTS_NAME]
    paths += list_trained_checkpoints(directory)
    for path in paths:
        if path.exists():
            raise OptionError(
                f"{directory} holds {path.name}, which belongs to another model or to a training "
                f"run. Give save_pretrained a new directory, such as {directory / 'saved'}."
            )
    return None


def _archive_saved_model(directory: Path) -> None:
    new_paths = archive_files(directory / name for name in (WEIGHTS_NAME, CONFIG_NAME, CARD_NAME))
    archive_directory = new_paths[directory / WEIGHTS_NAME].parent
    get_logger().warning(f"{directory} held another model, which is now in {archive_directory}.")


def _remove_private_paths(dataset_meta: dict[str, Any]) -> None:
    """Remove the names of excluded files, and a `validation` outside the dataset's directory."""
    for key in ("reading", "validation"):
        dataset_meta.get(key, {}).pop("exclude_files", None)
    paths = dataset_meta.get("validation", {}).get("data_prefix", {}).values()
    if any(".." in Path(path).parts for path in paths):
        del dataset_meta["validation"]
