// Sizes, shared memory and keys. `launch.py` defines the macros, and explains them.

#include "ops/topk/hopper/ptx.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int FRAGMENT_SIZE = 4 * QUADS;             // entries that a thread can hold in registers
constexpr int CAPACITY = THREADS * FRAGMENT_SIZE;    // entries that a block can select from at once
constexpr int CHUNK = 32 * 32;              // scores that a warp filters at a time, 32 to a lane
constexpr int TILE = WARPS * CHUNK;         // and a block
constexpr int BINS = 4 * THREADS;
constexpr int MOST_CONTENDERS = THREADS / 2;  // scores in the k-th best's bin that the binned method can rank
constexpr int SAMPLES = 128;                // scores that place its bins
constexpr int VECTOR = 16 / SCORE_BYTES;    // scores in 16 bytes

DEVICE u32 word_of(uint4 words, int i) { return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w; }
DEVICE u32 byte_of(u32 word, int i) { return __byte_perm(word, 0, 0x4440 + i); }

#if SCORE_BYTES == 4
using Score = u32;
using Quad = uint4;
DEVICE float to_float(Score score) { return __uint_as_float(score); }
DEVICE Score score_of(Quad quad, int i) { return word_of(quad, i); }
#else
using Score = unsigned short;
using Quad = uint2;
DEVICE float to_float(Score score) { return __uint_as_float(u32(score) << 16); }
DEVICE Score score_of(Quad quad, int i) { return (i < 2 ? quad.x : quad.y) >> (i % 2 * 16); }
#endif

struct SharedStorage {
#if STAGES > 0
    alignas(128) Score chunks[WARPS][STAGES][CHUNK];
    alignas(16) u32 keys[CAPACITY];  // with `positions`: the list of candidates, in the order of their positions
    Barrier chunk_ready[WARPS][STAGES];
    Barrier lists_ready;      // the cluster's other lists have arrived
    u32 tile_sums[2][WARPS];  // alternate, as only one barrier separates two tiles
    u32 list_sizes[2];        // read by the cluster's other blocks; alternate likewise
#endif
    alignas(16) int positions[CAPACITY];
    alignas(16) u32 bins[BINS + 1];  // zero between uses, but for the last, which nothing reads
    alignas(16) u32 finalists[32];
    alignas(16) uint4 threshold_bin;  // its index, the picks still needed from it, and its count
    uint2 margins[WARPS];
    u32 warp_sums[WARPS];
    u32 finalist_count;
#if BINNED
    int pages[THREADS];  // entries of the page table
    float samples[SAMPLES];
    float2 scale;        // from scores to bins
    uint2 contenders[MOST_CONTENDERS];  // columns and keys
    u32 won[THREADS];                   // for each thread, a bit for each of its contenders that is picked
#if SOLO_COLUMNS
    int winners[MOST_CONTENDERS];   // columns
    uint2 joined[MOST_CONTENDERS];  // the whole cluster's contenders
    u32 group_counts[32];           // the running count at the end of each 64 bins
    u32 cluster_counts[3 * 32];     // the sums of those over the cluster, and of one group's even and odd bins
    u32 earlier_picks;              // the sure picks of the cluster's earlier blocks
    u32 plateau_counts;             // the block's scores above a plateau and, in the high half, on it
#endif
#endif
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES, "launch.py must reserve all of Shared");

DEVICE SharedStorage& shared() {
    extern __shared__ __align__(128) unsigned char shared_bytes[];
    return *reinterpret_cast<SharedStorage*>(shared_bytes);
}

DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

// A key is an unsigned number that ranks as its score does. 0 marks no score, and 1 is NaN.
constexpr u32 NO_KEY = 0;
constexpr u32 KEY_OFFSET = 2;
constexpr u32 NEGATIVE_INFINITY_KEY = 0x007fffffu + KEY_OFFSET;
constexpr u32 NEGATIVE_ZERO_KEY = 0x7fffffffu + KEY_OFFSET;  // no score has it

DEVICE u32 key_of(Score score) {
    // Adding zero turns -0 into +0, and every NaN into 0x7fffffff, which the offset wraps round to the bottom.
    const u32 bits = __float_as_uint(__fadd_rn(to_float(score), 0.0f));
    return (bits ^ (u32(int(bits) >> 31) | 0x80000000u)) + KEY_OFFSET;
}

// The number, never -0, that exactly the scores with keys above `key` exceed. `key` is at least that of -inf.
DEVICE float value_of(u32 key) {
    const u32 bits = key - (key == NEGATIVE_ZERO_KEY) - KEY_OFFSET;
    return __uint_as_float(int(bits) < 0 ? bits ^ 0x80000000u : ~bits);
}

struct Prefix {
    u32 before, total;
};

// Sums over the block, with one barrier. Another barrier must pass before `warp_sums` is used again.
DEVICE Prefix block_prefix(u32 value, u32* warp_sums) {
    const u32 running = running_sum(value);
    if (lane() == 31) warp_sums[warp()] = running;
    __syncthreads();
    const u32 sum = lane() < WARPS ? warp_sums[lane()] : 0;
    const u32 earlier_warps = __reduce_add_sync(ALL_LANES, lane() < warp() ? sum : 0);
    return {running - value + earlier_warps, __reduce_add_sync(ALL_LANES, sum)};
}
