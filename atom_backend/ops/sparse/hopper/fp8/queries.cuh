// One instruction widens two e4m3 to float16, whereas bfloat16 takes three. So where bfloat16 queries meet fp8, they
// become float16 too, scaled by a power of two for each head. That is exact down to 2^-31 of the head's largest.

#include "ops/sparse/hopper/fp8/shared_storage.cuh"

// Of each half of two pairs of bfloat16. The signs mean nothing.
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
    u32 larger;
    asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
    return larger;
}

// In place, by a whole warpgroup. A warp takes a head at a time, and a lane one pair of each chunk.
DEVICE void convert_queries(SharedStorage& shared) {
    constexpr int TURNS = MMA_HEADS / QK_WARPS, TOP_EXPONENT = 14;
    const auto head_in = [](int turn) { return turn * QK_WARPS + warp_in_group(); };
    const auto own_pair = [&](int turn, int chunk) -> u32& {
        return reinterpret_cast<u32*>(shared.queries[head_in(turn)])[32 * chunk + threadIdx.x % 32];
    };
    u32 pairs[TURNS][FP8_CHUNKS];
    int exponents[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        u32 largest = 0;
#pragma unroll
        for (int chunk = 0; chunk < FP8_CHUNKS; ++chunk)
            largest = larger_magnitudes(largest, pairs[turn][chunk] = own_pair(turn, chunk));
        const int biased = __reduce_max_sync(ALL_LANES, max(largest >> 7 & 0xff, largest >> 23 & 0xff));
        exponents[turn] = max(biased - 127 - TOP_EXPONENT, -126);
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        if (threadIdx.x % 32 == 0) shared.query_factors[head_in(turn)] = power_of_two(exponents[turn]);
#pragma unroll
        for (int chunk = 0; chunk < FP8_CHUNKS; ++chunk) {
            const u32 pair = multiply_pairs(pairs[turn][chunk], power_pair(-exponents[turn]));
            own_pair(turn, chunk) = pack_pair<false>(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
        }
    }
}
