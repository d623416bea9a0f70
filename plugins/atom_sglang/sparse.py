"""Finds a sparse model's backend, admits the model, and builds every kernel that it can need."""

import dataclasses
import importlib
from typing import Any

import torch
from sglang.srt.runtime_context import get_schedule, max_prefill_buffer_tokens

from atom_backend.ops.prefill.warmup import warm_up_prefill
from atom_backend.ops.sparse.warmup import warm_up_sparse
from atom_backend.ops.topk.warmup import warm_up_topk
from atom_backend.runtime.devices import processor_of
from atom_backend.serving import scratch, self_check, support
from atom_backend.serving.config import ServingConfig
from atom_sglang import contract, startup
from atom_sglang import support as sglang_support
from atom_sglang.contract import SGLANG

_V4_WINDOW = 128
_V4_SPARE_ENTRIES = 4  # the table of slots is wider than the context, and counts whole pages


def module_for(runner: Any) -> Any:
    """The module with the model's `Backend` and `draft_backend`, or None for a dense model."""
    serving = sglang_support.describe(runner.server_args, runner.model_config)
    if not serving.sparse:
        return None
    support.check(serving)  # a draft model has not been seen before
    contract.check_sparse(str(serving.sparse_family))
    module = importlib.import_module(f"atom_sglang.models.deepseek_{'v4' if serving.sparse_family == 'V4' else 'v32'}")
    contract.CONTRACT.check_subclasses()
    return module


def local_heads(runner: Any) -> int:
    return max((int(layer.tp_q_head_num) for layer in startup.attention_layers(runner)), default=1)


def reserve_scratch(runner: Any) -> None:
    """Needs no cache. The target and its draft share the buffer: SGLang runs their attention on one stream."""
    model, config = runner.model_config, runner.model_config.hf_text_config
    serving = sglang_support.describe(runner.server_args, model)
    if serving.sparse_family == "V4":
        # The window, and either the indexer's picks or every entry of the 128-fold cache. SGLang pads each to 64.
        widths = _V4_WINDOW, max(config.index_topk, model.context_len // 128 + _V4_SPARE_ENTRIES)
        kv_format, picks = "deepseek_v4", sum(-(-width // 64) * 64 for width in widths)
    else:
        kv_format, picks = "deepseek_v32" if runner.kv_cache_dtype.itemsize == 1 else "plain", config.index_topk
    # Without chunked prefill, one prompt may exceed the batch's limit.
    tokens = max_prefill_buffer_tokens() or max(get_schedule().max_prefill_tokens, model.context_len)
    if serving.batch_invariant:  # which unpacks no keys
        tokens = 1
    device = startup.device_of(runner)
    scratch.reserve_sparse(device, heads=local_heads(runner), max_tokens=tokens, picks=picks, kv_format=kv_format)


def prepare(runner: Any, kv_format: str) -> ServingConfig:
    model, device = runner.model_config, runner.req_to_token_pool.req_to_token.device
    serving = sglang_support.describe(runner.server_args, model)
    serving = dataclasses.replace(serving, cache="auto" if kv_format == "plain" else "fp8_e4m3")
    if serving.sparse_family == "V3.2":
        serving = dataclasses.replace(
            serving, qk_dim=model.qk_nope_head_dim + model.qk_rope_head_dim, v_dim=model.v_head_dim
        )
    support.admit(serving, processor_of(device))

    warm_up_sparse(device, heads=local_heads(runner), dtype=serving.dtype, kv_format=kv_format)
    if serving.our_topk:
        warm_up_topk(k=model.hf_text_config.index_topk, dtype=torch.float32, device=device)
        self_check.check_topk(SGLANG, k=model.hf_text_config.index_topk, device=device)
    if serving.sparse_family == "V3.2":
        warm_up_prefill(qk_dim=serving.qk_dim, v_dim=serving.v_dim, dtype=serving.dtype, device=device)
        self_check.check_prefill(SGLANG, qk_dim=serving.qk_dim, v_dim=serving.v_dim, dtype=serving.dtype, device=device)
    return serving
