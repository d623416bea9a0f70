"""Our top-k, behind the interface of the selector that vLLM's sparse indexers call."""

from typing import Any

import torch

from atom_backend import topk_transform
from atom_backend.ops.topk.warmup import warm_up_topk
from atom_backend.serving import self_check
from atom_vllm import names
from atom_vllm.contract import CONTRACT, VLLM


def choose_topk(indexer: Any, device: torch.device) -> None:
    """Make a layer's indexer, if it has one, pick with our top-k, unless the user named one of vLLM's."""
    if indexer is not None and indexer.indexer_op.topk_backend == "auto":
        _use_our_selector(indexer.indexer_op)
        k = indexer.topk_tokens // getattr(indexer, "index_kpool", 1)
        warm_up_topk(k=k, dtype=torch.float32, device=device)  # vLLM widens bfloat16 scores
        self_check.check_topk(VLLM, k=k, device=device)


def _use_our_selector(operator: Any) -> None:
    """An indexer's operator names its selector, and vLLM keeps one for each name. Ours is one more; none is changed."""
    indexer = "vllm.model_executor.layers.sparse_attn_indexer"
    CONTRACT.require_read("get_indexer_topk", by=indexer)
    selector = VLLM.require("vllm.model_executor.layers.indexer_topk:get_indexer_topk", ["backend"])(names.NAME)
    CONTRACT.assign(selector, "forward", pick_for_decode, read_by="torch.nn.modules.module")
    CONTRACT.assign(selector, "forward_prefill", pick_for_prefill, read_by=indexer)
    CONTRACT.assign(operator, "topk_backend", names.NAME, read_by=indexer)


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
