"""Sizes the 16-bit copy of a prefill's picked fp8 keys. See `UnpackedCopy` in call.cuh."""

import torch

from atom_backend.ops.sparse.args import Source, SparseCall
from atom_backend.ops.sparse.workspace import widest_tile, workspace_bytes

GROUP_KEYS = 64
_LEAST_READS_A_KEY = 16  # from which unpacking it pays
_MOST_KEYS = 2**18
_COUNTERS = 3  # `picked_groups` and `slot_ends`


def least_tokens(heads: int) -> int:
    """Above the usual decode batches, whose tokens share few keys. Many heads mean a rank's shard of a prefill."""
    return 513 if heads > 32 else 1025


def groups_of(source: Source) -> int:
    return -(-source.slots // GROUP_KEYS) if source.indices.shape[1] else 0


def useful_capacity(tokens: int, heads: int, picks: int) -> int:
    """The groups that a copy should have room for, if each token picks that many fp8 keys."""
    if tokens < least_tokens(heads):
        return 0
    reads = tokens * picks * -(-heads // widest_tile(heads))
    return min(reads // _LEAST_READS_A_KEY, _MOST_KEYS) // GROUP_KEYS


def copy_bytes(capacity: int, width: int, all_groups: int) -> int:
    return capacity * GROUP_KEYS * width * 2 + 4 * (_COUNTERS + all_groups + capacity)


class UnpackedCopy:
    """Lies in `workspace`, after the scratch that attention needs."""

    def __init__(self, call: SparseCall, capacity: int) -> None:
        (_, heads, latent), device = call.out.shape, call.out.device
        width, all_groups = latent + call.q_rope.shape[2], sum(map(groups_of, call.sources))
        self.capacity, self.words_to_clear, self._all_groups = capacity, _COUNTERS + all_groups, all_groups
        start = workspace_bytes(device, heads, latent)
        self._keys = slice(start, start + capacity * GROUP_KEYS * width * 2)
        self._words = slice(self._keys.stop, start + copy_bytes(capacity, width, all_groups))
        self._dtype, self._width, given = call.out.dtype, width, call.workspace
        self.workspace = torch.empty(self._words.stop, dtype=torch.uint8, device=device) if given is None else given

    @property
    def fits(self) -> bool:
        return self._words.stop <= self.workspace.shape[0]

    @property
    def keys(self) -> torch.Tensor:
        return self.workspace[self._keys].view(self._dtype).view(-1, self._width)

    @property
    def words(self) -> torch.Tensor:
        return self.workspace[self._words].view(torch.int32)

    @property
    def fields(self) -> dict[str, int]:
        base = self.workspace.data_ptr()
        words = base + self._words.start
        return {
            "copy.keys": base + self._keys.start,
            "copy.picked_groups": words,
            "copy.slot_ends": words + 4,
            "copy.places": words + 4 * _COUNTERS,
            "copy.groups": words + 4 * self.words_to_clear,
            "copy.all_groups": self._all_groups,
            "copy.capacity": self.capacity,
        }


def copy_for(call: SparseCall) -> UnpackedCopy | None:
    """None if the call is better off without one, or its workspace has no room."""
    if call.batch_invariant or call.cache_dtype.itemsize > 1:
        return None
    tokens, heads, _ = call.out.shape
    capacity = useful_capacity(tokens, heads, sum(source.indices.shape[1] for source in call.sources))
    return copy if capacity and (copy := UnpackedCopy(call, capacity)).fits else None
