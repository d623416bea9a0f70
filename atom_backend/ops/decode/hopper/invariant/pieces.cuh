// Where a batch-invariant unit's pieces begin, and where they are stored. See ops/decode/invariant.py.

#include "kernels/mla/call.cuh"

DEVICE int first_tile_of(int piece) {
    if (piece < FIRST_PIECES) return piece * PIECE_TILES;
    const int octave = u32(piece - FIRST_PIECES) / (2 * LEVEL_PIECES);
    const int place = piece - FIRST_PIECES - octave * 2 * LEVEL_PIECES;
    const int start = 5 * LEVEL_PIECES + 2 * place + max(place - LEVEL_PIECES, 0);
    return ((start << octave) - 5 * LEVEL_PIECES + FIRST_PIECES) * PIECE_TILES;
}

DEVICE int piece_of(u32 tile) {
    if (tile < FIRST_PIECES * PIECE_TILES) return tile / PIECE_TILES;
    const u32 start = tile / PIECE_TILES + 5 * LEVEL_PIECES - FIRST_PIECES;
    const u32 octave = 31 - __clz(start / (5 * LEVEL_PIECES)), within = (start >> octave) - 5 * LEVEL_PIECES;
    return FIRST_PIECES + 2 * LEVEL_PIECES * octave + min(within / 2, (within + LEVEL_PIECES) / 3);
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
