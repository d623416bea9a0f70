// The shared memory and barriers through which the roles of `fp8/attend.cu` hand over tiles.

#include "ops/sparse/hopper/keys.cuh"
#include "ops/sparse/hopper/widen.cuh"

static_assert(TILE_ROWS == 16);
constexpr int STAGES = 4;
constexpr int HEAD_GROUPS = MMA_HEADS / 8;  // an MMA takes eight heads, and those past the last are skipped

// Keys stay as the cache has them, and V4's scales follow its rows. Rows are an odd number of vectors apart, and
// queries 32 bytes more than whole lines, so that those that are read together lie in different banks.
constexpr int ROW_BYTES = (KEY_BYTES / 16 | 1) * 16, QUERY_BYTES = 2 * (LATENT + ROPE) + 32;

// The values' scales are multiplied into the weights, so each group of columns with one scale has its own copy of them.
constexpr int GROUP_CHUNKS = FORMAT == DEEPSEEK_V4 ? 1 : FORMAT == DEEPSEEK_V32 ? 2 : FP8_CHUNKS;
constexpr int SCALES = FP8_CHUNKS / GROUP_CHUNKS, WEIGHT_COPIES = SCALES + (FORMAT == DEEPSEEK_V4);
constexpr int WEIGHTS_BYTES = TILE_ROWS / 8 * BLOCK_BYTES;

// Scaled weights need bfloat16's range, so values are widened to the queries' type, and enter the MMAs over 2^BIAS.
// The weights are lifted by this power of two to keep the sums in range.
constexpr int WEIGHT_LIFT = BFLOAT16 ? 70 : 0;

// Who converts the queries (queries.cuh). Only V4's tiles of 16 heads are faster if the QK warpgroup is spared that.
constexpr bool PRODUCER_CONVERTS = FORMAT == DEEPSEEK_V4 && MMA_HEADS == 16;

DEVICE float power_of_two(int exponent) { return __uint_as_float(exponent + 127 << 23); }

struct SharedStorage {
    char weights[2][WEIGHT_COPIES][WEIGHTS_BYTES];  // for even and odd steps
    char keys[STAGES][TILE_KEYS][ROW_BYTES];
    char queries[TILE_ROWS][QUERY_BYTES];
    float query_factors[TILE_ROWS];  // undo the scaling in queries.cuh
    StageMeta meta[STAGES];
    SoftmaxScratch scratch;
    u32 warp_largest[STAGES][PV_WARPS];
    bool seen[STAGES][TILE_KEYS];
    Barrier queries_loaded;         // producer to QK warpgroup, once a split
    Barrier queries_converted;      // likewise, with PRODUCER_CONVERTS
    Barrier queries_free;           // QK warpgroup to producer, once a split
    Barrier loaded[STAGES];         // producer to QK warpgroup
    Barrier weights_ready[STAGES];  // QK warpgroup to PV warpgroups
    Barrier factors_ready[STAGES];  // QK warpgroup to PV warpgroups, by split
    Barrier empty[STAGES];          // PV warpgroups to producer, and to the QK warpgroup for the weights
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

// d += A B^T in one warp, for A of 16 x 16 and B of 8 x 16. Two of them lie as a warp's part of a wgmma does.
template <bool IS_BFLOAT16>
DEVICE void mma_m16n8k16(float* d, const u32 (&a)[4], u32 b_low, u32 b_high) {
#define MMA(TYPES)                                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "     \
        "{%0, %1, %2, %3};"                                                                                      \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), \
          "r"(b_high))
    if constexpr (IS_BFLOAT16) MMA("bf16.bf16");
    else MMA("f16.f16");
#undef MMA
}
