"""The Triton kernel that walks a worker's stretch of the schedule, with an online softmax over each split."""

import triton.language as tl

from atom_backend.kernels.triton_math import LOG2_E, finish_softmax, load_rows
from atom_backend.ops.decode.invariant import first_tile_of, split_of
from atom_backend.ops.decode.portable.online_softmax import attend_keys
from atom_backend.ops.decode.portable.ordered_sum import add_partial, finish_sum, fits_pool, splits_for
from atom_backend.ops.decode.schedule import BOUNDARY_INTS, BUNDLED_REQUESTS, TILE_KEYS, key_span, query_span
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel


@TritonKernel
def atom_decode_portable(
    out: params.Rows,
    out_token: params.RowStride,
    out_head: params.RowStride,
    out_step: params.UnitStride,
    lse: params.Pointer,
    lse_token: params.Long,
    lse_head: params.Long,
    has_lse: params.Int,
    sink: params.Pointer,
    has_sink: params.Int,
    partial_out: params.Rows,
    partial_lse: params.Pointer,
    boundaries: params.Pointer,
    cu_seqlens_q: params.Pointer,
    seqlen_q: params.Int,
    requests: params.Int,
    tokens: params.Int,
    heads: params.Int,
    group_rows: params.Int,
    table_height: params.Int,
    table_rows: params.Pointer,
    has_table_rows: params.Int,
    seq_lens: params.Pointer,
    most_keys: params.Int,
    pool_rows: params.Int,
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
    cache_slot: params.RowStride,
    cache_step: params.UnitStride,
    pages: params.Int,
    page_size: params.Int,
    table: params.Pointer,
    table_row: params.Long,
    table_step: params.Long,
    causal: params.Int,
    logit_scale: params.Float,
    value_scale: params.Float,
    q_scale: params.Pointer,
    has_q_scale: params.Int,
    kv_scale: params.Pointer,
    has_kv_scale: params.Int,
    LATENT: tl.constexpr,
    SPLIT_TILES: tl.constexpr,  # 0 unless batch-invariant
    ROPE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP_KEYS: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    """Grid: (workers, row tiles of a group)."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    worker, tile_start = tl.program_id(0), tl.program_id(1) * TILE_ROWS
    boundaries += worker.to(tl.int64) * BOUNDARY_INTS
    request, group, tile = tl.load(boundaries), tl.load(boundaries + 1), tl.load(boundaries + 2)
    if SPLIT_TILES == 0:  # the other kernel takes a bundled step
        request = tl.where(tl.load(boundaries + BUNDLED_REQUESTS) != 0, requests, request)
    boundaries += BOUNDARY_INTS
    end_request, end_group, end_tile = tl.load(boundaries), tl.load(boundaries + 1), tl.load(boundaries + 2)
    cache_factor = tl.load(kv_scale, has_kv_scale != 0, 1.0)
    logit_factor = tl.load(q_scale, has_q_scale != 0, 1.0) * cache_factor * logit_scale * LOG2_E
    columns = tl.arange(0, LATENT)
    groups_of_end_request = end_group + (end_tile > 0).to(tl.int32)

    while (request < requests) & ((request < end_request) | (request == end_request) & (group < groups_of_end_request)):
        first_token, new_tokens = query_span(cu_seqlens_q, seqlen_q, request, tokens)
        first_row = group * group_rows + tile_start
        if first_row < new_tokens * heads:
            row = first_row + tl.arange(0, TILE_ROWS)
            real = row < new_tokens * heads
            token, head = (first_token + row // heads).to(tl.int64), row % heads
            latent_starts = q_latent + token * latent_token + head * latent_head
            latent_queries = load_rows(latent_starts, latent_step, real, LATENT, DTYPE, FNUZ)
            rope_queries = latent_queries  # unread without a rope
            if ROPE > 0:
                rope_starts = q_rope + token * rope_token + head * rope_head
                rope_queries = load_rows(rope_starts, rope_step, real, ROPE, DTYPE, FNUZ)

            own_row, length = key_span(table_height, table_rows, has_table_rows, seq_lens, most_keys, request)
            visible = tl.where(causal != 0, tl.minimum(length - new_tokens + 1 + row // heads, length), length)
            ends_early = (request == end_request) & (group == end_group)
            is_shared = ends_early | (tile > 0)
            end_of_keys = tl.max(visible)

            first_split, end_split = 0, 1
            if SPLIT_TILES > 0:
                boundary = tl.where(tile > 0, boundaries - BOUNDARY_INTS, boundaries)
                splits = splits_for(length, SPLIT_TILES)
                item_rows = tl.minimum(new_tokens * heads - group * group_rows, group_rows)
                is_shared &= fits_pool(boundary, splits, item_rows, pool_rows)
                own_end = tl.where(ends_early, tl.minimum(split_of(end_tile, SPLIT_TILES), splits), splits)
                first_split = split_of(tile, SPLIT_TILES)
                end_split = tl.where(is_shared, own_end, tl.where(tile > 0, 0, splits_for(end_of_keys, SPLIT_TILES)))
            max_lse = tl.full([TILE_ROWS, 1], float("-inf"), tl.float32)
            weight_sum = tl.zeros([TILE_ROWS, 1], tl.float32)
            result = tl.zeros([TILE_ROWS, LATENT], tl.float32)
            result_lse = tl.zeros([TILE_ROWS], tl.float32)
            for split in range(first_split, end_split):
                if SPLIT_TILES > 0:
                    own_split = tl.zeros([], tl.int32) + split
                    start_key = first_tile_of(own_split, SPLIT_TILES) * TILE_KEYS
                    end_key = tl.minimum(end_of_keys, first_tile_of(own_split + 1, SPLIT_TILES) * TILE_KEYS)
                    slot = tl.load(boundary + 5).to(tl.int64) + own_split * tl.load(boundary + 7)
                else:
                    start_key = tile * TILE_KEYS
                    end_key = tl.minimum(end_of_keys, tl.where(ends_early, end_tile * TILE_KEYS, length))
                    slot = tl.where(tile > 0, worker, tl.num_programs(0) + worker).to(tl.int64) * group_rows

                row_max = tl.full([TILE_ROWS], float("-inf"), tl.float32)
                row_sum = tl.zeros([TILE_ROWS], tl.float32)
                weighted = tl.zeros([TILE_ROWS, LATENT], tl.float32)
                row_max, row_sum, weighted = attend_keys(
                    row_max, row_sum, weighted, latent_queries, rope_queries, logit_factor, visible, start_key, end_key,
                    table + own_row * table_row, table_step, cache, cache_page, cache_slot, cache_step, pages,
                    page_size, ROPE, STEP_KEYS, DTYPE, FNUZ, SEVERAL_REQUESTS=False,
                )  # fmt: skip

                # Of a work item's splits, the first takes the sink.
                sinks = tl.load(
                    sink + head, tl.where(real, tl.where(start_key == 0, has_sink, 0), 0) != 0, float("-inf")
                )
                factor, row_lse = finish_softmax(row_max, row_sum, sinks)
                weighted *= (factor * cache_factor * value_scale)[:, None]
                if is_shared:
                    place = slot + tile_start + tl.arange(0, TILE_ROWS)
                    tl.store(partial_out + place[:, None] * LATENT + columns[None, :], weighted, real[:, None])
                    tl.store(partial_lse + place, row_lse, real)
                if SPLIT_TILES > 0:
                    max_lse, weight_sum, result = add_partial(max_lse, weight_sum, result, row_lse[:, None], weighted)
                else:
                    result, result_lse = weighted, row_lse

            if ~is_shared & (tile == 0):
                if SPLIT_TILES > 0:
                    result, combined_lse = finish_sum(max_lse, weight_sum, result)
                    result_lse = tl.reshape(combined_lse, [TILE_ROWS])
                out_starts = out + token * out_token + head * out_head
                tl.store(out_starts[:, None] + columns[None, :] * out_step, result, real[:, None])
                tl.store(lse + token * lse_token + head * lse_head, result_lse, tl.where(real, has_lse, 0) != 0)

        is_last_group = (group + 1) * group_rows >= new_tokens * heads
        request += is_last_group.to(tl.int32)
        group = tl.where(is_last_group, 0, group + 1)
        tile = tl.zeros([], tl.int32)
