// A step: one tile of keys, as a scheduler gives it to a producer warp.

#include "kernels/mla/tile.cuh"
#include "ops/sparse/hopper/call.cuh"

#ifndef SLIDING
#define SLIDING 0
#endif

constexpr int PRODUCER_WARPS = 4, WARP_KEYS = TILE_KEYS / PRODUCER_WARPS;

DEVICE int planned_key() { return threadIdx.x / 32 * WARP_KEYS + threadIdx.x % WARP_KEYS; }

// Beside the flags of a `Tile`, and clear of those that batch-invariant decode adds.
enum StepFlag { IS_PARTIAL = 1 << 16, IN_EXTRA = 1 << 17 };

struct Step {
    int token, flags;
    int slot;  // of this lane's key, or -1. It may still be on its way.
    int seen_by = 1;  // a bit for each token of the tile that picked that key
};

DEVICE Tile description(const SparseCall& call, int token, int flags) {
    const int slot = !(flags & IS_PARTIAL) ? -1 : int(flags & TAKES_SINK ? gridDim.x + blockIdx.x : blockIdx.x);
    return {flags, 0, 0, first_row_of(0), {token, SLIDING ? min(call.team_tokens, call.tokens - token) : 1}, slot};
}

DEVICE int tiles_for(int keys) { return u32(keys + TILE_KEYS - 1) / TILE_KEYS; }
