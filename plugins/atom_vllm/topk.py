"""Our top-k, behind the interface of the selector that vLLM's sparse indexers call."""

from typing import Any

import torch

from atom_backend import topk_transform
from atom_backend.ops.topk.warmup import warm_up_topk
from atom_backend.serving import self_check
from atom_vllm import patches
from atom_vllm.contract import VLLM


def choose_topk(indexer: Any, device: torch.device) -> None:
    """Make a layer's indexer, if it has one, pick with our top-k, unless the user named one of vLLM's."""
    if indexer is not None and indexer.indexer_op.topk_backend == "auto":
        patches.use_our_topk(indexer.indexer_op, decode=pick_for_decode, prefill=pick_for_prefill)
        warm_up_topk(k=indexer.topk_tokens, dtype=torch.float32, device=device)  # vLLM widens bfloat16 scores
        self_check.check_topk(VLLM, k=indexer.topk_tokens, device=device)


def pick_for_decode(
    logits: torch.Tensor,
    seq_lens: torch.Tensor,
    next_n: int,
    topk_indices: torch.Tensor,
    topk_tokens: int,
    max_seq_len: int,
) -> None:
    """`seq_lens` has a length for each row, or one for each request's `next_n` rows."""
    draft_rows = 1 if seq_lens.numel() == len(logits) else next_n
    topk_transform(logits, seq_lens.reshape(-1), topk_tokens, draft_rows=draft_rows, out=topk_indices[: len(logits)])


def pick_for_prefill(
    logits: torch.Tensor,
    row_starts: torch.Tensor | None,
    row_ends: torch.Tensor,
    topk_indices: torch.Tensor,
    topk_tokens: int,
) -> None:
    topk_transform(logits, row_ends, topk_tokens, row_starts=row_starts, lengths_are_ends=True, out=topk_indices)
