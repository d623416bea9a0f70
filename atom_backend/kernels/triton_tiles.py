"""How the portable kernels of the expanded form, forward and backward, size, place and load their tiles."""

from typing import NamedTuple

import triton.language as tl

from atom_backend.runtime.triton_kernel import device_function


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def padded(dim: int) -> int:
    """The next size that a Triton product takes."""
    return max(16, 1 << (dim - 1).bit_length())


def qk_blocks(qk_dim: int) -> tuple[int, int]:
    """Two such sizes that cover `qk_dim`, so that 192 costs 128 + 64 and not 256. The second may be 0."""
    main = padded(qk_dim + 1) // 2 if qk_dim >= 16 else 16
    return main, padded(qk_dim - main) if qk_dim > main else 0


@device_function
def slot_and_head(slots: tl.tensor, heads: tl.tensor, heads_per_pass: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This block's place in the grid."""
    first_head = tl.program_id(0) // (slots * heads_per_pass) * heads_per_pass
    place, pass_heads = tl.program_id(0) - first_head * slots, tl.minimum(heads_per_pass, heads - first_head)
    return place // pass_heads, (first_head + place % pass_heads).to(tl.int64)


@device_function
def load_columns(
    rows: tl.tensor,
    in_rows: tl.tensor | None,
    dim_stride: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """`COUNT` columns from `FIRST` on, of the rows that start at these pointers; 0 past `DIM` and outside `in_rows`."""
    column = FIRST + tl.arange(0, COUNT)[None, :]
    pointers = rows[:, None] + column.to(tl.int64) * dim_stride
    if in_rows is not None:
        tile = tl.load(pointers, in_rows[:, None] & (column < DIM), 0.0)
    elif FIRST + COUNT > DIM:
        tile = tl.load(pointers, column < DIM, 0.0)
    else:
        tile = tl.load(pointers)
    return tile
