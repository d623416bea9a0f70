"""The Triton kernel that combines the pieces of split units, and fills the rows that belong to no request."""

import triton.language as tl

from atom_backend.kernels.triton_math import LARGEST_SINK
from atom_backend.ops.decode.portable.mix import fits_pool, mix_pool_row, pieces_for
from atom_backend.ops.decode.schedule import CUT_INTS, key_span, query_span
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

_PIECES = tl.constexpr(16)  # read at a time
_OFFSETS = tl.constexpr(256)


@device_function
def _combine_row(
    piece_out: tl.tensor,
    piece_lse: tl.tensor,
    first_cut: tl.tensor,
    cut_count: tl.tensor,
    group_rows: tl.tensor,
    row: tl.tensor,
    LATENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    top, total = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    weighted = tl.zeros([LATENT], tl.float32)
    for first_piece in range(0, cut_count + 1, _PIECES):
        piece = first_piece + tl.arange(0, _PIECES)
        real = piece <= cut_count
        slot = first_cut - 1 + tl.where(piece == 0, tl.num_programs(0), piece)
        place = slot.to(tl.int64) * group_rows + row
        lses = tl.load(piece_lse + place, real, float("-inf"))
        outs = tl.load(piece_out + place[:, None] * LATENT + tl.arange(0, LATENT)[None, :], real[:, None], 0.0)
        new_top = tl.maximum(top, tl.max(lses))
        base = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, decay = tl.exp(lses - base), tl.exp(top - base)
        total = total * decay + tl.sum(weights)
        weighted = weighted * decay + tl.sum(weights[:, None] * outs, axis=0)
        top = new_top
    total = tl.where(total == 0, 1.0, total)
    return weighted / total, top + tl.log(total)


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
    piece_out: params.Rows,
    piece_lse: params.Pointer,
    cuts: params.Pointer,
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
    LATENT: tl.constexpr,
    PIECE_TILES: tl.constexpr,  # 0 unless batch-invariant
) -> None:
    """Grid: (workers, shares). The programs of a unit's cuts take its rows in turn."""
    cut, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    columns = tl.arange(0, LATENT) * out_step
    cuts += cut.to(tl.int64) * CUT_INTS
    request = tl.load(cuts)
    if (tl.load(cuts + 2) > 0) & (request < requests):
        first_row, rank, cut_count = tl.load(cuts + 1) * group_rows, tl.load(cuts + 3), tl.load(cuts + 4)
        first_token, new_tokens = query_span(cu_seqlens_q, seqlen_q, request, tokens)
        rows = tl.minimum(new_tokens * heads - first_row, group_rows)
        if PIECE_TILES > 0:
            _, length = key_span(table_height, table_rows, has_table_rows, seq_lens, most_keys, request)
            pieces = pieces_for(length, PIECE_TILES)
            rows = tl.where(fits_pool(cuts, pieces, rows, pool_rows), rows, 0)
        for row in range(share * cut_count + rank, rows, shares * cut_count):
            if PIECE_TILES > 0:
                row_out, row_lse = mix_pool_row(piece_out, piece_lse, cuts, pieces, row, LATENT)
            else:
                row_out, row_lse = _combine_row(piece_out, piece_lse, cut - rank, cut_count, group_rows, row, LATENT)
            token, head = (first_token + (first_row + row) // heads).to(tl.int64), (first_row + row) % heads
            tl.store(out + token * out_token + head * out_head + columns, row_out)
            tl.store(lse + token * lse_token + head * lse_head, row_lse, has_lse != 0)

    if seqlen_q < 0:  # tokens before the first offset, and from the highest on, are padding
        start = tl.minimum(tl.maximum(tl.load(cu_seqlens_q), 0), tokens)
        end = start
        for first in range(0, requests + 1, _OFFSETS):
            index = first + tl.arange(0, _OFFSETS)
            end = tl.maximum(end, tl.minimum(tl.max(tl.load(cu_seqlens_q + index, index <= requests, 0)), tokens))
        for row in range(cut * shares + share, (tokens - end + start) * heads, tl.num_programs(0) * shares):
            token, head = row // heads, row % heads
            padding = tl.where(token < start, token, token + end - start).to(tl.int64)
            empty_lse = tl.minimum(tl.load(sink + head, has_sink != 0, float("-inf")), LARGEST_SINK)
            tl.store(out + padding * out_token + head * out_head + columns, 0.0)
            tl.store(lse + padding * lse_token + head * lse_head, empty_lse, has_lse != 0)
