"""The portable top-k kernel: a program for each row finds the k-th best key a byte at a time, then writes the picks."""

import torch
import triton.language as tl

from atom_backend.ops.topk.args import TopkCall, strides_of
from atom_backend.runtime import params
from atom_backend.runtime.placeholders import or_placeholder
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

BLOCK = 2048


@device_function
def _load_keys(window: tl.tensor, step: tl.tensor, positions: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Unsigned numbers that rank as the scores do: -0 as +0, and NaN lowest. They are as wide as the scores."""
    scores = tl.load(window + positions * step, mask=positions < length, other=0.0)
    if scores.dtype.primitive_bitwidth == 16:
        bits = scores.to(tl.int16, bitcast=True).to(tl.int32) << 16
    else:
        bits = scores.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    keys = tl.where(bits < 0, -magnitude, magnitude).to(tl.uint32, bitcast=True) + 0x80000000
    return tl.where(magnitude > 0x7F800000, 0, keys) >> (32 - scores.dtype.primitive_bitwidth)


@device_function
def _find_threshold(
    window: tl.tensor, step: tl.tensor, length: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The k-th best key, and how many of the scores that have it are picked. With at most k scores, all are."""
    digits = tl.arange(0, 256)
    threshold, need = tl.zeros((), tl.uint32), k
    shift = tl.where(length > k, window.dtype.element_ty.primitive_bitwidth - 8, -8)
    while shift >= 0:
        counts = tl.zeros((256,), tl.int32)
        first = tl.zeros((), tl.int32)
        while first < length:
            positions = first + tl.arange(0, BLOCK)
            leading = _load_keys(window, step, positions, length) >> shift.to(tl.uint32)
            in_running = (positions < length) & (leading >> 8 == threshold)
            counts += tl.histogram((leading & 255).to(tl.int32), 256, mask=in_running)
            first += BLOCK
        digit = tl.max(tl.where(tl.cumsum(counts, reverse=True) >= need, digits, 0))
        need -= tl.sum(tl.where(digits > digit, counts, 0))
        threshold = threshold << 8 | digit.to(tl.uint32)
        shift -= 8
    return threshold, need


@TritonKernel
def atom_topk_portable(
    scores: params.Pointer,
    score_stride: params.Long,
    score_step: params.Long,
    lengths: params.Pointer,
    row_starts: params.Pointer,
    table_rows: params.Pointer,
    offsets: params.Pointer,
    page_table: params.Pointer,
    table_stride: params.Long,
    table_step: params.Long,
    out: params.Pointer,
    out_stride: params.Long,
    out_step: params.Long,
    raw_out: params.Pointer,
    raw_stride: params.Long,
    raw_step: params.Long,
    width: params.Int,
    k: params.Int,
    page_size: params.Int,
    table_height: params.Int,
    longest: params.Int,
    draft_rows: params.Int,
    compress_ratio: params.Int,
    lengths_are_ends: params.Int,
    has_row_starts: params.Int,
    has_table_rows: params.Int,
    has_offsets: params.Int,
    has_table: params.Int,
    has_raw_out: params.Int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    request = row // draft_rows
    start = tl.load(row_starts + row, mask=has_row_starts != 0, other=0)
    table_row = tl.where(has_table_rows != 0, tl.load(table_rows + row, mask=has_table_rows != 0), request)
    offset = tl.load(offsets + row, mask=has_offsets != 0, other=0)
    exists = (start >= 0) & (table_row >= 0) & (table_row < table_height)
    start = tl.maximum(start, 0)
    length = tl.maximum(tl.load(lengths + request), 0) - (draft_rows - 1 - row % draft_rows)
    length = tl.maximum(length, 0) // compress_ratio - start * lengths_are_ends
    length = tl.where(exists, tl.minimum(tl.minimum(length, longest), width - start), 0)

    window = scores + row.to(tl.int64) * score_stride + start.to(tl.int64) * score_step
    page_table += table_row.to(tl.int64) * table_stride
    out += row.to(tl.int64) * out_stride
    raw_out += row.to(tl.int64) * raw_stride
    threshold, ties_left = _find_threshold(window, score_step, length, k, BLOCK)

    written = tl.zeros((), tl.int32)
    first = tl.zeros((), tl.int32)
    while first < length:
        positions = first + tl.arange(0, BLOCK)
        keys = _load_keys(window, score_step, positions, length)
        tied = (keys == threshold).to(tl.int32)
        picked = (positions < length) & ((keys > threshold) | ((keys == threshold) & (tl.cumsum(tied) <= ties_left)))
        places = written + tl.cumsum(picked.to(tl.int32)) - 1
        slots = positions
        if has_table != 0:
            pages = tl.load(page_table + positions // page_size * table_step, mask=picked)
            slots = pages * page_size + positions % page_size
        tl.store(out + places * out_step, slots + offset, mask=picked)
        if has_raw_out != 0:
            tl.store(raw_out + places * raw_step, positions, mask=picked)
        ties_left -= tl.sum(tied)
        written += tl.sum(picked.to(tl.int32))
        first += BLOCK
    while written < k:
        places = written + tl.arange(0, BLOCK)
        tl.store(out + places * out_step, -1, mask=places < k)
        if has_raw_out != 0:
            tl.store(raw_out + places * raw_step, -1, mask=places < k)
        written += BLOCK


def topk_portable(call: TopkCall) -> None:
    scores = call.scores
    optional = (call.row_starts, call.table_rows, call.offsets, call.page_table, call.raw_out)
    row_starts, table_rows, offsets, page_table, raw_out = (
        or_placeholder(tensor, torch.int32, scores.device) for tensor in optional
    )
    atom_topk_portable(
        (len(scores),),
        *(scores, *scores.stride()),
        *(call.lengths, row_starts, table_rows, offsets),
        *(page_table, *strides_of(call.page_table)),
        *(call.out, *call.out.stride()),
        *(raw_out, *strides_of(call.raw_out)),
        *(scores.shape[1], call.k, call.page_size, call.table_height, call.longest),
        *(call.draft_rows, call.compress_ratio, int(call.lengths_are_ends)),
        *(int(tensor is not None) for tensor in optional),
        BLOCK=BLOCK,
        num_warps=8,
    )
