"""Admits a sparse model, reserves its scratch, and builds every kernel that it can need."""

import dataclasses
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel, get_schedule, max_prefill_buffer_tokens

from atom_backend.ops.indexer.warmup import warm_up_indexer
from atom_backend.ops.prefill.warmup import warm_up_prefill
from atom_backend.ops.sparse.warmup import warm_up_sparse
from atom_backend.ops.topk.warmup import warm_up_topk
from atom_backend.runtime.devices import processor_of
from atom_backend.serving import scratch, self_check
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.models import tokens_picked
from atom_sglang import config, sharding, startup
from atom_sglang.contract import SGLANG
from atom_sglang.self_check import check_indexer
from atom_sglang.support import SUPPORT, has_unscaled_rows

_SPARE_ENTRIES = 4  # the table of slots is wider than the context, and counts whole pages
_SPARE_KEYS = 512  # likewise


def local_heads(runner: Any) -> int:
    return max((int(layer.tp_q_head_num) for layer in startup.attention_layers(runner)), default=1)


def _head_counts(runner: Any) -> list[int]:
    """Of each kind of layer. With prefill context parallelism a rank has all heads, and may decode only a share."""
    counts, parallel = {int(layer.tp_q_head_num) for layer in startup.attention_layers(runner)} or {1}, get_parallel()
    if parallel.enable_cp_decode_attn_tp:
        counts |= {heads // parallel.attn_cp_size for heads in counts}
    return sorted(counts)


def reserve_scratch(runner: Any) -> None:
    """Needs no cache. The target and its draft share the buffer: SGLang runs their attention on one stream."""
    model, serving = runner.model_config, config.describe(runner.server_args, runner.model_config)
    attention, picks = serving.sparse_attention, tokens_picked(model.hf_text_config)
    assert attention is not None
    is_packed = attention.always_packed or (runner.kv_cache_dtype.itemsize == 1 and not has_unscaled_rows(serving))
    cache = {"kv_format": attention.packed_format if is_packed else "plain", "kv_dtype": runner.kv_cache_dtype}
    if attention.unindexed_ratio:  # a layer takes either the indexer's picks or every entry of that cache
        picks = max(picks, model.context_len // attention.unindexed_ratio + _SPARE_ENTRIES)
    if attention.window:  # SGLang pads each list to 64
        picks = sum(-(-width // 64) * 64 for width in (attention.window, picks))
    # Without chunked prefill, one prompt may exceed the batch's limit.
    tokens = max_prefill_buffer_tokens() or max(get_schedule().max_prefill_tokens, model.context_len)
    if serving.our_indexer:
        keys, k = model.context_len + _SPARE_KEYS, model.hf_text_config.index_topk
        scratch.reserve_indexer(startup.device_of(runner), max_tokens=tokens, keys=keys, k=k)
    if serving.batch_invariant:  # which unpacks no keys
        tokens = 1
    device = startup.device_of(runner)
    for heads in _head_counts(runner):
        scratch.reserve_sparse(device, heads=heads, max_tokens=tokens, picks=picks, **cache)
    if rows := sharding.reserve_exchange(runner, serving, local_heads(runner), tokens, device):
        heads = local_heads(runner) * sharding.group().world_size
        scratch.reserve_sparse(device, heads=heads, max_tokens=rows, picks=picks, **cache)


def prepare(runner: Any, kv_format: str) -> ServingConfig:
    model, device = runner.model_config, runner.req_to_token_pool.req_to_token.device
    serving = config.describe(runner.server_args, model)
    is_fp8 = kv_format != "plain" or runner.kv_cache_dtype.itemsize == 1
    serving = dataclasses.replace(serving, cache="fp8_e4m3" if is_fp8 else "auto")
    SUPPORT.admit(serving, processor_of(device))

    counts = _head_counts(runner)
    if exchange := sharding.exchange_for(runner, device):
        counts.append(exchange.layer.heads * exchange.layer.ranks)
    sliding = bool(serving.sparse_attention and serving.sparse_attention.window)
    cache = {"kv_format": kv_format, "kv_dtype": runner.kv_cache_dtype, "rope_dim": serving.rope_dim}
    for heads in counts:
        warm_up_sparse(device, heads=heads, dtype=serving.dtype, sliding=sliding, **cache)
    if serving.our_topk:
        warm_up_topk(k=model.hf_text_config.index_topk, dtype=torch.float32, device=device)
        self_check.check_topk(SGLANG, k=model.hf_text_config.index_topk, device=device)
    if serving.our_indexer:
        warm_up_indexer(device, heads=serving.index_heads, k=model.hf_text_config.index_topk)
        check_indexer(heads=serving.index_heads, k=model.hf_text_config.index_topk, device=device)
    if serving.has_expanded_form:
        sizes = {"qk_dim": serving.qk_dim, "rope_dim": serving.rope_dim, "v_dim": serving.v_dim}
        warm_up_prefill(**sizes, dtype=serving.dtype, device=device)
        self_check.check_prefill(SGLANG, **sizes, dtype=serving.dtype, device=device)
    return serving
