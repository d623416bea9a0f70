// Partial attention results, as the merge and prefill kernels read them. BFLOAT16 says which 16-bit type they hold.

#include "kernels/ptx.cuh"

// A [tokens, heads, ...] tensor whose last dimension, if it has a third, is contiguous.
template <typename T>
struct Strided {
    T* first;  // null for an absent tensor
    i64 token_stride, head_stride;

    METHOD T* at(u32 token, u32 head) const { return first + token * token_stride + head * head_stride; }
};

using Element = unsigned short;

DEVICE float2 unpack_pair(u32 pair) {
    if (BFLOAT16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
    return unpack_float16_pair(pair);
}

// What to subtract from a row's logits. A row that has seen no key must not compute inf - inf.
DEVICE float base_of(float row_max) { return row_max == negative_infinity() ? 0 : row_max; }

// Either infinity marks an empty side.
DEVICE float lse_of_side(float stored) { return stored == -negative_infinity() ? negative_infinity() : stored; }

// Adds another side to `lse`, and gives the shares of the two in their union.
DEVICE float2 add_side(float& lse, float other) {
    const float base = base_of(fmaxf(lse, other));
    const float own_mass = fast_exp2((lse - base) * LOG2_E), other_mass = fast_exp2((other - base) * LOG2_E);
    const float total = own_mass + other_mass, inverse = total == 0 ? 0 : __fdividef(1, total);
    lse = base + __logf(total);
    return {own_mass * inverse, other_mass * inverse};
}
