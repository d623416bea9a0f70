// Lays a split's queries out for wgmmas with fp8 keys. 16-bit ones become float16, in the widened keys' order.

#include "ops/decode/hopper/fp8/shared_storage.cuh"
#include "ops/decode/hopper/tile_scheduler.cuh"

// The power of two that bfloat16 queries are multiplied by, so that a logit, in log2, is a half to a quarter of the
// product. What float16 then rounds off moves no logit by 2^-12, and only a query 10^4 times a logit overflows it.
DEVICE float query_factor(float logit_factor) {
    const u32 exponent = __float_as_uint(logit_factor) >> 23 & 255;
    return BFLOAT16 && !FP8_QUERIES ? __uint_as_float(min(exponent + 2, 253u) << 23) : 1.0f;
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

DEVICE void stage_queries(const Call& call, char* queries, const Tile& tile, float factor) {
    constexpr int PASSES = TILE_ROWS / PASS_ROWS, AT_ONCE = PASSES > 2 && !FP8_QUERIES ? 2 : PASSES;
    const u32 vector = threadIdx.x % 8;
#pragma unroll 1
    for (int first_pass = 0; first_pass < PASSES; first_pass += AT_ONCE) {
        uint4 vectors[AT_ONCE][QUERY_CHUNKS];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const QueryRow row = query_row(call, tile, first_pass + i);
#pragma unroll
            for (int chunk = 0; chunk < QUERY_CHUNKS; ++chunk) {
                const Element* from = chunk < LATENT / QUERY_COLUMNS ? row.latent + 64 * chunk : row.rope;
                const bool real = row.real && (8 * chunk + vector) * QUERY_COLUMNS / 8 < WIDTH;
                vectors[i][chunk] = load_if(real, reinterpret_cast<const uint4*>(from) + vector);
            }
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const int row = row_of_pass(first_pass + i);
#pragma unroll
            for (int chunk = 0; chunk < QUERY_CHUNKS; ++chunk) {
                char* block = queries + row / 8 * QUERY_GROUP_BYTES + chunk * BLOCK_BYTES;
                store_query_vector(block, row % 8, vector, vectors[i][chunk], factor);
            }
        }
    }
    fence_async_proxy();
    named_wait(QK_BARRIER, WARPGROUP);
}
