// Places the binned method's equal bins round the k-th best score, from a sample. Bin 0 has the best scores.

#include "ops/topk/hopper/row.cuh"

constexpr int LAST_BIN = BINS - 1;  // the worst scores, and NaN

DEVICE bool is_finite(float value) { return fabsf(value) < -negative_infinity(); }

// One warp's sample of a row. Every block of a cluster takes the same, and so gets the same bins.
struct Probe {
    static constexpr int SIZE = 128;
    float scores[SIZE / 32];

    METHOD void load(const Row& row) {
#pragma unroll
        for (int i = 0; i < SIZE / 32; ++i) {
            const u32 index = 32 * i + lane(), stretch = ~0u / SIZE;  // as a fraction of 2^32
            const u32 fraction = index * stretch + __umulhi(index * 0x9e3779b9u, stretch);
            scores[i] = to_float(__ldcg(row.columns + row.head + __umulhi(fraction, row.length())));
        }
    }

    // The slope and offset that take the bins' range to [0, 1].
    METHOD float2 scale(int length, int k) const {
        float most = not_a_number(), least = not_a_number();
#pragma unroll
        for (int i = 0; i < SIZE / 32; ++i) {
            const float score = is_finite(scores[i]) ? scores[i] : not_a_number();  // which fmaxf and fminf pass over
            most = fmaxf(most, score), least = fminf(least, score);
        }
        const float high = value_of(__reduce_max_sync(ALL_LANES, key_of(__float_as_uint(most))));
        const float lowest = warp_min(least), span = high - lowest;
        // Scores that share the last bin cost the histogram least. So where few are picked, the bins end at the worst
        // of the best of groups of 4, 8 or 16. Every group has a pick in fewer than one row in 100,000.
        if (16 * k <= length) most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 16));
        if (64 * k <= length) most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 8));
        const float low = (4 * k <= length ? warp_min(most) : lowest - span / 8) - span / 256;
        const float slope = __fdividef(1, (16 * k <= length ? high + span : high) - low);
        return {slope, -low * slope};
    }

    // Of the lanes that have a number.
    DEVICE float warp_min(float value) {
        return value_of(__reduce_min_sync(ALL_LANES, value == value ? key_of(__float_as_uint(value)) : ~0u));
    }
};

// The subnormal number whose bits are the score's bin, which spares a conversion. No rounding can give a greater score
// a later bin, or equal scores different ones.
DEVICE float bin_of(float score, float2 scale) {
    const float last = __uint_as_float(LAST_BIN);
    return fmaf(__saturatef(fmaf(score, scale.x, scale.y)), -last, last);
}
