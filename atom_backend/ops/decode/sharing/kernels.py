"""Finds the requests that share cached prefixes, on the device, and packs them into bundles.

A *bundle* is a few requests whose query rows lie side by side in one wide tile. It is one work item. Its keys are those
of its first member, then those that the second does not share with the first, and so on: a walk of the members' prefix
tree, which loads each tile once. A tile's weights are zero in the rows of the members that do not hold it.

Three kernels run ahead of the schedule:

    rank     sorts the requests by their rows of the block table, so that neighbours share the most
    match    counts the tiles that each request has in common with the one before it
    bundle   cuts that order into bundles, if they take less time than plain decode

`rank` bisects, so tables that agree only here and there can mislead it. That costs only speed: `match` reads all.

A *member* is four numbers, stored at the request's place in the order:

    request, table row      which request it is, and where its pages are listed
    first tile, end tile    the tiles that it adds to its bundle. A first tile of 0 starts a bundle.

Each member has `max_seqlen_q` tokens' rows in the tile. `member_tokens` lists them, with -1 for any that it lacks.
"""

import triton.language as tl

from atom_backend.ops.decode.schedule import REQUEST_BLOCK, TILE_KEYS, key_span, query_span
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

BUNDLE_ROWS = tl.constexpr(64)
MOST_MEMBERS = tl.constexpr(8)
MOST_REQUESTS = tl.constexpr(1024)  # a larger batch shares nothing
MEMBER_INTS = tl.constexpr(4)

_MOST_KEYS = tl.constexpr(2**24)  # so that a bundle's length fits an int32
_COLUMNS = tl.constexpr(4096)  # compared at a time
_UNFIT = tl.constexpr(-1)  # as a first tile: this step cannot be bundled


@device_function
def count_members(members: tl.tensor, place: tl.tensor, requests: tl.tensor) -> tl.tensor:
    """From `place` to the end of its bundle."""
    ahead = 1 + tl.arange(0, MOST_MEMBERS)
    first_tiles = tl.load(members + (place + ahead) * MEMBER_INTS + 2, place + ahead < requests, 0)
    return tl.min(tl.where(first_tiles == 0, ahead, MOST_MEMBERS))


