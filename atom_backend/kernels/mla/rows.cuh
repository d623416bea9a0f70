// A block's query rows, and where their partial results lie. Each operation's `launch.py` defines the macros.

#include "kernels/mla/call.cuh"

#ifndef BATCH_INVARIANT
#define BATCH_INVARIANT 0
#endif
#ifndef HOLDS_BACK
#define HOLDS_BACK 0
#endif

// blockIdx.y is the block's row tile within a group.
DEVICE int first_row_of(int group) { return (group * gridDim.y + blockIdx.y) * TILE_ROWS; }

// A request's later rows see more keys. Its groups come from the two ends in turn, so that neighbours even out.
DEVICE int first_row_of(int group, int rows) {
    if (BATCH_INVARIANT || group == 0 || group * gridDim.y * TILE_ROWS >= rows) return first_row_of(group);
    return first_row_of(group % 2 ? u32(rows - 1) / TILE_ROWS / gridDim.y - group / 2 : group / 2);
}

// In batch-invariant mode, a slot is the place of a partial result's first row among all rows of the scratch.
DEVICE Element* partial_row(const Call& call, int slot, int row) {
    if constexpr (BATCH_INVARIANT) return call.partial_out + i64(slot + row) * LATENT;
    return call.partial_out + (i64(blockIdx.y * 2 * call.workers + slot) * TILE_ROWS + row) * LATENT;
}

DEVICE PartialStats* partial_stats(const Call& call, int slot, int row) {
    if constexpr (BATCH_INVARIANT) return call.partial_stats + (slot + row);
    return call.partial_stats + i64(blockIdx.y * TILE_ROWS + row) * (2 * call.workers) + slot;
}
