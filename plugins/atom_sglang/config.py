"""Describes SGLang's arguments and models to the support check, which refuses by name what the plugin cannot serve."""

import dataclasses
from collections.abc import Callable
from typing import Any

from atom_backend.serving.config import ServingConfig
from atom_backend.serving.models import GLM_53_FLASH
from atom_sglang import context_parallel
from atom_sglang.contract import SGLANG
from atom_sglang.names import NAME
from atom_sglang.support import KEEP_THEIR_TOPK, SUPPORT, has_unscaled_rows

_OVERRIDES = "sglang.srt.arg_groups.model_override_base"
_MODEL_CONFIG = "sglang.srt.configs.model_config"
# The fields that choose among SGLang's sparse attention kernels, each with its value when the flag is not given.
_SPARSE_KERNEL_FIELDS = {
    "dsa_prefill_backend": None,
    "dsa_decode_backend": None,
    "dsv4_attn_backend": "auto",
    "dsv4_prefill_backend": "auto",
}
_BLOCK_DRAFTS = ("DFLASH", "DSPARK")
# An fp4 cache, picks that go to the client, and a second plan for each prefill's last tokens.
_OWN_SCORING_FLAGS = (
    "--enable-deepseek-v4-fp4-indexer",
    "--enable-return-indexer-topk",
    "--enable-decoder-swa-bounded-replay",
)


def has_sinks(attn: Any) -> bool:
    return getattr(attn, "learnable_sink_param", None) is not None


def target_model(server_args: Any) -> Any:
    return SGLANG.find(f"{_OVERRIDES}:model_config_of")(server_args)


def _resolved(server_args: Any) -> Any:
    """`server_args` itself keeps what the user typed."""
    return SGLANG.find(f"{_OVERRIDES}:resolved_view")(server_args)


def _chosen(args: Any) -> tuple[str | None, str | None]:
    """The prefill backend and the decode backend."""
    return (
        args.prefill_attention_backend or args.attention_backend,
        args.decode_attention_backend or args.attention_backend,
    )


def _flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def _declare(server_args: Any, **fields: Any) -> None:
    """Decide these fields in place of what the user typed, as a step of SGLang's own does."""
    SGLANG.find("sglang.srt.arg_groups.overrides:declare_resolution")(server_args, NAME, **fields)


def _typed_kernel_fields(server_args: Any) -> dict[str, str | None]:
    return {name: unset for name, unset in _SPARSE_KERNEL_FIELDS.items() if getattr(server_args, name, unset) != unset}


def is_named(server_args: Any) -> bool:
    """For either phase, or for the draft."""
    return NAME in (*_chosen(server_args), server_args.speculative_draft_attention_backend)


def _method(args: Any) -> str | None:
    return str(args.speculative_algorithm).upper() if args.speculative_algorithm else None


def has_draft_model(args: Any) -> bool:
    """DFLY's layers are part of the target."""
    return _method(args) not in (None, "NGRAM", "DFLY")


def _is_sparse(model: Any) -> bool:
    return any(SGLANG.find(f"{_MODEL_CONFIG}:is_deepseek_{kind}")(model.hf_config) for kind in ("dsa", "v4"))


def _draft_backend(args: Any, draft: Any) -> str | None:
    """None for the target's. A block draft runs only on SGLang's own backends, unless it has the target's layers."""
    named: str | None = args.speculative_draft_attention_backend
    if _method(args) in _BLOCK_DRAFTS and not _is_sparse(draft):
        return "SGLang's choice" if named in (None, NAME) else named
    return named


