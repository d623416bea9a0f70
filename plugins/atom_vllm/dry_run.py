"""A launch of vLLM without weights or a GPU, for `explain` and `warmup`. vLLM is imported after the stand-ins."""

import functools
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from atom_backend.serving.dry_run import DryRun, Findings, ServedModel, read_job
from atom_backend.serving.models import pools_picked
from atom_backend.serving.plans import DecodeShape, rounds_queries
from atom_vllm import stand_ins
from atom_vllm.support import SUPPORT

_DRAFT_FEATURES = {"mtp": "mtp", "draft_model": "draft", "ngram": "ngram", "dspark": "dspark", "dflash": "dspark"}


def dry_run() -> DryRun:
    from atom_vllm.contract import VLLM

    return DryRun(VLLM, SUPPORT, _configure, _examine)


@functools.cache
def _parser() -> Any:
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    make_arg_parser(parser.add_subparsers().add_parser("serve"))
    return parser


def _configure(model: str, flags: Sequence[str]) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    arguments = _parser().parse_args(["serve", model, *flags])
    arguments.model = model
    with mock.patch("vllm.config.reasoning.ReasoningConfig.initialize_token_ids"):  # which loads the tokenizer
        engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
        return engine_arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=arguments.headless)


def _examine(vllm_config: Any, findings: Findings) -> None:
    from atom_vllm import config, contract, names

    contract.check_all()
    speculative, attention = vllm_config.speculative_config, vllm_config.attention_config
    if names.is_chosen(attention):
        _examine_model(vllm_config, vllm_config.model_config, findings)
    else:
        findings.left_to_engine.append("the target model's attention")
    draft = getattr(speculative, "draft_model_config", None)
    if draft is not None and draft is not vllm_config.model_config:  # n-gram drafts have no model
        if config.our_draft(vllm_config):
            _examine_model(vllm_config, draft, findings)
        else:
            findings.left_to_engine.append(f"the attention of the draft, {draft.architecture}")
    findings.features.extend(_features(vllm_config, findings))


