"""Decode's split-KV scheduler: shares a step's keys among a fixed number of workers, on the device.

A *worker* is the blocks, one to four, that walk the same keys. Their query rows make a *group*; see layout.py.

A *work item* is one group of a request's query rows against all of that request's keys, which come in *tiles*. Laid
end to end, the items form a line, and worker w takes the stretch from *boundary* w to w + 1. A boundary is 5 numbers:

    request, group, tile    its place on the line; a tile above 0 puts it inside an item
    rank, count             for a boundary inside an item: it is number `rank` of that item's `count` boundaries

An item with boundaries inside is computed in *splits*, whose partial results a second kernel combines. Worker w stores
the result of a split that starts at its own boundary in slot w, and of one that starts the item in slot `workers` + w.

An *aligned* schedule gives each worker one split at most or, with more items than workers, its share of whole items.
It is used when that is nearly even. Otherwise the line is *streamed* (stream-K): divided into equal stretches. Kernels
read the lengths themselves, so a schedule made for other lengths is still correct.

A request's work items read the same keys, and find them in L2 only if their workers come at about the same time.
Streamed workers would not, so the schedule names a tile at which each may *enter* its stretch, to do the start last.

In a step that shares prefixes, the work items are the bundles of sharing/kernels.py.
"""

import triton.language as tl

from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

TILE_KEYS = tl.constexpr(64)
BOUNDARY_INTS = tl.constexpr(8)  # the five above, and three more, which invariant.py uses in its own way
BUNDLED_REQUESTS = tl.constexpr(5)  # this one is above 0 if `request` is a place among bundles' members
ENTRY_TILE = tl.constexpr(6)  # where the worker enters: in the boundary's item or, if that is below `tile`, the next
PAST_ALL_REQUESTS = tl.constexpr(2**31 - 1)
REQUEST_BLOCK = tl.constexpr(256)  # requests read at a time

# Caps on a request's counts, so that no sum can wrap. The worker that gets the end of a larger one takes all the rest.
_MOST_ITEMS, _MOST_TILES = tl.constexpr(2**14), tl.constexpr(2**24)
_QUOTAS = tl.constexpr(8)  # split sizes tried for an aligned schedule
_WHOLE = tl.constexpr(2**30)  # a split size that leaves every work item whole


