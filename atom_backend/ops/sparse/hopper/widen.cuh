// Turns e4m3 into the queries' 16-bit type, which Hopper has no instruction for when that is bfloat16.

#include "kernels/ptx.cuh"

// Unlike __byte_perm, it fills a byte with the chosen byte's sign if the selector's digit has 8 added.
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

// 2^exponent, twice.
DEVICE constexpr u32 power_pair(int exponent) {
    return (BFLOAT16 ? exponent + 127 << 7 : exponent + 15 << 10) * 0x10001u;
}

// Moved into the fields of a 16-bit float, an e4m3's bits give its value over 2^BIAS. They never give NaN.
constexpr int BIAS = BFLOAT16 ? 120 : 8;

// Of the two bytes with these numbers.
DEVICE u32 biased_pair(u32 four_values, int low, int high) {
    const u32 sign_extended = permute(four_values, 0x8080 + low * 0x11 + high * 0x1100);
    return BFLOAT16 ? sign_extended * 16 & 0x87f087f0 : sign_extended * 128 & 0xbf80bf80;
}
