"""SGLang's side of the self-check: a copy of its pool writes to temporary pages, and our backends read them."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import KVWriteLoc

from atom_backend import mla_decode
from atom_backend.runtime.devices import processor_of
from atom_backend.runtime.platforms import fp8_dtype
from atom_backend.serving import self_check
from atom_backend.serving.plans import DecodePlans
from atom_backend.serving.self_check import LayerShape, Sample, copy_with
from atom_sglang.contract import SGLANG


def check_dense(backend: Any, runner: Any, plans: DecodePlans) -> None:
    heads = _heads(runner)
    if not heads:  # a pipeline stage without an MLA layer
        return
    shape = _mla_shape(runner, heads, _plain_cache(runner))

    def attend(sample: Sample) -> torch.Tensor:
        pool, layer = _temporary_pool(runner, sample)
        half = len(sample.slots) // 2  # SGLang has a writer for keys in two parts, and one for whole keys
        _write_parts(pool, layer, sample, slice(half))
        keys = torch.cat([sample.latent, sample.rope], 1)[half:, None]
        pool.set_kv_buffer(layer, KVWriteLoc(sample.slots[half:], physical=True), keys, sample.latent[half:, None])
        requests = SimpleNamespace(req_to_token=sample.slots.int()[None])
        reader = copy_with(backend, token_to_kv_pool=pool, req_to_token_pool=requests)
        plan = plans.for_query_len(len(sample.q))
        plan.update(sample.lengths, seqlen_q=len(sample.q))
        out, _ = mla_decode(
            sample.q,
            reader._pages(layer),
            reader._table(),
            sample.lengths,
            scale=shape.scale,
            kv_lora_rank=shape.kv_lora_rank,
            plan=plan,
            return_lse=False,
        )
        return out

    self_check.check_decode(SGLANG, shape, attend, max_query_len=runner.model_config.context_len)


def check_v32(backend: Any, runner: Any, kv_format: str) -> None:
    shape = _mla_shape(runner, _heads(runner), _plain_cache(runner) if kv_format == "plain" else kv_format)

    def attend(sample: Sample) -> torch.Tensor:
        pool, layer = _temporary_pool(runner, sample)
        _write_parts(pool, layer, sample, slice(None))
        out: torch.Tensor = backend._forward_fa3(
            q_rope=sample.q[..., shape.kv_lora_rank :],
            kv_cache=pool.get_key_buffer(layer.layer_id),
            v_head_dim=shape.kv_lora_rank,
            q_nope=sample.q[..., : shape.kv_lora_rank],
            page_table=sample.table,
            cache_seqlens=sample.lengths,
            sm_scale=shape.scale,
            **dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "logit_cap", "page_size"]),  # for FA3
        )
        return out

    self_check.check_sparse(SGLANG, shape, attend)


def check_sinks(backend: Any, runner: Any) -> None:
    shape = replace(_mla_shape(runner, _heads(runner), _plain_cache(runner)), sinks=True)

    def attend(sample: Sample) -> torch.Tensor:
        pool, layer = _temporary_pool(runner, sample)
        _write_parts(pool, layer, sample, slice(None))
        cache = pool.get_key_buffer(layer.layer_id)
        out: torch.Tensor = backend._forward_flashmla_sparse(
            sample.q, cache, shape.kv_lora_rank, sample.table, shape.scale, sample.lengths, sample.sink
        )
        return out

    self_check.check_sparse(SGLANG, shape, attend)


def check_v4(backend: Any, runner: Any) -> None:
    """The window's writer fills the pages. Half of the keys are read as the compressed cache, which has its format."""
    pool = runner.token_to_kv_pool
    shape = LayerShape(
        heads=_heads(runner),
        dtype=runner.model_config.dtype,
        device=runner.req_to_token_pool.req_to_token.device,
        page_size=pool.get_swa_key_page_size(),
        cache="deepseek_v4",
        rope_dim=0,
        sinks=True,
    )

    def attend(sample: Sample) -> torch.Tensor:
        size, latent = shape.page_size, sample.latent
        pages = latent.new_full((sample.pages, pool.kv_layout.page_bytes(size)), 0xFF, dtype=torch.uint8)
        copy_with(pool, get_swa_raw_buffer=lambda layer_id: pages).set_swa_key_buffer_radix_fused_norm_rope(
            layer_id=0,
            swa_loc=sample.slots.int(),
            kv=latent,
            kv_weight=torch.ones_like(latent[0]),
            eps=1e-6,
            freqs_cis=latent.new_ones((1, pool.qk_rope_head_dim // 2), dtype=torch.complex64),  # no rotation
            positions=torch.zeros_like(sample.slots),
        )
        cache = pages[:, : size * pool.get_swa_key_bytes_per_token()].view(sample.pages, size, 1, -1)
        first, second = self_check.halve_picks(sample)
        out: torch.Tensor = backend._attend(
            q=sample.q[:, None],
            k_cache=cache,
            indices=first[0][:, None],
            topk_length=first[1],
            extra_k_cache=cache,
            extra_indices_in_kvcache=second[0][:, None],
            extra_topk_length=second[1],
            attn_sink=sample.sink,
            softmax_scale=shape.scale,
        )[0]
        return out

    self_check.check_sparse(SGLANG, shape, attend)


def check_indexer(*, heads: int, k: int, device: torch.device) -> None:
    """Through the writer of quantised keys that both families' pools have."""

    def write(keys: torch.Tensor, slots: torch.Tensor, pages: torch.Tensor) -> None:
        fp8, size = fp8_dtype(processor_of(device)), pages.shape[1]
        scales = keys.float().abs().amax(1, keepdim=True) / torch.finfo(fp8).max
        SGLANG.find("sglang.kernels.ops.kvcache.dsa_index_k_cache:SetKAndS").execute(
            pool=SimpleNamespace(index_page_size=size, page_size=size),
            buf=pages.flatten(1),
            loc=slots,
            index_k=(keys / scales).to(fp8),
            index_k_scale=scales,
        )

    self_check.check_indexer(SGLANG, write, heads=heads, k=k, device=device)


def _heads(runner: Any) -> int:
    """Those of the layers with one head of keys: the absorbed MLA layers, and V4's."""
    layers = (module for module in runner.model.modules() if isinstance(module, RadixAttention))
    return max((int(layer.tp_q_head_num) for layer in layers if layer.tp_k_head_num == 1), default=0)


def _plain_cache(runner: Any) -> str:
    return "fp8" if runner.kv_cache_dtype.itemsize == 1 else "16-bit"


def _mla_shape(runner: Any, heads: int, cache: str) -> LayerShape:
    model, device = runner.model_config, runner.req_to_token_pool.req_to_token.device
    return LayerShape(heads, model.dtype, device, runner.page_size, cache, model.kv_lora_rank, model.qk_rope_head_dim)


def _temporary_pool(runner: Any, sample: Sample) -> tuple[Any, Any]:
    """The server's pool with new pages for its first layer, in which what is left unwritten is NaN; and that layer."""
    pool = getattr(runner.token_to_kv_pool, "full_kv_pool", runner.token_to_kv_pool)  # a hybrid model wraps it
    real, slots = pool.kv_buffer[0], sample.pages * runner.page_size
    rows = real.new_empty((slots, *real.shape[1:]))
    rows.view(torch.uint8).fill_(0xFF)
    temporary = copy_with(pool, kv_buffer=[rows], size=slots, layer_transfer_counter=None, dcp_replicated=True)
    return temporary, SimpleNamespace(layer_id=pool.start_layer)


def _write_parts(pool: Any, layer: Any, sample: Sample, keys: slice) -> None:
    slots = KVWriteLoc(sample.slots[keys], physical=True)
    pool.set_mla_kv_buffer(layer, slots, sample.latent[keys, None], sample.rope[keys, None])
