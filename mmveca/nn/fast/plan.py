"""The decision, made once for each forward pass, of how each of its layers runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmveca.nn.arch import Arch
from mmveca.nn.attention import CoreAttention
from mmveca.nn.block import Block, DropPath, GatheredAttention, GatheredBlock, swiglu
from mmveca.nn.fast.forms import Form, should_run_layers_in_onednn
from mmveca.nn.fast.layer import infer_gathered_block, infer_learned_block
from mmveca.nn.fast.linear import ScratchBuffer
from mmveca.nn.learned_cores import CoreMover
from mmveca.nn.patches import Grid
from mmveca.nn.runtime import UnmodifiedCheck, is_eager_cpu, is_tracing, requires_backward
from mmveca.nn.tokens import TokenSubset

# `LocalFilter` is left out, because a layer that contains one has no optimized form.
_has_unmodified_modules = UnmodifiedCheck(
    Block,
    GatheredBlock,
    CoreAttention,
    GatheredAttention,
    CoreMover,
    DropPath,
    nn.LayerNorm,
    nn.Linear,
)


def call_block(block: nn.Module, tokens: Tensor, core_state: Tensor, grid: Grid) -> Any:
    """Run the block's own `forward`, with its hooks."""
    return block(tokens, core_state, grid)


class LayerPlan(NamedTuple):
    """How one layer runs.

    Attributes:
        grid: The layer's `grid` argument, which enables folding and the pruning of its outputs.
        run_block: `call_block`, or an implementation for inference with the same signature.
    """

    grid: Grid
    run_block: Callable[..., tuple[Tensor, Tensor]] = call_block


def plan_learned_layers(
    blocks: Sequence[nn.Module], tokens: Tensor, grid: Grid, output_tokens: TokenSubset, form: Form
) -> list[LayerPlan]:
    """Plan layers with learned core tokens. Only `output_tokens` of the last one are needed."""
    has_inference_form = not is_tracing() and (tokens.is_cpu or form.axial or form.chunk_size)
    scratch = None
    if is_eager_cpu(tokens) and not torch.is_grad_enabled() and not form.onednn:
        scratch = ScratchBuffer()

    plans = []
    needs_backward = False  # Once one layer needs a backward pass, all later layers do.
    for index, block in enumerate(blocks):
        if not _is_unmodified(block):
            plans.append(LayerPlan(grid))
            needs_backward = torch.is_grad_enabled()  # A hook may introduce a trainable tensor.
            continue
        layer_grid = grid._replace(fold_projections=form.fold)
        if index == len(blocks) - 1:
            layer_grid = layer_grid._replace(output_tokens=output_tokens)
        needs_backward = needs_backward or requires_backward(block, tokens)
        if has_inference_form and not (block.training or needs_backward):
            run_block = partial(infer_learned_block, form=form, scratch=scratch)
            plans.append(LayerPlan(layer_grid, run_block))
        else:
            plans.append(LayerPlan(layer_grid))
    return plans


def plan_gathered_layers(
    blocks: Sequence[nn.Module], tokens: Tensor, grid: Grid, arch: Arch
) -> list[LayerPlan]:
    """Plan layers with gathered core tokens. Only inference on a CPU has an optimized form."""
    if torch.is_grad_enabled() or not is_eager_cpu(tokens):
        return [LayerPlan(grid)] * len(blocks)
    onednn = should_run_layers_in_onednn(arch, tokens)
    scratch = None if onednn else ScratchBuffer()
    run_block = partial(infer_gathered_block, onednn=onednn, scratch=scratch)
    plans = []
    for block in blocks:
        if block.training or not _is_unmodified(block):
            plans.append(LayerPlan(grid))
        else:
            plans.append(LayerPlan(grid, run_block))
    return plans


def _is_unmodified(block: Any) -> bool:
    """Return whether the optimized forms, which use the weights directly, apply to `block`."""
    if not _has_unmodified_modules(block):
        return False
    attn = block.attn
    linears = (attn.q_proj, attn.k_proj, attn.v_proj, attn.out_proj, block.fc1, block.fc2)
    return (
        attn.num_heads == block.arch.num_heads
        and block.activation in (swiglu, F.gelu)
        and all(type(layer) is nn.Linear and layer.bias is not None for layer in linears)
    )
