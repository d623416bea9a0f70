"""vLLM's side of the self-check: its own writers fill temporary pages, and our layers read them as in a step."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.platforms import current_platform

from atom_backend import sparse_mla
from atom_backend.serving import self_check
from atom_backend.serving.context_parallel import KeyShare
from atom_backend.serving.plans import DecodePlans
from atom_backend.serving.self_check import LayerShape, Sample, copy_with
from atom_vllm.contract import VLLM
from atom_vllm.device import worker_device

_KV_SCALE, _Q_SCALE = 0.3, 0.4  # far from 1 and from each other, so that a lost or exchanged one shows


def check_prefill(prefill: Any) -> None:
    config, qk_dim = prefill.vllm_config, prefill.qk_nope_head_dim + prefill.qk_rope_head_dim
    dtype, device = config.model_config.dtype, worker_device(config)
    self_check.check_prefill(
        VLLM, qk_dim=qk_dim, rope_dim=prefill.qk_rope_head_dim, v_dim=prefill.v_head_dim, dtype=dtype, device=device
    )


def check_merge(head_dim: int, config: Any) -> None:
    self_check.check_merge(VLLM, head_dim=head_dim, dtype=config.model_config.dtype, device=worker_device(config))


def check_dense(impl: Any, spec: Any, plans: DecodePlans) -> None:
    decode, fp8 = impl.decode_shape, impl.kv_cache_dtype.startswith("fp8")
    shape = LayerShape(
        heads=decode.heads,
        dtype=decode.dtype,
        device=decode.device,
        page_size=spec.block_size,
        cache="fp8" if fp8 else "16-bit",
        kv_lora_rank=decode.kv_lora_rank,
        rope_dim=decode.rope_dim,
        scale=impl.scale,
        sinks=impl.sinks is not None,
    )

    def attend(sample: Sample) -> torch.Tensor:
        cache, layer, tokens = _new_pages(spec, sample), _scales(shape.device), len(sample.q)
        rope = sample.rope[:, None]
        impl.do_kv_cache_update(sample.latent, rope, cache, sample.slots, impl.kv_cache_dtype, layer._k_scale)
        plan = plans.for_query_len(tokens)
        plan.update(sample.lengths, seqlen_q=tokens)
        step = SimpleNamespace(
            block_table=sample.table,
            key_counts=sample.lengths,
            table_rows=None,
            plan=plan,
            longest_query=tokens,
            cu_seqlens_q=None,
        )
        e4m3, metadata = current_platform.fp8_dtype(), SimpleNamespace(decode=step, causal=True)
        q = (sample.q.float() / _Q_SCALE).to(e4m3) if impl.supports_quant_query_input else sample.q
        out: torch.Tensor = copy_with(impl, sinks=sample.sink, key_share=KeyShare()).forward_mqa(
            q, cache.view(e4m3) if fp8 else cache, metadata, layer
        )[0]
        return out

    self_check.check_decode(VLLM, shape, attend, max_query_len=decode.max_query_len)


def check_v32(config: Any, layer_name: str, spec: Any) -> None:
    owner = config.compilation_config.static_forward_context[layer_name]
    impl = owner.impl
    stored_as = impl.kv_cache_dtype
    shape = LayerShape(
        heads=impl.num_heads,
        dtype=config.model_config.dtype,
        device=worker_device(config),
        page_size=spec.block_size,
        cache="deepseek_v32" if stored_as == "fp8_ds_mla" else "fp8" if stored_as.startswith("fp8") else "16-bit",
        kv_lora_rank=impl.kv_lora_rank,
        rope_dim=impl.qk_rope_head_dim,
        scale=impl.scale,
        sinks=impl.sink_for(impl.num_heads) is not None,
    )

    def attend(sample: Sample) -> torch.Tensor:
        cache, layer = _new_pages(spec, sample), _scales(shape.device)
        if type(owner) is MLAAttention:  # GLM-5.3-Flash and HY V4. V3.2's subclass has a writer of its own
            impl.do_kv_cache_update(sample.latent, sample.rope[:, None], cache, sample.slots, stored_as, layer._k_scale)
        else:
            _write_v32(sample, cache, stored_as, layer._k_scale)
        out: torch.Tensor = copy_with(impl, own_sinks=sample.sink, all_sinks=sample.sink)._forward_mqa_kernel(
            sample.q,
            cache.view(current_platform.fp8_dtype()) if shape.cache == "fp8" else cache,
            sample.table,
            sample.lengths,
            layer=layer,
            block_size=spec.block_size,
            is_decode=True,
        )[0]
        return out

    self_check.check_sparse(VLLM, shape, attend)
    if impl.use_shardq:  # a long prefill then has every rank's heads
        self_check.check_sparse(
            VLLM, replace(shape, heads=shape.heads * config.parallel_config.tensor_parallel_size), attend
        )


def _write_v32(sample: Sample, cache: torch.Tensor, stored_as: str, scale: torch.Tensor) -> None:
    """As a layer without an indexer does. The kernel also normalises a query, for which the latent stands in."""
    latent, weight = sample.latent, torch.ones_like(sample.latent[0])
    VLLM.find("vllm.models.deepseek_v32.attention:fused_norm_rope")(
        positions=torch.zeros_like(sample.slots),
        q_c=latent,
        q_rms_norm_w=weight,
        q_rms_eps=1e-6,
        kv_c=latent,
        kv_rms_norm_w=weight,
        kv_rms_eps=1e-6,
        k_pe=sample.rope,
        k_rope_cos_sin_cache=_no_rotation(sample.rope.shape[1], cache.device),
        index_k=None,
        index_k_layer_norm_w=None,
        index_k_layer_norm_bias=None,
        index_k_layer_norm_eps=1e-6,
        index_k_rope_cos_sin_cache=None,
        topk_indices_buffer=sample.table.new_empty(len(latent), sample.table.shape[1]),
        slot_mapping=sample.slots,
        mla_kv_cache=cache,
        mla_kv_cache_dtype=stored_as,
        mla_k_scale=scale,
        has_indexer=False,
        kv_c_out=torch.empty_like(latent),
        k_pe_out=torch.empty_like(sample.rope),
    )


def check_indexer(indexer: Any, device: torch.device) -> None:
    """V3.2's writer fills the pages for V4 too, whose own is part of its compressor."""

    def write(keys: torch.Tensor, slots: torch.Tensor, pages: torch.Tensor) -> None:
        latent, rope = keys.new_ones(len(keys), 512), keys.new_ones(len(keys), 64)  # which it prepares on the way
        weight, rotation = torch.ones_like(keys[0], dtype=torch.float32), _no_rotation(64, device)
        VLLM.find("vllm.models.deepseek_v32.attention:fused_norm_rope")(
            positions=torch.zeros_like(slots),
            q_c=latent,
            q_rms_norm_w=latent[0],
            q_rms_eps=1e-6,
            kv_c=latent,
            kv_rms_norm_w=latent[0],
            kv_rms_eps=1e-6,
            k_pe=rope,
            k_rope_cos_sin_cache=rotation,
            index_k=keys,
            index_k_layer_norm_w=weight,
            index_k_layer_norm_bias=torch.zeros_like(weight),
            index_k_layer_norm_eps=1e-6,
            index_k_rope_cos_sin_cache=rotation,
            topk_indices_buffer=slots.new_empty((len(keys), indexer.topk_tokens), dtype=torch.int32),
            slot_mapping=slots,
            indexer_slot_mapping=slots,
            indexer_k_cache=pages,
            mla_kv_cache=latent.new_empty(*pages.shape[:2], 576),
            kv_c_out=torch.empty_like(latent),
            k_pe_out=torch.empty_like(rope),
        )

    self_check.check_indexer(VLLM, write, heads=indexer.n_head, k=indexer.topk_tokens, device=device)


