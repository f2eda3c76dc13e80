"""The equations of `gathered.py` and their gradients, in Triton.

A program works on one head of one image, and reads the `[B, G + N, 3, H, D]` output of the QKV
product in place. A table of *sums* is `[B H, C, 2 D + 4]`. Each core's row holds two weighted sums
of its members' vectors, the sums of `w` and of `w log w`, and padding. `C` is padded to whole
tiles with cores that have no members. Products take the precision of `qkv`; the rest is in fp32.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language import tensor

from mmveca.nn import gathered, kernel_sizes

D = tl.constexpr(kernel_sizes.HEAD_DIMS)
TILE = tl.constexpr(kernel_sizes.TILE)
GLOBAL_TILE = tl.constexpr(kernel_sizes.GLOBAL_TILE)
MAX_CHUNKS = tl.constexpr(kernel_sizes.MAX_CHUNKS)
ROW = tl.constexpr(kernel_sizes.TABLE_WIDTH)
MASS = tl.constexpr(2 * D.value)  # the column of the sum of `w`. That of `w log w` follows it
MIN_DOT_WIDTH = tl.constexpr(16)
QUERY = tl.constexpr(0)
KEY = tl.constexpr(1)
VALUE = tl.constexpr(2)
SCALE = tl.constexpr(D.value**-0.5)
SCORE_SCALE = tl.constexpr(gathered.MEAN_QUERY_SCALE * SCALE.value)
MAX_LOG_WEIGHT = tl.constexpr(gathered.MAX_LOG_WEIGHT)
MIN_MASS = tl.constexpr(gathered.MIN_MASS)
INFINITY = tl.constexpr(float("inf"))
MIN_LOGIT = tl.constexpr(-1e30)  # finite, since a whole tile may lie outside the image

# One compiled kernel serves every image size, and every core count with as many tiles.
kernel = triton.jit(do_not_specialize=["G", "N", "H", "Q", "K", "chunk_count"])


@triton.jit
def _get_head() -> tensor:
    return tl.program_id(1).to(tl.int64)


@triton.jit
def _get_token_pointers(
    base: tensor, tokens: tensor, part: tl.constexpr, PARTS: tl.constexpr, sizes: tl.tuple
) -> tensor:
    """Return pointers to this head's vectors of `tokens` in a `[B, G + N, PARTS, H, D]` tensor."""
    G, N, H = sizes
    first_row = (_get_head() // H * (G + N) * PARTS + part) * H + _get_head() % H
    rows = first_row + tokens.to(tl.int64) * (PARTS * H)
    return base + rows[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def _load_part(qkv: tensor, tokens: tensor, part: tl.constexpr, sizes: tl.tuple) -> tensor:
    return tl.load(_get_token_pointers(qkv, tokens, part, 3, sizes))


@triton.jit
def _list_cores(core_tile: tensor) -> tensor:
    return tl.arange(0, TILE) + core_tile * TILE


@triton.jit
def _get_row_pointers(table: tensor, cores: tensor, CORE_TILES: tl.constexpr) -> tensor:
    return table + _get_head() * (CORE_TILES * TILE * ROW) + cores * ROW


@triton.jit
def _get_sum_pointers(rows: tensor, index: tl.constexpr) -> tensor:
    return rows[:, None] + index * D + tl.arange(0, D)[None, :]


@triton.jit
def _get_tile(index: tensor, count: tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Return indices and a mask. Indices past `count` repeat the last, so loads need no mask."""
    indices = tl.arange(0, SIZE) + index * SIZE
    return tl.minimum(indices, count - 1), indices < count


@triton.jit
def _dot(a: tensor, b: tensor, like: tensor) -> tensor:
    return tl.dot(a.to(like.dtype), b.to(like.dtype), input_precision="tf32")


@triton.jit
def _round_to_dot_precision(x: tensor, qkv: tensor) -> tensor:
    """Round `x` to `_dot`'s input precision, so that subtracting a window from a sum is exact."""
    if qkv.dtype.element_ty == tl.float32:  # TF32 drops the last 13 bits
        x = (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return x.to(qkv.dtype.element_ty)


@triton.jit
def _compute_log_weights(weights: tensor) -> tensor:
    return tl.log(tl.maximum(weights.to(tl.float32), MIN_MASS))


@triton.jit
def _build_membership_matrix(core_tile: tensor, clusters: tensor, weights: tensor) -> tensor:
    """Return `[cores, patches]` for one tile of cores: a member's weight, and otherwise 0."""
    is_member = _list_cores(core_tile)[:, None] == clusters.to(tl.int32)[None, :]
    return tl.where(is_member, weights[None, :].to(tl.float32), 0.0)


@triton.jit
def _create_sums() -> tl.tuple:
    vectors = tl.zeros((TILE, D), tl.float32)
    return vectors, vectors, tl.zeros((TILE, MIN_DOT_WIDTH), tl.float32)


@triton.jit
def _add_members(
    sums: tl.tuple, members: tensor, first: tensor, second: tensor, weights: tensor
) -> tl.tuple:
    """Add a tile of patches to a tile of sums. A sum whose input is None is skipped."""
    first_sum, second_sum, term_sums = sums
    first_sum += _dot(members, first, first)
    if second is not None:
        second_sum += _dot(members, second, first)
    # A product on the tensor cores is cheaper than a reduction across threads.
    columns = tl.arange(0, MIN_DOT_WIDTH)[None, :]
    factors = tl.full((TILE, MIN_DOT_WIDTH), 1.0, tl.float32)
    if weights is not None:
        factors = tl.where(columns == 1, _compute_log_weights(weights)[:, None], factors)
    return first_sum, second_sum, term_sums + _dot(members, factors, first)


@triton.jit
def _unpack_terms(term_sums: tensor) -> tl.tuple:
    """Return the sums of `w` and of `w log w`."""
    columns = tl.arange(0, MIN_DOT_WIDTH)[None, :]
    mass = tl.sum(tl.where(columns == 0, term_sums, 0.0), 1)
    return mass, tl.sum(tl.where(columns == 1, term_sums, 0.0), 1)


@triton.jit
def _store_sums(tables: tensor, sums: tl.tuple, CORE_TILES: tl.constexpr) -> None:
    """Store into this chunk's own table, so that the total repeats exactly."""
    first_sum, second_sum, term_sums = sums
    mass, logs = _unpack_terms(term_sums)
    table = tables + tl.program_id(0).to(tl.int64) * tl.num_programs(1) * (CORE_TILES * TILE * ROW)
    rows = _get_row_pointers(table, _list_cores(tl.program_id(2)), CORE_TILES)
    tl.store(_get_sum_pointers(rows, 0), first_sum)
    tl.store(_get_sum_pointers(rows, 1), second_sum)
    tl.store(rows + MASS, mass)
    tl.store(rows + MASS + 1, logs)


@triton.jit
def _load_sums(table: tensor, core_tile: tensor, CORE_TILES: tl.constexpr) -> tl.tuple:
    rows = _get_row_pointers(table, _list_cores(core_tile), CORE_TILES)
    first_sum = tl.load(_get_sum_pointers(rows, 0))
    return (
        first_sum,
        tl.load(_get_sum_pointers(rows, 1)),
        tl.load(rows + MASS),
        tl.load(rows + MASS + 1),
    )


@kernel
def sum_keys(
    qkv: tensor, clusters: tensor, tables: tensor,
    G: tensor, N: tensor, H: tensor, CORE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the keys over the clusters of the previous layer."""
    sums = _create_sums()
    for index in range(tl.program_id(0), tl.cdiv(N, TILE), tl.num_programs(0)):
        patches, is_patch = _get_tile(index, N, TILE)
        labels = tl.load(clusters + _get_head() * N + patches)
        members = _build_membership_matrix(tl.program_id(2), labels, is_patch)
        sums = _add_members(sums, members, _load_part(qkv, G + patches, KEY, (G, N, H)), None, None)
    _store_sums(tables, sums, CORE_TILES)


@triton.jit
def _load_means(
    key_sums: tensor, core_mask: tensor, centre: tensor, core_tile: tensor, CORE_TILES: tl.constexpr
) -> tl.tuple:
    """Return a tile of centred mean keys, and their squared lengths."""
    total, _second, size, _logs = _load_sums(key_sums, core_tile, CORE_TILES)
    means = (total - size[:, None] * centre) / tl.maximum(size, 1.0)[:, None]
    is_core = tl.load(core_mask + _list_cores(core_tile)) != 0
    return means, tl.where(is_core, tl.sum(means * means, 1), INFINITY)


@triton.jit
def _find_nearest(keys: tensor, means: tensor, lengths: tensor) -> tl.tuple:
    distances = lengths[None, :] - 2 * _dot(keys, tl.trans(means), keys)
    return tl.min(distances, 1, return_indices=True)


@kernel
def assign_clusters(
    qkv: tensor, key_sums: tensor, core_mask: tensor, clusters: tensor, tables: tensor,
    G: tensor, N: tensor, H: tensor, CORE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Take one step of Lloyd's algorithm, and sum the keys and queries over the new clusters."""
    centre = tl.zeros((1, D), tl.float32)
    for core_tile in range(CORE_TILES):
        centre += tl.sum(_load_sums(key_sums, core_tile, CORE_TILES)[0], 0)[None, :] / N
    first_means, first_lengths = _load_means(key_sums, core_mask, centre, 0, CORE_TILES)
    sums = _create_sums()
    for index in range(tl.program_id(0), tl.cdiv(N, TILE), tl.num_programs(0)):
        patches, is_patch = _get_tile(index, N, TILE)
        k = _load_part(qkv, G + patches, KEY, (G, N, H))
        centred = (k - centre).to(k.dtype)
        min_distance, labels = _find_nearest(centred, first_means, first_lengths)
        for core_tile in range(1, CORE_TILES):
            means, lengths = _load_means(key_sums, core_mask, centre, core_tile, CORE_TILES)
            distance, nearest = _find_nearest(centred, means, lengths)
            labels = tl.where(distance < min_distance, nearest + core_tile * TILE, labels)
            min_distance = tl.minimum(distance, min_distance)
        tl.store(clusters + _get_head() * N + patches, labels, is_patch)
        members = _build_membership_matrix(tl.program_id(2), labels, is_patch)
        q = _load_part(qkv, G + patches, QUERY, (G, N, H))
        sums = _add_members(sums, members, k, q, None)
    _store_sums(tables, sums, CORE_TILES)


@kernel
def weigh_patches(
    qkv: tensor, clusters: tensor, plain_sums: tensor, scores: tensor, weights: tensor,
    tables: tensor, G: tensor, N: tensor, H: tensor, CORE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Compute each patch's weight in its cluster, and sum the weighted keys and values."""
    sums = _create_sums()
    for index in range(tl.program_id(0), tl.cdiv(N, TILE), tl.num_programs(0)):
        patches, is_patch = _get_tile(index, N, TILE)
        labels = tl.load(clusters + _get_head() * N + patches)
        k = _load_part(qkv, G + patches, KEY, (G, N, H))
        v = _load_part(qkv, G + patches, VALUE, (G, N, H))
        rows = _get_row_pointers(plain_sums, labels.to(tl.int32), CORE_TILES)
        inverse_size = 1 / tl.load(rows + MASS)
        offsets = k - tl.load(_get_sum_pointers(rows, 0)) * inverse_size[:, None]
        score = (
            tl.sum(tl.load(_get_sum_pointers(rows, 1)) * offsets, 1) * inverse_size * SCORE_SCALE
        )
        w = _round_to_dot_precision(tl.exp(tl.clamp(score, -MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)), qkv)
        tl.store(scores + _get_head() * N + patches, score, is_patch)
        tl.store(weights + _get_head() * N + patches, w, is_patch)
        members = _build_membership_matrix(tl.program_id(2), labels, tl.where(is_patch, w, 0.0))
        sums = _add_members(sums, members, k, v, w)
    _store_sums(tables, sums, CORE_TILES)


@triton.jit
def _compute_logits(q: tensor, k: tensor, bias: tensor) -> tensor:
    return _dot(q, tl.trans(k), q) * SCALE + bias[None, :]


@triton.jit
def _create_softmax(SIZE: tl.constexpr) -> tl.tuple:
    output = tl.zeros((SIZE, D), tl.float32)
    return output, tl.zeros((SIZE,), tl.float32), tl.full((SIZE,), MIN_LOGIT, tl.float32)


@triton.jit
def _update_softmax(state: tl.tuple, q: tensor, k: tensor, v: tensor, bias: tensor) -> tl.tuple:
    """Add a tile of keys and values to an online softmax."""
    output, total, old_max = state
    logits = _compute_logits(q, k, bias)
    new_max = tl.maximum(old_max, tl.max(logits, 1))
    shares = tl.exp(logits - new_max[:, None])
    decay = tl.exp(old_max - new_max)
    return output * decay[:, None] + _dot(shares, v, q), total * decay + tl.sum(shares, 1), new_max


@kernel
def attend_globally(
    qkv: tensor, partial_outputs: tensor, partial_log_totals: tensor,
    G: tensor, N: tensor, H: tensor,
) -> None:  # fmt: skip
    """Let a tile of global tokens attend to one chunk of all tokens."""
    queries, is_query = _get_tile(tl.program_id(2), G, GLOBAL_TILE)
    q = _load_part(qkv, queries, QUERY, (G, N, H))
    state = _create_softmax(GLOBAL_TILE)
    for index in range(tl.program_id(0), tl.cdiv(G + N, TILE), tl.num_programs(0)):
        tokens, is_token = _get_tile(index, G + N, TILE)
        k = _load_part(qkv, tokens, KEY, (G, N, H))
        v = _load_part(qkv, tokens, VALUE, (G, N, H))
        state = _update_softmax(state, q, k, v, tl.where(is_token, 0.0, -INFINITY))
    output, total, max_logit = state
    slots = (_get_head() * G + queries) * tl.num_programs(0) + tl.program_id(0)
    tl.store(
        _get_sum_pointers(partial_outputs + slots * D, 0),
        output / total[:, None],
        is_query[:, None],
    )
    tl.store(partial_log_totals + slots, max_logit + tl.log(total), is_query)


@kernel
def merge_global_chunks(
    partial_outputs: tensor, partial_log_totals: tensor, outputs: tensor, log_totals: tensor,
    chunk_count: tensor, G: tensor, N: tensor, H: tensor,
) -> None:  # fmt: skip
    """Combine the chunks of one global token's softmax."""
    chunks, is_chunk = _get_tile(0, chunk_count, MAX_CHUNKS)
    slots = (_get_head() * G + tl.program_id(0)) * chunk_count + chunks
    logs = tl.load(partial_log_totals + slots, is_chunk, -INFINITY)
    log_total = tl.max(logs, 0) + tl.log(tl.sum(tl.exp(logs - tl.max(logs, 0)), 0))
    parts = (
        tl.load(_get_sum_pointers(partial_outputs + slots * D, 0))
        * tl.exp(logs - log_total)[:, None]
    )
    token = tl.program_id(0) + tl.arange(0, 1)
    tl.store(_get_token_pointers(outputs, token, 0, 1, (G, N, H)), tl.sum(parts, 0)[None, :])
    tl.store(log_totals + _get_head() * (G + N) + tl.program_id(0), log_total)


@triton.jit
def _get_queries(query_indices: tensor, output_indices: tensor, G: tensor, Q: tensor) -> tl.tuple:
    """Return the tokens in this program's tile of a window's queries, and a mask."""
    slots = tl.program_id(2) * TILE + tl.arange(0, TILE)
    patches = tl.load(query_indices + tl.program_id(0) * Q + slots, slots < Q, other=0)
    is_query = (slots < Q) & (tl.load(output_indices + patches) == tl.program_id(0) * Q + slots)
    return G + patches, is_query


@triton.jit
def _load_neighbors(index: tensor, window: tl.tuple) -> tl.tuple:
    """Load a tile of what a window attends to directly: its patches, then the global tokens."""
    qkv, clusters, weights, key_indices, is_inside, G, N, H, K = window
    slots = tl.arange(0, TILE) + index * TILE
    is_global = (slots >= K) & (slots < K + G)
    is_patch = tl.load(is_inside + tl.program_id(0) * K + slots, slots < K, other=0) != 0
    patches = tl.load(key_indices + tl.program_id(0) * K + slots, slots < K, other=0).to(tl.int32)
    tokens = tl.where(is_global, slots - K, G + patches)
    k = _load_part(qkv, tokens, KEY, (G, N, H))
    v = _load_part(qkv, tokens, VALUE, (G, N, H))
    labels = tl.load(clusters + _get_head() * N + patches, is_patch, -1).to(tl.int32)
    w = tl.load(weights + _get_head() * N + patches, is_patch, 0).to(tl.float32)
    return tokens, is_patch | is_global, k, v, labels, w


@triton.jit
def _summarize_clusters(
    table: tensor, core_tile: tensor, window_sums: tl.tuple, CORE_TILES: tl.constexpr
) -> tl.tuple:
    """Return `summarize_clusters` without a window, the inverse mass, and the mean `log w`."""
    key_sum, value_sum, mass, logs = _load_sums(table, core_tile, CORE_TILES)
    window_mass, window_logs = _unpack_terms(window_sums[2])
    key_sum -= window_sums[0]
    value_sum -= window_sums[1]
    mass -= window_mass
    logs -= window_logs
    has_members = mass >= MIN_MASS
    inverse = tl.where(has_members, 1 / tl.maximum(mass, MIN_MASS), 0.0)
    bias = tl.where(has_members, _compute_log_weights(mass) - logs * inverse, -INFINITY)
    return key_sum * inverse[:, None], value_sum * inverse[:, None], bias, inverse, logs * inverse


@kernel
def attend_in_windows(
    qkv: tensor, clusters: tensor, weights: tensor, table: tensor,
    query_indices: tensor, key_indices: tensor, is_inside: tensor, output_indices: tensor,
    outputs: tensor, log_totals: tensor,
    Q: tensor, K: tensor, NEIGHBOR_TILES: tl.constexpr,
    G: tensor, N: tensor, H: tensor, CORE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Let a window attend to its neighbours, and to the cores without those neighbours."""
    window = (qkv, clusters, weights, key_indices, is_inside, G, N, H, K)
    queries, is_query = _get_queries(query_indices, output_indices, G, Q)
    q = _load_part(qkv, queries, QUERY, (G, N, H))
    state = _create_softmax(TILE)
    for core_tile in range(CORE_TILES):
        sums = _create_sums()
        for index in range(NEIGHBOR_TILES):
            _tokens, is_token, k, v, labels, w = _load_neighbors(index, window)
            sums = _add_members(sums, _build_membership_matrix(core_tile, labels, w), k, v, w)
            if core_tile == 0:
                state = _update_softmax(state, q, k, v, tl.where(is_token, 0.0, -INFINITY))
        keys, values, bias, _inverse, _logs = _summarize_clusters(
            table, core_tile, sums, CORE_TILES
        )
        state = _update_softmax(state, q, keys, values, bias)
    output, total, max_logit = state
    tl.store(
        _get_token_pointers(outputs, queries, 0, 1, (G, N, H)),
        output / total[:, None],
        is_query[:, None],
    )
    tl.store(log_totals + _get_head() * (G + N) + queries, max_logit + tl.log(total), is_query)


@triton.jit
def _load_query_tile(
    saved: tl.tuple, queries: tensor, is_query: tensor, sizes: tl.tuple
) -> tl.tuple:
    """Load what `_attend_backward` needs to know of these queries."""
    qkv, outputs, log_totals, d_outputs = saved
    G, N, _H = sizes
    d_output = tl.load(_get_token_pointers(d_outputs, queries, 0, 1, sizes))
    mean = tl.sum(
        d_output.to(tl.float32) * tl.load(_get_token_pointers(outputs, queries, 0, 1, sizes)), 1
    )
    log_total = tl.load(log_totals + _get_head() * (G + N) + queries, is_query, INFINITY)
    return _load_part(qkv, queries, QUERY, sizes), d_output, log_total, mean


@triton.jit
def _attend_backward(query_tile: tl.tuple, k: tensor, v: tensor, bias: tensor) -> tl.tuple:
    """Return the gradients of the queries, `k`, `v` and `bias`."""
    q, d_output, log_total, mean = query_tile
    # The logits are `[keys, queries]`, so that two of the three products need no transposition.
    shares = tl.exp(_dot(k, tl.trans(q), q) * SCALE + bias[:, None] - log_total[None, :])
    d_v = _dot(shares, d_output, q)
    d_logits = shares * (_dot(v, tl.trans(d_output), q) - mean[None, :])
    d_products = (d_logits * SCALE).to(q.dtype)
    return _dot(tl.trans(d_products), k, q), _dot(d_products, q, q), d_v, tl.sum(d_logits, 1)


@triton.jit
def _add_atomically(pointers: tensor, values: tensor, mask: tensor) -> None:
    tl.atomic_add(pointers, values.to(tl.float32), mask, sem="relaxed")


@kernel
def attend_globally_backward(
    qkv: tensor, outputs: tensor, log_totals: tensor, d_outputs: tensor,
    d_pairs: tensor, d_global_queries: tensor, G: tensor, N: tensor, H: tensor,
) -> None:  # fmt: skip
    """Initialise `d_pairs`, the fp32 `[B, G + N, 2, H, D]` gradient of the keys and values."""
    tokens, is_token = _get_tile(tl.program_id(0), G + N, TILE)
    k = _load_part(qkv, tokens, KEY, (G, N, H))
    v = _load_part(qkv, tokens, VALUE, (G, N, H))
    d_keys = tl.zeros((TILE, D), tl.float32)
    d_values = tl.zeros((TILE, D), tl.float32)
    for index in range(tl.cdiv(G, GLOBAL_TILE)):
        queries, is_query = _get_tile(index, G, GLOBAL_TILE)
        query_tile = _load_query_tile(
            (qkv, outputs, log_totals, d_outputs), queries, is_query, (G, N, H)
        )
        d_q, d_k, d_v, _d_bias = _attend_backward(
            query_tile, k, v, tl.where(is_token, 0.0, -INFINITY)
        )
        d_keys += d_k
        d_values += d_v
        rows = d_global_queries + (_get_head() * G + queries) * D
        _add_atomically(_get_sum_pointers(rows, 0), d_q, is_query[:, None])
    tl.store(_get_token_pointers(d_pairs, tokens, 0, 2, (G, N, H)), d_keys, is_token[:, None])
    tl.store(_get_token_pointers(d_pairs, tokens, 1, 2, (G, N, H)), d_values, is_token[:, None])


@kernel
def attend_in_windows_backward(
    qkv: tensor, clusters: tensor, weights: tensor, table: tensor,
    query_indices: tensor, key_indices: tensor, is_inside: tensor, output_indices: tensor,
    outputs: tensor, log_totals: tensor, d_outputs: tensor,
    d_qkv: tensor, d_pairs: tensor, d_weights: tensor, d_table: tensor,
    Q: tensor, K: tensor, NEIGHBOR_TILES: tl.constexpr,
    G: tensor, N: tensor, H: tensor, CORE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Store the queries' gradient, and add to those of the neighbours and of the table."""
    window = (qkv, clusters, weights, key_indices, is_inside, G, N, H, K)
    queries, is_query = _get_queries(query_indices, output_indices, G, Q)
    query_tile = _load_query_tile(
        (qkv, outputs, log_totals, d_outputs), queries, is_query, (G, N, H)
    )
    d_queries = tl.zeros((TILE, D), tl.float32)
    # In fp32, one pass for both paths would not fit a desktop GPU's shared memory.
    USE_SEPARATE_PASSES: tl.constexpr = qkv.dtype.element_ty == tl.float32
    for index in range(NEIGHBOR_TILES if USE_SEPARATE_PASSES else 0):
        tokens, is_token, k, v, _labels, _w = _load_neighbors(index, window)
        direct = _attend_backward(query_tile, k, v, tl.where(is_token, 0.0, -INFINITY))
        d_queries += direct[0]
        _add_atomically(
            _get_token_pointers(d_pairs, tokens, 0, 2, (G, N, H)), direct[1], is_token[:, None]
        )
        _add_atomically(
            _get_token_pointers(d_pairs, tokens, 1, 2, (G, N, H)), direct[2], is_token[:, None]
        )
    for core_tile in range(CORE_TILES):
        sums = _create_sums()
        for index in range(NEIGHBOR_TILES):
            _tokens, _is_token, k, v, labels, w = _load_neighbors(index, window)
            sums = _add_members(sums, _build_membership_matrix(core_tile, labels, w), k, v, w)
        keys, values, bias, inverse, mean_log = _summarize_clusters(
            table, core_tile, sums, CORE_TILES
        )
        d_q, d_keys, d_values, d_bias = _attend_backward(query_tile, keys, values, bias)
        d_queries += d_q
        d_keys = _round_to_dot_precision(d_keys * inverse[:, None], qkv)
        d_values = _round_to_dot_precision(d_values * inverse[:, None], qkv)
        d_mass = d_bias * (1 + mean_log) * inverse - tl.sum(d_keys * keys + d_values * values, 1)
        d_logs = -d_bias * inverse
        rows = _get_row_pointers(d_table, _list_cores(core_tile), CORE_TILES)
        has_members = inverse > 0
        _add_atomically(_get_sum_pointers(rows, 0), d_keys, has_members[:, None])
        _add_atomically(_get_sum_pointers(rows, 1), d_values, has_members[:, None])
        _add_atomically(rows + MASS, d_mass, has_members)
        _add_atomically(rows + MASS + 1, d_logs, has_members)

        # `d_table` reaches all members, so the share of the subtracted ones is taken back here.
        for index in range(NEIGHBOR_TILES):
            tokens, is_token, k, v, labels, w = _load_neighbors(index, window)
            is_member = labels[:, None] == _list_cores(core_tile)[None, :]
            d_terms = d_mass[None, :] + d_logs[None, :] * (1 + _compute_log_weights(w))[:, None]
            d_w = tl.sum(tl.where(is_member, d_terms, 0.0), 1)
            d_k = _dot(is_member.to(tl.float32), d_keys, k)
            d_v = _dot(is_member.to(tl.float32), d_values, k)
            d_w += tl.sum(d_k * k + d_v * v, 1)
            _add_atomically(d_weights + _get_head() * N + tokens - G, -d_w, labels >= 0)
            d_k *= -w[:, None]
            d_v *= -w[:, None]
            if core_tile == 0 and not USE_SEPARATE_PASSES:
                direct = _attend_backward(query_tile, k, v, tl.where(is_token, 0.0, -INFINITY))
                d_queries += direct[0]
                d_k += direct[1]
                d_v += direct[2]
            _add_atomically(
                _get_token_pointers(d_pairs, tokens, 0, 2, (G, N, H)), d_k, is_token[:, None]
            )
            _add_atomically(
                _get_token_pointers(d_pairs, tokens, 1, 2, (G, N, H)), d_v, is_token[:, None]
            )
    tl.store(_get_token_pointers(d_qkv, queries, QUERY, 3, (G, N, H)), d_queries, is_query[:, None])


@kernel
def weigh_patches_backward(
    qkv: tensor, clusters: tensor, scores: tensor, weights: tensor,
    d_weights: tensor, d_table: tensor, d_scores: tensor, tables: tensor,
    G: tensor, N: tensor, H: tensor, CORE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the scores' gradient, and sum the keys with that as their weight."""
    sums = _create_sums()
    for index in range(tl.program_id(0), tl.cdiv(N, TILE), tl.num_programs(0)):
        patches, is_patch = _get_tile(index, N, TILE)
        slots = _get_head() * N + patches
        labels = tl.load(clusters + slots)
        w = tl.load(weights + slots).to(tl.float32)
        k = _load_part(qkv, G + patches, KEY, (G, N, H))
        v = _load_part(qkv, G + patches, VALUE, (G, N, H))
        rows = _get_row_pointers(d_table, labels.to(tl.int32), CORE_TILES)
        d_w = tl.sum(
            tl.load(_get_sum_pointers(rows, 0)) * k + tl.load(_get_sum_pointers(rows, 1)) * v, 1
        )
        d_w += tl.load(rows + MASS) + tl.load(rows + MASS + 1) * (1 + _compute_log_weights(w))
        d_w += tl.load(d_weights + slots)
        is_unclamped = is_patch & (tl.abs(tl.load(scores + slots)) <= MAX_LOG_WEIGHT)
        d_score = _round_to_dot_precision(tl.where(is_unclamped, d_w * w, 0.0), qkv)
        tl.store(d_scores + slots, d_score, is_patch)
        sums = _add_members(
            sums, _build_membership_matrix(tl.program_id(2), labels, d_score), k, None, None
        )
    _store_sums(tables, sums, CORE_TILES)


@kernel
def finish_gradient(
    clusters: tensor, weights: tensor, plain_sums: tensor, moments: tensor,
    d_scores: tensor, d_table: tensor, d_pairs: tensor, d_global_queries: tensor, d_qkv: tensor,
    G: tensor, N: tensor, H: tensor, CORE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Add what reaches a patch through its cluster, and store `d_qkv` in its own precision."""
    tokens, is_token = _get_tile(tl.program_id(0), G + N, TILE)
    is_patch = tokens >= G
    slots = _get_head() * N + tl.maximum(tokens - G, 0)
    labels = tl.load(clusters + slots).to(tl.int32)
    w = tl.load(weights + slots, is_patch, 0).to(tl.float32)[:, None]
    plain_rows = _get_row_pointers(plain_sums, labels, CORE_TILES)
    moment_rows = _get_row_pointers(moments, labels, CORE_TILES)
    d_rows = _get_row_pointers(d_table, labels, CORE_TILES)
    size = tl.load(plain_rows + MASS)
    mean = tl.load(moment_rows + MASS) / size
    scale = tl.where(is_patch, SCORE_SCALE / size, 0.0)

    d_q = tl.load(_get_sum_pointers(moment_rows, 0)) - mean[:, None] * tl.load(
        _get_sum_pointers(plain_rows, 0)
    )
    d_q *= scale[:, None]
    d_q += tl.load(
        _get_token_pointers(d_qkv, tokens, QUERY, 3, (G, N, H)), (is_patch & is_token)[:, None], 0.0
    )
    global_rows = d_global_queries + (_get_head() * G + tokens) * D
    d_q += tl.load(_get_sum_pointers(global_rows, 0), (tokens < G)[:, None], 0.0)
    tl.store(_get_token_pointers(d_qkv, tokens, QUERY, 3, (G, N, H)), d_q, is_token[:, None])

    d_k = tl.load(_get_token_pointers(d_pairs, tokens, 0, 2, (G, N, H))) + w * tl.load(
        _get_sum_pointers(d_rows, 0)
    )
    d_k += ((tl.load(d_scores + slots) - mean) * scale)[:, None] * tl.load(
        _get_sum_pointers(plain_rows, 1)
    )
    tl.store(_get_token_pointers(d_qkv, tokens, KEY, 3, (G, N, H)), d_k, is_token[:, None])
    d_v = tl.load(_get_token_pointers(d_pairs, tokens, 1, 2, (G, N, H))) + w * tl.load(
        _get_sum_pointers(d_rows, 1)
    )
    tl.store(_get_token_pointers(d_qkv, tokens, VALUE, 3, (G, N, H)), d_v, is_token[:, None])
