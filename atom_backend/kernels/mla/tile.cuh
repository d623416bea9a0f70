// What the roles of a decode kernel tell each other about a tile of keys, and which of its logits a thread holds.
//
// A product's first operand has 64 rows. They are query rows in a WIDE variant, and otherwise keys or values.

#include "kernels/wgmma.cuh"
#include "kernels/mla/call.cuh"

constexpr int TILE_KEYS = 64;
constexpr int SCORING_WARPS = 4, SUMMING_WARPS = 8;
// Every thread arrives at a barrier for itself: racecheck cannot follow one lane that arrives for its warp.
constexpr int SCORING_THREADS = WARPGROUP, SUMMING_THREADS = 2 * WARPGROUP;

// A run is the tiles of one unit that this block takes.
enum TileFlag { STARTS_RUN = 1, ENDS_RUN = 2, TAKES_SINK = 4, NO_MORE_TILES = 8, IN_BULK = 16 };
// In batch-invariant mode, each piece is a run. See ops/decode/hopper/invariant/runs.cuh.
enum PieceFlag { KEEPS_QUERIES = 32, IN_FIRST_CHAPTER = 64, ENDS_CHAPTER = 128, ENDS_UNIT = 256 };

struct alignas(16) Tile {
    int flags, first_key, length, first_row;
    QuerySpan span;
    int slot;  // of the run's piece, or -1 if the run is the whole unit
};

struct alignas(16) StageNotes {
    Tile tile;                // from the loader
    float decay[TILE_ROWS];   // from the scorer: what the sums so far shrink by, if `has_decay`
    float factor[TILE_ROWS];  // from the scorer, when a run ends: what normalises each row,
    Element* out[TILE_ROWS];  // and where it goes; null for padding
    int has_decay[SCORING_WARPS];  // by warp
#if BATCH_INVARIANT
    float lse[TILE_ROWS];    // from the scorer, which runs ahead while the summers still read the ring
    u32 largest[TILE_ROWS];  // among the summers; the scorer clears it
#endif
};

// Where the narrow softmax's warps meet.
struct SoftmaxMeeting {
    float warp_tops[SCORING_WARPS][TILE_ROWS], warp_totals[SCORING_WARPS][TILE_ROWS], tops[TILE_ROWS];
};

enum NamedBarrier { AMONG_SCORERS = 1, AMONG_SUMMERS };

// The query rows of which a thread holds a part, in the logits and in the sums.
constexpr int OWN_ROWS = WIDE ? 2 : TILE_ROWS / 4;

DEVICE int warp_in_group() { return threadIdx.x / 32 % 4; }

DEVICE int own_row(int index) {
    const int lane = threadIdx.x % 32;
    return WIDE ? 16 * warp_in_group() + lane / 4 + 8 * index : index / 2 * 8 + 2 * (lane % 4) + index % 2;
}

// Which of them an accumulator's element belongs to.
DEVICE constexpr int row_index(int element) { return WIDE ? element / 2 % 2 : element / 4 * 2 + element % 2; }

// The key of the tile that an element of the logits belongs to. The step from the thread's first key is a constant.
DEVICE int first_own_key() { return WIDE ? 2 * (threadIdx.x % 4) : 16 * warp_in_group() + threadIdx.x % 32 / 4; }
DEVICE constexpr int key_step(int element) { return WIDE ? element / 4 * 8 + element % 2 : element / 2 % 2 * 8; }
DEVICE int own_key(int element) { return first_own_key() + key_step(element); }
