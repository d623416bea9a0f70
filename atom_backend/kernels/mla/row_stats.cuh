// The two ways in which the QK warpgroup's threads agree on each query row's running max and sum of weights.

#include "kernels/mla/tile.cuh"

constexpr float NO_MAX = -1e30f;  // finite, so that a row without keys makes no NaN
// A row's max moves only once a logit passes it by this much, in log2, so that the accumulator is seldom rescaled.
// Each row decides for itself, so without LAZY_MAX its bits do not depend on the others.
// For float16 weights the max is also set LIFT below the logit, so that small weights stay above the subnormals.
constexpr float LIFT = BFLOAT16_WEIGHTS ? 0.0f : 7.0f, HEADROOM = LIFT + 6.0f;

DEVICE float updated_max(float old, float highest) { return highest - old > HEADROOM ? highest - LIFT : old; }

struct RowStats {
    float row_max, row_sum;
};

// In batch-invariant mode both ways give the same bits, so no variant's compiler may fuse this with the next addition.
DEVICE float decayed(float sum, float decay) { return BATCH_INVARIANT ? __fmul_rn(sum, decay) : sum * decay; }

// A row lies in four neighbouring lanes.
struct WideSoftmax {
    // In batch-invariant mode a thread keeps apart the sums of the eight narrow threads that would hold its keys:
    // two neighbours from each warp.
    static constexpr int PARTS = BATCH_INVARIANT ? 2 * QK_WARPS : 1;
    float row_maxes[OWN_ROWS], row_sums[PARTS][OWN_ROWS];  // the sums cover this thread's keys only

    METHOD void start() {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) row_maxes[i] = NO_MAX;
#pragma unroll
        for (int i = 0; i < PARTS * OWN_ROWS; ++i) row_sums[i / OWN_ROWS][i % OWN_ROWS] = 0.0f;
    }

    METHOD float& row_sum_of(int element) {
        return row_sums[(key_step(element) / 16 * 2 + key_step(element) % 2) % PARTS][row_index(element)];
    }

    // Returns whether the max of any of this warp's rows moved. With LAZY_MAX the lanes first vote on that.
    // Without it, no QK warp reads the stage afterwards.
    METHOD bool update_max(SoftmaxScratch&, StageMeta& meta, float (&highest)[OWN_ROWS]) {
        if constexpr (LAZY_MAX) {
            const bool passes = (highest[0] - row_maxes[0] > HEADROOM) | (highest[1] - row_maxes[1] > HEADROOM);
            if (__builtin_expect(!__any_sync(ALL_LANES, passes), 1)) return false;
        }
        bool moved = false;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) {
            highest[i] = fmaxf(highest[i], __shfl_xor_sync(ALL_LANES, highest[i], 1));
            const float row_max =
                updated_max(row_maxes[i], fmaxf(highest[i], __shfl_xor_sync(ALL_LANES, highest[i], 2)));
            const float decay = fast_exp2(row_maxes[i] - row_max);
            if (threadIdx.x % 4 == 0) meta.decay[own_row(i)] = decay;
            moved |= row_max != row_maxes[i];
#pragma unroll
            for (int part = 0; part < PARTS; ++part) row_sums[part][i] = decayed(row_sums[part][i], decay);
            row_maxes[i] = row_max;
        }
        if constexpr (!LAZY_MAX) named_wait(QK_BARRIER, WARPGROUP);
        return __any_sync(ALL_LANES, moved);
    }

    // The row that this thread finishes, or -1.
    METHOD int row_to_finish() const { return threadIdx.x % 4 < 2 ? own_row(threadIdx.x % 4) : -1; }

    // Even lanes get the sum of `first`, and odd ones that of `second`.
    static METHOD float sum_lanes(float first, float second) {
        const bool odd = threadIdx.x % 2;
        const float half = (odd ? second : first) + __shfl_xor_sync(ALL_LANES, odd ? first : second, 1);
        return half + __shfl_xor_sync(ALL_LANES, half, 2);
    }

    METHOD RowStats finish(SoftmaxScratch&) {
#if BATCH_INVARIANT
        float by_warp[QK_WARPS];
#pragma unroll
        for (int i = 0; i < QK_WARPS; ++i)
            by_warp[i] = sum_lanes(row_sums[2 * i][0] + row_sums[2 * i + 1][0],
                                   row_sums[2 * i][1] + row_sums[2 * i + 1][1]);
        const float row_sum = (by_warp[0] + by_warp[1]) + (by_warp[2] + by_warp[3]);  // as `reduce_rows` adds them
#else
        const float row_sum = sum_lanes(row_sums[0][0], row_sums[0][1]);
#endif
        return {threadIdx.x % 2 ? row_maxes[1] : row_maxes[0], row_sum};
    }
};

// A row lies in eight lanes of every warp, so the warps reduce through shared memory. Thread r owns row r.
struct NarrowSoftmax {
    float row_maxes[OWN_ROWS], row_sums[OWN_ROWS], own_row_max;

    METHOD void start() {
        own_row_max = NO_MAX;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) row_maxes[i] = NO_MAX, row_sums[i] = 0.0f;
    }

    METHOD float& row_sum_of(int element) { return row_sums[row_index(element)]; }

    METHOD int row_to_finish() const { return threadIdx.x % WARPGROUP < TILE_ROWS ? int(threadIdx.x % WARPGROUP) : -1; }

    // Gives each row's owner the result for it.
    template <class Reduce>
    METHOD float reduce_rows(float (&mine)[OWN_ROWS], float (&by_warp)[4][TILE_ROWS], Reduce reduce) {
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2)
#pragma unroll
            for (int i = 0; i < OWN_ROWS; ++i) mine[i] = reduce(mine[i], __shfl_xor_sync(ALL_LANES, mine[i], distance));
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i)
            if (threadIdx.x % 32 < 4) by_warp[warp_in_group()][own_row(i)] = mine[i];
        named_wait(QK_BARRIER, WARPGROUP);
        const int row = threadIdx.x % TILE_ROWS;
        return reduce(reduce(by_warp[0][row], by_warp[1][row]), reduce(by_warp[2][row], by_warp[3][row]));
    }

    METHOD bool update_max(SoftmaxScratch& scratch, StageMeta& meta, float (&highest)[OWN_ROWS]) {
        bool passes = false;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) passes |= highest[i] - row_maxes[i] > HEADROOM;
        if (!named_wait_any(QK_BARRIER, WARPGROUP, passes)) return false;

        const float row_highest =
            reduce_rows(highest, scratch.warp_maxes, [](float a, float b) { return fmaxf(a, b); });
        if (const int row = row_to_finish(); row >= 0) {
            const float row_max = updated_max(own_row_max, row_highest);
            meta.decay[row] = fast_exp2(own_row_max - row_max);
            scratch.row_maxes[row] = own_row_max = row_max;
        }
        named_wait(QK_BARRIER, WARPGROUP);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) {
            row_maxes[i] = scratch.row_maxes[own_row(i)];
            row_sums[i] = decayed(row_sums[i], meta.decay[own_row(i)]);
        }
        return true;
    }

    METHOD RowStats finish(SoftmaxScratch& scratch) {
        return {own_row_max, reduce_rows(row_sums, scratch.warp_sums, [](float a, float b) { return a + b; })};
    }
};
