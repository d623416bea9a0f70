// Lays a split's queries out for wgmmas with fp8 keys. 16-bit ones become float16, in the widened keys' order.

#include "ops/decode/hopper/fp8/shared_storage.cuh"
#include "ops/decode/hopper/tile_scheduler.cuh"

constexpr bool CONVERTS_QUERIES = BFLOAT16 && !FP8_QUERIES;
constexpr int QUERY_PASSES = TILE_ROWS / PASS_ROWS;
// The QK warpgroup has registers for two passes at a time. The PV warpgroups have no work before a block's first split,
// so there each takes one of the other two.
constexpr bool PV_STAGES_QUERIES = HAS_SHORT_WAY && !FP8_QUERIES;
constexpr int PASSES_AT_ONCE = QUERY_PASSES > 2 && !FP8_QUERIES ? 2 : QUERY_PASSES;

// The power of two that bfloat16 queries are multiplied by, so that a logit, in log2, is a half to a quarter of the
// product. What float16 then rounds off moves no logit by 2^-12. A row that would overflow gets a smaller one.
DEVICE float query_factor(float logit_factor) {
    const u32 exponent = __float_as_uint(logit_factor) >> 23 & 255;
    return CONVERTS_QUERIES ? __uint_as_float(min(exponent + 2, 253u) << 23) : 1.0f;
}

// Of two pairs of bfloat16, half by half. The signs mean nothing.
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
    u32 larger;
    asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    return larger;
}

DEVICE u32 largest_magnitudes(const uint4 (&vectors)[QUERY_CHUNKS]) {
    u32 largest = 0;
#pragma unroll
    for (const uint4& pairs : vectors)
        largest = larger_magnitudes(
            largest, larger_magnitudes(larger_magnitudes(pairs.x, pairs.y), larger_magnitudes(pairs.z, pairs.w)));
    return largest;
}

// The largest power of two that leaves this pair of bfloat16 below 2^16, where float16 holds them all.
DEVICE float largest_factor(u32 pair) {
    const u32 exponent = max(pair >> 7 & 255, pair >> 23 & 255);
    return __uint_as_float(min(2 * 127 + 15 - exponent, 254u) << 23);
}

DEVICE u32 as_float16_pair(u32 pair, float factor) {
    if (!BFLOAT16) return pair;
    return pack_pair<false>(__uint_as_float(pair << 16) * factor, __uint_as_float(pair & 0xffff0000u) * factor);
}

// A thread widens four neighbouring columns of a key, which the wgmma takes for two pairs that are eight columns
// apart. So of each 16 columns, the even pairs go first and the odd pairs last.
DEVICE void store_query_vector(char* block, int row, int vector, uint4 pairs, float factor) {
    if constexpr (FP8_QUERIES) return void(*reinterpret_cast<uint4*>(block + swizzled_offset(row, vector)) = pairs);
    char* half = block + vector % 2 * 8;
    *reinterpret_cast<uint2*>(half + swizzled_offset(row, vector & ~1)) = {as_float16_pair(pairs.x, factor),
                                                                           as_float16_pair(pairs.z, factor)};
    *reinterpret_cast<uint2*>(half + swizzled_offset(row, vector | 1)) = {as_float16_pair(pairs.y, factor),
                                                                          as_float16_pair(pairs.w, factor)};
}

// Eight neighbouring threads take a row.
DEVICE void load_query_row(uint4 (&vectors)[QUERY_CHUNKS], const QueryRow& row) {
    const u32 vector = threadIdx.x % 8;
#pragma unroll
    for (int chunk = 0; chunk < QUERY_CHUNKS; ++chunk) {
        const Element* from = chunk < LATENT / QUERY_COLUMNS ? row.latent + 64 * chunk : row.rope;
        const bool real = row.real && (8 * chunk + vector) * QUERY_COLUMNS / 8 < WIDTH;
        vectors[chunk] = load_if(real, reinterpret_cast<const uint4*>(from) + vector);
    }
}

