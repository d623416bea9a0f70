"""Decode context parallelism: each rank holds a share of the keys, and attends it with every rank's heads."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class KeyShare:
    """The ranks take a request's keys in turn, `run` at a time."""

    ranks: int = 1
    rank: int = 0
    run: int = 1

    def count(self, lengths: torch.Tensor) -> torch.Tensor:
        """How many of a request's first `lengths` keys this rank holds."""
        cycle = self.ranks * self.run
        return lengths // cycle * self.run + (lengths % cycle - self.rank * self.run).clamp_(0, self.run)

    def seen_by_tokens(
        self, seq_lens: torch.Tensor, cu_seqlens_q: torch.Tensor, tokens: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each query token's request, and the keys of this rank that it sees. Tokens past the offsets see none.

        A causal mask over the share would be wrong, since a token adds a key on one rank only. So each token is
        attended as a request of its own.
        """
        places, ends = torch.arange(tokens, dtype=torch.int32, device=seq_lens.device), cu_seqlens_q[1:]
        requests = torch.searchsorted(ends, places, right=True, out_int32=True).clamp_(max=len(seq_lens) - 1)
        later = ends[requests] - 1 - places  # the request's tokens after this one
        return requests, self.count((seq_lens[requests] - later).clamp_(min=0)).masked_fill_(later < 0, 0)

    def sinks(self, own: torch.Tensor | None) -> torch.Tensor | None:
        """For the gathered heads. A head's sink joins the softmax only on the rank that owns the head, so once."""
        if own is None or self.ranks == 1:
            return own
        others = self.rank * len(own), (self.ranks - 1 - self.rank) * len(own)
        return torch.nn.functional.pad(own, others, value=-torch.inf)
