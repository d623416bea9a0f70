"""Describes vLLM's models and layers to the support check, which refuses by name what the plugin cannot serve."""

from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from atom_backend.runtime.devices import processor_of
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.models import HY_V4_FLASH, SparseAttention, sparse_family
from atom_vllm.device import worker_device
from atom_vllm.names import is_atom, is_chosen
from atom_vllm.support import SUPPORT

_OWN_DSPARK = ("deepseek_v4", "deepseek_v41")  # whose DSpark drafts share the target's layers and backend


def _is_sparse(text_config: Any) -> bool:
    if text_config.model_type.startswith("hy_v4"):  # has an index_topk even when no layer uses it
        return any("sparse" in kind or "indexed" in kind for kind in getattr(text_config, "layer_types", None) or ())
    return any(getattr(text_config, field, None) for field in ("index_topk", "compress_ratios", "compress_rates"))


def check_model(vllm_config: Any, model: Any) -> None:
    """Refuse what vLLM's own validation would not see, such as models that never ask it for a backend."""
    SUPPORT.check(_describe_model(vllm_config, model))


def our_draft(vllm_config: Any) -> Any:
    """The config of the draft model, if its layers will ask for atom."""
    speculative = vllm_config.speculative_config
    draft = getattr(speculative, "draft_model_config", None)
    if draft is None or draft is vllm_config.model_config:  # n-gram drafts have no model
        return None
    # An EAGLE3 draft builds MLA layers even where vLLM does not count its model type as MLA.
    if not (draft.use_mla or getattr(draft.hf_text_config, "kv_lora_rank", None)):
        return None
    if speculative.attention_backend is not None:
        return draft if is_atom(speculative.attention_backend) else None
    chooses_anew = speculative.method in ("dflash", "dspark") and draft.hf_config.model_type not in _OWN_DSPARK
    return draft if is_chosen(vllm_config.attention_config) and not chooses_anew else None


def check_draft(vllm_config: Any, draft: Any) -> None:
    """Asks what the draft's layers will. They are built only once the target's weights have loaded."""
    speculative, text = vllm_config.speculative_config, draft.hf_text_config
    serving = _describe_model(vllm_config, draft)
    if not serving.sparse:
        has_windows = "sliding_attention" in (getattr(text, "layer_types", None) or ())
        for_windows = vllm_config.attention_config.backend_per_kind.get("sliding_window_mla")
        serving = replace(
            serving,
            has_mla=True,
            sliding_window=has_windows and (for_windows is None or is_atom(for_windows)),
            sinks=bool(getattr(text, "learnable_sink", False)),
            kv_lora_rank=text.kv_lora_rank,
            rope_dim=text.qk_rope_head_dim,
            qk_dim=text.qk_nope_head_dim + text.qk_rope_head_dim,
            v_dim=text.v_head_dim,
            dtype=vllm_config.model_config.dtype,
            speculative_method=speculative.method,
            decode_context_parallel=vllm_config.parallel_config.decode_context_parallel_size > 1,
        )
    elif _is_sparse(vllm_config.model_config.hf_text_config):  # its layers are the target's
        serving = _describe_model(vllm_config, vllm_config.model_config)
    cache = speculative.kv_cache_dtype or vllm_config.cache_config.cache_dtype
    SUPPORT.check(replace(serving, is_draft=True, cache=cache))


def sparse_attention(vllm_config: Any) -> SparseAttention | None:
    return _describe_model(vllm_config, vllm_config.model_config).sparse_attention


def has_our_indexer(vllm_config: Any) -> bool:
    return _describe_model(vllm_config, vllm_config.model_config).our_indexer


def _describe_model(vllm_config: Any, model: Any) -> ServingConfig:
    prefill, extra = vllm_config.attention_config.mla_prefill_backend, vllm_config.additional_config
    parallel, cache = vllm_config.parallel_config, vllm_config.cache_config.cache_dtype
    serving = ServingConfig(
        "vLLM",
        model=model.architecture,
        model_type=model.hf_text_config.model_type,
        has_mla=model.use_mla,
        cache="fp8" if cache.startswith("fp8") else "auto",  # a dense layer's own is checked with the layer
        our_prefill=prefill is None or is_atom(prefill),
        decode_context_parallel=parallel.decode_context_parallel_size > 1,
        prefill_context_parallel=parallel.prefill_context_parallel_size > 1,
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
        flags={
            "--monokernel": vllm_config.kernel_config.monokernel,
            "decode_backend": extra.get("decode_backend") if isinstance(extra, dict) else None,
        },
    )
    return _as_sparse(serving, vllm_config, model) if _is_sparse(model.hf_text_config) else serving


def _as_sparse(serving: ServingConfig, vllm_config: Any, model: Any) -> ServingConfig:
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    sm = capability and capability.to_int()
    keeps_its_topk = sparse_family(serving.model, serving.model_type) is HY_V4_FLASH
    return replace(
        serving,
        sparse=True,
        dtype=model.dtype,
        cache=vllm_config.cache_config.cache_dtype,
        on_hopper=sm == 90,
        older_sm=sm if sm and sm < 90 else None,
        our_topk=vllm_config.kernel_config.sparse_indexer_topk_backend == "auto" and not keeps_its_topk,
        engine_scores=vllm_config.parallel_config.prefill_context_parallel_size > 1,  # which gathers keys to score
        index_heads=getattr(model.hf_text_config, "index_n_heads", serving.index_heads),
        speculative_method=getattr(vllm_config.speculative_config, "method", None),
        host_cache=vllm_config.attention_config.hisparse_config is not None,
    )


def admit_sparse_layer(vllm_config: Any, **layer: Any) -> None:
    """Refuse the layer, or log the kernels that will serve it. `layer` has the `ServingConfig` fields it settles."""
    model = vllm_config.model_config
    serving = _as_sparse(_describe_model(vllm_config, model), vllm_config, model)
    SUPPORT.admit(replace(serving, **layer), processor_of(worker_device(vllm_config)))


def admit_layer(vllm_config: Any, impl: Any, *, sliding_window: int | None, has_sinks: bool, our_prefill: bool) -> None:
    """Refuse the layer, or log the kernels that will serve it."""
    serving = ServingConfig(
        "vLLM",
        sliding_window=sliding_window is not None,
        sinks=has_sinks,
        dtype=vllm_config.model_config.dtype,
        kv_lora_rank=impl.kv_lora_rank,
        rope_dim=impl.qk_rope_head_dim,
        qk_dim=impl.qk_nope_head_dim + impl.qk_rope_head_dim,
        v_dim=impl.v_head_dim,
        cache=impl.kv_cache_dtype,
        our_prefill=our_prefill,
        speculative_method=getattr(vllm_config.speculative_config, "method", None),
        decode_context_parallel=vllm_config.parallel_config.decode_context_parallel_size > 1,
    )
    SUPPORT.admit(serving, processor_of(worker_device(vllm_config)))