DEVICE void store_query_row(char* queries, int row, const uint4 (&vectors)[QUERY_CHUNKS], float factor) {
#pragma unroll
    for (int chunk = 0; chunk < QUERY_CHUNKS; ++chunk) {
        char* block = queries + row / 8 * QUERY_GROUP_BYTES + chunk * BLOCK_BYTES;
        store_query_vector(block, row % 8, threadIdx.x % 8, vectors[chunk], factor);
    }
}

// Each row is shrunk only as far as it needs, so that its bits do not depend on the others.
DEVICE void stage_shrunk_queries(const Call& call, SharedStorage& shared, const Tile& tile, float factor) {
#pragma unroll 1
    for (int pass = 0; pass < QUERY_PASSES; ++pass) {
        uint4 vectors[QUERY_CHUNKS];
        load_query_row(vectors, query_row(call, tile, pass));
        float row_factor = fminf(factor, largest_factor(largest_magnitudes(vectors)));
#pragma unroll
        for (int distance = 1; distance < 8; distance *= 2)
            row_factor = fminf(row_factor, __shfl_xor_sync(ALL_LANES, row_factor, distance));
        store_query_row(shared.queries, row_of_pass(pass), vectors, row_factor);
        const u32 ratio_bits = __float_as_uint(factor) - __float_as_uint(row_factor);  // both are powers of two
        if (threadIdx.x % 8 == 0)
            shared.shrunk_by[row_of_pass(pass)] = __uint_as_float(min(ratio_bits, 127u << 23) + (127u << 23));
    }
    fence_async_proxy();
    named_wait(QK_BARRIER, WARPGROUP);
}

// Takes the passes from `first_pass` to `end_pass`, and meets the `threads` that stage the split's queries.
// Returns false if any query overflowed. `stage_shrunk_queries` must then replace them.
template <int AT_ONCE>
DEVICE bool stage_passes(const Call& call, char* queries, const Tile& tile, float factor, int first_pass, int end_pass,
                         int threads) {
    u32 largest = 0;
#pragma unroll 1
    for (; first_pass < end_pass; first_pass += AT_ONCE) {
        uint4 vectors[AT_ONCE][QUERY_CHUNKS];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) load_query_row(vectors[i], query_row(call, tile, first_pass + i));
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            store_query_row(queries, row_of_pass(first_pass + i), vectors[i], factor);
            if constexpr (CONVERTS_QUERIES) largest = larger_magnitudes(largest, largest_magnitudes(vectors[i]));
        }
    }
    fence_async_proxy();
    if (CONVERTS_QUERIES)  // the vote tells the compiler that a warp agrees
        return __all_sync(ALL_LANES, !named_wait_any(QK_BARRIER, threads, factor > largest_factor(largest)));
    named_wait(QK_BARRIER, threads);
    return true;
}

// The QK warpgroup's share.
DEVICE bool stage_queries(const Call& call, char* queries, const Tile& tile, float factor, bool is_first_split) {
    const bool has_help = PV_STAGES_QUERIES && is_first_split;
    return stage_passes<PASSES_AT_ONCE>(call, queries, tile, factor, 0, has_help ? PASSES_AT_ONCE : QUERY_PASSES,
                                        has_help ? QK_THREADS + PV_THREADS : QK_THREADS);
}

// The share of the PV warpgroup for this half of the latent.
DEVICE void help_stage_queries(const Call& call, char* queries, const Tile& tile, float factor, int half) {
    const int pass = PASSES_AT_ONCE + half;
    stage_passes<1>(call, queries, tile, factor, pass, pass + 1, QK_THREADS + PV_THREADS);
}

// The producer reaches a split some tiles before the QK warpgroup, which then finds the queries in L2.
DEVICE void prefetch_queries(const Call& call, const Tile& tile) {
    const int part = threadIdx.x % 8, bytes = (part == 0 ? LATENT : ROPE) * (FP8_QUERIES ? 1 : 2);
#pragma unroll 1
    for (int pass = 0; pass < QUERY_PASSES; ++pass) {
        const QueryRow row = query_row(call, tile, pass);
        if (row.real && part < (ROPE ? 2 : 1))
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                         ::"l"(part == 0 ? row.latent : row.rope), "r"(bytes) : "memory");
    }
    __syncwarp();
}
