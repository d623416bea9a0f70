"""`sharded_prefill`: what each rank runs for a layer, with atom and on an engine's stock path. The slowest counts.

One GPU cannot time collectives, so they are left out and charged by their bytes. Both engines' stock kernels are
vLLM's builds, since the engines cannot share a process.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import atom_backend
from atom_backend.ops.indexer.workspace import MOST_BYTES
from atom_backend.serving import scratch, sharding
from atom_backend.tools.bench import sparse, timing
from atom_backend.tools.bench.inputs import offsets
from atom_backend.tools.bench.op import OURS, Contender, Op, Outputs
from atom_backend.tools.bench.sharded_cases import INDEX_HEADS, ShardedCase, ShardedInputs, parse_sharded
from atom_backend.tools.bench.sparse_cases import KV_LORA_RANK, PAGE_SIZE, SCALE

_SCORE_BYTES = 512 << 20  # vLLM's limit for one call of DeepGEMM
_PADDED_HEADS = 64  # the least that the engines give FlashMLA

Rows = slice | torch.Tensor
# Makes, for some rows, the call that scores their keys and fills a tensor with their picks. What the engines prepare
# once for all layers is made beforehand.
Pick = Callable[[ShardedInputs, Rows], Callable[[torch.Tensor], object]]
# Makes, for some rows' q, the call that takes their picks and gives their output.
Attention = Callable[[ShardedInputs, Rows, torch.Tensor], Callable[[torch.Tensor], torch.Tensor]]


def _our_picks(inputs: ShardedInputs, rows: Rows) -> Callable[[torch.Tensor], object]:
    """In SGLang it also looks up the pages. Scattered rows are read where they lie, as in the vLLM plugin."""
    (cache, table), lengths = inputs.index_cache, inputs.lengths[rows]
    own, q_rows = (rows, None) if isinstance(rows, slice) else (slice(None), rows.int())
    pages = {"page_table": table, "page_size": PAGE_SIZE} if inputs.case.engine == "sglang" else dict[str, Any]()
    arguments = *inputs.indexer_rows(own), cache, table, lengths, inputs.case.model.picks
    select = functools.partial(atom_backend.index_topk, *arguments, q_rows=q_rows, **pages)
    return lambda out: select(out=out, workspace=scratch.reserve(out.device, MOST_BYTES))


def _stock_picks(inputs: ShardedInputs, rows: Rows) -> Callable[[torch.Tensor], object]:
    from vllm._custom_ops import top_k_per_row_prefill
    from vllm.utils.deep_gemm import fp8_fp4_mqa_logits

    keys, step, lengths = inputs.case.keys, _SCORE_BYTES // (4 * inputs.case.keys), inputs.lengths[rows]
    zeros = torch.zeros_like(lengths)

    def pick(out: torch.Tensor) -> None:
        chunks = (each.split(step) for each in (*inputs.indexer_rows(rows), zeros, lengths, out))
        for q, weights, starts, ends, picks in zip(*chunks, strict=True):
            scores = fp8_fp4_mqa_logits((q, None), inputs.index_keys, weights, starts, ends, keys)
            top_k_per_row_prefill(scores, starts, ends, picks, len(picks), *scores.stride(), picks.shape[1])

    return pick


def _our_attention(inputs: ShardedInputs, rows: Rows, q: torch.Tensor) -> Callable[..., torch.Tensor]:
    model, kv_format = inputs.case.model, inputs.attention.case.kv_format
    picks = model.picks + model.window
    size = scratch.reserve_sparse(q.device, heads=q.shape[1], max_tokens=len(q), picks=picks, kv_format=kv_format)
    workspace = scratch.reserve(q.device, max(size, MOST_BYTES))  # the indexer's too, so it never grows under a graph
    counts = inputs.counts[rows]

    def attend(picks: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        keys = inputs.keys_of(rows, picks, counts)
        return atom_backend.sparse_mla(q, **keys, prefill=True, workspace=workspace, out=out, return_lse=False)[0]

    return attend


def _padded(q: torch.Tensor) -> torch.Tensor:
    """Outside the timing, though with V3.2 the engines pay for it in each layer."""
    return torch.nn.functional.pad(q, (0, 0, 0, max(_PADDED_HEADS - q.shape[1], 0)))


def _flashmla_bf16(inputs: ShardedInputs, rows: Rows, q: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    from vllm.v1.attention.ops.flashmla import flash_mla_sparse_fwd

    case, window, padded = inputs.attention.case, inputs.case.model.window, _padded(q)
    keys = q.new_empty(case.slots, case.width) if case.packed else inputs.attention.cache.flatten(0, 1)
    dequantise = sparse.dequantisation(inputs.attention, keys) if case.packed else lambda: None
    counts = inputs.counts[rows] + window

    def attend(picks: torch.Tensor) -> torch.Tensor:
        dequantise()
        slots = torch.cat([inputs.windows[rows], picks], 1) if window else picks
        out: torch.Tensor = flash_mla_sparse_fwd(padded, keys[:, None], slots[:, None], SCALE, topk_length=counts)[0]
        return out[:, : q.shape[1]]

    return attend


def _flashmla_packed(inputs: ShardedInputs, rows: Rows, q: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    from vllm.v1.attention.ops import flashmla

    schedule, _ = flashmla.get_mla_metadata()  # filled by the first call, which precedes the capture
    cache = inputs.attention.cache.unsqueeze(2)
    call = functools.partial(
        flashmla.flash_mla_with_kvcache, _padded(q)[None], cache, None, None, KV_LORA_RANK, schedule
    )
    return lambda picks: call(indices=picks[None], softmax_scale=SCALE, is_fp8_kvcache=True)[0][0, :, : q.shape[1]]


def _fa3(inputs: ShardedInputs, rows: Rows, q: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    keys = inputs.attention.cache.view(-1, 1, 1, q.shape[2])
    call = functools.partial(
        flash_attn_varlen_func,
        q=q[..., KV_LORA_RANK:],
        k=keys[..., KV_LORA_RANK:],
        q_v=q[..., :KV_LORA_RANK],
        v=keys[..., :KV_LORA_RANK],
        cu_seqlens_q=offsets(len(q), 1, q.device),
        max_seqlen_q=1,
        max_seqlen_k=inputs.case.model.picks,
        seqused_k=inputs.counts[rows],
        softmax_scale=SCALE,
        causal=True,
        fa_version=3,
    )
    return lambda picks: call(block_table=picks)


@dataclass(frozen=True)
class _Side:
    """One side's kernels. Each method gives a contender for each rank that has work of its own."""

    inputs: ShardedInputs
    pick: Pick
    attention: Attention
    slack: float

    @property
    def layer(self) -> sharding.Layer:
        case, model = self.inputs.case, self.inputs.case.model
        return sharding.Layer(case.ranks, INDEX_HEADS, model.picks, model.compress_ratio, case.heads)

    def _new_picks(self, rows: int) -> torch.Tensor:
        return self.inputs.lengths.new_empty(rows, self.inputs.case.model.picks)

    def _rank(
        self, rows: Rows, picks: torch.Tensor, attend: Callable[[], torch.Tensor], collectives: list[int]
    ) -> Contender:
        numbers = torch.arange(self.inputs.case.tokens, device=picks.device)[rows]
        pick = self.pick(self.inputs, rows)

        def call(_: int) -> Outputs:
            pick(picks)
            return picks, attend()

        modelled_us = sharding.collective_time(collectives) / sharding.US
        return Contender(call, lambda *outputs: (numbers, *outputs), slack=self.slack, modelled_us=modelled_us)

    def by_head(self, shards: sharding.Shards | None) -> list[Contender]:
        """Every rank attends every row. With shards it scores only its own, and gathers the other picks."""
        inputs, case = self.inputs, self.inputs.case
        attend = self.attention(inputs, slice(None), inputs.attention.q[:, : case.heads].contiguous())
        picks = self._new_picks(case.tokens)
        if shards is None:
            return [self._rank(slice(None), picks, lambda: attend(picks), [])]
        self.pick(inputs, slice(None))(picks)
        gathered = picks.clone() if case.engine == "vllm" else picks  # SGLang gathers in place

        def gather_and_attend(rank: int) -> torch.Tensor:
            sharding.gather_picks(picks, shards, rank, lambda own, sizes: gathered)
            return attend(picks)[shards.rows(rank)]

        return [
            self._rank(
                shards.rows(rank),
                picks[shards.rows(rank)],
                functools.partial(gather_and_attend, rank),
                sharding.collective_bytes(self.layer, shards, rank),
            )
            for rank in range(case.ranks)
        ]

    def shardq(self) -> list[Contender]:
        """vLLM's way: a rank has an early and a late piece of the chunk, so the first rank's work is as any other's."""
        inputs, case = self.inputs, self.inputs.case
        piece = case.tokens // (2 * case.ranks)
        rows = torch.arange(-piece, piece, device=inputs.lengths.device).remainder(case.tokens).sort().values
        attend, picks = self.attention(inputs, rows, inputs.attention.q[rows]), self._new_picks(len(rows))
        even = sharding.Shards(tuple(range(0, len(rows) * case.ranks + 1, len(rows))), attention=True)
        return [self._rank(rows, picks, lambda: attend(picks), sharding.collective_bytes(self.layer, even, 0))]

    def exchanged(self, layer: sharding.Layer, shards: sharding.Shards) -> list[Contender]:
        """The plugin's own exchange, with its copies. What a rank would receive is put there beforehand."""
        q = self.inputs.attention.q
        latent, rope = (part.contiguous() for part in q[:, : layer.heads].tensor_split([KV_LORA_RANK], 2))

        def on_rank(rank: int) -> Contender:
            rows, count, exchange = shards.rows(rank), shards.sizes[rank], sharding.Exchange(layer, q.dtype, q.device)
            received = exchange.all_heads(exchange.received, count, layer.q_width).copy_(q[rows])
            attend, picks = _our_attention(self.inputs, rows, received), self._new_picks(count)

            def exchange_and_attend() -> torch.Tensor:
                exchange.attend((latent, rope), shards, rank, lambda *_: None, lambda _, out: attend(picks, out))
                return exchange.all_heads(exchange.sent, count, layer.out_width)

            return self._rank(rows, picks, exchange_and_attend, sharding.collective_bytes(layer, shards, rank))

        return [on_rank(rank) for rank in range(layer.ranks)]


