"""The settings that the recipes take from the device and the starting weights."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch

from mmveca.checkpoints.layouts import StoredBackbone
from mmveca.checkpoints.loading import MAX_FIRST_BLOCK_LR, read_weights
from mmveca.checkpoints.reading import get_mmveca_metadata
from mmveca.checkpoints.sources import resolve_directory
from mmveca.config_tree import Options
from mmveca.fitting.plan import Choice, Plan
from mmveca.heads.detail import read_resnet_weights
from mmveca.nn import ARCHS
from mmveca.weight_files.source import parse_source

DETAIL_WEIGHTS = "timm/resnet18.a1_in1k"
RANDOM_ARCH = "tiny"
RGB_BAND_COUNT = 3
SIZE_MULTIPLE = 32
MAX_SAMPLED_IMAGES = 200  # for the statistics and the timing of a dataset
# Estimates of the GPU memory for Base's weights and optimizer state, and for one crop.
GPU_MODEL_BYTES = 2**31
GPU_CROP_BYTES = 0.8 * 2**30


class DeviceDefaults(NamedTuple):
    """The defaults for one kind of device. Most fields are the plan keys of the same name."""

    name: str
    pretrained: str
    freeze_backbone: bool
    crop: int
    batch: int
    width: int
    workers: int
    cores: list[int]
    validations: int


CPU_DEFAULTS = DeviceDefaults(
    name="CPU",
    pretrained="facebook/dinov2-with-registers-small",
    freeze_backbone=True,
    crop=128,
    batch=8,
    width=8,
    workers=0,
    cores=[64],
    validations=1,
)
GPU_DEFAULTS = DeviceDefaults(
    name="GPU",
    pretrained="facebook/dinov2-with-registers-base",
    freeze_backbone=False,
    crop=256,
    batch=16,
    width=16,
    workers=4,
    cores=[8, 16, 32, 64],
    validations=5,
)


def get_device_defaults(device: torch.device) -> DeviceDefaults:
    return CPU_DEFAULTS if device.type == "cpu" else GPU_DEFAULTS


def choose_frozen_detail(band_count: int, defaults: DeviceDefaults) -> Choice:
    if defaults.freeze_backbone and band_count <= RGB_BAND_COUNT:
        return Choice(["conv1", "bn1", "layer1"], "training these takes a quarter of each step")
    return Choice([], "the whole detail path trains on a GPU, or with more than three bands")


def choose_batch_size(max_batch_size: int, device: torch.device) -> int:
    """Return the largest even batch size up to `max_batch_size` that a GPU's free memory holds."""
    if device.type != "cuda":
        return max_batch_size
    free_bytes = torch.cuda.mem_get_info(device)[0]
    crop_count = (free_bytes - GPU_MODEL_BYTES) // GPU_CROP_BYTES
    return int(min(max(crop_count // 2 * 2, 2), max_batch_size))


class StartingWeights(NamedTuple):
    """What `--pretrained` determines.

    Attributes:
        plan: The keys on the backbone.
        source: The weights' path or name, or None for random weights.
        layer_count: The backbone's depth.
        model_config: The config of the whole model that the weights hold, or an empty dict.
    """

    plan: Plan
    source: str | None
    layer_count: int
    model_config: Options


def read_starting_weights(pretrained: str | None, device: torch.device) -> StartingWeights:
    """Read the weights of `--pretrained`, or the default ones for `device`."""
    if pretrained and pretrained.lower() == "none":
        return StartingWeights(_choose_random_weights(), None, ARCHS[RANDOM_ARCH].num_layers, {})
    defaults = get_device_defaults(device)
    source = resolve_directory(pretrained or defaults.pretrained)
    checkpoint = read_weights(source)
    backbone_options = StoredBackbone.from_checkpoint(checkpoint, source).infer_options(None)
    if os.path.exists(parse_source(source).location):
        source = os.path.abspath(os.path.expanduser(source))
    source_reason = "from --pretrained" if pretrained else "the default pretrained ViT"
    layer_count = backbone_options["arch"]["num_layers"]
    frozen_layers = layer_count if defaults.freeze_backbone else -1
    plan = dict(
        backbone=Choice(dict(init_cfg=dict(type="Pretrained", checkpoint=source)), source_reason),
        backbone_rate=Choice(MAX_FIRST_BLOCK_LR, "a higher one destroys pretrained features"),
        frozen=Choice(frozen_layers, "the number of frozen backbone layers. -1 freezes nothing"),
        keep_features=Choice(defaults.freeze_backbone, "caches the features of a frozen backbone"),
    )
    if backbone_options["max_cores"] < max(defaults.cores):
        plan["cores"] = Choice([backbone_options["max_cores"]], "the backbone's maximum core count")
    model_config = (get_mmveca_metadata(checkpoint) or {}).get("model") or {}
    return StartingWeights(plan, source, layer_count, model_config)


def _choose_random_weights() -> Plan:
    return dict(
        backbone=Choice(dict(arch=RANDOM_ARCH, init_cfg=None), "a small one, for random weights"),
        backbone_rate=Choice(5e-4, "there are no pretrained features to preserve"),
        frozen=Choice(-1, "every layer trains"),
        keep_features=Choice(False, "the features change as the backbone trains"),
    )


def choose_head_weights(weights: StartingWeights, is_same_model: bool) -> Plan:
    """Return `load_from` if `weights` hold a whole model of the kind that is being planned."""
    if not is_same_model:
        return {}
    reason = "training starts from this model, with classes matched by name"
    return dict(load_from=Choice(weights.source, reason))


def choose_detail_weights(weights: StartingWeights, is_same_model: bool) -> Plan:
    """Return the plan keys on the weights of the detail path and of the heads."""
    if weights.source is None:
        return dict(
            detail=Choice(None, "random weights, from --pretrained none"),
            frozen_detail=Choice([], "the whole detail path trains"),
        )
    if is_same_model:
        detail = Choice(None, "the pretrained model has the detail path's weights")
    else:
        read_resnet_weights(DETAIL_WEIGHTS)  # Fail now if they cannot be downloaded.
        detail = Choice(DETAIL_WEIGHTS, "the detail path's weights")
    return dict(detail=detail) | choose_head_weights(weights, is_same_model)
