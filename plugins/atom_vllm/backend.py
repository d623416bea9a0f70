"""What the backend tells vLLM that it can do."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import MultipleOf

from atom_backend.serving.config import ServingConfig
from atom_vllm.attention import AtomAttention
from atom_vllm.metadata import AtomMetadataBuilder
from atom_vllm.names import NAME
from atom_vllm.support import SUPPORT


class AtomBackend(MLACommonBackend):
    OWN_NAMES: tuple[str, ...] = ("select_stock",)

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[AtomAttention]:
        return AtomAttention

    @staticmethod
    def get_builder_cls() -> type[AtomMetadataBuilder]:
        return AtomMetadataBuilder

    @staticmethod
    def select_stock(select: Callable[[Any], Any]) -> Any:
        """The layer's backend without atom. `select` is vLLM's selector, and takes None for its own choice."""
        return select(None)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # the builder picks a plan by the host's query lengths

    @classmethod
    def validate_configuration(cls, *args: Any, **layer: Any) -> list[str]:
        """vLLM's reasons to refuse a layer, with the offending value or the way out where its own words lack them."""
        supported = ", ".join(cls.supported_kv_cache_dtypes)
        blocks = cls.get_supported_kernel_block_sizes()[0].base
        clearer = {
            "sliding window not supported": SUPPORT.reasons(ServingConfig(sliding_window=True))[0],
            "device-cpu query lens mismatch not supported, this is needed for adaptive verification": SUPPORT.reasons(
                ServingConfig(flags={"enable_adaptive_verification": True})
            )[0],
            "kv_cache_dtype not supported": f"the cache dtype is {layer['kv_cache_dtype']}; atom supports {supported}",
            "dtype not supported": f"the model's dtype is {layer['dtype']}; atom supports bfloat16 and float16",
            "block_size not supported": f"the block size is {layer['block_size']}; atom supports multiples of {blocks}",
            "head_size not supported": (
                f"latent plus rope is {layer['head_size']} wide; atom supports {cls.get_supported_head_sizes()}"
            ),
        }
        reasons = [clearer.get(reason, reason) for reason in super().validate_configuration(*args, **layer)]
        cache_dtype = layer["kv_cache_dtype"]
        if cache_dtype in ("float16", "bfloat16") and layer["dtype"] != getattr(torch, cache_dtype):
            reasons.append(f"the cache dtype is {cache_dtype}; a 16-bit cache must have the model's, {layer['dtype']}")
        return reasons
