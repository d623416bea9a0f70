"""The name atom in SGLang's registries and lists. Each is a gate that an unknown name fails, most of them silently."""

import functools
from typing import Any

from atom_sglang import NAME, refusals
from atom_sglang.seams import SGLANG

_CHOICES = "sglang.srt.arg_groups.choices"
_DEEPSEEK = "sglang.srt.models.deepseek_common"

# The lists that must hold our name before the arguments are parsed. The flag's own comes last, so that a release in
# which another is missing does not offer the name.
NAME_LISTS = (
    f"{_CHOICES}:CHUNKED_PREFIX_CACHE_SUPPORTED_ATTENTION_BACKENDS",
    f"{_CHOICES}:DETERMINISTIC_ATTENTION_BACKEND_CHOICES",
    f"{_CHOICES}:RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND",
    f"{_CHOICES}:ATTENTION_BACKEND_CHOICES",
)


def _add_name(name_list: str) -> None:
    names = SGLANG.find(name_list)
    if NAME not in names:
        names.append(NAME)


@functools.cache
def offer_name() -> None:
    around = SGLANG.require("sglang.srt.arg_groups.resolution_hooks:register_resolution_hook", ["name"])
    around("handle_model_specific_adjustments")(refusals.check_before)
    around("handle_model_capability_adjustments")(refusals.check_after)
    register = SGLANG.require("sglang.srt.layers.attention.attention_registry:register_attention_backend", ["name"])
    register(NAME)(_create_backend)
    for name_list in NAME_LISTS:
        _add_name(name_list)


def _create_backend(runner: Any) -> Any:
    """Runs only in a server that chose atom. SGLang drops a plugin's errors at load time, but not these."""
    from atom_sglang import patches, seams

    for name_list in NAME_LISTS:
        if NAME not in SGLANG.find(name_list):
            raise SGLANG.error(name_list, f"lacks {NAME!r}")
    seams.check_all()
    _register_mla_forms(runner)
    patches.install()

    from atom_sglang.backend import AtomBackend

    return AtomBackend(runner)


def _register_mla_forms(runner: Any) -> None:
    """Tell DeepSeek's layer when to call us in the absorbed form, and when in the expanded one."""
    handlers = SGLANG.find(f"{_DEEPSEEK}.attention_backend_handler:AttentionBackendRegistry")
    absorbed = SGLANG.find(f"{_DEEPSEEK}.attention_backend_handler:AttnForwardMethod").MLA
    as_for_fa3 = SGLANG.require(
        f"{_DEEPSEEK}.attention_backend_handler:handle_attention_fa3", ["attn", "forward_batch"]
    )
    # SGLang applies Mistral's query scaling only where it joins the absorbed query's two parts for the backend.
    scales_queries = getattr(refusals.target_model(runner.server_args).hf_text_config, "llama_4_scaling", None)

    def choose_form(attn: Any, forward_batch: Any) -> Any:
        if scales_queries or refusals.has_sinks(attn):  # the expanded form would drop either
            return absorbed
        return as_for_fa3(attn, forward_batch)

    handlers.register(NAME, choose_form)
    if not scales_queries:
        _add_name(f"{_DEEPSEEK}.utils:FORWARD_ABSORB_CORE_ATTENTION_BACKENDS")  # spares joining q, and k
