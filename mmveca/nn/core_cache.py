"""A cache of the core tokens' keys and values, which gives each tile the whole image's context.

A patch attends only to the learned core tokens. Given their keys and values in every layer, any
tile of the image can therefore run through the network alone. With `local_kernel`, the tile also
needs a margin of `compute_receptive_radius` patches.
"""

from __future__ import annotations

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmveca.errors import OptionError
from mmveca.nn.attention import CoreAttention
from mmveca.nn.block import Block
from mmveca.nn.network import VECANetwork
from mmveca.nn.runtime import attend
from mmveca.nn.tokens import split_tokens

CoreCache = list[tuple[Tensor, Tensor]]  # each layer's `[B, H, C, d]` keys and values


def compute_receptive_radius(network: VECANetwork) -> int:
    """Return the distance, in patches, up to which a patch's outputs depend on its neighbors."""
    return network.local_kernel // 2 * (max(network.out_indices) + 1)


def build_core_cache(
    network: VECANetwork, sample: Tensor, positions: Tensor, patch_count: int
) -> CoreCache:
    """Compute the core tokens' keys and values from a sample of a large image's patches.

    Args:
        sample: `[B, 3, H, W]`, a mosaic of `n` patches of the large image.
        positions: `[n, 2]`, their positions in the large image.
        patch_count: The number of patches in the large image.
    """
    core_count = network.active_cores
    embedded = network.patch_embed(sample, positions)
    columns = embedded.shape[2]
    cores, coords = network.cores(core_count, len(sample))
    tokens = torch.cat((cores, embedded.flatten(1, 2).to(cores.dtype)), dim=1)
    patch_rotations = network.rope.compute_rotations(positions)[None]
    # In the core tokens' softmax, each sampled patch represents `patch_count / n` patches.
    patch_bias = tokens.new_full((1, len(positions)), math.log(patch_count / len(positions)))
    bias = F.pad(patch_bias, (core_count, 0))

    cache = []
    for block in _get_unmodified_blocks(network):
        coords, core_rotations = block.move_cores(tokens, coords)
        rotations = torch.cat((core_rotations, patch_rotations.expand(len(tokens), -1, -1, -1)), 1)
        normalized = block.norm_attn(tokens)
        k = block.attn.project_heads(block.attn.k_proj, normalized, rotations)
        v = block.attn.project_heads(block.attn.v_proj, normalized)
        core_k = k[:, :, :core_count].clone()
        core_v = v[:, :, :core_count].clone()
        cache.append((core_k, core_v))

        cores, patches = split_tokens(tokens, core_count)
        cores = _apply_block(block, cores, core_rotations, k, v, bias=bias.to(k.dtype))
        patches = _apply_block(block, patches, patch_rotations, core_k, core_v, columns=columns)
        tokens = torch.cat((cores, patches), dim=1)
    return cache


def forward_tile(
    network: VECANetwork, tile: Tensor, positions: Tensor, cache: CoreCache
) -> tuple[Tensor, ...]:
    """Return the feature maps of a `[B, 3, H, W]` tile whose patches are at `positions`."""
    embedded = network.patch_embed(tile, positions)
    _, rows, columns, _ = embedded.shape
    tokens = embedded.flatten(1, 2).to(network.cores.tokens.dtype)
    rotations = network.rope.compute_rotations(positions)[None]
    feature_maps = {}
    for index, block in enumerate(_get_unmodified_blocks(network)):
        core_k, core_v = cache[index]
        tokens = _apply_block(block, tokens, rotations, core_k, core_v, columns=columns)
        if index in network.out_indices:
            features = network.final_norm(tokens)
            feature_maps[index] = features.mT.unflatten(2, (rows, columns)).contiguous()
    return tuple(feature_maps[index] for index in network.out_indices)


def _apply_block(
    block: Block,
    tokens: Tensor,
    rotations: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    columns: int | None = None,
) -> Tensor:
    """Update `[B, T, D]` tokens that attend to `k` and `v`. Only patches have `columns`."""
    attn = block.attn
    normalized = block.norm_attn(tokens)
    heads = attend(attn.project_heads(attn.q_proj, normalized, rotations), k, v, bias)
    if columns and attn.local is not None:
        heads = attn.local(heads, attn.project_heads(attn.v_proj, normalized), columns)
    tokens = tokens + attn.project_output(heads)
    return tokens + block.feed_forward(block.norm_ffn(tokens))


def _get_unmodified_blocks(network: VECANetwork) -> list[Block]:
    blocks = cast(list[Block], list(network.blocks)[: max(network.out_indices) + 1])
    for index, block in enumerate(blocks):
        if _is_modified(block, Block) or _is_modified(block.attn, CoreAttention):
            raise OptionError(
                f"--context whole would skip the hook or the subclass on layer {index}. "
                "Use windows."
            )
    return blocks


def _is_modified(module: nn.Module, expected_type: type[nn.Module]) -> bool:
    has_forward_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
    return type(module) is not expected_type or has_forward_hooks
