"""The layers of `block.py` for inference, in chunks of tokens and in reused memory.

Each chunk passes through the whole layer before the next one starts. That keeps a CPU's working set
in its cache, and bounds the memory of a very large input on any device.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from mmveca.nn.block import BaseBlock, Block, GatheredBlock
from mmveca.nn.chunked_attention import ChunkedCoreAttention, FoldedCoreAttention
from mmveca.nn.fast.axial import compute_axial_scores
from mmveca.nn.fast.forms import CPU_CHUNK_TOKENS, Form
from mmveca.nn.fast.linear import OneDnnLinearMode, ScratchBuffer, apply_feed_forward
from mmveca.nn.patches import Grid
from mmveca.nn.tokens import select_tokens, split_tokens

GATHERED_CHUNK_TOKENS = 1.5 * CPU_CHUNK_TOKENS


def infer_learned_block(
    block: Block,
    tokens: Tensor,
    coords: Tensor,
    grid: Grid,
    *,
    form: Form,
    scratch: ScratchBuffer | None,
) -> tuple[Tensor, Tensor]:
    """Compute `block(tokens, coords, grid)` in the optimized `form`, without gradients."""
    linear_mode: AbstractContextManager[object] = nullcontext()
    if form.onednn:
        # A peaked softmax amplifies oneDNN's different rounding of queries and keys beyond 1e-4.
        linear_mode = OneDnnLinearMode(block.attn.q_proj.weight, block.attn.k_proj.weight)
    with linear_mode:
        coords, core_rotations = block.move_cores(tokens, coords)
        if form.axial or form.chunk_size:
            return _infer_in_chunks(block, tokens, core_rotations, grid, form, scratch), coords
        update = block.attn(block.norm_attn(tokens), core_rotations, grid)
        tokens = select_tokens(tokens, coords.shape[1], grid.output_tokens)
        return _finish_layer(block, tokens, update, scratch), coords


def infer_gathered_block(
    block: GatheredBlock,
    tokens: Tensor,
    clusters: Tensor,
    grid: Grid,
    *,
    onednn: bool,
    scratch: ScratchBuffer | None,
) -> tuple[Tensor, Tensor]:
    """Compute `block(tokens, clusters, grid)`, with the feed-forward network in chunks."""
    linear_mode = OneDnnLinearMode() if onednn else nullcontext()
    with linear_mode:
        update, clusters = block.attn(block.norm_attn(tokens), clusters, grid)
        chunk_count = math.ceil(tokens.shape[0] * tokens.shape[1] / GATHERED_CHUNK_TOKENS)
        token_chunks = tokens.chunk(chunk_count, dim=1)
        update_chunks = update.chunk(chunk_count, dim=1)
        # The output overwrites `update`, which saves one allocation of the tokens' size.
        for token_chunk, update_chunk in zip(token_chunks, update_chunks, strict=True):
            update_chunk.copy_(_finish_layer(block, token_chunk, update_chunk, scratch))
    return update, clusters


def _infer_in_chunks(
    block: Block,
    tokens: Tensor,
    core_rotations: Tensor,
    grid: Grid,
    form: Form,
    scratch: ScratchBuffer | None,
) -> Tensor:
    """Return the layer's output for `grid.output_tokens`, computed by `ChunkedCoreAttention`."""
    core_count = core_rotations.shape[1]
    cores, patches = split_tokens(tokens, core_count)
    selected_tokens = select_tokens(tokens, core_count, grid.output_tokens)
    attention_class = FoldedCoreAttention if form.fold else ChunkedCoreAttention
    attention = attention_class(
        block.attn, block.norm_attn(cores), core_rotations, grid.output_tokens
    )
    axial_scores = None
    if form.axial:
        axial_scores = compute_axial_scores(attention, patches, block.norm_attn, grid)

    if form.chunk_size is None:
        assert axial_scores is not None
        update = attention.process_all_patches(block.norm_attn(patches), axial_scores)
        return _finish_layer(block, selected_tokens, update, scratch)

    output = selected_tokens.new_empty(selected_tokens.shape)
    patch_output = output[:, core_count:] if attention.updates_cores else output
    for start in range(0, patches.shape[1], form.chunk_size):
        chunk = slice(start, start + form.chunk_size)
        normalized = block.norm_attn(patches[:, chunk])
        if axial_scores is None:
            scores = attention.compute_scores(normalized, grid.rotations[:, chunk])
        else:
            scores = axial_scores.slice_patches(chunk)
        patch_update = attention.process_chunk(normalized, scores)
        del normalized, scores  # The feed-forward network reuses their memory.
        if patch_update is not None:
            patch_output[:, chunk] = _finish_layer(block, patches[:, chunk], patch_update, scratch)
    if attention.updates_cores:
        core_update = attention.compute_core_update()
        output[:, :core_count] = _finish_layer(block, cores, core_update, scratch)
    return output


def _finish_layer(
    block: BaseBlock, tokens: Tensor, update: Tensor, scratch: ScratchBuffer | None
) -> Tensor:
    """Add the attention's `update` to `[B, T, D]` tokens, and apply the feed-forward sublayer."""
    tokens = block.add_residual(tokens, update)
    update = apply_feed_forward(block.fc1, block.fc2, block.norm_ffn(tokens), scratch)
    return block.add_residual(tokens, update)
