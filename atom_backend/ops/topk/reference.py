"""What `topk_transform` computes, as a stable sort in plain PyTorch. It never serves."""

import torch


def topk_reference(
    scores: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    row_starts: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    page_size: int | None = None,
    table_rows: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    lengths_are_ends: bool = False,
    draft_rows: int = 1,
    compress_ratio: int = 1,
) -> torch.Tensor:
    (rows, width), device = scores.shape, scores.device
    row = torch.arange(rows, device=device)
    request = row // draft_rows
    starts = torch.zeros_like(row) if row_starts is None else row_starts.long()
    sizes = (lengths.long()[request] - (draft_rows - 1 - row % draft_rows)) // compress_ratio
    sizes = torch.minimum(sizes - starts if lengths_are_ends else sizes, width - starts).where(starts >= 0, 0)
    table_row = request if table_rows is None else table_rows.long()
    if page_table is not None and page_size is not None:
        in_table = (table_row >= 0) & (table_row < len(page_table))
        sizes = sizes.clamp(max=page_table.shape[1] * page_size).where(in_table, 0)

    # Doubles leave room below every score: first for -inf, then for NaN, then for what is outside the window.
    positions = torch.arange(width, device=device) - starts[:, None]
    inside = (positions >= 0) & (positions < sizes[:, None])
    ranks = (scores.double() + 0.0).nan_to_num(nan=-2e300, neginf=-1e300).where(inside, -3e300)
    best = ranks.sort(dim=1, descending=True, stable=True).indices[:, :k]
    picks = positions.where(inside, width).gather(1, best).sort(dim=1).values
    picks = torch.nn.functional.pad(picks, (0, k - picks.shape[1]), value=width)

    picked = picks < width
    pick_row, result = row[:, None].expand_as(picks)[picked], picks[picked]
    if page_table is not None and page_size is not None:
        result = page_table[table_row[pick_row], result // page_size] * page_size + result % page_size
    if offsets is not None:
        result = result + offsets[pick_row]
    return torch.full_like(picks, -1).masked_scatter(picked, result).int()
