"""Schedules a bundled step in two lines, so that no wide tile is spent on one request's keys.

The first workers take the tiles that several members of a bundle hold. The others run plain decode on each request's
*tail*, the tiles that only it holds. The combine joins the two. The boundary between the two lines starts the second.

    a tail's record, by request    first tile, its bundle's place, its number among the members, unused
    splits, by request or place    the first boundary inside the work item, and how many there are
"""

import triton.language as tl

from atom_backend.ops.decode.schedule import (
    BOUNDARY_INTS,
    BUNDLED_REQUESTS,
    REQUEST_BLOCK,
    TILE_KEYS,
    find_boundary,
    store_boundary,
)
from atom_backend.ops.decode.sharing.kernels import MEMBER_INTS, MOST_MEMBERS, MOST_REQUESTS
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel

TAIL_INTS = tl.constexpr(4)
_CHOICES = tl.constexpr(16)  # of the number of wide workers
_SATURATING_SHARE = tl.constexpr(0.67)  # of the workers, whose plain tiles take all of the memory's bandwidth


@TritonKernel
def atom_decode_prefix_divide(
    members: params.Pointer,
    bundled_requests: params.Pointer,
    tails: params.Pointer,
    splits: params.Pointer,  # [2, MOST_REQUESTS, 2]: the tails', then the bundles'
    lens: params.Pointer,  # [2, MOST_REQUESTS], likewise
    wide_workers: params.Pointer,
    workers: params.Int,
    wide_cost: params.Float,
    slack: params.Float,
    wide_start_cost: params.Int,
    start_cost: params.Int,
) -> None:
    """Grid: (1,). Measures the two lines, and divides the workers between them."""
    requests = tl.load(bundled_requests)
    choices = (1 + tl.arange(0, _CHOICES)) * tl.maximum(workers // _CHOICES, 1)
    choices = tl.maximum(tl.minimum(choices, workers - 1), 1)
    shared_tiles, own_tiles, bundles = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, requests, REQUEST_BLOCK):
        place = first + tl.arange(0, REQUEST_BLOCK)
        real, member = place < requests, members + place * MEMBER_INTS
        request, first_tile = tl.load(member, real, 0), tl.load(member + 2, real, 0)
        end_tile = tl.load(member + 3, real, 0)
        own_first = tl.maximum(first_tile, tl.load(member + MEMBER_INTS + 2, place + 1 < requests, 0))

        index, shared, last = tl.zeros_like(place), tl.zeros_like(place), first_tile
        follows, continues = first_tile > 0, real & (first_tile == 0)
        for step in tl.static_range(1, MOST_MEMBERS):
            index += follows.to(tl.int32)
            follows &= tl.load(member - step * MEMBER_INTS + 2, real & (place >= step), 0) > 0
            common = tl.load(member + step * MEMBER_INTS + 2, place + step < requests, 0)
            continues &= common > 0
            shared += tl.where(continues, tl.maximum(common - last, 0), 0)
            last = common

        tl.store(tails + request * TAIL_INTS, own_first, real)
        tl.store(tails + request * TAIL_INTS + 1, place - index, real)
        tl.store(tails + request * TAIL_INTS + 2, index, real)
        tl.store(lens + request, (end_tile - own_first) * TILE_KEYS, real)
        tl.store(lens + MOST_REQUESTS + place, shared * TILE_KEYS, real)
        tl.store(splits + 2 * place + 1, 0, real)
        tl.store(splits + 2 * (MOST_REQUESTS + place) + 1, 0, real)
        shared_tiles += tl.sum(shared)
        own_tiles += tl.sum(end_tile - own_first)
        bundles += tl.sum((shared > 0).to(tl.int32))
    tl.debug_barrier()

    quotas, needed = tl.maximum(tl.cdiv(shared_tiles, choices), 1), tl.zeros([_CHOICES], tl.int32)
    for first in range(0, requests, REQUEST_BLOCK):
        place = first + tl.arange(0, REQUEST_BLOCK)
        shared = tl.load(lens + MOST_REQUESTS + place, place < requests, 0) // TILE_KEYS
        needed += tl.sum(tl.cdiv(shared[None, :], quotas[:, None]), axis=1)
    streamed = (quotas + wide_start_cost * bundles / choices) * (1 + slack)
    wide_time = wide_cost * (tl.where(needed <= choices, quotas, streamed) + wide_start_cost)
    narrow_workers = tl.minimum(tl.maximum(workers - choices, 1), workers * _SATURATING_SHARE)
    time = tl.maximum(wide_time, (own_tiles + requests * start_cost) / narrow_workers + start_cost)
    tl.store(wide_workers, tl.max(tl.where(time == tl.min(time), choices, 1)))


@TritonKernel
def atom_decode_schedule_apart(
    boundaries: params.Pointer,
    seq_lens: params.Pointer,
    cu_seqlens_q: params.Pointer,
    seqlen_q: params.Int,
    requests: params.Int,
    heads: params.Int,
    group_rows: params.Int,
    workers: params.Int,
    least_tiles: params.Int,
    slack: params.Float,
    start_cost: params.Int,
    margin: params.Int,
    may_be_bundled: params.Int,
    bundled_requests: params.Pointer,
    splits: params.Pointer,
    lens: params.Pointer,
    wide_workers: params.Pointer,
    bundle_slack: params.Float,
    bundle_start_cost: params.Int,
) -> None:
    """As `atom_decode_schedule`. A boundary among the tails holds minus the number of bundled requests."""
    boundary = tl.program_id(0)
    bundled = tl.load(bundled_requests, may_be_bundled != 0, 0)
    wide = tl.load(wide_workers, bundled != 0, 0)
    is_wide = (boundary < wide).to(tl.int32)
    first_worker = tl.where(is_wide != 0, 0, wide)
    workers = tl.where(is_wide != 0, wide, workers - wide)
    if bundled != 0:
        seq_lens = lens + is_wide * MOST_REQUESTS
    if is_wide != 0:
        seqlen_q, slack, start_cost = tl.full([], 1, tl.int32), bundle_slack, bundle_start_cost
    boundary -= first_worker
    request, items, group, tile, first, last = find_boundary(
        boundary, seq_lens, cu_seqlens_q, seqlen_q, requests, heads, group_rows, workers, tl.zeros([], tl.int32),
        least_tiles, slack, start_cost, margin, is_wide,
    )  # fmt: skip
    boundaries += first_worker * BOUNDARY_INTS
    stored = store_boundary(boundaries, boundary, workers, request, items, group, tile, first, last)
    tl.store(stored + BUNDLED_REQUESTS, tl.where(is_wide != 0, bundled, -bundled))
    if (bundled != 0) & (tile > 0) & (boundary == first) & (boundary < workers):
        splits += 2 * (is_wide * MOST_REQUESTS + request)
        tl.store(splits, first_worker + boundary)
        tl.store(splits + 1, tl.minimum(last, workers - 1) - first + 1)