@device_function
def query_span(
    cu_seqlens_q: tl.tensor, seqlen_q: tl.tensor, request: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A request's first query token and their count. A negative `seqlen_q` says to read the offsets."""
    ragged = seqlen_q < tl.zeros_like(request)  # some interpreters cannot broadcast a comparison
    start = tl.where(ragged, tl.load(cu_seqlens_q + request, ragged, 0), request * seqlen_q)
    end = tl.where(ragged, tl.load(cu_seqlens_q + request + 1, ragged, 0), start + seqlen_q)
    start = tl.maximum(start, 0)
    return start, tl.maximum(tl.minimum(end, tokens), start) - start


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
    mapped = has_table_rows != tl.zeros_like(request)
    row = tl.where(mapped, tl.load(table_rows + request, mapped, 0), request)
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
    bundled: tl.tensor,  # then the lengths are bundles', and 0 stands for none
) -> tuple[tl.tensor, tl.tensor]:
    """For a block of requests: the number of work items of each, and the tiles in a work item."""
    request = first + tl.arange(0, REQUEST_BLOCK)
    real = request < requests
    request = tl.where(real, request, first)
    _, count = query_span(cu_seqlens_q, seqlen_q, request, 2**30 // heads)
    length = tl.load(seq_lens + request)
    real &= (count > 0) & ((length > 0) | (tl.zeros_like(length) == bundled))
    items, tiles = (count * heads - 1) // group_rows + 1, (tl.maximum(length, 1) - 1) // TILE_KEYS + 1
    return tl.where(real, tl.minimum(items, _MOST_ITEMS), 0), tl.minimum(tiles, _MOST_TILES)


@device_function
def _item_size(tiles: tl.tensor, quota: tl.tensor, num_splits: tl.tensor, start_cost: tl.tensor) -> tl.tensor:
    """A work item's length on the line: in splits if the schedule is aligned, else in tiles."""
    splits = tl.where(num_splits > 1, tl.minimum(tiles, num_splits), tl.cdiv(tiles, tl.maximum(quota, 1)))
    return tl.where(quota > 0, splits, tiles + start_cost)


@device_function
def _entry_tile(
    tile: tl.tensor, end_tile: tl.tensor, last_inner_tile: tl.tensor, line: tl.tensor, busy: tl.tensor
) -> tl.tensor:
    """For a streamed stretch from `tile` to `end_tile`: a multiple of the stretches' length, where others enter too.

    A stretch that reaches the item's end is entered at tile 0 of the next. The Hopper kernel relies on that.
    """
    multiple = tl.cdiv(tile * busy, tl.maximum(line, 1)) * line // busy
    return tl.where(end_tile > last_inner_tile, 0, tl.where(multiple < end_tile, multiple, tile))


@device_function
def store_boundary(
    boundaries: tl.tensor,
    workers: tl.tensor,
    request: tl.tensor,
    request_items: tl.tensor,
    group: tl.tensor,
    tile: tl.tensor,
    first_boundary: tl.tensor,
    last_boundary: tl.tensor,
) -> tl.tensor:
    """Stores this program's boundary, and returns its address. `group` may lie just past the request's last."""
    boundary = tl.program_id(0)
    request += (group == request_items).to(tl.int32)

    # The outer boundaries take in the requests that have no work now, in case a call gives them some.
    is_last = boundary == workers
    request = tl.where(boundary == 0, 0, request)
    boundaries += boundary.to(tl.int64) * BOUNDARY_INTS
    tl.store(boundaries, tl.where(is_last, PAST_ALL_REQUESTS, request))
    tl.store(boundaries + 1, tl.where(group == request_items, 0, group))
    tl.store(boundaries + 2, tl.where(is_last, 0, tile))
    tl.store(boundaries + 3, boundary - first_boundary)
    tl.store(boundaries + 4, tl.minimum(last_boundary, workers - 1) - first_boundary + 1)
    return boundaries


@TritonKernel
def atom_decode_schedule(
    boundaries: params.Pointer,
    seq_lens: params.Pointer,
    cu_seqlens_q: params.Pointer,
    seqlen_q: params.Int,
    requests: params.Int,
    heads: params.Int,
    group_rows: params.Int,
    workers: params.Int,
    num_splits: params.Int,  # 0 leaves the choice to the policy
    least_tiles: params.Int,
    slack: params.Float,
    start_cost: params.Int,
    margin: params.Int,
    may_be_bundled: params.Int,
    bundled_requests: params.Pointer,
    bundle_lens: params.Pointer,
    bundle_slack: params.Float,
    bundle_start_cost: params.Int,
) -> None:
    """One program finds one boundary. All repeat the short passes over the batch, so that none waits for another."""
    boundary = tl.program_id(0)
    bundled = tl.load(bundled_requests, may_be_bundled != 0, 0)
    if bundled != 0:
        seq_lens, seqlen_q, slack, start_cost = bundle_lens, tl.full([], 1, tl.int32), bundle_slack, bundle_start_cost

    all_tiles, all_items = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    longest, second = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, requests, REQUEST_BLOCK):
        items, tiles = measure_requests(seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, first, bundled)
        all_tiles += tl.sum(items.to(tl.int64) * tiles)
        all_items += tl.sum(items).to(tl.int64)
        longest = tl.maximum(longest, tl.max(tl.where(items > 0, tiles, 0)))
        # Of two neighbouring items, the second is spared what a causal mask hides; see `first_row_of` in rows.cuh.
        hidden = (items - 1) * group_rows // (heads * TILE_KEYS)
        second = tl.maximum(second, tl.max(tl.where(items > 0, tiles - hidden, 0)))
    even = tl.maximum(tl.cdiv(all_tiles, workers), least_tiles)
    allowance = even * slack + start_cost  # streaming would make a worker start on one more work item

    # The split size of an aligned schedule, or 0 to stream. With few items, the smallest that leaves no worker two.
    most_items = tl.cdiv(all_items, workers)
    heaviest = (most_items - 1) * longest + tl.where(most_items % 2 == 0, second, longest)
    stays_whole = (all_items > workers) & (heaviest <= even + allowance)
    quota = tl.where(num_splits > 1, 1, tl.where(stays_whole, _WHOLE, 0))
    if (num_splits <= 1) & (all_items <= workers):
        quotas = even.to(tl.int32) + (tl.arange(0, _QUOTAS) * (allowance / (_QUOTAS - 1)) + 0.5).to(tl.int32)
        quotas = tl.where(num_splits == 1, _WHOLE, quotas)
        needed = tl.zeros([_QUOTAS], tl.int32)
        for first in range(0, requests, REQUEST_BLOCK):
            items, tiles = measure_requests(
                seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, first, bundled
            )
            needed += tl.sum(items[None, :] * tl.cdiv(tiles[None, :], quotas[:, None]), axis=1)
        quota = tl.where(tl.min(needed) <= workers, tl.min(tl.where(needed <= workers, quotas, _WHOLE)), 0)

    # When streaming, boundary c lies at c * line // busy.
    line = all_tiles + all_items * start_cost
    busy = tl.maximum(tl.minimum(line // least_tiles, workers), 1)
    aligned_place = tl.where(quota == _WHOLE, boundary * tl.maximum(all_items, workers) // workers, boundary)
    place = tl.where(quota > 0, aligned_place, boundary * line // busy)

    # Find the request that holds this place. A place past the line's end finds none.
    request, request_items, item_tiles = requests, tl.full([], 1, tl.int32), tl.full([], 1, tl.int32)
    request_start, passed = place, tl.zeros([], tl.int64)
    for first in range(0, requests, REQUEST_BLOCK):
        items, tiles = measure_requests(seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, first, bundled)
        sizes = items.to(tl.int64) * _item_size(tiles, quota, num_splits, start_cost)
        ends = passed + tl.cumsum(sizes, axis=0)
        block_end = tl.max(ends)
        if (passed <= place) & (place < block_end):
            before = ends <= place
            found = tl.sum(before.to(tl.int32))
            request = first + found
            request_start = tl.max(tl.where(before, ends, passed))
            request_items = tl.sum(tl.where(tl.arange(0, REQUEST_BLOCK) == found, items, 0))
            item_tiles = tl.sum(tl.where(tl.arange(0, REQUEST_BLOCK) == found, tiles, 0))
        passed = block_end

    size = _item_size(item_tiles, quota, num_splits, start_cost)
    group = (place - request_start) // size
    item_start = request_start + group * size
    if quota > 0:
        tile = (place - item_start) * item_tiles // size
        first_boundary, last_boundary = item_start + 1, item_start + size - 1
        entry_tile = tile
    else:
        first_tile_at = item_start + start_cost
        tile = place - first_tile_at
        first_boundary = tl.cdiv((first_tile_at + margin) * busy, tl.maximum(line, 1))
        last_boundary = tl.cdiv((first_tile_at + item_tiles - margin + 1) * busy, tl.maximum(line, 1)) - 1
        if (num_splits == 1) | (tile < margin) | (tile > item_tiles - margin):
            group += (2 * tile > item_tiles).to(tl.int64)
            tile = tl.zeros([], tl.int64)
        entry_tile = tile
        if request_items > 1:
            end_tile = (boundary + 1) * line // busy - first_tile_at
            entry_tile = _entry_tile(tile, end_tile, item_tiles - margin, line, busy)
    stored = store_boundary(boundaries, workers, request, request_items, group, tile, first_boundary, last_boundary)
    tl.store(stored + BUNDLED_REQUESTS, bundled)
    tl.store(stored + ENTRY_TILE, entry_tile)
