"""One checked prefill call, and how its work is dealt to blocks.

Both tiers cut the query rows alike. The offsets divide them into segments: segment 0 lies before the first request,
segment `i + 1` is request `i`, and the last lies after the last request; the two outer ones have no keys. A tile is
`tile_rows` rows of one segment and one head. Segment `s`, which ends at row `end`, owns the slots up to
`end // tile_rows + s` that no earlier segment owns. That is enough for its tiles, and bounds the grid without a look at
the lengths. Its tiles fill those slots backwards, so that under a causal mask the heavy ones start first.
"""

from dataclasses import dataclass

import torch


@dataclass(slots=True)
class Prefill:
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
    def requests(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1

    def slots(self, tile_rows: int) -> int:
        tokens = self.q.shape[0]
        return tokens // tile_rows + self.requests + 2 if tokens else 0

    def heads_per_pass(self, slots: int, sm_count: int) -> int:
        """Blocks go through all slots for this many heads, then for the next ones.

        Few heads at once share their keys in L2. A pass still gets four waves, so that its light tiles fill the gaps.
        """
        heads = self.q.shape[1]
        passes = max(1, heads * slots // (4 * sm_count))
        return -(-heads // passes)


def lse_strides(lse: torch.Tensor | None) -> tuple[int, ...]:
    return (0, 0) if lse is None else lse.stride()
