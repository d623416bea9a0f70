// The MLA main loop, which dense and sparse attention share. A block's four warpgroups have three roles:
//
//     producer       loads a tile of keys into a stage of shared memory; each operation has its own
//     QK warpgroup   computes the tile's logits, S = Q K^T, and their online softmax weights, P
//     PV warpgroups  accumulate O += P V, each for half of the latent, and write it out
//
// This file has what they tell each other about a tile, and which of its logits a thread holds.
// A wgmma's first operand has 64 rows. They are query rows in a WIDE variant, and otherwise keys or values (swap AB).

#include "kernels/wgmma.cuh"
#include "kernels/mla/rows.cuh"

constexpr int TILE_KEYS = 64;
constexpr int QK_WARPS = 4, PV_WARPS = 8;
// Every thread arrives at a barrier for itself: racecheck cannot follow one lane that arrives for its warp.
constexpr int QK_THREADS = WARPGROUP, PV_THREADS = 2 * WARPGROUP;

// A work item is some query rows against all their keys. A split is the tiles of it that this block takes in one go,
// which may be all of them.
enum TileFlag { STARTS_SPLIT = 1, ENDS_SPLIT = 2, TAKES_SINK = 4, NO_MORE_TILES = 8, BY_TMA = 16 };
// In batch-invariant mode, splits begin at fixed keys. See ops/decode/hopper/invariant/load_splits.cuh.
enum InvariantFlag { KEEPS_QUERIES = 32, IN_FIRST_SPLIT_GROUP = 64, ENDS_SPLIT_GROUP = 128, ENDS_ITEM = 256 };
// Decode may load a split in ranges of keys. See ops/decode/hopper/tile_scheduler.cuh.
enum RangeFlag { ENDS_RANGE = 512, IN_LAST_RANGE = 1024 };
// Only a few of a bundle's rows hold the tile. See narrow_tiles.cuh.
enum BundleFlag { IN_ONE_BAND = 2048 };

struct alignas(16) Tile {
    int flags, first_key, length, first_row;
    QuerySpan span;
    int slot;  // of the split's partial result, or -1 if the split is the whole work item
#if BUNDLED
    int first_holder_row, holder_rows;  // of the members that hold these keys
    int new_tokens;                     // of the first of them, whose `length` this is
#endif
};

struct alignas(16) StageMeta {
    Tile tile;                // from the producer
    float decay[TILE_ROWS];   // from the QK warpgroup: what the accumulator shrinks by, if `has_decay`
    float factor[TILE_ROWS];  // from the QK warpgroup, when a split ends: what normalises each row,
    Element* out[TILE_ROWS];  // and where it goes; null for padding
    int has_decay[QK_WARPS];  // by warp
#if BATCH_INVARIANT
    float lse[TILE_ROWS];    // from the QK warpgroup, which runs ahead while the PV ones still read partial results
    u32 largest[TILE_ROWS];  // among the PV warpgroups; the QK warpgroup clears it
#endif
};

// Where the QK warps exchange their row maxima and sums. A WIDE variant does so only in narrow_tiles.cuh.
struct SoftmaxScratch {
    float warp_maxes[QK_WARPS][TILE_ROWS], warp_sums[QK_WARPS][TILE_ROWS], row_maxes[TILE_ROWS];
};

enum NamedBarrier { QK_BARRIER = 1, PV_BARRIER };

// The query rows of which a thread holds a part, in the logits and in the accumulator.
constexpr int OWN_ROWS = WIDE ? 2 : TILE_ROWS / 4;

DEVICE int warp_in_group() { return threadIdx.x / 32 % 4; }

// With the keys on M: the row that is a thread's `index`th, and the index of an accumulator's element.
DEVICE int narrow_row(int index) { return index / 2 * 8 + 2 * (threadIdx.x % 4) + index % 2; }
DEVICE constexpr int narrow_index(int element) { return element / 4 * 2 + element % 2; }

// The same for this variant's layout.
DEVICE int own_row(int index) {
    return WIDE ? 16 * warp_in_group() + threadIdx.x % 32 / 4 + 8 * index : narrow_row(index);
}
DEVICE constexpr int row_index(int element) { return WIDE ? element / 2 % 2 : narrow_index(element); }

// The key of the tile that an element of the logits belongs to. The step from the thread's first key is a constant.
#if PAIRED_KEYS  // see ops/decode/hopper/fp8/shared_storage.cuh
DEVICE int first_own_key() { return 16 * warp_in_group() + threadIdx.x % 32 / 4 * 2; }
DEVICE constexpr int key_step(int element) { return element / 2 % 2; }
#else
DEVICE int first_own_key() { return WIDE ? 2 * (threadIdx.x % 4) : 16 * warp_in_group() + threadIdx.x % 32 / 4; }
DEVICE constexpr int key_step(int element) { return WIDE ? element / 4 * 8 + element % 2 : element / 2 % 2 * 8; }
#endif
DEVICE int own_key(int element) { return first_own_key() + key_step(element); }
