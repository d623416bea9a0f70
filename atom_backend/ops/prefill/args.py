"""One checked prefill call, as both tiers take it."""

from dataclasses import dataclass

import torch


@dataclass(slots=True)
class PrefillCall:
    q: torch.Tensor
    k: torch.Tensor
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
        return self.q, self.k, self.v, self.cu_seqlens_q, self.cu_seqlens_k, self.sink, self.state_out, self.state_lse

    @property
    def requests(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1
