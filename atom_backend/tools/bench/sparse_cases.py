"""The shapes and inputs of the `sparse_mla` benchmarks."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from atom_backend.ops.sparse.formats import FORMATS, PACKINGS, pack
from atom_backend.ops.sparse.reference import sparse_reference
from atom_backend.tools.bench.compare import Verdict, compare_attention
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import COUNT, Outputs, match_case

SCALE, KV_LORA_RANK, PAGE_SIZE = 192**-0.5, 512, 64
V4_WINDOW = 128
DECODE_SLOTS = 2**21
_DISTINCT_PAGES = 509  # a longer cache repeats them; a prime, so that a wrong page shows
_JUDGED_TOKENS = 256


@dataclass(frozen=True)
class SparseCase:
    model: str  # "v3.2" or "v4"
    packed: bool
    heads: int
    tokens: int
    slots: int
    k: int
    is_prefill: bool

    @property
    def width(self) -> int:
        return 512 if self.model == "v4" else 576

    @property
    def sliding(self) -> bool:
        """What the plugins would tell `sparse_mla` of such picks."""
        return False

    @property
    def kv_format(self) -> str:
        return "plain" if not self.packed else "deepseek_v4" if self.model == "v4" else "deepseek_v32"

    @property
    def nbytes(self) -> float:
        key_bytes = PACKINGS[FORMATS[self.kv_format]].token_bytes if self.packed else 2 * self.width
        keys = min(self.tokens * self.k, self.slots)
        return keys * key_bytes + self.tokens * self.heads * (self.width + KV_LORA_RANK) * 2

    @property
    def flops(self) -> float:
        return 2.0 * self.tokens * self.heads * self.k * (self.width + KV_LORA_RANK)

    @property
    def groups(self) -> tuple[str, ...]:
        cache = "fp8" if self.packed else "bf16"
        return cache, f"{cache} h{self.heads}"

    def random_cache(self, pool: RandomPool) -> torch.Tensor:
        pages = -(-self.slots // PAGE_SIZE)
        cache = pool.normal(min(pages, _DISTINCT_PAGES), PAGE_SIZE, self.width, dtype=torch.bfloat16)
        if self.packed:
            cache = pack(cache, FORMATS[self.kv_format])
        whole_pages = cache.as_strided((len(cache), cache.stride(0)), (cache.stride(0), 1))  # with their padding
        repeated = whole_pages.repeat(-(-pages // len(cache)), 1)
        return repeated.as_strided((pages, *cache.shape[1:]), cache.stride())

    def build(self, pool: RandomPool, copies: int) -> "SparseInputs":
        cache = self.random_cache(pool)

        def picks(count: int, slots: int) -> torch.Tensor:
            return pool.integers(slots, copies, self.tokens, count).sort().values

        q = pool.normal(self.tokens, self.heads, self.width, dtype=torch.bfloat16)
        if self.model != "v4" or not self.packed or self.is_prefill or self.k <= V4_WINDOW:
            return SparseInputs(self, q, cache, [picks(self.k, self.slots)], None)
        # V4's own call: a window of neighbours, then picks from the compressed cache, with sinks.
        window = picks(1, self.slots - V4_WINDOW + 1) + torch.arange(V4_WINDOW, dtype=torch.int32, device=pool.device)
        sink = pool.normal(self.heads, dtype=torch.float32) + 6  # near the LSE
        return SparseInputs(self, q, cache, [window, picks(self.k - V4_WINDOW, self.slots)], sink)


@dataclass
class SparseInputs:
    case: SparseCase
    q: torch.Tensor
    cache: torch.Tensor
    indices: list[torch.Tensor]  # [copies, tokens, picks], for one cache or two
    sink: torch.Tensor | None

    @functools.cached_property
    def lengths(self) -> list[torch.Tensor]:
        return [(each[0] >= 0).sum(dim=1, dtype=torch.int32) for each in self.indices]

    def arguments(self, copy: int, tokens: slice = slice(None)) -> dict[str, Any]:
        """For `sparse_mla` and its reference."""
        first, *extra = [
            (self.cache, each[copy, tokens], lengths[tokens].contiguous())
            for each, lengths in zip(self.indices, self.lengths, strict=True)
        ]
        return {
            **dict(zip(("kv_cache", "indices", "lengths"), first, strict=True)),
            **{"q": self.q[tokens], "scale": SCALE, "kv_format": self.case.kv_format, "sink": self.sink},
            "extra": extra[0] if extra else None,
        }

    @property
    def _judged(self) -> slice:
        """Evenly spread tokens, the last among them: the float64 reference is too slow for a whole prefill."""
        step = -(-self.case.tokens // _JUDGED_TOKENS)
        return slice((self.case.tokens - 1) % step, None, step)

    @functools.cached_property
    def _reference(self) -> Outputs:
        return sparse_reference(**self.arguments(-1, self._judged))

    def judge(self, outputs: Outputs, slack: float) -> Verdict:
        if not all(output.isfinite().all() for output in outputs):
            return Verdict(False, "some outputs are not finite")
        out, *lse = (output[self._judged] for output in outputs)
        return compare_attention((out, lse[0] if lse else self._reference[1]), self._reference, slack)


def parse_sparse(name: str) -> SparseCase:
    match = match_case(
        rf"(v3\.2|v4) (bf16|fp8) h({COUNT}) (?:b({COUNT})|q({COUNT}) kv({COUNT})k) k({COUNT})",
        name,
        "'v3.2|v4 bf16|fp8 hHEADS bTOKENS kPICKS', or with 'qTOKENS kv32k' for 'bTOKENS' to share a short cache",
    )
    model, cache, heads, decode_tokens, prefill_tokens, context, k = match.groups()
    slots = 1024 * int(context) if context else DECODE_SLOTS
    return SparseCase(
        model, cache == "fp8", int(heads), int(decode_tokens or prefill_tokens), slots, int(k), bool(context)
    )
