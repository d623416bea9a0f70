"""SGLang captures prefill graphs with context parallelism only for backends whose kind it can tell from their name."""

import functools
from typing import Any

from atom_backend.serving.config import ServingConfig
from atom_sglang.contract import CONTRACT
from atom_sglang.names import NAME

# By a sparse family's module: the name of SGLang's backend that ours extends.
_STOCK_NAMES = {"deepseek_v32": "dsa", "deepseek_v4": "dsv4"}


def keep_prefill_graphs(target: ServingConfig) -> None:
    """The launcher asks as it fills in its defaults, and each scheduler as it captures."""
    if target.prefill_context_parallel:
        attention = target.sparse_attention
        _aliases()[NAME] = _STOCK_NAMES[attention.module] if attention else "fa3"


@functools.cache
def _aliases() -> dict[str, str]:
    aliases: dict[str, str] = {}

    def wrap(stock: Any) -> Any:
        return lambda value: stock(aliases.get(value, value))

    layers = "sglang.srt.layers.cp"
    CONTRACT.patch(f"{layers}.base:CPAttentionBackendKind.from_string", wrap, read_by=f"{layers}.bcg")
    return aliases
