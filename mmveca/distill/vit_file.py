"""Extraction of a ViT's tensors from a single file, and their translation to timm's keys."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmveca.config_tree import Options
from mmveca.console import get_logger
from mmveca.distill.frozen_vit import import_vit_library
from mmveca.distill.timm_skeletons import build_skeleton
from mmveca.distill.vit_weights import check_patch_kernel, make_unsupported_error
from mmveca.errors import OptionError, WeightsError, format_truncated_list
from mmveca.nn.rope import PERIOD_BASE
from mmveca.weight_files.tensor_file import flatten_tensors, read_tensor_file

PATCH_KERNEL_KEY = "patch_embed.proj.weight"
FIRST_NORM_KEY = re.compile(r"(?P<prefix>(.*\.)?)blocks\.0\.(0\.)?norm1\.weight")
TRANSFORMERS_KEY = re.compile(r"(.*\.)?embeddings\.cls_token")
EMA_PREFIX = re.compile(r"(?<![a-z])ema(?![a-z])")
# mmengine stores the averaged weights in `state_dict`, and the raw ones beside this key.
MMENGINE_EMA_KEY = "ema_state_dict.steps"
# DINOv2's training code groups the layers as `blocks.CHUNK.INDEX`, where INDEX counts from layer 0.
CHUNK_INDEX = re.compile(r"(?<=^blocks\.)\d+\.(?=\d+\.)")
# The features do not depend on a head, on MAE's decoder, or on the step count of an average.
IGNORED_KEY = re.compile(r"(\w*head\w*|decoder_\w+|n_averaged)(\..*)?")
TOKEN_KEYS = ("cls_token", "dist_token", "reg_token", "register_tokens")
TRAINING_OPTIONS = ("act_layer", "norm_layer", "global_pool", "num_heads")
ROPE_PERIODS_KEY = "rope_embed.periods"
BF16_RELATIVE_ERROR = 1e-2  # Meta stores the RoPE periods in bf16.


@dataclass
class ViTFile:
    """A ViT's tensors, and what else its file says about the model.

    Attributes:
        location: The file's path or URL.
        state: The fp32 tensors, under timm's keys, without any head.
        position_side: The side of the position embedding's grid, or 0 if there is none.
        position_antialias: Whether the code that wrote the file resizes that with antialiasing.
        has_module_layer_scale: Whether LayerScale was stored as `ls1.gamma`, and not as `gamma_1`.
        num_heads: The head count, if RoPE periods or timm's training script give it.
        training_name: The model's name, if timm's training script stored it.
        training_normalization: The `mean` and `std` that were passed to that script, if any.
        training_options: The `TRAINING_OPTIONS` that were passed to that script, if any.
    """

    location: str
    state: dict[str, Tensor]
    position_side: int
    position_antialias: bool
    has_module_layer_scale: bool
    num_heads: int | None
    training_name: str | None
    training_normalization: Options
    training_options: Options

    @property
    def width(self) -> int:
        return len(self.state[PATCH_KERNEL_KEY])

    @property
    def patch_size(self) -> int:
        return self.state[PATCH_KERNEL_KEY].shape[-1]

    @property
    def depth(self) -> int:
        return _count_layers(self.state)


def holds_vit(content: Mapping[str, Any]) -> bool:
    """Return whether a file's `content` has a ViT with Meta's, timm's or transformers' keys."""
    tensors = flatten_tensors(content)
    return bool(_list_vit_prefixes(tensors)) or any(map(TRANSFORMERS_KEY.fullmatch, tensors))


def read_vit_file(location: str, prefix: str | None = None) -> ViTFile:
    """Read the ViT at the path or URL `location`. `prefix` chooses among several in the file."""
    content = read_tensor_file(location)
    tensors = flatten_tensors(content)
    prefix = _choose_prefix(tensors, prefix, location)
    state = {}
    for key, tensor in tensors.items():
        inner_key = CHUNK_INDEX.sub("", key.removeprefix(prefix))
        if key.startswith(prefix) and not IGNORED_KEY.fullmatch(inner_key):
            state[inner_key] = tensor.detach().float()
    check_patch_kernel(state[PATCH_KERNEL_KEY], location)

    position_side = 0
    if "pos_embed" in state:
        position_side = _compute_position_side(state, location)
        timm_state = _translate_plain_keys(state, position_side)
    else:
        timm_state = _translate_dinov3_keys(state, location)
    has_module_layer_scale = "blocks.0.ls1.gamma" in state
    is_meta_dinov2 = has_module_layer_scale and {"mask_token", "pos_embed"} <= set(state)
    arguments = content.get("args")
    if not isinstance(arguments, Mapping):
        arguments = {}
    training_options = _select_training_options(arguments)
    return ViTFile(
        location=location,
        state=timm_state,
        position_side=position_side,
        position_antialias=not is_meta_dinov2 or "reg_token" in timm_state,
        has_module_layer_scale=has_module_layer_scale,
        num_heads=_count_rope_heads(state, location) or training_options.get("num_heads"),
        training_name=content["arch"] if isinstance(content.get("arch"), str) else None,
        training_normalization={
            key: tuple(arguments[key])
            for key in ("mean", "std")
            if isinstance(arguments.get(key), list | tuple)
        },
        training_options=training_options,
    )


def _select_training_options(arguments: Mapping[str, Any]) -> Options:
    """Return the model options in timm's training `arguments` that tensors do not determine."""
    options = dict(global_pool=arguments.get("gp"))
    if isinstance(arguments.get("model_kwargs"), Mapping):
        options.update(arguments["model_kwargs"])
    return {name: options[name] for name in TRAINING_OPTIONS if options.get(name) is not None}


