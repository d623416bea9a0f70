// A consumer thread's part of the online softmax. It has two rows, 8 apart: element `i` of an accumulator belongs to
// row `i / 2 % 2`, and to column `i / 4 * 8 + lane % 4 * 2 + i % 2`.

#include "ops/prefill/hopper/layout.cuh"

using Scores = float[TILE_KEYS / 2];
using Weights = u32[TILE_KEYS / 4];

// For float16 weights a row's max is set below its logit, so that small ones stay above the subnormals. Where float32
// is coarse, the difference could round so far down that a weight overflows.
DEVICE float lifted(float logit) { return !BFLOAT16 && fabsf(logit) < 0x1p20f ? logit - 14.0f : logit; }

// Which of the tile's rows this is.
DEVICE int tile_row(int warp, int row) { return warp * WARP_ROWS + threadIdx.x % 32 / 4 + 8 * row; }

struct OnlineSoftmax {
    float acc[V_DIM / 2];
    float row_max[2];  // in base 2, `lifted`; it lags the largest logit until a score passes `limit`
    float row_sum[2];
    float limit[2];  // the largest score that `row_max` can serve

    METHOD void clear() {
#pragma unroll
        for (int i = 0; i < V_DIM / 2; ++i) acc[i] = 0;
        row_max[0] = row_max[1] = negative_infinity();
        row_sum[0] = row_sum[1] = 0;
        limit[0] = limit[1] = negative_infinity();
    }

    // Positive floats have the order of their bits, and integers have a maximum of three.
    METHOD bool may_pass_limit(const Scores& scores, int row) const {
        int even = __float_as_int(scores[2 * row]), odd = __float_as_int(scores[2 * row + 1]);
#pragma unroll
        for (int i = 4 + 2 * row; i < TILE_KEYS / 2; i += 4) {
            int& largest = i / 4 % 2 ? even : odd;
            largest = __vimax3_s32(largest, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
        }
        return __vimax3_s32(even, odd, 0) > __float_as_int(limit[row]);
    }

    // Turns scores into weights, in place.
    METHOD void exponentiate(Scores& scores, float scale_log2) {
        const float base[2] = {base_of(row_max[0]), base_of(row_max[1])};
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 2; ++i) {
            scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -base[i / 2 % 2]));
            row_sum[i / 2 % 2] += scores[i];
        }
    }

    // Readies the rows for these scores. The accumulator is still to be multiplied by `decay`.
    template <bool IS_FIRST = false>
    METHOD void update(const Scores& scores, const Arguments& args, float (&decay)[2]) {
        decay[0] = decay[1] = 1;
        const bool needed = IS_FIRST || __any_sync(ALL_LANES, may_pass_limit(scores, 0) | may_pass_limit(scores, 1));
        if (needed) raise_max(scores, args.scale_log2, args.headroom, decay);
    }

    METHOD void raise_max(const Scores& scores, float scale_log2, float headroom, float (&decay)[2]) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float even = scores[2 * row], odd = scores[2 * row + 1];
#pragma unroll
            for (int i = 4 + 2 * row; i < TILE_KEYS / 2; i += 4) {
                even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
            }
            float largest = fmaxf(even, odd);
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
            const bool rises = largest > limit[row];
            limit[row] = rises ? __fadd_rd(largest, headroom) : limit[row];
            largest = rises ? largest : negative_infinity();
            largest = fmaxf(lifted(largest * scale_log2), row_max[row]);
            decay[row] = fast_exp2(row_max[row] - base_of(largest));
            row_max[row] = largest;
            row_sum[row] *= decay[row];
        }
    }

    METHOD void rescale(const float (&decay)[2]) {
        if (__all_sync(ALL_LANES, decay[0] == 1 && decay[1] == 1)) return;  // as in most steps of a long row
#pragma unroll
        for (int i = 0; i < V_DIM / 2; ++i) acc[i] *= decay[i / 2 % 2];
    }
};

// Tensor cores round their sums toward zero, which a float16 output would show over a long row. The accumulator is
// therefore emptied now and then into these sums, which stay in local memory.
struct CarriedSums {
    static constexpr int KEYS = 32768;  // that the accumulator takes at a time
    volatile float sums[V_DIM / 2], row_max[2];

    // `keys` is how many the accumulator and these sums have taken in all.
    METHOD void add_to(OnlineSoftmax& softmax, int keys) const {
        if (BFLOAT16 || keys <= KEYS) return;
        const float decay[2] = {fast_exp2(row_max[0] - base_of(softmax.row_max[0])),
                                fast_exp2(row_max[1] - base_of(softmax.row_max[1]))};
#pragma unroll
        for (int i = 0; i < V_DIM / 2; ++i) softmax.acc[i] += sums[i] * decay[i / 2 % 2];
    }

    METHOD void take_if_due(OnlineSoftmax& softmax, int keys) {
        if (BFLOAT16 || keys % KEYS) return;
        add_to(softmax, keys);
#pragma unroll
        for (int i = 0; i < V_DIM / 2; ++i) sums[i] = softmax.acc[i], softmax.acc[i] = 0;
        row_max[0] = softmax.row_max[0], row_max[1] = softmax.row_max[1];
    }
};

DEVICE void mask(Scores& scores, const Work& work, int warp, int first_key) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        const int visible = min(work.keys, work.reach + tile_row(warp, row)) - first_key - threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < TILE_KEYS / 4; ++i) {
            if (i / 2 * 8 + i % 2 >= visible) scores[i / 2 * 4 + 2 * row + i % 2] = negative_infinity();
        }
    }
}

DEVICE void round_weights(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; ++i) weights[i] = pack_pair<BFLOAT16>(scores[2 * i], scores[2 * i + 1]);
}
