"""The equations of `gathered.py` and their gradients, in Triton.

Each program handles one head of one image. `tokens` is `[heads, G + N, 3 D]`, with each token's
query, key and value. A table of sums is `[heads, C, 2 D + 4]`. Its row for a cluster holds the
weighted sums of two of those three parts, the sums of `w` and of `w log w`, and padding.
Matrix products use the precision of `tokens`, and everything else uses fp32.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language import tensor

from mmveca.nn import gathered

D = tl.constexpr(64)
TILE = tl.constexpr(64)  # patches or clusters in one tile
TABLE_WIDTH = tl.constexpr(2 * D.value + 4)
SCALE = tl.constexpr(D.value**-0.5)
QUERY_SCALE = tl.constexpr(gathered.MEAN_QUERY_SCALE * SCALE.value)
MAX_LOG_WEIGHT = tl.constexpr(gathered.MAX_LOG_WEIGHT)
MIN_MASS = tl.constexpr(gathered.MIN_MASS)
INFINITY = tl.constexpr(float("inf"))

# One compiled kernel serves every image size and every core count.
kernel = triton.jit(do_not_specialize=["G", "N", "C", "Q", "K", "part"])


@triton.jit
def _get_head_index() -> tensor:
    return tl.program_id(1).to(tl.int64)


@triton.jit
def _get_part_pointers(rows: tensor, part: tensor) -> tensor:
    return rows[:, None] + part * D + tl.arange(0, D)[None, :]


@triton.jit
def _load_part(rows: tensor, part: tensor) -> tensor:
    return tl.load(_get_part_pointers(rows, part))


@triton.jit
def _add_to_part(rows: tensor, part: tensor, values: tensor, is_valid: tensor) -> None:
    tl.atomic_add(
        _get_part_pointers(rows, part), values.to(tl.float32), is_valid[:, None], sem="relaxed"
    )


@triton.jit
def _dot(a: tensor, b: tensor, like: tensor) -> tensor:
    return tl.dot(a.to(like.dtype), b.to(like.dtype), input_precision="tf32")


@triton.jit
def _round_to_dot_precision(x: tensor, tokens: tensor) -> tensor:
    """Round `x` to `_dot`'s input precision, so that subtracting a window from a sum is exact."""
    if tokens.dtype.element_ty == tl.float32:  # TF32 drops the last 13 bits
        x = (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return x.to(tokens.dtype.element_ty)


@triton.jit
def _get_tile_indices(index: tensor, count: tensor) -> tl.tuple:
    """Return a tile's row indices, clamped so that loads need no mask, and which are valid."""
    indices = index * TILE + tl.arange(0, TILE)
    return _get_head_index() * count + tl.minimum(indices, count - 1), indices < count


@triton.jit
def _get_row_offsets(patches: tensor, G: tensor) -> tensor:
    return (patches + (_get_head_index() + 1) * G) * (3 * D)


@triton.jit
def _compute_log_weights(weights: tensor) -> tensor:
    return tl.log(tl.maximum(weights.to(tl.float32), MIN_MASS))


@triton.jit
def _build_membership_matrix(index: tensor, clusters: tensor, weights: tensor) -> tensor:
    """Return `[clusters, patches]` for one tile of clusters: a member's weight, or else 0."""
    cores = index * TILE + tl.arange(0, TILE)
    return tl.where(cores[:, None] == clusters[None, :], weights[None, :].to(tl.float32), 0.0)


@kernel
def sum_by_cluster(
    tokens: tensor,
    clusters: tensor,
    weights: tensor,
    sums: tensor,
    part: tensor,
    G: tensor,
    N: tensor,
    C: tensor,
) -> None:
    """Sum parts `part` and `part + 1`. Each program has its own table, for determinism."""
    first = tl.zeros((TILE, D), tl.float32)
    second = tl.zeros((TILE, D), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    logs = tl.zeros((TILE,), tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(N, TILE), tl.num_programs(0)):
        patches, is_valid = _get_tile_indices(index, N)
        w = is_valid.to(tl.float32)
        if weights is not None:
            w *= tl.load(weights + patches)
        membership = _build_membership_matrix(tl.program_id(2), tl.load(clusters + patches), w)
        rows = tokens + _get_row_offsets(patches, G)
        x = _load_part(rows, part)
        first += _dot(membership, x, x)
        second += _dot(membership, _load_part(rows, part + 1), x)
        mass += tl.sum(membership, 1)
        logs += tl.sum(membership * _compute_log_weights(w)[None, :], 1)
    cores, is_core = _get_tile_indices(tl.program_id(2), C)
    table = sums + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) * C + cores) * TABLE_WIDTH
    tl.store(_get_part_pointers(table, 0), first, is_core[:, None])
    tl.store(_get_part_pointers(table, 1), second, is_core[:, None])
    tl.store(table + 2 * D, mass, is_core)
    tl.store(table + 2 * D + 1, logs, is_core)


