"""The backward's two Triton kernels. Each recomputes the weights `p = exp(scale * q . k - lse)`.

With `dp = grad_out . v` and a row's mean `m = sum(p * dp)`, a logit's gradient is `p * (dp - m)`. The sink is a key of
value 0, so its gradient is `-exp(sink - lse) * m`. One kernel sums over keys and the other over queries: every result
has one writer, and there are no atomics. The grid has the slots and segments of `ops/prefill/portable/kernel.py`.

Every row starts on 16 bytes. `out`, `grad_out` and the gradients are contiguous. `lse`, `means` and `sink_terms` are
float32 `[heads, tokens]`.
"""

import triton.language as tl

from atom_backend.kernels.triton_math import FLOAT16_LIFT, LOG2_E, dot, rounded
from atom_backend.kernels.triton_tiles import load_columns, slot_and_head
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

_LIFT = tl.constexpr(2.0**FLOAT16_LIFT.value)
_LEAST_UNIT = tl.constexpr(2.0**-100)


@device_function
def _fit_to_float16(tile: tl.tensor, unit: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Divides each row by a power of two, its unit, that puts its largest number so far at the top of float16's range.

    Also gives the new units, and what a sum in the old ones shrinks by.
    """
    exponent_bits = tl.max(tl.abs(tile), 1, keep_dims=True).to(tl.int32, bitcast=True) & 0x7F800000
    new_unit = tl.maximum(unit, exponent_bits.to(tl.float32, bitcast=True) * (1 / _LIFT))
    inverse = 1 / new_unit
    return tile * inverse, new_unit, unit * inverse


@device_function
def _offset(cu_seqlens: tl.tensor, index: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + index), 0), tokens)


@device_function
def _find_segment(
    cu_seqlens: tl.tensor, requests: tl.tensor, tokens: tl.tensor, slot: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The segment that owns `slot`, and its rows, by bisection.

    After a search in vectors the compiler could not tell that all threads agree, and the main loops would spill.
    """
    low, high, start, end = 0, requests + 1, 0, tokens
    while low < high:
        middle = (low + high) // 2
        offset = _offset(cu_seqlens, middle, tokens)
        if offset // TILE + middle >= slot:
            high, end = middle, offset
        else:
            low, start = middle + 1, offset
    return low, start, end


@device_function
def _other_side(
    cu_seqlens: tl.tensor, segment: tl.tensor, requests: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the count of a segment's keys, or of its queries. The two outer segments have none."""
    start = _offset(cu_seqlens, tl.maximum(segment - 1, 0), tokens)
    return start, _offset(cu_seqlens, tl.minimum(segment, requests), tokens) - start


@device_function
def _key_tiles(
    first: tl.tensor, keys: tl.tensor, stride: tl.tensor, DIM: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor_descriptor:
    """Loads `[KEYS, COLUMNS]` of one request and head, by TMA where there is one, with zeros past their ends."""
    return tl.make_tensor_descriptor(first, [tl.maximum(keys, 1), DIM], [stride, 1], [KEYS, COLUMNS])


@device_function
def _query_tiles(
    first: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor_descriptor:
    """Likewise, `[1, ROWS, COLUMNS]` of any head."""
    rows = tl.maximum(rows, 1)
    return tl.make_tensor_descriptor(first, [heads, rows, DIM], [head_stride, row_stride, 1], [1, ROWS, COLUMNS])


@device_function
def _store_columns(
    rows: tl.tensor, in_rows: tl.tensor, tile: tl.tensor, FIRST: tl.constexpr, DIM: tl.constexpr
) -> None:
    column = FIRST + tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows[:, None] + column, rounded(tile, rows.dtype.element_ty), in_rows[:, None] & (column < DIM))


@TritonKernel
def atom_backward_queries(
    q: params.Rows,
    q_token_stride: params.RowStride,
    q_head_stride: params.RowStride,
    k: params.Rows,
    k_token_stride: params.RowStride,
    k_head_stride: params.RowStride,
    v: params.Rows,
    v_token_stride: params.RowStride,
    v_head_stride: params.RowStride,
    grad_out: params.Rows,
    lse: params.Pointer,
    means: params.Pointer,
    cu_seqlens_q: params.Pointer,
    cu_seqlens_k: params.Pointer,
    scale: params.Float,
    causal: params.Int,
    requests: params.Int,
    q_tokens: params.Int,
    k_tokens: params.Int,
    heads: params.Int,
    kv_heads: params.Int,
    slots: params.Int,
    heads_per_pass: params.Int,
    out: params.Rows,
    sink: params.Pointer,
    has_sink: params.Int,
    grad_q: params.Rows,
    sink_terms: params.Pointer,
    QK_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    QK_MAIN: tl.constexpr,
    QK_TAIL: tl.constexpr,
    V_BLOCK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Takes a tile of queries through its keys, and writes its rows of `grad_q`, `means` and `sink_terms`."""
    IS_FLOAT16: tl.constexpr = q.dtype.element_ty == tl.float16
    slot, head = slot_and_head(slots, heads, heads_per_pass)
    segment, q_start, q_end = _find_segment(cu_seqlens_q, requests, q_tokens, slot, TILE_ROWS)
    first_row = q_start + (q_end // TILE_ROWS + segment - slot) * TILE_ROWS
    if first_row >= q_end:
        return

    k_start, keys = _other_side(cu_seqlens_k, segment, requests, k_tokens)
    row = first_row + tl.arange(0, TILE_ROWS)
    in_rows = row < q_end
    # How many keys each row sees, and the fewest and most in the tile.
    visible = keys - causal * tl.maximum(q_end - 1 - row, 0)
    fewest = keys - causal * (q_end - 1 - first_row)
    most = keys - causal * tl.maximum(q_end - first_row - TILE_ROWS, 0)

    row = row.to(tl.int64)
    q_rows, dense_rows = q + row * q_token_stride + head * q_head_stride, row * heads + head
    q_main = load_columns(q_rows, in_rows, 1, 0, QK_MAIN, QK_DIM)
    grad_main = tl.zeros([TILE_ROWS, QK_MAIN], tl.float32)
    if QK_TAIL > 0:
        q_tail = load_columns(q_rows, in_rows, 1, QK_MAIN, QK_TAIL, QK_DIM)
        grad_tail = tl.zeros([TILE_ROWS, QK_TAIL], tl.float32)
    upstream = load_columns(grad_out + dense_rows * V_DIM, in_rows, 1, 0, V_BLOCK, V_DIM)
    result = load_columns(out + dense_rows * V_DIM, in_rows, 1, 0, V_BLOCK, V_DIM)
    row_lse = tl.load(lse + head * q_tokens + row, in_rows, 0.0)
    # The loop needs the mean beforehand, and takes it from the rounded output. It sums the exact one on its way.
    rough_mean = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1)
    mean = tl.zeros([TILE_ROWS], tl.float32)

    k += k_start * k_token_stride + head // (heads // kv_heads) * k_head_stride
    v += k_start * v_token_stride + head // (heads // kv_heads) * v_head_stride
    k_main_tiles = _key_tiles(k, keys, k_token_stride, QK_DIM, TILE_KEYS, QK_MAIN)
    if QK_TAIL > 0:
        k_tail_tiles = _key_tiles(k, keys, k_token_stride, QK_DIM, TILE_KEYS, QK_TAIL)
    v_tiles = _key_tiles(v, keys, v_token_stride, V_DIM, TILE_KEYS, V_BLOCK)
    in_tile = tl.arange(0, TILE_KEYS)
    unit = tl.full([TILE_ROWS, 1], _LEAST_UNIT, tl.float32)
    for first_key in range(0, most, TILE_KEYS):
        k_main, values = k_main_tiles.load([first_key, 0]), v_tiles.load([first_key, 0])
        scores = dot(q_main, tl.trans(k_main), tl.zeros([TILE_ROWS, TILE_KEYS], tl.float32))
        if QK_TAIL > 0:
            k_tail = k_tail_tiles.load([first_key, QK_MAIN])
            scores = dot(q_tail, tl.trans(k_tail), scores)
        grad_weights = dot(upstream, tl.trans(values), tl.zeros([TILE_ROWS, TILE_KEYS], tl.float32))
        exponents = scores * (scale * LOG2_E) - (row_lse * LOG2_E)[:, None]
        if first_key + TILE_KEYS > fewest:
            exponents = tl.where(in_tile[None, :] < (visible - first_key)[:, None], exponents, float("-inf"))
        weights = tl.exp2(exponents)
        mean += tl.sum(weights * grad_weights, 1)
        grad_scores = weights * (grad_weights - rough_mean[:, None])
        if IS_FLOAT16:
            grad_scores, unit, decay = _fit_to_float16(grad_scores, unit)
            grad_main *= decay
            if QK_TAIL > 0:
                grad_tail *= decay
        grad_scores = rounded(grad_scores, k_main.dtype)
        grad_main = dot(grad_scores, k_main, grad_main)
        if QK_TAIL > 0:
            grad_tail = dot(grad_scores, k_tail, grad_tail)

    factor = unit * scale if IS_FLOAT16 else scale
    _store_columns(grad_q + dense_rows * QK_DIM, in_rows, grad_main * factor, 0, QK_DIM)
    if QK_TAIL > 0:
        _store_columns(grad_q + dense_rows * QK_DIM, in_rows, grad_tail * factor, QK_MAIN, QK_DIM)
    tl.store(means + head * q_tokens + row, mean, in_rows)
    # A row without keys may have an LSE of -inf, and a sink of +inf lies above its LSE. Both have a mean of 0.
    logit = tl.load(sink + head, has_sink != 0, float("-inf"))
    sink_weight = tl.exp(tl.minimum(logit - tl.where(visible > 0, row_lse, 0.0), 0.0))
    tl.store(sink_terms + head * q_tokens + row, -sink_weight * mean, in_rows)


@TritonKernel
def atom_backward_keys(
    q: params.Rows,
    q_token_stride: params.RowStride,
    q_head_stride: params.RowStride,
    k: params.Rows,
    k_token_stride: params.RowStride,
    k_head_stride: params.RowStride,
    v: params.Rows,
    v_token_stride: params.RowStride,
    v_head_stride: params.RowStride,
    grad_out: params.Rows,
    lse: params.Pointer,
    means: params.Pointer,
    cu_seqlens_q: params.Pointer,
    cu_seqlens_k: params.Pointer,
    scale: params.Float,
    causal: params.Int,
    requests: params.Int,
    q_tokens: params.Int,
    k_tokens: params.Int,
    heads: params.Int,
    kv_heads: params.Int,
    slots: params.Int,
    heads_per_pass: params.Int,
    grad_k: params.Rows,
    grad_v: params.Rows,
    QK_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    QK_MAIN: tl.constexpr,
    QK_TAIL: tl.constexpr,
    V_BLOCK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Takes a tile of keys through the queries that see it, in each head of its group. Scores are `[keys, rows]`."""
    IS_FLOAT16: tl.constexpr = q.dtype.element_ty == tl.float16
    slot, kv_head = slot_and_head(slots, kv_heads, heads_per_pass)
    segment, k_start, k_end = _find_segment(cu_seqlens_k, requests, k_tokens, slot, TILE_KEYS)
    # Tiles fill their slots forwards: under a causal mask the first keys are the heavy ones.
    first_key = k_start + (slot - segment - k_start // TILE_KEYS) * TILE_KEYS
    if first_key >= k_end:
        return

    q_start, rows = _other_side(cu_seqlens_q, segment, requests, q_tokens)
    key = first_key + tl.arange(0, TILE_KEYS)
    in_keys = key < k_end
    # The first of the request's rows to see each key, and the earliest and latest of those in the tile.
    first_viewer = causal * (rows - (k_end - key))
    earliest = causal * tl.maximum(rows - (k_end - first_key), 0)
    latest = causal * (rows - (k_end - first_key) + TILE_KEYS - 1)

    key = key.to(tl.int64)
    k_rows = k + key * k_token_stride + kv_head * k_head_stride
    k_main = load_columns(k_rows, in_keys, 1, 0, QK_MAIN, QK_DIM)
    grad_main = tl.zeros([TILE_KEYS, QK_MAIN], tl.float32)
    if QK_TAIL > 0:
        k_tail = load_columns(k_rows, in_keys, 1, QK_MAIN, QK_TAIL, QK_DIM)
        grad_tail = tl.zeros([TILE_KEYS, QK_TAIL], tl.float32)
    values = load_columns(v + key * v_token_stride + kv_head * v_head_stride, in_keys, 1, 0, V_BLOCK, V_DIM)
    grad_values = tl.zeros([TILE_KEYS, V_BLOCK], tl.float32)

    q += q_start * q_token_stride
    grad_out += q_start.to(tl.int64) * heads * V_DIM
    q_main_tiles = _query_tiles(q, heads, rows, q_head_stride, q_token_stride, QK_DIM, TILE_ROWS, QK_MAIN)
    if QK_TAIL > 0:
        q_tail_tiles = _query_tiles(q, heads, rows, q_head_stride, q_token_stride, QK_DIM, TILE_ROWS, QK_TAIL)
    upstream_tiles = _query_tiles(grad_out, heads, rows, V_DIM, heads * V_DIM, V_DIM, TILE_ROWS, V_BLOCK)
    group, in_tile = heads // kv_heads, tl.arange(0, TILE_ROWS)
    unit = tl.full([TILE_KEYS, 1], _LEAST_UNIT, tl.float32)
    for member in range(group):
        head = kv_head.to(tl.int32) * group + member
        head_start = head.to(tl.int64) * q_tokens + q_start
        for first_row in range(earliest, rows, TILE_ROWS):
            # Rows past the end load as zeros, which add nothing.
            q_main = q_main_tiles.load([head, first_row, 0]).reshape(TILE_ROWS, QK_MAIN)
            upstream = upstream_tiles.load([head, first_row, 0]).reshape(TILE_ROWS, V_BLOCK)
            row_lse = tl.load(lse + head_start + (first_row + in_tile), in_tile < rows - first_row, 0.0)
            mean = tl.load(means + head_start + (first_row + in_tile), in_tile < rows - first_row, 0.0)
            scores = dot(k_main, tl.trans(q_main), tl.zeros([TILE_KEYS, TILE_ROWS], tl.float32))
            if QK_TAIL > 0:
                q_tail = q_tail_tiles.load([head, first_row, QK_MAIN]).reshape(TILE_ROWS, QK_TAIL)
                scores = dot(k_tail, tl.trans(q_tail), scores)
            grad_weights = dot(values, tl.trans(upstream), tl.zeros([TILE_KEYS, TILE_ROWS], tl.float32))
            exponents = scores * (scale * LOG2_E) - (row_lse * LOG2_E)[None, :]
            if first_row < latest:
                exponents = tl.where(in_tile[None, :] >= (first_viewer - first_row)[:, None], exponents, float("-inf"))
            weights = tl.exp2(exponents)
            grad_values = dot(
                rounded(weights * _LIFT if IS_FLOAT16 else weights, upstream.dtype), upstream, grad_values
            )
            grad_scores = weights * (grad_weights - mean[None, :])
            if IS_FLOAT16:
                grad_scores, unit, decay = _fit_to_float16(grad_scores, unit)
                grad_main *= decay
                if QK_TAIL > 0:
                    grad_tail *= decay
            grad_scores = rounded(grad_scores, q_main.dtype)
            grad_main = dot(grad_scores, q_main, grad_main)
            if QK_TAIL > 0:
                grad_tail = dot(grad_scores, q_tail, grad_tail)

    dense_rows = key * kv_heads + kv_head
    factor = unit * scale if IS_FLOAT16 else scale
    _store_columns(grad_k + dense_rows * QK_DIM, in_keys, grad_main * factor, 0, QK_DIM)
    if QK_TAIL > 0:
        _store_columns(grad_k + dense_rows * QK_DIM, in_keys, grad_tail * factor, QK_MAIN, QK_DIM)
    _store_columns(
        grad_v + dense_rows * V_DIM, in_keys, grad_values * (1 / _LIFT) if IS_FLOAT16 else grad_values, 0, V_DIM
    )
