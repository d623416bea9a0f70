"""The schedule of batch-invariant decode.

Every work item is computed in splits whose edges lie at fixed key positions, and their partial results are summed in
one fixed order. A token's bits therefore depend on the keys that it sees and on nothing else: not on its neighbours,
not on which workers took its splits, and not on how its request was chunked. After the first splits come *levels* of
splits 2, 3, 4, 6, 8, 12... times as large, two levels to an *octave*, so that a short request has enough splits to
fill the GPU and a long one not too many.

The schedule only decides who computes what. An item with no boundary inside is combined by its worker as it goes. Any
other stores all its partial results in the *pool* for the second kernel, so the pool's size limits which items may be
shared: the longest ones. Boundaries are those of schedule.py, except that several may coincide, and that they carry
three more numbers:

    first_slot, splits, partial_rows    the item's first row in the pool, and the room that it has there
"""

import triton.language as tl

from atom_backend.ops.decode.schedule import REQUEST_BLOCK, measure_requests, query_span, store_boundary
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

# Changing any of these three changes the results' bits.
FIRST_SPLITS = tl.constexpr(32)
LEVEL_SPLITS = tl.constexpr(36)
GROUP_SPLITS = 8  # in a split group, which the Hopper tier sums at a time

RING_SLOTS = GROUP_SPLITS + 3  # a Hopper block's own scratch: a split group, and the float32 sums of those before it
POOL_ROWS_PER_SM = 640  # in float32; the Hopper tier has room for twice as many in float16
SPLIT_COSTS = {16: 1, 32: 4, 64: 4}  # what ending a split costs, in quarters of a tile, by the rows of a tile
# How far above its share a split may take a worker. A narrow tile waits for memory, so it speeds up as others finish.
OVERLOADS = {16: 0.45, 32: 0.125, 64: 0.125}

_MOST_TILES, _MOST_SPLITS = tl.constexpr(2**20), tl.constexpr(1024)  # a longer work item outgrows its schedule
_LEVELS = tl.constexpr(32)  # that hold `_MOST_SPLITS`
_THRESHOLDS, _SHARES = tl.constexpr(32), tl.constexpr(16)  # how many of each the schedule tries
_TILE_COST = tl.constexpr(4)  # the line is measured in quarters of a tile


def first_split_tiles(heads: int) -> int:
    """Storing a partial result costs in proportion to the heads, so more heads get larger splits."""
    return min(max(1 << (heads - 1).bit_length(), 16), 128) // 8


def macros(split_tiles: int) -> dict[str, int]:
    """What the Hopper kernels are told of all this."""
    return {
        "BATCH_INVARIANT": True,
        "SPLIT_TILES": split_tiles,
        "FIRST_SPLITS": FIRST_SPLITS.value,
        "LEVEL_SPLITS": LEVEL_SPLITS.value,
        "GROUP_SPLITS": GROUP_SPLITS,
        "RING_SLOTS": RING_SLOTS,
    }


@device_function
def first_tile_of(split: tl.tensor, split_tiles: tl.tensor) -> tl.tensor:
    later = tl.maximum(split - FIRST_SPLITS, 0)
    octave, place = later // (2 * LEVEL_SPLITS), later % (2 * LEVEL_SPLITS)
    start = place * 2 + tl.maximum(place - LEVEL_SPLITS, 0) + 5 * LEVEL_SPLITS
    return (tl.minimum(split, FIRST_SPLITS) + (start << octave) - 5 * LEVEL_SPLITS) * split_tiles


