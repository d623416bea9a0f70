// Hands the producer a block's part of a batch-invariant work item, one fixed split at a time.

#include "ops/decode/hopper/invariant/split_layout.cuh"
#include "kernels/mla/tile.cuh"

// `look_up(key)` gives the pages of the tile that starts there. `end_tile` is 0 if this block holds the item's end.
template <class Producer, class Pages, class LookUp>
DEVICE void load_fixed_splits(const DecodeCall& call, Producer& producer, Tile tile, int table_row, Pages pages,
                              LookUp look_up, int visible, int end_tile) {
    const int first = split_of(tile.first_key / TILE_KEYS), splits = splits_for(visible);
    int end = splits, first_slot = -1, partial_rows = 0;
    if (first > 0 || end_tile > 0) {
        const Boundary boundary = call.boundaries[blockIdx.x + (first == 0)];
        if (fits_pool(boundary, splits, tile.span.tokens * call.heads.value - tile.first_row)) {
            first_slot = pool_slot(boundary, 0), partial_rows = boundary.partial_rows;
            if (end_tile > 0) end = min(split_of(end_tile), splits);
        } else if (first > 0) {
            return;
        }
    }
    for (int split = first; split < end; ++split) {
        tile.flags = STARTS_SPLIT | (split == 0 ? TAKES_SINK : 0) | (split > first ? KEEPS_QUERIES : 0);
        if (first_slot >= 0) {
            tile.slot = first_slot + split * partial_rows;
        } else {
            tile.slot = ring_slot(split % GROUP_SPLITS);
            if (split < GROUP_SPLITS) tile.flags |= IN_FIRST_SPLIT_GROUP;
            if ((split + 1) % GROUP_SPLITS == 0) tile.flags |= ENDS_SPLIT_GROUP;
            if (split + 1 == splits) tile.flags |= ENDS_SPLIT_GROUP | ENDS_ITEM;
        }
        const int end_key = first_tile_of(split + 1) * TILE_KEYS;
        producer.load_split(tile, table_row, pages, min(end_key, visible));
        tile.first_key = end_key;
        pages = look_up(end_key);
    }
}
