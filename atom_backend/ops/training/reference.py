"""What `sink_attention` computes, in plain PyTorch and in the inputs' dtype. Autograd gives its gradients."""

import torch

from atom_backend.kernels.triton_math import LARGEST_SINK


def sink_attention_reference(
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
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if cu_seqlens_q is None or cu_seqlens_k is None:
        return _attend(q, k, v, sink, scale, causal)
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    starts_q, starts_k = (offsets.clamp(min=0).cummax(0).values.tolist() for offsets in (cu_seqlens_q, cu_seqlens_k))
    for request in range(len(starts_q) - 1):
        rows, keys = slice(*starts_q[request : request + 2]), slice(*starts_k[request : request + 2])
        out[None, rows] = _attend(q[None, rows], k[None, keys], v[None, keys], sink, scale, causal)
    return out


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sink: torch.Tensor | None, scale: float, causal: bool
) -> torch.Tensor:
    (batch, rows, heads, _), keys, limits = q.shape, k.shape[1], torch.finfo(q.dtype)
    k, v = (tensor.repeat_interleave(heads // k.shape[2], dim=2) for tensor in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    if causal:  # the last query sees the last key
        hidden = torch.ones(rows, keys, dtype=torch.bool, device=q.device).triu(keys - rows + 1)
        scores = scores.masked_fill(hidden, -torch.inf)
    # The sink is one more key, of value 0. It is kept finite, so that it takes all the weight in a row without keys.
    logits = q.new_full((heads,), -torch.inf) if sink is None else sink.to(q.dtype)
    logits = logits.clamp(limits.min, min(limits.max, LARGEST_SINK.value))
    weights = torch.cat([scores, logits[:, None, None].expand(batch, heads, rows, 1)], dim=-1).softmax(dim=-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights[..., :-1], v)
