"""Turns SGLang's description of a step into a planned decode call, once for all layers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from atom_backend import DecodePlan
from atom_backend.serving.plans import DecodePlans


@dataclass
class Step:
    seq_lens: torch.Tensor  # the keys of each request, its new tokens included
    table_rows: torch.Tensor
    longest_query: int
    ragged_offsets: torch.Tensor | None  # None where every request has `longest_query` tokens
    plan: DecodePlan

    def query_offsets(self, tokens: int) -> torch.Tensor | None:
        """None if the requests share `tokens` equally. DP attention may pad a batch after it has been planned."""
        requests = len(self.seq_lens)
        if self.ragged_offsets is not None or tokens == requests * self.longest_query:
            return self.ragged_offsets
        return torch.arange(requests + 1, dtype=torch.int32, device=self.seq_lens.device) * self.longest_query

    @cached_property
    def key_offsets(self) -> torch.Tensor:
        return _offsets(self.seq_lens)


def plan_step(batch: Any, plans: DecodePlans, drafted: int, table: torch.Tensor, page_size: int) -> Step:
    """Reads no length on the host, so a graph can capture it. `drafted` counts the tokens that the lengths omit."""
    mode, offsets, omitted = batch.forward_mode, None, 0
    if mode.is_decode():
        longest, omitted = 1, drafted
    elif mode.is_target_verify():
        longest = omitted = batch.spec_info.draft_token_num
    elif mode.is_draft_extend_v2():
        longest = batch.extend_seq_lens_cpu[0]
    else:
        longest, offsets = max(batch.extend_seq_lens_cpu, default=1), _offsets(batch.extend_seq_lens)

    seq_lens = torch.add(batch.seq_lens, omitted, out=torch.empty_like(batch.seq_lens, dtype=torch.int32))
    plan = plans.for_query_len(longest)
    table_rows = batch.req_pool_indices.to(torch.int32)
    plan.update(
        seq_lens,
        cu_seqlens_q=offsets,
        seqlen_q=longest if offsets is None else None,
        block_table=table,
        page_size=page_size,
        table_rows=table_rows,
    )
    return Step(seq_lens, table_rows, longest, offsets, plan)


def _offsets(lengths: torch.Tensor) -> torch.Tensor:
    offsets = lengths.new_zeros(len(lengths) + 1, dtype=torch.int32)
    torch.cumsum(lengths, 0, dtype=torch.int32, out=offsets[1:])
    return offsets