def _examine_model(vllm_config: Any, model: Any, findings: Findings) -> None:
    """Asks what the model's layers would, with their sizes from its config."""
    from vllm.model_executor.layers.attention.mla_attention import get_mla_dims

    from atom_vllm import config
    from atom_vllm.backend import AtomBackend
    from atom_vllm.contract import CONTRACT

    is_draft, text, asked = model is not vllm_config.model_config, model.hf_text_config, findings.asked
    config.check_model(vllm_config, model)
    whole = asked.pop() if is_draft else asked[-1]  # a server asks this of a draft only if that names atom itself
    if not (whole.has_mla or is_draft) or (whole.sparse and not whole.sparse_attention):
        return
    dims, cache = get_mla_dims(model), vllm_config.cache_config.cache_dtype
    if is_draft:
        cache = getattr(vllm_config.speculative_config, "kv_cache_dtype", None) or cache
    layer = {"head_size": dims.kv_lora_rank + dims.qk_rope_head_dim, "dtype": model.dtype, "kv_cache_dtype": cache}
    if whole.sparse_attention:
        sizes = {}
        if not whole.sparse_attention.always_packed:  # V4's layers ask for no backend
            family = CONTRACT.load_family(whole.sparse_attention.module)
            backend = family.select_backend(lambda choice: choice.get_class(), None)
            if not _validate(vllm_config, backend, findings, use_sparse=True, **layer):
                return
            sizes = {"kv_lora_rank": dims.kv_lora_rank, "rope_dim": dims.qk_rope_head_dim, "v_dim": dims.v_head_dim}
            sizes["qk_dim"] = dims.qk_nope_head_dim + dims.qk_rope_head_dim
        config.admit_sparse_layer(vllm_config, cache=cache, **sizes)
    else:
        impl = SimpleNamespace(**asdict(dims), kv_cache_dtype=cache)
        sinks = bool(getattr(text, "learnable_sink", False))
        has_windows = "sliding_attention" in (getattr(text, "layer_types", None) or ())
        for window in (text.sliding_window, None) if has_windows else (None,):
            if _validate(vllm_config, AtomBackend, findings, has_sliding_window=window is not None, **layer):
                config.admit_layer(
                    vllm_config, impl, sliding_window=window, has_sinks=sinks, our_prefill=whole.our_prefill
                )
            elif window is None:
                return
    named: dict[str, Any] = {
        "model": whole.model,
        "model_type": whole.model_type,
        "batch_invariant": whole.batch_invariant,
    }
    parallel = vllm_config.speculative_config.draft_parallel_config if is_draft else vllm_config.parallel_config
    serving = replace(asked[-1], is_draft=is_draft, **named)
    picks = pools_picked(text) if whole.sparse else 0
    heads, ranks, whole_server = text.num_attention_heads, parallel.tensor_parallel_size, vllm_config.parallel_config
    gathered = max(whole_server.decode_context_parallel_size // whole_server.prefill_context_parallel_size, 1)
    findings.models.append(ServedModel(serving, heads, ranks, picks, heads // ranks * gathered))
    if model.is_hybrid:
        findings.left_to_engine.append("the linear-attention layers")


def _validate(vllm_config: Any, backend: Any, findings: Findings, dtype: torch.dtype, **layer: Any) -> bool:
    """Adds vLLM's reasons against our backend for such a layer. False if the command gives that layer another."""
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention import selector

    from atom_vllm import names

    with set_current_vllm_config(vllm_config), mock.patch.object(selector, "_cached_get_attn_backend") as select:
        selector.get_attn_backend(dtype=dtype, use_mla=True, **layer)
        question = select.call_args.kwargs
        if names.is_chosen(vllm_config.attention_config) and not names.is_atom(question["backend"]):
            kind = "sliding-window" if layer.get("has_sliding_window") else "full-attention"
            findings.left_to_engine.append(f"the {kind} MLA layers")
            return False
        capability, asked = current_platform.get_device_capability(), question["attn_selector_config"]._asdict()
        findings.reasons.extend(backend.validate_configuration(device_capability=capability, **asked))
    return True


def _rounds_queries(vllm_config: Any, model: ServedModel) -> bool:
    serving, tokens = model.serving, 1 + vllm_config.num_speculative_tokens
    shape = DecodeShape(
        max_requests=1,
        max_query_len=tokens,
        usual_query_len=tokens,
        heads=model.decode_heads or model.heads // model.ranks,
        kv_lora_rank=serving.kv_lora_rank,
        rope_dim=serving.rope_dim,
        dtype=serving.dtype,
        kv_dtype=torch.float8_e4m3fn if serving.fp8_cache else serving.dtype,
        batch_invariant=serving.batch_invariant,
        device=torch.device("cpu"),
    )
    return not serving.sparse and rounds_queries(shape)


def _features(vllm_config: Any, findings: Findings) -> list[str]:
    parallel, method = vllm_config.parallel_config, getattr(vllm_config.speculative_config, "method", None)
    used = {
        _DRAFT_FEATURES.get(str(method), f"{method} drafts"): method,
        "fp8 queries": any(_rounds_queries(vllm_config, model) for model in findings.models),
        "tensor": parallel.tensor_parallel_size > 1,
        "lora": vllm_config.lora_config,
        "Data parallelism": parallel.data_parallel_size > 1,
        "pipeline": parallel.pipeline_parallel_size > 1,
        "overlap": parallel.enable_dbo,
        "KV transfer or offload": vllm_config.kv_transfer_config,
    }
    return [feature for feature, is_used in used.items() if is_used]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    job = read_job(folder)
    # What vLLM learns of a model here must not reach a real server's cache. Nor need it look for this host's address.
    os.environ |= {"VLLM_CACHE_ROOT": str(folder), "VLLM_HOST_IP": "127.0.0.1"}
    stand_ins.install(job.processor)
    dry_run().answer(folder, job)
