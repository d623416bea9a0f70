"""Shares a step's keys among a fixed number of workers, on the device.

A *unit* is one group of a request's query rows against all of that request's keys, which come in *tiles*. Laid end to
end, the units form a line, and worker w takes the stretch from cut w to cut w + 1. A cut is five numbers:

    request, group, tile    its place on the line; a tile above 0 puts it inside a unit
    rank, count             for a cut inside a unit: it is number `rank` of that unit's `count` cuts

A unit with cuts inside is computed in *pieces*, which a second kernel combines. Worker w stores a piece that starts at
its own cut in slot w, and one that starts at the unit's first tile in slot `workers` + w.

An *aligned* schedule gives each worker one piece at most or, with more units than workers, its share of whole units.
It is used when that is nearly even. Otherwise the line is *streamed*: cut into equal stretches. Kernels read the
lengths themselves, so a schedule made for other lengths is still correct.
"""

import triton.language as tl

from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

TILE_KEYS = tl.constexpr(64)
CUT_INTS = tl.constexpr(8)  # invariant.py uses the last three
PAST_ALL_REQUESTS = tl.constexpr(2**31 - 1)
REQUEST_BLOCK = tl.constexpr(256)  # requests read at a time

_QUOTAS = tl.constexpr(8)  # piece sizes tried for an aligned schedule
_WHOLE = tl.constexpr(2**30)  # a piece size that cuts no unit


