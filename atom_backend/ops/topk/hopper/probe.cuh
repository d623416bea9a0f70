// Places the binned method's equal bins round the k-th best score, from a sample. Bin 0 has the best scores.

#include "ops/topk/hopper/row.cuh"

constexpr int LAST_BIN = BINS - 1;  // the worst scores, and NaN

DEVICE bool is_finite(float value) { return fabsf(value) < -negative_infinity(); }

// One warp's sample of a row. Only its finite scores count.
struct Probe {
    float scores[SAMPLES / 32];

    // Somewhere in the row's stretch of that number, of SAMPLES equal ones.
    DEVICE u32 position(u32 index, u32 length) {
        static_assert(SAMPLES == 1 << 7);
        return __umulhi(__funnelshift_r(index * 0x9e3779b9u, index, 7), length);
    }

    // Every block of a cluster loads the same, and so gets the same bins.
    METHOD void load(const Row& row) {
#pragma unroll
        for (int i = 0; i < SAMPLES / 32; ++i) {
            scores[i] = to_float(__ldcg(row.columns + (row.head + position(32 * i + lane(), row.length()))));
        }
    }

    // A block that holds the whole row takes the sample from its own threads.
    DEVICE Probe published() {
        Probe probe;
#pragma unroll
        for (int i = 0; i < SAMPLES / 32; ++i) probe.scores[i] = shared().samples[32 * i + lane()];
        return probe;
    }

    // Leaves in `scale` the slope and offset that take the bins' range to [0, 1], and empties the list of contenders.
    // The whole block waits for this, so it has no branch.
    METHOD void publish_scale(int length, int k) const {
        float most = negative_infinity(), least = -negative_infinity();
#pragma unroll
        for (int i = 0; i < SAMPLES / 32; ++i) {
            const float score = is_finite(scores[i]) ? scores[i] : not_a_number();  // which fmaxf and fminf pass over
            most = fmaxf(most, score), least = fminf(least, score);
        }
        const float high = -warp_min(-most), lowest = warp_min(least), span = high - lowest;
        // Scores that share the last bin cost the histogram least. So where few are picked, the bins end at the worst
        // of the best of groups of 4, 8 or 16. Every group has a pick in fewer than one row in 100,000.
        most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 16 * k <= length ? 16 : 0));
        most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 64 * k <= length ? 8 : 0));
        const float worst_best = warp_min(is_finite(most) ? most : -negative_infinity());
        const float low = (4 * k <= length ? worst_best : lowest - span / 8) - span / 256;
        const float slope = __fdividef(1, (16 * k <= length ? high + span : high) - low);
        if (lane() == 0) shared().scale = {slope, -low * slope}, shared().finalist_count = 0;
    }

    // No lane may have NaN. The flip makes the bits rank as signed integers, and is its own inverse.
    DEVICE float warp_min(float value) {
        const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
        return __uint_as_float(flip(__reduce_min_sync(ALL_LANES, flip(__float_as_uint(value)))));
    }
};

DEVICE bool is_usable(float2 scale) { return (scale.x > 0) & is_finite(scale.x) & is_finite(scale.y); }

// The subnormal number whose bits are the score's bin, which spares a conversion. No rounding can give a greater score
// a later bin, or equal scores different ones.
DEVICE float bin_of(float score, float2 scale) {
    const float last = __uint_as_float(LAST_BIN);
    return fmaf(__saturatef(fmaf(score, scale.x, scale.y)), -last, last);
}
