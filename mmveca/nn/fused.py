"""Gathered attention as one custom op, which launches the Triton kernels of `kernels.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmveca.nn.kernel_sizes import GLOBAL_TILE, HEAD_DIMS, MAX_CHUNKS, TABLE_WIDTH, TILE
from mmveca.nn.patches import Grid, get_windows
from mmveca.nn.runtime import (
    HAS_KERNEL_SUPPORT,
    cache_by_shape,
    is_tracing,
    supports_kernels,
    try_kernels,
)

MAX_HEADS = 65535  # in a batch: CUDA's limit on a grid's second axis
# A sum over all patches is split into chunks until it has about this many programs.
TARGET_PROGRAM_COUNT = 384
LAUNCH_OPTIONS: dict[str, dict[str, int]] = {
    "sum_keys": dict(num_warps=4, num_stages=2),
    "assign_clusters": dict(num_warps=4, num_stages=2),
    "weigh_patches": dict(num_warps=4, num_stages=2),
    "attend_globally": dict(num_warps=4, num_stages=2),
    "merge_global_chunks": dict(num_warps=4, num_stages=1),
    "attend_in_windows": dict(num_warps=4, num_stages=1),
    "attend_globally_backward": dict(num_warps=4, num_stages=1),
    "attend_in_windows_backward": dict(num_warps=4, num_stages=1),
    "weigh_patches_backward": dict(num_warps=4, num_stages=2),
    "finish_gradient": dict(num_warps=4, num_stages=1),
}


def can_use_kernels(patches: Tensor, num_heads: int) -> bool:
    """Return whether the kernels can run the attention of these `[B, ..., D]` embedded patches."""
    if not supports_kernels(patches) or patches.shape[-1] != num_heads * HEAD_DIMS:
        return False
    requires_backward = torch.is_grad_enabled()
    if requires_backward and torch.are_deterministic_algorithms_enabled():
        return False  # the backward pass adds atomically
    dtype = patches.dtype
    if torch.is_autocast_enabled("cuda") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
    is_half = dtype in (torch.bfloat16, torch.float16)
    if is_tracing():  # the two checks below do not trace, and Inductor needs Triton itself
        return is_half and patches.shape[0] * num_heads <= MAX_HEADS
    is_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (
        (is_half or is_tf32)
        and patches.shape[0] * num_heads <= MAX_HEADS
        and _try_compile_kernels(patches.device, dtype, requires_backward)
    )


@cache
def _try_compile_kernels(device: torch.device, dtype: torch.dtype, requires_backward: bool) -> bool:
    """Run the kernels on a small input. Triton compiles them now, or finds them on disk."""

    def run_kernels() -> None:
        qkv = torch.zeros(1, 65, 3, 1, HEAD_DIMS, dtype=dtype, device=device)
        clusters = torch.zeros(1, 1, 64, dtype=torch.long, device=device)
        windows = get_windows(8, 8, 8, qkv)
        results = _run_forward(qkv, clusters, create_core_mask(1, qkv), list(windows))
        if requires_backward:
            _run_backward(results[0], qkv, results, list(windows))

    return try_kernels(run_kernels, "Gathered attention")


@cache_by_shape
def create_core_mask(core_count: int, like: Tensor) -> Tensor:
    """Return which cores of whole tiles are real. Its shape is the same for 1 to 64 cores."""
    return torch.arange((core_count + TILE - 1) // TILE * TILE, device=like.device) < core_count


def compute_attention(grid: Grid, qkv: Tensor, clusters: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `gathered.compute_attention` does, for `[B, G + N, 3, H, d]` inputs."""
    assert grid.windows is not None
    results = torch.ops.mmveca.gathered_attention(qkv, clusters, grid.core_mask, list(grid.windows))
    return results[0], results[1]


