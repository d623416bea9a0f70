"""`atom-backend check`: one small request through every operation, each step compared with its reference."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.table import Table

import atom_backend
from atom_backend.ops.decode.reference import decode_reference
from atom_backend.ops.decode.tuning.lookup import shipped_tables
from atom_backend.ops.merge.reference import merge_reference
from atom_backend.ops.prefill.reference import prefill_reference
from atom_backend.ops.topk.api import topk_transform
from atom_backend.ops.topk.reference import topk_reference
from atom_backend.runtime.devices import processor_of
from atom_backend.runtime.triton_kernel import INTERPRETED
from atom_backend.tools.accuracy.catalog import select
from atom_backend.tools.bench.compare import Verdict, compare_attention, compare_picks, describe_error
from atom_backend.tools.bench.inputs import RandomPool, offsets
from atom_backend.tools.bench.sparse_cases import SparseCase
from atom_backend.tools.bench.topk_scores import DISTRIBUTIONS
from atom_backend.tools.bench.versions import ENGINES, LIBRARIES, installed_versions

# DeepSeek-V3 on one of eight GPUs.
HEADS, QK_DIM, V_DIM, KV_LORA_RANK, ROPE_DIM = 16, 192, 128, 512, 64
SCALE = QK_DIM**-0.5
# No length is a whole number of tiles or pages.
CONTEXT_CHUNKS, NEW_TOKENS, PAGE_SIZE = (150, 110), 37, 64
CONTEXT_TOKENS = sum(CONTEXT_CHUNKS)
PROMPT_TOKENS = CONTEXT_TOKENS + NEW_TOKENS
INDEXER_SCORES, INDEX_TOPK = 9001, 512

State = tuple[torch.Tensor, torch.Tensor]


@dataclass
class Request:
    """The last chunk of a prompt, and the partial results that one step leaves for the next."""

    pool: RandomPool
    q: torch.Tensor  # [NEW_TOKENS, heads, qk_dim]
    k: torch.Tensor  # [PROMPT_TOKENS, heads, qk_dim]
    v: torch.Tensor  # [PROMPT_TOKENS, heads, v_dim]
    over_new_tokens: State | None = None
    over_context: State | None = None

    def keys(self, start: int, stop: int) -> tuple[torch.Tensor, ...]:
        """The tensor arguments of a prefill over one range of the keys."""
        starts = [offsets(1, length, self.pool.device) for length in (NEW_TOKENS, stop - start)]
        return self.q, self.k[start:stop], self.v[start:stop], *starts


def _state(out: torch.Tensor, lse: torch.Tensor | None) -> State:
    assert lse is not None  # return_lse is on by default
    return out, lse


def _prefill_new_tokens(request: Request) -> Verdict:
    q, k, v, starts_q, starts_k = request.keys(CONTEXT_TOKENS, PROMPT_TOKENS)
    request.over_new_tokens = _state(*atom_backend.mla_prefill(q, k, v, starts_q, starts_k, scale=SCALE))
    return compare_attention(request.over_new_tokens, prefill_reference(q, k, v, starts_q, starts_k, scale=SCALE))


def _prefill_context(request: Request) -> Verdict:
    state, start = None, 0
    for length in CONTEXT_CHUNKS:
        q, k, v, starts_q, starts_k = request.keys(start, start + length)
        state = _state(*atom_backend.mla_prefill(q, k, v, starts_q, starts_k, scale=SCALE, causal=False, state=state))
        start += length
    assert state is not None
    request.over_context = state
    q, k, v, starts_q, starts_k = request.keys(0, CONTEXT_TOKENS)
    return compare_attention(state, prefill_reference(q, k, v, starts_q, starts_k, scale=SCALE, causal=False))


def _merge(request: Request) -> Verdict:
    if request.over_context is None or request.over_new_tokens is None:
        return Verdict(False, "not run: prefill gave nothing to merge")
    sides = (*request.over_context, *request.over_new_tokens)
    return compare_attention(_state(*atom_backend.merge_states(*sides)), merge_reference(*sides))


def _decode(request: Request) -> Verdict:
    pool, length, width = request.pool, PROMPT_TOKENS + 1, KV_LORA_RANK + ROPE_DIM
    pages = -(-length // PAGE_SIZE)
    q = pool.normal(1, HEADS, width, dtype=request.q.dtype)
    cache = pool.normal(pages, PAGE_SIZE, width, dtype=q.dtype)
    table, seq_lens = pool.permutation(pages)[None], torch.tensor([length], dtype=torch.int32, device=pool.device)
    got = _state(*atom_backend.mla_decode(q, cache, table, seq_lens, scale=SCALE))
    return compare_attention(got, decode_reference(q, cache, table, seq_lens, scale=SCALE))


def _topk(request: Request) -> Verdict:
    pool = request.pool
    normal = pool.normal(INDEXER_SCORES, dtype=torch.float32)
    scores = torch.stack([make(normal, INDEX_TOPK) for make in DISTRIBUTIONS.values()])
    lengths = torch.full((len(scores),), INDEXER_SCORES, dtype=torch.int32, device=pool.device)
    table = pool.permutation(-(-INDEXER_SCORES // PAGE_SIZE)).expand(len(scores), -1)
    got = topk_transform(scores, lengths, INDEX_TOPK, page_table=table, page_size=PAGE_SIZE)
    return compare_picks(got, topk_reference(scores, lengths, INDEX_TOPK, page_table=table, page_size=PAGE_SIZE))


def _sparse(request: Request) -> Verdict:
    """DeepSeek V4's call: a window and the indexer's picks from packed caches, with sinks."""
    case = SparseCase("v4", packed=True, heads=HEADS, tokens=2, slots=1000, k=PROMPT_TOKENS, is_prefill=False)
    inputs = case.build(request.pool, copies=1)
    return inputs.judge(_state(*atom_backend.sparse_mla(**inputs.arguments(0))), slack=1)


STEPS: dict[str, Callable[[Request], Verdict]] = {
    "prefill, new tokens": _prefill_new_tokens,
    "prefill, context chunks": _prefill_context,
    "merge": _merge,
    "decode": _decode,
    "top-k": _topk,
    "sparse attention": _sparse,
}


def _print_machine(console: Console, device: torch.device, dtype: torch.dtype) -> None:
    def listed(packages: tuple[str, ...]) -> str:
        return ", ".join(f"{name} {version}" for name, version in installed_versions(packages).items())

    console.print(f"device    {processor_of(device).name}, {str(dtype).removeprefix('torch.')}")
    console.print(f"versions  {listed(LIBRARIES)}")
    tables, cases = shipped_tables(processor_of(device)), select()
    console.print(f"configs   {len(cases)} accuracy cases; tuning tables: {', '.join(path.name for path in tables)}")
    console.print(f"engines   {listed(ENGINES) or 'none found'}\n")


def run_check(console: Console) -> bool:
    """Print the report, and return whether every step matched. A step that raises does not stop the others."""
    device = torch.device("cpu") if INTERPRETED.value else torch.device("cuda", torch.cuda.current_device())
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bfloat16 else torch.float16
    _print_machine(console, device, dtype)

    pool = RandomPool(device)
    shapes = (NEW_TOKENS, QK_DIM), (PROMPT_TOKENS, QK_DIM), (PROMPT_TOKENS, V_DIM)
    q, k, v = (pool.normal(tokens, HEADS, dim, dtype=dtype) for tokens, dim in shapes)
    request = Request(pool, q, k, v)
    table, failed = Table("step", "result", "against the reference", box=None, pad_edge=False), []
    for name, step in STEPS.items():
        try:
            verdict = step(request)
        except Exception as error:
            verdict = Verdict(False, describe_error(error))
        table.add_row(name, "ok" if verdict.passed else "FAILED", verdict.detail, style="" if verdict.passed else "red")
        if not verdict.passed:
            failed.append(name)
    console.print(table)
    console.print(f"\nFailed: {'; '.join(failed)}." if failed else "\nEvery step matches its reference.")
    return not failed
