"""HY V4: V3.2's sparse attention, with a sink for each head."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.models.hy_v4.common.sinks import gather_full_sinks_
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from atom_vllm.models.deepseek_v32 import AtomSparseAttention, AtomSparseBackend, Choice, install

BUILDS_ON = "deepseek_v32"
USED = {"vllm.models.hy_v4.common.sinks:gather_full_sinks_": "sinks out"}


class AtomSinkAttention(AtomSparseAttention):
    OWN_NAMES = ("own_sinks", "all_sinks")

    def __init__(self, *, sinks: torch.Tensor | None = None, **layer: Any) -> None:
        super().__init__(**layer)
        self.own_sinks = sinks
        self.all_sinks: torch.Tensor | None = None  # every rank's, for a sharded prefill

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        super().process_weights_after_loading(act_dtype)
        if self.own_sinks is not None and self.use_shardq:
            self.all_sinks = gather_full_sinks_(self.own_sinks, self.all_sinks)

    def sink_for(self, heads: int) -> torch.Tensor | None:
        return self.own_sinks if heads == self.num_heads else self.all_sinks


class Backend(AtomSparseBackend):
    """Any fp8 cache is packed, as on the FlashMLA backend that the layer would swap in for one without sinks."""

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return AtomSinkAttention

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @staticmethod
    def select_stock(select: Callable[[Any], Any]) -> Any:
        stock, model = select(None), get_current_vllm_config().model_config.hf_text_config
        swaps = getattr(model, "learnable_sink", False) and not stock.supports_sink()
        return select(AttentionBackendEnum.FLASHMLA_SPARSE) if swaps else stock


def select_backend(select: Callable[[Any], Any], cache_dtype: str | None) -> Any:
    install()
    return select(Choice(Backend))
