"""The schedule of batch-invariant decode.

Every unit is computed in pieces whose edges lie at fixed key positions, and the pieces are summed in one fixed order.
A token's bits therefore depend on the keys that it sees and on nothing else: not on its neighbours, not on which
workers took its pieces, and not on how its request was cut into steps. After the first pieces come *levels* of pieces
2, 3, 4, 6, 8, 12... times as large, two levels to an *octave*, so that a short request has enough pieces to fill the
GPU and a long one not too many.

The schedule only decides who computes what. A unit with no cut inside is folded by its worker as it goes. A unit with
cuts stores all its pieces in the *pool* for the second kernel, so the pool's size limits which units may be cut: the
longest ones. Cuts are those of schedule.py, except that several may coincide, and that they carry three more numbers:

    first_slot, pieces, piece_rows    the unit's first row in the pool, and the room that it has there
"""

import triton.language as tl

from atom_backend.ops.decode.schedule import REQUEST_BLOCK, measure_requests, query_span, store_cut
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

# Changing any of these three changes the results' bits.
FIRST_PIECES = tl.constexpr(32)
LEVEL_PIECES = tl.constexpr(36)
CHAPTER_PIECES = 8  # that the Hopper tier sums at a time

RING_PIECES = CHAPTER_PIECES + 3  # a Hopper block's own scratch: a chapter, and the float32 sums of those before it
POOL_ROWS_PER_SM = 640  # in float32; the Hopper tier has room for twice as many in float16
PIECE_COSTS = {16: 1, 32: 4, 64: 4}  # what ending a piece costs, in quarters of a tile, by the rows of a tile
# How far above its share a piece may take a worker. A narrow tile waits for memory, so it speeds up as others finish.
OVERLOADS = {16: 0.45, 32: 0.125, 64: 0.125}

_MOST_TILES, _MOST_PIECES = tl.constexpr(2**20), tl.constexpr(1024)  # a longer unit outgrows its schedule
_LEVELS = tl.constexpr(32)  # that hold `_MOST_PIECES`
_THRESHOLDS, _SHARES = tl.constexpr(32), tl.constexpr(16)  # how many of each the schedule tries
_TILE_COST = tl.constexpr(4)  # the line is measured in quarters of a tile


def first_piece_tiles(heads: int) -> int:
    """Storing a piece costs in proportion to the heads, so more heads get larger pieces."""
    return min(max(1 << (heads - 1).bit_length(), 16), 128) // 8


def macros(piece_tiles: int) -> dict[str, int]:
    """What the Hopper kernels are told of all this."""
    return {
        "BATCH_INVARIANT": True,
        "PIECE_TILES": piece_tiles,
        "FIRST_PIECES": FIRST_PIECES.value,
        "LEVEL_PIECES": LEVEL_PIECES.value,
        "CHAPTER_PIECES": CHAPTER_PIECES,
        "RING_PIECES": RING_PIECES,
    }


@device_function
def first_tile_of(piece: tl.tensor, piece_tiles: tl.tensor) -> tl.tensor:
    later = tl.maximum(piece - FIRST_PIECES, 0)
    octave, place = later // (2 * LEVEL_PIECES), later % (2 * LEVEL_PIECES)
    start = place * 2 + tl.maximum(place - LEVEL_PIECES, 0) + 5 * LEVEL_PIECES
    return (tl.minimum(piece, FIRST_PIECES) + (start << octave) - 5 * LEVEL_PIECES) * piece_tiles


