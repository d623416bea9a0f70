"""Merges the picks of ranks that each hold a share of a request's keys, into those that one rank would have made.

The best k of all keys are among each rank's best k. One selection finds the k-th best score. A second one takes all
that is above it, and breaks its ties by position, which the candidates' order does not follow.
"""

import torch
import triton.language as tl

from atom_backend.ops.topk.api import topk_transform
from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

_BLOCK = 2048


@device_function
def _load_scores(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    scores = tl.load(pointers, mask, float("inf"))
    return tl.where(scores == scores, scores, float("-inf"))


@TritonKernel
def atom_indexer_rank_candidates(
    scores: params.Pointer,
    positions: params.Pointer,
    best: params.Pointer,
    ranks: params.Pointer,
    candidates: params.Int,
    k: params.Int,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.zeros((), tl.int32)
    scores, threshold = scores + row * candidates, tl.full((), float("inf"), tl.float32)
    while first < k:
        places = first + tl.arange(0, BLOCK)
        chosen = tl.load(best + row * k + places, places < k, 0)
        threshold = tl.minimum(threshold, tl.min(_load_scores(scores + chosen, places < k)))
        first += BLOCK
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    score = _load_scores(scores + columns, columns < candidates)
    position = tl.load(positions + row * candidates + columns, columns < candidates, -1)
    # The bits of positive floats, which rank as these integers do.
    rank = tl.where(score > threshold, 0x7F000001, tl.where(score == threshold, 0x7F000000 - position, 0x00800000))
    tl.store(ranks + row * candidates + columns, tl.where(position < 0, 0, rank), columns < candidates)


def position_table(rank: int, ranks: int, runs: int, device: torch.device) -> torch.Tensor:
    """For ranks that hold runs of keys in turn. As a `page_table` row, it maps a rank's picks to their positions."""
    return torch.arange(runs, dtype=torch.int32, device=device) * ranks + rank


def merge_bytes(ranks: int, k: int) -> int:
    """What a token's gathered shares and their merge take."""
    return 4 * k * (5 * ranks + 1)


def merge_shares(shares: torch.Tensor, counts: torch.Tensor, out: torch.Tensor) -> None:
    """`shares` is int32 `[ranks, tokens, 2, k]`: the picks' positions, and the bits of their scores.

    `counts` is `ranks * k` for each token. `out` gets the picks rank by rank, with -1 in any place left over.
    """
    ranks, tokens, _, k = shares.shape
    positions, score_bits = shares.permute(2, 1, 0, 3).contiguous().view(2, tokens, ranks * k)
    scores, order = score_bits.view(torch.float32), torch.empty_like(positions)
    best = topk_transform(scores, counts, k)
    grid = (tokens, -(-ranks * k // _BLOCK))
    atom_indexer_rank_candidates(grid, scores, positions, best, order, ranks * k, k, BLOCK=_BLOCK, num_warps=8)
    topk_transform(order.view(torch.float32), counts, k, page_table=positions, page_size=1, out=out)
