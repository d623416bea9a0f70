"""HY V4 Flash: HY V4's attention, over the pools that its indexer picks or, in some layers, over a window."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config

from atom_vllm import names, pairs
from atom_vllm.contract import CONTRACT
from atom_vllm.models import deepseek_v32, hy_v4

BUILDS_ON = "hy_v4"
USED = {"vllm.model_executor.layers.attention.mla_attention:MLAAttention": "attn_backend"}

_LAYER = "vllm.models.hy_v4_flash.nvidia.attention"


class AtomFlashAttention(hy_v4.AtomSinkAttention):
    replaces_topk = False  # its indexers have no operator that names a selector


class Backend(hy_v4.Backend):
    @staticmethod
    def get_impl_cls() -> type[Any]:
        return AtomFlashAttention

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True  # the layer's indexer lists the window


@functools.cache
def install() -> None:
    """The layer names its backend, and asks no selector."""
    deepseek_v32.install()

    def wrap(stock: Any) -> Any:
        def build(self: Any, *args: Any, attn_backend: Any, **kwargs: Any) -> None:
            config, backend = get_current_vllm_config(), attn_backend
            if names.is_chosen(config.attention_config):
                is_paired = config.kv_transfer_config and config.kv_transfer_config.is_kv_transfer_instance
                backend = pairs.with_stock_blocks(Backend, lambda _: attn_backend) if is_paired else Backend
            stock(self, *args, attn_backend=backend, **kwargs)

        return build

    CONTRACT.require_read("HYV4FlashMLAAttention", by=_LAYER)
    CONTRACT.patch(f"{_LAYER}:HYV4FlashMLAAttention.__init__", wrap, read_by=_LAYER)


def select_backend(select: Callable[[Any], Any], cache_dtype: str | None) -> Any:
    """Only its draft's layers ask, and they are HY V4's."""
    return hy_v4.select_backend(select, cache_dtype)