@device_function
def split_of(tile: tl.tensor, split_tiles: tl.tensor) -> tl.tensor:
    start = tl.maximum(tile // split_tiles - FIRST_SPLITS, 0) + 5 * LEVEL_SPLITS
    octave = ((start // (5 * LEVEL_SPLITS)).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its logarithm
    within = (start >> octave) - 5 * LEVEL_SPLITS
    later = octave * (2 * LEVEL_SPLITS) + tl.minimum(within // 2, (within + LEVEL_SPLITS) // 3)
    return tl.minimum(tile // split_tiles, FIRST_SPLITS) + later


@device_function
def _measure(
    seq_lens: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seqlen_q: tl.tensor,
    requests: tl.tensor,
    heads: tl.tensor,
    group_rows: tl.tensor,
    split_tiles: tl.tensor,
    split_cost: tl.tensor,
    first: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a block of requests: their work items, an item's tiles and cost, and the rows that they need in the pool."""
    items, tiles = measure_requests(seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, first, 0)
    tiles = tl.minimum(tiles, _MOST_TILES)
    request = tl.minimum(first + tl.arange(0, REQUEST_BLOCK), requests - 1)
    _, tokens = query_span(cu_seqlens_q, seqlen_q, request, 2**30 // heads)
    items, splits = items.to(tl.int64), split_of(tiles - 1, split_tiles) + 1
    cost, partial_rows = tiles * _TILE_COST + splits * split_cost, tl.minimum(tokens * heads, group_rows)
    return items, tiles, cost, items * splits * partial_rows


@device_function
def _split_costs(split: tl.tensor, tiles: tl.tensor, split_tiles: tl.tensor, split_cost: tl.tensor) -> tl.tensor:
    size = tl.minimum(first_tile_of(split + 1, split_tiles), tiles) - first_tile_of(split, split_tiles)
    return size * _TILE_COST + split_cost


@device_function
def _room(cost: tl.tensor, share: tl.tensor, overload: tl.tensor) -> tl.tensor:
    """What a split takes of the line: its cost or, if a worker must not get one more than fit, its part of a share."""
    fit = tl.maximum(share // cost, 1)
    return tl.where((fit + 1) * cost - share <= share * overload, cost, tl.cdiv(share, fit))


@device_function
def _levels() -> tuple[tl.tensor, tl.tensor]:
    """Each level's first split and its count of splits, as columns. The first splits count as a level."""
    level = tl.arange(0, _LEVELS)[:, None]
    first_split = tl.maximum(level - 1, 0) * LEVEL_SPLITS + tl.minimum(level, 1) * FIRST_SPLITS
    return first_split, tl.where(level == 0, FIRST_SPLITS, LEVEL_SPLITS)


@device_function
def _sort_splits(
    tiles: tl.tensor, cost: tl.tensor, may_split: tl.tensor, split_tiles: tl.tensor, split_cost: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """An item's splits before the last, `[levels, requests]`, and the last one's cost. An unsplit item has one."""
    last = tl.where(may_split, split_of(tiles - 1, split_tiles), 0)
    first_split, level_splits = _levels()
    counts = tl.minimum(tl.maximum(last[None, :] - first_split, 0), level_splits)
    return counts, tl.where(may_split, _split_costs(last, tiles, split_tiles, split_cost), cost)


@TritonKernel
def atom_decode_invariant_schedule(
    boundaries: params.Pointer,
    seq_lens: params.Pointer,
    cu_seqlens_q: params.Pointer,
    seqlen_q: params.Int,
    requests: params.Int,
    heads: params.Int,
    group_rows: params.Int,
    workers: params.Int,
    split_tiles: params.Int,
    split_cost: params.Int,
    overload: params.Float,
    pool_rows: params.Int,
) -> None:
    """One program finds one boundary. A split, or an item that must stay whole, goes to the worker at its middle."""
    boundary = tl.program_id(0)

    # Items of more than `threshold` tiles may be shared. It is the least power of two that leaves all of them room.
    thresholds = (split_tiles.to(tl.int64) << tl.arange(0, _THRESHOLDS).to(tl.int64))[:, None]
    needed = tl.zeros([_THRESHOLDS, 1], tl.int64)
    line, all_items, dearest = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int32)
    for first in range(0, requests, REQUEST_BLOCK):
        items, tiles, cost, rows = _measure(
            seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, split_tiles, split_cost, first
        )
        line += tl.sum(items * cost)
        all_items += tl.sum(items)
        dearest = tl.maximum(dearest, tl.max(tl.where(items > 0, cost, 0)))
        needed += tl.sum(tl.where(tiles[None, :] > thresholds, rows[None, :], 0), axis=1, keep_dims=True)
    threshold = tl.min(tl.where(needed <= pool_rows, thresholds, 2**40))

    # One work item for each worker is best if that is nearly even, or if none may be shared anyway.
    is_even = (8 * dearest.to(tl.int64) * workers <= 9 * line) | (tl.max(tl.where(needed <= pool_rows, needed, 0)) == 0)
    is_aligned = (all_items <= workers) & is_even

    # A worker takes whole splits, so an even share may not be enough. Take the least share whose line fits the workers.
    even_share = tl.minimum(line // workers + 1, 2**29).to(tl.int32)
    shares = even_share + (even_share.to(tl.int64) * tl.arange(0, _SHARES) // (_SHARES - 1)).to(tl.int32)
    level_counts, lines = tl.zeros([_LEVELS, 1], tl.int32), tl.zeros([_SHARES], tl.int64)
    for first in range(0, requests, REQUEST_BLOCK):
        items, tiles, cost, rows = _measure(
            seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, split_tiles, split_cost, first
        )
        counts, last_cost = _sort_splits(tiles, cost, tiles > threshold, split_tiles, split_cost)
        level_counts += tl.sum(items.to(tl.int32)[None, :] * counts, axis=1, keep_dims=True)  # the pool bounds them
        is_large = last_cost > even_share
        lines += tl.sum(tl.where(is_large, items, 0)) * shares + tl.sum(tl.where(is_large, 0, items * last_cost))
    level_costs = _split_costs(_levels()[0], 2**30, split_tiles, split_cost)
    lines += tl.sum(level_counts.to(tl.int64) * _room(level_costs, shares[None, :], overload), axis=0)
    share = tl.min(tl.where(lines <= shares.to(tl.int64) * workers, shares, 2 * even_share))
    line = tl.max(tl.where(shares == share, lines, 0))
    level_rooms = _room(level_costs, share, overload)
    place = tl.where(is_aligned, boundary.to(tl.int64), boundary * line // workers)

    # Find the request that holds this place. A place past the line's end finds none.
    request, request_items, item_tiles = requests, tl.full([], 1, tl.int64), tl.full([], 1, tl.int32)
    request_start, size, passed = place, tl.full([], 1, tl.int32), tl.zeros([], tl.int64)
    request_slot, request_rows, rows_passed = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for first in range(0, requests, REQUEST_BLOCK):
        items, tiles, cost, rows = _measure(
            seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, split_tiles, split_cost, first
        )
        counts, last_cost = _sort_splits(tiles, cost, tiles > threshold, split_tiles, split_cost)
        cost = tl.sum(counts * level_rooms, axis=0) + tl.where(last_cost > even_share, share, last_cost)
        cost, rows = tl.where(is_aligned, 1, cost), tl.where((tiles > threshold) & ~is_aligned, rows, 0)
        ends = passed + tl.cumsum(items * cost, axis=0)
        block_end = tl.max(ends)
        if (passed <= place) & (place < block_end):
            before = ends <= place
            found = tl.sum(before.to(tl.int32))
            is_own = tl.arange(0, REQUEST_BLOCK) == found
            request = first + found
            request_start = tl.max(tl.where(before, ends, passed))
            request_slot = rows_passed + tl.sum(tl.where(before, rows, 0))
            request_items, request_rows = tl.sum(tl.where(is_own, items, 0)), tl.sum(tl.where(is_own, rows, 0))
            item_tiles, size = tl.sum(tl.where(is_own, tiles, 0)), tl.sum(tl.where(is_own, cost, 0))
        passed = block_end
        rows_passed += tl.sum(rows)

    group = (place - request_start) // size
    item_start, item_rows = request_start + group * size, request_rows // request_items
    splits = tl.where(item_rows > 0, split_of(item_tiles - 1, split_tiles) + 1, 1)
    split = tl.arange(0, _MOST_SPLITS)
    costs = _room(_split_costs(split, 2**30, split_tiles, split_cost), share, overload)
    costs = tl.where(split < splits - 1, costs, 0)
    costs = tl.where(split == splits - 1, size - tl.sum(costs), costs)
    middles = item_start + tl.cumsum(costs, axis=0) - (costs + 1) // 2
    passed_splits = tl.sum((middles < place).to(tl.int32))
    ends_item = passed_splits >= splits
    first_boundary = tl.cdiv((tl.min(middles) + 1) * workers, tl.maximum(line, 1))
    last_boundary = tl.cdiv((tl.max(tl.where(split < splits, middles, 0)) + 1) * workers, tl.maximum(line, 1)) - 1

    tile = tl.where(ends_item, 0, first_tile_of(tl.where(ends_item, 0, passed_splits), split_tiles))
    boundaries = store_boundary(
        boundaries, workers, request, request_items, group + ends_item.to(tl.int64), tile, first_boundary, last_boundary
    )
    tl.store(boundaries + 5, request_slot + group * item_rows)
    tl.store(boundaries + 6, splits)
    tl.store(boundaries + 7, item_rows // splits)
