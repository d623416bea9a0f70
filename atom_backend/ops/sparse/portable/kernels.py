"""The Triton kernels: an online softmax over one share of a token's picks, and the combination of the shares."""

import triton.language as tl

from atom_backend.kernels.triton_math import LOG2_E, dot, finish_softmax, lifted, load_rows, merge_weights, rounded
from atom_backend.ops.sparse.portable.keys import load_rope, load_values
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function


@device_function
def _length(lengths: tl.tensor, has_lengths: tl.tensor, token: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(tl.load(lengths + token, has_lengths != 0, width), width), 0)


@TritonKernel
def atom_sparse_portable(
    out: params.Rows,
    out_token: params.RowStride,
    out_head: params.RowStride,
    out_step: params.UnitStride,
    lse: params.Pointer,
    lse_token: params.Long,
    lse_head: params.Long,
    has_lse: params.Int,
    partial_out: params.Rows,
    partial_lse: params.Pointer,
    heads: params.Int,
    splits: params.Int,
    q_latent: params.Rows,
    latent_token: params.RowStride,
    latent_head: params.RowStride,
    latent_step: params.UnitStride,
    q_rope: params.Rows,
    rope_token: params.RowStride,
    rope_head: params.RowStride,
    rope_step: params.UnitStride,
    cache: params.Rows,
    cache_page: params.RowStride,
    cache_row: params.RowStride,
    cache_step: params.UnitStride,
    page_size: params.Int,
    slots: params.Int,
    indices: params.Pointer,
    indices_token: params.Long,
    indices_step: params.Long,
    width: params.Int,
    lengths: params.Pointer,
    has_lengths: params.Int,
    extra_cache: params.Rows,
    extra_page: params.RowStride,
    extra_row: params.RowStride,
    extra_step: params.UnitStride,
    extra_page_size: params.Int,
    extra_slots: params.Int,
    extra_indices: params.Pointer,
    extra_indices_token: params.Long,
    extra_indices_step: params.Long,
    extra_width: params.Int,
    extra_lengths: params.Pointer,
    has_extra_lengths: params.Int,
    sink: params.Pointer,
    has_sink: params.Int,
    kv_scale: params.Pointer,
    has_kv_scale: params.Int,
    logit_scale: params.Float,
    value_scale: params.Float,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    FORMAT: tl.constexpr,
    FNUZ: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP_KEYS: tl.constexpr,
) -> None:
    """Grid: tokens x splits x row tiles. The splits take a token's steps in turn, those of both caches in one line."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    row_tiles = tl.cdiv(heads, TILE_ROWS)
    share = tl.program_id(0) // row_tiles
    token, split = (share // splits).to(tl.int64), share % splits
    head = tl.program_id(0) % row_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS)
    real = head < heads
    latent_starts = q_latent + token * latent_token + head * latent_head
    latent_queries = load_rows(latent_starts, latent_step, real, LATENT, DTYPE, FNUZ)
    if ROPE > 0:
        rope_queries = load_rows(q_rope + token * rope_token + head * rope_head, rope_step, real, ROPE, DTYPE, FNUZ)
    cache_factor = tl.load(kv_scale, has_kv_scale != 0, 1.0)
    logit_factor = cache_factor * logit_scale * LOG2_E
    length = _length(lengths, has_lengths, token, width)
    extra_length = _length(extra_lengths, has_extra_lengths, token, extra_width)
    first_steps = tl.cdiv(length, STEP_KEYS)

    row_max = tl.full([TILE_ROWS], float("-inf"), tl.float32)
    row_sum = tl.zeros([TILE_ROWS], tl.float32)
    weighted = tl.zeros([TILE_ROWS, LATENT], tl.float32)
    for step in range(split, first_steps + tl.cdiv(extra_length, STEP_KEYS), splits):
        in_extra = step >= first_steps
        pick = tl.where(in_extra, step - first_steps, step) * STEP_KEYS + tl.arange(0, STEP_KEYS)
        own_indices = tl.where(in_extra, extra_indices + token * extra_indices_token, indices + token * indices_token)
        counts = pick < tl.where(in_extra, extra_length, length)
        slot = tl.load(own_indices + pick * tl.where(in_extra, extra_indices_step, indices_step), counts, -1)
        seen = (slot >= 0) & (slot < tl.where(in_extra, extra_slots, slots))
        own_page_size = tl.where(in_extra, extra_page_size, page_size)
        pages, rows = (slot // own_page_size).to(tl.int64), (slot % own_page_size).to(tl.int64)
        page_starts = tl.where(in_extra, extra_cache, cache) + pages * tl.where(in_extra, extra_page, cache_page)
        row_stride, key_step = tl.where(in_extra, extra_row, cache_row), tl.where(in_extra, extra_step, cache_step)

        values = load_values(page_starts, rows, row_stride, key_step, own_page_size, seen, LATENT, DTYPE, FORMAT, FNUZ)
        logits = dot(latent_queries, tl.trans(values), tl.zeros([TILE_ROWS, STEP_KEYS], tl.float32))
        if ROPE > 0:
            rope_keys = load_rope(page_starts + rows * row_stride, key_step, seen, LATENT, ROPE, DTYPE, FORMAT, FNUZ)
            logits = dot(rope_queries, tl.trans(rope_keys), logits)
        logits = tl.where(seen[None, :], logits * logit_factor, float("-inf"))

        new_max = tl.maximum(row_max, lifted(tl.max(logits, axis=1), DTYPE))
        base = tl.where(new_max == float("-inf"), 0.0, new_max)
        weights, decay = tl.exp2(logits - base[:, None]), tl.exp2(row_max - base)
        row_sum = row_sum * decay + tl.sum(weights, axis=1)
        weighted = dot(rounded(weights, values.dtype), values, weighted * decay[:, None])
        row_max = new_max

    # Of a token's splits, the first takes the sink.
    sinks = tl.load(sink + head, tl.where(real, tl.where(split == 0, has_sink, 0), 0) != 0, float("-inf"))
    factor, row_lse = finish_softmax(row_max, row_sum, sinks)
    weighted *= (factor * cache_factor * value_scale)[:, None]
    columns = tl.arange(0, LATENT)[None, :]
    if splits > 1:
        place = (token * heads + head) * splits + split
        tl.store(partial_out + place[:, None] * LATENT + columns, weighted, real[:, None])
        tl.store(partial_lse + place, row_lse, real)
    else:
        tl.store(
            (out + token * out_token + head * out_head)[:, None] + columns * out_step,
            rounded(weighted, DTYPE),
            real[:, None],
        )
        tl.store(lse + token * lse_token + head * lse_head, row_lse, tl.where(real, has_lse, 0) != 0)


@TritonKernel
def atom_sparse_portable_combine(
    out: params.Rows,
    out_token: params.RowStride,
    out_head: params.RowStride,
    out_step: params.UnitStride,
    lse: params.Pointer,
    lse_token: params.Long,
    lse_head: params.Long,
    has_lse: params.Int,
    partial_out: params.Rows,
    partial_lse: params.Pointer,
    heads: params.Int,
    splits: params.Int,
    LATENT: tl.constexpr,
) -> None:
    """Grid: tokens x heads."""
    row, columns = tl.program_id(0), tl.arange(0, LATENT)
    row_out, row_lse = tl.zeros([LATENT], tl.float32), tl.full([], float("-inf"), tl.float32)
    for place in range(row * splits, (row + 1) * splits):
        kept, added, row_lse = merge_weights(row_lse, tl.load(partial_lse + place))
        row_out = kept * row_out + added * tl.load(partial_out + place * LATENT + columns)
    token, head = row // heads, row % heads
    tl.store(out + token * out_token + head * out_head + columns * out_step, row_out)
    tl.store(lse + token * lse_token + head * lse_head, row_lse, has_lse != 0)
