"""The benchmark of `topk_transform`, page lookup included."""

import functools
import importlib
import math
from dataclasses import dataclass

import torch

from atom_backend.ops.topk.api import topk_transform
from atom_backend.ops.topk.args import MAX_K
from atom_backend.ops.topk.reference import topk_reference
from atom_backend.tools.bench.compare import Verdict, compare_picks
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import COUNT, OURS, Contender, Op, Outputs, match_case
from atom_backend.tools.bench.topk_scores import DISTRIBUTIONS

PAGE_SIZE, CONTEXT_TOKENS = 64, 163_840
ALIGNMENT = 4  # in scores. The peers read aligned vectors, so the engines pad their rows
JUDGED_ROWS = 128  # spread over the batch
SGLANG_TOPK = "sglang.kernels.ops.attention.dsv4.topk"
ANY_TIES = math.inf  # as a contender's slack: it may pick any of the scores that tie for k-th place


def _padded(length: int) -> int:
    return length + -length % ALIGNMENT


@dataclass(frozen=True)
class TopkCase:
    rows: int
    length: int
    k: int
    dtype: torch.dtype
    distribution: str
    width: int  # of the buffer
    flops: float = 0

    @property
    def nbytes(self) -> float:
        return self.rows * (self.length * self.dtype.itemsize + self.k * 4)

    @property
    def groups(self) -> tuple[str, ...]:
        return (self.distribution,)

    def build(self, pool: RandomPool, copies: int) -> "TopkInputs":
        normal = pool.normal(copies, self.rows, self.length, dtype=self.dtype)
        scores = DISTRIBUTIONS[self.distribution](normal, self.k)
        if self.width > self.length:  # the copies lie in each other's unused columns, as far as those reach
            step = _padded(self.length)
            side_by_side = max(self.width // step, 1)
            buffers = scores.new_zeros(math.ceil(copies / side_by_side), self.rows + 1, self.width)
            shifted = (buffers[copy // side_by_side].flatten()[copy % side_by_side * step :] for copy in range(copies))
            matrices = [each[: self.rows * self.width].view(self.rows, self.width) for each in shifted]
            for matrix, values in zip(matrices, scores, strict=True):
                matrix[:, : self.length] = values
        else:
            matrices = list(scores)
        page_order = pool.permutation(math.ceil(max(self.width, CONTEXT_TOKENS) / PAGE_SIZE))
        rows = torch.arange(self.rows, dtype=torch.int32, device=pool.device)
        table = (page_order + rows[:, None]) % len(page_order)
        return TopkInputs(self, matrices, torch.full_like(rows, self.length), table, rows.new_empty(self.rows, self.k))


@dataclass
class TopkInputs:
    case: TopkCase
    scores: list[torch.Tensor]  # [rows, width] for each copy
    lengths: torch.Tensor
    table: torch.Tensor  # row r is row 0 plus r, modulo the number of pages
    out: torch.Tensor

    def positions_of(self, slots: torch.Tensor) -> Outputs:
        """Undoes the page lookup."""
        rows = torch.arange(len(slots), dtype=torch.int32, device=slots.device)[:, None]
        pages = self.table[0].argsort().int()[(slots // PAGE_SIZE - rows) % self.table.shape[1]]
        return ((pages * PAGE_SIZE + slots % PAGE_SIZE).where(slots >= 0, slots),)

    @functools.cached_property
    def _judged_rows(self) -> torch.Tensor:
        return torch.linspace(0, self.case.rows - 1, min(self.case.rows, JUDGED_ROWS), device=self.out.device).long()

    @functools.cached_property
    def _reference(self) -> Outputs:
        scores = self.scores[-1][self._judged_rows, : self.case.length]
        return scores, topk_reference(scores, self.lengths[self._judged_rows], self.case.k)

    def judge(self, outputs: Outputs, slack: float) -> Verdict:
        (scores, want), got = self._reference, outputs[0][self._judged_rows]
        if outputs[0].min() < -1 or outputs[0].max() >= self.case.length:
            return Verdict(False, "some picks are unwritten or outside the row")
        if slack != ANY_TIES:
            return compare_picks(got, want)
        got = got.sort().values
        if ((got.diff() == 0) & (got[:, 1:] >= 0)).any():
            return Verdict(False, "a position is picked twice")
        return compare_picks(
            *(
                scores.gather(1, each.clamp(min=0).long()).where(each >= 0, -math.inf).sort().values
                for each in (got, want)
            )
        )


def parse_topk(name: str) -> TopkCase:
    choices = "|".join(DISTRIBUTIONS)
    pattern = rf"({COUNT})x({COUNT}) k({COUNT})( bf16)?(?: ({choices}))?(?: width({COUNT}))?"
    match = match_case(pattern, name, f"'ROWSxLENGTH kK [bf16] [{choices}] [widthCOLUMNS]'")
    rows, length, k = int(match[1]), int(match[2]), int(match[3])
    width = int(match[6] or _padded(length))
    if k > MAX_K:
        raise ValueError(f"k is {k}; supported: up to {MAX_K}")
    if width < length:
        raise ValueError(f"a buffer of width {width} cannot hold rows of {length}")
    return TopkCase(rows, length, k, torch.bfloat16 if match[4] else torch.float32, match[5] or "normal", width)


def ours(inputs: TopkInputs) -> Contender:
    lengths = torch.ones_like(inputs.lengths)

    def call(copy: int) -> Outputs:
        scores, k = inputs.scores[copy], inputs.case.k
        return (topk_transform(scores, lengths, k, page_table=inputs.table, page_size=PAGE_SIZE, out=inputs.out),)

    return Contender(call, inputs.positions_of, after_capture=lambda: lengths.copy_(inputs.lengths))


def _suits_peers(case: TopkCase) -> bool:
    return case.dtype == torch.float32 and case.width % ALIGNMENT == 0 and case.k <= 2048


def vllm_per_row(inputs: TopkInputs) -> Contender | None:
    from vllm._custom_ops import top_k_per_row_prefill

    case, starts = inputs.case, torch.zeros_like(inputs.lengths)

    def call(copy: int) -> Outputs:
        top_k_per_row_prefill(inputs.scores[copy], starts, inputs.lengths, inputs.out, case.rows, case.width, 1, case.k)
        return (inputs.out,)

    return Contender(call, slack=ANY_TIES) if _suits_peers(case) else None


def _vllm_decode(kernel: str, most_rows: float, inputs: TopkInputs) -> Contender | None:
    import vllm._custom_ops  # noqa: F401  (registers the kernels)

    case, workspace = inputs.case, torch.zeros(1 << 20, dtype=torch.uint8, device=inputs.out.device)

    def call(copy: int) -> Outputs:
        getattr(torch.ops._C, kernel)(inputs.scores[copy], inputs.lengths, inputs.out, workspace, case.k, case.length)
        return (inputs.out,)

    serves = _suits_peers(case) and case.k in (512, 1024, 2048) and case.rows <= most_rows
    return Contender(call, slack=ANY_TIES) if serves else None


def sglang_v2(inputs: TopkInputs) -> Contender | None:
    sglang = importlib.import_module(SGLANG_TOPK)
    if not _suits_peers(inputs.case):
        return None
    plan = sglang.plan_topk_v2(inputs.lengths)
    table = inputs.table[:, : math.ceil(inputs.case.length / PAGE_SIZE)].contiguous()
    torch.cuda.synchronize()  # its kernel reads the plan before waiting for earlier kernels

    def call(copy: int) -> Outputs:
        sglang.topk_transform_paged_v2(inputs.scores[copy], inputs.lengths, table, inputs.out, PAGE_SIZE, plan)
        return (inputs.out,)

    return Contender(call, inputs.positions_of, slack=ANY_TIES)


TOPK = Op(
    "topk",
    (
        *(f"{rows}x{length} k512" for length in (2048, 17920) for rows in (8192, 16384)),
        *(f"{rows}x17920 k512" for rows in (4, 32, 256)),
        *("4x262144 k1024", "64x131072 k2048", "2048x65536 k2048"),
    ),
    parse_topk,
    {
        OURS: ours,
        "sglang_v2": sglang_v2,
        "vllm_per_row": vllm_per_row,
        "vllm_persistent": functools.partial(_vllm_decode, "persistent_topk", math.inf),
        "vllm_cooperative": functools.partial(_vllm_decode, "cooperative_topk", 64),
    },
)
