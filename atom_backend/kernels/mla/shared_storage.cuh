// The pipeline's stages in shared memory, and the barriers through which the roles hand over tiles of 16-bit keys.

#include "kernels/cluster.cuh"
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
constexpr int FRONT_BYTES = TILE_KEYS / 8 * group_bytes(FRONT), BACK_BYTES = TILE_KEYS / 8 * group_bytes(BACK);
constexpr int WEIGHTS_OFFSET = HALF_CHUNKS * BLOCK_BYTES;  // in the back

// Each part has a ring of buffers. A back leaves its buffer late, so with THIRD_BACK it has one more, and a slow gather
// can start sooner. A wide tile makes room for that by keeping its queries' front in the QK warpgroup's registers. That
// front passes through the backs' ring, ahead of each split's keys.
constexpr int BACKS = STAGES + THIRD_BACK;
constexpr bool FRONT_IN_REGISTERS = THIRD_BACK && WIDE;
constexpr int FRONT_ROWS = FRONT_IN_REGISTERS ? 0 : TILE_ROWS;  // of the queries, in `SharedStorage::queries`

// With TWO_QUERIES, even and odd splits each have a buffer of queries, so that none waits for the one before to end.
constexpr int QUERY_BUFFERS = 1 + TWO_QUERIES;

// PAIRED blocks are a cluster of two that walk the same tiles for different query rows, and write to each other's
// buffers. So a buffer is empty only once both have released it.
DEVICE int partner() { return blockIdx.y ^ 1; }
constexpr int RELEASES = PV_THREADS + (PAIRED ? PV_WARPS : 0);

// The third buffer lets a tile's back start before its front, unless the tile must wait for its queries.
DEVICE bool comes_back_first(int flags) { return THIRD_BACK && (TWO_QUERIES || !(flags & STARTS_SPLIT)); }

// Where a tile lies.
struct Buffers {
    int stage, back;

    METHOD int of(int part) const { return THIRD_BACK && part == BACK ? back : stage; }
};

// How far a role has come in the rings.
struct Cursor {
    u32 tiles = 0, backs = 0;

    METHOD int stage() const { return tiles % STAGES; }
    METHOD Buffers buffers() const { return {stage(), int(backs % BACKS)}; }
    METHOD int phase(int part) const { return THIRD_BACK && part == BACK ? backs / BACKS : tiles / STAGES; }
    METHOD Cursor previous() const { return {tiles - 1, backs - 1}; }
    METHOD void advance() { ++tiles, ++backs; }
    METHOD void pass_queries() { ++backs; }
};

struct SharedStorage {
#if THIRD_BACK
    char fronts[STAGES][FRONT_BYTES], backs[BACKS][BACK_BYTES];
#else
    char keys[STAGES][FRONT_BYTES + BACK_BYTES];
#endif
#if THIRD_BACK && WIDE
    char queries[BACK_BYTES];
    union {
        StageMeta meta[STAGES];
        SoftmaxScratch scratch;  // which wide tiles do not use, and have no room for
    };
#else
    char queries[QUERY_BUFFERS * TILE_ROWS * ROW_BYTES];
    StageMeta meta[STAGES];
    SoftmaxScratch scratch;
#endif
    u32 warp_largest[STAGES][PV_WARPS];
    Barrier loaded[BACKS][2];               // producer to QK warpgroup, for each part
    Barrier weights_ready[STAGES];          // QK warpgroup to PV warpgroups
    Barrier empty[BACKS][2];                // PV warpgroups to producer, for each part
    Barrier logits_issued[1 + THIRD_BACK];  // QK warpgroup to PV warpgroups, with HOLDS_BACK; see pv_warpgroup.cuh
    Barrier queries_free;                   // QK warpgroup to producer, once a split
    Barrier factors_ready[STAGES];          // QK warpgroup to PV warpgroups, for even and odd splits
#if TWO_QUERIES
    Barrier odd_queries_free;

    METHOD Barrier& queries_free_of(u32 split) { return split % 2 ? odd_queries_free : queries_free; }
#else
    METHOD Barrier& queries_free_of(u32) { return queries_free; }
#endif
    METHOD char* queries_of(u32 split) { return queries + split % QUERY_BUFFERS * TILE_ROWS * ROW_BYTES; }

#if THIRD_BACK
    METHOD char* keys_in(Buffers in, int part) { return part == FRONT ? fronts[in.stage] : backs[in.back]; }
    METHOD u32 address_in(Buffers in, int part) { return shared_address(keys_in(in, part)); }
#else
    METHOD char* keys_in(Buffers in, int part) { return keys[in.stage] + part_offset(part, TILE_KEYS); }
    METHOD u32 address_in(Buffers in, int part) { return shared_address(keys[in.stage]) + part * FRONT_BYTES; }
#endif
    METHOD Barrier& loaded_at(Cursor at, int part) { return loaded[at.buffers().of(part)][part]; }
    METHOD void wait_until_loaded(Cursor at, int part) { loaded_at(at, part).wait(at.phase(part)); }
    METHOD void wait_until_empty(Cursor at, int part) { empty[at.buffers().of(part)][part].wait(at.phase(part) - 1); }
    METHOD void release(Buffers in, int part) {
        empty[in.of(part)][part].arrive();
        if constexpr (PAIRED) arrive_in_block(empty[in.of(part)][part], partner());
    }
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
