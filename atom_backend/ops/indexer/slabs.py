"""Cuts a call's tokens into slabs whose scores fit the scratch, and selects from each once a tier has scored it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from atom_backend.ops.indexer.args import IndexerCall
from atom_backend.ops.indexer.picked_scores import gather_picked_scores
from atom_backend.ops.indexer.workspace import MOST_BYTES, row_bytes, score_stride
from atom_backend.ops.topk.api import topk_transform


@dataclass(frozen=True)
class Slab:
    """Consecutive tokens of a call. A scorer fills the three tensors, which lie in the scratch."""

    first: int
    scores: torch.Tensor  # float32 [rows, call.width]; only a row's first `lengths` are read
    lengths: torch.Tensor  # int32 [rows]: 0 for a token that has no request, or whose request has no table row
    table_rows: torch.Tensor  # int32 [rows]: each token's row of the tables

    @property
    def rows(self) -> int:
        return self.scores.shape[0]


def slab_rows(call: IndexerCall, tile_tokens: int = 1) -> int:
    """From shapes alone. Slabs are about equal, and end with a request if all are alike and one fits, or a tile."""
    room = MOST_BYTES if call.workspace is None else min(call.workspace.shape[0], MOST_BYTES)
    most = room // row_bytes(call.width, call.k)
    together = call.max_seqlen_q if call.cu_seqlens_q is None and 0 < call.max_seqlen_q <= most else 1
    groups = max(call.tokens // together, 1)
    slabs = -(-groups // (most // together))
    rows = -(-groups // slabs) * together
    return min(rows + -rows % tile_tokens, most) if together == 1 and slabs > 1 else rows


def select_in_slabs(call: IndexerCall, score: Callable[[Slab], None], tile_tokens: int = 1) -> None:
    rows, stride, k = slab_rows(call, tile_tokens), score_stride(call.width), call.k
    size, scratch = rows * row_bytes(call.width, k), call.workspace
    if scratch is None:
        scratch = torch.empty(size, dtype=torch.uint8, device=call.out.device)
    words = scratch[:size].view(torch.int32)
    score_words, picks, lengths, table_rows = words.split_with_sizes([rows * stride, rows * k, rows, rows])
    scores = score_words.view(torch.float32).view(rows, stride)[:, : call.width]
    is_paged = call.page_table is not None

    for first in range(0, call.tokens, rows):
        count = min(rows, call.tokens - first)
        slab, own = Slab(first, scores[:count], lengths[:count], table_rows[:count]), slice(first, first + count)
        score(slab)
        out, raw_out = call.out[own], None if call.raw_out is None else call.raw_out[own]
        if raw_out is None and is_paged and call.scores_out is not None:
            raw_out = picks.view(rows, k)[:count]
        topk_transform(
            slab.scores,
            slab.lengths,
            k,
            page_table=call.page_table,
            page_size=call.page_size,
            table_rows=slab.table_rows if is_paged else None,
            out=out,
            raw_out=raw_out,
            starts_early=True,
        )
        if call.scores_out is not None:
            gather_picked_scores(slab.scores, out if raw_out is None else raw_out, call.scores_out[own])
