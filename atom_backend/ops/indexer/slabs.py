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
    """Consecutive tokens of a call. A scorer fills `scores`, `lengths` and `table_rows`."""

    first: int
    scratch: torch.Tensor  # holds the other tensors, and starts with the scores
    scores: torch.Tensor  # float32 [rows, call.width]; only a row's first `lengths` are read
    lengths: torch.Tensor  # int32 [rows]: 0 for a token that has no request, or whose request has no table row
    table_rows: torch.Tensor  # int32 [rows]: each token's row of the tables
    picks: torch.Tensor  # int32 [rows * k]: room for the positions before their page lookup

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


def scratch_for(call: IndexerCall, rows: int) -> torch.Tensor:
    if call.workspace is not None:
        return call.workspace
    return torch.empty(rows * row_bytes(call.width, call.k), dtype=torch.uint8, device=call.out.device)


def slab_in(scratch: torch.Tensor, first: int, rows: int, width: int, k: int) -> Slab:
    stride = score_stride(width)
    words = scratch[: rows * row_bytes(width, k)].view(torch.int32)
    scores, picks, lengths, table_rows = words.split_with_sizes([rows * stride, rows * k, rows, rows])
    scores = scores.view(torch.float32).as_strided((rows, width), (stride, 1))
    return Slab(first, scratch, scores, lengths, table_rows, picks)


def select(
    slab: Slab,
    page_table: torch.Tensor | None,
    page_size: int | None,
    out: torch.Tensor,
    raw_out: torch.Tensor | None,
    scores_out: torch.Tensor | None,
) -> None:
    """From a slab that has been scored. The outputs have only its rows."""
    is_paged = page_table is not None
    if raw_out is None and is_paged and scores_out is not None:
        raw_out = slab.picks.view(out.shape)
    topk_transform(
        slab.scores,
        slab.lengths,
        out.shape[1],
        page_table=page_table,
        page_size=page_size,
        table_rows=slab.table_rows if is_paged else None,
        out=out,
        raw_out=raw_out,
        starts_early=True,
    )
    if scores_out is not None:
        gather_picked_scores(slab.scores, out if raw_out is None else raw_out, scores_out)


def select_in_slabs(call: IndexerCall, score: Callable[[Slab], None], tile_tokens: int = 1) -> None:
    rows = slab_rows(call, tile_tokens)
    scratch = scratch_for(call, rows)
    for first in range(0, call.tokens, rows):
        own = slice(first, min(first + rows, call.tokens))
        slab = slab_in(scratch, first, own.stop - first, call.width, call.k)
        score(slab)
        raw_out, scores_out = (None if each is None else each[own] for each in (call.raw_out, call.scores_out))
        select(slab, call.page_table, call.page_size, call.out[own], raw_out, scores_out)
