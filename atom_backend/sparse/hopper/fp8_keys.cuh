// A tile's fp8 values wait in the loader's registers, and are widened and scaled on their way into the stage.

#include "sparse/hopper/keys.cuh"

// A packed key ends in one chunk of bfloat16, which is copied as it is.
constexpr int FP8_CHUNKS = FORMAT == PLAIN ? CHUNKS : CHUNKS - 1;
constexpr int PACKED_ROPE_OFFSET = FORMAT == DEEPSEEK_V32 ? 528 : 448;
constexpr int V32_SCALES_OFFSET = 512;

DEVICE u32 permute(u32 word, u32 selector) {
    u32 result;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(selector));
    return result;
}

DEVICE u32 multiply_pairs(u32 a, u32 b) {
    u32 product;
    if (BFLOAT16) asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    else asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

// Moved into the fields of a 16-bit float, an e4m3's bits give its value over this power of two. They never give
// NaN, so a scale of zero clears whatever the registers of a skipped key hold.
constexpr u32 BIAS_PAIR = BFLOAT16 ? 0x7b807b80 : 0x5c005c00;

DEVICE u32 biased_pair(u32 four_values, int half) {
    const u32 sign_extended = permute(four_values, half ? 0xb3a2 : 0x9180);
    return BFLOAT16 ? sign_extended * 16 & 0x87f087f0 : sign_extended * 128 & 0xbf80bf80;
}

// A chunk's scale, as pairs of 16-bit floats. V3.2's float32 is the sum of two, so that its products are rounded once.
struct Scale {
    u32 high, low;

    // `stored` is what `Fp8Keys::read` keeps for the chunk's part.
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

    METHOD u32 times(u32 biased) const {
        if (FORMAT == PLAIN) return multiply_pairs(biased, high);
        const u32 values = multiply_pairs(biased, BIAS_PAIR);
        if (FORMAT == DEEPSEEK_V4 || CHEAP) return multiply_pairs(values, high);
        u32 scaled;
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(scaled) : "r"(values), "r"(high), "r"(multiply_pairs(values, low)));
        return scaled;
    }
};

#if L1_ALLOCATE
#define L1_POLICY ""
#else
#define L1_POLICY ".L1::no_allocate"
#endif

struct Fp8Keys {
    uint2 values[PASSES][FP8_CHUNKS];
    u32 scales[2][PASSES];  // by part. V4 has its four exponents, V3.2 one of its two floats.
    u32 seen;               // a bit for each key of the warp, from this thread's first

    // In place of a skipped key, whatever lies at `harmless` is read: the compiler waits for a predicated load at once.
    METHOD Fp8Keys(const Located& tile, const void* harmless, u64 policy) {
        seen = __ballot_sync(ALL_LANES, tile.key) >> threadIdx.x % 32 / 8;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const u64 key = of_pass(tile.key ? tile.key : u64(harmless), pass);
            const u64 of_scales = FORMAT == DEEPSEEK_V4 ? of_pass(tile.key ? tile.v4_scales : u64(harmless), pass)
                                                        : key + V32_SCALES_OFFSET + threadIdx.x % 2 * 4;
#pragma unroll
            for (int part = FRONT; part <= BACK && FORMAT != PLAIN; ++part)
                asm volatile("ld.global" L1_POLICY ".u32 %0, [%1];"
                             : "=r"(scales[part][pass]) : "l"(of_scales + part * (FORMAT == DEEPSEEK_V4 ? 4 : 8)));
#pragma unroll
            for (int chunk = 0; chunk < FP8_CHUNKS; ++chunk)
                asm volatile("ld.global" L1_POLICY ".L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                             : "=r"(values[pass][chunk].x), "=r"(values[pass][chunk].y)
                             : "l"(key + threadIdx.x % 8 * 8 + 64 * chunk), "l"(policy));
        }
    }

    METHOD void write(int part, u32 stage_keys) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const u32 stored = !(seen >> 4 * pass & 1) ? 0 : FORMAT == PLAIN ? BIAS_PAIR : scales[part][pass];
#pragma unroll
            for (int chunk = first_chunk(part); chunk < min(end_chunk(part), FP8_CHUNKS); ++chunk) {
                const Scale scale(stored, chunk);
                const uint2 from = values[pass][chunk];
                asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(place_in(stage_keys, chunk, pass)),
                             "r"(scale.times(biased_pair(from.x, 0))), "r"(scale.times(biased_pair(from.x, 1))),
                             "r"(scale.times(biased_pair(from.y, 0))), "r"(scale.times(biased_pair(from.y, 1))));
            }
        }
    }
};
