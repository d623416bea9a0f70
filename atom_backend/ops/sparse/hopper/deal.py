"""Deals a call's tokens to the workers. It reads no lengths, so it holds for every replay of a graph."""

import functools
from dataclasses import dataclass

# In the time of one tile of keys.
_COMBINE_COST, _SECOND_RUN_COST = 1.5, 1.5


@dataclass(frozen=True)
class Deal:
    """See `Deal` in call.cuh."""

    workers: int
    whole_tokens: int
    split_tokens: int = 0
    sharers: int = 1


@functools.lru_cache(maxsize=1024)
def deal_tokens(tokens: int, most_splits: int, most_workers: int) -> Deal:
    """Whole rounds of tokens go unsplit. The rest are cut into equal pieces, or shared by all workers, if that pays."""
    rest, tiles = tokens % most_workers, most_splits
    unsplit = Deal(min(tokens, most_workers), tokens)
    if rest == 0:
        return unsplit
    piece_tiles = -(-tiles // min(most_workers // rest, tiles))
    costs = {
        rest: float(tiles),
        rest * -(-tiles // piece_tiles): piece_tiles + _COMBINE_COST * (piece_tiles < tiles),
    }
    costs.setdefault(most_workers, -(-rest * tiles // most_workers) + _COMBINE_COST + _SECOND_RUN_COST)
    sharers = min(costs, key=costs.__getitem__)
    if sharers == rest:
        return unsplit
    return Deal(most_workers if tokens > rest else sharers, tokens - rest, rest, sharers)
