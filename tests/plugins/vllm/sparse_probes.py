"""vLLM worker extensions for the sparse servers: peaked weights, and vLLM's own kernels run beside ours."""

import copy
import dataclasses
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.functional import pad

from tests.helpers.sparse_models import (
    HYPER_CONNECTION_SPLITS,
    Agreement,
    draw_peaked_weights,
    keep_the_engines_scores,
    pad_heads,
    with_wrong_scale,
    without_sink,
)
from tests.plugins.vllm.probes import Probes


class Peaked(Probes):
    def init_worker_extension(self):
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        DummyModelLoader.load_weights = lambda loader, model, model_config: draw_peaked_weights(model)
        if self.model_config.hf_config.model_type == "deepseek_v4":
            from vllm.model_executor.kernels.mhc import tilelang_kernels, warmup

            tilelang_kernels.compute_num_split = warmup.compute_num_split = lambda *sizes: HYPER_CONNECTION_SPLITS


class Compared(Peaked):
    def init_worker_extension(self):
        Peaked.init_worker_extension(self)
        keep_the_engines_scores()
        self.agreement = Agreement(self.device)
        _compare_picks(self.agreement)
        is_v4 = self.model_config.hf_config.model_type == "deepseek_v4"
        self.sparse_module = (_compare_v4 if is_v4 else _compare_v32)(self.agreement)

    def take_agreement(self):
        return self.agreement.take()

    def plant_scale_fault(self):
        self._replace(self.sparse_module, "sparse_mla", with_wrong_scale)

    def plant_sink_fault(self):
        self._replace(self.sparse_module, "sparse_mla", without_sink)


def _compare_picks(agreement):
    from vllm.model_executor.layers.indexer_topk import get_indexer_topk

    from atom_vllm import topk

    decode, prefill = topk.pick_for_decode, topk.pick_for_prefill

    @functools.wraps(decode)  # the contract checks the parameters
    def pick_for_decode(logits, seq_lens, next_n, out, k, max_seq_len):
        decode(logits, seq_lens, next_n, out, k, max_seq_len)
        selector, stock = get_indexer_topk("auto"), torch.empty_like(out)
        selector(logits, seq_lens, next_n, stock, k, max_seq_len)
        agreement.of_picks(logits, out, stock, selector._row_ends(seq_lens, next_n, len(logits)))

    @functools.wraps(prefill)
    def pick_for_prefill(logits, row_starts, row_ends, out, k):
        assert row_starts is None
        prefill(logits, None, row_ends, out, k)
        stock = torch.empty_like(out)
        get_indexer_topk("auto").forward_prefill(logits, None, row_ends, stock, k)
        agreement.of_picks(logits, out, stock, row_ends)

    topk.pick_for_decode, topk.pick_for_prefill = pick_for_decode, pick_for_prefill


def _compare_v32(agreement):
    from vllm.forward_context import get_forward_context

    from atom_vllm.models import deepseek_v32

    attend = deepseek_v32.AtomSparseAttention._forward_mqa_kernel

    @functools.wraps(attend)
    def compared(impl, q, cache, indices, counts, **step):
        out, lse = attend(impl, q, cache, indices, counts, **step)
        name = step["layer"].layer_name
        real = get_forward_context().attn_metadata[name].slot_mapping[: len(out)] >= 0
        stock = _flashmla_packed if impl.kv_cache_dtype == "fp8_ds_mla" else _flash_attention
        agreement.of_outputs(name, out, stock(impl, q, cache, indices, counts, **step), real)
        return out, lse

    deepseek_v32.AtomSparseAttention._forward_mqa_kernel = compared
    return deepseek_v32


def _flash_attention(impl, q, cache, indices, counts, **step):
    """vLLM's default on Hopper. It reads no fp8, so a per-tensor fp8 cache is widened for it first."""
    from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseImpl
    from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

    if cache.element_size() == 1:
        rows, _ = flat_kv_row_view(cache, step["block_size"])
        cache, step["block_size"] = (rows.bfloat16() * step["layer"]._k_scale_float)[:, None], 1
    offsets = torch.arange(len(indices) + 1, dtype=torch.int32, device=cache.device)
    stock = SimpleNamespace(**vars(impl), cu_seqlens_q_buffer=offsets)
    return FlashAttnMLASparseImpl._forward_mqa_kernel(stock, q, cache, indices, counts, **step)[0]


def _flashmla_packed(impl, q, cache, indices, counts, *, block_size, **step):
    from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view
    from vllm.v1.attention.ops.flashmla import flash_mla_with_kvcache, get_mla_metadata

    rows, _ = flat_kv_row_view(cache, block_size)
    pages = pad(rows, (0, 0, 0, -len(rows) % 64)).view(-1, 64, 1, 656)
    q = pad_heads(torch.cat(q, -1))[None]
    settings = {"softmax_scale": impl.scale, "is_fp8_kvcache": True, "indices": indices[None]}
    return flash_mla_with_kvcache(q, pages, None, None, 512, get_mla_metadata()[0], **settings)[0][
        0, :, : impl.num_heads
    ]


def _compare_v4(agreement):
    from vllm.forward_context import get_forward_context

    from atom_vllm.models import deepseek_v4

    ours, our_builder = deepseek_v4.AtomV4Attention, deepseek_v4.AtomV4MetadataBuilder
    stock, stock_builder = ours.__base__, our_builder.__base__
    attend, build = ours.forward_mqa, our_builder.build

    class AsStock(SimpleNamespace):
        """A layer of ours, with vLLM's methods and its padded sinks."""

        forward_mqa, _forward_decode, _forward_prefill = (
            stock.forward_mqa,
            stock._forward_decode,
            stock._forward_prefill,
        )

        def __getattr__(self, name):
            return getattr(self.layer, name)

    def build_both(builder, common_prefix_len, common_attn_metadata, **options):
        metadata = build(builder, common_prefix_len, common_attn_metadata, **options)
        fields = {}
        if builder.compress_ratio == 128:
            if not hasattr(builder, "twin"):
                builder.twin = copy.copy(builder)
                vars(builder.twin).update({n: b.clone() for n, b in vars(builder).items() if n.endswith("_buffer")})
            fields = stock_builder._build_c128a_metadata(builder.twin, common_attn_metadata, metadata.req_id_per_token)
        metadata.as_stock = dataclasses.replace(metadata, **fields)
        return metadata

    @functools.wraps(attend)
    def compared(layer, q, kv, positions, output):
        attend(layer, q, kv, positions, output)
        as_stock, q = AsStock(layer=layer, attn_sink=pad_heads(layer.attn_sink, -torch.inf)), pad_heads(q)
        want, metadata = torch.zeros_like(q), get_forward_context().attn_metadata
        if metadata is None:
            return as_stock.forward_mqa(q, kv, positions, want)  # reserves its workspace
        swapped = {layer.prefix: metadata[layer.prefix].as_stock} if layer.compress_ratio > 1 else {}
        with mock.patch.object(get_forward_context(), "attn_metadata", metadata | swapped):
            as_stock.forward_mqa(q, kv, positions, want)
        window = metadata[layer.swa_cache_layer.prefix]
        rows = slice(window.num_decode_tokens + window.num_prefill_tokens)
        agreement.of_outputs(layer.prefix, output[rows], want[rows, : layer.padded_heads], window.is_valid_token[rows])

    ours.forward_mqa, our_builder.build = compared, build_both
    return deepseek_v4
