"""Probes for the sparse servers: peaked weights, and SGLang's own kernels run beside ours."""

import dataclasses
import functools
from unittest import mock

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from tests.helpers.sparse_models import (
    HYPER_CONNECTION_SPLITS,
    Agreement,
    draw_peaked_weights,
    keep_the_engines_scores,
    pad_heads,
    with_wrong_scale,
    without_sink,
)
from tests.plugins.sglang.probes import Probes


class Peaked(Probes):
    def __init__(self):
        super().__init__()
        self._prepared = False
        HookRegistry.register("sglang.srt.model_loader.loader.DummyModelLoader.load_model", self._load, HookType.AROUND)

    def _load(self, load_model, loader, *, model_config, device_config):
        if not self._prepared:  # by the target, if this is the draft
            self._prepared = True
            self.prepare(model_config.hf_config.model_type == "deepseek_v4", device_config.device)
        with mock.patch("sglang.srt.model_loader.loader.initialize_dummy_weights", draw_peaked_weights):
            return load_model(loader, model_config=model_config, device_config=device_config)

    def prepare(self, is_v4, device):
        if is_v4:
            from sglang.kernels.ops.layernorm import mhc
            from sglang.srt.models.deepseek_v4 import MqaAttentionBase

            mhc._compute_num_split_for_mhc_pre = lambda *sizes: HYPER_CONNECTION_SPLITS
            # The one GPU acts as a rank of tensor parallelism does, which pads its heads.
            MqaAttentionBase._kernel_num_heads = lambda layer, tokens: 64
            MqaAttentionBase._local_attn_sink = _padded_sink


def _padded_sink(layer, heads=None):
    if layer._attn_sink_local is None:
        layer._attn_sink_local = pad_heads(layer.attn_sink.data)
    return layer._attn_sink_local


class Compared(Peaked):
    def prepare(self, is_v4, device):
        super().prepare(is_v4, device)
        keep_the_engines_scores()
        self._agreement = Agreement(device)
        self._module = (_compare_v4 if is_v4 else _compare_v32)(self._agreement).__name__

    def take_agreement(self):
        return self._agreement.take()

    def plant_scale_fault(self):
        self._plant(f"{self._module}.sparse_mla", with_wrong_scale)

    def plant_sink_fault(self):
        self._plant(f"{self._module}.sparse_mla", without_sink)


def _note_layers(backend_class, methods):
    """Leaves in `backend.layer_name` which layer is attending."""

    def noting(forward):
        def noted(backend, q, k, v, layer, *args, **kwargs):
            backend.layer_name = f"{backend.role} {layer.layer_id}"
            return forward(backend, q, k, v, layer, *args, **kwargs)

        return noted

    init = backend_class.__init__

    def init_with_role(backend, runner, **step):
        init(backend, runner, **step)
        backend.role = "draft" if runner.is_draft_worker else "target"

    backend_class.__init__ = init_with_role
    for method in methods:
        setattr(backend_class, method, noting(getattr(backend_class, method)))


def _compare_outputs(agreement, backend, ours, stock):
    agreement.of_outputs(backend.layer_name, ours, stock, stock.isfinite().flatten(1).all(1))  # but a graph's padding


