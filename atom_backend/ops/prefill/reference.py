"""What `mla_prefill` computes, in plain PyTorch and float64."""

import torch

from atom_backend.kernels.triton_math import LARGEST_SINK
from atom_backend.ops.merge.reference import merge_reference
from atom_backend.ops.prefill.args import WholeOrParts, joined

_SCORES_AT_ONCE = 2**25  # 256 MiB, so that serving shapes can be checked


def prefill_reference(
    q: WholeOrParts,
    k: WholeOrParts,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    *,
    scale: float,
    causal: bool = True,
    sink: torch.Tensor | None = None,
    state: tuple[torch.Tensor, torch.Tensor] | None = None,
    state_tokens: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    q, k = joined(q), joined(k)
    (tokens, heads, _), device = q.shape, q.device
    out = torch.zeros(tokens, heads, v.shape[-1], dtype=torch.float64, device=device)
    lse = torch.full((tokens, heads), -torch.inf, dtype=torch.float64, device=device)
    # Offsets are held inside their tensors, and a query row belongs to the first request that reaches it.
    q_offsets = cu_seqlens_q.clamp(0, tokens).cummax(dim=0).values.tolist()
    k_offsets = cu_seqlens_k.clamp(0, len(k)).tolist()
    for q_start, q_end, k_start, k_end in zip(q_offsets, q_offsets[1:], k_offsets, k_offsets[1:], strict=False):
        if k_end <= k_start:
            continue
        keys, values = (x[k_start:k_end].double().repeat_interleave(heads // k.shape[1], dim=1) for x in (k, v))
        step = max(1, _SCORES_AT_ONCE // (heads * len(keys)))
        for first in range(q_start, q_end, step):
            rows = torch.arange(first, min(first + step, q_end), device=device)
            scores = torch.einsum("qhd,khd->qhk", q[rows].double(), keys) * scale
            if causal:  # the last query sees the last key
                hidden = torch.arange(k_start, k_end, device=device) - k_end > rows[:, None] - q_end
                scores.masked_fill_(hidden[:, None], -torch.inf)
            lse[rows] = scores.logsumexp(dim=-1)
            weights = scores.softmax(dim=-1).masked_fill_(lse[rows, :, None] == -torch.inf, 0)
            out[rows] = torch.einsum("qhk,khd->qhd", weights, values)
    if sink is not None:  # one more key, of value 0
        logits = sink.double().clamp(max=LARGEST_SINK.value).expand(tokens, heads)
        out, lse = merge_reference(torch.zeros_like(out), logits, out, lse)
    if state is not None:
        out, lse = merge_reference(*state, out, lse, tokens_with_context=state_tokens)
    return out, lse
