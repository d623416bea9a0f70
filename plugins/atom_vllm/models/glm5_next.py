"""GLM-5.3-Flash: V3.2's sparse attention without a rope, over the runs of tokens that a pooled indexer picks.

vLLM's specialised decode fuses the steps around attention, and offers those stages only to FlashInfer's Hopper backend.
They need no more of it than the common interface and its formats of cache, so ours is admitted too.
"""

import functools
from collections.abc import Callable
from typing import Any

import vllm
from vllm.v1.attention.backends.mla.flashinfer_mla_sparse_sm90 import FlashInferMLASparseSM90Impl

from atom_vllm import names
from atom_vllm.contract import CONTRACT
from atom_vllm.models import deepseek_v32
from atom_vllm.models.deepseek_v32 import AtomPerTensorSparseBackend, AtomSparseAttention, Choice

BUILDS_ON = "deepseek_v32"
USED: dict[str, str] = {}

_SPECIALISED = "vllm.models.glm5next.nvidia.specialized_decode"


class AtomPooledAttention(AtomSparseAttention):
    group_conversion_decode_only = False  # the specialised decode expands pools in the group's mapping of picks


class Backend(AtomPerTensorSparseBackend):
    @staticmethod
    def get_impl_cls() -> type[Any]:
        return AtomPooledAttention


@functools.cache
def install() -> None:
    deepseek_v32.install()
    CONTRACT.require_read("get_indexer_topk", by="vllm.models.glm5next.nvidia.sparse_indexer")
    if vllm.__version__.startswith("0.35."):  # which has no such stages on Hopper
        return

    def with_atom(stock: Any) -> Any:
        def takes_fused_stages(vllm_config: Any) -> bool:
            attention = vllm_config.attention_config
            backend = attention.backend_per_kind.get("mla_attention", attention.backend)
            is_packed = vllm_config.cache_config.cache_dtype == "fp8_ds_mla"  # which the stages do not write
            return (names.is_atom(backend) and not is_packed) or bool(stock(vllm_config))

        return takes_fused_stages

    CONTRACT.patch(f"{_SPECIALISED}.policy:_supports_sm90_dsa", with_atom, read_by=f"{_SPECIALISED}.policy")
    CONTRACT.require_read(FlashInferMLASparseSM90Impl.__name__, by=f"{_SPECIALISED}.dsa_attention")
    FlashInferMLASparseSM90Impl.register(AtomPooledAttention)  # as a virtual subclass, ours inherits nothing


def select_backend(select: Callable[[Any], Any], cache_dtype: str | None) -> Any:
    install()
    return select(Choice(Backend))
