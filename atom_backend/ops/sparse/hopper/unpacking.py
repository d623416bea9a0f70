"""Decides whether a call makes a 16-bit copy of its picked fp8 keys, and sizes it. See `UnpackedCopy` in call.cuh."""

import itertools
from typing import NamedTuple

from atom_backend.ops.sparse.args import Source, SparseCall
from atom_backend.ops.sparse.workspace import widest_tile, work_items, workspace_bytes
from atom_backend.runtime.devices import processor_of

GROUP_KEYS, MOST_GROUPS = 64, 4096
_COUNTERS = 3  # `picked_groups` and `slot_ends`
_RESERVED_READS_A_KEY = 16
_LEAST_HEADS = 9  # tiles of 8 heads read fp8 faster than 16 bits
_LEAST_PREFILL_GROUPS = 200  # a copy's further launches take as long as unpacking 110 groups, and its own come on top
_OVERFLOW_GROUPS = 96  # picks that do not fit are marked in vain, which takes as long as unpacking this many more

# How often a key must be read for unpacking it to pay, in tiles of 16 heads and in wider ones.
_NARROW_BREAK_EVEN_READS, _BREAK_EVEN_READS = 22, 5
# The tiles for each SM that repay the launches alone, by the rows of a tile.
_BREAK_EVEN_TILES = {16: 22, 32: 8, 64: 11}


def least_tokens(heads: int) -> int:
    """For a call that is not declared a prefill: above the usual decode batches, whose tokens share few keys.

    Many heads mean a rank's shard of a prefill.
    """
    return 513 if heads > 32 else 1025


def _capacity(tokens: int, heads: int, picks: int, reads_a_key: int) -> int:
    return min(work_items(tokens, heads) * picks // reads_a_key // GROUP_KEYS, MOST_GROUPS)


def reserved_capacity(tokens: int, heads: int, picks: int) -> int:
    """The groups that a server keeps room for, if its largest call has that many tokens and picks of fp8 keys."""
    unpacks = heads >= _LEAST_HEADS and tokens >= least_tokens(heads)
    return _capacity(tokens, heads, picks, _RESERVED_READS_A_KEY) if unpacks else 0


def groups_of(source: Source) -> int:
    return -(-source.slots // GROUP_KEYS) if source.indices.shape[1] else 0


class UnpackedCopy(NamedTuple):
    """Lies in the workspace from `start` on, after the scratch that attention needs."""

    capacity: int
    width: int
    all_groups: int
    start: int = 0

    @property
    def claim_words(self) -> int:
        return _COUNTERS + -(-self.all_groups // 32)

    @property
    def offsets(self) -> dict[str, int]:
        """Of each array, in bytes."""
        sizes = {
            "keys": self.capacity * GROUP_KEYS * self.width * 2,
            "picked_groups": 4,
            "slot_ends": 8,
            "claimed": 4 * (self.claim_words - _COUNTERS),
            "groups": 4 * self.capacity,
            "places": 2 * self.all_groups,
        }
        return dict(zip(sizes, itertools.accumulate(sizes.values(), initial=self.start), strict=False))

    @property
    def end(self) -> int:
        return self.offsets["places"] + 2 * self.all_groups

    def within(self, size_bytes: int) -> "UnpackedCopy":
        """With as much of its capacity as a workspace of that size has room for."""
        room = (size_bytes - self._replace(capacity=0).end) // (GROUP_KEYS * self.width * 2 + 4)
        return self._replace(capacity=min(self.capacity, room))


def _repays_launches(call: SparseCall, repaid: int) -> bool:
    """At 16 heads the gain is small, so it must also repay many keys, unless the call slides and has few."""
    tokens, heads, _ = call.out.shape
    sm_count, rows = processor_of(call.out.device).sm_count, widest_tile(heads)
    half_rounds = -(-2 * work_items(tokens, heads) // sm_count)  # fuller rounds gain little by splits
    has_enough_tiles = half_rounds > 1 and half_rounds * call.most_splits >= 2 * _BREAK_EVEN_TILES[rows]
    return has_enough_tiles and (rows > 16 or call.sliding or repaid >= _LEAST_PREFILL_GROUPS)


def copy_for(call: SparseCall) -> UnpackedCopy | None:
    """None if the call is better off without one, or its workspace has too little room."""
    (tokens, heads, latent), picks = call.out.shape, sum(source.indices.shape[1] for source in call.sources)
    if call.batch_invariant or call.cache_dtype.itemsize > 1 or heads < _LEAST_HEADS:
        return None
    repaid = _capacity(tokens, heads, picks, _NARROW_BREAK_EVEN_READS if heads <= 16 else _BREAK_EVEN_READS)
    if not (call.prefill and _repays_launches(call, repaid)) and tokens < least_tokens(heads):
        return None
    all_groups, start = sum(map(groups_of, call.sources)), workspace_bytes(call.out.device, heads, latent)
    capacity = min(repaid + _OVERFLOW_GROUPS, MOST_GROUPS, all_groups)
    copy = UnpackedCopy(capacity, latent + call.q_rope.shape[2], all_groups, start)
    if call.workspace is not None:
        copy = copy.within(call.workspace.shape[0])
    least_capacity = min(_capacity(tokens, heads, picks, _RESERVED_READS_A_KEY), repaid, all_groups)
    return copy if copy.capacity >= max(least_capacity, 1) else None