@device_function
def query_span(
    cu_seqlens_q: tl.tensor, seqlen_q: tl.tensor, request: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A request's first query token and their count. A negative `seqlen_q` says to read the offsets."""
    ragged = seqlen_q < tl.zeros_like(request)  # some interpreters cannot broadcast a comparison
    start = tl.where(ragged, tl.load(cu_seqlens_q + request, ragged, 0), request * seqlen_q)
    end = tl.where(ragged, tl.load(cu_seqlens_q + request + 1, ragged, 0), start + seqlen_q)
    start = tl.maximum(start, 0)
    return start, tl.maximum(tl.minimum(end, tokens) - start, 0)


@device_function
def key_span(
    table_height: tl.tensor,
    table_rows: tl.tensor,
    has_table_rows: tl.tensor,
    seq_lens: tl.tensor,
    most_keys: tl.tensor,
    request: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A request's row of the table, and how many keys it has there."""
    row = tl.where(has_table_rows != 0, tl.load(table_rows + request, has_table_rows != 0, 0), request)
    length = tl.maximum(tl.minimum(tl.load(seq_lens + request), most_keys), 0)
    return row, tl.where((row >= 0) & (row < table_height), length, 0)


@device_function
def measure_requests(
    seq_lens: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seqlen_q: tl.tensor,
    requests: tl.tensor,
    heads: tl.tensor,
    group_rows: tl.tensor,
    first: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """For a block of requests: the number of units of each, and the tiles in a unit."""
    request = first + tl.arange(0, REQUEST_BLOCK)
    real = request < requests
    request = tl.where(real, request, first)
    _, count = query_span(cu_seqlens_q, seqlen_q, request, 2**30 // heads)
    units = tl.where(real & (count > 0), (count * heads - 1) // group_rows + 1, 0)
    return units, (tl.maximum(tl.load(seq_lens + request), 1) - 1) // TILE_KEYS + 1


@device_function
def _unit_size(tiles: tl.tensor, quota: tl.tensor, splits: tl.tensor, start_cost: tl.tensor) -> tl.tensor:
    """A unit's length on the line: in pieces if the schedule is aligned, else in tiles."""
    pieces = tl.where(splits > 1, tl.minimum(tiles, splits), tl.cdiv(tiles, tl.maximum(quota, 1)))
    return tl.where(quota > 0, pieces, tiles + start_cost)


@device_function
def store_cut(
    cuts: tl.tensor,
    workers: tl.tensor,
    request: tl.tensor,
    request_units: tl.tensor,
    group: tl.tensor,
    tile: tl.tensor,
    first_cut: tl.tensor,
    last_cut: tl.tensor,
) -> tl.tensor:
    """Stores this program's cut, and returns its address. `group` may lie just past the request's last."""
    cut = tl.program_id(0)
    request += (group == request_units).to(tl.int32)

    # The outer cuts take in the requests that have no work now, in case a call gives them some.
    is_last = cut == workers
    request = tl.where(cut == 0, 0, request)
    cuts += cut.to(tl.int64) * CUT_INTS
    tl.store(cuts, tl.where(is_last, PAST_ALL_REQUESTS, request))
    tl.store(cuts + 1, tl.where(group == request_units, 0, group))
    tl.store(cuts + 2, tl.where(is_last, 0, tile))
    tl.store(cuts + 3, cut - first_cut)
    tl.store(cuts + 4, tl.minimum(last_cut, workers - 1) - first_cut + 1)
    return cuts


@TritonKernel
def atom_decode_schedule(
    cuts: params.Pointer,
    seq_lens: params.Pointer,
    cu_seqlens_q: params.Pointer,
    seqlen_q: params.Int,
    requests: params.Int,
    heads: params.Int,
    group_rows: params.Int,
    workers: params.Int,
    splits: params.Int,  # 0 leaves the choice to the policy
    least_tiles: params.Int,
    slack: params.Float,
    start_cost: params.Int,
    margin: params.Int,
) -> None:
    """One program finds one cut. All repeat the short passes over the batch, so that none waits for another."""
    cut = tl.program_id(0)

    all_tiles, all_units, longest = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int32)
    for first in range(0, requests, REQUEST_BLOCK):
        units, tiles = measure_requests(seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, first)
        all_tiles += tl.sum(units.to(tl.int64) * tiles)
        all_units += tl.sum(units).to(tl.int64)
        longest = tl.maximum(longest, tl.max(tl.where(units > 0, tiles, 0)))
    even = tl.maximum(tl.cdiv(all_tiles, workers), least_tiles)
    allowance = even * slack + start_cost  # streaming would make a worker start on one more unit

    # The piece size of an aligned schedule, or 0 to stream. With few units, the smallest that leaves no worker two.
    stays_whole = (all_units > workers) & (tl.cdiv(all_units, workers) * longest <= even + allowance)
    quota = tl.where(splits > 1, 1, tl.where(stays_whole, _WHOLE, 0))
    if (splits <= 1) & (all_units <= workers):
        quotas = even.to(tl.int32) + (tl.arange(0, _QUOTAS) * (allowance / (_QUOTAS - 1)) + 0.5).to(tl.int32)
        quotas = tl.where(splits == 1, _WHOLE, quotas)
        needed = tl.zeros([_QUOTAS], tl.int32)
        for first in range(0, requests, REQUEST_BLOCK):
            units, tiles = measure_requests(seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, first)
            needed += tl.sum(units[None, :] * tl.cdiv(tiles[None, :], quotas[:, None]), axis=1)
        quota = tl.where(tl.min(needed) <= workers, tl.min(tl.where(needed <= workers, quotas, _WHOLE)), 0)

    # When streaming, cut c lies at c * line // busy.
    line = all_tiles + all_units * start_cost
    busy = tl.maximum(tl.minimum(line // least_tiles, workers), 1)
    aligned_place = tl.where(quota == _WHOLE, cut * tl.maximum(all_units, workers) // workers, cut)
    place = tl.where(quota > 0, aligned_place, cut * line // busy)

    # Find the request that holds this place. A place past the line's end finds none.
    request, request_units, unit_tiles = requests, tl.full([], 1, tl.int32), tl.full([], 1, tl.int32)
    request_start, passed = place, tl.zeros([], tl.int64)
    for first in range(0, requests, REQUEST_BLOCK):
        units, tiles = measure_requests(seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, first)
        sizes = units.to(tl.int64) * _unit_size(tiles, quota, splits, start_cost)
        ends = passed + tl.cumsum(sizes, axis=0)
        block_end = tl.max(ends)
        if (passed <= place) & (place < block_end):
            before = ends <= place
            found = tl.sum(before.to(tl.int32))
            request = first + found
            request_start = tl.max(tl.where(before, ends, passed))
            request_units = tl.sum(tl.where(tl.arange(0, REQUEST_BLOCK) == found, units, 0))
            unit_tiles = tl.sum(tl.where(tl.arange(0, REQUEST_BLOCK) == found, tiles, 0))
        passed = block_end

    size = _unit_size(unit_tiles, quota, splits, start_cost)
    group = (place - request_start) // size
    unit_start = request_start + group * size
    if quota > 0:
        tile = (place - unit_start) * unit_tiles // size
        first_cut, last_cut = unit_start + 1, unit_start + size - 1
    else:
        first_tile_at = unit_start + start_cost
        tile = place - first_tile_at
        first_cut = tl.cdiv((first_tile_at + margin) * busy, tl.maximum(line, 1))
        last_cut = tl.cdiv((first_tile_at + unit_tiles - margin + 1) * busy, tl.maximum(line, 1)) - 1
        if (splits == 1) | (tile < margin) | (tile > unit_tiles - margin):
            group += (2 * tile > unit_tiles).to(tl.int64)
            tile = tl.zeros([], tl.int64)
    store_cut(cuts, workers, request, request_units, group, tile, first_cut, last_cut)
