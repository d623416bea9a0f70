// The pipeline's stages in shared memory, and the barriers through which the roles hand over tiles of 16-bit keys.

#include "kernels/mla/tile.cuh"

constexpr int STAGES = 2;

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
constexpr int WEIGHTS_OFFSET = HALF_CHUNKS * BLOCK_BYTES;  // in the back

// Each part has a ring of buffers. A held-back part leaves its buffer late, so with only two, the next load but one
// cannot start in time.
constexpr int BACKS = STAGES + THIRD_BACK;
// A wide tile makes room for the third by keeping its queries' front in registers. That passes through the backs' ring,
// ahead of each split's keys.
constexpr bool FRONT_IN_REGISTERS = THIRD_BACK && WIDE;
constexpr int FRONT_BYTES = TILE_KEYS / 8 * group_bytes(FRONT), BACK_BYTES = TILE_KEYS / 8 * group_bytes(BACK);

// Within a split, the back's buffer then falls empty before the front's.
DEVICE bool comes_back_first(int flags) { return THIRD_BACK && !(flags & STARTS_SPLIT); }

// How far a role has come in the rings.
struct Cursor {
    u32 tiles = 0, backs = 0;

    METHOD int stage() const { return tiles % STAGES; }
    METHOD int buffer(int part) const { return THIRD_BACK && part == BACK ? backs % BACKS : stage(); }
    METHOD int phase(int part) const { return THIRD_BACK && part == BACK ? backs / BACKS : tiles / STAGES; }
    METHOD void advance() { ++tiles, ++backs; }
    METHOD Cursor previous() const { return {tiles - 1, backs - 1}; }
};

DEVICE void arrive_for_tile(Barrier& barrier) {
    if constexpr (WARP_ARRIVES) barrier.arrive_as_warp(true);
    else barrier.arrive();
}

DEVICE void arrive_for_tile_if(Barrier& barrier, bool wanted) {
    if constexpr (WARP_ARRIVES) barrier.arrive_as_warp(wanted);
    else barrier.arrive_if(wanted);
}

struct SharedStorage {
#if THIRD_BACK
    char fronts[STAGES][FRONT_BYTES], backs[BACKS][BACK_BYTES];
#else
    char keys[STAGES][TILE_KEYS * ROW_BYTES];
#endif
#if THIRD_BACK && WIDE
    char queries[BACK_BYTES];
    union {
        StageMeta meta[STAGES];
        SoftmaxScratch scratch;  // unused
    };
#else
    char queries[TILE_ROWS * ROW_BYTES];
    StageMeta meta[STAGES];
    SoftmaxScratch scratch;
#endif
    u32 warp_largest[STAGES][PV_WARPS];
    Barrier loaded[BACKS][2];       // producer to QK warpgroup, for each part
    Barrier weights_ready[STAGES];  // QK warpgroup to PV warpgroups
    Barrier empty[BACKS][2];        // PV warpgroups to producer, for each part
    Barrier issued[1 + THIRD_BACK];  // QK warpgroup to PV warpgroups with HOLDS_BACK; the other way with TAKES_TURNS
    Barrier queries_free;           // QK warpgroup to producer, once a split
    Barrier factors_ready[STAGES];  // QK warpgroup to PV warpgroups, for even and odd splits

#if THIRD_BACK
    METHOD char* keys_at(const Cursor& at, int part) {
        return part == FRONT ? fronts[at.stage()] : backs[at.buffer(BACK)];
    }
#else
    METHOD char* keys_at(const Cursor& at, int part) { return keys[at.stage()] + part_offset(part, TILE_KEYS); }
#endif
    METHOD char* queries_of(int part) { return queries + (FRONT_IN_REGISTERS ? 0 : part_offset(part, TILE_ROWS)); }
    METHOD Barrier& loaded_at(const Cursor& at, int part) { return loaded[at.buffer(part)][part]; }
    METHOD Barrier& empty_at(const Cursor& at, int part) { return empty[at.buffer(part)][part]; }
    METHOD void wait_until_loaded(const Cursor& at, int part) { loaded_at(at, part).wait(at.phase(part)); }
    METHOD void wait_until_empty(const Cursor& at, int part) { empty_at(at, part).wait(at.phase(part) - 1); }
};
constexpr int ISSUING_THREADS = TAKES_TURNS ? PV_THREADS : QK_THREADS;
static_assert(!(TAKES_TURNS && HOLDS_BACK));
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
