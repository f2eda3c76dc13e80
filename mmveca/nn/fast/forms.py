"""The equivalent forms of a layer with learned core tokens, and the cost model that picks one."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from mmveca.nn.arch import Arch
from mmveca.nn.fast.linear import should_use_onednn
from mmveca.nn.patches import Grid
from mmveca.nn.runtime import is_tracing

# The CPU values are measured (docs/speed.md). The GPU values follow from operation counts: chunks
# only bound a GPU's memory, and folding must save enough to outweigh its fused attention kernel.
CPU_CHUNK_TOKENS = 1024
GPU_CHUNK_TOKENS = 65536
MIN_CHUNK_SIZE = 256
# Folding launches 1.5 times as many kernels, so it helps only if the GPU is compute-bound.
MIN_TOKENS_TO_FOLD_ON_GPU = 32768
MAX_FOLDED_COST_ON_GPU = 0.25
MAX_AXIAL_COST = 0.5
MIN_WIDTH_FOR_ONEDNN = 384  # oneDNN is no faster at a width of 128


@dataclass(frozen=True)
class Form:
    """The optimizations of one forward pass. Only `fold` also applies to training.

    Attributes:
        fold: Apply the value and output projections to the core tokens instead of the patches.
        axial: Fold the query and key projections too, for each row and each column of patches.
        chunk_size: Process this many patches of each image at a time, to bound the working memory.
        onednn: Run the linear layers in oneDNN, except for the query and key projections.
    """

    fold: bool = False
    axial: bool = False
    chunk_size: int | None = None
    onednn: bool = False


def choose_form(arch: Arch, tokens: Tensor, grid: Grid, *, training: bool) -> Form:
    """Choose the fastest form for the shape and the device of the `[B, C + N, D]` tokens."""
    batch_size = tokens.shape[0]
    patch_count = grid.rows * grid.columns
    core_count = tokens.shape[1] - patch_count
    if is_tracing():
        # One graph must serve every image size, and in training every core count.
        if not training and 4 * core_count <= arch.head_dims:
            return Form(fold=True)
        return Form()

    # Costs are in units of one D x D projection of one token.
    folded_cost = core_count / arch.head_dims  # H C / D
    saving = patch_count * (1 + core_count / arch.embed_dims - folded_cost)
    fold = saving >= 4 * core_count

    # The meta device takes the CPU's forms, so that their multiply-adds can be counted.
    if tokens.device.type not in ("cpu", "meta"):
        is_compute_bound = batch_size * patch_count >= MIN_TOKENS_TO_FOLD_ON_GPU
        return Form(
            fold=fold and is_compute_bound and folded_cost <= MAX_FOLDED_COST_ON_GPU,
            chunk_size=_choose_chunk_size(batch_size, patch_count, GPU_CHUNK_TOKENS),
        )
    axial_cost = 2 * folded_cost + core_count * (grid.rows + grid.columns) / (2 * patch_count)
    return Form(
        fold=fold,
        axial=axial_cost <= MAX_AXIAL_COST,
        chunk_size=_choose_chunk_size(batch_size, patch_count, CPU_CHUNK_TOKENS),
        onednn=should_run_layers_in_onednn(arch, tokens),
    )


def should_run_layers_in_onednn(arch: Arch, tokens: Tensor) -> bool:
    """Return whether oneDNN is faster than BLAS for the linear layers of this architecture."""
    return arch.embed_dims >= MIN_WIDTH_FOR_ONEDNN and should_use_onednn(tokens)


def _choose_chunk_size(batch_size: int, patch_count: int, tokens_per_chunk: int) -> int | None:
    """Return the patches per image in each of several equal chunks, or None for one chunk."""
    chunk_count = math.ceil(patch_count / max(tokens_per_chunk // batch_size, MIN_CHUNK_SIZE))
    if chunk_count == 1:
        return None
    return math.ceil(patch_count / chunk_count)
