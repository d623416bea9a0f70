"""The patches that a layer of ours makes as it is built. By then vLLM has loaded the model's modules."""

import functools
import sys
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from atom_vllm.contract import CONTRACT
from atom_vllm.prefill import AtomPrefill, merge_attn_states

_KIMI_LAYER = "vllm.models.kimi_k3.nvidia.mla"
_MERGE_CALLERS = ("vllm.model_executor.layers.attention.mla_attention", _KIMI_LAYER)
# The methods that leave at once in vLLM's memory profile, without a call to the backend's `reserve_workspace`.
_UNPROFILED = {
    _KIMI_LAYER: "MultiHeadLatentAttention._attention",
    "vllm.models.deepseek_v32.attention": "DeepseekV32Attention._sparse_indexer_and_attn",
}


def install() -> None:
    for module in sys.modules.keys() & _MERGE_CALLERS:  # the merge has no registry: its callers import it by name
        CONTRACT.replace(f"{module}:merge_attn_states", merge_attn_states, read_by=module)
    for module in sys.modules.keys() & _UNPROFILED:
        _profile_our_temporaries(module)
    if _KIMI_LAYER in sys.modules:
        _keep_kimis_context_in_parts()


@functools.cache
def _keep_kimis_context_in_parts() -> None:
    """The keys of its new tokens are joined by the kernel that writes the cache."""

    def wrap(stock: Any) -> Any:
        def keys(k_nope: torch.Tensor, k_pe: torch.Tensor) -> Any:
            # The function is not told its layer, so every layer of the running model must have our prefill.
            layers = get_forward_context().attn_metadata.values()
            prefills = [each.prefill for each in layers if hasattr(getattr(each, "prefill", None), "prefill_backend")]
            if all(isinstance(each.prefill_backend, AtomPrefill) for each in prefills):
                return k_nope, k_pe.view(len(k_pe), 1, k_pe.shape[-1])
            return stock(k_nope, k_pe)

        return keys

    CONTRACT.patch(f"{_KIMI_LAYER}:fused_mla_kv_concat", wrap, read_by=_KIMI_LAYER)


@functools.cache
def _profile_our_temporaries(module: str) -> None:
    def wrap(stock: Any) -> Any:
        def reserve_then_attend(self: Any, *args: Any, **kwargs: Any) -> Any:
            if get_forward_context().attn_metadata is None and hasattr(self.impl, "reserve_all_temporaries"):
                self.impl.reserve_all_temporaries()
            return stock(self, *args, **kwargs)

        return reserve_then_attend

    CONTRACT.patch(f"{module}:{_UNPROFILED[module]}", wrap, read_by=module)