def describe(server_args: Any, model: Any) -> ServingConfig:
    """As much as is known before any layer is built."""
    args = _resolved(server_args)
    fields = SGLANG.find("sglang.srt.arg_groups.arg_utils:record_fields")(type(server_args))
    flags = {_flag_of(field.name): getattr(args, field.name) for field in fields}
    flags["--cuda-graph-backend-prefill"] = args.cuda_graph_config.prefill.backend  # however it was given
    flags["SGLANG_USE_AITER"] = SGLANG.find("sglang.srt.environ:envs").SGLANG_USE_AITER.get()
    flags["SGLANG_RAGGED_VERIFY_MODE"] = SGLANG.find("sglang.srt.environ:envs").SGLANG_RAGGED_VERIFY_MODE.get()
    flags["llama_4_scaling"] = getattr(model.hf_text_config, "llama_4_scaling", None)
    prefill, decode = _chosen(args)
    if model.is_draft_model and (own := _draft_backend(args, model)):
        prefill = decode = own
    layer_types = getattr(model.hf_text_config, "layer_types", None) or ()
    serving = ServingConfig(
        "SGLang",
        model=model.hf_config.architectures[0],
        model_type=model.hf_text_config.model_type,
        has_mla=model.attention_arch.name == "MLA",
        sparse=_is_sparse(model),
        sliding_window=model.is_hybrid_swa or "sliding_attention" in layer_types,
        dtype=model.dtype,
        cache=args.kv_cache_dtype,
        our_prefill=prefill == NAME,
        our_decode=decode == NAME,
        other_backend=next((name for name in (prefill, decode) if name != NAME), None),
        is_draft=model.is_draft_model,
        speculative_method=_method(args),
        decode_context_parallel=args.dcp_size > 1,
        prefill_context_parallel=args.enable_prefill_cp,
        batch_invariant=bool(flags.get("--enable-deterministic-inference")),
        host_cache=bool(flags.get("--enable-hisparse")),
        flags=flags,
    )
    if model.is_draft_model and (cache := flags.get("--speculative-draft-kv-cache-dtype")):
        serving = dataclasses.replace(serving, cache=cache)
    if serving.sparse:
        text = model.hf_text_config
        needs_own, heads = _needs_own_scoring(serving, text), getattr(text, "index_n_heads", serving.index_heads)
        serving = _as_sparse(dataclasses.replace(serving, engine_scores=needs_own, index_heads=heads), server_args)
        return _with_head_sizes(serving, model) if serving.sparse_attention and serving.has_expanded_form else serving
    if serving.has_mla:
        sinks = bool(getattr(model.hf_text_config, "learnable_sink", False))
        return _with_head_sizes(dataclasses.replace(serving, sinks=sinks), model)
    return serving


def _with_head_sizes(serving: ServingConfig, model: Any) -> ServingConfig:
    nope = getattr(model.hf_text_config, "qk_nope_head_dim", serving.qk_dim - serving.rope_dim)
    return dataclasses.replace(
        serving,
        kv_lora_rank=model.kv_lora_rank,
        rope_dim=model.qk_rope_head_dim,
        qk_dim=nope + model.qk_rope_head_dim,
        v_dim=getattr(model.hf_text_config, "v_head_dim", serving.v_dim),
    )


def _needs_own_scoring(serving: ServingConfig, model: Any) -> bool:
    """The user named a scorer, or the picks are made in a way that `index_topk` lacks."""
    envs, flags = SGLANG.find("sglang.srt.environ:envs"), serving.flags
    is_named = envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get() or envs.SGLANG_OPT_USE_TILELANG_INDEXER.get()
    is_named |= flags.get("--dsa-paged-mqa-logits-backend", "auto") != "auto"
    forces_picks = getattr(model, "index_init_tokens", 0) or getattr(model, "index_local_tokens", 0)
    others = any(map(flags.get, _OWN_SCORING_FLAGS))
    return bool(is_named or forces_picks or others or serving.context_parallel)


def _names_tilelang(serving: ServingConfig, server_args: Any) -> bool:
    """Or, without a rope, the other prefill kernel that reads its format of fp8 cache."""
    prefills = ("tilelang", "flashmla_sparse_q8") if serving.sparse_family is GLM_53_FLASH else ("tilelang",)
    is_named = server_args.dsa_prefill_backend in prefills and server_args.dsa_decode_backend == "tilelang"
    return is_named and not (serving.sparse_attention and serving.sparse_attention.always_packed)


def _as_sparse(serving: ServingConfig, server_args: Any) -> ServingConfig:
    typed, target_is_ours = tuple(map(_flag_of, _typed_kernel_fields(server_args))), NAME in _chosen(server_args)
    topk = "--speculative-dsa-topk-backend" if serving.is_draft else "--dsa-topk-backend"
    is_default_topk = serving.flags[topk] == "sgl-kernel" and topk not in (server_args.launch_command or "")
    gpu = SGLANG.find("sglang.srt.runtime_context:get_platform")()
    derived = {
        "sparse kernel flag": typed[0] if typed and not target_is_ours else None,
        "TileLang": _names_tilelang(serving, server_args),
    }
    return dataclasses.replace(
        serving,
        has_mla=True,  # SGLang counts V4 as a model with one KV head and a sliding window
        sliding_window=False,
        on_hopper=gpu.is_sm90,
        older_sm=gpu.device_sm if gpu.is_cuda and gpu.device_sm < 90 else None,
        our_topk=is_default_topk and serving.sparse_family not in KEEP_THEIR_TOPK,
        ignored_flags=typed if target_is_ours and not (derived["TileLang"] and serving.fp8_cache) else (),
        flags={**serving.flags, **derived},
    )


