// The shared memory and barriers through which the roles of `attend.cu` hand over tiles.

#include "_runtime/wgmma.cuh"
#include "decode/hopper/call.cuh"

constexpr int STAGES = 2;
constexpr int TILE_KEYS = 64;

// Keys and queries lie as [group of 8 rows][chunk of 64 columns][swizzled block]. The chunk after the latent ones
// holds the rope and, once the logits are taken, the softmax weights.
constexpr int LATENT_CHUNKS = LATENT / 64;
constexpr int CHUNKS = (LATENT + ROPE) / 64;
constexpr int GROUP_BYTES = (LATENT_CHUNKS + 1) * BLOCK_BYTES;
constexpr int WEIGHTS_OFFSET = LATENT_CHUNKS * BLOCK_BYTES;
constexpr int STAGE_BYTES = TILE_KEYS / 8 * GROUP_BYTES;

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
    int has_decay;
};

struct Shared {
    char keys[STAGES][STAGE_BYTES];
    char queries[TILE_ROWS / 8 * GROUP_BYTES];
    StageNotes notes[STAGES];
    float warp_tops[4][TILE_ROWS], warp_totals[4][TILE_ROWS], tops[TILE_ROWS];  // the scorer's own
    Barrier loaded[STAGES];  // loader to scorer
    Barrier empty[STAGES];   // summers to loader
    Barrier queries_free;    // scorer to loader, once a run
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

enum NamedBarrier {
    AMONG_SCORERS = 1,
    AMONG_SUMMERS = 2,                        // one for each of the two
    WEIGHTS_READY = 4,                        // scorer to summers, one for each stage
    FACTORS_READY = WEIGHTS_READY + STAGES,  // likewise, when a run ends
};
constexpr int SCORER_AND_SUMMERS = 3 * WARPGROUP;

// The two query rows that this thread holds in an accumulator's elements 4j to 4j + 3, from an array by row.
DEVICE float2& own_rows(float* by_row, int j) { return reinterpret_cast<float2*>(by_row)[4 * j + threadIdx.x % 4]; }
