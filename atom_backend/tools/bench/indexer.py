"""The benchmark of `index_topk`. Each peer is an engine's build of DeepGEMM, and then a top-k of that engine's."""

import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType

import torch

from atom_backend.ops.indexer.api import index_topk
from atom_backend.ops.indexer.args import HEAD_DIM
from atom_backend.ops.indexer.workspace import MOST_BYTES
from atom_backend.ops.topk.api import topk_transform
from atom_backend.runtime.devices import processor_of
from atom_backend.tools.bench.indexer_cases import DISTRIBUTIONS, IndexerCase, IndexerInputs, parse_indexer
from atom_backend.tools.bench.inputs import offsets
from atom_backend.tools.bench.op import LEAST_CALLS, OURS, Contender, Op, Outputs
from atom_backend.tools.bench.topk import ANY_TIES, PAGE_SIZE, SGLANG_TOPK

VLLM_SCORE_BYTES = 512 << 20  # its limit for one call in prefill
MOST_COOPERATIVE_ROWS = 64
LEAST_PREFILL_CALLS = 2  # each takes milliseconds

# Takes a copy's index, and yields the tokens and the scores of each call of DeepGEMM.
Scorer = Callable[[int], Iterator[tuple[slice, torch.Tensor]]]


def ours(inputs: IndexerInputs) -> Contender:
    """A decode knows no bound on its lengths but the table's width, as in a server's graph."""
    case, lengths = inputs.case, torch.ones_like(inputs.lengths)
    workspace = torch.empty(MOST_BYTES, dtype=torch.uint8, device=lengths.device)
    select = functools.partial(index_topk, out=inputs.out, workspace=workspace)
    if case.phase == "prefill":
        cu_seqlens_q = offsets(1, case.tokens, lengths.device)
        select = functools.partial(select, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=case.tokens, max_length=case.keys)

    def call(copy: int) -> Outputs:
        return (select(inputs.q[copy], inputs.weights, inputs.cache, inputs.tables[copy], lengths, case.k),)

    return Contender(call, after_capture=lambda: lengths.copy_(inputs.lengths))


