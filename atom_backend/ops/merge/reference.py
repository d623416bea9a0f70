"""What `merge_states` computes, in plain PyTorch and float64."""

import torch


def merge_reference(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    *,
    tokens_with_context: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    outs = torch.stack([out_a.double(), out_b.double()])  # [side, tokens, heads, dim]
    lses = torch.stack([lse_a.double(), lse_b.double()])
    if tokens_with_context is not None:
        lses[0, tokens_with_context:] = -torch.inf
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -torch.inf)
    parts = lses.softmax(dim=0)[..., None] * outs
    return parts.masked_fill(empty[..., None], 0).sum(dim=0), lses.logsumexp(dim=0)
