"""Sizes the 16-bit copy of a prefill's picked fp8 keys. See `UnpackedCopy` in call.cuh."""

import torch

from atom_backend.sparse.call import Source, SparseCall

GROUP_KEYS = 64
LEAST_TOKENS = 1025  # above the usual decode batches, whose tokens share few keys
_LEAST_HEADS = 9  # with fewer, widening a key costs no more than gathering twice its bytes
_LEAST_PICKS_A_KEY = 16  # from which unpacking it pays
_MOST_KEYS = 2**18


def groups_of(source: Source) -> int:
    return -(-source.slots // GROUP_KEYS) if source.indices.shape[1] else 0


def capacity_for(call: SparseCall) -> int:
    """The groups that a copy should have room for, or 0 if the call is better off without one."""
    tokens, heads, _ = call.out.shape
    if tokens < LEAST_TOKENS or heads < _LEAST_HEADS or call.cache_dtype.itemsize > 1:
        return 0
    if call.batch_invariant or call.workspace is not None:
        return 0
    picks = tokens * sum(source.indices.shape[1] for source in call.sources)
    return min(picks // _LEAST_PICKS_A_KEY, _MOST_KEYS) // GROUP_KEYS


class UnpackedCopy:
    def __init__(self, call: SparseCall, capacity: int) -> None:
        width, device = call.q_latent.shape[2] + call.q_rope.shape[2], call.out.device
        all_groups = sum(map(groups_of, call.sources))
        self.capacity, self.words_to_clear = capacity, 3 + all_groups
        self.keys = torch.empty(capacity * GROUP_KEYS, width, dtype=call.out.dtype, device=device)
        self.words = torch.empty(self.words_to_clear + capacity, dtype=torch.int32, device=device)
        starts = (self.words.data_ptr() + 4 * word for word in (0, 1, 3, self.words_to_clear))
        self.fields = (self.keys.data_ptr(), *starts, all_groups, capacity)
