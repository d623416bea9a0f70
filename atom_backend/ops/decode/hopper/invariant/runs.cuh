// Turns a block's part of a batch-invariant unit into one run for each piece.

#include "ops/decode/hopper/invariant/pieces.cuh"
#include "kernels/mla/tile.cuh"

// `look_up(key)` gives the pages of the tile that starts there. `end_tile` is 0 if this block holds the unit's end.
template <class Loader, class Pages, class LookUp>
DEVICE void load_pieces(const Call& call, Loader& loader, Tile tile, int table_row, Pages pages, LookUp look_up,
                        int visible, int end_tile) {
    const int first = piece_of(tile.first_key / TILE_KEYS), pieces = pieces_for(visible);
    int end = pieces, first_slot = -1, piece_rows = 0;
    if (first > 0 || end_tile > 0) {
        const Cut cut = call.cuts[blockIdx.x + (first == 0)];
        if (fits_pool(cut, pieces, tile.span.tokens * call.heads.value - tile.first_row)) {
            first_slot = pool_slot(cut, 0), piece_rows = cut.piece_rows;
            if (end_tile > 0) end = min(piece_of(end_tile), pieces);
        } else if (first > 0) {
            return;
        }
    }
    for (int piece = first; piece < end; ++piece) {
        tile.flags = STARTS_RUN | (piece == 0 ? TAKES_SINK : 0) | (piece > first ? KEEPS_QUERIES : 0);
        if (first_slot >= 0) {
            tile.slot = first_slot + piece * piece_rows;
        } else {
            tile.slot = ring_slot(piece % CHAPTER_PIECES);
            if (piece < CHAPTER_PIECES) tile.flags |= IN_FIRST_CHAPTER;
            if ((piece + 1) % CHAPTER_PIECES == 0) tile.flags |= ENDS_CHAPTER;
            if (piece + 1 == pieces) tile.flags |= ENDS_CHAPTER | ENDS_UNIT;
        }
        const int end_key = first_tile_of(piece + 1) * TILE_KEYS;
        loader.load_run(tile, table_row, pages, min(end_key, visible));
        tile.first_key = end_key;
        pages = look_up(end_key);
    }
}
