// The shared memory and barriers through which the roles of `attend.cu` hand over tiles.

#include "_runtime/wgmma.cuh"
#include "decode/hopper/call.cuh"

constexpr int STAGES = 2;
constexpr int TILE_KEYS = 64;
constexpr int SUMMING_WARPS = 8;

// Keys and queries lie as [group of 8 rows][chunk of 64 columns][swizzled block]. The chunk after the latent ones
// holds the rope and, once the logits are taken, the softmax weights.
constexpr int LATENT_CHUNKS = LATENT / 64;
constexpr int CHUNKS = (LATENT + ROPE) / 64;
constexpr int GROUP_BYTES = (LATENT_CHUNKS + 1) * BLOCK_BYTES;
constexpr int WEIGHTS_OFFSET = LATENT_CHUNKS * BLOCK_BYTES;
constexpr int STAGE_BYTES = TILE_KEYS / 8 * GROUP_BYTES;

// A product's first operand has 64 rows. With fewer query rows than that, keys and values take this place instead.
constexpr bool WIDE = TILE_ROWS == 64;

// A run is the tiles of one unit that this block takes.
enum TileFlag { STARTS_RUN = 1, ENDS_RUN = 2, TAKES_SINK = 4, NO_MORE_TILES = 8 };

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
    int has_decay[4];         // by warp
};

struct Shared {
    char keys[STAGES][STAGE_BYTES];
    char queries[TILE_ROWS / 8 * GROUP_BYTES];
    StageNotes notes[STAGES];
    float warp_tops[4][TILE_ROWS], warp_totals[4][TILE_ROWS], tops[TILE_ROWS];  // the narrow softmax's own
    alignas(16) u32 warp_largest[SUMMING_WARPS];                                // the summers' own
    Barrier loaded[STAGES];  // loader to scorer
    Barrier empty[STAGES];   // summers to loader
    Barrier queries_free;    // scorer to loader, once a run
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

enum NamedBarrier {
    AMONG_SCORERS = 1,
    AMONG_SUMMERS = 2,
    WEIGHTS_READY = 3,                       // scorer to summers, one for each stage
    FACTORS_READY = WEIGHTS_READY + STAGES,  // likewise, when a run ends
};
constexpr int SCORER_AND_SUMMERS = 3 * WARPGROUP;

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
