// Finds a tile's keys in their cache, and moves them into a stage.

#include "sparse/hopper/walk.cuh"

constexpr bool HAS_FP8 = FP8_CACHE || FORMAT != PLAIN;
constexpr int V4_ROW_BYTES = 576;
constexpr int KEY_BYTES = FORMAT == DEEPSEEK_V32  ? 656
                          : FORMAT == DEEPSEEK_V4 ? V4_ROW_BYTES
                                                  : (LATENT + ROPE) * (FP8_CACHE ? 1 : 2);

// A pass moves four keys of each warp: eight neighbouring lanes take the eight vectors of one key's chunk.
constexpr int PASSES = WARP_KEYS / 4;

template <class Value>
DEVICE Value of_pass(Value planned, int pass) { return __shfl_sync(ALL_LANES, planned, 4 * pass + threadIdx.x % 32 / 8); }

// Where this thread's vector of a chunk goes.
DEVICE u32 place_in(u32 stage_keys, int chunk, int pass) {
    const u32 first_key = threadIdx.x / 32 * WARP_KEYS + threadIdx.x % 32 / 8, part = chunk >= HALF_CHUNKS;
    const u32 in_block = swizzled_offset(first_key % 8, threadIdx.x % 8) ^ swizzled_offset(pass % 2 * 4, 0);
    return stage_keys + part_offset(part, TILE_KEYS) + (first_key / 8 + pass / 2) * group_bytes(part) +
           (chunk - first_chunk(part)) * BLOCK_BYTES + in_block;
}

DEVICE void prefetch_bytes(const void* start, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
}

// A step whose slots have become addresses.
struct Located {
    int token, flags;
    u64 key, v4_scales;  // of this lane's key. The first is 0 if it is skipped.

    METHOD Located(const SparseCall& call, const Step& step) : token(step.token), flags(step.flags) {
        const Source& source = call.sources[(flags & IN_EXTRA) != 0];
        const u64 page = u64(source.cache) + source.page_size.quotient(step.slot) * source.page_bytes;
        const int row = source.page_size.remainder(step.slot);
        key = u32(step.slot) < source.slots ? page + row * source.row_bytes : 0;
        v4_scales = page + i64(source.page_size.value) * V4_ROW_BYTES + i64(row) * 8;
    }

    METHOD void prefetch() const {
#if PREFETCH == 1
        if (threadIdx.x % 32 >= WARP_KEYS || !key) return;
        if (FORMAT == DEEPSEEK_V4) prefetch_line(reinterpret_cast<const void*>(v4_scales));
        prefetch_bytes(reinterpret_cast<const void*>(key), KEY_BYTES);
#elif PREFETCH >= 2
        if (!key) return;
        constexpr int STEP = PREFETCH == 2 ? 128 : 64, WAYS = 32 / WARP_KEYS;
        if (FORMAT == DEEPSEEK_V4 && threadIdx.x % 32 < WARP_KEYS) prefetch_line(reinterpret_cast<const void*>(v4_scales));
#pragma unroll
        for (int at = 0; at < KEY_BYTES + STEP - 16; at += WAYS * STEP) {
            const u64 line = (key & ~u64(STEP - 1)) + at + threadIdx.x % 32 / WARP_KEYS * STEP;
            if (line < key + KEY_BYTES) prefetch_line(reinterpret_cast<const void*>(line));
        }
#endif
    }

    // Copies chunks of 16-bit values that lie `offset` bytes into each key. Skipped keys arrive as zeros.
    METHOD void copy(u32 stage_keys, int first, int end, int offset, u64 policy) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const u64 start = of_pass(key, pass);
#pragma unroll
            for (int chunk = first; chunk < end; ++chunk) {
                const u64 from = start + threadIdx.x % 8 * 16 + offset + 128 * (chunk - first);
#if HINT
                asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                             ::"r"(place_in(stage_keys, chunk, pass)), "l"(from), "r"(start ? 16 : 0), "l"(policy)
                             : "memory");
#else
                copy_vector(place_in(stage_keys, chunk, pass), reinterpret_cast<const void*>(from), start);
#endif
            }
        }
    }
};
