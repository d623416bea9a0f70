// The shared memory and barriers through which the roles of `fp8/attend.cu` hand over tiles.

#include "kernels/mla/tile.cuh"

// Whether the usual tile takes a short way through the QK and PV warpgroups. Only at 64 rows do they set the pace. The
// lazy softmax's FMA saves a rounding in some tiles and not in others, so a row's bits depend on its neighbours; and it
// knows nothing of a bundle's mask.
constexpr bool HAS_SHORT_WAY = LAZY_SOFTMAX && !BUNDLED;

// Keys stay in fp8. A key of 576 bytes ends within a line of 128, but a pair of keys does not, so TMA copies pairs:
// [group of 16 keys][line of a pair][swizzled block of 8 pairs]. A wgmma takes a group's even keys, then its odd ones.
constexpr int WIDTH = LATENT + ROPE;
static_assert(PAIRED_KEYS && 2 * WIDTH % 128 == 0);

// In a stage. The same key's next 128 bytes lie BLOCK_BYTES further on.
DEVICE u32 key_offset(u32 key, u32 byte) {
    const u32 in_pair = key % 2 * WIDTH + byte;
    return key / 16 * 16 * WIDTH + in_pair / 128 * BLOCK_BYTES + swizzled_offset(key % 16 / 2, in_pair % 128 / 16) +
           byte % 16;
}

DEVICE u32 key_in_place(u32 place) { return place % 8 * 2 + place / 8; }  // of a wgmma's 16

// Queries lie in float16, unless they come in fp8, as [group of 8 rows][chunk of 128 bytes][swizzled block].
constexpr int QUERY_COLUMNS = FP8_QUERIES ? 128 : 64;  // in a chunk
constexpr int QUERY_CHUNKS = (WIDTH + QUERY_COLUMNS - 1) / QUERY_COLUMNS;
constexpr int QUERY_GROUP_BYTES = QUERY_CHUNKS * BLOCK_BYTES;

// Whether the QK warpgroup issues six wgmmas at a time. To widen the keys for four and issue those takes longer than
// the tensor cores need for them. More than six would spill registers, and with float16 queries even six do.
constexpr bool LONG_CHUNKS = HAS_SHORT_WAY && BFLOAT16 && !FP8_QUERIES && WIDTH % (6 * 16) == 0;

// A tile's stage, and the phase of that stage's barriers. It steps without a division.
struct Turn {
    int stage, phase;

    static METHOD Turn of(u32 step) { return {int(step % STAGES), int(step / STAGES)}; }
    METHOD u32 step() const { return phase * STAGES + stage; }
    METHOD Turn next() const { return {stage + 1 == STAGES ? 0 : stage + 1, phase + (stage + 1 == STAGES)}; }
};

struct SharedStorage {
    char queries[TILE_ROWS / 8 * QUERY_GROUP_BYTES];
    char weights[STAGES][TILE_ROWS / 8 * BLOCK_BYTES];
    char keys[STAGES][TILE_KEYS * WIDTH];
    StageMeta meta[STAGES];
    SoftmaxScratch scratch;
    u32 warp_largest[STAGES][PV_WARPS];
    Barrier described[STAGES];      // producer to QK warpgroup, which fetches a split's queries while its keys travel
    Barrier loaded[STAGES];         // producer to QK warpgroup; on the short way, both go to the PV warpgroups too
    Barrier weights_ready[STAGES];  // QK warpgroup to PV warpgroups
    Barrier factors_ready[STAGES];  // QK warpgroup to PV warpgroups, by split
    Barrier empty[STAGES];          // PV warpgroups to producer
    float shrunk_by[TILE_ROWS];     // what each row of queries was divided by; see queries.cuh
    int usual_tiles[STAGES];        // from the producer: how many of a split's tiles, from its first, hide no key
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
