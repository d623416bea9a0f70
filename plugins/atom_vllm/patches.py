"""Every patch that the plugin makes to vLLM. None has any effect unless `atom` was chosen."""

import functools
import inspect
import logging
import sys
from typing import Any

from atom_vllm import names, refusals, seams

_MERGE_CALLERS = ("vllm.model_executor.layers.attention.mla_attention", "vllm.models.kimi_k3.nvidia.mla")


@functools.cache
def install() -> None:
    _check_new_configurations()
    _select_for_mla_layers_only()


def _check_new_configurations() -> None:
    """DeepSeek V4 takes a backend that it does not know for FlashMLA, so the refusal cannot wait for a layer."""
    create = seams.require("vllm.engine.arg_utils:EngineArgs.create_engine_config", ["self"])

    @functools.wraps(create)
    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        attention = config.attention_config
        if any(map(names.is_atom, [attention.backend, *attention.backend_per_kind.values()])):
            refusals.check_model(config, config.model_config)
        if names.is_atom(getattr(config.speculative_config, "attention_backend", None)):
            refusals.check_model(config, config.speculative_config.draft_model_config)
        return config

    # Fail here, where the plugin can still stand aside, if the fields that every server's start reads are gone.
    seams.require("vllm.config:AttentionConfig", ["backend", "backend_per_kind", "mla_prefill_backend"])
    arguments: Any = sys.modules["vllm.engine.arg_utils"].EngineArgs
    arguments.create_engine_config = create_engine_config


def _select_for_mla_layers_only() -> None:
    """vLLM gives the chosen backend to every layer. Leave the others, in a hybrid or a draft model, its own choice."""
    select = seams.require("vllm.v1.attention.selector:_cached_get_attn_backend", ["backend", "attn_selector_config"])

    @functools.wraps(select, assigned=(*functools.WRAPPER_ASSIGNMENTS, "cache_clear"))
    def select_backend(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(select).bind(*args, **kwargs)
        if names.is_atom(call.arguments.get("backend")):
            _log_through_vllm()
            seams.check_all()
            if not call.arguments["attn_selector_config"].use_mla:
                call.arguments["backend"] = None
        return select(*call.args, **call.kwargs)

    selector: Any = sys.modules["vllm.v1.attention.selector"]
    selector._cached_get_attn_backend = select_backend


def _log_through_vllm() -> None:
    """vLLM sets up only its own logger. As its child, ours has the server's level, format and handlers."""
    ours = logging.getLogger("atom_backend")
    ours.parent = logging.getLogger("vllm")
    ours.setLevel(ours.level)  # drops the cached effective level


def use_our_merge() -> None:
    """The merge has no registry: its callers import it by name. Called once a layer of ours is being built."""
    from atom_vllm.prefill import merge_attn_states

    for name in _MERGE_CALLERS:
        if name in sys.modules:  # Kimi's is loaded by now if the model is Kimi
            seams.require(f"{name}:merge_attn_states", ["output", "prefix_output", "suffix_output"])
            caller: Any = sys.modules[name]
            caller.merge_attn_states = merge_attn_states
