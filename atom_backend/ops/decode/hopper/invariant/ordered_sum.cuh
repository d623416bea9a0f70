// The one order in which a batch-invariant row's partial results are summed, whichever kernel does it: first within
// each split group, then the groups in turn. Every rounding is spelled out, and an empty split or group changes no bit.

#include "ops/decode/hopper/invariant/split_layout.cuh"

constexpr int ROW_VECTORS = LATENT / 8;

DEVICE const uint4* partial_vector(const Call& call, int slot, int row, int vector) {
    return reinterpret_cast<const uint4*>(partial_row(call, slot, row)) + vector;
}

// One output vector, as a sum of partial results that are weighted by exp(their LSE - max_lse).
struct OrderedSum {
    float max_lse = -3e38f;  // finite, so that empty splits make no NaN
    float weight_sum = 0.0f, acc[8] = {};

    METHOD float weight_of(float lse) const { return fast_exp2(__fmul_rn(lse - max_lse, LOG2_E)); }

    METHOD void add_split_group(const OrderedSum& split_group) {
        const float old_max = max_lse;
        max_lse = fmaxf(max_lse, split_group.max_lse);
        const float decay = weight_of(old_max), weight = weight_of(split_group.max_lse);
        weight_sum = __fmaf_rn(split_group.weight_sum, weight, __fmul_rn(weight_sum, decay));
#pragma unroll
        for (int i = 0; i < 8; ++i) acc[i] = __fmaf_rn(split_group.acc[i], weight, __fmul_rn(acc[i], decay));
    }

    METHOD void write(const Destination& to, int vector) const {
        const float factor = weight_sum == 0.0f ? 0.0f : __fdividef(1.0f, weight_sum);
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<BFLOAT16>(acc[2 * i] * factor, acc[2 * i + 1] * factor);
        store_words(to.out + 8 * vector, pairs);
        if (to.lse && vector == 0) *to.lse = __fmaf_rn(__log2f(weight_sum), LN_2, max_lse);
    }
};

// Fetches VECTORS vectors of one row, which lie evenly apart, from the first `splits` splits of a split group.
template <int VECTORS>
struct SplitGroup {
    static constexpr int SPACING = ROW_VECTORS / VECTORS;
    PartialStats stats[GROUP_SPLITS];
    uint4 values[GROUP_SPLITS][VECTORS];

    METHOD SplitGroup(const Call& call, int first_slot, int partial_rows, int splits, int row, int vector) {
#pragma unroll
        for (int i = 0; i < GROUP_SPLITS; ++i) {
            const int slot = first_slot + i * partial_rows;
            stats[i] = load_if(i < splits, partial_stats(call, slot, row));
#pragma unroll
            for (int v = 0; v < VECTORS; ++v)
                values[i][v] = load_if(i < splits, partial_vector(call, slot, row, vector + v * SPACING));
        }
    }

    METHOD OrderedSum summed(int v) const {
        OrderedSum combined;
#pragma unroll
        for (int i = 0; i < GROUP_SPLITS; ++i) combined.max_lse = fmaxf(combined.max_lse, stats[i].lse);
#pragma unroll
        for (int i = 0; i < GROUP_SPLITS; ++i) {
            const float weight = combined.weight_of(stats[i].lse), factor = __fmul_rn(weight, stats[i].scale);
            const u32 pairs[4] = {values[i][v].x, values[i][v].y, values[i][v].z, values[i][v].w};
            combined.weight_sum = __fadd_rn(combined.weight_sum, weight);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const float2 pair = unpack_float16_pair(pairs[j]);
                combined.acc[2 * j] = __fmaf_rn(pair.x, factor, combined.acc[2 * j]);
                combined.acc[2 * j + 1] = __fmaf_rn(pair.y, factor, combined.acc[2 * j + 1]);
            }
        }
        return combined;
    }
};
