"""Shards the indexer of V3.2 and GLM-5: each attention rank scores a run of a prefill's rows, and gathers the picks.

SGLang 1.0's indexer has the loop and the gather, and asks `_indexer_tp_split` for the rows. Its own answer goes by a
count of rows, which these models leave unset, so we answer in its place.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import sglang
import torch
from sglang.srt.runtime_context import get_parallel

from atom_sglang.contract import CONTRACT, SGLANG

_DSA = "sglang.srt.layers.attention.dsa"

# A layer's costs. Scoring was timed on an H200, with 32 and 64 heads; the gather is modelled.
# What top-k saves is left out.
_SCORE_SECONDS = 0.28e-12  # for one row, key and indexer head
_GATHER_BYTES_PER_SECOND = 300e9
_FIXED_SECONDS = 40e-6  # 15 us for the collective, and the rest for the loop's small launches


def pays(lengths: Sequence[int], new_tokens: Sequence[int], *, ranks: int, heads: int, picks: int) -> bool:
    """A rank is spared the others' share of the scoring, and receives their picks. `lengths` count the new tokens."""
    rows = sum(new_tokens)
    scores = sum(new * (length - new / 2) for length, new in zip(lengths, new_tokens, strict=False))  # may be padded
    gain = scores * heads * _SCORE_SECONDS - rows * picks * torch.int32.itemsize / _GATHER_BYTES_PER_SECOND
    return rows >= ranks and gain * (1 - 1 / ranks) > _FIXED_SECONDS


def shard_indexers(model: torch.nn.Module) -> None:
    if sglang.__version__.startswith("0."):  # whose indexer has no such loop
        return
    stock = SGLANG.find(f"{_DSA}.dsa_indexer:Indexer")
    for indexer in model.modules():
        if isinstance(indexer, stock):
            CONTRACT.assign(indexer, "_indexer_tp_split", _row_chooser(indexer.n_heads, indexer.index_topk))


def _row_chooser(heads: int, picks: int) -> Any:
    share = SGLANG.require(f"{_DSA}.dsa_indexer:_IndexerTpSplit", ["group", "row_lo", "row_hi", "rows_per_rank"])
    balance = SGLANG.require(
        f"{_DSA}.utils:kv_balanced_row_bounds", ["seq_lens_cpu", "extend_lens", "num_rows", "parts"]
    )
    in_graph = SGLANG.find(f"{_DSA}.dsa_indexer:get_is_capture_mode")

    def choose_rows(forward_batch: Any, q_offset: int, shard_q_bounds: Any = None) -> Any:
        """Reads only what all ranks of the group have alike: one that alone skipped the gather would hang the others.

        `q_offset` counts the rows. `shard_q_bounds` comes only with a kernel of SGLang's that we replace.
        """
        group, lengths, new = (
            get_parallel().attn_tp_group,
            forward_batch.seq_lens_cpu,
            forward_batch.extend_seq_lens_cpu,
        )
        if group.get_available_pynccl_comm() is None or in_graph():  # a lone rank has no communicator
            return None
        if not pays(lengths.tolist(), new, ranks=group.world_size, heads=heads, picks=picks):
            return None
        bounds = balance(seq_lens_cpu=lengths, extend_lens=new, num_rows=q_offset, parts=group.world_size)
        counts = [end - start for start, end in itertools.pairwise(bounds)]
        rank = group.rank_in_group
        return share(group=group, row_lo=bounds[rank], row_hi=bounds[rank + 1], rows_per_rank=counts)

    return choose_rows
