"""The name ATOM in vLLM's two registries, of attention backends and of MLA prefill backends."""

from collections.abc import Callable
from typing import Any

from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from atom_vllm.contract import CONTRACT

NAME = "ATOM"


def register(restore: Callable[[Any, str], Any]) -> None:
    """`restore` registers the plugin, and gives a registry's member of that name."""
    for registry, add, path in (
        (AttentionBackendEnum, register_backend, "atom_vllm.backend.AtomBackend"),
        (MLAPrefillBackendEnum, register_mla_prefill_backend, "atom_vllm.prefill.AtomPrefill"),
    ):
        if NAME not in registry.__members__:
            add(NAME, path)
            # A spawned worker unpickles its configuration before it loads any plugin.
            registry[NAME].__reduce_ex__ = lambda _protocol, registry=registry: (restore, (registry, NAME))


def is_atom(choice: Any) -> bool:
    """Whether a member of either registry, or None for no choice, is ours."""
    return getattr(choice, "name", None) == NAME


def is_chosen(attention_config: Any) -> bool:
    """Whether the user named atom, for all layers or for one kind."""
    return any(map(is_atom, [attention_config.backend, *attention_config.backend_per_kind.values()]))


def choose_prefill(attention_config: Any) -> None:
    """Select our prefill, unless the user chose one."""
    if attention_config.mla_prefill_backend is None:
        selector = "vllm.v1.attention.backends.mla.prefill.selector"
        CONTRACT.assign(attention_config, "mla_prefill_backend", MLAPrefillBackendEnum[NAME], read_by=selector)
