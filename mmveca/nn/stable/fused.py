"""Gathered attention in a few Triton kernels, where torch would launch about a hundred."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmveca.nn.kernel_sizes import HEAD_DIMS
from mmveca.nn.patches import Grid, Windows, get_windows
from mmveca.nn.runtime import is_on_supported_gpu, is_tracing, try_kernels

CHUNK_SIZE = 1024  # patches that one program sums
MAX_HEADS = 65535  # in a batch: CUDA's limit on a grid's second axis


def can_use_kernels(q: Tensor, grid: Grid) -> bool:
    """Return whether the kernels can run the attention of these `[B, H, G + N, d]` queries."""
    if is_tracing() or not is_on_supported_gpu(q):
        return False
    requires_backward = torch.is_grad_enabled()
    is_tf32 = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (
        bool(grid.allow_kernels and grid.core_count and grid.windows)
        and (is_tf32 or q.dtype in (torch.bfloat16, torch.float16))
        and q.shape[3] == HEAD_DIMS
        and q.shape[0] * q.shape[1] <= MAX_HEADS
        and not (
            requires_backward and torch.are_deterministic_algorithms_enabled()
        )  # the backward adds atomically
        and _try_compile_kernels(q.device, q.dtype, requires_backward)
    )


@cache
def _try_compile_kernels(device: torch.device, dtype: torch.dtype, requires_backward: bool) -> bool:
    """Run the kernels on one patch. Triton compiles them now, or finds them on disk."""
    tokens = torch.zeros(1, 1, 3 * HEAD_DIMS, dtype=dtype, device=device)
    clusters = torch.zeros(1, 1, dtype=torch.long, device=device)

    def run_kernels() -> None:
        results = _run_forward(tokens, clusters, 1, get_windows(1, 1, 1, tokens))
        if requires_backward:
            _run_backward(results, results.outputs)

    return try_kernels(run_kernels, "Gathered attention")


def compute_attention(
    grid: Grid, q: Tensor, k: Tensor, v: Tensor, clusters: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the patches' part of what `gathered.compute_attention` does."""
    tokens = torch.cat((q, k, v), dim=3).flatten(0, 1).contiguous()
    outputs, clusters = _GatheredAttention.apply(tokens, clusters.flatten(0, 1).contiguous(), grid)
    return outputs.unflatten(0, q.shape[:2]).transpose(1, 2), clusters.unflatten(0, q.shape[:2])


class _ForwardResults(NamedTuple):
    """Tensors saved for the backward pass. All but the first are `attend_in_windows`' arguments."""

    plain_sums: Tensor
    tokens: Tensor
    clusters: Tensor
    weights: Tensor
    sums: Tensor
    query_indices: Tensor
    key_indices: Tensor
    is_inside: Tensor
    output_indices: Tensor
    outputs: Tensor
    log_totals: Tensor


class _GatheredAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, clusters: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        assert grid.windows is not None
        results = _run_forward(tokens, clusters, grid.core_count, grid.windows)
        ctx.save_for_backward(*results)
        return results.outputs, results.clusters

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_outputs: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        results = _ForwardResults(*ctx.saved_tensors)
        return _run_backward(results, d_outputs.contiguous()), None, None


class _Launcher:
    """Launches kernels with the sizes that they share."""

    def __init__(self, tokens: Tensor, clusters: Tensor, core_count: int) -> None:
        from mmveca.nn.stable import kernels  # only now, as it imports Triton

        self.kernels = kernels
        self.tokens = tokens
        self.core_count = core_count
        self.head_count, self.patch_count = clusters.shape
        self.sizes = tokens.shape[1] - self.patch_count, self.patch_count, core_count

    def count_tiles(self, count: int) -> int:
        return math.ceil(count / self.kernels.TILE.value)

    def launch_on_patches(self, kernel: Any, *tensors: Tensor) -> None:
        kernel[self.count_tiles(self.patch_count), self.head_count](*tensors, *self.sizes)

    def launch_on_windows(self, kernel: Any, results: _ForwardResults, *tensors: Tensor) -> None:
        window_count, query_count = results.query_indices.shape
        arguments = *results[1:], *tensors, *self.sizes, query_count, results.key_indices.shape[1]
        kernel[window_count, self.head_count, self.count_tiles(query_count)](
            *arguments, num_stages=1
        )

    def sum_by_cluster(
        self, clusters: Tensor, weights: Tensor | None = None, part: int = 0
    ) -> Tensor:
        chunk_count = math.ceil(self.patch_count / CHUNK_SIZE)
        shape = chunk_count, self.head_count, self.core_count, self.kernels.TABLE_WIDTH.value
        sums = self.tokens.new_empty(shape, dtype=torch.float32)
        launch = self.kernels.sum_by_cluster[
            chunk_count, self.head_count, self.count_tiles(self.core_count)
        ]
        launch(self.tokens, clusters, weights, sums, part, *self.sizes, num_stages=2)
        return sums if chunk_count == 1 else sums.sum(dim=0, keepdim=True)


def _run_forward(
    tokens: Tensor, previous_clusters: Tensor, core_count: int, windows: Windows
) -> _ForwardResults:
    launcher = _Launcher(tokens, previous_clusters, core_count)
    kernels = launcher.kernels
    clusters = torch.empty_like(previous_clusters)
    weights = tokens.new_empty(previous_clusters.shape)
    outputs = tokens.new_empty(*previous_clusters.shape, HEAD_DIMS)
    log_totals = tokens.new_empty(previous_clusters.shape, dtype=torch.float32)
    with torch.cuda.device_of(tokens):
        previous_sums = launcher.sum_by_cluster(previous_clusters)
        launcher.launch_on_patches(kernels.assign_clusters, tokens, previous_sums, clusters)
        plain_sums = launcher.sum_by_cluster(clusters)
        launcher.launch_on_patches(kernels.weigh_patches, tokens, clusters, plain_sums, weights)
        sums = launcher.sum_by_cluster(clusters, weights, part=1)
        results = _ForwardResults(
            plain_sums, tokens, clusters, weights, sums, *windows, outputs, log_totals
        )
        launcher.launch_on_windows(kernels.attend_in_windows, results)
    return results


def _run_backward(results: _ForwardResults, d_outputs: Tensor) -> Tensor:
    plain_sums, tokens, clusters, weights, sums = results[:5]
    launcher = _Launcher(tokens, clusters, sums.shape[2])
    kernels = launcher.kernels
    d_scores = torch.empty_like(weights)
    d_tokens, d_weights, d_sums = (
        torch.zeros_like(tensor, dtype=torch.float32) for tensor in (tokens, weights, sums)
    )
    with torch.cuda.device_of(tokens):
        gradients = d_tokens, d_weights, d_sums
        launcher.launch_on_windows(
            kernels.attend_in_windows_backward, results, d_outputs, *gradients
        )
        launcher.launch_on_patches(
            kernels.sum_by_cluster_backward,
            tokens,
            clusters,
            weights,
            plain_sums,
            *gradients,
            d_scores,
        )
        moments = launcher.sum_by_cluster(clusters, d_scores)
        launcher.launch_on_patches(
            kernels.weigh_patches_backward, clusters, plain_sums, d_scores, moments, d_tokens
        )
    return d_tokens
