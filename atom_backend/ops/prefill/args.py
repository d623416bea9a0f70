"""One checked prefill call, as both tiers take it."""

from dataclasses import dataclass

import torch

# `[tokens, heads, qk_dim]`, or the pair (nope, rope) of its first and last columns.
WholeOrParts = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def joined(x: WholeOrParts) -> torch.Tensor:
    """Copies a pair into one tensor."""
    return x if isinstance(x, torch.Tensor) else torch.cat((x[0], x[1].expand(*x[0].shape[:2], -1)), dim=2)


@dataclass(slots=True)
class PrefillCall:
    q: torch.Tensor
    q_rope: torch.Tensor | None  # if there is one, `q` is the nope part; likewise for `k`
    k: torch.Tensor
    k_rope: torch.Tensor | None  # has k's heads, or one for all
    v: torch.Tensor
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    out: torch.Tensor
    out_lse: torch.Tensor | None
    scale: float
    causal: bool
    sink: torch.Tensor | None
    state_out: torch.Tensor  # without a state, `out` stands in and `state_tokens` is 0
    state_lse: torch.Tensor | None
    state_tokens: int

    @property
    def inputs(self) -> tuple[torch.Tensor | None, ...]:
        operands = self.q, self.q_rope, self.k, self.k_rope, self.v
        return *operands, self.cu_seqlens_q, self.cu_seqlens_k, self.sink, self.state_out, self.state_lse

    @property
    def qk_dim(self) -> int:
        return self.q.shape[2] + (0 if self.q_rope is None else self.q_rope.shape[2])

    @property
    def rope_dim(self) -> int:
        """0 if both q and k are whole."""
        return self.qk_dim - min(self.q.shape[2], self.k.shape[2])

    def join_parts(self) -> None:
        if self.q_rope is not None:
            self.q, self.q_rope = joined((self.q, self.q_rope)), None
        if self.k_rope is not None:
            self.k, self.k_rope = joined((self.k, self.k_rope)), None

    @property
    def requests(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1
