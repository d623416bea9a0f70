"""The shapes and inputs of `sharded_prefill`: a layer's indexer, top-k and attention, on a prompt's last chunk."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from atom_backend.ops.indexer.reference import pack_keys
from atom_backend.ops.sparse.reference import sparse_reference
from atom_backend.tools.bench.compare import Verdict, compare_attention
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import COUNT, Outputs, match_case
from atom_backend.tools.bench.sparse_cases import PAGE_SIZE, SCALE, V4_WINDOW, SparseCase, SparseInputs

INDEX_HEADS, INDEX_WIDTH = 64, 128
_JUDGED_ROWS = 16
_SCORE_TOLERANCE = 0.02  # of the scores' spread: fp8 products are summed in reduced precision


@dataclass(frozen=True)
class Model:
    heads: int
    picks: int
    compress_ratio: int = 1
    window: int = 0


MODELS = {"v3.2": Model(128, 2048), "v4": Model(64, 512, compress_ratio=4, window=V4_WINDOW)}


@dataclass(frozen=True)
class ShardedCase:
    engine: str
    model_name: str
    packed: bool
    ranks: int
    tokens: int
    context: int

    @property
    def model(self) -> Model:
        return MODELS[self.model_name]

    @property
    def heads(self) -> int:
        return self.model.heads // self.ranks

    @property
    def keys(self) -> int:
        return self.context // self.model.compress_ratio

    @property
    def attention(self) -> SparseCase:
        """Its cache holds the keys in order, so that a pick is a slot, and then V4's windows."""
        slots = self.keys + (self.tokens + self.model.window if self.model.window else 0)
        return SparseCase(self.model_name, self.packed, self.model.heads, self.tokens, slots, 1, is_prefill=True)

    @property
    def nbytes(self) -> float:
        return self.attention.nbytes

    @property
    def flops(self) -> float:
        """An even share."""
        keys = (self.context - self.tokens / 2) / self.model.compress_ratio
        attention = self.attention.flops * (min(keys, self.model.picks) + self.model.window)
        return (2.0 * self.tokens * keys * INDEX_HEADS * INDEX_WIDTH + attention) / self.ranks

    @property
    def groups(self) -> tuple[str, ...]:
        return (f"{self.engine} {self.model_name} tp{self.ranks} (collectives modelled)",)

    def build(self, pool: RandomPool, copies: int) -> "ShardedInputs":
        positions = torch.arange(self.context - self.tokens, self.context, dtype=torch.int32, device=pool.device)
        return ShardedInputs(
            self,
            self.attention.build(pool, 1),
            index_q=pool.normal(self.tokens, INDEX_HEADS, INDEX_WIDTH, dtype=torch.float8_e4m3fn),
            weights=pool.normal(self.tokens, INDEX_HEADS, dtype=torch.float32),
            index_keys=(
                pool.normal(self.keys, INDEX_WIDTH, dtype=torch.float8_e4m3fn),
                pool.normal(self.keys, dtype=torch.float32).sigmoid() + 0.5,
            ),
            lengths=(positions + 1) // self.model.compress_ratio,
        )


@dataclass
class ShardedInputs:
    case: ShardedCase
    attention: SparseInputs  # with every rank's heads
    index_q: torch.Tensor
    weights: torch.Tensor
    index_keys: tuple[torch.Tensor, torch.Tensor]  # the codes and their scales
    lengths: torch.Tensor  # the keys that each row sees

    @functools.cached_property
    def counts(self) -> torch.Tensor:
        return self.lengths.clamp(max=self.case.model.picks)

    @functools.cached_property
    def windows(self) -> torch.Tensor:
        slots = torch.arange(self.case.tokens + self.case.model.window, dtype=torch.int32, device=self.lengths.device)
        return (slots + self.case.keys).unfold(0, self.case.model.window, 1)[1:].contiguous()

    @functools.cached_property
    def index_cache(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The indexer's keys in pages, and their table."""
        (codes, scales), spare = self.index_keys, -self.case.keys % PAGE_SIZE
        codes = pad(codes.view(torch.uint8), (0, 0, 0, spare)).view(codes.dtype)
        cache = pack_keys(codes.view(-1, PAGE_SIZE, INDEX_WIDTH), pad(scales, (0, spare)).view(-1, PAGE_SIZE))
        return cache, torch.arange(len(cache), dtype=torch.int32, device=cache.device)[None]

    def indexer_rows(self, rows: slice | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Their q and weights."""
        return self.index_q.view(torch.int64)[rows].view(self.index_q.dtype), self.weights[rows]

    def keys_of(self, rows: slice | torch.Tensor, picks: torch.Tensor, counts: torch.Tensor) -> dict[str, Any]:
        """For `sparse_mla` and its reference."""
        cache = self.attention.cache
        fixed = {"kv_cache": cache, "scale": SCALE, "kv_format": self.attention.case.kv_format}
        if not self.case.model.window:
            return fixed | {"indices": picks, "lengths": counts}
        return fixed | {"indices": self.windows[rows], "extra": (cache, picks, counts)}

    def judge(self, outputs: Outputs, slack: float) -> Verdict:
        """The numbers of the rows that a rank scored, their picks, and their output for the first heads."""
        step = -(-len(outputs[0]) // _JUDGED_ROWS)
        rows, picks, out = (each[(len(each) - 1) % step :: step] for each in outputs)
        codes, scales = self.index_keys
        keys = codes.double() * scales[:, None]
        for row, picked in zip(rows.tolist(), picks, strict=True):
            scores = self.weights[row].double() @ (self.index_q[row].double() @ keys[: self.lengths[row]].T).relu()
            best, picked = scores.topk(int(self.counts[row])).values, picked[picked >= 0].unique()
            if len(picked) != len(best) or (picked >= len(scores)).any():
                return Verdict(False, f"row {row} does not pick {len(best)} of its keys")
            if len(best) < len(scores) and scores[picked].min() < best[-1] - _SCORE_TOLERANCE * scores.std():
                return Verdict(False, f"row {row} does not pick its best keys")
        q = self.attention.q[rows, : out.shape[1]]
        want = sparse_reference(q, **self.keys_of(rows, picks, self.counts[rows]))
        return compare_attention((out, want[1]), want, slack)


def parse_sharded(name: str) -> ShardedCase:
    match = match_case(
        rf"(vllm|sglang) (v3\.2 bf16|v3\.2 fp8|v4 fp8) tp(2|4|8) q({COUNT}) kv({COUNT})k",
        name,
        "'vllm|sglang v3.2|v4 bf16|fp8 tp2|tp4|tp8 qTOKENS kv32k'; V4 has only the fp8 cache",
    )
    engine, layer, ranks, tokens, context = match.groups()
    model, cache = layer.split()
    case = ShardedCase(engine, model, cache == "fp8", int(ranks), int(tokens), 1024 * int(context))
    if not 1024 <= case.tokens <= case.context or case.keys <= case.model.picks:
        raise ValueError("expected a chunk of 1024 tokens or more, within a context that has more keys than picks")
    return case
