"""Copies the scores of a slab's picks, for both tiers."""

import torch
import triton.language as tl

from atom_backend.runtime import params
from atom_backend.runtime.triton_kernel import TritonKernel

_BLOCK = 1024


@TritonKernel
def atom_indexer_picked_scores(
    scores: params.Pointer,
    score_stride: params.Long,
    picks: params.Pointer,
    pick_stride: params.Long,
    pick_step: params.Long,
    out: params.Pointer,
    out_stride: params.Long,
    out_step: params.Long,
    k: params.Int,
    BLOCK: tl.constexpr,
) -> None:
    row, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    positions = tl.load(picks + row * pick_stride + places * pick_step, places < k, -1)
    picked = tl.load(scores + row * score_stride + positions, positions >= 0, float("-inf"))
    tl.store(out + row * out_stride + places * out_step, picked, places < k)


def gather_picked_scores(scores: torch.Tensor, picks: torch.Tensor, out: torch.Tensor) -> None:
    """`picks` are positions in the rows of `scores`, or -1, which gets -inf."""
    rows, k = picks.shape
    atom_indexer_picked_scores(
        (rows, -(-k // _BLOCK)), scores, scores.stride(0), picks, *picks.stride(), out, *out.stride(), k, BLOCK=_BLOCK
    )
