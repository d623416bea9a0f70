"""Admits a sparse model, reserves its scratch, and builds every kernel that it can need."""

import dataclasses
from typing import Any

import torch
from sglang.srt.runtime_context import get_schedule, max_prefill_buffer_tokens

from atom_backend.ops.prefill.warmup import warm_up_prefill
from atom_backend.ops.sparse.warmup import warm_up_sparse
from atom_backend.ops.topk.warmup import warm_up_topk
from atom_backend.runtime.devices import processor_of
from atom_backend.serving import scratch, self_check
from atom_backend.serving.config import ServingConfig
from atom_sglang import config, startup
from atom_sglang.contract import SGLANG
from atom_sglang.support import SUPPORT

_SPARE_ENTRIES = 4  # the table of slots is wider than the context, and counts whole pages


def local_heads(runner: Any) -> int:
    return max((int(layer.tp_q_head_num) for layer in startup.attention_layers(runner)), default=1)


def reserve_scratch(runner: Any) -> None:
    """Needs no cache. The target and its draft share the buffer: SGLang runs their attention on one stream."""
    model, serving = runner.model_config, config.describe(runner.server_args, runner.model_config)
    attention, picks = serving.sparse_attention, model.hf_text_config.index_topk
    assert attention is not None
    kv_format = attention.packed_format if attention.always_packed or runner.kv_cache_dtype.itemsize == 1 else "plain"
    if attention.unindexed_ratio:
        # The window, and either the indexer's picks or every entry of the unindexed cache. SGLang pads each to 64.
        widths = attention.window, max(picks, model.context_len // attention.unindexed_ratio + _SPARE_ENTRIES)
        picks = sum(-(-width // 64) * 64 for width in widths)
    # Without chunked prefill, one prompt may exceed the batch's limit.
    tokens = max_prefill_buffer_tokens() or max(get_schedule().max_prefill_tokens, model.context_len)
    if serving.batch_invariant:  # which unpacks no keys
        tokens = 1
    device = startup.device_of(runner)
    scratch.reserve_sparse(device, heads=local_heads(runner), max_tokens=tokens, picks=picks, kv_format=kv_format)


def prepare(runner: Any, kv_format: str) -> ServingConfig:
    model, device = runner.model_config, runner.req_to_token_pool.req_to_token.device
    serving = config.describe(runner.server_args, model)
    serving = dataclasses.replace(serving, cache="auto" if kv_format == "plain" else "fp8_e4m3")
    if serving.has_expanded_form:
        serving = dataclasses.replace(
            serving,
            kv_lora_rank=model.kv_lora_rank,
            rope_dim=model.qk_rope_head_dim,
            qk_dim=model.qk_nope_head_dim + model.qk_rope_head_dim,
            v_dim=model.v_head_dim,
        )
    SUPPORT.admit(serving, processor_of(device))

    sliding = bool(serving.sparse_attention and serving.sparse_attention.window)
    warm_up_sparse(device, heads=local_heads(runner), dtype=serving.dtype, kv_format=kv_format, sliding=sliding)
    if serving.our_topk:
        warm_up_topk(k=model.hf_text_config.index_topk, dtype=torch.float32, device=device)
        self_check.check_topk(SGLANG, k=model.hf_text_config.index_topk, device=device)
    if serving.has_expanded_form:
        sizes = {"qk_dim": serving.qk_dim, "rope_dim": serving.rope_dim, "v_dim": serving.v_dim}
        warm_up_prefill(**sizes, dtype=serving.dtype, device=device)
        self_check.check_prefill(SGLANG, **sizes, dtype=serving.dtype, device=device)
    return serving
