"""The benchmarks of `mla_decode`, and their contenders."""

import functools
import math
from collections.abc import Callable

import torch
import triton

import atom_backend
from atom_backend.runtime.devices import processor_of
from atom_backend.tools.bench.compare import Fp8Slack
from atom_backend.tools.bench.decode_cases import KV_LORA_RANK, ROPE_DIM, SCALE, DecodeInputs, parse_decode
from atom_backend.tools.bench.inputs import offsets
from atom_backend.tools.bench.op import OURS, Contender, Op, Outputs
from atom_backend.tools.bench.prefix_cases import parse_shared_prefix

# A server sizes its block table and its plan for its limits, whatever the batch at hand.
SERVER_CONTEXT, SERVER_REQUESTS, SERVER_STEP_TOKENS = 160 * 1024, 256, 8192


def ours(
    inputs: DecodeInputs,
    batch_invariant: bool = False,
    max_seqlen_q: int = 1,
    fp8_q: bool = False,
    share_prefixes: bool = True,
) -> Contender:
    """As a server runs it: captured before the lengths are known, then planned and replayed at the real ones."""
    case, device = inputs.case, inputs.q.device
    spare_columns = max(0, math.ceil(SERVER_CONTEXT / case.page_size) - inputs.tables.shape[-1])
    tables = torch.nn.functional.pad(inputs.tables, (0, spare_columns))
    seq_lens = torch.full_like(inputs.seq_lens, case.seqlen_q)
    kv_scale = torch.ones(1, device=device) if case.kv_format == "fp8" else None
    q, slack = (inputs.q.to(inputs.cache.dtype), Fp8Slack(8)) if fp8_q else (inputs.q, 1)
    plan = atom_backend.DecodePlan(
        max_requests=max(len(seq_lens), SERVER_REQUESTS),
        heads=case.heads,
        device=device,
        max_seqlen_q=max(case.seqlen_q, max_seqlen_q),
        kv_dtype=inputs.cache.dtype,
        batch_invariant=batch_invariant,
        share_prefixes=share_prefixes,
    )
    # The copies share pages alike, so one's table plans for all.
    update = functools.partial(plan.update, seqlen_q=case.seqlen_q, block_table=tables[0], page_size=case.page_size)
    update(seq_lens)

    def call(copy: int) -> Outputs:
        out, lse = atom_backend.mla_decode(
            q, inputs.cache, tables[copy], seq_lens, scale=SCALE, kv_scale=kv_scale, fp8_arithmetic=fp8_q, plan=plan
        )
        assert lse is not None
        return out, lse

    return Contender(
        call, after_capture=lambda: update(seq_lens.copy_(inputs.seq_lens)), plan=lambda: update(seq_lens), slack=slack
    )


def flashmla(inputs: DecodeInputs) -> Contender | None:
    case, seq_lens = inputs.case, inputs.seq_lens
    if case.page_size != 64:
        return None
    from vllm.v1.attention.ops import flashmla as kernels

    q, cache = inputs.q.unflatten(0, (-1, case.seqlen_q)), inputs.cache.unsqueeze(2)

    def arrange(out: torch.Tensor, lse: torch.Tensor) -> Outputs:
        return out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)

    if case.kv_format != "fp8":
        schedule, _ = kernels.get_mla_metadata()  # filled by the first call, which precedes the capture
        attend = functools.partial(kernels.flash_mla_with_kvcache, softmax_scale=SCALE, causal=True)
        return Contender(lambda copy: attend(q, cache, inputs.tables[copy], seq_lens, KV_LORA_RANK, schedule), arrange)

    q, one = q.to(cache.dtype), torch.ones(1, device=q.device)
    schedule = kernels.get_mla_metadata_dense_fp8(seq_lens, case.seqlen_q * case.heads, 1)
    attend = functools.partial(
        kernels.flash_mla_with_kvcache_fp8, softmax_scale=SCALE, causal=True, descale_q=one, descale_k=one
    )
    return Contender(
        lambda copy: attend(q, cache, inputs.tables[copy], seq_lens, KV_LORA_RANK, *schedule),
        arrange,
        slack=16,  # it rounds the softmax weights to e4m3, which has four bits fewer than bfloat16
    )


def fa3(inputs: DecodeInputs, num_splits: int) -> Contender | None:
    case, q, cache = inputs.case, inputs.q, inputs.cache.unsqueeze(2)
    if case.kv_format == "fp8":
        return None
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    requests = len(case.lengths)
    batch = {
        "cu_seqlens_q": offsets(requests, case.seqlen_q, q.device),
        "max_seqlen_q": case.seqlen_q,
        "max_seqlen_k": max(case.lengths),
        "causal": True,
        "num_splits": num_splits,
    }
    schedule = get_scheduler_metadata(
        batch_size=requests,
        num_heads_q=case.heads,
        num_heads_kv=1,
        headdim=ROPE_DIM,
        headdim_v=KV_LORA_RANK,
        cache_seqlens=inputs.seq_lens,
        qkv_dtype=q.dtype,
        page_size=case.page_size,
        **batch,
    )
    attend = functools.partial(
        flash_attn_varlen_func,
        q=q[..., KV_LORA_RANK:],
        k=cache[..., KV_LORA_RANK:],
        q_v=q[..., :KV_LORA_RANK],
        v=cache[..., :KV_LORA_RANK],
        seqused_k=inputs.seq_lens,
        softmax_scale=SCALE,
        scheduler_metadata=schedule,
        return_softmax_lse=True,
        fa_version=3,
        **batch,
    )
    return Contender(lambda copy: attend(block_table=inputs.tables[copy]), lambda out, lse: (out, lse.T))


