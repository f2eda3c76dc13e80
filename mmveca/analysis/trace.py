"""Tracing of the core tokens' positions and attention in each layer, through temporary hooks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmveca.nn import VECANetwork
from mmveca.nn.block import Block
from mmveca.nn.chunked_attention import ChunkedCoreAttention
from mmveca.nn.patches import Grid, get_patch_positions
from mmveca.nn.tokens import split_tokens
from mmveca.option_checks import validate_integer

LayerTrace = tuple[Tensor, Tensor, Tensor]  # one layer's slice of each field of `CoreTrace`


@dataclass
class CoreTrace:
    """The positions and attention weights of `C` core tokens, in each layer.

    For learned core tokens, the weights are averaged over the heads. Gathered core tokens differ
    between heads, so their trace is that of one head: a core token lies at the centroid of its
    cluster, each patch has weight 1 on its own cluster, and a cluster weights its members equally.

    Attributes:
        positions: `[layers, B, C, 2]`, as (x, y) in (-1, 1) across the padded image.
        patches_read: `[layers, B, C, rows, columns]`, each patch's attention to the core tokens.
            It sums to 1 over `C`.
        cores_read: `[layers, B, C, rows, columns]`, each core token's attention to the patches.
            The remainder to 1 is its attention to the core tokens.
    """

    positions: Tensor
    patches_read: Tensor
    cores_read: Tensor

    @property
    def assignments(self) -> Tensor:
        """The core token that each patch attends to most, as `[layers, B, rows, columns]`."""
        return self.patches_read.argmax(dim=2)


@torch.no_grad()
def trace_cores(
    network: VECANetwork, images: Tensor, cores: int | None = None, head: int = 0
) -> CoreTrace:
    """Run normalized `[B, 3, H, W]` images in eval mode, and record every layer's core tokens.

    Args:
        cores: The core count. The default is the network's `active_cores`.
        head: For gathered core tokens, the index of the head to trace.
    """
    if network.gathered_cores:
        validate_integer("head", head, 0, network.arch.num_heads - 1)
        validate_integer("cores", network.active_cores if cores is None else cores)
    layer_traces: list[LayerTrace] = []

    def record_layer(block: nn.Module, inputs: Any, outputs: tuple[Tensor, Tensor]) -> None:
        input_tokens, _, grid = inputs
        if isinstance(block, Block):
            coords = outputs[1]
            layer_traces.append(_trace_learned_cores(block, input_tokens, coords.tanh(), grid))
        else:
            output_tokens, clusters = outputs
            layer_traces.append(_trace_clusters(clusters[:, head], grid, output_tokens.dtype))

    was_training = network.training
    hooks = [block.register_forward_hook(record_layer) for block in network.blocks]
    try:
        with network.eval().override_active_cores(cores):
            network.forward_tokens(images)
    finally:
        network.train(was_training)
        for hook in hooks:
            hook.remove()
    return CoreTrace(*(torch.stack(tensors) for tensors in zip(*layer_traces, strict=True)))


def _trace_learned_cores(block: Block, tokens: Tensor, positions: Tensor, grid: Grid) -> LayerTrace:
    """Recompute `block`'s attention from its `[B, C + N, D]` input and `[B, C, 2]` positions."""
    core_count = positions.shape[1]
    core_tokens, patches = split_tokens(block.norm_attn(tokens), core_count)
    rotations = block.rope.compute_rotations(positions)
    attention = ChunkedCoreAttention(block.attn, core_tokens, rotations, "all")
    scores = attention.compute_scores(patches, grid.rotations)
    patch_to_core, core_to_patch = cast(tuple[Tensor, Tensor], scores)  # each [B, H, C, N]
    core_to_core = cast(Tensor, attention.compute_scores(core_tokens, rotations).core_to_patch)

    patch_weights = patch_to_core.softmax(dim=2).mean(dim=1)
    core_weights = torch.cat((core_to_core, core_to_patch), dim=-1).softmax(dim=-1)
    core_weights = core_weights[..., core_count:].mean(dim=1)
    grid_shape = (grid.rows, grid.columns)
    return positions, patch_weights.unflatten(2, grid_shape), core_weights.unflatten(2, grid_shape)


def _trace_clusters(clusters: Tensor, grid: Grid, dtype: torch.dtype) -> LayerTrace:
    """Describe one head's `[B, N]` cluster indices as positions and attention weights."""
    membership = F.one_hot(clusters, grid.core_count).mT.to(dtype)  # [B, C, N]
    weights = membership / membership.sum(dim=2, keepdim=True).clamp(min=1)
    centroids = weights @ get_patch_positions(grid.rows, grid.columns, weights)
    grid_shape = (grid.rows, grid.columns)
    return centroids, membership.unflatten(2, grid_shape), weights.unflatten(2, grid_shape)
