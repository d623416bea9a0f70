"""`mla_decode`: checks its arguments, and hands them to a tier of kernels."""

import torch

from atom_backend.ops.decode.args import DecodeCall
from atom_backend.ops.decode.hopper import launch as hopper
from atom_backend.ops.decode.plan import DecodePlan
from atom_backend.ops.decode.portable import launch as portable
from atom_backend.runtime import checks
from atom_backend.runtime.devices import Processor, Tier, announce_tier, hopper_tier_allowed, processor_of
from atom_backend.runtime.launch_cache import describe
from atom_backend.runtime.tracing import untraced

_PLAN_SETTINGS = (
    *("heads", "kv_lora_rank", "kv_dtype", "device"),
    *("num_splits", "batch_invariant", "max_requests", "max_seqlen_q"),
)


@untraced
def mla_decode(
    q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    scale: float,
    kv_lora_rank: int = 512,
    cu_seqlens_q: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    table_rows: torch.Tensor | None = None,
    causal: bool = True,
    sink: torch.Tensor | None = None,
    q_scale: float | torch.Tensor | None = None,
    kv_scale: float | torch.Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    fp8_arithmetic: bool = False,
    plan: DecodePlan | None = None,
    out: torch.Tensor | None = None,
    out_lse: torch.Tensor | None = None,
    return_lse: bool = True,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Absorbed MLA attention over a paged cache, whose rows are the keys and, in their latent part, the values.

    Args:
        q: `[tokens, heads, width]`, or its latent and rope parts as a pair.
        kv_cache: `[pages, page_size, width]`, in q's dtype or fp8; `width` is `kv_lora_rank` plus the rope's.
        block_table: int32 `[rows, pages]`. Request r uses row `table_rows[r]`, by default row r.
        seq_lens: int32 `[requests]`, the keys of each request, its new tokens included.
        cu_seqlens_q: int32 `[requests + 1]`, offsets into q. Without it the requests share the tokens equally.
        max_seqlen_q: a bound on the query tokens of one request, which sizes the kernel's tile when there is no plan.
        causal: whether a request's new tokens are hidden from the ones before them.
        sink: `[heads]`, an unscaled logit that joins each softmax and has no value.
        q_scale, kv_scale: what the stored numbers are multiplied by; each a number or one float32 on the device.
        num_splits: forces each request's keys into this many splits, as far as it has tiles of 64.
        batch_invariant: makes a token's bits depend only on its query and the keys that it sees. A plan that was built
            with this setting has that effect by itself; without a plan, the tile follows from the heads alone.
        fp8_arithmetic: lets Hopper multiply an fp8 q in fp8, keeping about 14 bits of each logit. Without it, an fp8 q
            takes the portable kernel.
        plan: an updated `DecodePlan`. Without one, the call plans and allocates for itself.

    Returns:
        `out`, `[tokens, heads, kv_lora_rank]` in q's dtype (bfloat16 by default for an fp8 q), and the float32 natural
        log-sum-exp `[tokens, heads]`, or None without `return_lse`. A row that sees no key gives (0, -inf).
    """
    q_parts = q if isinstance(q, tuple) and len(q) == 2 else (q, None)
    modes = (causal, batch_invariant, fp8_arithmetic, return_lse, q_parts is q)
    settings = (scale, kv_lora_rank, max_seqlen_q, num_splits, *modes)
    tensors = (kv_cache, block_table, table_rows, seq_lens, cu_seqlens_q, sink, q_scale, kv_scale, out, out_lse)
    signature = describe((*q_parts, *tensors), settings)
    if isinstance(plan, DecodePlan) and (repeated := plan.state.launch_cache.repeat(signature, out, out_lse)):
        return repeated

    kv_cache = checks.check_tensor("kv_cache", kv_cache, ["pages", "page_size", "width"], checks.CACHE_DTYPES)
    device = kv_cache.device
    checks.check_count("kv_cache's page size", kv_cache.shape[1], 1)
    q_latent, q_rope = _check_query(q, kv_cache, kv_lora_rank)
    tokens, heads, _ = q_latent.shape
    requests = checks.check_index_vector("seq_lens", seq_lens, "requests", device).shape[0]
    checks.check_table(block_table, table_rows, requests, device)
    seqlen_q = _check_query_lengths(cu_seqlens_q, max_seqlen_q, tokens, requests, device)
    q_factor, q_scale = checks.check_scale("q_scale", q_scale, device)
    kv_factor, kv_scale = checks.check_scale("kv_scale", kv_scale, device)
    out_dtypes = (torch.bfloat16, torch.float16) if q_latent.dtype in checks.FP8_DTYPES else (q_latent.dtype,)
    call = DecodeCall(
        q_latent=q_latent,
        q_rope=q_rope,
        kv_cache=kv_cache,
        block_table=block_table,
        table_rows=table_rows,
        seq_lens=seq_lens,
        cu_seqlens_q=cu_seqlens_q,
        seqlen_q=seqlen_q,
        causal=bool(causal),
        sink=checks.check_sink(sink, heads, device),
        logit_scale=checks.check_finite("scale", scale) * q_factor * kv_factor,
        value_scale=kv_factor,
        q_scale=q_scale,
        kv_scale=kv_scale,
        out=checks.check_output("out", out, q_latent.shape, out_dtypes, device),
        lse=checks.check_lse_output(out_lse, return_lse, tokens, heads, device),
    )
    if plan is None:
        plan = _plan_for(call, max_seqlen_q, num_splits, bool(batch_invariant))
    else:
        _check_plan(plan, call, max_seqlen_q, num_splits, bool(batch_invariant))

    processor = processor_of(device)
    tier = tier_for(
        processor, q_latent.dtype, kv_cache.dtype, kv_lora_rank, q_rope.shape[2], fp8_arithmetic, call.is_aligned()
    )
    announce_tier("mla_decode", tier, processor.name)
    if tier == "Hopper":
        plan.state.launch_cache.launch(signature, hopper.Launch(call, plan.state), call.inputs, call.out, call.lse)
    else:
        portable.launch(call, plan.state)
    return call.out, call.lse


def tier_for(
    processor: Processor,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    kv_lora_rank: int,
    rope_dim: int,
    fp8_arithmetic: bool = False,
    aligned: bool = True,
) -> Tier:
    """The tier that serves such calls. `dtype` is q's, and `aligned` rows are contiguous and start on 16 bytes."""
    if dtype in checks.FP8_DTYPES and fp8_arithmetic:
        dtype = torch.bfloat16  # as the output is
    is_built = hopper.has_variant(dtype, kv_dtype, kv_lora_rank, rope_dim)
    return "Hopper" if hopper_tier_allowed(processor) and is_built and aligned else "portable"


def _check_query(q: object, kv_cache: torch.Tensor, kv_lora_rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    width, device = kv_cache.shape[2], kv_cache.device
    latent = checks.check_kv_lora_rank(kv_lora_rank)
    rope = checks.check_choice(f"kv_cache's width of {width} less kv_lora_rank", width - latent, checks.ROPE_WIDTHS)
    fp8_cache = kv_cache.dtype in checks.FP8_DTYPES
    dtypes = (torch.bfloat16, torch.float16, kv_cache.dtype) if fp8_cache else (kv_cache.dtype,)
    return checks.check_absorbed_query(q, latent, rope, dtypes, device)


def _check_query_lengths(
    cu_seqlens_q: object, max_seqlen_q: object, tokens: int, requests: int, device: torch.device
) -> int:
    """The query tokens of every request, or -1 if the offsets give them."""
    seqlen_q = -1
    if cu_seqlens_q is None:
        seqlen_q = tokens // max(requests, 1)
        if seqlen_q * requests != tokens:
            raise ValueError(
                f"q has {tokens} tokens, which {requests} requests cannot share equally; pass cu_seqlens_q"
            )
    else:
        checks.check_index_vector("cu_seqlens_q", cu_seqlens_q, requests + 1, device)
    if max_seqlen_q is not None:
        checks.check_count("max_seqlen_q", max_seqlen_q, max(seqlen_q, 0))
    return seqlen_q


def _plan_for(call: DecodeCall, max_seqlen_q: int | None, num_splits: int | None, batch_invariant: bool) -> DecodePlan:
    tokens, heads, kv_lora_rank = call.q_latent.shape
    ragged = call.cu_seqlens_q is not None
    longest = max(min(max_seqlen_q or tokens, tokens) if ragged else call.seqlen_q, 1)
    plan = DecodePlan(
        max_requests=max(call.requests, 1),
        heads=heads,
        device=call.out.device,
        max_seqlen_q=1 if batch_invariant else longest,  # which sizes the tile
        max_tokens=tokens,
        kv_lora_rank=kv_lora_rank,
        kv_dtype=call.kv_cache.dtype,
        num_splits=num_splits,
        batch_invariant=batch_invariant,
    )
    plan.state.max_seqlen_q = longest
    plan.update(call.seq_lens, cu_seqlens_q=call.cu_seqlens_q)
    return plan


def _check_plan(
    plan: object, call: DecodeCall, max_seqlen_q: int | None, num_splits: int | None, batch_invariant: bool
) -> None:
    if not isinstance(plan, DecodePlan):
        raise TypeError(f"plan must be a DecodePlan, not {type(plan).__name__}")
    state, (_, heads, kv_lora_rank) = plan.state, call.q_latent.shape
    planned = (
        *(state.heads, state.kv_lora_rank, state.kv_dtype, state.device),
        *(state.num_splits, state.batch_invariant, state.max_requests, state.max_seqlen_q),
    )
    needed = (
        *(heads, kv_lora_rank, call.kv_cache.dtype, call.out.device),
        state.num_splits if num_splits is None else num_splits,
        batch_invariant or state.batch_invariant,
        max(call.requests, state.max_requests),
        max(max_seqlen_q or 0, call.seqlen_q, state.max_seqlen_q),
    )
    if planned != needed:
        name, has, needs = next(
            each for each in zip(_PLAN_SETTINGS, planned, needed, strict=True) if each[1] != each[2]
        )
        raise ValueError(f"plan was built with {name}={has}, but this call needs {needs}")
    if not state.has_schedule:
        raise ValueError("plan has no schedule yet; call plan.update(seq_lens) first")