@device_function
def _prefix_tiles(length: tl.tensor, new_tokens: tl.tensor) -> tl.tensor:
    """The whole tiles before a request's new tokens, which all of them see."""
    return tl.where(new_tokens > 0, tl.maximum(length - new_tokens, 0) // TILE_KEYS, 0)


@TritonKernel
def atom_decode_prefix_rank(
    order: params.Pointer,
    ranks: params.Pointer,
    seq_lens: params.Pointer,
    cu_seqlens_q: params.Pointer,
    seqlen_q: params.Int,
    requests: params.Int,
    table: params.Pointer,
    table_row: params.Long,
    table_step: params.Long,
    table_height: params.Int,
    table_rows: params.Pointer,
    has_table_rows: params.Int,
    most_keys: params.Int,
    page_size: params.Int,
) -> None:
    """Grid: (requests,). A request's rank is the number of others whose tables come before its own."""
    request = tl.program_id(0)
    own_row, own_length = key_span(table_height, table_rows, has_table_rows, seq_lens, most_keys, request)
    own_tiles = _prefix_tiles(own_length, query_span(cu_seqlens_q, seqlen_q, request, 2**30)[1])
    rank = tl.zeros([], tl.int32)
    for first in range(0, requests, REQUEST_BLOCK):
        other = first + tl.arange(0, REQUEST_BLOCK)
        other = tl.where(other < requests, other, request)
        row, length = key_span(table_height, table_rows, has_table_rows, seq_lens, most_keys, other)
        tiles = _prefix_tiles(length, query_span(cu_seqlens_q, seqlen_q, other, 2**30)[1])

        # The first tile that differs lies in [low, high]. Most pairs differ at once, so tile 0 is tried first.
        low, high = tl.zeros_like(other), tl.where(other == request, 0, tl.minimum(tiles, own_tiles))
        tile = low
        comes_before = tl.where(tiles == own_tiles, other < request, tiles < own_tiles)
        while tl.max(high - low) > 0:
            is_open = low < high
            column = table + (tile * TILE_KEYS + TILE_KEYS - 1) // page_size * table_step
            theirs, ours = (
                tl.load(column + row * table_row, is_open, 0),
                tl.load(column + own_row * table_row, is_open, 0),
            )
            comes_before = tl.where(theirs == ours, comes_before, theirs < ours)
            high = tl.where(theirs == ours, high, tile)
            low = tl.where(is_open & (theirs == ours), tile + 1, low)
            tile = (low + high) // 2
        rank += tl.sum(comes_before.to(tl.int32))
    tl.store(ranks + request, rank)
    tl.store(order + rank, request)


@TritonKernel
def atom_decode_prefix_match(
    order: params.Pointer,
    ranks: params.Pointer,
    seq_lens: params.Pointer,
    cu_seqlens_q: params.Pointer,
    seqlen_q: params.Int,
    requests: params.Int,
    table: params.Pointer,
    table_row: params.Long,
    table_step: params.Long,
    table_height: params.Int,
    table_rows: params.Pointer,
    has_table_rows: params.Int,
    most_keys: params.Int,
    page_size: params.Int,
    members: params.Pointer,
    bundle_lens: params.Pointer,
    member_tokens: params.Pointer,
    max_seqlen_q: params.Int,
) -> None:
    """Grid: (requests,), a program for each place in the order. If two ranks tied, some place is stale."""
    place = tl.program_id(0)
    request = tl.minimum(tl.load(order + place), requests - 1)
    before = tl.minimum(tl.load(order + tl.maximum(place - 1, 0)), requests - 1)
    row, length = key_span(table_height, table_rows, has_table_rows, seq_lens, most_keys, request)
    row_before, length_before = key_span(table_height, table_rows, has_table_rows, seq_lens, most_keys, before)
    first_token, new_tokens = query_span(cu_seqlens_q, seqlen_q, request, 2**30)
    tiles_before = _prefix_tiles(length_before, query_span(cu_seqlens_q, seqlen_q, before, 2**30)[1])
    tiles = tl.where(place > 0, tl.minimum(_prefix_tiles(length, new_tokens), tiles_before), 0)
    fits = (tl.load(ranks + request) == place) & (new_tokens <= max_seqlen_q) & (length <= _MOST_KEYS)

    end_column, first = tl.cdiv(tiles.to(tl.int64) * TILE_KEYS, page_size).to(tl.int32), 0
    while first < end_column:
        column = first + tl.arange(0, _COLUMNS)
        entries, real = table + column * table_step, column < end_column
        differs = tl.load(entries + row * table_row, real, 0) != tl.load(entries + row_before * table_row, real, 0)
        end_column = tl.min(tl.where(differs, column, end_column))
        first += _COLUMNS
    common_tiles = tl.minimum(end_column.to(tl.int64) * page_size // TILE_KEYS, tiles)

    member = members + place * MEMBER_INTS
    tl.store(member, request)
    tl.store(member + 1, row)
    tl.store(member + 2, tl.where(fits, common_tiles, _UNFIT))
    tl.store(member + 3, tl.cdiv(tl.maximum(length, 1), TILE_KEYS))
    tl.store(bundle_lens + place, 0)
    token = tl.arange(0, BUNDLE_ROWS)
    tokens = tl.where(token < new_tokens, first_token + token, -1)
    tl.store(member_tokens + place * max_seqlen_q + token, tokens, token < max_seqlen_q)


@TritonKernel
def atom_decode_prefix_bundle(
    members: params.Pointer,
    bundle_lens: params.Pointer,
    bundled_requests: params.Pointer,  # gets `requests`, or 0 if the step stays plain
    requests: params.Int,
    most_members: params.Int,
    tile_cost: params.Float,  # of a bundle's tile, in plain ones
    step_cost: params.Int,  # of bundling a step at all, likewise
) -> None:
    """Grid: (1,). Stores each bundle's length in keys at its first member's place, where `match` left 0."""
    place = tl.arange(0, MOST_REQUESTS)
    first_tiles = members + 2 + place * MEMBER_INTS
    common, tiles = tl.load(first_tiles, place < requests, 0), tl.load(first_tiles + 1, place < requests, 0)
    plain_cost, pays = tl.sum(tiles).to(tl.float32), tl.min(common) != _UNFIT
    pays &= tl.sum(common) > step_cost
    if pays:
        # Each new bundle loads the common tiles again, and takes the size that costs a member least.
        end, least, joined = place + 1, tl.full([MOST_REQUESTS], float("inf"), tl.float32), place < requests
        for size in tl.static_range(1, MOST_MEMBERS + 1):
            joined &= tl.zeros_like(place) + size <= most_members
            again = tl.load(first_tiles + size * MEMBER_INTS, place + size < requests, 0)
            better = joined & (again / size <= least)
            end, least = tl.where(better, place + size, end), tl.where(better, again / size, least)
            joined &= again > 0

        # Lane b follows `end` from place 0, b times over, in leaps that double.
        start, leap, bit = tl.zeros_like(place), end, 1
        while bit < requests:
            start = tl.where((place & bit) != 0, _follow(leap, start), start)
            leap = _follow(leap, leap)
            bit *= 2
        real = (place < requests) & (start < requests)
        start = tl.where(real, start, 0)
        added = tl.cumsum(tiles - common, axis=0)
        after_first = tl.gather(added, tl.gather(end, start, 0) - 1, 0) - tl.gather(added, start, 0)
        bundle_tiles = tl.where(real, tl.gather(tiles, start, 0) + after_first, 0)

        pays = tl.sum(bundle_tiles) * tile_cost + step_cost < plain_cost
        tl.store(members + 2 + start * MEMBER_INTS, 0, real)
        tl.store(bundle_lens + start, bundle_tiles * TILE_KEYS, real)
    tl.store(bundled_requests, tl.where(pays, requests, 0))


@device_function
def _follow(targets: tl.tensor, place: tl.tensor) -> tl.tensor:
    """`targets[place]`. A place past the last stays there."""
    return tl.where(place < MOST_REQUESTS, tl.gather(targets, tl.minimum(place, MOST_REQUESTS - 1), 0), place)
