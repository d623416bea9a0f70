"""The patches that a layer of ours makes as it is built. By then vLLM has loaded the model's modules."""

import functools
import sys
from typing import Any

from vllm.forward_context import get_forward_context

from atom_vllm import kimi
from atom_vllm.contract import CONTRACT
from atom_vllm.prefill import merge_attn_states

_MERGE_CALLERS = ("vllm.model_executor.layers.attention.mla_attention", kimi.LAYER_MODULE)
# The methods that leave at once in vLLM's memory profile, without a call to the backend's `reserve_workspace`.
_UNPROFILED = {
    kimi.LAYER_MODULE: "MultiHeadLatentAttention._attention",
    "vllm.models.deepseek_v32.attention": "DeepseekV32Attention._sparse_indexer_and_attn",
}


def install() -> None:
    for module in sys.modules.keys() & _MERGE_CALLERS:  # the merge has no registry: its callers import it by name
        CONTRACT.replace(f"{module}:merge_attn_states", merge_attn_states, read_by=module)
    for module in sys.modules.keys() & _UNPROFILED:
        _profile_our_temporaries(module)
    if kimi.LAYER_MODULE in sys.modules:
        kimi.install()


@functools.cache
def _profile_our_temporaries(module: str) -> None:
    def wrap(stock: Any) -> Any:
        def reserve_then_attend(self: Any, *args: Any, **kwargs: Any) -> Any:
            if get_forward_context().attn_metadata is None and hasattr(self.impl, "reserve_all_temporaries"):
                self.impl.reserve_all_temporaries()
            return stock(self, *args, **kwargs)

        return reserve_then_attend

    CONTRACT.patch(f"{module}:{_UNPROFILED[module]}", wrap, read_by=module)
