// Where a batch-invariant unit's pieces begin, and where they are stored. See decode/invariant.py.

#include "decode/hopper/call.cuh"

DEVICE int first_tile_of(int piece) {
    const u32 place = piece + LEVEL_PIECES - FIRST_LEVEL_PIECES;
    return (((place % LEVEL_PIECES + LEVEL_PIECES) << place / LEVEL_PIECES) - 2 * LEVEL_PIECES + FIRST_LEVEL_PIECES) *
           PIECE_TILES;
}

DEVICE int piece_of(u32 tile) {
    const u32 place = tile / PIECE_TILES + 2 * LEVEL_PIECES - FIRST_LEVEL_PIECES;
    const u32 level = 31 - __clz(place / LEVEL_PIECES);
    return (place >> level) + (level - 2) * LEVEL_PIECES + FIRST_LEVEL_PIECES;
}

DEVICE int pieces_for(int keys) { return piece_of((max(keys, 1) - 1) / 64) + 1; }

// The scratch begins with a ring for each block: a chapter's pieces, and then what it carries from earlier chapters.
DEVICE int ring_slot(int place) { return ((blockIdx.y * gridDim.x + blockIdx.x) * RING_PIECES + place) * TILE_ROWS; }

// The pool follows, for units that several workers share.
DEVICE int pool_slot(const Cut& cut, int piece) {
    return (gridDim.x * gridDim.y * RING_PIECES + blockIdx.y) * TILE_ROWS + cut.first_slot + piece * cut.piece_rows;
}

// False if the lengths have outgrown the schedule. The worker that holds the unit's first piece then takes them all.
DEVICE bool fits_pool(const Cut& cut, int pieces, int rows_left) {
    return pieces <= cut.pieces && int(blockIdx.y) * TILE_ROWS + min(rows_left, TILE_ROWS) <= cut.piece_rows;
}
