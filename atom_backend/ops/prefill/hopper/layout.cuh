// What the roles of the Hopper prefill kernel share: its arguments, its tiles and its shared memory.
// `launch.py` defines the macros.

#include "kernels/merge.cuh"
#include "ops/prefill/hopper/instructions.cuh"

constexpr int CONSUMER_WARPS = 8;
constexpr int WARP_ROWS = TILE_ROWS / CONSUMER_WARPS;
constexpr int STAGES = 2;
constexpr int WORK_STAGES = 4;

// A tile is stored as panels of 64 columns: rows of 128 bytes, whose 16-byte vectors are swizzled by the row's number.
constexpr int PANEL_COLUMNS = 64;
constexpr int ROW_BYTES = 128;
constexpr int Q_PANEL_BYTES = TILE_ROWS * ROW_BYTES;
constexpr int KV_PANEL_BYTES = TILE_KEYS * ROW_BYTES;
constexpr int QK_PANELS = QK_DIM / PANEL_COLUMNS;
constexpr int V_PANELS = V_DIM / PANEL_COLUMNS;

DEVICE u32 swizzled(u32 panel, int row, int vector) { return panel + row * ROW_BYTES + (vector ^ row % 8) * 16; }

// Some rows of a tile that was split. Each split has TILE_ROWS partial rows, which follow those of the one before.
struct alignas(16) SplitRows {
    int first_token, head, first_partial_row;
    short count, splits;
};

struct Arguments {  // `ARGUMENTS` in launch.py
    TensorMap q, q_rope, k, k_rope, v;  // the rope maps give the last panel, and repeat the others if q or k is whole
    Strided<Element> out, state;
    Strided<float> out_lse, state_lse;
    const int *cu_seqlens_q, *cu_seqlens_k;
    const float* sink;
    // Zeroed: one for the work queue, then, unless the combine follows, one for each warp of each partial result.
    // If null, the blocks take the queue's places in turn.
    int* counters;
    SplitRows* shares;      // for each partial result, the rows that the combine joins there; null if none follows
    float2* partial_stats;  // for each partial row, its LSE and the factor on its output
    Element* partial_out;   // in float16; null if no tile may be split
    float join_steps;       // how long the join takes for each split, in key tiles
    float scale_log2;
    float headroom;  // how far a score may pass its row's max before that rises
    int causal, requests, q_tokens, k_tokens, state_tokens, heads, heads_per_kv_head, sm_count;
    int q_rope_column, k_rope_column, last_k_rope_head;  // in those maps
    int log2_tile_rows;  // of TILE_ROWS or, where SMs would be idle, of half as many
};

// A request, or the rows before the first or after the last.
struct Segment {
    int q_start, q_rows, k_start, keys;
    int splits;  // of each of its tiles
};

// One tile of one head, over all the keys that it sees or over one split of them.
struct Work {
    int first_row, rows;  // 0 rows: the queue is empty
    int head;
    int first_key, keys;  // counted in k
    int reach;            // row i sees min(keys, reach + i) of them
    int split, splits;
    int first_partial;  // where the tile's splits leave their results
};

// The barriers of a buffer that the producer fills and the consumers empty. Its n-th use takes stage n % DEPTH.
// The first LANES lanes of a warp arrive for it: all of them, where they read or write the buffer themselves.
template <int DEPTH, int LANES = 1>
struct Ring {
    Barrier fulls[DEPTH], empties[DEPTH];

    METHOD void init() {
        for (int stage = 0; stage < DEPTH; ++stage) {
            fulls[stage].init(LANES);
            empties[stage].init(LANES * CONSUMER_WARPS);
        }
    }
    METHOD Barrier& full(u32 use) { return fulls[use % DEPTH]; }
    METHOD void wait_until_full(u32 use) { full(use).wait(use / DEPTH); }
    METHOD void wait_until_empty(u32 use) { empties[use % DEPTH].wait(use / DEPTH - 1); }
    METHOD void release(u32 use) {
        if (threadIdx.x % 32 < LANES) empties[use % DEPTH].arrive();
    }
};

struct SharedStorage {
    char q[QK_PANELS * Q_PANEL_BYTES];
    char k[STAGES][QK_PANELS * KV_PANEL_BYTES];
    char v[STAGES][V_PANELS * KV_PANEL_BYTES];
    char out[CONSUMER_WARPS][WARP_ROWS * ROW_BYTES];  // a warp's output passes through, a panel at a time
    Work work[WORK_STAGES];
    Segment segments[32];  // that the producer's lanes read last, and have no registers for
    Ring<WORK_STAGES, 32> work_ring;
    Ring<1> q_ring;
    Ring<STAGES> k_ring, v_ring;
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
