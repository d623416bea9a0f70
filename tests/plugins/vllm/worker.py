"""Drives one of vLLM's own MLA layers as its model runner does, and holds the plain answer to compare with."""

import json
from itertools import accumulate

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from tests.helpers.common import nans

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float16
TOLERANCE = 2.5e-2 if ON_GPU else 4e-3  # of a row's norm; the layer rounds five times on the way
LAYER_NAME = "model.layers.0.self_attn"
STOCK_PREFILL = {"mla_prefill_backend": "FLASH_ATTN" if ON_GPU else "CPU"}
MAX_REQUESTS, MAX_LENGTH, PAGE_SIZE = 8, 1024, 16

DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 1024,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": MAX_LENGTH,
}


def write_model(folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(DEEPSEEK_V3 | changes))
    return str(folder)


def engine_config(model, **arguments):
    defaults = {"attention_backend": "atom", "dtype": DTYPE, "block_size": PAGE_SIZE, "max_num_seqs": MAX_REQUESTS}
    return EngineArgs(model=model, skip_tokenizer_init=True, **defaults | arguments).create_engine_config()


def join_ranks(config, folder, rank=0, ranks=1):
    parallel = config.parallel_config
    with set_current_vllm_config(config):
        init_distributed_environment(ranks, rank, f"file://{folder}/store", rank, "gloo")
        initialize_model_parallel(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
        )


