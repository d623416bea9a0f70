// Where a batch-invariant work item's splits begin, and where their results are stored. See ops/decode/invariant.py.

#include "kernels/mla/rows.cuh"
#include "ops/decode/hopper/call.cuh"

DEVICE int first_tile_of(int split) {
    if (split < FIRST_SPLITS) return split * SPLIT_TILES;
    const int octave = u32(split - FIRST_SPLITS) / (2 * LEVEL_SPLITS);
    const int place = split - FIRST_SPLITS - octave * 2 * LEVEL_SPLITS;
    const int start = 5 * LEVEL_SPLITS + 2 * place + max(place - LEVEL_SPLITS, 0);
    return ((start << octave) - 5 * LEVEL_SPLITS + FIRST_SPLITS) * SPLIT_TILES;
}

DEVICE int split_of(u32 tile) {
    if (tile < FIRST_SPLITS * SPLIT_TILES) return tile / SPLIT_TILES;
    const u32 start = tile / SPLIT_TILES + 5 * LEVEL_SPLITS - FIRST_SPLITS;
    const u32 octave = 31 - __clz(start / (5 * LEVEL_SPLITS)), within = (start >> octave) - 5 * LEVEL_SPLITS;
    return FIRST_SPLITS + 2 * LEVEL_SPLITS * octave + min(within / 2, (within + LEVEL_SPLITS) / 3);
}

DEVICE int splits_for(int keys) { return split_of((max(keys, 1) - 1) / 64) + 1; }

// The scratch begins with a ring for each block: a split group's results, and then the sum of the earlier groups.
DEVICE int ring_slot(int place) { return ((blockIdx.y * gridDim.x + blockIdx.x) * RING_SLOTS + place) * TILE_ROWS; }

// The pool follows, for work items that several workers share.
DEVICE int pool_slot(const Boundary& boundary, int split) {
    return (gridDim.x * gridDim.y * RING_SLOTS + blockIdx.y) * TILE_ROWS + boundary.first_slot +
           split * boundary.partial_rows;
}

// False if the lengths have outgrown the schedule. The worker that holds the item's first split then takes them all.
DEVICE bool fits_pool(const Boundary& boundary, int splits, int rows_left) {
    return splits <= boundary.splits &&
           int(blockIdx.y) * TILE_ROWS + min(rows_left, TILE_ROWS) <= boundary.partial_rows;
}