class _Results(NamedTuple):
    """The outputs of the forward pass. All but the first two serve only the backward pass."""

    outputs: Tensor  # [B, G + N, H, d]
    clusters: Tensor  # [B, H, N]
    log_totals: Tensor  # [B, H, G + N], the logarithm of each softmax's denominator
    scores: Tensor  # [B, H, N], the log weights before they are clamped
    weights: Tensor
    plain_sums: Tensor  # the table of keys and queries
    table: Tensor  # the table of weighted keys and values


class _Launcher:
    """Launches kernels by name, with the sizes that they share."""

    def __init__(self, qkv: Tensor, clusters: Tensor, core_capacity: int) -> None:
        batch_size, num_heads, patch_count = clusters.shape
        self.qkv = qkv
        self.head_count = batch_size * num_heads
        self.global_count = qkv.shape[1] - patch_count
        self.core_capacity = core_capacity
        self.sizes = (self.global_count, patch_count, num_heads)
        self.core_tiles = core_capacity // TILE
        self.token_tiles = math.ceil(qkv.shape[1] / TILE)
        patch_tiles = math.ceil(patch_count / TILE)
        self.chunk_count = min(
            max(TARGET_PROGRAM_COUNT // self.head_count, 1), patch_tiles, MAX_CHUNKS
        )

    def launch(self, name: str, first_axis: int, last_axis: int, *arguments: Any) -> None:
        from mmveca.nn import kernels  # only now, since it imports Triton

        kernel = getattr(kernels, name)[first_axis, self.head_count, last_axis]
        with torch.cuda.device_of(self.qkv):
            kernel(*arguments, **LAUNCH_OPTIONS[name])

    def sum_by_cluster(self, name: str, *tensors: Tensor) -> Tensor:
        """Launch a kernel that ends in a table for each chunk, and return their sum."""
        shape = (self.head_count, self.core_capacity, TABLE_WIDTH)
        tables = self.qkv.new_empty(self.chunk_count, *shape, dtype=torch.float32)
        arguments = (self.qkv, *tensors, tables, *self.sizes, self.core_tiles)
        self.launch(name, self.chunk_count, self.core_tiles, *arguments)
        return tables.view(shape) if self.chunk_count == 1 else tables.sum(dim=0)

    def launch_on_windows(
        self, name: str, results: _Results, windows: Sequence[Tensor], *tensors: Tensor
    ) -> None:
        window_count, query_count = windows[0].shape
        key_count = windows[1].shape[1]
        neighbor_tiles = math.ceil((key_count + self.global_count) / TILE)
        arguments = (
            *(self.qkv, results.clusters, results.weights, results.table, *windows),
            *(results.outputs, results.log_totals, *tensors),
            *(query_count, key_count, neighbor_tiles, *self.sizes, self.core_tiles),
        )
        self.launch(name, window_count, math.ceil(query_count / TILE), *arguments)

    def attend_globally(self, outputs: Tensor, log_totals: Tensor) -> None:
        shape = (self.head_count, self.global_count, self.chunk_count)
        partials = (log_totals.new_empty(*shape, HEAD_DIMS), log_totals.new_empty(shape))
        tile_count = math.ceil(self.global_count / GLOBAL_TILE)
        self.launch(
            "attend_globally", self.chunk_count, tile_count, self.qkv, *partials, *self.sizes
        )
        arguments = (*partials, outputs, log_totals, self.chunk_count, *self.sizes)
        self.launch("merge_global_chunks", self.global_count, 1, *arguments)


def _allocate_results(
    qkv: Tensor, clusters: Tensor, core_mask: Tensor, windows: list[Tensor]
) -> list[Tensor]:
    batch_size, token_count, _, num_heads, head_dims = qkv.shape
    table_shape = (batch_size * num_heads, core_mask.shape[0], TABLE_WIDTH)
    return [
        qkv.new_empty(batch_size, token_count, num_heads, head_dims),
        clusters.new_empty(clusters.shape),
        qkv.new_empty(batch_size, num_heads, token_count, dtype=torch.float32),
        qkv.new_empty(clusters.shape, dtype=torch.float32),
        qkv.new_empty(clusters.shape),
        qkv.new_empty(table_shape, dtype=torch.float32),
        qkv.new_empty(table_shape, dtype=torch.float32),
    ]


def _run_forward(
    qkv: Tensor, clusters: Tensor, core_mask: Tensor, windows: list[Tensor]
) -> list[Tensor]:
    results = _Results(*_allocate_results(qkv, clusters, core_mask, windows))
    launcher = _Launcher(qkv.contiguous(), clusters, len(core_mask))
    key_sums = launcher.sum_by_cluster("sum_keys", clusters.contiguous())
    plain_sums = launcher.sum_by_cluster("assign_clusters", key_sums, core_mask, results.clusters)
    table = launcher.sum_by_cluster(
        "weigh_patches", results.clusters, plain_sums, results.scores, results.weights
    )
    results = results._replace(plain_sums=plain_sums, table=table)
    launcher.launch_on_windows("attend_in_windows", results, windows)
    if launcher.global_count:
        launcher.attend_globally(results.outputs, results.log_totals)
    return list(results)


def _run_backward(
    d_outputs: Tensor, qkv: Tensor, saved: list[Tensor], windows: list[Tensor]
) -> Tensor:
    results = _Results(*saved)
    qkv = qkv.contiguous()
    d_outputs = d_outputs.contiguous()
    launcher = _Launcher(qkv, results.clusters, results.table.shape[1])
    d_qkv = torch.empty_like(qkv)
    d_pairs = results.table.new_empty(qkv[:, :, 1:].shape)
    d_global_queries = results.table.new_zeros(
        launcher.head_count, max(launcher.global_count, 1), HEAD_DIMS
    )
    d_weights = torch.zeros_like(results.scores)
    d_table = torch.zeros_like(results.table)
    d_scores = torch.empty_like(results.weights)

    tensors: tuple[Tensor, ...]
    tensors = (qkv, results.outputs, results.log_totals, d_outputs, d_pairs, d_global_queries)
    launcher.launch("attend_globally_backward", launcher.token_tiles, 1, *tensors, *launcher.sizes)
    tensors = (d_outputs, d_qkv, d_pairs, d_weights, d_table)
    launcher.launch_on_windows("attend_in_windows_backward", results, windows, *tensors)
    tensors = (results.clusters, results.scores, results.weights, d_weights, d_table, d_scores)
    moments = launcher.sum_by_cluster("weigh_patches_backward", *tensors)
    arguments = (
        *(results.clusters, results.weights, results.plain_sums, moments, d_scores, d_table),
        *(d_pairs, d_global_queries, d_qkv, *launcher.sizes, launcher.core_tiles),
    )
    launcher.launch("finish_gradient", launcher.token_tiles, 1, *arguments)
    return d_qkv


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    qkv, _, _, windows = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(qkv, *output, *windows)


def _compute_gradients(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    qkv, *saved = ctx.saved_tensors
    results = saved[: len(_Results._fields)]
    windows = saved[len(_Results._fields) :]
    d_qkv = torch.ops.mmveca.gathered_attention_backward(gradients[0], qkv, results, windows)
    return d_qkv, None, None, [None] * len(windows)


def _register_ops() -> None:
    forward = torch.library.custom_op("mmveca::gathered_attention", _run_forward, mutates_args=())
    forward.register_fake(_allocate_results)
    forward.register_autograd(_compute_gradients, setup_context=_save_context)
    backward = torch.library.custom_op(
        "mmveca::gathered_attention_backward", _run_backward, mutates_args=()
    )
    backward.register_fake(lambda d_outputs, qkv, saved, windows: qkv.new_empty(qkv.shape))


if HAS_KERNEL_SUPPORT:
    _register_ops()