@kernel
def assign_clusters(
    tokens: tensor, sums: tensor, clusters: tensor, G: tensor, N: tensor, C: tensor
) -> None:
    """Run one step of Lloyd's algorithm, from the previous clusters' unweighted `sums`."""
    center = tl.zeros((1, D), tl.float32)
    for index in range(tl.cdiv(C, TILE)):
        cores, is_core = _get_tile_indices(index, C)
        center += (
            tl.sum(tl.where(is_core[:, None], _load_part(sums + cores * TABLE_WIDTH, 1), 0.0), 0)
            / N
        )
    patches, is_valid = _get_tile_indices(tl.program_id(0), N)
    keys = _load_part(tokens + _get_row_offsets(patches, G), 1)
    min_distance = tl.full((TILE,), INFINITY, tl.float32)
    nearest = tl.zeros((TILE,), tl.int32)
    for index in range(tl.cdiv(C, TILE)):
        cores, is_core = _get_tile_indices(index, C)
        size = tl.load(sums + cores * TABLE_WIDTH + 2 * D)[:, None]
        means = (_load_part(sums + cores * TABLE_WIDTH, 1) - size * center) / tl.maximum(size, 1.0)
        squared_norms = tl.where(is_core, tl.sum(means * means, 1), INFINITY)
        distances = squared_norms[None, :] - 2 * _dot(keys - center, tl.trans(means), keys)
        distance, core = tl.min(distances, 1, return_indices=True)
        nearest = tl.where(distance < min_distance, index * TILE + core, nearest)
        min_distance = tl.minimum(distance, min_distance)
    tl.store(clusters + patches, tl.minimum(nearest, C - 1), is_valid)  # in range for NaN keys


@triton.jit
def _compute_scores(rows: tensor, plain_sums: tensor) -> tensor:
    """Return the unclamped log weights. `plain_sums` points to each patch's cluster's row."""
    size = tl.load(plain_sums + 2 * D)[:, None]
    return (
        tl.sum(
            _load_part(plain_sums, 0)
            / size
            * (_load_part(rows, 1) - _load_part(plain_sums, 1) / size),
            1,
        )
        * QUERY_SCALE
    )


@kernel
def weigh_patches(
    tokens: tensor,
    clusters: tensor,
    plain_sums: tensor,
    weights: tensor,
    G: tensor,
    N: tensor,
    C: tensor,
) -> None:
    patches, is_valid = _get_tile_indices(tl.program_id(0), N)
    cores = (_get_head_index() * C + tl.load(clusters + patches)) * TABLE_WIDTH
    scores = _compute_scores(tokens + _get_row_offsets(patches, G), plain_sums + cores)
    w = tl.exp(tl.clamp(scores, -MAX_LOG_WEIGHT, MAX_LOG_WEIGHT))
    tl.store(weights + patches, _round_to_dot_precision(w, tokens), is_valid)


@triton.jit
def _get_window_queries(
    query_indices: tensor, output_indices: tensor, N: tensor, Q: tensor
) -> tl.tuple:
    """Return the patch indices of this program's tile of queries, and which it must store."""
    slots = tl.program_id(2) * TILE + tl.arange(0, TILE)
    patches = tl.load(query_indices + tl.program_id(0) * Q + slots, slots < Q, other=0)
    is_query = (slots < Q) & (tl.load(output_indices + patches) == tl.program_id(0) * Q + slots)
    return _get_head_index() * N + patches, is_query


