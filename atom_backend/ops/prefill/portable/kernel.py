"""The Triton prefill kernel: one block takes one tile of queries through its keys with an online softmax.

The offsets divide the query rows into segments: segment 0 lies before the first request, segment `i + 1` is request
`i`, and the last lies after the last request; the two outer ones have no keys. The grid has slots, each with a block
for every head. Segment `s`, which ends at row `end`, owns the slots up to `end // TILE_ROWS + s` that no earlier one
owns. That is enough for its tiles, and sizes the grid without a look at the lengths. Its tiles fill those slots
backwards, so that under a causal mask the heavy ones start first.
"""

import functools
import math

import torch
import triton.language as tl

from atom_backend.kernels.triton_math import add_values, dot, finish_softmax, lifted, merge_weights, rounded, weighted
from atom_backend.kernels.triton_tiles import Tiles, load_columns, padded, qk_blocks, slot_and_head
from atom_backend.ops.prefill.args import PrefillCall
from atom_backend.runtime import params
from atom_backend.runtime.devices import Processor, processor_of
from atom_backend.runtime.placeholders import or_placeholder
from atom_backend.runtime.strides import lse_strides
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

# Fastest first.
_TILES = (
    Tiles(128, 64, 8, 3),
    Tiles(128, 64, 8, 2),
    Tiles(64, 64, 4, 2),
    Tiles(64, 32, 4, 2),
    Tiles(32, 32, 4, 1),
)
_FLOAT32_TILES = Tiles(16, 16, 4, 1)  # no matrix unit takes float32 at full precision
_WAVES_PER_PASS = 4  # so that a pass's light tiles fill the gaps between its heavy ones


@functools.cache
def choose_tiles(processor: Processor, qk_width: int, v_width: int, dtype: torch.dtype) -> Tiles:
    """The widths include their padding."""
    if dtype == torch.float32 and processor.backend != "interpreter":
        return _FLOAT32_TILES
    for tiles in _TILES:
        if 2 * (tiles.rows * qk_width + tiles.stages * tiles.keys * (qk_width + v_width)) <= processor.shared_bytes:
            return tiles
    return _TILES[-1]


