"""Checks that a config's input files exist, and that its resolved values are consistent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from mmengine.config import Config

from mmveca import dinov3
from mmveca.checkpoints import authors
from mmveca.checkpoints.loading import is_weights_available
from mmveca.checkpoints.reading import list_resume_candidates
from mmveca.config.derived import INPUT_SIZE_PATH, list_crop_size_paths
from mmveca.config.sizes import list_width_keys
from mmveca.config_tree import (
    Options,
    get_backbone_config,
    get_nested_value,
    get_type_name,
    list_datasets,
)
from mmveca.console import warn_once
from mmveca.errors import OptionError
from mmveca.nn import Arch

DATASET_DESCRIPTIONS = {
    "CheckedADE20KDataset": "ADE20K's images/ and annotations/, each with training/ and "
    "validation/, from http://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip",
    "CheckedCocoDataset": "COCO's layout: annotations/instances_{train,val}2017.json, train2017/ "
    "and val2017/. COCO itself is at https://cocodataset.org/#download",
    "CheckedImageNet": "ImageNet's train/ and val/, with one directory per class, from "
    "https://image-net.org/download",
}
DEFAULT_DATASET_DESCRIPTION = "your data (docs/own-data.md shows the layout)"


def check_required_inputs(cfg: Config, inputs: Sequence[str], warn_if_missing: bool) -> None:
    """Call `check_paths` for `inputs`, which are split names and `"weights"`."""
    splits = [name for name in inputs if name != "weights"]
    try:
        check_paths(cfg, *splits, weights="weights" in inputs)
    except OptionError as error:
        if not warn_if_missing:
            raise
        warn_once(str(error))


def check_paths(cfg: Config, *splits: str, weights: bool = False) -> None:
    """Raise one `OptionError` for all missing inputs: the data of `splits`, and the `weights`."""
    problems = []
    for split in splits:
        for dataset in list_datasets(cfg, split):
            data_root = dataset.get("data_root")
            if data_root and "://" not in data_root and not Path(data_root).is_dir():
                problems.append(_describe_missing_data(dataset))
    if weights and not (cfg.get("load_from") or list_resume_candidates(cfg)):
        backbone = get_backbone_config(cfg)
        path = _get_pretrained_path(backbone)
        if path and "://" not in path and not is_weights_available(path):
            problems.append(_describe_missing_weights(backbone, path))
    if problems:
        unique_problems = dict.fromkeys(problems)
        raise OptionError("\n".join(unique_problems))


def _get_pretrained_path(backbone: Options) -> str:
    init_cfg = backbone.get("init_cfg")
    if not isinstance(init_cfg, Mapping):
        return ""
    return str(init_cfg.get("checkpoint") or "")


def _describe_missing_data(dataset: Options) -> str:
    description = DATASET_DESCRIPTIONS.get(get_type_name(dataset), DEFAULT_DATASET_DESCRIPTION)
    # The space before the full stop keeps it out of a URL that a terminal makes clickable.
    return (
        f"No data at {dataset['data_root']}. Expected there: {description} . "
        "To use another directory, add --data-root DIR."
    )


def _describe_missing_weights(backbone: Options, path: str) -> str:
    if get_type_name(backbone) == "TimmDINOv3":
        return f"No weights at {path}. Expected there: model.safetensors, from {dinov3.WEIGHTS_URL}"
    arch_names_by_path = {file: name for name, file in authors.AUTHORS_FILES.items()}
    if path in arch_names_by_path:
        description = (
            f"the authors' file, which `mmveca download {arch_names_by_path[path]}` fetches from\n"
            f"{authors.WEIGHTS_URL}"
        )
    elif backbone.get("max_cores") == 256:
        description = "a checkpoint with 256 core tokens, which veca_b_c256_in1k.py trains."
    else:
        description = "a checkpoint of a VECA."
    return (
        f"No pretrained weights at {path}. Expected there: {description}\n"
        "Or convert a pretrained ViT, which needs no training: add --pretrained "
        "facebook/dinov2-base, or write a file with `mmveca convert facebook/dinov2-base --out "
        "FILE`.\n"
        "To use another file, add --pretrained FILE; to train from random weights, --pretrained "
        "none."
    )


def check_crop_sizes(cfg: Config) -> None:
    """Raise `OptionError` if a training crop is larger than the preprocessor's size."""
    input_size = get_nested_value(cfg, INPUT_SIZE_PATH)
    if not input_size:
        return
    for key_path in list_crop_size_paths(cfg):
        crop_size = get_nested_value(cfg, key_path)
        if np.greater(crop_size, input_size).any():
            raise OptionError(
                f"{'.'.join(key_path)} is {crop_size}, which does not fit into "
                f"{'.'.join(INPUT_SIZE_PATH)}, {input_size}. Remove one of the two, or make them "
                "agree."
            )


def check_widths(cfg: Config) -> None:
    """Raise `OptionError` unless the module after a VECA backbone expects the backbone's width."""
    backbone = get_backbone_config(cfg)
    if get_type_name(backbone) != "VECA":
        return
    width = Arch.parse(backbone.get("arch", "base")).embed_dims
    module_names = [name for name in ("neck", "decode_head", "head") if cfg.model.get(name)]
    if not module_names or not isinstance(cfg.model[module_names[0]], dict):
        return
    module_name = module_names[0]
    for key in list_width_keys(cfg.model[module_name]):
        expected_width = cfg.model[module_name][key]
        if set(np.ravel(expected_width)) != {width}:
            raise OptionError(
                f"The backbone is {width} wide, but model.{module_name}.{key} is {expected_width}. "
                "Use the config of that architecture, or set the neck's and the heads' widths to "
                "match."
            )
