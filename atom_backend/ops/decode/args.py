"""The checked arguments of one `mla_decode` call, as both tiers take them."""

from dataclasses import dataclass

import torch

from atom_backend.runtime.strides import are_aligned


@dataclass(slots=True)
class DecodeCall:
    q_latent: torch.Tensor  # [tokens, heads, kv_lora_rank]
    q_rope: torch.Tensor  # [tokens, heads, rope], where rope may be 0
    kv_cache: torch.Tensor  # [pages, page_size, kv_lora_rank + rope]
    block_table: torch.Tensor
    table_rows: torch.Tensor | None
    seq_lens: torch.Tensor
    cu_seqlens_q: torch.Tensor | None
    seqlen_q: int  # -1 with cu_seqlens_q
    causal: bool
    sink: torch.Tensor | None
    logit_scale: float  # the softmax scale, times those of q and the cache that were given as numbers
    value_scale: float
    q_scale: torch.Tensor | None
    kv_scale: torch.Tensor | None
    out: torch.Tensor
    lse: torch.Tensor | None

    @property
    def requests(self) -> int:
        return self.seq_lens.shape[0]

    @property
    def most_keys(self) -> int:
        """What a row of the table can hold. Longer lengths are cut to it."""
        return min(self.block_table.shape[1] * self.kv_cache.shape[1], 2**30)

    @property
    def inputs(self) -> tuple[torch.Tensor | None, ...]:
        """In the order in which the Hopper launch takes their addresses."""
        return (
            *(self.q_latent, self.q_rope, self.kv_cache),
            *(self.block_table, self.table_rows, self.seq_lens, self.cu_seqlens_q),
            *(self.sink, self.q_scale, self.kv_scale),
        )

    def is_aligned(self) -> bool:
        return are_aligned(self.q_latent, self.q_rope, self.kv_cache, self.out)
