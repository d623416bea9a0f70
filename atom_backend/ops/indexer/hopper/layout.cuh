// Sizes, the kernel's parameter and shared memory. `launch.py` defines the macros, and explains them.

#include "kernels/pipeline.cuh"
#include "kernels/wgmma.cuh"

constexpr int HEAD_DIM = 128, PAGE_KEYS = 64;
constexpr int CODE_BYTES = PAGE_KEYS * HEAD_DIM, SCALE_BYTES = PAGE_KEYS * 4;  // of a page
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP;
constexpr int COLUMNS = TOKENS * HEADS;                            // a consumer's (token, head) pairs
constexpr int TILE_TOKENS = SHARES_PAGES ? CONSUMERS * TOKENS : TOKENS;  // that one read of a page serves
constexpr int PRODUCER_WARP = 0, DESCRIBING_WARP = 1, PREFETCHING_WARP = 3;  // of the first warpgroup
constexpr int QUERIES_BARRIER = 1;                                           // the first of one for each consumer
constexpr int PRICING_BARRIER = QUERIES_BARRIER + CONSUMERS;
static_assert(STAGES % CONSUMERS == 0, "consumers that take turns with the pages must each keep to their own stages");

struct Params {
    TensorMap codes;  // [pages, PAGE_KEYS, HEAD_DIM] of `k_cache`
    const char* k_cache;
    const char* q;
    const float* weights;
    const int* block_table;
    const int* lengths;
    const int* cu_seqlens_q;  // or null, and then each request has `seqlen_q` tokens
    const int* table_rows;    // or null
    const int* q_rows;        // or null
    float* scores;
    int* slab_lengths;
    int* slab_table_rows;
    i64 page_stride, q_token_stride, q_head_stride, weight_stride, table_stride, table_step, score_stride;
    int first_token, rows;  // the slab; `lengths` starts at its first token
    int requests, seqlen_q, table_height, pages, width;
    int most_unscored;  // top-k needs no score of a token that sees no more keys than this
    int q_height;       // the rows of `q` and `weights`
};

struct SharedStorage {
    char queries[CONSUMERS][COLUMNS * HEAD_DIM];
    char codes[STAGES][CODE_BYTES];
    float scales[STAGES][PAGE_KEYS];
    Barrier full[STAGES], empty[STAGES];
    int is_stored[STAGES];  // false if the table names a page that the cache lacks
    u32 warp_costs[THREADS / 32];
    int first_slot, first_unit;  // where this block's share starts
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES, "launch.py must reserve all of SharedStorage");

// A place in the ring of stages.
struct Stage {
    int index, phase;

    METHOD void advance(int steps) {
        index += steps;
        if (index >= STAGES) index -= STAGES, phase ^= 1;
    }
};

// Lane 0's value. It also tells the compiler that all lanes agree, which saves registers and branches.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