def keep_our_name(server_args: Any, hf_config: Any) -> dict[str, str]:
    """Runs after SGLang's overrides for DeepSeek V4, which name its own backend whatever the user chose."""
    return {"attention_backend": NAME} if NAME in _chosen(server_args) else {}


def check_before(server_args: Any, adjust: Callable[[Any], None]) -> None:
    """Ahead of SGLang's adjustments for the model, which replace our name for DeepSeek V4."""
    if NAME in _chosen(server_args):
        SUPPORT.check(serving := describe(server_args, target_model(server_args)))
        context_parallel.keep_prefill_graphs(serving)
        if has_unscaled_rows(serving):
            _declare(server_args, dsa_prefill_backend="tilelang")
        elif serving.ignored_flags:  # SGLang also reads them for the cache's layout, the rope and the draft's prefill
            _declare(server_args, **_typed_kernel_fields(server_args))
    if server_args.speculative_draft_attention_backend == NAME:  # its model is checked later
        target = describe(server_args, target_model(server_args))
        SUPPORT.check(
            ServingConfig(
                "SGLang",
                speculative_method=target.speculative_method,
                decode_context_parallel=target.decode_context_parallel,
                batch_invariant=target.batch_invariant,
                flags={**target.flags, "SGLANG_RAGGED_VERIFY_MODE": None},  # which only the target's backend meets
            )
        )
    adjust(server_args)
    if NAME in _chosen(server_args):
        _place_block_draft(server_args)


def check_after(server_args: Any, adjust: Callable[[Any], None]) -> None:
    """Once SGLang has filled in its defaults and made its last choice of backend."""
    adjust(server_args)
    if NAME in _chosen(server_args):
        _check_target(server_args)
    if is_named(server_args):
        _place_draft(server_args)


def _check_target(server_args: Any) -> None:
    serving = describe(server_args, target_model(server_args))
    for asked, given in zip(_chosen(server_args), _chosen(_resolved(server_args)), strict=True):
        if asked == NAME != given:
            serving = dataclasses.replace(serving, flags={**serving.flags, "replacement": str(given)})
    SUPPORT.check(serving)


def draft_model(server_args: Any) -> Any:
    args = _resolved(server_args)
    return SGLANG.find(f"{_MODEL_CONFIG}:ModelConfig.from_server_args")(
        server_args,
        model_path=args.speculative_draft_model_path,
        model_revision=args.speculative_draft_model_revision,
        is_draft_model=True,
    )


def _default_backend(server_args: Any, model: Any, *, has_mla: bool) -> str:
    default = SGLANG.require(f"{_OVERRIDES}:get_default_attn_backend", ["use_mla_backend", "model_config"])
    return str(default(server_args, use_mla_backend=has_mla, model_config=model))


def _place_block_draft(server_args: Any) -> None:
    """Without atom it would take a dense target's default backend. It never takes a sparse target's."""
    args, target = _resolved(server_args), target_model(server_args)
    inherits = _method(args) in _BLOCK_DRAFTS and args.speculative_draft_attention_backend is None
    if inherits and _chosen(args)[0] == NAME and not _is_sparse(target):
        _declare(server_args, speculative_draft_attention_backend=_default_backend(server_args, target, has_mla=True))


def _place_draft(server_args: Any) -> None:
    """Checks a draft on atom before the target loads. One without MLA that would inherit atom gets SGLang's default."""
    args, target = _resolved(server_args), target_model(server_args)
    if not has_draft_model(args):
        return
    named, model = server_args.speculative_draft_attention_backend == NAME, draft_model(server_args)
    draft = describe(server_args, model)
    if not (draft.our_prefill or draft.our_decode):
        if named:
            SUPPORT.check(ServingConfig("SGLang", model=draft.model, flags={"block draft on atom": True}))
    elif draft.has_mla or named:
        SUPPORT.check(draft)
    elif _is_sparse(target):  # whose backend the draft could not inherit without atom either
        _declare(server_args, speculative_draft_attention_backend=_default_backend(server_args, model, has_mla=False))
    else:
        _declare(server_args, speculative_draft_attention_backend=_default_backend(server_args, target, has_mla=True))


def asks_for_dspark_on_atom(server_args: Any) -> bool:
    args = _resolved(server_args)
    return _method(args) == "DSPARK" and (args.speculative_draft_attention_backend or _chosen(args)[0]) == NAME
