"""The name atom in SGLang's registries and lists. Each is a check that an unknown name fails, most of them silently."""

import functools
from typing import Any

from atom_backend.serving.models import DEEPSEEK_V4
from atom_sglang import config, context_parallel, contract
from atom_sglang.contract import SGLANG
from atom_sglang.names import NAME

_CHOICES = "sglang.srt.arg_groups.choices"
_HOOKS = "sglang.srt.plugins.hook_registry"

# The lists that must hold our name before the arguments are parsed. The flag's own comes last, so that a release in
# which another is missing does not offer the name.
NAME_LISTS = (
    f"{_CHOICES}:CHUNKED_PREFIX_CACHE_SUPPORTED_ATTENTION_BACKENDS",
    f"{_CHOICES}:DETERMINISTIC_ATTENTION_BACKEND_CHOICES",
    f"{_CHOICES}:RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND",
    f"{_CHOICES}:ATTENTION_BACKEND_CHOICES",
)


@functools.cache
def offer_name() -> None:
    around = SGLANG.require("sglang.srt.arg_groups.resolution_hooks:register_resolution_hook", ["name"])
    around("handle_model_specific_adjustments")(config.check_before)
    around("handle_model_capability_adjustments")(config.check_after)
    override = SGLANG.require("sglang.srt.arg_groups.model_override_base:register_model_override_predicate", [])
    override(lambda architecture: architecture == DEEPSEEK_V4.architectures[0])(config.keep_our_name)
    register = SGLANG.require("sglang.srt.layers.attention.attention_registry:register_attention_backend", ["name"])
    register(NAME)(_create_backend)
    hook = SGLANG.require(f"{_HOOKS}:HookRegistry.register", ["target", "hook", "hook_type"])
    hook("sglang.srt.runtime_context.publish", _prepare_scheduler, SGLANG.find(f"{_HOOKS}:HookType.AFTER"))
    for name_list in NAME_LISTS:
        SGLANG.find(name_list).append(NAME)


def _prepare_scheduler(context: Any, server_args: Any, *args: Any, **kwargs: Any) -> None:
    """Runs when a process has been given its arguments, and before it loads a model."""
    if kwargs.get("role") == "scheduler" and config.is_named(server_args):
        from atom_sglang import memory

        memory.reserve_after_loading()
        if server_args.enable_prefill_cp:
            context_parallel.keep_prefill_graphs(config.describe(server_args, config.target_model(server_args)))
        if config.asks_for_dspark_on_atom(server_args):
            _give_dspark_our_name()


@functools.cache
def _give_dspark_our_name() -> None:
    """Its worker names SGLang's own backend for a draft with V4's layers, whatever the user chose."""

    def wrap(stock: Any) -> Any:
        def build(*args: Any, attention_backend_override: str | None, **kwargs: Any) -> Any:
            return stock(*args, attention_backend_override=attention_backend_override and NAME, **kwargs)

        return build

    worker = "sglang.srt.speculative.dspark_components.dspark_worker_v2"
    SGLANG.require(f"{worker}:build_draft_tp_worker", ["attention_backend_override"])
    contract.CONTRACT.patch(f"{worker}:build_draft_tp_worker", wrap, read_by=worker)


def _create_backend(runner: Any) -> Any:
    """Runs only in a server that chose atom. SGLang drops a plugin's errors at load time, but not these."""
    for name_list in NAME_LISTS:
        if NAME not in SGLANG.find(name_list):
            raise SGLANG.error(name_list, f"lacks {NAME!r}")
    contract.check_all()

    from atom_sglang import backend, forms, memory, models, patches

    contract.CONTRACT.check_subclasses()
    memory.require_reserved(runner)
    forms.register(config.target_model(runner.server_args))
    patches.install()
    family = models.module_for(runner)
    return family.Backend(runner) if family else backend.AtomBackend(runner)
