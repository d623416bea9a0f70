"""The benchmarks of `sparse_mla`, and their contenders."""

import functools
import importlib
from collections.abc import Callable

import torch

import atom_backend
from atom_backend.tools.bench.inputs import offsets
from atom_backend.tools.bench.op import OURS, Contender, Op, Outputs
from atom_backend.tools.bench.sparse_cases import KV_LORA_RANK, PAGE_SIZE, SCALE, SparseInputs, parse_sparse

# Slacks for V3.2's scales. A scaled key may be rounded to bfloat16, and FlashMLA rounds the scale as well.
ROUNDED_KEYS, ROUNDED_SCALES = 8, 16


def slack_for(inputs: SparseInputs, for_v32: float) -> float:
    return for_v32 if inputs.case.kv_format == "deepseek_v32" else 1


def ours(inputs: SparseInputs) -> Contender:
    case = inputs.case

    def call(copy: int) -> Outputs:
        out, lse = atom_backend.sparse_mla(**inputs.arguments(copy), prefill=case.is_prefill, sliding=case.sliding)
        assert lse is not None
        return out, lse

    return Contender(call, slack=slack_for(inputs, ROUNDED_KEYS))


def _padded(by_head: torch.Tensor, dim: int, supported: tuple[int, ...]) -> torch.Tensor:
    """With the next supported number of heads, as the engines pad them."""
    heads = by_head.shape[dim]
    wanted = min((count for count in supported if count >= heads), default=heads)
    return by_head.index_select(dim, torch.arange(wanted, device=by_head.device) % heads)


def flashmla_packed(inputs: SparseInputs) -> Contender | None:
    """FlashMLA's decode kernel, which reads the packed caches."""
    case, sink = inputs.case, inputs.sink
    if not case.packed:
        return None
    from vllm.v1.attention.ops import flashmla as kernels

    q, cache = _padded(inputs.q, 1, (64, 128))[:, None], inputs.cache.unsqueeze(2)
    indices = [each.unsqueeze(2) for each in inputs.indices]
    schedule, _ = kernels.get_mla_metadata()  # filled by the first call, which precedes the capture
    attend = functools.partial(kernels.flash_mla_with_kvcache, q, cache, None, None, KV_LORA_RANK, schedule)
    attend = functools.partial(attend, softmax_scale=SCALE, is_fp8_kvcache=True)

    def arrange(out: torch.Tensor, lse: torch.Tensor) -> Outputs:
        lse = lse[:, : case.heads, 0]
        return out[:, 0, : case.heads], lse if sink is None else torch.logaddexp(lse, sink)

    if sink is None:
        return Contender(
            lambda copy: attend(indices=indices[0][copy]), arrange, slack=slack_for(inputs, ROUNDED_SCALES)
        )
    attend = functools.partial(attend, attn_sink=_padded(sink, 0, (64, 128)), extra_k_cache=cache)
    attend = functools.partial(attend, topk_length=inputs.lengths[0], extra_topk_length=inputs.lengths[1])
    return Contender(lambda copy: attend(indices=indices[0][copy], extra_indices_in_kvcache=indices[1][copy]), arrange)


def dequantisation(inputs: SparseInputs, keys: torch.Tensor) -> Callable[[], object]:
    """What vLLM runs before a prefill, to fill `keys` from a packed cache."""
    cache = inputs.cache
    table = torch.arange(len(cache), dtype=torch.int32, device=cache.device)[None]
    if inputs.case.model == "v4":
        from vllm.models.deepseek_v4.common.ops.cache_utils import dequantize_and_gather_k_cache
        from vllm.utils.import_utils import has_cutedsl

        if not has_cutedsl():
            raise ImportError("without the CuTe DSL, which vLLM installs, it would dequantise with a far slower kernel")
        length = table.new_full((1,), len(keys))
        return functools.partial(dequantize_and_gather_k_cache, keys[None], cache, length, None, table, PAGE_SIZE, 0)
    from vllm._custom_ops import cp_gather_and_upconvert_fp8_kv_cache

    return functools.partial(cp_gather_and_upconvert_fp8_kv_cache, cache, keys, table, table.new_zeros(1), 1)