@triton.jit
def _load_neighbor_tile(index: tensor, window: tl.tuple) -> tl.tuple:
    """Load a tile of a window's keys and values: its patches, then the global tokens."""
    tokens, clusters, weights, key_indices, is_inside, G, N, K = window
    slots = index * TILE + tl.arange(0, TILE)
    is_global = (slots >= K) & (slots < K + G)
    is_patch = tl.load(is_inside + tl.program_id(0) * K + slots, slots < K, other=0) != 0
    patches = tl.load(key_indices + tl.program_id(0) * K + slots, slots < K, other=0)
    neighbors = _get_head_index() * N + tl.where(is_global, K - 1 - slots, patches)
    k = _load_part(tokens + _get_row_offsets(neighbors, G), 1)
    v = _load_part(tokens + _get_row_offsets(neighbors, G), 2)
    neighbor_clusters = tl.load(clusters + neighbors, is_patch, -1)
    w = tl.load(weights + neighbors, is_patch, 0)
    return neighbors, is_patch | is_global, k, v, neighbor_clusters, w


@triton.jit
def _summarize_outside_window(
    index: tensor, window: tl.tuple, neighbor_tile_count: tensor, sums: tensor, C: tensor
) -> tl.tuple:
    """Return keys, values, bias, mass and mean log weight of clusters less the window's patches."""
    cores, is_core = _get_tile_indices(index, C)
    table = sums + cores * TABLE_WIDTH
    keys = _load_part(table, 0)
    values = _load_part(table, 1)
    mass = tl.load(table + 2 * D)
    logs = tl.load(table + 2 * D + 1)
    for neighbor_tile in range(neighbor_tile_count):
        _neighbors, _is_neighbor, k, v, neighbor_clusters, w = _load_neighbor_tile(
            neighbor_tile, window
        )
        negative_membership = _build_membership_matrix(index, neighbor_clusters, -w)
        keys += _dot(negative_membership, k, k)
        values += _dot(negative_membership, v, k)
        mass += tl.sum(negative_membership, 1)
        logs += tl.sum(negative_membership * _compute_log_weights(w)[None, :], 1)
    is_nonempty = is_core & (mass >= MIN_MASS)
    mass = tl.where(is_nonempty, mass, INFINITY)
    bias = tl.where(is_nonempty, tl.log(mass) - logs / mass, -INFINITY)
    return keys / mass[:, None], values / mass[:, None], bias, mass, logs / mass


@triton.jit
def _compute_logits(q: tensor, k: tensor, bias: tensor) -> tensor:
    return _dot(q, tl.trans(k), q) * SCALE + bias[None, :]


