"""The portable scoring kernel. It widens e4m3 to float16, which is exact, so it needs no fp8 hardware.

A program serves a group of one request's tokens, and every `splits`-th tile of their keys. It holds a tile while the
group's queries pass, one token at a time, so every score comes from the same instructions whatever the batch.
"""

import triton.language as tl

from atom_backend.kernels.triton_math import dot, load_rows
from atom_backend.ops.indexer.args import HEAD_DIM
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

_DIM = tl.constexpr(HEAD_DIM)


@device_function
def _first_row(
    request: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seqlen_q: tl.tensor,
    requests: tl.tensor,
    first_token: tl.tensor,
    rows: tl.tensor,
) -> tl.tensor:
    """Where a request starts in the slab. Requests -1 and `requests` own the tokens before and after all others."""
    listed = (request >= 0) & (request <= requests)
    offset = tl.load(cu_seqlens_q + request, listed & (seqlen_q < 0), 0)
    token = tl.maximum(tl.where(seqlen_q < 0, offset, request * seqlen_q), first_token)
    return tl.where(request > requests, rows, tl.minimum(token - first_token, rows))


@TritonKernel
def atom_indexer_portable(
    q: params.Rows,
    q_token_stride: params.RowStride,
    q_head_stride: params.RowStride,
    q_step: params.UnitStride,
    k_cache: params.Rows,
    page_stride: params.RowStride,
    weights: params.Pointer,
    weight_stride: params.Long,
    weight_step: params.Long,
    block_table: params.Pointer,
    table_stride: params.Long,
    table_step: params.Long,
    lengths: params.Pointer,
    cu_seqlens_q: params.Pointer,
    table_rows: params.Pointer,
    scores: params.Pointer,
    score_stride: params.Long,
    slab_lengths: params.Pointer,
    slab_table_rows: params.Pointer,
    first_token: params.Int,
    rows: params.Int,
    requests: params.Int,
    seqlen_q: params.Int,  # -1 if `cu_seqlens_q` gives it
    has_table_rows: params.Int,
    table_height: params.Int,
    pages: params.Int,
    keys_per_page: params.Int,
    width: params.Int,
    heads: params.Int,
    HEADS: tl.constexpr,
    GROUP_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    # Request r's groups start at slot `its first row // GROUP_TOKENS + r + 1`, which leaves room for all of them.
    slot, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    request, beyond = tl.full((), -1, tl.int32), tl.minimum(requests + 1, slot)
    while beyond - request > 1:
        middle = (request + beyond) // 2
        start = _first_row(middle, cu_seqlens_q, seqlen_q, requests, first_token, rows)
        has_begun = start // GROUP_TOKENS + middle + 1 <= slot
        request, beyond = tl.where(has_begun, middle, request), tl.where(has_begun, beyond, middle)
    start = _first_row(request, cu_seqlens_q, seqlen_q, requests, first_token, rows)
    start += (slot - start // GROUP_TOKENS - request - 1) * GROUP_TOKENS
    end = tl.minimum(_first_row(request + 1, cu_seqlens_q, seqlen_q, requests, first_token, rows), start + GROUP_TOKENS)

    exists = (request >= 0) & (request < requests)
    table_row = tl.where(has_table_rows != 0, tl.load(table_rows + request, exists & (has_table_rows != 0), 0), request)
    exists &= (table_row >= 0) & (table_row < table_height)
    group = start + tl.arange(0, GROUP_TOKENS)
    sees = group < tl.where(exists, end, start)  # Triton 3.9's interpreter cannot broadcast `exists` into a mask
    seen = tl.minimum(tl.maximum(tl.load(lengths + first_token + group, sees, 0), 0), width)
    if split == 0:
        tl.store(slab_lengths + group, seen, group < end)
        tl.store(slab_table_rows + group, table_row, group < end)

    block_table += table_row.to(tl.int64) * table_stride
    head = tl.arange(0, HEADS)
    longest, first_key = tl.max(seen), split * TILE_KEYS
    while first_key < longest:
        positions = first_key + tl.arange(0, TILE_KEYS)
        page = tl.load(block_table + positions // keys_per_page * table_step, positions < longest, -1)
        is_stored = (page >= 0) & (page < pages)
        page_starts, places = k_cache + page.to(tl.int64) * page_stride, (positions % keys_per_page).to(tl.int64)
        keys = load_rows(page_starts + places * _DIM, 1, is_stored, _DIM, tl.float16, FNUZ)
        scale_starts = page_starts + keys_per_page.to(tl.int64) * _DIM + places * 4
        scales = tl.load(scale_starts.to(tl.pointer_type(tl.float32)), is_stored, 0.0)
        row = start
        while row < end:
            token = (first_token + row).to(tl.int64)
            head_starts = q + token * q_token_stride + head * q_head_stride
            query = load_rows(head_starts, q_step, head < heads, _DIM, tl.float16, FNUZ)
            weight = tl.load(weights + token * weight_stride + head * weight_step, head < heads, 0.0)
            logits = dot(keys, tl.trans(query), tl.zeros((TILE_KEYS, HEADS), tl.float32))
            total = tl.sum(tl.where(logits < 0, 0.0, logits) * weight[None, :], 1)  # unlike a maximum, this keeps NaN
            score = tl.where(is_stored, total * scales, float("-inf"))
            tl.store(scores + row.to(tl.int64) * score_stride + positions, score, positions < longest)
            row += 1
        first_key += splits * TILE_KEYS
