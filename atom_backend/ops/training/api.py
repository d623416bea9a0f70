"""`sink_attention`: checks its arguments, and puts them in the packed form that the operators take."""

import torch

from atom_backend.ops.training.operators import attend, check_packed
from atom_backend.runtime import checks


def sink_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sink: torch.Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention with gradients for `q`, `k`, `v` and `sink`, which have the same bits on every run.

    Head sizes are multiples of 8, up to 256. A row that sees no key, or belongs to no request, gives 0 and adds nothing
    to any gradient.

    Args:
        q: `[batch, tokens, heads, qk_dim]`, or `[tokens, heads, qk_dim]` with the offsets.
        k, v: Likewise, with `kv_heads` that divide `heads`, and `v_dim` for `v`. Their length may differ from `q`'s.
        sink: `[heads]` logits that join each softmax's denominator, shared by the batch and not scaled.
        scale: The positive factor on `q . k`; `qk_dim ** -0.5` by default.
        causal: Whether to mask. The mask is aligned at the end: a request's last query sees its last key.
        cu_seqlens_q, cu_seqlens_k: int32 `[requests + 1]`, where each packed request's rows start. An offset below an
            earlier one counts as that one.

    Returns:
        A tensor of `q`'s shape and dtype, but for its last size, `v_dim`.
    """
    if cu_seqlens_q is None and cu_seqlens_k is None:
        _check_batched(q, k, v)
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        check_packed(*packed)
        sink, scale = _check_sink_and_scale(q, sink, scale)
        starts_q = _even_offsets(q)
        starts_k = starts_q if k.shape[1] == q.shape[1] else _even_offsets(k)
    elif cu_seqlens_q is not None and cu_seqlens_k is not None:
        packed = q, k, v
        check_packed(*packed)
        checks.check_offsets(cu_seqlens_q, cu_seqlens_k, q.device)
        sink, scale = _check_sink_and_scale(q, sink, scale)
        # No two requests may share a key: one block writes its gradient, for one request.
        starts_q, starts_k = cu_seqlens_q.cummax(0).values, cu_seqlens_k.cummax(0).values
    else:
        missing = "cu_seqlens_q" if cu_seqlens_q is None else "cu_seqlens_k"
        raise ValueError(f"{missing} is None; pass both offsets for packed requests, or neither for a batch")
    out: torch.Tensor = attend(*packed, sink, starts_q, starts_k, scale, bool(causal))[0]
    return out.view(*q.shape[:-1], v.shape[-1])


def _check_batched(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    if isinstance(q, torch.Tensor) and q.dim() == 3:
        raise ValueError(f"q has shape {list(q.shape)}; add a batch dimension, or pass cu_seqlens_q and cu_seqlens_k")
    checks.check_tensor("q", q, ("batch", "tokens", "heads", "qk_dim"), checks.ACTIVATION_DTYPES)
    checks.check_tensor("k", k, (q.shape[0], "keys", "kv_heads", q.shape[3]), (q.dtype,), q.device)
    checks.check_tensor("v", v, (*k.shape[:3], "v_dim"), (q.dtype,), q.device)


def _check_sink_and_scale(q: torch.Tensor, sink: object, scale: object) -> tuple[torch.Tensor | None, float]:
    factor = q.shape[-1] ** -0.5 if scale is None else checks.check_softmax_scale(scale)
    return checks.check_sink(sink, q.shape[-2], q.device), factor


def _even_offsets(batched: torch.Tensor) -> torch.Tensor:
    batch, length = batched.shape[:2]
    if length == 0:
        return batched.new_zeros(batch + 1, dtype=torch.int32)
    return torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=batched.device)