def triton_mla(inputs: DecodeInputs) -> Contender | None:
    case, q, cache = inputs.case, inputs.q, inputs.cache.unsqueeze(2)
    if case.seqlen_q != 1:
        return None
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    # vLLM's own rule; the module that holds it takes seconds to import.
    splits = min(triton.next_power_of_2(max(1, max(case.lengths) // 512)), 2 * processor_of(q.device).sm_count)
    out, lse = q.new_empty(len(q), case.heads, KV_LORA_RANK), torch.empty(len(q), case.heads, device=q.device)
    partials, one = lse.new_empty(*lse.shape, splits, KV_LORA_RANK + 1), lse.new_ones(1)
    attend = functools.partial(decode_attention_fwd, q, cache, cache[..., :KV_LORA_RANK], out, lse, is_mla=True)

    def call(copy: int) -> Outputs:
        attend(inputs.tables[copy], inputs.seq_lens, partials, splits, SCALE, case.page_size, k_scale=one, v_scale=one)
        return out, lse

    return Contender(call)


_CONTENDERS: dict[str, Callable[[DecodeInputs], Contender | None]] = {
    OURS: ours,
    "flashmla": flashmla,
    "fa3_splits32": functools.partial(fa3, num_splits=32),  # vLLM's setting under CUDA graphs
    "fa3_splits0": functools.partial(fa3, num_splits=0),  # FA3's own choice
    "triton_mla": triton_mla,
}
_MODELS = [f"{kv_format} {rows}" for kv_format in ("bf16", "fp8") for rows in ("h16 q1", "h16 q4", "h128 q1")]
_BATCHES = ("1x4k", "1x70k", "8x70k", "32x4k", "128x1k", "128x8k", "128k+63x1k")

DECODE = Op("decode", tuple(f"{model} {batch}" for model in _MODELS for batch in _BATCHES), parse_decode, _CONTENDERS)
PAGE1 = Op(
    "decode_page1",
    tuple(f"bf16 h16 q1 {batch}" for batch in _BATCHES),
    functools.partial(parse_decode, page_size=1),
    _CONTENDERS,
)
FP8_QUERIES = Op(
    "decode_fp8q",
    tuple(name for name in DECODE.standard_cases if name.startswith("fp8")),
    parse_decode,
    {OURS: functools.partial(ours, fp8_q=True), "flashmla": flashmla},
)
_GEOMETRY_BATCHES = ("1x70k", "32x4k", "128k+63x1k")
GEOMETRY = Op(
    "decode_geometry",
    (
        *(f"bf16 h{heads} q1 {batch}" for heads in (8, 12, 20, 32, 96) for batch in _GEOMETRY_BATCHES),
        *(f"bf16 h16 q1 {batch} page{size}" for size in (16, 256) for batch in _GEOMETRY_BATCHES),
    ),
    parse_decode,
    _CONTENDERS,
)
INVARIANT = Op(
    "invariant",
    tuple(f"bf16 h16 q1 {batch}" for batch in _BATCHES),
    parse_decode,
    {
        OURS: functools.partial(ours, batch_invariant=True),
        "normal_mode": ours,
        # In this mode the plugins' steps that hold a prompt take the widest tile.
        "prompt_plan": functools.partial(ours, batch_invariant=True, max_seqlen_q=SERVER_STEP_TOKENS),
    },
    yardsticks=("prompt_plan",),
)
RAGGED = Op(
    "ragged", tuple(f"bf16 h16 q{1 if seed < 10 else 4} seed{seed}" for seed in range(20)), parse_decode, _CONTENDERS
)
EXTEND = Op(
    "extend",
    tuple(f"bf16 h16 {batch}" for batch in ("q8 16x8k", "q64 8x8k", "q512 2x8k", "q2048 1x8k")),
    parse_decode,
    _CONTENDERS,
)
_AGENTS, _TENANTS = "1x64 prefix32768 own1024", "8x16 prefix8192 own2048"
_plain = functools.partial(ours, share_prefixes=False)
SHARED_PREFIX = Op(
    "shared_prefix",
    (
        *(f"bf16 h16 q1 {batch}" for batch in (_AGENTS, _TENANTS, "4x8 prefix65536 own4096")),
        *(f"bf16 h16 q1 {batch}" for batch in ("1x128 prefix4096 own1024", "1x32 prefix16384 own16384")),
        *(f"bf16 h8 q1 {batch}" for batch in (_AGENTS, _TENANTS)),
        *(f"bf16 h{heads} q4 {_AGENTS}" for heads in (16, 8)),
        *(f"{model} q1 {batch}" for model in ("fp8 h16", "fp8 h8", "bf16 h128") for batch in (_AGENTS, _TENANTS)),
    ),
    parse_shared_prefix,
    {**_CONTENDERS, "plain": _plain},
    yardsticks=("plain",),
)
FORESTS = Op(
    "prefix_forests",
    tuple(f"{'fp8' if seed % 4 == 3 else 'bf16'} h{8 if seed % 3 == 2 else 16} q1 forest{seed}" for seed in range(20)),
    parse_shared_prefix,
    {OURS: ours, "plain": _plain},
)
