"""Shares a call's tokens among the workers. It reads no lengths, so it holds for every replay of a graph."""

import functools
from dataclasses import dataclass

# In the time of one tile of keys.
_COMBINE_COST, _SECOND_SPLIT_COST = 1.5, 1.5


@dataclass(frozen=True)
class TokenSchedule:
    """See `TokenSchedule` in call.cuh."""

    workers: int
    whole_tokens: int
    split_tokens: int = 0
    split_workers: int = 1


@functools.lru_cache(maxsize=1024)
def schedule_tokens(tokens: int, most_splits: int, most_workers: int) -> TokenSchedule:
    """Whole rounds of tokens go unsplit. The rest are split evenly, or shared by all workers, if that pays."""
    rest, tiles = tokens % most_workers, most_splits
    unsplit = TokenSchedule(min(tokens, most_workers), tokens)
    if rest == 0:
        return unsplit
    split_tiles = -(-tiles // min(most_workers // rest, tiles))
    costs = {
        rest: float(tiles),
        rest * -(-tiles // split_tiles): split_tiles + _COMBINE_COST * (split_tiles < tiles),
    }
    costs.setdefault(most_workers, -(-rest * tiles // most_workers) + _COMBINE_COST + _SECOND_SPLIT_COST)
    split_workers = min(costs, key=costs.__getitem__)
    if split_workers == rest:
        return unsplit
    return TokenSchedule(most_workers if tokens > rest else split_workers, tokens - rest, rest, split_workers)
