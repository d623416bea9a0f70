"""The Triton kernel that combines split work items' partial results, and fills the rows of no request."""

import triton.language as tl

from atom_backend.kernels.triton_math import LARGEST_SINK
from atom_backend.ops.decode.portable.ordered_sum import fits_pool, splits_for, sum_pool_row
from atom_backend.ops.decode.schedule import BOUNDARY_INTS, BUNDLED_REQUESTS, key_span, query_span
from atom_backend.ops.decode.sharing.kernels import BUNDLE_ROWS, count_members
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

_SPLITS = tl.constexpr(16)  # read at a time
_OFFSETS = tl.constexpr(256)


@device_function
def _combine_row(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    first_boundary: tl.tensor,
    boundary_count: tl.tensor,
    group_rows: tl.tensor,
    row: tl.tensor,
    LATENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    max_lse, weight_sum = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    weighted = tl.zeros([LATENT], tl.float32)
    for first_split in range(0, boundary_count + 1, _SPLITS):
        split = first_split + tl.arange(0, _SPLITS)
        real = split <= boundary_count
        slot = first_boundary - 1 + tl.where(split == 0, tl.num_programs(0), split)
        place = slot.to(tl.int64) * group_rows + row
        lses = tl.load(partial_lse + place, real, float("-inf"))
        outs = tl.load(partial_out + place[:, None] * LATENT + tl.arange(0, LATENT)[None, :], real[:, None], 0.0)
        new_max = tl.maximum(max_lse, tl.max(lses))
        base = tl.where(new_max == float("-inf"), 0.0, new_max)
        weights, decay = tl.exp(lses - base), tl.exp(max_lse - base)
        weight_sum = weight_sum * decay + tl.sum(weights)
        weighted = weighted * decay + tl.sum(weights[:, None] * outs, axis=0)
        max_lse = new_max
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    return weighted / weight_sum, max_lse + tl.log(weight_sum)


@TritonKernel
def atom_decode_portable_combine(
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
    members: params.Pointer,
    member_tokens: params.Pointer,
    max_seqlen_q: params.Int,
    LATENT: tl.constexpr,
    SPLIT_TILES: tl.constexpr,  # 0 unless batch-invariant
) -> None:
    """Grid: (workers, shares). The programs of a work item's boundaries take its rows in turn."""
    boundary, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    columns = tl.arange(0, LATENT) * out_step
    boundaries += boundary.to(tl.int64) * BOUNDARY_INTS
    request = tl.load(boundaries)
    places = tl.where(SPLIT_TILES == 0, tl.load(boundaries + BUNDLED_REQUESTS), 0)
    if (tl.load(boundaries + 2) > 0) & (request < tl.where(places > 0, places, requests)):
        rank, boundary_count = tl.load(boundaries + 3), tl.load(boundaries + 4)
        if places > 0:  # the tokens are a span of `member_tokens`
            first_token, new_tokens = request * max_seqlen_q, count_members(members, request, places) * max_seqlen_q
            group_rows = tl.full([], BUNDLE_ROWS, tl.int32)
        else:
            first_token, new_tokens = query_span(cu_seqlens_q, seqlen_q, request, tokens)
        first_row = tl.load(boundaries + 1) * group_rows
        rows = tl.minimum(new_tokens * heads - first_row, group_rows)
        if SPLIT_TILES > 0:
            _, length = key_span(table_height, table_rows, has_table_rows, seq_lens, most_keys, request)
            splits = splits_for(length, SPLIT_TILES)
            rows = tl.where(fits_pool(boundaries, splits, rows, pool_rows), rows, 0)
        for row in range(share * boundary_count + rank, rows, shares * boundary_count):
            token, head = first_token + (first_row + row) // heads, (first_row + row) % heads
            token = tl.where(places > 0, tl.load(member_tokens + token, places > 0, 0), token).to(tl.int64)
            if (token >= 0) & (token < tokens):
                if SPLIT_TILES > 0:
                    row_out, row_lse = sum_pool_row(partial_out, partial_lse, boundaries, splits, row, LATENT)
                else:
                    row_out, row_lse = _combine_row(
                        partial_out, partial_lse, boundary - rank, boundary_count, group_rows, row, LATENT
                    )
                tl.store(out + token * out_token + head * out_head + columns, row_out)
                tl.store(lse + token * lse_token + head * lse_head, row_lse, has_lse != 0)

    if seqlen_q < 0:  # tokens before the first offset, and from the highest on, are padding
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens_q), 0), tokens)
        end = start
        for first in range(0, requests + 1, _OFFSETS):
            index = first + tl.arange(0, _OFFSETS)
            end = tl.maximum(end, tl.minimum(tl.max(tl.load(cu_seqlens_q + index, index <= requests, 0)), tokens))
        for row in range(boundary * shares + share, (tokens - end + start) * heads, tl.num_programs(0) * shares):
            token, head = row // heads, row % heads
            padding = tl.where(token < start, token, token + end - start).to(tl.int64)
            empty_lse = tl.minimum(tl.load(sink + head, has_sink != 0, float("-inf")), LARGEST_SINK)
            tl.store(out + padding * out_token + head * out_head + columns, 0.0)
            tl.store(lse + padding * lse_token + head * lse_head, empty_lse, has_lse != 0)