def _slowest(ranks: list[Contender]) -> Contender:
    if len(ranks) == 1:
        return ranks[0]
    times = timing.queued_microseconds([functools.partial(rank.call, 0) for rank in ranks])
    return max(zip(times, ranks, strict=True), key=lambda timed: timed[0] + timed[1].modelled_us)[1]


def our_ranks(inputs: ShardedInputs) -> list[Contender]:
    case = inputs.case
    side = _Side(inputs, _our_picks, _our_attention, sparse.slack_for(inputs.attention, sparse.ROUNDED_KEYS))
    if case.model_name == "v3.2" and case.engine == "vllm":
        return side.shardq()
    layer = sharding.with_exchange(side.layer, case.tokens) if case.model_name == "v3.2" else side.layer
    shards = sharding.choose(layer, (case.context,), (case.tokens,))
    return side.exchanged(layer, shards) if shards and shards.attention else side.by_head(shards)


def ours(inputs: ShardedInputs) -> Contender:
    return _slowest(our_ranks(inputs))


def _stock_path(case: ShardedCase) -> tuple[Attention, bool]:
    """The engine's default attention on Hopper, and whether it shards."""
    if case.model_name == "v4":
        return _flashmla_bf16, False
    if case.engine == "sglang":
        return _flashmla_packed if case.packed else _flashmla_bf16, False
    if not case.packed:
        return _fa3, True
    return (_flashmla_packed, True) if case.heads < 32 else (_flashmla_bf16, False)


def stock(inputs: ShardedInputs) -> Contender:
    attention, shards = _stock_path(inputs.case)
    side = _Side(inputs, _stock_picks, attention, sparse.slack_for(inputs.attention, sparse.ROUNDED_SCALES))
    return _slowest(side.shardq() if shards else side.by_head(None))


SHARDED_PREFILL = Op(
    "sharded_prefill",
    tuple(
        f"{engine} {layer} tp{ranks} q8192 kv{context}k"
        for ranks in (8, 4)
        for engine in ("vllm", "sglang")
        for layer in ("v3.2 bf16", "v3.2 fp8", "v4 fp8")
        for context in (8, 32, 128)
    ),
    parse_sharded,
    {OURS: ours, "stock": stock},
    least_calls=2,
)
