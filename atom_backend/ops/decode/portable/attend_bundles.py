"""The Triton kernel that walks a worker's stretch of a bundled schedule. See sharing/kernels.py."""

import triton.language as tl

from atom_backend.kernels.triton_math import LOG2_E, finish_softmax, load_rows
from atom_backend.ops.decode.portable.online_softmax import attend_keys
from atom_backend.ops.decode.schedule import BOUNDARY_INTS, BUNDLED_REQUESTS, TILE_KEYS, key_span, query_span
from atom_backend.ops.decode.sharing.kernels import BUNDLE_ROWS, MEMBER_INTS, count_members
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel


@TritonKernel
def atom_decode_portable_bundles(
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
    members: params.Pointer,
    member_tokens: params.Pointer,
    max_seqlen_q: params.Int,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    STEP_KEYS: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    """Grid: (workers,). It takes `atom_decode_portable`'s arguments, and does nothing in a step that is not bundled."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    worker = tl.program_id(0)
    boundaries += worker.to(tl.int64) * BOUNDARY_INTS
    place, tile, places = tl.load(boundaries), tl.load(boundaries + 2), tl.load(boundaries + BUNDLED_REQUESTS)
    end_place, end_tile = tl.load(boundaries + BOUNDARY_INTS), tl.load(boundaries + BOUNDARY_INTS + 2)
    cache_factor = tl.load(kv_scale, has_kv_scale != 0, 1.0)
    logit_factor = tl.load(q_scale, has_q_scale != 0, 1.0) * cache_factor * logit_scale * LOG2_E
    row, columns = tl.arange(0, BUNDLE_ROWS), tl.arange(0, LATENT)
    member_of_row, own_token, head = row // heads // max_seqlen_q, row // heads % max_seqlen_q, row % heads

    while (place < places) & ((place < end_place) | (place == end_place) & (end_tile > 0)):
        bundle = members + place * MEMBER_INTS
        count = count_members(members, place, places)
        if tl.load(bundle + 2) == 0:  # else the worker's stretch starts just after this bundle
            token = tl.load(member_tokens + place * max_seqlen_q + row // heads, member_of_row < count, -1).to(tl.int64)
            real = (token >= 0) & (token < tokens)
            latent_starts = q_latent + token * latent_token + head * latent_head
            latent_queries = load_rows(latent_starts, latent_step, real, LATENT, DTYPE, FNUZ)
            rope_queries = latent_queries  # unread without a rope
            if ROPE > 0:
                rope_starts = q_rope + token * rope_token + head * rope_head
                rope_queries = load_rows(rope_starts, rope_step, real, ROPE, DTYPE, FNUZ)

            row_max = tl.full([BUNDLE_ROWS], float("-inf"), tl.float32)
            row_sum = tl.zeros([BUNDLE_ROWS], tl.float32)
            weighted = tl.zeros([BUNDLE_ROWS, LATENT], tl.float32)
            # The worker's stretch of the bundle's tiles, counted from those of the member at hand.
            start, stop = tile, tl.where(place == end_place, end_tile, 2**30)
            for member in range(count):
                fields = bundle + member * MEMBER_INTS
                request, first_tile = tl.minimum(tl.load(fields), requests - 1), tl.load(fields + 2)
                tiles = tl.load(fields + 3) - first_tile
                if (start < tiles) & (stop > 0):
                    own_row, length = key_span(table_height, table_rows, has_table_rows, seq_lens, most_keys, request)
                    _, new_tokens = query_span(cu_seqlens_q, seqlen_q, request, tokens)
                    visible = tl.where(causal != 0, tl.minimum(length - new_tokens + 1 + own_token, length), length)
                    visible = tl.where(member_of_row < member, 0, visible)
                    common_keys = length
                    for later in range(member + 1, count):
                        common_keys = tl.minimum(common_keys, tl.load(bundle + later * MEMBER_INTS + 2) * TILE_KEYS)
                        visible = tl.where(member_of_row == later, common_keys, visible)
                    start_key = (first_tile + tl.maximum(start, 0)) * TILE_KEYS
                    end_key = tl.where(stop < tiles, tl.minimum((first_tile + stop) * TILE_KEYS, length), length)
                    row_max, row_sum, weighted = attend_keys(
                        row_max, row_sum, weighted, latent_queries, rope_queries, logit_factor, visible, start_key,
                        end_key, table + own_row * table_row, table_step, cache,
                        cache_page, cache_slot, cache_step, pages, page_size, ROPE, STEP_KEYS, DTYPE, FNUZ,
                        SEVERAL_REQUESTS=True,
                    )  # fmt: skip
                start, stop = start - tiles, stop - tiles

            sinks = tl.load(sink + head, tl.where(real, tl.where(tile == 0, has_sink, 0), 0) != 0, float("-inf"))
            factor, row_lse = finish_softmax(row_max, row_sum, sinks)
            weighted *= (factor * cache_factor * value_scale)[:, None]
            if (tile > 0) | (place == end_place):
                slot_rows = tl.where(tile > 0, worker, tl.num_programs(0) + worker).to(tl.int64) * BUNDLE_ROWS + row
                tl.store(partial_out + slot_rows[:, None] * LATENT + columns[None, :], weighted, real[:, None])
                tl.store(partial_lse + slot_rows, row_lse, real)
            else:
                out_starts = out + token * out_token + head * out_head
                tl.store(out_starts[:, None] + columns[None, :] * out_step, weighted, real[:, None])
                tl.store(lse + token * lse_token + head * lse_head, row_lse, tl.where(real, has_lse, 0) != 0)
        place += count
        tile = tl.zeros([], tl.int32)
