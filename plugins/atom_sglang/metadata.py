"""Turns SGLang's description of a step into a planned decode call, once for all layers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from atom_backend import DecodePlan
from atom_backend.serving.context_parallel import KeyShare
from atom_backend.serving.plans import DecodePlans


@dataclass
class Step:
    seq_lens: torch.Tensor  # the keys of each request, its new tokens included
    table: torch.Tensor
    table_rows: torch.Tensor | None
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
    return _planned(plans, page_size, seq_lens, table, batch.req_pool_indices.to(torch.int32), longest, offsets)


def plan_prompt_pieces(batch: Any, plans: DecodePlans, table: torch.Tensor, page_size: int) -> Step:
    """Prefill context parallelism. This rank has an early piece of each prompt, and then a late piece of each."""
    pieces, rows = batch.attn_cp_metadata, batch.req_pool_indices.to(torch.int32).repeat(2)
    queries = pieces.max_seqlen_q_combined, pieces.cu_seqlens_q_combined_tensor
    return _planned(plans, page_size, pieces.kv_len_combined_tensor, table, rows, *queries)


def plan_key_share(batch: Any, plans: DecodePlans, share: KeyShare, slots: torch.Tensor, page_size: int) -> Step:
    """A decode step with decode context parallelism. SGLang numbers `slots` over all ranks, which take them in turn."""
    table = slots[:, :: page_size * share.ranks][batch.req_pool_indices].floor_divide_(share.ranks)
    return _planned(plans, page_size, share.count(batch.seq_lens.to(torch.int32)), table, None, 1, None)


def plan_gathered_prompts(batch: Any, plans: DecodePlans) -> Step:
    """Prompts with decode context parallelism. Each layer gathers their keys, and SGLang lists each prompt's rows."""
    gathered = batch.attn_dcp_metadata
    rows, width = gathered.dcp_kv_indices, max(int(batch.seq_lens_cpu.max()), 1)
    table = torch.nn.functional.pad(rows, (0, width)).unfold(0, width, 1)  # a row starts at each place in the list
    queries = max(batch.extend_seq_lens_cpu, default=1), _offsets(batch.extend_seq_lens)
    return _planned(plans, 1, batch.seq_lens.to(torch.int32), table, gathered.dcp_kv_indptr[:-1], *queries)


def _planned(
    plans: DecodePlans,
    page_size: int,
    seq_lens: torch.Tensor,
    table: torch.Tensor,
    table_rows: torch.Tensor | None,
    longest: int,
    offsets: torch.Tensor | None,
) -> Step:
    plan = plans.for_query_len(longest)
    plan.update(
        seq_lens,
        cu_seqlens_q=offsets,
        seqlen_q=longest if offsets is None else None,
        block_table=table,
        page_size=page_size,
        table_rows=table_rows,
    )
    return Step(seq_lens, table, table_rows, longest, offsets, plan)


def _offsets(lengths: torch.Tensor) -> torch.Tensor:
    offsets = lengths.new_zeros(len(lengths) + 1, dtype=torch.int32)
    torch.cumsum(lengths, 0, dtype=torch.int32, out=offsets[1:])
    return offsets