@device_function
def find_segment(
    cu_seqlens_q: tl.tensor, requests: tl.tensor, tokens: tl.tensor, slot: tl.tensor, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The segment that owns `slot`, and its rows."""
    segment, start, searched = requests + 1, 0, 0
    while searched < tl.minimum(segment, requests + 1):
        index = searched + tl.arange(0, 256)
        ends = tl.load(cu_seqlens_q + index, index <= requests, tokens)
        ends = tl.minimum(tl.maximum(ends, 0), tokens)
        segment = tl.minimum(segment, tl.min(tl.where(ends // TILE_ROWS + index >= slot, index, segment)))
        start = tl.maximum(start, tl.max(tl.where(index < segment, ends, 0)))
        searched += 256
    end = tl.load(cu_seqlens_q + segment, segment <= requests, tokens)
    return segment, start, tl.minimum(tl.maximum(end, 0), tokens)


@TritonKernel
def atom_prefill_portable(
    q: params.Rows,
    q_token_stride: params.RowStride,
    q_head_stride: params.RowStride,
    q_dim_stride: params.UnitStride,
    q_rope: params.Rows,
    q_rope_token_stride: params.RowStride,
    q_rope_head_stride: params.RowStride,
    q_rope_dim_stride: params.UnitStride,
    k: params.Rows,
    k_token_stride: params.RowStride,
    k_head_stride: params.RowStride,
    k_dim_stride: params.UnitStride,
    k_rope: params.Rows,
    k_rope_token_stride: params.RowStride,
    k_rope_head_stride: params.RowStride,
    k_rope_dim_stride: params.UnitStride,
    v: params.Rows,
    v_token_stride: params.RowStride,
    v_head_stride: params.RowStride,
    v_dim_stride: params.UnitStride,
    out: params.Rows,
    out_token_stride: params.RowStride,
    out_head_stride: params.RowStride,
    out_dim_stride: params.UnitStride,
    state: params.Rows,
    state_token_stride: params.RowStride,
    state_head_stride: params.RowStride,
    state_dim_stride: params.UnitStride,
    out_lse: params.Pointer,
    out_lse_token_stride: params.Long,
    out_lse_head_stride: params.Long,
    state_lse: params.Pointer,
    state_lse_token_stride: params.Long,
    state_lse_head_stride: params.Long,
    cu_seqlens_q: params.Pointer,
    cu_seqlens_k: params.Pointer,
    sink: params.Pointer,
    scale_log2: params.Float,
    causal: params.Int,
    has_sink: params.Int,
    writes_lse: params.Int,
    requests: params.Int,
    q_tokens: params.Int,
    k_tokens: params.Int,
    state_tokens: params.Int,
    heads: params.Int,
    heads_per_kv_head: params.Int,
    slots: params.Int,
    heads_per_pass: params.Int,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    NOPE_MAIN: tl.constexpr,
    NOPE_TAIL: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    slot, head = slot_and_head(slots, heads, heads_per_pass)
    segment, q_start, q_end = find_segment(cu_seqlens_q, requests, q_tokens, slot, TILE_ROWS)
    first_row = q_start + (q_end // TILE_ROWS + segment - slot) * TILE_ROWS
    if first_row >= q_end:
        return

    is_request = (segment >= 1) & (segment <= requests)
    k_start = tl.minimum(tl.maximum(tl.load(cu_seqlens_k + segment - 1, is_request, 0), 0), k_tokens)
    k_end = tl.minimum(tl.maximum(tl.load(cu_seqlens_k + segment, is_request, 0), k_start), k_tokens)
    keys = k_end - k_start
    row = first_row + tl.arange(0, TILE_ROWS)
    in_rows = row < q_end
    # How many keys each row sees, and the fewest and most in the tile.
    visible = keys - causal * tl.maximum(q_end - 1 - row, 0)
    fewest = tl.maximum(keys - causal * (q_end - 1 - first_row), 0)
    most = keys - causal * tl.maximum(q_end - first_row - TILE_ROWS, 0)
    unmasked = fewest // TILE_KEYS * TILE_KEYS

    q_rows = q + row.to(tl.int64) * q_token_stride + head * q_head_stride
    q_main = load_columns(q_rows, in_rows, q_dim_stride, 0, NOPE_MAIN, NOPE_DIM)
    if NOPE_TAIL > 0:
        q_tail = load_columns(q_rows, in_rows, q_dim_stride, NOPE_MAIN, NOPE_TAIL, NOPE_DIM)
    if ROPE_DIM > 0:
        q_rope_rows = q_rope + row.to(tl.int64) * q_rope_token_stride + head * q_rope_head_stride
        q_last = load_columns(q_rope_rows, in_rows, q_rope_dim_stride, 0, ROPE_BLOCK, ROPE_DIM)
    first_tokens = (k_start + tl.arange(0, TILE_KEYS)).to(tl.int64)
    k += head // heads_per_kv_head * k_head_stride + first_tokens * k_token_stride
    k_rope += head // heads_per_kv_head * k_rope_head_stride + first_tokens * k_rope_token_stride
    v += head // heads_per_kv_head * v_head_stride + first_tokens * v_token_stride

    row_max = tl.full([TILE_ROWS], float("-inf"), tl.float32)  # the largest logit so far, in base 2, `lifted`
    row_sum = tl.zeros([TILE_ROWS], tl.float32)
    accumulator = tl.zeros([TILE_ROWS, V_BLOCK], tl.float32)
    for MASKED in tl.static_range(2):  # first the keys that every row sees, then the diagonal or the ragged end
        for first_key in range(unmasked if MASKED else 0, most if MASKED else unmasked, TILE_KEYS):
            key = first_key + tl.arange(0, TILE_KEYS)
            in_keys = key < most if MASKED else None
            k_rows = k + tl.cast(first_key, tl.int64) * k_token_stride
            v_rows = v + tl.cast(first_key, tl.int64) * v_token_stride
            k_main = load_columns(k_rows, in_keys, k_dim_stride, 0, NOPE_MAIN, NOPE_DIM)
            scores = dot(q_main, tl.trans(k_main), tl.zeros([TILE_ROWS, TILE_KEYS], tl.float32))
            if NOPE_TAIL > 0:
                k_tail = load_columns(k_rows, in_keys, k_dim_stride, NOPE_MAIN, NOPE_TAIL, NOPE_DIM)
                scores = dot(q_tail, tl.trans(k_tail), scores)
            if ROPE_DIM > 0:
                k_rope_rows = k_rope + tl.cast(first_key, tl.int64) * k_rope_token_stride
                k_last = load_columns(k_rope_rows, in_keys, k_rope_dim_stride, 0, ROPE_BLOCK, ROPE_DIM)
                scores = dot(q_last, tl.trans(k_last), scores)
            if MASKED:
                scores = tl.where(key[None, :] < visible[:, None], scores, float("-inf"))
            new_max = tl.maximum(row_max, lifted(tl.max(scores, 1) * scale_log2, q_main.dtype))
            base = tl.where(new_max == float("-inf"), 0.0, new_max)
            weights, decay = tl.exp2(scores * scale_log2 - base[:, None]), tl.exp2(row_max - base)
            row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
            values = load_columns(v_rows, in_keys, v_dim_stride, 0, V_BLOCK, V_DIM)
            accumulator = add_values(rounded(weights, values.dtype), values, accumulator, decay)

    factor, lse = finish_softmax(row_max, row_sum, tl.load(sink + head, has_sink != 0, float("-inf")))
    result = weighted(factor, accumulator)
    row = row.to(tl.int64)
    if first_row < state_tokens:
        in_state = in_rows & (row < state_tokens)
        state_rows = state + row * state_token_stride + head * state_head_stride
        earlier = load_columns(state_rows, in_state, state_dim_stride, 0, V_BLOCK, V_DIM)
        earlier_lse_at = state_lse + row * state_lse_token_stride + head * state_lse_head_stride
        earlier_share, share, lse = merge_weights(tl.load(earlier_lse_at, in_state, float("-inf")), lse)
        result = weighted(earlier_share, earlier) + weighted(share, result)
        tl.debug_barrier()  # several warps may read a state element that one of them overwrites
    column = tl.arange(0, V_BLOCK)[None, :]
    out += (row * out_token_stride + head * out_head_stride)[:, None] + column.to(tl.int64) * out_dim_stride
    tl.store(out, rounded(result, out.dtype.element_ty), in_rows[:, None] & (column < V_DIM))
    if writes_lse != 0:
        tl.store(out_lse + row * out_lse_token_stride + head * out_lse_head_stride, lse, in_rows)


def _parts(first: torch.Tensor, rope: torch.Tensor | None, nope_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views with the same heads. Without a rope part, the other stands in."""
    if rope is not None:
        return first, rope.expand(*first.shape[:2], -1)
    return first, first[..., nope_dim:] if nope_dim < first.shape[2] else first


def prefill_portable(call: PrefillCall) -> None:
    (tokens, heads, _), (k_tokens, kv_heads, v_dim), device = call.q.shape, call.v.shape, call.q.device
    processor = processor_of(device)
    # Whole rows are cut where their blocks meet. At 128 + 64 columns, pairs then need no kernel of their own.
    rope_dim = call.rope_dim or max(call.qk_dim - qk_blocks(call.qk_dim)[0], 0)
    nope_dim = call.qk_dim - rope_dim
    (nope_main, nope_tail), rope_block = qk_blocks(nope_dim), padded(rope_dim) if rope_dim else 0
    (q, q_rope), (k, k_rope) = _parts(call.q, call.q_rope, nope_dim), _parts(call.k, call.k_rope, nope_dim)
    tiles = choose_tiles(processor, nope_main + nope_tail + rope_block, padded(v_dim), call.q.dtype)
    slots = tokens // tiles.rows + call.requests + 2 if tokens else 0
    # Blocks go through all slots for a few heads, whose keys then stay in L2, before they turn to the next few.
    passes = max(1, heads * slots // (_WAVES_PER_PASS * processor.sm_count))
    atom_prefill_portable(
        (slots * heads,),
        *(q, *q.stride(), q_rope, *q_rope.stride()),
        *(k, *k.stride(), k_rope, *k_rope.stride()),
        *(call.v, *call.v.stride()),
        *(call.out, *call.out.stride()),
        *(call.state_out, *call.state_out.stride()),
        *(or_placeholder(call.out_lse, torch.float32, device), *lse_strides(call.out_lse)),
        *(or_placeholder(call.state_lse, torch.float32, device), *lse_strides(call.state_lse)),
        *(call.cu_seqlens_q, call.cu_seqlens_k, or_placeholder(call.sink, torch.float32, device)),
        call.scale * math.log2(math.e),
        *(int(call.causal), int(call.sink is not None), int(call.out_lse is not None)),
        *(call.requests, tokens, k_tokens, call.state_tokens, heads, heads // kv_heads),
        *(slots, -(-heads // passes)),
        NOPE_DIM=nope_dim,
        ROPE_DIM=rope_dim,
        V_DIM=v_dim,
        NOPE_MAIN=nope_main,
        NOPE_TAIL=nope_tail,
        ROPE_BLOCK=rope_block,
        V_BLOCK=padded(v_dim),
        TILE_ROWS=tiles.rows,
        TILE_KEYS=tiles.keys,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