def check_v4(layer: Any, config: Any) -> None:
    """The window's writer fills the pages. Half of the keys are read as the compressed cache, which has its format."""
    window = layer.swa_cache_layer
    shape = LayerShape(
        heads=layer.n_local_heads,
        dtype=config.model_config.dtype,
        device=worker_device(config),
        page_size=window.block_size,
        cache="deepseek_v4",
        rope_dim=0,
        scale=layer.scale,
        sinks=True,
    )

    def attend(sample: Sample) -> torch.Tensor:
        spec = window.get_kv_cache_config(config).spec
        cache = _new_pages(spec, sample, page_bytes=spec.page_size_bytes)
        rotary = SimpleNamespace(cos_sin_cache=_no_rotation(layer.rope_head_dim, shape.device))
        writer = copy_with(layer, swa_cache_layer=copy_with(window, kv_cache=cache), rotary_emb=rotary)
        writer._fused_qnorm_rope_kv_insert(
            sample.q.new_ones(len(sample.slots), *sample.q.shape[1:]),  # it prepares a query for each key
            sample.latent,
            torch.zeros_like(sample.slots),
            {window.prefix: SimpleNamespace(slot_mapping=sample.slots, block_size=spec.block_size)},
        )
        first, second = self_check.halve_picks(sample)
        out, _ = sparse_mla(
            sample.q,
            cache,
            first[0],
            scale=shape.scale,
            kv_format="deepseek_v4",
            lengths=first[1],
            extra=(cache, *second),
            sink=sample.sink,
            return_lse=False,
        )
        return out

    self_check.check_sparse(VLLM, shape, attend)


def _new_pages(spec: Any, sample: Sample, page_bytes: int | None = None) -> torch.Tensor:
    """[pages, block size, row], sized by vLLM's description of the cache. What is left unwritten reads as NaN."""
    used = spec.block_size * spec.state_content_size_bytes
    memory = sample.q.new_full((sample.pages, page_bytes or used), 0xFF, dtype=torch.uint8)
    pages: torch.Tensor = memory[:, :used].view(spec.dtype).unflatten(1, (spec.block_size, -1))
    return pages


def _scales(device: torch.device) -> Any:
    """Stands in for the layer, whose own scales are mostly 1."""
    k, q = (torch.tensor(scale, dtype=torch.float32, device=device) for scale in (_KV_SCALE, _Q_SCALE))
    return SimpleNamespace(_k_scale=k, _q_scale=q)


def _no_rotation(rope_dim: int, device: torch.device) -> torch.Tensor:
    """The cosines and sines of position 0."""
    return torch.tensor([[1.0] * (rope_dim // 2) + [0.0] * (rope_dim // 2)], dtype=torch.float32, device=device)
