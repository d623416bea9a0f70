"""The patches that the entry point makes to vLLM. None has any effect unless `atom` was chosen.

They lead to our layers, which make the others: see `layer_patches.py`, and each family's module.
"""

import functools
import inspect
import logging
from typing import Any

from atom_backend.serving.models import DEEPSEEK_V32
from atom_vllm import config, contract, names, pairs
from atom_vllm.contract import CONTRACT, VLLM

_SELECTOR = "vllm.v1.attention.selector"


@functools.cache
def install() -> None:
    # Fail here, where the plugin can still stand aside, if what every server's start reads is gone.
    VLLM.require("vllm.config:AttentionConfig", ["backend", "backend_per_kind", "mla_prefill_backend"])
    VLLM.require(f"{_SELECTOR}:_cached_get_attn_backend", ["backend", "attn_selector_config"])
    CONTRACT.patch(
        "vllm.engine.arg_utils:EngineArgs.create_engine_config", _checking_models, read_by="vllm.v1.engine.async_llm"
    )
    CONTRACT.patch(f"{_SELECTOR}:_cached_get_attn_backend", _by_kind_of_layer, read_by=_SELECTOR)
    CONTRACT.patch(
        "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
        _preparing_sparse_models,
        read_by="vllm.v1.executor.uniproc_executor",
    )


def _checking_models(stock: Any) -> Any:
    """Some models take a backend that they do not know for FlashMLA, so refusals cannot wait for a layer."""

    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        vllm_config = stock(*args, **kwargs)
        if names.is_chosen(vllm_config.attention_config):
            config.check_model(vllm_config, vllm_config.model_config)
        if _draft_names_atom(vllm_config):
            config.check_model(vllm_config, vllm_config.speculative_config.draft_model_config)
        if draft := config.our_draft(vllm_config):
            config.check_draft(vllm_config, draft)
        return vllm_config

    return create_engine_config


def _draft_names_atom(vllm_config: Any) -> bool:
    return names.is_atom(getattr(vllm_config.speculative_config, "attention_backend", None))


def _by_kind_of_layer(stock: Any) -> Any:
    """vLLM gives one class to every layer. Sparse ones need another, and those that are not MLA vLLM's own choice."""

    def select_backend(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        if not names.is_atom(call.arguments.get("backend")):
            return stock(*args, **kwargs)

        def select(choice: Any) -> Any:
            call.arguments["backend"] = choice
            return stock(*call.args, **call.kwargs)

        _log_through_vllm()
        contract.check_all()
        layer = call.arguments["attn_selector_config"]
        if not layer.use_mla:
            return select(None)
        if layer.use_sparse:  # a sparse layer that asks for a backend has V3.2's interface
            attention = config.sparse_attention(VLLM.find("vllm.config:get_current_vllm_config")())
            attention = attention if attention and not attention.always_packed else DEEPSEEK_V32.sparse
            assert attention
            backend = CONTRACT.load_family(attention.module).select_backend(select, layer.kv_cache_dtype)
        else:
            backend = stock(*args, **kwargs)  # which imports our classes
            CONTRACT.check_subclasses()
        return pairs.with_stock_blocks(backend, select) if layer.use_kv_connector else backend

    return select_backend


def _preparing_sparse_models(stock: Any) -> Any:
    """Only a worker that will build a sparse model should import its module, and only once it has a device."""

    def init_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        result, vllm_config = stock(self, *args, **kwargs), self.vllm_config
        if names.is_chosen(vllm_config.attention_config) or _draft_names_atom(vllm_config):
            _log_through_vllm()
            if attention := config.sparse_attention(vllm_config):
                contract.check_all()
                CONTRACT.load_family(attention.module).install()
        return result

    return init_device


def _log_through_vllm() -> None:
    """vLLM sets up only its own logger. As its child, ours has the server's level, format and handlers."""
    ours = logging.getLogger("atom_backend")
    ours.parent = logging.getLogger("vllm")
    ours.setLevel(ours.level)  # drops the cached effective level
