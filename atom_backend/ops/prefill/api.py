"""`mla_prefill`: checks its arguments and launches a kernel."""

import torch

from atom_backend.ops.prefill.args import PrefillCall, WholeOrParts
from atom_backend.ops.prefill.hopper.launch import ROPE_DIM, Launch, has_variant
from atom_backend.ops.prefill.portable.kernel import prefill_portable
from atom_backend.runtime import checks
from atom_backend.runtime.devices import Processor, Tier, announce_tier, hopper_tier_allowed, processor_of
from atom_backend.runtime.launch_cache import LaunchCache, describe
from atom_backend.runtime.strides import are_aligned
from atom_backend.runtime.tracing import untraced

_launch_cache = LaunchCache()


@untraced
def mla_prefill(
    q: WholeOrParts,
    k: WholeOrParts,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    *,
    scale: float,
    causal: bool = True,
    max_seqlen_q: int | None = None,
    sink: torch.Tensor | None = None,
    state: tuple[torch.Tensor, torch.Tensor] | None = None,
    state_tokens: int | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    out_lse: torch.Tensor | None = None,
    return_lse: bool = True,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attention in the expanded form, over packed requests.

    A row that sees no key gives (0, -inf), or (0, sink); so does a row that belongs to no request.

    Args:
        q: `[tokens, heads, qk_dim]`. Head sizes go up to 256, and q, k, v and the outputs may have any strides.
        k, v: `[keys, kv_heads, qk_dim]` and `[keys, kv_heads, v_dim]`, where `kv_heads` divides `heads`.
            q and k may each be the pair (nope, rope) of their first and last columns. k's rope part may have one head,
            which all share.
        cu_seqlens_q, cu_seqlens_k: int32 `[requests + 1]`, where each request's rows start. A negative length is 0.
        scale: The positive factor on `q . k`.
        causal: Whether to mask. The mask is aligned at the end: a request's last query sees its last key.
        max_seqlen_q: The longest query, if known. The result never depends on it.
        sink: `[heads]` logits that join each softmax's denominator. Of calls that are merged, exactly one takes it.
        state: `(out, lse)` of the same queries over other keys, to be merged into the result.
        state_tokens: How many of the first rows have a state; all by default. Its other rows are not read.
        batch_invariant: Make a request's bits independent of the other requests, by never splitting its keys.
        out, out_lse: Where to write. They may be the state's tensors, but must not overlap inputs in any other way.
        return_lse: False skips the LSE's write.

    Returns:
        `(out, lse)`: `[tokens, heads, v_dim]` and float32 `[tokens, heads]`, natural log, or None for the second.
    """
    q_parts, k_parts, state_parts = _as_pair(q), _as_pair(k), _as_pair(state)
    pairs = q_parts is q, k_parts is k, state_parts is state
    settings = (scale, causal, max_seqlen_q, state_tokens, batch_invariant, return_lse, *pairs)
    arguments = (*q_parts, *k_parts, v, cu_seqlens_q, cu_seqlens_k, sink, *state_parts, out, out_lse)
    signature = describe(arguments, settings)
    if repeated := _launch_cache.repeat(signature, out, out_lse):
        return repeated

    q, q_rope, k, k_rope = _check_operands(q, k, v)
    (tokens, heads, _), device = q.shape, q.device
    out_shape = (tokens, heads, v.shape[2])
    checks.check_offsets(cu_seqlens_q, cu_seqlens_k, device)
    scale = checks.check_softmax_scale(scale)
    if max_seqlen_q is not None:
        checks.check_count("max_seqlen_q", max_seqlen_q, 0)
    float_sink = checks.check_sink(sink, heads, device)
    out = checks.check_output("out", out, out_shape, (q.dtype,), device)
    lse = checks.check_lse_output(out_lse, return_lse, tokens, heads, device)
    earlier = _check_state(state, state_tokens, out, lse)

    operands = q, q_rope, k, k_rope, v
    call = PrefillCall(*operands, cu_seqlens_q, cu_seqlens_k, out, lse, scale, bool(causal), float_sink, *earlier)
    processor = processor_of(device)
    aligned = are_aligned(*(each for each in operands if each is not None), out, call.state_out)
    tier = tier_for(processor, q.dtype, call.qk_dim, v.shape[2], aligned)
    announce_tier("mla_prefill", tier, processor.name)
    if tier == "Hopper":
        if call.rope_dim != ROPE_DIM:  # a copy costs less than the portable kernel would
            call.join_parts()
        launch = Launch(call, processor, batch_invariant=batch_invariant)
        _launch_cache.launch(signature, launch, call.inputs, out, lse)
    else:
        prefill_portable(call)
    return out, lse


def tier_for(processor: Processor, dtype: torch.dtype, qk_dim: int, v_dim: int, aligned: bool = True) -> Tier:
    """The tier that serves such calls. `aligned` rows are contiguous and start on 16 bytes."""
    return "Hopper" if hopper_tier_allowed(processor) and has_variant(dtype, qk_dim, v_dim) and aligned else "portable"


def _as_pair(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) and len(value) == 2 else (value, None)


def _check_operands(
    q: WholeOrParts, k: WholeOrParts, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor | None]:
    """The parts of q and k, as `PrefillCall` holds them."""
    (q, q_rope), (k, k_rope) = _check_parts("q", q, "tokens", "heads"), _check_parts("k", k, "keys", "kv_heads")
    q_rope_dim, k_rope_dim = (0 if rope is None else rope.shape[2] for rope in (q_rope, k_rope))
    if q_rope_dim and k_rope_dim and q_rope_dim != k_rope_dim:
        raise ValueError(f"k[1] has {k_rope_dim} columns; expected {q_rope_dim}, like q[1]")
    checks.check_qkv(q, k, v, q_rope_dim, k_rope_dim)
    return q, q_rope, k, k_rope


def _check_parts(name: str, value: WholeOrParts, rows: str, heads: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    if not isinstance(value, tuple | list):
        return value, None
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} parts; expected one tensor or the pair (nope, rope)")
    nope = checks.check_tensor(f"{name}[0]", value[0], (rows, heads, "nope_dim"), checks.ACTIVATION_DTYPES)
    checks.check_count(f"{name}[0]'s head size", nope.shape[2], 1, checks.MAX_QKV_DIM)
    is_shared = name == "k" and getattr(value[1], "shape", ())[1:2] == (1,)
    shape = len(nope), 1 if is_shared else nope.shape[1], "rope_dim"
    rope = checks.check_tensor(f"{name}[1]", value[1], shape, (nope.dtype,), nope.device)
    return nope, rope if rope.shape[2] else None


def _check_state(
    state: object, state_tokens: int | None, out: torch.Tensor, lse: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None, int]:
    """The state's output, LSE and row count, as `PrefillCall` holds them."""
    if state is None:
        if state_tokens is not None:
            raise ValueError(f"state_tokens is {state_tokens}, but there is no state; pass both or neither")
        return out, None, 0
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(f"state must be the pair (out, lse), not {type(state).__name__}")
    state_out = checks.check_tensor("state[0]", state[0], out.shape, (out.dtype,), out.device)
    state_lse = checks.check_tensor("state[1]", state[1], out.shape[:2], (torch.float32,), out.device)
    checks.check_in_place("out", out, state=state_out)
    checks.check_in_place("out_lse", lse, state=state_lse)
    tokens = out.shape[0]
    rows = tokens if state_tokens is None else checks.check_count("state_tokens", state_tokens, 0, tokens)
    return state_out, state_lse, rows
