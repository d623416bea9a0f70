"""The grid of the decode kernels, and the sizes that follow from it."""

from dataclasses import dataclass

import torch

from atom_backend.ops.decode import invariant
from atom_backend.runtime.devices import Processor

_MOST_GROUP_TILES = 4


@dataclass(frozen=True)
class Layout:
    tile_rows: int  # query rows (tokens x heads) that one block computes
    group_tiles: int  # blocks that walk the same keys side by side, so that all but one read them from L2
    workers: int
    partial_rows: int  # rows of partial results that the scratch holds in float32, for the portable tier
    float16_rows: int  # and for the Hopper tier
    split_tiles: int = 0  # above 0 in batch-invariant mode: the size of a work item's first splits
    pool_rows: int = 0  # in that mode, the rows that the schedule may hand out

    @property
    def group_rows(self) -> int:
        return self.tile_rows * self.group_tiles


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def tile_choices(processor: Processor, rows: int, kv_dtype: torch.dtype) -> list[int]:
    """The tiles that can serve a request of so many query rows. The first is the default."""
    widest = 64 if processor.shared_bytes >= 160 * 1024 and kv_dtype != torch.float32 else 16
    default = min(widest, max(16, 1 << (rows - 1).bit_length()))
    return [default, *(tile for tile in (32, 16) if tile < default and rows <= tile * _MOST_GROUP_TILES)]


def choose_layout(
    processor: Processor,
    requests: int,
    heads: int,
    seqlen_q: int,
    tokens: int,
    tile_rows: int,
    num_splits: int | None,
    batch_invariant: bool,
) -> Layout:
    rows = heads * seqlen_q
    group_tiles = _ceil_div(rows, tile_rows)
    if group_tiles > _MOST_GROUP_TILES:  # a plan this long also serves single tokens, which must fill a group
        group_tiles = min(_ceil_div(heads, tile_rows), _MOST_GROUP_TILES)
    workers = max(processor.sm_count // group_tiles, 1)
    group_rows = tile_rows * group_tiles
    if batch_invariant:
        partial_rows = invariant.POOL_ROWS_PER_SM * processor.sm_count
        pool_rows, ring_rows = partial_rows, 0
        if processor.is_hopper:
            pool_rows, ring_rows = 2 * partial_rows, invariant.RING_SLOTS * group_rows * workers
        split_tiles = invariant.first_split_tiles(heads)
        return Layout(tile_rows, group_tiles, workers, partial_rows, pool_rows + ring_rows, split_tiles, pool_rows)
    if num_splits is not None and num_splits > 1:
        workers = num_splits * min(requests * _ceil_div(rows, group_rows), requests + tokens * heads // group_rows)
    partial_rows = 0 if num_splits == 1 else 2 * workers * group_rows
    return Layout(tile_rows, group_tiles, workers, partial_rows, float16_rows=partial_rows)
