"""Drives vLLM's own V3.2 and V4 layers, builders and cache writers. Only the indexers' scores are made up."""

import dataclasses
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.functional import pad
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.indexer_topk import get_indexer_topk
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tests.helpers.sparse_models import draw_peaked_weights, write_config
from tests.ops.sparse.batches import cache_of
from tests.plugins.vllm.worker import DEVICE, engine_config

REQUESTS, MAX_LENGTH, TOPK = 4, 1024, 128
SMALL = {
    "hidden_size": 128,
    "q_lora_rank": 128,
    "o_lora_rank": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "index_topk": TOPK,
    "index_n_heads": 2,
}


def sparse_config(folder, name, changes=None, **arguments):
    model = write_config(folder, name, **SMALL | (changes or {}))
    defaults = {"dtype": "bfloat16", "block_size": 256 if name.startswith("v4") else 64, "max_model_len": MAX_LENGTH}
    return engine_config(model, **defaults | arguments)


def start_worker(config):
    """What a worker process does before it builds its model."""
    wrapper = WorkerWrapperBase()
    wrapper.vllm_config, wrapper.worker = config, SimpleNamespace(init_device=lambda: None)
    wrapper.init_device()


class PagedCache:
    """Shuffled pages, with another layer's bytes between them. What nobody has written is NaN in every format."""

    def __init__(self, owner, name, config, **builder_arguments):
        self.changes = {}  # to the next step's description
        self.spec = spec = owner.get_kv_cache_config(config).spec
        self.builder = owner.get_attn_backend().get_builder_cls()(spec, [name], config, DEVICE, **builder_arguments)
        self.rows = spec.block_size // spec.tokens_per_state
        pages = REQUESTS * MAX_LENGTH // spec.block_size
        self.table = torch.randperm(pages, dtype=torch.int32).view(REQUESTS, -1)
        memory = torch.full((pages, 2 * spec.page_size_bytes), 0xFF, dtype=torch.uint8, device=DEVICE)
        used = memory[:, : self.rows * spec.state_content_size_bytes].view(spec.dtype)
        self.memory = used.unflatten(1, (self.rows, -1))
        owner.bind_kv_cache(self.memory[:, None])

    def preload(self, keys, lengths, stored_as):
        """Puts the first keys of each request in the cache, sooner than vLLM's writers do in Triton's interpreter."""
        pages = torch.full((len(self.memory) * self.rows, keys.shape[-1]), torch.nan)
        for request, tokens in lengths.items():
            count = tokens // self.spec.tokens_per_state
            slots = self.slots(request, torch.arange(count))
            pages[slots[slots >= 0]] = keys[request, :count][slots >= 0]  # the others are another rank's
        self.memory.copy_(cache_of(pages.unflatten(0, (-1, self.rows)), stored_as).view(self.memory.dtype))

    def slots(self, request, positions, rows=None):
        rows = rows or self.rows
        return self.table[request, positions // rows].long() * rows + positions % rows

    def describe(self, spans, **changes):
        """The builder's metadata for a step that adds these positions to each request."""
        offsets = torch.tensor([0, *accumulate(map(len, spans.values()))], dtype=torch.int32)
        lengths = torch.tensor([span[-1] + 1 for span in spans.values()], dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=offsets.to(DEVICE),
            query_start_loc_cpu=offsets,
            seq_lens=lengths.to(DEVICE),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(spans),
            num_actual_tokens=int(offsets[-1]),
            max_query_len=int(offsets.diff().max()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table[list(spans)].to(DEVICE),
            slot_mapping=torch.cat([self.slots(*span, self.spec.block_size) for span in spans.items()]).to(DEVICE),
            positions=torch.cat(list(spans.values())).to(DEVICE),
        )
        return self.builder.build(0, dataclasses.replace(common, **self.changes | changes))


class _SparseWorker:
    def __init__(self, config, cached):
        """`cached` gives the tokens that each request already has in the cache."""
        self.config, self.lengths = config, [cached.get(request, 0) for request in range(REQUESTS)]
        self.picks = torch.empty(MAX_LENGTH, TOPK, dtype=torch.int32, device=DEVICE)
        start_worker(config)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
            self.build()
        self.preload(cached)

    def advance(self, batch):
        spans = {request: torch.arange(count) + self.lengths[request] for request, count in batch.items()}
        for request, count in batch.items():
            self.lengths[request] += count
        return spans

    def scored_rows(self, tokens):
        return torch.arange(tokens)

    @property
    def indexer(self):
        return self.layer.indexer

    def pick(self, visible):
        """Has the layer's selector pick among random scores. Gives the right picks, a list for each token."""
        scores = torch.randn(len(visible), MAX_LENGTH)
        selector = get_indexer_topk(self.indexer.indexer_op.topk_backend)
        rows = self.scored_rows(len(visible))
        selector.forward_prefill(
            scores[rows].to(DEVICE), None, visible[rows].int().to(DEVICE), self.picks[: len(rows)], TOPK
        )
        return [row[:count].topk(min(TOPK, count)).indices for row, count in zip(scores, visible.tolist(), strict=True)]


def tokens_of(spans):
    return [(request, position) for request, span in spans.items() for position in span.tolist()]


def worst_error(out, want):
    return ((out.cpu() - want).norm(dim=-1) / want.norm(dim=-1)).nan_to_num(9).max().item()


class V32Worker(_SparseWorker):
    """`step({request: new tokens})` runs the whole layer, and gives the worst relative error of a head's output."""

    padding = 0  # rows after a step's tokens

    def build(self):
        from vllm.models.deepseek_v32.attention import DeepseekV32Attention

        hf_config = self.config.model_config.hf_config
        with DEVICE:
            self.layer = DeepseekV32Attention(self.config, hf_config, "model.layers.0.self_attn", self.picks)
        draw_peaked_weights(self.layer, spread=1)
        self.layer.process_weights_after_loading()
        if self.layer.kv_cache_dtype == "fp8_e4m3":
            self.layer._k_scale.fill_(0.25)
            self.layer._k_scale_float = 0.25
        self.cache = PagedCache(self.layer, self.layer.layer_name, self.config)
        self.layer.indexer.k_cache.kv_cache = None  # nothing scores here

    def preload(self, cached):
        self.keys = torch.randn(REQUESTS, MAX_LENGTH, 576)
        stored_as = {"fp8_e4m3": "fp8", "fp8_ds_mla": "v32"}.get(self.layer.kv_cache_dtype, "bf16")
        self.cache.preload(self.keys / self.layer._k_scale_float, cached, stored_as)

    def inputs(self, tokens):
        return torch.randn(len(tokens), 128)

    def remember(self, tokens, keys):
        self.keys[tuple(zip(*tokens, strict=True))] = keys

    @torch.no_grad()
    def step(self, batch, **changes):
        layer, spans = self.layer, self.advance(batch)
        tokens = tokens_of(spans)
        positions, self.metadata = torch.cat(list(spans.values())), self.cache.describe(spans, **changes)
        slots, picks = {layer.layer_name: self.metadata.slot_mapping}, []
        with (
            set_forward_context({layer.layer_name: self.metadata}, self.config, slot_mapping=slots),
            mock.patch(
                f"{type(layer).__module__}.sparse_attn_indexer", lambda *_, **__: picks.extend(self.pick(positions + 1))
            ),
            mock.patch.object(layer, "_sparse_indexer_and_attn", wraps=layer._sparse_indexer_and_attn) as attend,
        ):
            hidden = pad(self.inputs(tokens), (0, 0, 0, self.padding))
            layer(pad(positions, (0, self.padding)).to(DEVICE), hidden.to(DEVICE, torch.bfloat16))
        q_nope, latent, rope, q_rope, out = (attend.call_args.args[place][: len(tokens)] for place in (2, 7, 8, 10, 11))
        self.remember(tokens, torch.cat([latent, rope], -1).cpu().float())
        q = torch.cat([torch.einsum("thn,hnl->thl", q_nope.float(), layer.W_UK_T.float()), q_rope], -1).cpu()
        want = []
        for row, (request, _), picked in zip(q, tokens, picks, strict=True):
            keys = self.keys[request, picked]
            want.append((row @ keys.T * layer.scale).softmax(-1) @ keys[:, :512])
        want = torch.einsum("thl,hlv->thv", torch.stack(want), layer.W_UV.cpu().float())
        return worst_error(out.view_as(want), want)


class V4Worker(_SparseWorker):
    """`step({request: new tokens})` writes random keys, attends, and gives the worst relative error of a head."""

    def __init__(self, config, cached, layer_index):
        self._prefix = f"model.layers.{layer_index}.attn"
        super().__init__(config, cached)

    def build(self):
        from vllm.models.deepseek_v4.nvidia import model

        with DEVICE:
            layer = model._select_dsv4_attn_cls(self.config)(self.config, self._prefix, self.picks)
        layer.attn_sink[: layer.n_local_heads].normal_(5, 1)
        owners = [layer.swa_cache_layer, layer] if layer.compress_ratio > 1 else [layer.swa_cache_layer]
        self.layer, self.caches = layer, {owner: PagedCache(owner, owner.prefix, self.config) for owner in owners}

    def preload(self, cached):
        # Exact in fp8 at a power-of-two scale, which differs between groups of 64, so that no rounding hides a fault.
        sizes = torch.randint(-1, 2, (2, REQUESTS, MAX_LENGTH, 8, 1)).exp2()
        self.keys = (torch.randint(-7, 8, (2, REQUESTS, MAX_LENGTH, 8, 64)) / 4 * sizes).flatten(3)
        for cache, keys in zip(self.caches.values(), self.keys, strict=False):
            cache.preload(keys, cached, "v4")

    def other_metadata(self):
        return {}

    def write(self, batch):
        from vllm.models.deepseek_v4.common.ops import quantize_and_insert_k_cache

        spans = self.advance(batch)
        for (owner, cache), keys in zip(self.caches.items(), self.keys, strict=False):
            ratio = cache.spec.tokens_per_state
            for request, span in spans.items():
                if len(entries := span[(span + 1) % ratio == 0] // ratio):
                    rows, slots = keys[request, entries].to(DEVICE, torch.bfloat16), cache.slots(request, entries)
                    quantize_and_insert_k_cache(rows, owner.kv_cache.flatten(1), slots.to(DEVICE), cache.rows)
        return spans

    def compressed_picks(self, positions):
        visible = (positions + 1) // self.layer.compress_ratio * (self.layer.compress_ratio > 1)
        return self.pick(visible) if self.layer.indexer else list(map(torch.arange, visible.tolist()))

    @torch.no_grad()
    def step(self, batch, causal=True, image=None):
        """`image` is a range of the first request's new positions, which all see each other."""
        layer, spans = self.layer, self.write(batch)
        positions, heads = torch.cat(list(spans.values())), layer.n_local_heads
        picks = self.compressed_picks(positions)
        q = torch.randn(len(positions), layer.padded_heads, 512).to(DEVICE, torch.bfloat16)
        out = torch.full_like(q, torch.nan)
        facts = {"causal": causal, "mm_req_doc_ranges": image and {0: [(image[0], image[-1])]}}
        self.metadata = {owner.prefix: cache.describe(spans, **facts) for owner, cache in self.caches.items()}
        with set_forward_context(self.metadata | self.other_metadata(), self.config):
            layer.forward_mqa(q, None, positions.to(DEVICE), out)
        want = []
        for row, (request, position), picked in zip(q[:, :heads].cpu(), tokens_of(spans), picks, strict=True):
            start, stop = (position - 127, position + 1) if causal else (spans[request][0] - 128, self.lengths[request])
            stop = image.stop if image and position in image else stop
            keys = torch.cat([self.keys[0, request, max(start, 0) : stop], self.keys[1, request, picked]])
            logits = torch.cat([row.float() @ keys.T * 512**-0.5, layer.attn_sink[:heads, None].cpu()], -1)
            want.append(logits.softmax(-1)[:, :-1] @ keys)
        return worst_error(out[:, :heads], torch.stack(want))


class V41Worker(V4Worker):
    """Builds every layer, and steps one, whose compressed cache and picks may be an earlier layer's."""

    def __init__(self, config, cached, layer_index):
        self._index = layer_index
        super().__init__(config, cached, layer_index)

    def build(self):
        from vllm.models.deepseek_v41.nvidia import model

        build, count = model._select_dsv4_attn_cls(self.config), self.config.model_config.hf_config.num_hidden_layers
        with DEVICE:
            candidates = torch.empty(MAX_LENGTH, 2048, dtype=torch.int32)
            self.layers = [
                build(self.config, f"model.layers.{index}.attn", self.picks, candidate_block_buffer=candidates)
                for index in range(count)
            ]
        self.layer = layer = self.layers[self._index]
        layer.attn_sink[: layer.n_local_heads].normal_(5, 1)
        owners = [layer.swa_cache_layer, *([self.layers[layer.kv_source_layer_id]] if layer.compress_ratio else [])]
        self.caches = {owner: PagedCache(owner, owner.prefix, self.config) for owner in owners}

    @property
    def indexer(self):
        """The first, since the later ones' top-k is vLLM's, and needs a GPU."""
        return self.layers[1].indexer

    def compressed_picks(self, positions):
        ratio = self.layer.compress_ratio
        return self.pick((positions + 1) // ratio if ratio else torch.zeros_like(positions))


class MlaWorker(_SparseWorker):
    """For GLM-5.3-Flash and HY V4, whose layers hold vLLM's plain `MLAAttention`. `step` runs that, as they do."""

    def build(self):
        text = self.config.model_config.hf_text_config
        self.pool = getattr(text, "index_kpool", 1)
        sizes = "hidden_size", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank"
        named = {name: getattr(text, name) for name in sizes} | {"num_heads": text.num_attention_heads}
        named |= {"cache_config": self.config.cache_config, "prefix": "model.layers.0.self_attn"}
        with DEVICE:
            if self.pool > 1:
                from vllm.models.glm5next.common.attention import Glm5NextMLAAttention

                self.picks = self.picks.new_empty(MAX_LENGTH, 2 * TOPK)  # with room for the unfinished pool
                self.layer = Glm5NextMLAAttention(
                    self.config, text, topk_indices_buffer=self.picks, skip_rope=True, **named
                )
                self.attention = self.layer.mla_attn.mla_attn
            else:
                from vllm.models.hy_v4.nvidia.attention import HYV4MLAAttention

                self.layer = HYV4MLAAttention(self.config, text, topk_indices_buffer=self.picks, **named)
                self.attention = self.layer.mla_attn
        self.finish_building()

    def finish_building(self):
        draw_peaked_weights(self.layer, spread=1)
        self.sinks = getattr(self.layer, "learnable_sink_param", torch.tensor([-torch.inf]))
        if self.pool == 1:
            self.sinks.normal_(5, 1)
        self.attention.process_weights_after_loading()
        self.cache = PagedCache(self.attention, self.attention.layer_name, self.config)

    def preload(self, cached):
        self.keys = torch.randn(REQUESTS, MAX_LENGTH, self.attention.head_size)
        stored_as = self.attention.kv_cache_dtype
        rows = pad(self.keys, (0, 576 - self.attention.head_size)) if stored_as == "fp8_ds_mla" else self.keys
        self.cache.preload(rows, cached, {"auto": "bf16", "fp8": "fp8", "fp8_ds_mla": "v32"}[stored_as])

    def pick_tokens(self, positions):
        """The selector's pools as tokens, and then the unfinished pool."""
        pool, lengths = self.pool, positions + 1
        scores, pools = torch.randn(len(lengths), MAX_LENGTH), self.picks.new_empty(len(lengths), TOPK // pool)
        selector = get_indexer_topk(self.indexer.indexer_op.topk_backend)
        selector.forward_prefill(scores.to(DEVICE), None, (lengths // pool).int().to(DEVICE), pools, TOPK // pool)
        self.picks.fill_(-1)
        picks = []
        for row, chosen, length in zip(self.picks, pools.cpu(), lengths.tolist(), strict=False):
            whole = (chosen[chosen >= 0, None] * pool + torch.arange(pool)).flatten()
            picks.append(torch.cat([whole, torch.arange(length // pool * pool, length)]))
            row[: len(picks[-1])] = picks[-1]
        return picks

    @torch.no_grad()
    def step(self, batch):
        layer, spans = self.attention, self.advance(batch)
        tokens, self.metadata = tokens_of(spans), self.cache.describe(spans)
        picks, nope = self.pick_tokens(torch.cat(list(spans.values()))), layer.qk_nope_head_dim
        q = torch.randn(len(tokens), layer.num_heads, nope + layer.qk_rope_head_dim).to(DEVICE, torch.bfloat16)
        new = self.keys[tuple(zip(*tokens, strict=True))].to(DEVICE, torch.bfloat16)
        slots = {layer.layer_name: self.metadata.slot_mapping}
        with set_forward_context({layer.layer_name: self.metadata}, self.config, slot_mapping=slots):
            layer.impl.record_logical_topk_ready()
            out = layer(q, new[:, :512], new[:, None, 512:], output_shape=(len(q), layer.num_heads * layer.v_head_dim))
        q = torch.cat([torch.einsum("thn,hnl->thl", q[..., :nope].float(), layer.W_UK_T.float()), q[..., nope:]], -1)
        want = []
        for row, (request, _), picked in zip(q.cpu(), tokens, picks, strict=True):
            keys = self.keys[request, picked]
            logits = torch.cat([row @ keys.T * layer.scale, self.sinks.cpu()[:, None].expand(len(row), 1)], -1)
            want.append(logits.softmax(-1)[:, :-1] @ keys[:, :512])
        want = torch.einsum("thl,hlv->thv", torch.stack(want), layer.W_UV.cpu().float())
        return worst_error(out.view_as(want), want)


class FlashWorker(MlaWorker):
    """A layer of HY V4 Flash. One with a window lists that with its own indexer."""

    def __init__(self, config, cached, layer_index):
        self._index, self.pool = layer_index, 1
        super().__init__(config, cached)

    def build(self):
        from vllm.models.hy_v4_flash.nvidia.attention import HYV4FlashAttention

        text, prefix = self.config.model_config.hf_text_config, f"model.layers.{self._index}.self_attn"
        with DEVICE, mock.patch("vllm.models.hy_v4_flash.nvidia.compressed_indexer.has_deep_gemm", lambda: True):
            self.layer = HYV4FlashAttention(self.config, text, self._index, self.picks, prefix)
        self.attention = self.layer.mla_attn
        self.finish_building()

    def pick_tokens(self, positions):
        if self.layer.is_window_layer:
            with set_forward_context({self.attention.layer_name: self.metadata}, self.config):
                self.indexer(positions, None, positions)
            return [torch.arange(last + 1)[-self.indexer.window :] for last in positions.tolist()]
        picks = [torch.randperm(last + 1)[:TOPK] for last in positions.tolist()]
        for row, picked in zip(self.picks.fill_(-1), picks, strict=False):
            row[: len(picked)] = picked
        return picks