@device_function
def piece_of(tile: tl.tensor, piece_tiles: tl.tensor) -> tl.tensor:
    start = tl.maximum(tile // piece_tiles - FIRST_PIECES, 0) + 5 * LEVEL_PIECES
    octave = ((start // (5 * LEVEL_PIECES)).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its logarithm
    within = (start >> octave) - 5 * LEVEL_PIECES
    later = octave * (2 * LEVEL_PIECES) + tl.minimum(within // 2, (within + LEVEL_PIECES) // 3)
    return tl.minimum(tile // piece_tiles, FIRST_PIECES) + later


@device_function
def _measure(
    seq_lens: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seqlen_q: tl.tensor,
    requests: tl.tensor,
    heads: tl.tensor,
    group_rows: tl.tensor,
    piece_tiles: tl.tensor,
    piece_cost: tl.tensor,
    first: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a block of requests: their units, a unit's tiles and cost, and the rows that they need in the pool."""
    units, tiles = measure_requests(seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, first)
    tiles = tl.minimum(tiles, _MOST_TILES)
    request = tl.minimum(first + tl.arange(0, REQUEST_BLOCK), requests - 1)
    _, tokens = query_span(cu_seqlens_q, seqlen_q, request, 2**30 // heads)
    units, pieces = units.to(tl.int64), piece_of(tiles - 1, piece_tiles) + 1
    cost, piece_rows = tiles * _TILE_COST + pieces * piece_cost, tl.minimum(tokens * heads, group_rows)
    return units, tiles, cost, units * pieces * piece_rows


@device_function
def _piece_costs(piece: tl.tensor, tiles: tl.tensor, piece_tiles: tl.tensor, piece_cost: tl.tensor) -> tl.tensor:
    size = tl.minimum(first_tile_of(piece + 1, piece_tiles), tiles) - first_tile_of(piece, piece_tiles)
    return size * _TILE_COST + piece_cost


@device_function
def _room(cost: tl.tensor, share: tl.tensor, overload: tl.tensor) -> tl.tensor:
    """What a piece takes of the line: its cost or, if a worker must not get one more than fit, its part of a share."""
    fit = tl.maximum(share // cost, 1)
    return tl.where((fit + 1) * cost - share <= share * overload, cost, tl.cdiv(share, fit))


@device_function
def _levels() -> tuple[tl.tensor, tl.tensor]:
    """Each level's first piece and its count of pieces, as columns. The first pieces count as a level."""
    level = tl.arange(0, _LEVELS)[:, None]
    first_piece = tl.maximum(level - 1, 0) * LEVEL_PIECES + tl.minimum(level, 1) * FIRST_PIECES
    return first_piece, tl.where(level == 0, FIRST_PIECES, LEVEL_PIECES)


@device_function
def _sort_pieces(
    tiles: tl.tensor, cost: tl.tensor, may_cut: tl.tensor, piece_tiles: tl.tensor, piece_cost: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A unit's pieces before the last, `[levels, requests]`, and the last one's cost. An uncut unit is one piece."""
    last = tl.where(may_cut, piece_of(tiles - 1, piece_tiles), 0)
    first_piece, level_pieces = _levels()
    counts = tl.minimum(tl.maximum(last[None, :] - first_piece, 0), level_pieces)
    return counts, tl.where(may_cut, _piece_costs(last, tiles, piece_tiles, piece_cost), cost)


@TritonKernel
def atom_decode_invariant_schedule(
    cuts: params.Pointer,
    seq_lens: params.Pointer,
    cu_seqlens_q: params.Pointer,
    seqlen_q: params.Int,
    requests: params.Int,
    heads: params.Int,
    group_rows: params.Int,
    workers: params.Int,
    piece_tiles: params.Int,
    piece_cost: params.Int,
    overload: params.Float,
    pool_rows: params.Int,
) -> None:
    """One program finds one cut. A piece, or a unit that may not be cut, goes to the worker that holds its middle."""
    cut = tl.program_id(0)

    # Units of more than `threshold` tiles may be cut. It is the least power of two that leaves all of them room.
    thresholds = (piece_tiles.to(tl.int64) << tl.arange(0, _THRESHOLDS).to(tl.int64))[:, None]
    needed = tl.zeros([_THRESHOLDS, 1], tl.int64)
    line, all_units, dearest = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int32)
    for first in range(0, requests, REQUEST_BLOCK):
        units, tiles, cost, rows = _measure(
            seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, piece_tiles, piece_cost, first
        )
        line += tl.sum(units * cost)
        all_units += tl.sum(units)
        dearest = tl.maximum(dearest, tl.max(tl.where(units > 0, cost, 0)))
        needed += tl.sum(tl.where(tiles[None, :] > thresholds, rows[None, :], 0), axis=1, keep_dims=True)
    threshold = tl.min(tl.where(needed <= pool_rows, thresholds, 2**40))

    # One unit for each worker is best if that is nearly even, or if none may be cut anyway.
    is_even = (8 * dearest.to(tl.int64) * workers <= 9 * line) | (tl.max(tl.where(needed <= pool_rows, needed, 0)) == 0)
    is_aligned = (all_units <= workers) & is_even

    # A worker takes whole pieces, so an even share may not be enough. Take the least share whose line fits the workers.
    even_share = tl.minimum(line // workers + 1, 2**29).to(tl.int32)
    shares = even_share + (even_share.to(tl.int64) * tl.arange(0, _SHARES) // (_SHARES - 1)).to(tl.int32)
    level_counts, lines = tl.zeros([_LEVELS, 1], tl.int32), tl.zeros([_SHARES], tl.int64)
    for first in range(0, requests, REQUEST_BLOCK):
        units, tiles, cost, rows = _measure(
            seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, piece_tiles, piece_cost, first
        )
        counts, last_cost = _sort_pieces(tiles, cost, tiles > threshold, piece_tiles, piece_cost)
        level_counts += tl.sum(units.to(tl.int32)[None, :] * counts, axis=1, keep_dims=True)  # the pool bounds them
        is_large = last_cost > even_share
        lines += tl.sum(tl.where(is_large, units, 0)) * shares + tl.sum(tl.where(is_large, 0, units * last_cost))
    level_costs = _piece_costs(_levels()[0], 2**30, piece_tiles, piece_cost)
    lines += tl.sum(level_counts.to(tl.int64) * _room(level_costs, shares[None, :], overload), axis=0)
    share = tl.min(tl.where(lines <= shares.to(tl.int64) * workers, shares, 2 * even_share))
    line = tl.max(tl.where(shares == share, lines, 0))
    level_rooms = _room(level_costs, share, overload)
    place = tl.where(is_aligned, cut.to(tl.int64), cut * line // workers)

    # Find the request that holds this place. A place past the line's end finds none.
    request, request_units, unit_tiles = requests, tl.full([], 1, tl.int64), tl.full([], 1, tl.int32)
    request_start, size, passed = place, tl.full([], 1, tl.int32), tl.zeros([], tl.int64)
    request_slot, request_rows, rows_passed = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for first in range(0, requests, REQUEST_BLOCK):
        units, tiles, cost, rows = _measure(
            seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, piece_tiles, piece_cost, first
        )
        counts, last_cost = _sort_pieces(tiles, cost, tiles > threshold, piece_tiles, piece_cost)
        cost = tl.sum(counts * level_rooms, axis=0) + tl.where(last_cost > even_share, share, last_cost)
        cost, rows = tl.where(is_aligned, 1, cost), tl.where((tiles > threshold) & ~is_aligned, rows, 0)
        ends = passed + tl.cumsum(units * cost, axis=0)
        block_end = tl.max(ends)
        if (passed <= place) & (place < block_end):
            before = ends <= place
            found = tl.sum(before.to(tl.int32))
            is_own = tl.arange(0, REQUEST_BLOCK) == found
            request = first + found
            request_start = tl.max(tl.where(before, ends, passed))
            request_slot = rows_passed + tl.sum(tl.where(before, rows, 0))
            request_units, request_rows = tl.sum(tl.where(is_own, units, 0)), tl.sum(tl.where(is_own, rows, 0))
            unit_tiles, size = tl.sum(tl.where(is_own, tiles, 0)), tl.sum(tl.where(is_own, cost, 0))
        passed = block_end
        rows_passed += tl.sum(rows)

    group = (place - request_start) // size
    unit_start, unit_rows = request_start + group * size, request_rows // request_units
    pieces = tl.where(unit_rows > 0, piece_of(unit_tiles - 1, piece_tiles) + 1, 1)
    piece = tl.arange(0, _MOST_PIECES)
    costs = _room(_piece_costs(piece, 2**30, piece_tiles, piece_cost), share, overload)
    costs = tl.where(piece < pieces - 1, costs, 0)
    costs = tl.where(piece == pieces - 1, size - tl.sum(costs), costs)
    middles = unit_start + tl.cumsum(costs, axis=0) - (costs + 1) // 2
    passed_pieces = tl.sum((middles < place).to(tl.int32))
    ends_unit = passed_pieces >= pieces
    first_cut = tl.cdiv((tl.min(middles) + 1) * workers, tl.maximum(line, 1))
    last_cut = tl.cdiv((tl.max(tl.where(piece < pieces, middles, 0)) + 1) * workers, tl.maximum(line, 1)) - 1

    tile = tl.where(ends_unit, 0, first_tile_of(tl.where(ends_unit, 0, passed_pieces), piece_tiles))
    cuts = store_cut(cuts, workers, request, request_units, group + ends_unit.to(tl.int64), tile, first_cut, last_cut)
    tl.store(cuts + 5, request_slot + group * unit_rows)
    tl.store(cuts + 6, pieces)
    tl.store(cuts + 7, unit_rows // pieces)
