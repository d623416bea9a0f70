"""The cases of the indexer's benchmark, their inputs, and the judging of picks whose scores were rounded."""

import functools
import math
from dataclasses import dataclass

import torch

from atom_backend.ops.indexer.args import HEAD_DIM, KEY_BYTES, MAX_HEADS, MAX_K
from atom_backend.ops.indexer.reference import pack_keys, scores_reference
from atom_backend.ops.topk.reference import topk_reference
from atom_backend.tools.bench.compare import Verdict, compare_picks
from atom_backend.tools.bench.decode_cases import parse_tokens
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import COUNT, Outputs, match_case
from atom_backend.tools.bench.topk import ANY_TIES, CONTEXT_TOKENS, PAGE_SIZE

FP8 = torch.float8_e4m3fn
DISTRIBUTIONS = ("normal", "ascending", "zeros", "equal")
JUDGED_ROWS = 32  # spread over the batch
SCORE_TOLERANCE = 2**-9  # of a row's largest score. Hopper's fp8 instruction keeps about 14 bits of each logit


@dataclass(frozen=True)
class IndexerCase:
    """Each request's queries are the last `seqlen_q` of its `context` tokens."""

    phase: str  # "prefill" or "decode"
    heads: int
    seqlen_q: int
    requests: int
    context: int
    k: int
    ratio: int  # the tokens that share a key
    distribution: str

    @property
    def tokens(self) -> int:
        return self.requests * self.seqlen_q

    @property
    def keys(self) -> int:
        return self.context // self.ratio

    @property
    def lengths(self) -> list[int]:
        """Of one request's tokens."""
        return [(self.context - later) // self.ratio for later in reversed(range(self.seqlen_q))]

    @property
    def nbytes(self) -> float:
        return self.requests * self.keys * KEY_BYTES + self.tokens * (self.heads * (HEAD_DIM + 4) + self.k * 4)

    @property
    def flops(self) -> float:
        return 2.0 * HEAD_DIM * self.heads * self.requests * sum(self.lengths)

    @property
    def groups(self) -> tuple[str, ...]:
        if self.distribution != "normal":
            return (self.distribution,)
        return ("prefill" if self.phase == "prefill" else f"decode q{self.seqlen_q}",)

    def build(self, pool: RandomPool, copies: int) -> "IndexerInputs":
        pages = math.ceil(self.keys / PAGE_SIZE)
        shape = (copies, self.requests, pages * PAGE_SIZE)
        codes, normal = pool.normal(*shape, HEAD_DIM, dtype=FP8), pool.normal(*shape, dtype=torch.float32)
        weights = pool.normal(self.tokens, self.heads, dtype=torch.float32)
        scales = torch.special.ndtr(normal) + 0.5
        if self.distribution != "normal":  # so that the scales alone decide on the picks
            weights = weights.abs()
        if self.distribution == "zeros":  # about k / 4 positive scores in a row
            scales = scales.where(scales < 0.5 + min(self.k / (4 * self.keys), 0.25), 0)
        elif self.distribution != "normal":
            codes = codes.view(torch.uint8)[:, :, :1].expand_as(codes).contiguous().view(FP8)
            rise = 2**-18 if self.distribution == "ascending" else 0.0
            scales = (1 + rise * torch.arange(shape[2], device=pool.device)).expand(shape).contiguous()
        order = pool.permutation(copies * self.requests * pages)
        cache = pack_keys(codes.view(-1, PAGE_SIZE, HEAD_DIM), scales.view(-1, PAGE_SIZE))[order.argsort()]
        spare_pages = max(math.ceil(CONTEXT_TOKENS / self.ratio / PAGE_SIZE) - pages, 0)
        tables = torch.nn.functional.pad(order.view(copies, self.requests, pages), (0, spare_pages))
        q = pool.normal(copies, self.tokens, self.heads, HEAD_DIM, dtype=FP8)
        lengths = torch.tensor(self.lengths * self.requests, dtype=torch.int32, device=pool.device)
        gathered = (codes[:, 0], scales[:, 0]) if self.phase == "prefill" else None
        return IndexerInputs(self, q, weights, cache, tables, lengths, gathered, lengths.new_empty(self.tokens, self.k))


@dataclass
class IndexerInputs:
    case: IndexerCase
    q: torch.Tensor  # [copies, tokens, heads, 128]
    weights: torch.Tensor
    cache: torch.Tensor
    tables: torch.Tensor  # [copies, requests, pages], as wide as a server's
    lengths: torch.Tensor
    gathered: tuple[torch.Tensor, torch.Tensor] | None  # a prefill's codes and scales in order, for each copy
    out: torch.Tensor

    @functools.cached_property
    def _reference(self) -> Outputs:
        case = self.case
        rows = torch.linspace(case.tokens - 1, 0, min(case.tokens, JUDGED_ROWS), device=self.out.device).long()
        q = self.q[-1].view(torch.uint8)[rows].view(FP8)
        table = self.tables[-1, :, : math.ceil(case.keys / PAGE_SIZE)]
        scores = scores_reference(q, self.weights[rows], self.cache, table, rows // case.seqlen_q)
        return rows, scores, topk_reference(scores, self.lengths[rows], case.k)

    def judge(self, outputs: Outputs, slack: float) -> Verdict:
        """The picks may be those of the last tokens alone."""
        picks, first = outputs[0], self.case.tokens - len(outputs[0])
        if picks.min() < -1 or (picks >= self.lengths[first:, None]).any():
            return Verdict(False, "some picks are unwritten or outside the row")
        rows, scores, want = (each[self._reference[0] >= first] for each in self._reference)
        got = picks[rows - first]
        if slack != ANY_TIES and self.case.distribution != "normal":
            return compare_picks(got, want)
        ordered = got.sort().values
        if ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any() or not (got >= 0).sum(1).equal((want >= 0).sum(1)):
            return Verdict(False, "a position is picked twice, or a pick is missing")
        got_scores, want_scores = (
            scores.gather(1, each.clamp(min=0).long()).where(each >= 0, 0).sort().values for each in (got, want)
        )
        shortfall = float(((want_scores - got_scores) / scores.abs().amax(1, keepdim=True).clamp(min=1e-30)).max())
        return Verdict(
            shortfall <= SCORE_TOLERANCE,
            f"the picks' scores fall short by {shortfall:.1e} (limit {SCORE_TOLERANCE:.1e})",
        )


def parse_indexer(name: str) -> IndexerCase:
    choices = "|".join(DISTRIBUTIONS)
    options = f"kK [ratioR] [{choices}]"
    match = match_case(
        rf"(?:prefill(?=.* kv)|decode(?!.* kv)) h({COUNT}) q({COUNT}) (?:kv|({COUNT})x)({COUNT}k?) k({COUNT})"
        rf"(?: ratio({COUNT}))?(?: ({choices}))?",
        name,
        f"'prefill hHEADS qTOKENS kvCONTEXT {options}' or 'decode hHEADS qTOKENS REQUESTSxCONTEXT {options}'",
    )
    heads, seqlen_q, requests, k, ratio = (int(match[group] or 1) for group in (1, 2, 3, 5, 6))
    case = IndexerCase(
        name.split()[0], heads, seqlen_q, requests, parse_tokens(match[4]), k, ratio, match[7] or "normal"
    )
    if heads > MAX_HEADS or k > MAX_K:
        raise ValueError(f"there are {heads} heads and k is {k}; supported: up to {MAX_HEADS} and {MAX_K}")
    if max(seqlen_q, ratio) > case.context:
        raise ValueError(f"a context of {case.context} tokens cannot hold {seqlen_q} queries and a key for {ratio}")
    return case
