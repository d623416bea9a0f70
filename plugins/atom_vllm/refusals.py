"""What the plugin cannot serve. Each is refused by name at start-up, and none falls back in silence."""

from typing import Any

import torch

from atom_vllm.names import is_atom

SPARSE = "atom does not serve sparse attention (DeepSeek V3.2, V4 and V4.1, GLM-5); drop --attention-backend atom"
SLIDING_WINDOW = (
    "atom does not serve sliding-window MLA layers; give them another backend with "
    """--attention-config '{"backend_per_kind": {"sliding_window_mla": "TRITON_MLA"}}'"""
)


def _is_sparse(text_config: Any) -> bool:
    if text_config.model_type.startswith("hy_v4"):  # has an index_topk even when no layer uses it
        return any("sparse" in kind or "indexed" in kind for kind in getattr(text_config, "layer_types", None) or ())
    return any(getattr(text_config, field, None) for field in ("index_topk", "compress_ratios", "compress_rates"))


def check_model(vllm_config: Any, model: Any) -> None:
    """Refuse what vLLM's own validation would not see, such as models that never ask it for a backend."""
    text_config = model.hf_text_config
    if _is_sparse(text_config):
        raise ValueError(f"{model.architecture} has sparse attention layers. {SPARSE}")
    if not model.use_mla:
        raise ValueError(
            f"atom serves MLA layers, and vLLM runs {model.architecture} without any; drop --attention-backend atom"
        )
    if text_config.model_type == "kimi_linear" and vllm_config.cache_config.cache_dtype.startswith("fp8"):
        prefill = vllm_config.attention_config.mla_prefill_backend
        if torch.version.hip:
            raise ValueError("on ROCm, Kimi's layer takes an fp8 cache past atom's interface; drop --kv-cache-dtype")
        if prefill is None or is_atom(prefill):
            raise ValueError(
                "over an fp8 cache Kimi's layer needs an fp8 prefill, which atom lacks; "
                "drop --kv-cache-dtype, or name one as mla_prefill_backend"
            )
    if vllm_config.kernel_config.monokernel:
        raise ValueError("--monokernel runs its own attention kernels; drop it or --attention-backend atom")


def check_layer(vllm_config: Any, *, sliding_window: int | None, has_sinks: bool, our_prefill: bool) -> None:
    context_parallel = vllm_config.parallel_config.decode_context_parallel_size > 1
    if sliding_window is not None:
        raise ValueError(SLIDING_WINDOW)
    if context_parallel and vllm_config.speculative_config is not None:
        raise ValueError(
            "atom does not serve multi-token context-parallel decode; "
            "drop --speculative-config or --decode-context-parallel-size"
        )
    if has_sinks and context_parallel:
        raise ValueError(
            "atom does not serve attention sinks with context parallelism; drop --decode-context-parallel-size"
        )
    if has_sinks and not our_prefill:
        raise ValueError("this model has attention sinks, which only atom's prefill applies; drop mla_prefill_backend")
