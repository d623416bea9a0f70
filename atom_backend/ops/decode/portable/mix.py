"""How both portable kernels sum a batch-invariant row's pieces: one at a time, with every rounding spelled out."""

import triton.language as tl

from atom_backend.kernels.triton_math import LN_2, LOG2_E
from atom_backend.ops.decode.invariant import piece_of
from atom_backend.ops.decode.schedule import TILE_KEYS
from atom_backend.runtime.triton_kernel import device_function

_PIECES = tl.constexpr(8)  # asked for at a time


@device_function
def pieces_for(keys: tl.tensor, piece_tiles: tl.tensor) -> tl.tensor:
    return piece_of((tl.maximum(keys, 1) - 1) // TILE_KEYS, piece_tiles) + 1


@device_function
def fits_pool(cut: tl.tensor, pieces: tl.tensor, rows: tl.tensor, pool_rows: tl.tensor) -> tl.tensor:
    """False if the lengths have outgrown the schedule, or if it counted on the Hopper tier's larger pool.

    The worker with the unit's first piece then takes them all.
    """
    first_slot, most_pieces, piece_rows = tl.load(cut + 5), tl.load(cut + 6), tl.load(cut + 7)
    return (pieces <= most_pieces) & (rows <= piece_rows) & (first_slot + most_pieces * piece_rows <= pool_rows)


@device_function
def add_piece(
    top: tl.tensor, total: tl.tensor, sums: tl.tensor, lse: tl.tensor, piece: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An empty piece changes no bit."""
    new_top = tl.maximum(top, lse)
    base = tl.where(new_top == float("-inf"), 0.0, new_top)
    decay, weight = tl.exp2((top - base) * LOG2_E), tl.exp2((lse - base) * LOG2_E)
    return new_top, tl.fma(total, decay, weight), tl.fma(sums, decay, piece * weight)


@device_function
def finish_mix(top: tl.tensor, total: tl.tensor, sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    total = tl.where(total == 0, 1.0, total)
    return sums * tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total), tl.fma(tl.log2(total), LN_2, top)


@device_function
def mix_pool_row(
    piece_out: tl.tensor, piece_lse: tl.tensor, cut: tl.tensor, pieces: tl.tensor, row: tl.tensor, LATENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first_place, piece_rows = tl.load(cut + 5).to(tl.int64) + row, tl.load(cut + 7)
    top, total = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    sums, columns = tl.zeros([LATENT], tl.float32), tl.arange(0, LATENT)
    for first in range(0, pieces, _PIECES):
        for ahead in tl.static_range(_PIECES):
            place, real = first_place + (first + ahead) * piece_rows, first + ahead < pieces
            mask = tl.zeros_like(columns) + first + ahead < pieces  # some interpreters cannot broadcast `real`
            piece = tl.load(piece_out + place * LATENT + columns, mask, 0.0)
            top, total, sums = add_piece(top, total, sums, tl.load(piece_lse + place, real, float("-inf")), piece)
    row_out, row_lse = finish_mix(top, total, sums)
    return row_out, row_lse