def format_option_advice(options: Mapping[str, str]) -> str:
    """Return the sentences that show how to pass `options`, in addition to any already given."""
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    suffix = "".join(f"@{name}={value}" for name, value in options.items())
    return (
        f"For `mmveca convert`, add `{flags}`. For --pretrained, init_cfg, model.teacher and "
        f"load_backbone, append `{suffix}` to the path."
    )


def _list_vit_prefixes(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the key prefix of each ViT in `tensors`, such as `"teacher.backbone."`."""
    matches = filter(None, map(FIRST_NORM_KEY.fullmatch, tensors))
    return [match["prefix"] for match in matches if match["prefix"] + PATCH_KERNEL_KEY in tensors]


def _choose_prefix(tensors: Mapping[str, Tensor], requested: str | None, location: str) -> str:
    """Return the prefix of the `requested` ViT, or else of the only one or the EMA."""
    prefixes = _list_vit_prefixes(tensors)
    if not prefixes and any(map(TRANSFORMERS_KEY.fullmatch, tensors)):
        raise WeightsError(
            f"{location} has transformers' keys, and needs the model's config.json. Give the "
            "directory that holds both, with the weights as model.safetensors or pytorch_model.bin."
        )
    if not prefixes:
        keys = format_truncated_list(list(tensors), 3) or "none"
        raise WeightsError(
            f"{location} holds no ViT with Meta's or timm's keys; its keys are {keys}. If it is a "
            "VECA checkpoint, it needs no conversion: pass it to --pretrained."
        )
    if requested is not None:
        choices = [prefix for prefix in prefixes if prefix.strip(".") == requested.strip(".")]
    elif MMENGINE_EMA_KEY in tensors:
        choices = [prefix for prefix in prefixes if not prefix.startswith("ema_state_dict.")]
    else:
        choices = list(filter(EMA_PREFIX.search, prefixes)) or prefixes
    if len(choices) != 1:
        names = [prefix.strip(".") for prefix in prefixes]
        raise OptionError(
            f"{location} holds a ViT under each prefix in {names}. Choose one. "
            + format_option_advice(dict(prefix=names[-1]))
        )
    if len(prefixes) > 1:
        get_logger().info(f"Of the ViTs in {location}, the one under {choices[0]!r} is used.")
    return choices[0]


def _count_layers(keys: Iterable[str]) -> int:
    matches = (re.match(r"blocks\.(\d+)\.", key) for key in keys)
    return 1 + max(int(match[1]) for match in matches if match)


def _compute_position_side(state: Mapping[str, Tensor], location: str) -> int:
    """Return the side of the position embedding's grid. Raise `OptionError` unless it is square."""
    position_count = state["pos_embed"].shape[1]
    token_count = sum(state[key].shape[1] for key in TOKEN_KEYS if key in state)
    for prefix_count in (token_count, int("cls_token" in state), 0):
        side = math.isqrt(max(position_count - prefix_count, 0))
        if side**2 + prefix_count == position_count:
            return side
    raise make_unsupported_error(
        location, f"its position embedding of {position_count} tokens is not square"
    )


def _translate_plain_keys(state: Mapping[str, Tensor], position_side: int) -> dict[str, Tensor]:
    """Apply timm's checkpoint filter for DINOv2, DeiT III and the other plain ViTs."""
    patch_size = state[PATCH_KERNEL_KEY].shape[-1]
    # The filter folds the class token's position into that token if there are DINOv2's registers.
    position_count = state["pos_embed"].shape[1] - ("register_tokens" in state)
    # It resamples the patch and position embeddings to this model's sizes, which are the file's.
    model = build_skeleton(
        "vit_tiny_patch16_224",
        depth=1,
        patch_size=patch_size,
        img_size=position_side * patch_size,
        class_token=False,
        global_pool="avg",
        reg_tokens=position_count - position_side**2,
    )
    module = import_vit_library("timm.models.vision_transformer")
    # It recognizes DINOv2's keys by `mask_token`, which users often remove, and then drops that.
    return module.checkpoint_filter_fn({**state, "mask_token": None}, model, adapt_layer_scale=True)


def _translate_dinov3_keys(state: Mapping[str, Tensor], location: str) -> dict[str, Tensor]:
    """Apply timm's checkpoint filter for DINOv3, which ignores the bias masks and the key bias."""
    state = dict(state)
    if "storage_tokens" in state:
        for key in [key for key in state if key.endswith("qkv.bias")]:
            state[key] = state[key] * state.get(f"{key}_mask", 1)
            if state[key].chunk(3)[1].any():
                raise make_unsupported_error(
                    location, f"{key} has a bias for the keys, and timm's DINOv3 has none"
                )
    model = build_skeleton(
        "vit_small_patch16_dinov3_qkvb",
        depth=_count_layers(state),
        patch_size=state[PATCH_KERNEL_KEY].shape[-1],
    )
    return import_vit_library("timm.models.eva").checkpoint_filter_fn(state, model)


def _count_rope_heads(state: Mapping[str, Tensor], location: str) -> int | None:
    """Return the head count that Meta's RoPE periods imply, after checking that they are VECA's."""
    if ROPE_PERIODS_KEY not in state:
        return None
    periods = state[ROPE_PERIODS_KEY]
    expected = PERIOD_BASE ** (torch.arange(len(periods)) / len(periods))
    if not torch.allclose(periods, expected, rtol=BF16_RELATIVE_ERROR):
        raise make_unsupported_error(
            location, f"its {ROPE_PERIODS_KEY} are not powers of the base {PERIOD_BASE}"
        )
    return len(state[PATCH_KERNEL_KEY]) // (4 * len(periods))
