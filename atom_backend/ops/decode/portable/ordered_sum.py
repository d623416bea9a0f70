"""How both portable kernels sum a batch-invariant row's partial results: in turn, every rounding spelled out."""

import triton.language as tl

from atom_backend.kernels.triton_math import LN_2, LOG2_E
from atom_backend.ops.decode.invariant import split_of
from atom_backend.ops.decode.schedule import TILE_KEYS
from atom_backend.runtime.triton_kernel import device_function

_SPLITS = tl.constexpr(8)  # asked for at a time


@device_function
def splits_for(keys: tl.tensor, split_tiles: tl.tensor) -> tl.tensor:
    return split_of((tl.maximum(keys, 1) - 1) // TILE_KEYS, split_tiles) + 1


@device_function
def fits_pool(boundary: tl.tensor, splits: tl.tensor, rows: tl.tensor, pool_rows: tl.tensor) -> tl.tensor:
    """False if the lengths have outgrown the schedule, or if it counted on the Hopper tier's larger pool.

    The worker with the work item's first split then takes them all.
    """
    first_slot, most_splits, partial_rows = tl.load(boundary + 5), tl.load(boundary + 6), tl.load(boundary + 7)
    return (splits <= most_splits) & (rows <= partial_rows) & (first_slot + most_splits * partial_rows <= pool_rows)


@device_function
def add_partial(
    max_lse: tl.tensor, weight_sum: tl.tensor, acc: tl.tensor, lse: tl.tensor, partial: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An empty split changes no bit."""
    new_max = tl.maximum(max_lse, lse)
    base = tl.where(new_max == float("-inf"), 0.0, new_max)
    decay, weight = tl.exp2((max_lse - base) * LOG2_E), tl.exp2((lse - base) * LOG2_E)
    return new_max, tl.fma(weight_sum, decay, weight), tl.fma(acc, decay, partial * weight)


@device_function
def finish_sum(max_lse: tl.tensor, weight_sum: tl.tensor, acc: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    return acc * tl.div_rn(tl.full(weight_sum.shape, 1.0, tl.float32), weight_sum), tl.fma(
        tl.log2(weight_sum), LN_2, max_lse
    )


@device_function
def sum_pool_row(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    boundary: tl.tensor,
    splits: tl.tensor,
    row: tl.tensor,
    LATENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    first_place, partial_rows = tl.load(boundary + 5).to(tl.int64) + row, tl.load(boundary + 7)
    max_lse, weight_sum = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    acc, columns = tl.zeros([LATENT], tl.float32), tl.arange(0, LATENT)
    for first in range(0, splits, _SPLITS):
        for ahead in tl.static_range(_SPLITS):
            place, real = first_place + (first + ahead) * partial_rows, first + ahead < splits
            mask = tl.zeros_like(columns) + first + ahead < splits  # some interpreters cannot broadcast `real`
            partial = tl.load(partial_out + place * LATENT + columns, mask, 0.0)
            max_lse, weight_sum, acc = add_partial(
                max_lse, weight_sum, acc, tl.load(partial_lse + place, real, float("-inf")), partial
            )
    row_out, row_lse = finish_sum(max_lse, weight_sum, acc)
    return row_out, row_lse
