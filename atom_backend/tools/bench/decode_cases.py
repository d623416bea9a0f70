"""The shapes and inputs of `mla_decode`'s benchmarks."""

import functools
import math
import random
from dataclasses import dataclass

import torch

from atom_backend.ops.decode.reference import decode_reference
from atom_backend.tools.bench.compare import Verdict, compare_attention
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import COUNT, Outputs, match_case

KV_LORA_RANK, ROPE_DIM = 512, 64
WIDTH = KV_LORA_RANK + ROPE_DIM
SCALE = 192**-0.5
KV_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}

_REQUESTS = rf"(?:{COUNT}x)?{COUNT}k?"
_NAME = (
    rf"(?P<format>{'|'.join(KV_DTYPES)}) h(?P<heads>{COUNT}) q(?P<seqlen_q>{COUNT}) "
    rf"(?:seed(?P<seed>[0-9]+)|(?P<batch>{_REQUESTS}(?:\+{_REQUESTS})*))(?: page(?P<page_size>{COUNT}))?"
)
_FORM = "'bf16|fp16|fp8 hHEADS qTOKENS BATCH [pageSIZE]', where BATCH is like 32x4k, 128k+63x1000 or seed7"
_MOST_REQUESTS = 65_536


@dataclass(frozen=True)
class DecodeCase:
    kv_format: str
    heads: int
    seqlen_q: int
    lengths: tuple[int, ...]  # with the query tokens
    page_size: int

    @property
    def nbytes(self) -> float:
        rows = len(self.lengths) * self.seqlen_q * self.heads
        return sum(self.lengths) * WIDTH * KV_DTYPES[self.kv_format].itemsize + rows * (WIDTH + KV_LORA_RANK) * 2

    @property
    def flops(self) -> float:
        visible_keys = sum(self.lengths) - len(self.lengths) * (self.seqlen_q - 1) / 2  # for the average query
        return 2 * visible_keys * self.seqlen_q * self.heads * (WIDTH + KV_LORA_RANK)

    @property
    def groups(self) -> tuple[str, ...]:
        return f"{self.kv_format} h{self.heads}", f"{self.kv_format} h{self.heads} q{self.seqlen_q}"

    def build(self, pool: RandomPool, copies: int) -> "DecodeInputs":
        kv_dtype, batch = KV_DTYPES[self.kv_format], len(self.lengths)
        numbers, pages = self._page_numbers(pool.device)
        cache = pool.normal(copies * pages, self.page_size, WIDTH, dtype=kv_dtype)
        q = pool.normal(batch * self.seqlen_q, self.heads, WIDTH, dtype=kv_dtype)
        if self.kv_format == "fp8":  # exact in fp8, so that one reference also serves the peers that take it so
            q = q.to(torch.bfloat16)
        # Each copy's table starts on a 16-byte boundary, as a tensor of its own would.
        padded = torch.zeros(copies, math.ceil(numbers.numel() / 4) * 4, dtype=torch.int32, device=pool.device)
        tables = padded[:, : numbers.numel()].unflatten(1, numbers.shape)
        tables.copy_(pool.permutation(len(cache)).view(copies, -1)[:, numbers])
        return DecodeInputs(self, q, cache, tables, torch.tensor(self.lengths, dtype=torch.int32, device=pool.device))

    def _page_numbers(self, device: torch.device) -> tuple[torch.Tensor, int]:
        """`[requests, pages of the longest]`, in which each page has a number of its own; and the count of pages."""
        pages = torch.tensor([math.ceil(length / self.page_size) for length in self.lengths], device=device)
        column = torch.arange(int(pages.max()), device=device)
        return (column + (pages.cumsum(0) - pages)[:, None]).where(column < pages[:, None], 0), int(pages.sum())


@dataclass
class DecodeInputs:
    case: DecodeCase
    q: torch.Tensor  # [tokens, heads, width]
    cache: torch.Tensor  # [pages, page_size, width]
    tables: torch.Tensor  # [copies, requests, pages of the longest]: each copy has its own, scattered pages
    seq_lens: torch.Tensor

    @functools.cached_property
    def _reference(self) -> Outputs:
        return decode_reference(self.q, self.cache, self.tables[-1], self.seq_lens, scale=SCALE)

    def judge(self, outputs: Outputs, slack: float) -> Verdict:
        return compare_attention(outputs, self._reference, slack)


def ragged_lengths(seed: int) -> tuple[int, ...]:
    """A batch like a server's: 2 to 256 requests, log-normal lengths, and a cache that holds a million tokens."""
    draw = random.Random(seed)
    requests, log2_median, spread = round(2 ** draw.uniform(1, 8)), draw.uniform(9, 14), draw.uniform(0.7, 1.8)
    lengths, room = [], 2**20
    for _ in range(requests):
        length = min(max(round(2 ** draw.normalvariate(log2_median, spread)), 16), 2**17)
        if length <= room:
            lengths.append(length)
            room -= length
    return tuple(lengths)


def parse_tokens(text: str) -> int:
    """As context lengths are spoken of: 4k is 4,096 and 128k is 131,072, but 70k is 70,000."""
    if not text.endswith("k"):
        return int(text)
    thousands = int(text[:-1])
    return thousands * (1024 if thousands.bit_count() == 1 else 1000)


def _listed_lengths(batch: str) -> tuple[int, ...]:
    parts = [
        (int(count or 1), parse_tokens(size)) for count, _, size in (part.rpartition("x") for part in batch.split("+"))
    ]
    if (requests := sum(count for count, _ in parts)) > _MOST_REQUESTS:
        raise ValueError(f"it has {requests} requests; supported: up to {_MOST_REQUESTS}")
    return tuple(length for count, length in parts for _ in range(count))


def parse_decode(name: str, page_size: int = 64) -> DecodeCase:
    match = match_case(_NAME, name, _FORM)
    lengths = _listed_lengths(match["batch"]) if match["batch"] else ragged_lengths(int(match["seed"]))
    seqlen_q = int(match["seqlen_q"])
    if min(lengths) < seqlen_q:
        raise ValueError(f"a length of {min(lengths)} cannot include {seqlen_q} query tokens")
    return DecodeCase(match["format"], int(match["heads"]), seqlen_q, lengths, int(match["page_size"] or page_size))
