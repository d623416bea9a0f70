"""The expanded form without copies: keys stay in their two parts, and a prefix's chunks are folded in, not merged."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha

from atom_backend.ops.prefill.args import WholeOrParts
from atom_sglang.contract import CONTRACT
from atom_sglang.names import NAME

_LAYER = f"{forward_mha.__name__}:DeepseekMHAForwardMixin"
_ROCM = f"{forward_mha.__name__}_rocm"


@dataclass(frozen=True)
class KeyParts:
    """Passes for `k` on the way from a layer to our backend. It is no tensor, so any other reader fails."""

    nope: torch.Tensor  # [keys, heads, nope_dim]
    rope: torch.Tensor  # [keys, 1, rope_dim]
    state: tuple[torch.Tensor, torch.Tensor] | None = None  # the queries' result so far, to be updated in place

    @property
    def shape(self) -> tuple[int, int, int]:
        keys, heads, nope_dim = self.nope.shape
        return keys, heads, nope_dim + self.rope.shape[2]

    def view(self, keys: int, heads: int, qk_dim: int) -> "KeyParts":
        if keys not in (-1, len(self.nope)) or (heads, qk_dim) != self.shape[1:]:
            raise ValueError(f"keys of shape {self.shape} are in two parts, and have no view as {keys, heads, qk_dim}")
        return self

    def __getitem__(self, keys: slice) -> "KeyParts":
        return replace(self, nope=self.nope[keys], rope=self.rope[keys])


def operand(k: torch.Tensor | KeyParts) -> WholeOrParts:
    return (k.nope, k.rope) if isinstance(k, KeyParts) else k


def install() -> None:
    CONTRACT.patch(f"{_LAYER}._concat_and_cast_mha_k", _without_a_join, read_by=forward_mha.__name__)
    CONTRACT.patch(f"{_ROCM}:DeepseekMHARocmForwardMixin._concat_and_cast_mha_k_rocm", _without_a_join, read_by=_ROCM)
    CONTRACT.patch(f"{_LAYER}._chunked_prefix_attn_mha", _without_merges, read_by=forward_mha.__name__)


def _without_a_join(stock: Any) -> Any:
    def keys(self: Any, k_nope: torch.Tensor, k_pe: torch.Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if self.current_attention_backend != NAME:  # a draft's may differ from the server's
            return stock(self, k_nope, k_pe, *args, **kwargs)
        return k_nope if k_pe is None else KeyParts(k_nope, k_pe.to(k_nope.dtype))

    return keys


def _without_merges(stock: Any) -> Any:
    def attend_to_prefixes(
        self: Any, q: torch.Tensor, accum_output: torch.Tensor, accum_lse: torch.Tensor, forward_batch: Any
    ) -> Any:
        if self.current_attention_backend != NAME:
            return stock(self, q, accum_output, accum_lse, forward_batch)
        for chunk in range(forward_batch.num_prefix_chunks):
            _fold_in_chunk(self, q, (accum_output, accum_lse), forward_batch, chunk)
        return accum_output

    return attend_to_prefixes


def _fold_in_chunk(
    attn: Any, q: torch.Tensor, state: tuple[torch.Tensor, torch.Tensor], batch: Any, chunk: int
) -> None:
    batch.set_prefix_chunk_idx(chunk)
    read = attn._get_mla_kv_buffer_rocm if forward_mha._is_hip else attn._get_mla_kv_buffer
    latent, rope = forward_mha.all_gather_kv_cache_for_mha_chunk_extend(  # from the ranks of context parallelism
        *read(batch.prefix_chunk_kv_indices[chunk], q.dtype, batch),
        batch.prefix_chunk_seq_lens_cpu[chunk],
        batch.prefix_chunk_starts_cpu[chunk],
    )
    both = attn.kv_b_proj(latent)[0].view(-1, attn.num_local_heads, attn.qk_nope_head_dim + attn.v_head_dim)
    k_nope, v = both.split([attn.qk_nope_head_dim, attn.v_head_dim], dim=2)
    attn.attn_mha(q, KeyParts(k_nope, rope, state), v, batch, save_kv_cache=False, key_value_num_tokens=len(v))
