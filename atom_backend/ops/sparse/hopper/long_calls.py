"""Decides which calls over 16-bit keys take the main loop with more buffers. It runs faster, but starts slower."""

from atom_backend.ops.sparse.args import SparseCall
from atom_backend.ops.sparse.workspace import widest_tile, work_items

_LEAST_TOKEN_TILES = 4
# For each SM. Narrow tiles gain nothing in decode, which waits for memory.
_LEAST_PREFILL_TILES, _LEAST_TILES, _LEAST_NARROW_TILES = 7, 12, 64


def least_long_tiles(tokens: int, heads: int, sm_count: int, prefill: bool = False) -> int:
    """The tiles of keys that each token of a long call has."""
    rows = widest_tile(heads)
    in_all = sm_count * (_LEAST_PREFILL_TILES if prefill else _LEAST_TILES if rows == 64 else _LEAST_NARROW_TILES)
    return max(-(-in_all // max(work_items(tokens, heads), 1)), _LEAST_TOKEN_TILES)


def is_long(call: SparseCall, sm_count: int) -> bool:
    """The two loops round differently, so batch-invariant calls all take one."""
    tokens, heads, _ = call.out.shape
    return call.batch_invariant or call.most_splits >= least_long_tiles(tokens, heads, sm_count, call.prefill)
