"""The checked arguments of one `sparse_mla` call, as both tiers take them."""

from dataclasses import dataclass

import torch

from atom_backend.ops.sparse.formats import KvFormat, slot_stride
from atom_backend.runtime.strides import are_aligned

TILE_KEYS = 64


@dataclass(slots=True)
class Source:
    """A cache, and each token's picks from it."""

    cache: torch.Tensor  # [pages, page_size, n]
    indices: torch.Tensor  # [tokens, k]
    lengths: torch.Tensor | None

    @property
    def slots(self) -> int:
        """As far as an int32 can name them."""
        return min(self.cache.shape[0] * self.cache.shape[1], 2**31 - 1)


@dataclass(slots=True)
class SparseCall:
    q_latent: torch.Tensor  # [tokens, heads, kv_lora_rank]
    q_rope: torch.Tensor  # [tokens, heads, rope], where rope may be 0
    kv_format: KvFormat
    sources: tuple[Source, Source]  # without `extra`, the second has no picks
    sink: torch.Tensor | None
    logit_scale: float  # the softmax scale, times the cache's if that was given as a number
    value_scale: float
    kv_scale: torch.Tensor | None
    batch_invariant: bool
    prefill: bool
    sliding: bool
    workspace: torch.Tensor | None
    out: torch.Tensor
    lse: torch.Tensor | None

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.sources[0].cache.dtype

    @property
    def most_splits(self) -> int:
        """The most splits of a token's keys: one for each tile that its indices can fill."""
        tiles = sum(-(-source.indices.shape[1] // TILE_KEYS) for source in self.sources)
        return 1 if self.batch_invariant else max(tiles, 1)

    @property
    def inputs(self) -> tuple[torch.Tensor | None, ...]:
        """In the order in which the Hopper launch takes their addresses."""
        first, second = self.sources
        return (
            *(self.q_latent, self.q_rope, first.cache, first.indices, first.lengths),
            *(second.cache, second.indices, second.lengths, self.sink, self.kv_scale, self.workspace),
        )

    def is_aligned(self) -> bool:
        for source in self.sources:
            cache = source.cache
            strides = cache.stride(0) | slot_stride(cache, self.kv_format)
            if cache.stride(2) != 1 or (cache.data_ptr() | strides * cache.element_size()) % 16:
                return False
        return are_aligned(self.q_latent, self.q_rope, self.out)
