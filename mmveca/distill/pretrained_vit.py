"""Opening a pretrained ViT from its name, its directory or its file."""

from __future__ import annotations

import os
from pathlib import Path

from mmveca.config_tree import Options
from mmveca.distill.file_vit import FileViT
from mmveca.distill.frozen_vit import (
    IMAGENET_NORMALIZATION,
    Normalization,
    PretrainedViT,
    explain_load_errors,
)
from mmveca.distill.timm_vit import TimmViT
from mmveca.distill.transformers_vit import IMAGE_PROCESSORS, WEIGHT_FILES, TransformersViT
from mmveca.errors import OptionError, WeightsError
from mmveca.paths import StrPath
from mmveca.weight_files.source import Source, parse_source, read_json_file


def is_pretrained_vit(source: StrPath) -> bool:
    """Return whether `source` is a ViT's name or directory, or a file with a ViT's options.

    Only the content of any other file tells whether it holds a ViT.
    """
    parsed = parse_source(source)
    return parsed.is_name or bool(parsed.options) or parsed.find_file("config.json") is not None


def open_pretrained_vit(
    name: StrPath, input_normalization: Normalization = IMAGENET_NORMALIZATION
) -> PretrainedViT:
    """Return the ViT `name`, which is loaded on first use."""
    name = os.path.expanduser(name)
    source = parse_source(name)
    if not (source.is_name or os.path.isdir(source.location)):
        directory = _find_model_directory(source)
        if directory is None:
            return FileViT(name, source, input_normalization)
        source = directory
    if source.options:
        raise OptionError(
            f"Only a single file with no config takes {' and '.join(source.options)}, and the "
            f"config of {source.location} describes its model. Omit these options."
        )
    if source.is_name and "/" not in source.location:
        return TimmViT(name, source, input_normalization)
    with explain_load_errors(name):
        config_path = source.find_file("config.json")
        if config_path is None:
            raise WeightsError("it has no config.json.")
    config = read_json_file(config_path)
    if _is_timm_config(config):
        return TimmViT(name, source, input_normalization)
    return TransformersViT(name, source, input_normalization, config)


def _find_model_directory(file: Source) -> Source | None:
    """Return the ViT's directory whose weights are in `file`, so that its config.json applies."""
    path = Path(file.location)
    directory = Source(str(path.parent), options=file.options)
    config_path = directory.find_file("config.json")
    if config_path is None or directory.find_file(*WEIGHT_FILES) != path:
        return None
    config = read_json_file(config_path)
    if _is_timm_config(config) or config.get("model_type") in IMAGE_PROCESSORS:
        return directory
    return None


def _is_timm_config(config: Options) -> bool:
    return "architecture" in config
