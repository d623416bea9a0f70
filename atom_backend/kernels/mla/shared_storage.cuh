// The pipeline's stages in shared memory, and the barriers through which the roles hand over tiles of 16-bit keys.

#include "kernels/mla/tile.cuh"

constexpr int STAGES = 2;

// A tile's columns come in chunks of 64, and are handed over in two parts, so that the next tile's front arrives while
// this one's back is in use. The front is the first half of the latent. The back is the second half, and one more chunk
// that holds the rope and, once the logits are taken, the softmax weights.
// Each part lies as [group of 8 rows][chunk][swizzled block], and queries lie as keys do.
enum Part { FRONT, BACK };
constexpr int LATENT_CHUNKS = LATENT / 64, HALF_CHUNKS = LATENT_CHUNKS / 2;
constexpr int CHUNKS = (LATENT + ROPE) / 64;
constexpr int ROW_BYTES = (LATENT_CHUNKS + 1) * 128;

DEVICE constexpr int first_chunk(int part) { return part * HALF_CHUNKS; }
DEVICE constexpr int end_chunk(int part) { return part == FRONT ? HALF_CHUNKS : CHUNKS; }
DEVICE constexpr int group_bytes(int part) { return (HALF_CHUNKS + part) * BLOCK_BYTES; }
DEVICE constexpr int part_offset(int part, int rows) { return part * rows / 8 * group_bytes(FRONT); }
constexpr int WEIGHTS_OFFSET = part_offset(BACK, TILE_KEYS) + HALF_CHUNKS * BLOCK_BYTES;

struct SharedStorage {
    char keys[STAGES][TILE_KEYS * ROW_BYTES];
    char queries[TILE_ROWS * ROW_BYTES];
    StageMeta meta[STAGES];
    SoftmaxScratch scratch;
    u32 warp_largest[STAGES][PV_WARPS];
    Barrier loaded[STAGES][2];      // producer to QK warpgroup, for each part
    Barrier weights_ready[STAGES];  // QK warpgroup to PV warpgroups
    Barrier empty[STAGES][2];       // PV warpgroups to producer, for each part
    Barrier logits_issued;          // QK warpgroup to PV warpgroups, with HOLDS_BACK; see pv_warpgroup.cuh
    Barrier queries_free;           // QK warpgroup to producer, once a split
    Barrier factors_ready[STAGES];  // QK warpgroup to PV warpgroups, for even and odd splits
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