def flashmla_bf16(inputs: SparseInputs) -> Contender | None:
    """FlashMLA's prefill kernel. The time of dequantising a packed cache for it counts."""
    case = inputs.case
    if case.packed and not case.is_prefill:
        return None
    from vllm.v1.attention.ops.flashmla import flash_mla_sparse_fwd

    q, indices = _padded(inputs.q, 1, (8, 16, 32, 64, 128)), inputs.indices[0].unsqueeze(2)
    keys = q.new_empty(case.slots, case.width) if case.packed else inputs.cache.flatten(0, 1)
    dequantise = dequantisation(inputs, keys) if case.packed else lambda: None

    def call(copy: int) -> Outputs:
        dequantise()
        out, _, lse = flash_mla_sparse_fwd(q, keys[:, None], indices[copy], SCALE)
        return out[:, : case.heads], lse[:, : case.heads]

    return Contender(call, slack=slack_for(inputs, ROUNDED_KEYS))


def fa3(inputs: SparseInputs) -> Contender | None:
    """The picks serve as a table of one-token pages."""
    case, q = inputs.case, inputs.q
    if case.packed or case.is_prefill or case.model == "v4":
        return None
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    rows = inputs.cache.view(-1, 1, 1, case.width)
    attend = functools.partial(
        flash_attn_varlen_func,
        q=q[..., KV_LORA_RANK:],
        k=rows[..., KV_LORA_RANK:],
        q_v=q[..., :KV_LORA_RANK],
        v=rows[..., :KV_LORA_RANK],
        cu_seqlens_q=offsets(case.tokens, 1, q.device),
        max_seqlen_q=1,
        max_seqlen_k=case.k,
        seqused_k=inputs.lengths[0],
        softmax_scale=SCALE,
        causal=True,
        return_softmax_lse=True,
        fa_version=3,
    )
    return Contender(lambda copy: attend(block_table=inputs.indices[0][copy]), lambda out, lse: (out, lse.T))


def sglang_h16(inputs: SparseInputs) -> Contender | None:
    """SGLang's kernel for V4's prefill at 16 heads. It gives no LSE."""
    case, indices = inputs.case, inputs.indices[0]
    if (case.model, case.packed, case.heads, case.k % 128) != ("v4", False, 16, 0):
        return None
    kernels = importlib.import_module("sglang.kernels.ops.attention.dsv4.cute_sparse_mla_h16")
    keys, no_sink = inputs.cache.flatten(0, 1), torch.full((16,), -torch.inf, device=indices.device)
    return Contender(
        lambda copy: (
            kernels.cute_sparse_mla_h16_fwd(inputs.q, keys, indices[copy], inputs.lengths[0], no_sink, SCALE),
        )
    )


_CONTENDERS: dict[str, Callable[[SparseInputs], Contender | None]] = {
    OURS: ours,
    "flashmla_packed": flashmla_packed,
    "flashmla_bf16": flashmla_bf16,
    "fa3": fa3,
    "sglang_h16": sglang_h16,
}
_HEADS, _PICKS = (8, 16, 64, 128), {"v4": 640, "v3.2": 2048}

SPARSE_DECODE = Op(
    "sparse_decode",
    tuple(
        f"{model} {cache} h{heads} b{tokens} k{_PICKS[model]}"
        for model, cache in (("v4", "fp8"), ("v3.2", "fp8"), ("v3.2", "bf16"))
        for heads in _HEADS
        for tokens in (4, 32, 256)
    ),
    parse_sparse,
    _CONTENDERS,
)
SPARSE_PREFILL = Op(
    "sparse_prefill",
    tuple(
        f"{model} {cache} h{heads} q4096 kv32k k{k}"
        for cache in ("bf16", "fp8")
        for model, k in _PICKS.items()
        for heads in _HEADS
    ),
    parse_sparse,
    _CONTENDERS,
)
