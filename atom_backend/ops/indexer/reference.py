"""What `index_topk` computes, in plain PyTorch and float64. It never serves."""

import torch

from atom_backend.ops.indexer.args import HEAD_DIM, KEY_BYTES
from atom_backend.ops.topk.reference import topk_reference

_MOST_LOGITS = 2**24  # at a time


def pack_keys(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The cache of e4m3 `codes`, `[pages, keys a page, 128]`, and float32 `scales`, `[pages, keys a page]`."""
    pages = torch.cat([codes.view(torch.uint8).flatten(1), scales.contiguous().view(torch.uint8)], dim=1)
    return pages.view(*scales.shape, KEY_BYTES)


def unpack_keys(k_cache: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse of `pack_keys`, for codes of this dialect."""
    keys_per_page = k_cache.shape[1]
    codes, scales = k_cache.flatten(1).tensor_split([keys_per_page * HEAD_DIM], dim=1)
    return codes.view(dtype).unflatten(1, (keys_per_page, HEAD_DIM)), scales.contiguous().view(torch.float32)


def token_table_rows(
    tokens: int, block_table: torch.Tensor, cu_seqlens_q: torch.Tensor | None, table_rows: torch.Tensor | None
) -> torch.Tensor:
    """Each token's row of the tables, or -1."""
    rows = list(range(len(block_table))) if table_rows is None else table_rows.tolist()
    if cu_seqlens_q is None:
        offsets = [request * (tokens // max(len(rows), 1)) for request in range(len(rows) + 1)]
    else:
        offsets = cu_seqlens_q.clamp(min=0).tolist()
    result = torch.full((tokens,), -1, dtype=torch.int32, device=block_table.device)
    for row, start, end in zip(rows, offsets, offsets[1:], strict=False):
        result[start:end] = row if 0 <= row < len(block_table) else -1
    return result


def scores_reference(
    q: torch.Tensor, weights: torch.Tensor, k_cache: torch.Tensor, block_table: torch.Tensor, rows: torch.Tensor
) -> torch.Tensor:
    """float64 `[tokens, keys that the table covers]`, whatever the lengths. `rows` is from `token_table_rows`."""
    (tokens, heads, _), (pages, keys_per_page, _) = q.shape, k_cache.shape
    width = block_table.shape[1] * keys_per_page
    scores = torch.full((tokens, width), -torch.inf, dtype=torch.float64, device=q.device)
    queries = q.float()
    for row in set(rows.tolist()) - {-1}:
        is_stored = (block_table[row] >= 0) & (block_table[row] < pages)
        codes, scales = unpack_keys(k_cache[block_table[row][is_stored].long()], q.dtype)
        keys, columns = codes.flatten(0, 1).double(), is_stored.repeat_interleave(keys_per_page).nonzero()[:, 0]
        for some in (rows == row).nonzero()[:, 0].split(max(_MOST_LOGITS // max(heads * width, 1), 1)):
            logits = (queries[some].double() @ keys.T).relu()
            scores[some[:, None], columns] = (logits * weights[some, :, None]).sum(1) * scales.flatten()
    return scores


def indexer_reference(
    q: torch.Tensor,
    weights: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    cu_seqlens_q: torch.Tensor | None = None,
    table_rows: torch.Tensor | None = None,
    max_length: int | None = None,
    page_table: torch.Tensor | None = None,
    page_size: int | None = None,
) -> torch.Tensor:
    rows = token_table_rows(len(q), block_table, cu_seqlens_q, table_rows)
    scores = scores_reference(q, weights, k_cache, block_table, rows)[:, :max_length]
    lengths, paged_rows = lengths.where(rows >= 0, 0), None if page_table is None else rows
    return topk_reference(scores, lengths, k, page_table=page_table, page_size=page_size, table_rows=paged_rows)
