// The shared memory and barriers through which the roles of `fp8/attend.cu` hand over tiles.

#include "kernels/mla/tile.cuh"

// Keys stay in fp8, row by row. The padding puts neighbouring rows in different banks.
constexpr int WIDTH = LATENT + ROPE, ROW_BYTES = WIDTH + 16;

// Queries lie in float16, unless they come in fp8, as [group of 8 rows][chunk of 128 bytes][swizzled block].
constexpr int QUERY_COLUMNS = FP8_QUERIES ? 128 : 64;  // in a chunk
constexpr int QUERY_CHUNKS = (WIDTH + QUERY_COLUMNS - 1) / QUERY_COLUMNS;
constexpr int QUERY_GROUP_BYTES = QUERY_CHUNKS * BLOCK_BYTES;

struct SharedStorage {
    char queries[TILE_ROWS / 8 * QUERY_GROUP_BYTES];
    char weights[STAGES][TILE_ROWS / 8 * BLOCK_BYTES];
    char keys[STAGES][TILE_KEYS * ROW_BYTES];
    StageMeta meta[STAGES];
    SoftmaxScratch scratch;
    u32 warp_largest[STAGES][PV_WARPS];
    Barrier described[STAGES];      // producer to QK warpgroup, which fetches a split's queries while its keys travel
    Barrier loaded[STAGES];         // producer to QK warpgroup
    Barrier weights_ready[STAGES];  // QK warpgroup to PV warpgroups
    Barrier factors_ready[STAGES];  // QK warpgroup to PV warpgroups, by split
    Barrier empty[STAGES];          // PV warpgroups to producer
    float shrunk_by[TILE_ROWS];     // what each row of queries was divided by; see queries.cuh
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