class Worker:
    """`step({request: new tokens})` runs a batch through the builder and the layer, and checks every row."""

    def __init__(self, config, *, heads=2, rank=512, nope=128, rope=64, v_dim=128, kv_scale=None, **layer_arguments):
        self.config, self.heads, self.rank, self.nope, self.rope, self.v_dim = config, heads, rank, nope, rope, v_dim
        self._row_generator = torch.Generator().manual_seed(1)  # the same on every rank
        self.tolerance = TOLERANCE
        self.sinks, self.kv_scale = layer_arguments.get("sinks"), kv_scale
        with set_current_vllm_config(config), set_default_torch_dtype(DTYPE), torch.no_grad():
            with DEVICE:
                self.layer = self.make_layer(**layer_arguments)
            self.layer.kv_b_proj.weight.normal_(std=rank**-0.5)
            self.layer.process_weights_after_loading()
            if kv_scale:
                self.layer._k_scale.fill_(kv_scale)
                self.layer._k_scale_float = kv_scale
            self.builder = self._make_builder()
        pages = MAX_REQUESTS * MAX_LENGTH // PAGE_SIZE
        self.table = torch.randperm(pages, dtype=torch.int32).view(MAX_REQUESTS, -1)
        cache = nans(pages, 1, PAGE_SIZE, rank + rope, dtype=torch.float8_e4m3fn if kv_scale else DTYPE, device=DEVICE)
        self.layer.bind_kv_cache(cache.view(torch.uint8) if kv_scale else cache)
        self.rows = [torch.empty(0, rank + rope, dtype=DTYPE) for _ in range(MAX_REQUESTS)]

    def make_layer(self, prefix=LAYER_NAME, **arguments):
        up = ColumnParallelLinear(self.rank, self.heads * (self.nope + self.v_dim), bias=False, disable_tp=True)
        dims = {"qk_nope_head_dim": self.nope, "qk_rope_head_dim": self.rope, "v_head_dim": self.v_dim}
        return MLAAttention(
            self.heads,
            (self.nope + self.rope) ** -0.5,
            **dims,
            q_lora_rank=None,
            kv_lora_rank=self.rank,
            kv_b_proj=up,
            cache_config=self.config.cache_config,
            prefix=prefix,
            **arguments,
        )

    def _make_builder(self):
        spec = self.layer.get_kv_cache_config(self.config).spec
        assert isinstance(spec, MLAAttentionSpec)
        return self.layer.get_attn_backend().get_builder_cls()(spec, [LAYER_NAME], self.config, DEVICE)

    def attend(self, q, latent, rope):
        return self.layer(q, latent, rope, output_shape=(len(q), self.heads * self.v_dim))

    def _append(self, request, count, rows=None):
        """Draws a request's next latent rows. Over an fp8 cache they are exact in fp8, so no rounding hides a fault."""
        rows = torch.randn(count, self.rank + self.rope, generator=self._row_generator) if rows is None else rows
        if self.kv_scale:
            rows = (rows / self.kv_scale).to(torch.float8_e4m3fn).float() * self.kv_scale
        start = len(self.rows[request])
        self.rows[request] = torch.cat([self.rows[request], rows.to(DTYPE)])
        return rows.to(DTYPE), self.slots(request, torch.arange(start, start + count))

    def slots(self, request, positions):
        return self.table[request, positions // PAGE_SIZE].long() * PAGE_SIZE + positions % PAGE_SIZE

    def preload(self, lengths):
        """Puts context in the cache, as a prefix-cache hit finds it."""
        for request, count in lengths.items():
            rows, slots = self._append(request, count)
            latent, rope = rows.to(DEVICE).split([self.rank, self.rope], -1)
            cache = self.layer.kv_cache, slots.to(DEVICE), self.layer.kv_cache_dtype, self.layer._k_scale
            self.layer.impl.do_kv_cache_update(latent, rope[:, None], *cache)

    def describe(self, batch, slots, padding, causal):
        counts = [*batch.values(), *[0] * padding]
        offsets = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
        lengths = torch.tensor([len(self.rows[request]) for request in batch] + [0] * padding, dtype=torch.int32)
        return CommonAttentionMetadata(
            query_start_loc=offsets.to(DEVICE),
            query_start_loc_cpu=offsets,
            seq_lens=lengths.to(DEVICE),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(counts),
            num_actual_tokens=len(slots),
            max_query_len=max(counts),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table[[*batch, *[0] * padding]].to(DEVICE),
            slot_mapping=slots.to(DEVICE),
            causal=causal,
        )

    def step(self, batch, *, padding=0, causal=True, given_rows=None):
        """`padding` adds requests as a full graph does: no tokens by the offsets, yet rows in every tensor."""
        new = [self._append(request, count, (given_rows or {}).get(request)) for request, count in batch.items()]
        rows, slots = map(torch.cat, zip(*new, strict=True))
        tokens, padding_rows = len(rows), padding * max(batch.values())
        rows = torch.cat([rows, torch.zeros(padding_rows, rows.shape[1], dtype=DTYPE)]).to(DEVICE)
        slots = torch.cat([slots, torch.full((padding_rows,), -1)])
        q = (2 * torch.randn(len(rows), self.heads, self.nope + self.rope)).to(DTYPE)
        common = self.describe(batch, slots, padding, causal)
        self.metadata = self.builder.build(0, common)
        context = set_forward_context(
            {LAYER_NAME: self.metadata}, self.config, slot_mapping={LAYER_NAME: common.slot_mapping}
        )
        with context, torch.no_grad():
            out = self.attend(q.to(DEVICE), rows[:, : self.rank].contiguous(), rows[:, None, self.rank :].contiguous())
        out = out.view(len(q), self.heads, self.v_dim).cpu()
        parts = zip(batch, q[:tokens].split(list(batch.values())), strict=True)
        want = torch.cat([self._plain_attention(request, part, causal) for request, part in parts])
        error = (out[:tokens] - want).norm(dim=-1) / want.norm(dim=-1)
        assert error.max() < self.tolerance, (
            f"token {int(error.nan_to_num(9).amax(1).argmax())} is off by {error.max():.3g}"
        )
        assert not out[tokens:].any()
        return out

    def _plain_attention(self, request, q, causal):
        latent, rope = self.rows[request].double().split([self.rank, self.rope], -1)
        expanded = (latent @ self.layer.kv_b_proj.weight.detach().cpu().double().T).view(len(latent), self.heads, -1)
        k = torch.cat([expanded[..., : self.nope], rope[:, None].expand(-1, self.heads, -1)], -1)
        logits = torch.einsum("qhd,khd->hqk", q.double(), k) * (self.nope + self.rope) ** -0.5
        if causal:
            logits.masked_fill_(torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1), -torch.inf)
        sinks = torch.full((self.heads,), -torch.inf) if self.sinks is None else self.sinks.cpu()
        weights = torch.cat([logits, sinks.double()[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)[..., :-1]
        return torch.einsum("hqk,khd->qhd", weights, expanded[..., self.nope :])
