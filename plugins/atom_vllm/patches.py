"""Every patch that the plugin makes to vLLM. None has any effect unless `atom` was chosen."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any

from atom_vllm import names, refusals, seams

_MERGE_CALLERS = ("vllm.model_executor.layers.attention.mla_attention", "vllm.models.kimi_k3.nvidia.mla")
_V4_MODEL = "vllm.models.deepseek_v4.nvidia.model"


@functools.cache
def install() -> None:
    _check_new_configurations()
    _select_by_kind_of_layer()
    _prepare_workers_for_v4()


def _check_new_configurations() -> None:
    """DeepSeek V4.1 takes a backend that it does not know for FlashMLA, so refusals cannot wait for a layer."""
    create = seams.require("vllm.engine.arg_utils:EngineArgs.create_engine_config", ["self"])

    @functools.wraps(create)
    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        if names.is_chosen(config.attention_config):
            refusals.check_model(config, config.model_config)
        if _draft_names_atom(config):
            refusals.check_model(config, config.speculative_config.draft_model_config)
        return config

    # Fail here, where the plugin can still stand aside, if the fields that every server's start reads are gone.
    seams.require("vllm.config:AttentionConfig", ["backend", "backend_per_kind", "mla_prefill_backend"])
    arguments: Any = sys.modules["vllm.engine.arg_utils"].EngineArgs
    arguments.create_engine_config = create_engine_config


def _draft_names_atom(config: Any) -> bool:
    return names.is_atom(getattr(config.speculative_config, "attention_backend", None))


def _select_by_kind_of_layer() -> None:
    """vLLM gives one class to every layer. Sparse ones need another, and those that are not MLA vLLM's own choice."""
    select = seams.require("vllm.v1.attention.selector:_cached_get_attn_backend", ["backend", "attn_selector_config"])

    @functools.wraps(select, assigned=(*functools.WRAPPER_ASSIGNMENTS, "cache_clear"))
    def select_backend(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(select).bind(*args, **kwargs)
        if names.is_atom(call.arguments.get("backend")):
            _log_through_vllm()
            seams.check_all()
            layer = call.arguments["attn_selector_config"]
            if not layer.use_mla:
                call.arguments["backend"] = None
            elif layer.use_sparse:
                seams.check_sparse("V3.2")
                call.arguments["backend"] = _SparseChoice()
        return select(*call.args, **call.kwargs)

    selector: Any = sys.modules["vllm.v1.attention.selector"]
    selector._cached_get_attn_backend = select_backend


class _SparseChoice:
    """Stands in for our member of vLLM's registry, which has room for one class a name."""

    def __str__(self) -> str:
        return names.NAME

    def get_class(self) -> Any:
        from atom_vllm.sparse import AtomSparseBackend

        return AtomSparseBackend


def _prepare_workers_for_v4() -> None:
    """V4 picks its layer's class from a fixed list. Only a worker that will build it should import its module."""
    init_device = seams.require("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", ["self"])

    @functools.wraps(init_device)
    def init_device_then_patch(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result, config = init_device(wrapper, *args, **kwargs), wrapper.vllm_config
        if names.is_chosen(config.attention_config) or _draft_names_atom(config):
            _log_through_vllm()
            if refusals.sparse_family(config) == "V4":
                _use_our_v4_layer()
        return result

    wrapper_class: Any = sys.modules["vllm.v1.worker.worker_base"].WorkerWrapperBase
    wrapper_class.init_device = init_device_then_patch


@functools.cache
def _use_our_v4_layer() -> None:
    seams.check_all()
    seams.check_sparse("V4")
    select = seams.require(f"{_V4_MODEL}:_select_dsv4_attn_cls", ["vllm_config"], exactly=True)
    from atom_vllm.deepseek_v4 import AtomV4Attention

    @functools.wraps(select)
    def select_layer(vllm_config: Any) -> Any:
        return AtomV4Attention if names.is_chosen(vllm_config.attention_config) else select(vllm_config)

    model: Any = sys.modules[_V4_MODEL]
    model._select_dsv4_attn_cls = select_layer


def use_our_topk(operator: Any, *, decode: Callable[..., None], prefill: Callable[..., None]) -> None:
    """An indexer's operator names its selector, and vLLM keeps one for each name. Ours is one more; none is changed."""
    selector = seams.require("vllm.model_executor.layers.indexer_topk:get_indexer_topk", ["backend"])(names.NAME)
    selector.forward, selector.forward_prefill = decode, prefill
    operator.topk_backend = names.NAME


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
