"""Gathered core tokens: attention of linear cost that runs a pretrained ViT without retraining.

The paper learns its core tokens. Here each layer computes them from the image: every head clusters
the patches' keys, and a cluster's mean key and mean value represent its members. A patch attends to
the patches in its own window, and to the core tokens in place of all other patches.

Shapes: `B` images, `H` heads of `d` channels, `N` patches, `C` core tokens, `G` global tokens (the
class token and the registers), and `W` windows with `Q` queries and `K` keys each. A `kv` tensor
holds each token's key and value, concatenated to `2 d` channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmveca.nn.patches import Grid, get_patch_positions
from mmveca.nn.runtime import (
    attend,
    cache_by_shape,
    disable_autocast,
    is_eager_cpu,
    upcast_to_float32,
)
from mmveca.nn.tokens import split_tokens

PLASTIC_NUMBER = 1.324717957244746  # generates Roberts' low-discrepancy R2 sequence
MEAN_QUERY_SCALE = 0.8  # Any value from 0.7 to 1 is equally accurate.
MAX_LOG_WEIGHT = 3.0  # Bounded weights keep their precision when a window's are subtracted.
MIN_MASS = math.exp(-MAX_LOG_WEIGHT) / 2  # less than the weight of any one member
CPU_QUERIES_PER_CHUNK = 4096  # over all heads, so that a chunk fits in the cache


class GatheredCores(nn.Module):
    """The first layer's inputs: the global tokens, and clusters of neighboring patches."""

    def __init__(self, global_tokens: int, embed_dims: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        tokens = torch.randn(global_tokens, embed_dims) * embed_dims**-0.5
        self.global_tokens = nn.Parameter(tokens, requires_grad=global_tokens > 0)

    def forward(self, batch_size: int, grid: Grid) -> tuple[Tensor, Tensor]:
        """Return the `[B, G, D]` global tokens, and each patch's cluster index, `[B, H, N]`."""
        clusters = get_initial_clusters(grid, batch_size, self.num_heads, self.global_tokens)
        return self.global_tokens.expand(batch_size, -1, -1), clusters


def get_initial_clusters(grid: Grid, batch_size: int, num_heads: int, like: Tensor) -> Tensor:
    """Return the `[B, H, N]` cluster indices that the first layer refines, on `like`'s device."""
    like = upcast_to_float32(like)
    clusters = _cluster_by_position(grid.rows, grid.columns, grid.core_count, like)
    return clusters.repeat(batch_size, num_heads, 1)


@cache_by_shape
def _cluster_by_position(rows: int, columns: int, core_count: int, like: Tensor) -> Tensor:
    """Assign each patch to the nearest of `core_count` evenly spread points."""
    patch_indices = torch.arange(rows * columns, device=like.device)
    if not core_count:
        return patch_indices
    steps = torch.arange(core_count, device=like.device, dtype=like.dtype)
    seeds = torch.stack((steps / PLASTIC_NUMBER, steps / PLASTIC_NUMBER**2), dim=1)
    seeds = 2 * ((seeds + 0.5) % 1) - 1
    positions = get_patch_positions(rows, columns, like)
    nearest = (positions[:, None] - seeds).square().sum(dim=2).argmin(dim=1)
    # With at least as many core tokens as patches, each patch is its own cluster.
    return torch.where(patch_indices.max() < core_count, patch_indices, nearest)


def compute_attention(
    grid: Grid,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    clusters: Tensor,
    kernel: Callable[..., tuple[Tensor, Tensor]] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the `[B, G + N, H, d]` outputs and the new clusters, from `[B, H, G + N, d]` inputs.

    If there is a `kernel`, it takes the first five arguments and computes the patches' outputs.
    """
    global_count = q.shape[2] - clusters.shape[2]
    global_q, patch_q = split_tokens(q, global_count, dim=2)
    if kernel is not None:
        outputs, clusters = kernel(grid, q, k, v, clusters)
    else:
        head_chunks = _split_for_cpu_cache((patch_q, k, v, clusters), 1, clusters.numel())
        results = [_attend_from_patches(grid, *chunk) for chunk in head_chunks]
        output_chunks, cluster_chunks = zip(*results, strict=True)
        outputs = torch.cat(output_chunks, dim=2)
        clusters = torch.cat(cluster_chunks, dim=1)
    if global_count:
        # The global tokens attend to every token.
        outputs = torch.cat((attend(global_q, k, v).transpose(1, 2), outputs), dim=1)
    return outputs, clusters


def _attend_from_patches(
    grid: Grid, q: Tensor, k: Tensor, v: Tensor, clusters: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `[B, N, H, d]` outputs and new clusters. Unlike `k` and `v`, `q` has only patches."""
    batch_and_heads = q.shape[:2]
    global_count = k.shape[2] - q.shape[2]
    # The heads and the images are independent of each other, so they share one axis.
    q = q.flatten(0, 1).contiguous()
    clusters = clusters.flatten(0, 1)
    # The sums over clusters need fp32.
    global_k, patch_k = split_tokens(upcast_to_float32(k), global_count, dim=2)
    global_v, patch_v = split_tokens(upcast_to_float32(v), global_count, dim=2)
    global_kv = torch.cat((global_k, global_v), dim=3).flatten(0, 1)
    patch_kv = torch.cat((patch_k, patch_v), dim=3).flatten(0, 1)

    cores = None
    if grid.core_count:
        with disable_autocast(q.device):
            cores = gather_cores(upcast_to_float32(q), patch_kv, clusters, grid.core_count)
        clusters = cores.clusters

    if grid.windows is None:
        assert cores is not None
        core_kv, core_bias = summarize_clusters(cores.kv_sums, cores.term_sums)
        kv = torch.cat((global_kv, core_kv), dim=1)
        bias = F.pad(core_bias, (global_count, 0))
        outputs = _attend_with_bias(q[:, None], kv[:, None], bias[:, None])[:, 0]
    else:
        query_indices, key_indices, is_inside, output_indices = grid.windows
        chunks = _split_for_cpu_cache((query_indices, key_indices, is_inside), 0, clusters.numel())
        results = [_attend_in_windows(q, global_kv, patch_kv, cores, *chunk) for chunk in chunks]
        outputs = results[0] if len(results) == 1 else torch.cat(results, dim=1)
        outputs = _select_patches(outputs.flatten(1, 2), output_indices)
    outputs = outputs.unflatten(0, batch_and_heads).transpose(1, 2)
    return outputs, clusters.unflatten(0, batch_and_heads)


class ClusterSums(NamedTuple):
    """One layer's core tokens, as sums from which a window can subtract its own patches.

    Attributes:
        clusters: `[B H, N]`, each patch's cluster index.
        terms: `[B H, N, 2]`, each patch's weight `w`, and `w log w`.
        kv_sums: `[B H, C, 2 d]`, the sums of the members' weighted keys and values.
        term_sums: `[B H, C, 2]`, the sums of the members' `terms`.
    """

    clusters: Tensor
    terms: Tensor
    kv_sums: Tensor
    term_sums: Tensor


def gather_cores(queries: Tensor, kv: Tensor, clusters: Tensor, core_count: int) -> ClusterSums:
    """Refine the previous layer's `[B H, N]` clusters, and sum the members of each."""
    head_dims = queries.shape[2]
    keys = kv[..., :head_dims]
    keys = keys - keys.mean(dim=1, keepdim=True)
    with torch.no_grad():
        # This is one step of k-means: each patch joins the cluster with the nearest mean key.
        # The distance omits the key's own squared norm, which is the same for every cluster.
        centroids = _average_by_cluster(keys, clusters, core_count)
        squared_norms = centroids.square().sum(dim=2)[:, None]
        clusters = torch.baddbmm(squared_norms, keys, centroids.mT, alpha=-2).min(dim=2).indices

    # Dense attention would not weight a cluster's members equally. They are weighted by their
    # scores under the members' own mean query, since the members attend to this cluster the most.
    mean_queries = MEAN_QUERY_SCALE * _average_by_cluster(queries, clusters, core_count)
    scores = (keys * _broadcast_to_members(mean_queries, clusters)).sum(dim=2, keepdim=True)
    scores = scores * head_dims**-0.5
    mean_scores = _average_by_cluster(scores, clusters, core_count)
    scores = scores - _broadcast_to_members(mean_scores, clusters)
    log_weights = scores.clamp(-MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)
    weights = log_weights.exp()
    terms = torch.cat((weights, weights * log_weights), dim=2)
    kv_sums = _sum_by_cluster(weights * kv, clusters, core_count)
    return ClusterSums(clusters, terms, kv_sums, _sum_by_cluster(terms, clusters, core_count))


def summarize_clusters(kv_sums: Tensor, term_sums: Tensor) -> tuple[Tensor, Tensor]:
    """Return each core token's mean key and value, `[..., C, 2 d]`, and its `[..., C]` logit bias.

    The bias is the entropy of the members' weights, which is `log n` for `n` equal weights. So a
    core token counts once for each member, and an empty cluster drops out of the softmax.
    """
    mass, weighted_logs = term_sums.unbind(dim=-1)
    is_empty = mass < MIN_MASS
    mass = mass.clamp(min=MIN_MASS)
    entropy = mass.log() - weighted_logs / mass
    return kv_sums / mass[..., None], entropy.masked_fill(is_empty, -math.inf)


def _attend_in_windows(
    queries: Tensor,
    global_kv: Tensor,
    patch_kv: Tensor,
    cores: ClusterSums | None,
    query_indices: Tensor,
    key_indices: Tensor,
    is_inside: Tensor,
) -> Tensor:
    """Return `[B H, W, Q, d]`, from one softmax over the global, window and core tokens."""
    window_kv = _select_patches(patch_kv, key_indices)  # [B H, W, K, 2 d]
    kv_parts = [global_kv[:, None].expand(-1, key_indices.shape[0], -1, -1), window_kv]
    is_inside = is_inside.to(window_kv.dtype).expand(window_kv.shape[:3])
    bias = F.pad(is_inside.log(), (global_kv.shape[1], 0))
    if cores is not None:
        # The window's patches are subtracted from the core tokens, or they would count twice.
        core_count = cores.kv_sums.shape[1]
        clusters = _select_patches(cores.clusters, key_indices)
        terms = _select_patches(cores.terms, key_indices) * is_inside[..., None]
        with disable_autocast(window_kv.device):
            kv_sums = cores.kv_sums[:, None] - _sum_by_cluster(
                terms[..., :1] * window_kv, clusters, core_count
            )
            term_sums = cores.term_sums[:, None] - _sum_by_cluster(terms, clusters, core_count)
        core_kv, core_bias = summarize_clusters(kv_sums, term_sums)
        kv_parts.append(core_kv)
        bias = torch.cat((bias, core_bias), dim=2)
    window_queries = _select_patches(queries, query_indices)
    return _attend_with_bias(window_queries, torch.cat(kv_parts, dim=2), bias)


def _attend_with_bias(queries: Tensor, kv: Tensor, bias: Tensor) -> Tensor:
    """Attend in the queries' dtype, with one logit `bias` for each key."""
    keys, values = kv.to(queries.dtype).chunk(2, dim=3)
    return attend(queries, keys, values, bias.to(queries.dtype)[:, :, None])


def _sum_by_cluster(values: Tensor, clusters: Tensor, core_count: int) -> Tensor:
    """Sum `[..., N, channels]` to `[..., C, channels]`, with no data-dependent shape."""
    if not is_eager_cpu(values):
        # Unlike a scatter, a matmul sums in a deterministic order on a GPU.
        cluster_indices = torch.arange(core_count, device=values.device)
        is_member = clusters.unsqueeze(-2) == cluster_indices[:, None]
        return is_member.to(values.dtype) @ values
    flat_indices = _flatten_cluster_indices(clusters, core_count)
    sums = values.new_zeros(*clusters.shape[:-1], core_count, values.shape[-1]).flatten(0, -2)
    sums.index_add_(0, flat_indices, values.flatten(0, -2))
    return sums.unflatten(0, (*clusters.shape[:-1], core_count))


def _average_by_cluster(values: Tensor, clusters: Tensor, core_count: int) -> Tensor:
    sizes = _sum_by_cluster(torch.ones_like(values[..., :1]), clusters, core_count)
    return _sum_by_cluster(values, clusters, core_count) / sizes.clamp(min=1)


def _broadcast_to_members(cluster_values: Tensor, clusters: Tensor) -> Tensor:
    """Expand `[B H, C, channels]` to `[B H, N, channels]`."""
    flat_indices = _flatten_cluster_indices(clusters, cluster_values.shape[1])
    return cluster_values.flatten(0, 1).index_select(0, flat_indices).unflatten(0, clusters.shape)


def _flatten_cluster_indices(clusters: Tensor, core_count: int) -> Tensor:
    """Return each patch's row index in one table of the clusters of all heads."""
    clusters = clusters.flatten(0, -2)
    offsets = core_count * torch.arange(clusters.shape[0], device=clusters.device)[:, None]
    return (clusters + offsets).flatten()


def _select_patches(tokens: Tensor, indices: Tensor) -> Tensor:
    """Return `tokens[:, indices]`, through the faster `index_select` kernel."""
    return tokens.index_select(1, indices.flatten()).unflatten(1, indices.shape)


def _split_for_cpu_cache(
    tensors: Sequence[Tensor], dim: int, query_count: int
) -> Iterable[Sequence[Tensor]]:
    """Split `tensors` into matching chunks for inference on a CPU, and otherwise into one chunk."""
    if torch.is_grad_enabled() or not is_eager_cpu(tensors[0]):
        return [tensors]
    chunk_count = math.ceil(query_count / CPU_QUERIES_PER_CHUNK)
    return zip(*(tensor.chunk(chunk_count, dim) for tensor in tensors), strict=True)