@triton.jit
def _update_online_softmax(
    logits: tensor, v: tensor, output: tensor, total: tensor, row_max: tensor
) -> tl.tuple:
    """Add one tile of keys to an online softmax."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    probabilities = tl.exp(logits - new_max[:, None])
    correction = tl.exp(row_max - new_max)
    return (
        output * correction[:, None] + _dot(probabilities, v, v),
        total * correction + tl.sum(probabilities, 1),
        new_max,
    )


@kernel
def attend_in_windows(
    tokens: tensor,
    clusters: tensor,
    weights: tensor,
    sums: tensor,
    query_indices: tensor,
    key_indices: tensor,
    is_inside: tensor,
    output_indices: tensor,
    outputs: tensor,
    log_totals: tensor,
    G: tensor,
    N: tensor,
    C: tensor,
    Q: tensor,
    K: tensor,
) -> None:
    window = (tokens, clusters, weights, key_indices, is_inside, G, N, K)
    neighbor_tile_count = tl.cdiv(K + G, TILE)
    query_patches, is_query = _get_window_queries(query_indices, output_indices, N, Q)
    q = _load_part(tokens + _get_row_offsets(query_patches, G), 0)
    output = tl.zeros((TILE, D), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    row_max = tl.full(
        (TILE,), -1e30, tl.float32
    )  # finite, as a whole tile may lie outside the image
    for index in range(neighbor_tile_count):
        _neighbors, is_neighbor, k, v, _neighbor_clusters, _w = _load_neighbor_tile(index, window)
        logits = _compute_logits(q, k, tl.where(is_neighbor, 0.0, -INFINITY))
        output, total, row_max = _update_online_softmax(logits, v, output, total, row_max)
    for index in range(tl.cdiv(C, TILE)):
        keys, values, bias, _mass, _logs = _summarize_outside_window(
            index, window, neighbor_tile_count, sums, C
        )
        output, total, row_max = _update_online_softmax(
            _compute_logits(q, keys, bias), values.to(q.dtype), output, total, row_max
        )
    tl.store(
        _get_part_pointers(outputs + query_patches * D, 0),
        output / total[:, None],
        is_query[:, None],
    )
    tl.store(log_totals + query_patches, row_max + tl.log(total), is_query)


@triton.jit
def _compute_attention_gradients(
    query_tile: tl.tuple, k: tensor, v: tensor, bias: tensor
) -> tl.tuple:
    """Return the gradients of the queries, `k`, `v` and `bias`."""
    queries, d_outputs, log_total, mean = query_tile
    # Each is loaded only when it is needed, so that fp32 fits in a desktop GPU's shared memory.
    q = _load_part(queries, 0)
    probabilities = tl.exp(_compute_logits(q, k, bias) - log_total[:, None])
    d_output = _load_part(d_outputs, 0)
    d_logits = probabilities * (_dot(d_output, tl.trans(v), q) - mean[:, None])
    d_v = _dot(tl.trans(probabilities), d_output, q)
    d_k = _dot(tl.trans(d_logits), q, q) * SCALE
    return _dot(d_logits, k, q) * SCALE, d_k, d_v, tl.sum(d_logits, 0)


@kernel
def attend_in_windows_backward(
    tokens: tensor,
    clusters: tensor,
    weights: tensor,
    sums: tensor,
    query_indices: tensor,
    key_indices: tensor,
    is_inside: tensor,
    output_indices: tensor,
    outputs: tensor,
    log_totals: tensor,
    d_outputs: tensor,
    d_tokens: tensor,
    d_weights: tensor,
    d_sums: tensor,
    G: tensor,
    N: tensor,
    C: tensor,
    Q: tensor,
    K: tensor,
) -> None:
    window = (tokens, clusters, weights, key_indices, is_inside, G, N, K)
    neighbor_tile_count = tl.cdiv(K + G, TILE)
    query_patches, is_query = _get_window_queries(query_indices, output_indices, N, Q)
    log_total = tl.load(log_totals + query_patches, is_query, INFINITY)
    mean = tl.sum(
        _load_part(d_outputs + query_patches * D, 0).to(tl.float32)
        * _load_part(outputs + query_patches * D, 0),
        1,
    )
    query_tile = (
        tokens + _get_row_offsets(query_patches, G),
        d_outputs + query_patches * D,
        log_total,
        mean,
    )
    for index in range(neighbor_tile_count):
        neighbors, is_neighbor, k, v, _neighbor_clusters, _w = _load_neighbor_tile(index, window)
        d_q, d_k, d_v, _d_bias = _compute_attention_gradients(
            query_tile, k, v, tl.where(is_neighbor, 0.0, -INFINITY)
        )
        _add_to_part(d_tokens + _get_row_offsets(query_patches, G), 0, d_q, is_query)
        _add_to_part(d_tokens + _get_row_offsets(neighbors, G), 1, d_k, is_neighbor)
        _add_to_part(d_tokens + _get_row_offsets(neighbors, G), 2, d_v, is_neighbor)
    for index in range(tl.cdiv(C, TILE)):
        keys, values, bias, mass, logs = _summarize_outside_window(
            index, window, neighbor_tile_count, sums, C
        )
        d_q, d_keys, d_values, d_bias = _compute_attention_gradients(query_tile, keys, values, bias)
        _add_to_part(d_tokens + _get_row_offsets(query_patches, G), 0, d_q, is_query)
        d_keys = _round_to_dot_precision(d_keys / mass[:, None], tokens)
        d_values = _round_to_dot_precision(d_values / mass[:, None], tokens)
        d_mass = d_bias * (1 + logs) / mass - tl.sum(d_keys * keys + d_values * values, 1)
        d_logs = -d_bias / mass
        cores, is_core = _get_tile_indices(index, C)
        table = d_sums + cores * TABLE_WIDTH
        _add_to_part(table, 0, d_keys, is_core)
        _add_to_part(table, 1, d_values, is_core)
        tl.atomic_add(table + 2 * D, d_mass, is_core, sem="relaxed")
        tl.atomic_add(table + 2 * D + 1, d_logs, is_core, sem="relaxed")
        for neighbor_tile in range(neighbor_tile_count):  # cancels what the sums' backward adds
            neighbors, _is_neighbor, k, v, neighbor_clusters, w = _load_neighbor_tile(
                neighbor_tile, window
            )
            is_in_tile = (neighbor_clusters >= index * TILE) & (
                neighbor_clusters < (index + 1) * TILE
            )
            one_hot = tl.trans(_build_membership_matrix(index, neighbor_clusters, is_in_tile))
            d_k = _dot(one_hot, d_keys, k)
            d_v = _dot(one_hot, d_values, k)
            _add_to_part(
                d_tokens + _get_row_offsets(neighbors, G), 1, -w[:, None] * d_k, is_in_tile
            )
            _add_to_part(
                d_tokens + _get_row_offsets(neighbors, G), 2, -w[:, None] * d_v, is_in_tile
            )
            d_w = tl.sum(d_k * k + d_v * v, 1)
            d_w += tl.sum(
                one_hot
                * (d_mass[None, :] + d_logs[None, :] * (1 + _compute_log_weights(w))[:, None]),
                1,
            )
            tl.atomic_add(d_weights + neighbors, -d_w, is_in_tile, sem="relaxed")


@kernel
def sum_by_cluster_backward(
    tokens: tensor,
    clusters: tensor,
    weights: tensor,
    plain_sums: tensor,
    d_tokens: tensor,
    d_weights: tensor,
    d_sums: tensor,
    d_scores: tensor,
    G: tensor,
    N: tensor,
    C: tensor,
) -> None:
    """Backpropagate from the weighted sums to their members' keys, values and scores."""
    patches, is_valid = _get_tile_indices(tl.program_id(0), N)
    rows = _get_row_offsets(patches, G)
    cores = (_get_head_index() * C + tl.load(clusters + patches)) * TABLE_WIDTH
    w = tl.load(weights + patches).to(tl.float32)
    table = d_sums + cores
    d_keys = _load_part(table, 0)
    d_values = _load_part(table, 1)
    _add_to_part(d_tokens + rows, 1, w[:, None] * d_keys, is_valid)
    _add_to_part(d_tokens + rows, 2, w[:, None] * d_values, is_valid)
    d_w = tl.sum(d_keys * _load_part(tokens + rows, 1) + d_values * _load_part(tokens + rows, 2), 1)
    d_w += tl.load(table + 2 * D) + tl.load(table + 2 * D + 1) * (1 + _compute_log_weights(w))
    d_w += tl.load(d_weights + patches)
    is_unclamped = tl.abs(_compute_scores(tokens + rows, plain_sums + cores)) <= MAX_LOG_WEIGHT
    d_score = tl.where(is_unclamped, d_w * w, 0.0)
    tl.store(d_scores + patches, _round_to_dot_precision(d_score, tokens), is_valid)


@kernel
def weigh_patches_backward(
    clusters: tensor,
    plain_sums: tensor,
    d_scores: tensor,
    moments: tensor,
    d_tokens: tensor,
    G: tensor,
    N: tensor,
    C: tensor,
) -> None:
    """Backpropagate from scores to queries and keys. `moments` are sums weighted by `d_scores`."""
    patches, is_valid = _get_tile_indices(tl.program_id(0), N)
    rows = _get_row_offsets(patches, G)
    cores = (_get_head_index() * C + tl.load(clusters + patches)) * TABLE_WIDTH
    size = tl.load(plain_sums + cores + 2 * D)[:, None]
    mean = tl.load(moments + cores + 2 * D)[:, None] / size
    d_q = _load_part(moments + cores, 1) - mean * _load_part(plain_sums + cores, 1)
    d_k = (tl.load(d_scores + patches)[:, None] - mean) * _load_part(plain_sums + cores, 0)
    _add_to_part(d_tokens + rows, 0, d_q * QUERY_SCALE / size, is_valid)
    _add_to_part(d_tokens + rows, 1, d_k * QUERY_SCALE / size, is_valid)
