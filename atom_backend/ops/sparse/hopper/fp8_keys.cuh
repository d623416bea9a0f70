// For 32 or 64 query rows, fp8 values pass through the producer's registers, and are widened and scaled on their way.

#include "ops/sparse/hopper/copies.cuh"
#include "ops/sparse/hopper/widen.cuh"

// A chunk's scale, as pairs of 16-bit floats. V3.2's float32 is the sum of two, so that its products are rounded once.
struct Scale {
    u32 high, low;

    // `stored` is what `Fp8Part` keeps for the key.
    METHOD Scale(u32 stored, int chunk) {
        if constexpr (FORMAT == DEEPSEEK_V32) {
            const u32 bits = __shfl_sync(ALL_LANES, stored, chunk / 2 % 2, 2);
            const float rest = __uint_as_float(bits) - __uint_as_float(bits & 0xffff0000);
            high = permute(bits, 0x3232);
            low = pack_pair<true>(rest, rest);
        } else {
            high = FORMAT == DEEPSEEK_V4 ? permute(stored, 0x4040 + chunk % 4 * 0x101) << 7 : stored;
        }
    }

    METHOD u32 times(u32 four_values, int first) const {
        const u32 biased = biased_pair(four_values, first, first + 1);
        if (FORMAT == PLAIN) return multiply_pairs(biased, high);
        const u32 values = multiply_pairs(biased, power_pair(BIAS));
        if (FORMAT == DEEPSEEK_V4) return multiply_pairs(values, high);
        u32 scaled;
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(scaled) : "r"(values), "r"(high), "r"(multiply_pairs(values, low)));
        return scaled;
    }
};

// This thread's share of the front or the back of a tile.
template <int PART>
struct Fp8Part {
    static constexpr int FIRST = PART * HALF_CHUNKS, COUNT = PART == FRONT ? HALF_CHUNKS : FP8_CHUNKS - HALF_CHUNKS;
    uint2 values[PASSES][COUNT];
    u32 scales[PASSES];  // V4's four exponents, one of V3.2's two floats, or for a plain cache the bias

    // In place of a skipped key, queries are read: the compiler would wait for a predicated load at once.
    METHOD void read(const SparseCall& call, const Located& tile) {
        const u64 harmless = u64(call.q_latent + max(tile.token, 0) * call.latent_token);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const u64 key = of_pass(tile.key ? tile.key : harmless, pass);
            const u64 of_scales = FORMAT == DEEPSEEK_V4 ? of_pass(tile.key ? tile.v4_scales : harmless, pass) + 4 * PART
                                                        : key + V32_SCALES_OFFSET + 8 * PART + threadIdx.x % 2 * 4;
            if (FORMAT == PLAIN) scales[pass] = power_pair(BIAS);
            else asm volatile("ld.relaxed.cta.global.u32 %0, [%1];" : "=r"(scales[pass]) : "l"(of_scales));
#pragma unroll
            for (int i = 0; i < COUNT; ++i)
                asm volatile("ld.relaxed.cta.global.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                             : "=r"(values[pass][i].x), "=r"(values[pass][i].y)
                             : "l"(key + threadIdx.x % 8 * 8 + 64 * (FIRST + i)), "l"(call.key_policy));
        }
        __syncwarp();  // keeps the loads ahead of what follows
    }

    // The shuffle cannot start before the last load is back.
    METHOD void wait() {
        u32& last = values[PASSES - 1][COUNT - 1].y;
        last = __shfl_xor_sync(ALL_LANES, last, 0);
    }

    // A scale of zero clears a skipped key.
    METHOD void write(const Located& tile, u32 buffer) const {
        const u32 seen = __ballot_sync(ALL_LANES, tile.key) >> threadIdx.x % 32 / 8;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass)
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                const Scale scale(seen >> 4 * pass & 1 ? scales[pass] : 0, FIRST + i);
                const uint2 from = values[pass][i];
                asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(place_in(buffer, FIRST + i, pass)),
                             "r"(scale.times(from.x, 0)), "r"(scale.times(from.x, 2)),
                             "r"(scale.times(from.y, 0)), "r"(scale.times(from.y, 2)));
            }
    }
};
