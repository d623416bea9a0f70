"""Which form of attention a batch takes: absorbed, on our decode kernel, or expanded, on our prefill kernel."""

from typing import Any

from sglang.srt.layers.cp.utils import is_cp_active
from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
from sglang.srt.runtime_context import get_exec

from atom_sglang import lora
from atom_sglang.config import has_sinks
from atom_sglang.names import NAME

# Saves about 0.3 ms a layer on an H200, which is the order of the host's time to launch a layer without a graph.
_LARGE_SAVING_FLOPS = 1.5e11


def register(target_model: Any) -> None:
    handlers.AttentionBackendRegistry.register(NAME, choose_form)
    # A backend in this list gets q and k in two parts each, uncopied. SGLang then skips Mistral's scaling of q.
    if not getattr(target_model.hf_text_config, "llama_4_scaling", None) and not _takes_parts():
        FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(NAME)


def _takes_parts() -> bool:
    return NAME in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS


def choose_form(attn: Any, batch: Any) -> Any:
    """As for SGLang's own backends, except that a short cached prefix does not keep a long prompt absorbed."""
    if attn.use_dsa:  # the sparse backend has decided
        return handlers.handle_attention_dsa(attn, batch)
    forms = handlers.AttnForwardMethod
    in_graph = handlers.is_in_breakable_cuda_graph() or handlers.is_in_tc_piecewise_cuda_graph()
    if in_graph or not _can_expand(attn, batch):
        return forms.MLA
    cached = sum(batch.extend_prefix_lens_cpu)
    if 0 < cached < attn.chunked_prefix_cache_threshold and not gains_much_by_expanding(attn, batch):
        return forms.MLA
    keys = cached + sum(batch.extend_seq_lens_cpu)
    return forms.MHA_ONE_SHOT if keys <= batch.get_max_chunk_capacity() else forms.MHA_CHUNKED_KV


def _can_expand(attn: Any, batch: Any) -> bool:
    """SGLang's expanded form passes on neither sinks nor Mistral's scaling, and its bits depend on the chunking."""
    return (
        batch.forward_mode.is_extend_without_speculative()
        and not (attn.disable_chunked_prefix_cache and any(batch.extend_prefix_lens_cpu))
        and not is_cp_active(batch)  # which gathers the ranks' keys only in the absorbed form
        and not has_sinks(attn)
        and not lora.needs_absorbed_form(attn, batch)
        and _takes_parts()
        and not get_exec().deterministic.enable_deterministic_inference
    )


def gains_much_by_expanding(attn: Any, batch: Any) -> bool:
    """The expanded form spends under a third of the arithmetic on a pair of tokens, but must expand the prefixes."""
    if not _can_expand(attn, batch):
        return False
    lengths = zip(batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu, strict=True)
    pairs = sum(new * (cached + new / 2) for new, cached in lengths)
    expanded_width = attn.qk_nope_head_dim + attn.v_head_dim
    saved = pairs * (2 * attn.kv_lora_rank - expanded_width)
    spent = sum(batch.extend_prefix_lens_cpu) * attn.kv_lora_rank * expanded_width
    return bool(2 * attn.num_local_heads * (saved - spent) > _LARGE_SAVING_FLOPS)
