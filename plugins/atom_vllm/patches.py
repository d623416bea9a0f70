"""Every patch that the plugin makes to vLLM. None has any effect unless `atom` was chosen."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from atom_vllm import contract, names, support

_MLA_LAYER, _KIMI_LAYER = "vllm.model_executor.layers.attention.mla_attention", "vllm.models.kimi_k3.nvidia.mla"
_MERGE_CALLERS = (_MLA_LAYER, _KIMI_LAYER)
# The methods that leave at once in vLLM's memory profile, without a call to the backend's `reserve_workspace`.
_UNPROFILED = (
    (_KIMI_LAYER, "MultiHeadLatentAttention", "_attention"),
    ("vllm.models.deepseek_v32.attention", "DeepseekV32Attention", "_sparse_indexer_and_attn"),
)
_V4_MODEL = "vllm.models.deepseek_v4.nvidia.model"


@functools.cache
def install() -> None:
    _check_new_configurations()
    _select_by_kind_of_layer()
    _prepare_workers_for_v4()


def _check_new_configurations() -> None:
    """DeepSeek V4.1 takes a backend that it does not know for FlashMLA, so refusals cannot wait for a layer."""
    create = contract.require("vllm.engine.arg_utils:EngineArgs.create_engine_config", ["self"])

    @functools.wraps(create)
    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        if names.is_chosen(config.attention_config):
            support.check_model(config, config.model_config)
        if _draft_names_atom(config):
            support.check_model(config, config.speculative_config.draft_model_config)
        return config

    # Fail here, where the plugin can still stand aside, if the fields that every server's start reads are gone.
    contract.require("vllm.config:AttentionConfig", ["backend", "backend_per_kind", "mla_prefill_backend"])
    arguments: Any = sys.modules["vllm.engine.arg_utils"].EngineArgs
    arguments.create_engine_config = create_engine_config


def _draft_names_atom(config: Any) -> bool:
    return names.is_atom(getattr(config.speculative_config, "attention_backend", None))


def _select_by_kind_of_layer() -> None:
    """vLLM gives one class to every layer. Sparse ones need another, and those that are not MLA vLLM's own choice."""
    select = contract.require(
        "vllm.v1.attention.selector:_cached_get_attn_backend", ["backend", "attn_selector_config"]
    )

    @functools.wraps(select, assigned=(*functools.WRAPPER_ASSIGNMENTS, "cache_clear"))
    def select_backend(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(select).bind(*args, **kwargs)
        if names.is_atom(call.arguments.get("backend")):
            _log_through_vllm()
            contract.check_all()
            layer = call.arguments["attn_selector_config"]
            if not layer.use_mla:
                call.arguments["backend"] = None
            elif layer.use_sparse:
                contract.check_sparse("V3.2")
                _pack_fp8_caches()
                call.arguments["backend"] = None
                per_tensor = _keeps_one_scale(lambda: select(*call.args, **call.kwargs), layer.kv_cache_dtype)
                call.arguments["backend"] = _SparseChoice(per_tensor)
        return select(*call.args, **call.kwargs)

    selector: Any = sys.modules["vllm.v1.attention.selector"]
    selector._cached_get_attn_backend = select_backend


def _keeps_one_scale(select_stock: Callable[[], Any], cache_dtype: str | None) -> bool:
    """Whether vLLM's own choice would store this as per-tensor fp8. Where it has none, we take the exacter format."""
    if cache_dtype not in ("fp8", "fp8_e4m3"):
        return False
    try:
        stock = select_stock()
    except ValueError:
        return False
    return bool(sys.modules[_MLA_LAYER]._canonicalize_sparse_mla_kv_cache_dtype(stock, cache_dtype) == cache_dtype)


@functools.cache
def _pack_fp8_caches() -> None:
    """The layer turns fp8 into fp8_ds_mla by the backend's name."""
    parameters = ["attn_backend", "kv_cache_dtype"]
    stock = contract.require(f"{_MLA_LAYER}:_canonicalize_sparse_mla_kv_cache_dtype", parameters, exactly=True)

    @functools.wraps(stock)
    def cache_format(attn_backend: Any, kv_cache_dtype: str) -> Any:
        packs = getattr(attn_backend, "packs_fp8", False) and kv_cache_dtype.startswith("fp8")
        return "fp8_ds_mla" if packs else stock(attn_backend, kv_cache_dtype)

    layer: Any = sys.modules[_MLA_LAYER]
    layer._canonicalize_sparse_mla_kv_cache_dtype = cache_format


@dataclass(frozen=True)
class _SparseChoice:
    """Stands in for our member of vLLM's registry, which has room for one class a name."""

    per_tensor: bool

    def __str__(self) -> str:
        return names.NAME

    def get_class(self) -> Any:
        from atom_vllm.models.deepseek_v32 import AtomPerTensorSparseBackend, AtomSparseBackend

        return AtomPerTensorSparseBackend if self.per_tensor else AtomSparseBackend


def _prepare_workers_for_v4() -> None:
    """V4 picks its layer's class from a fixed list. Only a worker that will build it should import its module."""
    init_device = contract.require("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", ["self"])

    @functools.wraps(init_device)
    def init_device_then_patch(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result, config = init_device(wrapper, *args, **kwargs), wrapper.vllm_config
        if names.is_chosen(config.attention_config) or _draft_names_atom(config):
            _log_through_vllm()
            if support.sparse_family(config) == "V4":
                _use_our_v4_layer()
        return result

    wrapper_class: Any = sys.modules["vllm.v1.worker.worker_base"].WorkerWrapperBase
    wrapper_class.init_device = init_device_then_patch


@functools.cache
def _use_our_v4_layer() -> None:
    contract.check_all()
    contract.check_sparse("V4")
    select = contract.require(f"{_V4_MODEL}:_select_dsv4_attn_cls", ["vllm_config"], exactly=True)
    from atom_vllm.models.deepseek_v4 import AtomV4Attention

    @functools.wraps(select)
    def select_layer(vllm_config: Any) -> Any:
        return AtomV4Attention if names.is_chosen(vllm_config.attention_config) else select(vllm_config)

    model: Any = sys.modules[_V4_MODEL]
    model._select_dsv4_attn_cls = select_layer


def use_our_topk(operator: Any, *, decode: Callable[..., None], prefill: Callable[..., None]) -> None:
    """An indexer's operator names its selector, and vLLM keeps one for each name. Ours is one more; none is changed."""
    selector = contract.require("vllm.model_executor.layers.indexer_topk:get_indexer_topk", ["backend"])(names.NAME)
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
            contract.require(f"{name}:merge_attn_states", ["output", "prefix_output", "suffix_output"])
            caller: Any = sys.modules[name]
            caller.merge_attn_states = merge_attn_states


def profile_our_temporaries() -> None:
    """Called once a layer of ours is being built, so its module is loaded."""
    for module, layer_class, method in _UNPROFILED:
        if module in sys.modules:
            _profile_temporaries_in(module, layer_class, method)


@functools.cache
def _profile_temporaries_in(module: str, layer_class: str, method: str) -> None:
    attend = contract.require(f"{module}:{layer_class}.{method}", ["self"])
    from vllm.forward_context import get_forward_context

    @functools.wraps(attend)
    def reserve_then_attend(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if get_forward_context().attn_metadata is None and hasattr(layer.impl, "reserve_all_temporaries"):
            layer.impl.reserve_all_temporaries()
        return attend(layer, *args, **kwargs)

    setattr(getattr(sys.modules[module], layer_class), method, reserve_then_attend)
