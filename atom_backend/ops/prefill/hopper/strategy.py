"""How the Hopper kernels divide a prefill. The host has only the tensors' sizes, so it takes the requests for alike."""

from enum import Enum
from typing import NamedTuple

from atom_backend.ops.prefill.args import PrefillCall

TILE_ROWS = 128
# Scratch holds this many partial results an SM: 13 MiB at v_dim 128 on 132 SMs.
SPLIT_WAVES = 3
# Times are in steps: what a whole tile of rows takes for one tile of keys.
_HALF_TILE_STEP, _COMBINE_STEPS = 0.8, 1.65
# Half tiles take twice the SMs if one request has most of the rows, which only a short call can afford.
_MOST_STEPS_FOR_HALF_TILES = 8
# Being ready to split costs a call a memset, which fewer keys do not repay.
_FEWEST_KEYS_TO_SPLIT = 1024


class Join(Enum):
    """Who joins a tile's splits, and the steps that each split adds to that."""

    LAST_WARP = 1 / 2  # costs nothing if no tile is split
    COMBINE = 1 / 16  # a second kernel, on all SMs


class Strategy(NamedTuple):
    tile_rows: int
    join: Join | None  # None if no tile may be split
    counts_places: bool  # whether blocks claim work from a counter, which needs a memset, or take it in turn


def _quickest(call: PrefillCall, tile_keys: int, sm_count: int) -> tuple[int, bool]:
    """The rows of a tile, and whether splits that fill the idle SMs repay the combine."""
    (tokens, heads, _), requests = call.q.shape, max(call.requests, 1)
    steps = -(-(call.v.shape[0] - call.causal * tokens // 2) // (requests * tile_keys))
    times = {}
    for rows, step in (TILE_ROWS, 1.0), (TILE_ROWS // 2, _HALF_TILE_STEP):
        tiles = max(-(-tokens // (requests * rows)), 1) * requests * heads
        if tiles <= sm_count and (rows == TILE_ROWS or steps <= _MOST_STEPS_FOR_HALF_TILES):
            times[rows, False] = step * steps
            times[rows, True] = step * -(-steps // (sm_count // tiles)) + _COMBINE_STEPS
    return min(times, key=times.__getitem__, default=(TILE_ROWS, False))


def choose_strategy(call: PrefillCall, tile_keys: int, sm_count: int, *, batch_invariant: bool) -> Strategy:
    (tokens, heads, _), k_tokens = call.q.shape, call.v.shape[0]
    # Under a causal mask the tile sets a row's last step, before which float16's carried sums are added.
    rows, combines = (TILE_ROWS, False) if batch_invariant else _quickest(call, tile_keys, sm_count)
    if combines:
        return Strategy(rows, Join.COMBINE, counts_places=call.requests > 1)  # one request's splits are even
    if k_tokens >= _FEWEST_KEYS_TO_SPLIT and not batch_invariant:
        return Strategy(rows, Join.LAST_WARP, counts_places=True)
    most_tiles = (tokens + call.requests * (rows - 1)) // rows * heads
    return Strategy(rows, None, counts_places=most_tiles > sm_count)
