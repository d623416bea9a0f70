"""The checked arguments of one call, as both tiers of kernels take them."""

from dataclasses import dataclass

import torch

MAX_K = 4096
MAX_WIDTH = 2**30  # the kernels count columns in 32 bits
SCORE_DTYPES = (torch.float32, torch.bfloat16)


@dataclass(frozen=True)
class TopkCall:
    """The fields are `topk_transform`'s arguments. `page_size` is 1 without a table."""

    scores: torch.Tensor
    lengths: torch.Tensor
    k: int
    row_starts: torch.Tensor | None
    page_table: torch.Tensor | None
    page_size: int
    table_rows: torch.Tensor | None
    offsets: torch.Tensor | None
    draft_rows: int
    compress_ratio: int
    lengths_are_ends: bool
    out: torch.Tensor
    raw_out: torch.Tensor | None
    starts_early: bool

    @property
    def longest(self) -> int:
        """The most scores that a window can have: no more than the buffer and the page table cover."""
        width = self.scores.shape[1]
        return width if self.page_table is None else min(width, self.page_table.shape[1] * self.page_size)

    @property
    def table_height(self) -> int:
        """A row whose table row is not below this is empty."""
        return len(self.lengths) if self.page_table is None else len(self.page_table)


def strides_of(matrix: torch.Tensor | None) -> tuple[int, ...]:
    return (0, 0) if matrix is None else matrix.stride()
