// A block's query rows, and where their partial results lie. Each operation's `launch.py` defines the macros.

#include "kernels/mla/call.cuh"

#ifndef BATCH_INVARIANT
#define BATCH_INVARIANT 0
#endif
#ifndef BUNDLED
#define BUNDLED 0
#endif
#ifndef HOLDS_BACK  // see pv_warpgroup.cuh
#define HOLDS_BACK 0
#endif
#ifndef THIRD_BACK  // see shared_storage.cuh
#define THIRD_BACK 0
#endif
#ifndef TWO_QUERIES  // likewise
#define TWO_QUERIES 0
#endif
#ifndef PAIRED  // likewise
#define PAIRED 0
#endif
#ifndef LAZY_MAX  // see `try_old_max` in online_softmax.cuh
#define LAZY_MAX 0
#endif

// blockIdx.y is the block's row tile within a group.
DEVICE int first_row_of(int group) { return (group * gridDim.y + blockIdx.y) * TILE_ROWS; }

// A request's later rows see more keys. Its groups come from the two ends in turn, so that neighbours even out.
DEVICE int first_row_of(int group, int rows) {
    if (BATCH_INVARIANT || group == 0 || group * gridDim.y * TILE_ROWS >= rows) return first_row_of(group);
    return first_row_of(group % 2 ? u32(rows - 1) / TILE_ROWS / gridDim.y - group / 2 : group / 2);
}

// A query row, counted from a first token.
struct RowPlace {
    int first_token, row;
    bool exists;
};

// In a BUNDLED variant a work item's tokens are several requests', and the operation lists them. -1 stands for none.
#if BUNDLED
DEVICE int member_token(const Call& call, int place);

DEVICE RowPlace place_of(const Call& call, int first_token, int row) {
    const int token = member_token(call, first_token + call.heads.quotient(row));
    return {token, call.heads.remainder(row), token >= 0};
}
#else
DEVICE RowPlace place_of(const Call&, int first_token, int row) { return {first_token, row, true}; }
#endif

// In batch-invariant mode, a slot is the place of a partial result's first row among all rows of the scratch.
DEVICE Element* partial_row(const Call& call, int slot, int row) {
    if constexpr (BATCH_INVARIANT) return call.partial_out + i64(slot + row) * LATENT;
    return call.partial_out + (i64(blockIdx.y * 2 * call.workers + slot) * TILE_ROWS + row) * LATENT;
}

DEVICE PartialStats* partial_stats(const Call& call, int slot, int row) {
    if constexpr (BATCH_INVARIANT) return call.partial_stats + (slot + row);
    return call.partial_stats + i64(blockIdx.y * TILE_ROWS + row) * (2 * call.workers) + slot;
}