def deep_gemm_scorer(inputs: IndexerInputs, row_each: bool = False) -> Scorer:
    """A prefill's keys are gathered beforehand. With `row_each`, each draft token is a request, as in SGLang."""
    from vllm.utils.deep_gemm import fp8_fp4_mqa_logits, fp8_fp4_paged_mqa_logits, get_paged_mqa_logits_metadata

    case, weights, lengths = inputs.case, inputs.weights, inputs.lengths
    if inputs.gathered is not None:
        (codes, scales), starts, step = inputs.gathered, torch.zeros_like(lengths), _rows_a_call(case)

        def score_gathered(copy: int) -> Iterator[tuple[slice, torch.Tensor]]:
            for first in range(0, case.tokens, step):
                rows = slice(first, first + step)
                q, keys = (inputs.q[copy, rows], None), (codes[copy], scales[copy])
                yield rows, fp8_fp4_mqa_logits(q, keys, weights[rows], starts[rows], lengths[rows], case.keys)

        return score_gathered

    together = case.seqlen_q if case.seqlen_q in (2, 4) and not row_each else 1
    grouped, tables = lengths.view(-1, together), inputs.tables.repeat_interleave(case.seqlen_q // together, 1)
    schedule = get_paged_mqa_logits_metadata(grouped, PAGE_SIZE, processor_of(lengths.device).sm_count)
    cache, width = inputs.cache[:, :, None], tables.shape[2] * PAGE_SIZE

    def score_paged(copy: int) -> Iterator[tuple[slice, torch.Tensor]]:
        q = inputs.q[copy].view(-1, together, case.heads, HEAD_DIM), None
        yield slice(None), fp8_fp4_paged_mqa_logits(q, cache, weights, grouped, tables[copy], schedule, width)

    return score_paged


def _rows_a_call(case: IndexerCase) -> int:
    return min(case.tokens, max(VLLM_SCORE_BYTES // (4 * case.keys), 1)) if case.phase == "prefill" else case.tokens


def _suits_peers(case: IndexerCase) -> bool:
    return case.heads in (32, 64) and case.k in (512, 1024, 2048)


def _peer(kernel: str, inputs: IndexerInputs, row_each: bool = False) -> Contender | None:
    from vllm._custom_ops import top_k_per_row_prefill

    case, lengths, out = inputs.case, inputs.lengths, inputs.out
    too_many_rows = kernel == "cooperative_topk" and _rows_a_call(case) > MOST_COOPERATIVE_ROWS
    if not _suits_peers(case) or too_many_rows or (kernel == "per_row" and case.phase == "decode"):
        return None
    score, starts = deep_gemm_scorer(inputs, row_each), torch.zeros_like(lengths)
    workspace = torch.zeros(1 << 20, dtype=torch.uint8, device=out.device)

    def call(copy: int) -> Outputs:
        for rows, scores in score(copy):
            if kernel == "per_row":
                top_k_per_row_prefill(
                    scores, starts[rows], lengths[rows], out[rows], len(scores), scores.stride(0), 1, case.k
                )
            else:
                getattr(torch.ops._C, kernel)(scores, lengths[rows], out[rows], workspace, case.k, case.keys)
        return (out,)

    return Contender(call, slack=ANY_TIES)


def row_each(inputs: IndexerInputs) -> Contender | None:
    if inputs.case.phase == "prefill" or inputs.case.seqlen_q == 1:
        return None
    kernel = "cooperative_topk" if inputs.case.tokens <= MOST_COOPERATIVE_ROWS else "persistent_topk"
    return _peer(kernel, inputs, row_each=True)


def sglang_v2(inputs: IndexerInputs) -> Contender | None:
    topk, deep_gemm = importlib.import_module(SGLANG_TOPK), importlib.import_module("deep_gemm")
    if not _suits_peers(inputs.case):
        return None
    call = (_sglang_prefill if inputs.case.phase == "prefill" else _sglang_decode)(inputs, deep_gemm, topk)
    return Contender(call, slack=ANY_TIES)


def _sglang_prefill(inputs: IndexerInputs, deep_gemm: ModuleType, topk: ModuleType) -> Callable[[int], Outputs]:
    """From gathered keys, and in as many calls as vLLM's."""
    assert inputs.gathered is not None
    (codes, scales), lengths, step = inputs.gathered, inputs.lengths, _rows_a_call(inputs.case)
    starts = torch.zeros_like(lengths)

    def call(copy: int) -> Outputs:
        for first in range(0, inputs.case.tokens, step):
            rows = slice(first, first + step)
            q, keys, weights = inputs.q[copy, rows], (codes[copy], scales[copy]), inputs.weights[rows]
            scores = deep_gemm.fp8_mqa_logits(q, keys, weights, starts[rows], lengths[rows], clean_logits=False)
            topk.topk_transform_ragged_v2(scores, lengths[rows], out_offsets=starts[rows], out_indices=inputs.out[rows])
        return (inputs.out,)

    return call


def _sglang_decode(inputs: IndexerInputs, deep_gemm: ModuleType, topk: ModuleType) -> Callable[[int], Outputs]:
    """Each draft token is a request."""
    lengths, tables = inputs.lengths, inputs.tables.repeat_interleave(inputs.case.seqlen_q, 1)
    cache, grouped, width = inputs.cache[:, :, None], lengths.view(-1, 1), tables.shape[2] * PAGE_SIZE
    schedule = deep_gemm.get_paged_mqa_logits_metadata(grouped, PAGE_SIZE, deep_gemm.get_num_sms())
    plan = topk.plan_topk_v2(lengths)
    torch.cuda.synchronize()  # its kernel reads the plan before waiting for earlier kernels

    def call(copy: int) -> Outputs:
        scores = deep_gemm.fp8_paged_mqa_logits(
            inputs.q[copy, :, None], cache, inputs.weights, grouped, tables[copy], schedule, width, clean_logits=False
        )
        topk.topk_transform_paged_v2(scores, lengths, None, inputs.out, PAGE_SIZE, plan)
        return (inputs.out,)

    return call


def scoring_alone(inputs: IndexerInputs) -> Contender | None:
    if not _suits_peers(inputs.case):
        return None
    score = deep_gemm_scorer(inputs)

    def call(copy: int) -> Outputs:
        last: Outputs = ()
        for _, scores in score(copy):
            last = (scores,)
        return last

    def select(scores: torch.Tensor) -> Outputs:
        return (topk_transform(scores, inputs.lengths[-len(scores) :], inputs.case.k),)

    return Contender(call, select, slack=ANY_TIES)


_VARIED = ("prefill h64 q8192 kv32k k2048", "decode h64 q1 16x70k k2048")

INDEXER = Op(
    "indexer",
    (
        *(f"prefill h64 q8192 kv{context} k2048" for context in ("8k", "32k", "128k")),
        *("prefill h64 q1024 kv128k k2048", "prefill h32 q8192 kv32k k2048", "prefill h32 q1024 kv128k k2048"),
        "prefill h64 q8192 kv128k k512 ratio4",
        *("decode h64 q1 16x70k k2048", "decode h64 q1 128x8k k2048", "decode h32 q1 4x128k k2048"),
        *("decode h64 q1 64x18k k512", "decode h64 q4 16x70k k2048", "decode h32 q4 64x32k k2048"),
        *(f"{name} {distribution}" for name in _VARIED for distribution in DISTRIBUTIONS[1:]),
    ),
    parse_indexer,
    {
        OURS: ours,
        "vllm_per_row": functools.partial(_peer, "per_row"),
        "vllm_persistent": functools.partial(_peer, "persistent_topk"),
        "vllm_cooperative": functools.partial(_peer, "cooperative_topk"),
        "sglang_v2": sglang_v2,
        "row_each": row_each,
        "scoring_alone": scoring_alone,
    },
    yardsticks=("scoring_alone",),
    least_calls=lambda case: LEAST_PREFILL_CALLS if case.phase == "prefill" else LEAST_CALLS,
)