def _compare_slots(agreement, pick, pick_as_stock):
    """Each gives cache slots. The table that our top-k was given leads from both back to the scores."""
    from atom_sglang import topk

    transform, calls = topk.topk_transform, []

    def recorded(scores, lengths, k, **call):
        calls.append((scores, lengths, call, transform(scores, lengths, k, **call)))
        return calls[-1][-1]

    with mock.patch.object(topk, "topk_transform", recorded):
        pick()
    ((scores, lengths, call, ours),) = calls
    size, table, rows = call["page_size"], call["page_table"], call.get("table_rows")
    table = table[: len(scores)] if rows is None else table[rows.long()]
    order = torch.arange(table.shape[1], device=table.device).expand_as(table)
    pages = torch.where(order * size < lengths[:, None], table, _MOST_PAGES - 1).long().clamp(0, _MOST_PAGES - 1)
    order_of_page = order.new_zeros(len(table), _MOST_PAGES).scatter_(1, pages, order)
    starts = 0 if call.get("row_starts") is None else call["row_starts"][:, None]

    def columns(slots):
        positions = order_of_page.gather(1, slots.long().clamp(min=0) // size) * size + slots % size
        return torch.where(slots < 0, -1, starts + positions)

    agreement.of_picks(scores, columns(ours), columns(pick_as_stock()), lengths)
    return ours


_MOST_PAGES = 2048


def _compare_v32(agreement):
    from sglang.kernels.ops.attention.dsv4.topk import plan_topk_v2
    from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend

    from atom_sglang import topk
    from atom_sglang.models import deepseek_v32

    attend, pick = deepseek_v32.Backend._forward_fa3, topk.V32Topk.topk_transform

    @functools.wraps(attend)  # the contract checks the parameters
    def compared(backend, **call):
        out = attend(backend, **call)
        q, cache, slots = torch.cat([call["q_nope"], call["q_rope"]], -1), call["kv_cache"], call["page_table"]
        if backend.dsa_kv_cache_store_fp8:
            stock = backend._call_flash_mla_with_kvcache(
                q=pad_heads(q)[None],
                k_cache=cache.view(-1, 64, 1, 656),
                block_table=None,
                cache_seqlens=None,
                head_dim_v=512,
                tile_scheduler_metadata=backend._call_get_mla_metadata()[0],
                softmax_scale=call["sm_scale"],
                is_fp8_kvcache=True,
                indices=slots[None],
            )[0][0, :, : q.shape[1]]
        else:
            stock = backend._forward_flashmla_sparse(q, cache, 512, slots, call["sm_scale"])
        _compare_outputs(agreement, backend, out, stock)
        return out

    def compared_picks(selector, **call):
        def pick_as_stock():
            planned = dataclasses.replace(call["attn_metadata"], topk_v2_plan=plan_topk_v2(call["lengths"]))
            return DSATopKBackend.SGL_KERNEL.topk_transform(**call | {"attn_metadata": planned})

        return _compare_slots(agreement, lambda: pick(selector, **call), pick_as_stock)

    _note_layers(deepseek_v32.Backend, ["forward_decode", "forward_extend"])
    deepseek_v32.Backend._forward_fa3, topk.V32Topk.topk_transform = compared, compared_picks
    return deepseek_v32


def _compare_v4(agreement):
    from sglang.kernels.ops.attention.dsv4.topk import plan_topk_v2, topk_transform_paged_v2
    from sglang.kernels.ops.attention.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

    from atom_sglang import topk
    from atom_sglang.models import deepseek_v4

    attend, pick = deepseek_v4.Backend._attend, topk.V4Topk.transform

    @functools.wraps(attend)  # the contract checks the parameters
    def compared(backend, **call):
        (out,), heads = attend(backend, **call), slice(backend._heads)
        stock, _ = flash_mla_with_kvcache(**call | {"tile_scheduler_metadata": get_mla_metadata()[0]})
        _compare_outputs(agreement, backend, out[:, 0, heads], stock[:, 0, heads])
        return (out,)

    def compared_picks(selector, scores, lengths, table, out, page_size, raw):
        def pick_as_stock():
            stock = torch.empty_like(out)
            topk_transform_paged_v2(scores, lengths, table, stock, page_size, plan_topk_v2(lengths))
            return stock

        _compare_slots(agreement, lambda: pick(selector, scores, lengths, table, out, page_size, raw), pick_as_stock)

    _note_layers(deepseek_v4.Backend, ["forward"])
    deepseek_v4.Backend._attend, topk.V4Topk.transform = compared, compared_picks
    return deepseek_v4
