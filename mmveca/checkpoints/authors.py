"""The layout of the VECA authors' checkpoints, and its translation to mmveca's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mmveca.config_tree import Options
from mmveca.errors import WeightsError
from mmveca.nn.rope import STILL_FRACTION

WEIGHTS_URL = "https://drive.google.com/drive/folders/1MpipJtZlhcYQqTUa4AnZ5kuepUIUcNA1"
AUTHORS_FILES = {
    "small": "pretrain/veca_s.pt",
    "small_plus": "pretrain/veca_s_plus.pt",
    "base": "pretrain/veca_b.pt",
    "large": "pretrain/veca_l.pt",
}
# The authors store each of these tensors as a list of `[1, n, D]` chunks under this prefix.
CHUNK_PREFIXES = {"cores.tokens": "query_token_chunks", "cores.coords": "qcoord_chunks"}
AUTHORS_KEY_PREFIXES = (*CHUNK_PREFIXES.values(), "pos_linears", "pos_alpha")


def is_authors_layout(state: Mapping[str, Tensor]) -> bool:
    return any(key.startswith(AUTHORS_KEY_PREFIXES) for key in state)


def translate_state_dict(state: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """Return a copy of the authors' state dict with mmveca's keys. `source` names it in errors."""
    state = dict(state)
    chunk_count = _count_chunks(state)
    for key, prefix in CHUNK_PREFIXES.items():
        chunk_keys = [f"{prefix}.{index}" for index in range(chunk_count)]
        _check_chunks(state, chunk_keys, source)
        state[key] = torch.cat([state.pop(chunk_key)[0] for chunk_key in chunk_keys])

    # Block 0 does not move the core tokens, so the authors' index 0 belongs to block 1.
    for index, step in enumerate(state.pop("pos_alpha", torch.empty(0)).flatten()):
        state[f"blocks.{index + 1}.mover.step"] = step.reshape(1)
    for key in list(state):
        match = re.fullmatch(r"pos_linears\.(\d+)\.(\w+)", key)
        if match:
            state[f"blocks.{int(match[1]) + 1}.mover.head.{match[2]}"] = state.pop(key)
    return state


def _count_chunks(state: Mapping[str, Tensor]) -> int:
    max_index = 0
    for key in state:
        suffix = key.rpartition(".")[2]
        if key.startswith(tuple(CHUNK_PREFIXES.values())) and suffix.isdecimal():
            max_index = max(max_index, int(suffix))
    return max_index + 1


def _check_chunks(state: Mapping[str, Tensor], chunk_keys: list[str], source: str) -> None:
    """Raise `WeightsError` unless all the chunks exist and have the same `[1, n, D]` shape."""
    missing_keys = [key for key in chunk_keys if key not in state]
    if missing_keys:
        raise WeightsError(f"{source} lacks {', '.join(missing_keys)}. Use a complete checkpoint.")
    shape = state[chunk_keys[0]].shape
    if len(shape) != 3 or shape[0] != 1 or any(state[key].shape != shape for key in chunk_keys):
        shapes = ", ".join(f"{key} is {list(state[key].shape)}" for key in chunk_keys)
        raise WeightsError(f"In {source}, the chunks must all be [1, n, width]: {shapes}.")


def get_authors_key(key: str) -> str:
    """Return the authors' name for mmveca's state-dict `key`, for use in messages."""
    if key in CHUNK_PREFIXES:
        return f"{CHUNK_PREFIXES[key]}.*"
    match = re.fullmatch(r"blocks\.(\d+)\.mover\.(?:step|head\.(\w+))", key)
    if not match:
        return key
    index = int(match[1]) - 1
    if match[2]:
        return f"pos_linears.{index}.{match[2]}"
    return f"pos_alpha[{index}]"


def translate_config(config: Options, head_dims: int) -> dict[str, Any]:
    """Return the `VECANetwork` options that the `config` in an authors' checkpoint implies."""
    options: dict[str, Any] = {}
    if "rope_p_zero_freqs" in config or "rope_zero_freqs_from" in config:
        options["still_periods"] = _compute_still_periods(config, head_dims)
    if config.get("nested_budgets"):
        options["train_cores"] = dict(
            budgets=config["nested_budgets"], weights=config.get("nested_budget_weights")
        )
    if "rope_shift_coords" in config:
        options["coord_shift"] = config["rope_shift_coords"] or 0.0
    if "rope_rescale_coords" in config:
        options["coord_rescale"] = config["rope_rescale_coords"] or 1.0
    return options


def _compute_still_periods(config: Options, head_dims: int) -> list[int]:
    """Return how many of the highest and of the lowest RoPE frequencies are set to zero."""
    fraction = config.get("rope_p_zero_freqs", STILL_FRACTION) or 0
    count = round(fraction * (head_dims // 4))
    spectrum_end = config.get("rope_zero_freqs_from", "low")
    if spectrum_end == "low":
        return [0, count]
    if spectrum_end == "high":
        return [count, 0]
    raise WeightsError(f"rope_zero_freqs_from must be 'low' or 'high', not {spectrum_end!r}.")
