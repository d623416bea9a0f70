// The shared memory and barriers through which the roles of `attend.cu` hand over tiles.

#include "_runtime/wgmma.cuh"
#include "decode/hopper/call.cuh"

constexpr int STAGES = 2;
constexpr int TILE_KEYS = 64;
constexpr int SCORING_WARPS = 4, SUMMING_WARPS = 8;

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

// A product's first operand has 64 rows. With fewer query rows than that, keys and values take this place instead.
constexpr bool WIDE = TILE_ROWS == 64;

// A run is the tiles of one unit that this block takes.
enum TileFlag { STARTS_RUN = 1, ENDS_RUN = 2, TAKES_SINK = 4, NO_MORE_TILES = 8, IN_BULK = 16 };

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
};

struct Shared {
    char keys[STAGES][TILE_KEYS * ROW_BYTES];
    char queries[TILE_ROWS * ROW_BYTES];
    StageNotes notes[STAGES];
    // Where the narrow softmax's warps meet, and where the summers' do.
    float warp_tops[SCORING_WARPS][TILE_ROWS], warp_totals[SCORING_WARPS][TILE_ROWS], tops[TILE_ROWS];
    u32 warp_largest[STAGES][SUMMING_WARPS];
    Barrier loaded[STAGES][2];      // loader to scorer, for each part
    Barrier weights_ready[STAGES];  // scorer to summers
    Barrier empty[STAGES][2];       // summers to loader, for each part
    Barrier queries_free;           // scorer to loader, once a run
    Barrier factors_ready[STAGES];  // scorer to summers, for even and odd runs
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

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

// The key of the tile that an element of the logits belongs to.
DEVICE int own_key(int element) {
    const int lane = threadIdx.x % 32;
    return WIDE ? element / 4 * 8 + 2 * (lane % 4) + element % 2
                : 16 * warp_in_group() + lane / 4 + element / 2 % 2 * 8;
}
