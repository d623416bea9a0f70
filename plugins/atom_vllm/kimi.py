"""Kimi's layer, which calls fused kernels of its own around the backend.

They join its keys' parts. Over an fp8 cache they round its queries, for which vLLM has a prefill only on Blackwell.
"""

import functools
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from atom_vllm.contract import CONTRACT
from atom_vllm.prefill import AtomPrefill

LAYER_MODULE = "vllm.models.kimi_k3.nvidia.mla"


@functools.cache
def install() -> None:
    layer = f"{LAYER_MODULE}:MultiHeadLatentAttention"
    CONTRACT.patch(f"{layer}._forward_prefill_fused", _with_our_prefill, read_by=LAYER_MODULE)
    CONTRACT.patch(f"{layer}._decode_concat_cache", _with_unrounded_queries, read_by=LAYER_MODULE)
    CONTRACT.patch(f"{LAYER_MODULE}:fused_mla_kv_concat", _with_context_in_parts, read_by=LAYER_MODULE)


def _with_context_in_parts(stock: Any) -> Any:
    """The keys of its new tokens are joined by the kernel that writes the cache."""

    def keys(k_nope: torch.Tensor, k_pe: torch.Tensor) -> Any:
        # The function is not told its layer, so every layer of the running model must have our prefill.
        layers = get_forward_context().attn_metadata.values()
        prefills = [each.prefill for each in layers if hasattr(getattr(each, "prefill", None), "prefill_backend")]
        if all(isinstance(each.prefill_backend, AtomPrefill) for each in prefills):
            return k_nope, k_pe.view(len(k_pe), 1, k_pe.shape[-1])
        return stock(k_nope, k_pe)

    return keys


def _is_ours(layer: Any) -> bool:
    """Only DSpark's draft has a rope, which the fused writers apply. It never prefills."""
    return getattr(layer.impl, "fp8_cache", False) and layer.rotary_emb is None


def _write(layer: Any, latent: torch.Tensor, rope: torch.Tensor, slots: torch.Tensor) -> None:
    layer.impl.do_kv_cache_update(latent, rope, layer.kv_cache, slots, layer.kv_cache_dtype, layer._k_scale)


def _with_our_prefill(stock: Any) -> Any:
    def prefill(
        self: Any,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        positions: torch.Tensor | None,
        cos_sin_cache: torch.Tensor | None,
        slot_mapping: torch.Tensor,
        attn_metadata: Any,
        out: torch.Tensor,
    ) -> None:
        if _is_ours(self) and attn_metadata.prefill.q_data_type == q.dtype:
            _write(self, kv_c_normed, k_pe, slot_mapping)
            self.impl.forward_mha(q, kv_c_normed, k_pe, self._attn_read_kv_cache(), attn_metadata, self._k_scale, out)
        else:
            stock(self, q, kv_c_normed, k_pe, positions, cos_sin_cache, slot_mapping, attn_metadata, out)

    return prefill


def _with_unrounded_queries(stock: Any) -> Any:
    def write_and_join(
        self: Any,
        ql_nope: torch.Tensor,
        q_pe: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        positions: torch.Tensor | None,
        cos_sin_cache: torch.Tensor | None,
        slot_mapping: torch.Tensor,
    ) -> Any:
        if not _is_ours(self) or self.impl.supports_quant_query_input:
            return stock(self, ql_nope, q_pe, kv_c_normed, k_pe, positions, cos_sin_cache, slot_mapping)
        _write(self, kv_c_normed, k_pe, slot_mapping)
        return torch.cat([ql_nope, q_pe], -1)

    return write_and_join
