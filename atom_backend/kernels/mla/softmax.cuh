// The two ways in which the scorer's threads agree on each query row's top logit and total weight.

#include "kernels/mla/tile.cuh"

constexpr float NO_TOP = -1e30f;  // finite, so that a row without keys makes no NaN
// A row's top follows its logits only once one passes it by this much, in log2, so that the sums seldom decay.
// Each row decides for itself, so its bits do not depend on the others.
// For float16 weights the top is also set LIFT below the logit, so that small weights stay above the subnormals.
constexpr float LIFT = BFLOAT16_WEIGHTS ? 0.0f : 7.0f, HEADROOM = LIFT + 6.0f;

DEVICE float followed(float top, float highest) { return highest - top > HEADROOM ? highest - LIFT : top; }

struct RowStats {
    float top, total;
};

// In batch-invariant mode both ways give the same bits, so no variant's compiler may fuse this with the next addition.
DEVICE float decayed(float total, float decay) { return BATCH_INVARIANT ? __fmul_rn(total, decay) : total * decay; }

// A row lies in four neighbouring lanes.
struct WideSoftmax {
    // In batch-invariant mode a thread keeps apart the totals of the eight narrow threads that would hold its keys:
    // two neighbours from each warp.
    static constexpr int PARTS = BATCH_INVARIANT ? 2 * SCORING_WARPS : 1;
    float tops[OWN_ROWS], totals[PARTS][OWN_ROWS];  // totals cover this thread's keys only

    METHOD void start() {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) tops[i] = NO_TOP;
#pragma unroll
        for (int i = 0; i < PARTS * OWN_ROWS; ++i) totals[i / OWN_ROWS][i % OWN_ROWS] = 0.0f;
    }

    METHOD float& total_of(int element) {
        return totals[(key_step(element) / 16 * 2 + key_step(element) % 2) % PARTS][row_index(element)];
    }

    // Returns whether any top of this warp's rows moved. No scorer reads the stage after it.
    METHOD bool follow(SoftmaxMeeting&, StageNotes& notes, float (&highest)[OWN_ROWS]) {
        bool moved = false;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) {
            highest[i] = fmaxf(highest[i], __shfl_xor_sync(ALL_LANES, highest[i], 1));
            const float top = followed(tops[i], fmaxf(highest[i], __shfl_xor_sync(ALL_LANES, highest[i], 2)));
            const float decay = fast_exp2(tops[i] - top);
            if (threadIdx.x % 4 == 0) notes.decay[own_row(i)] = decay;
            moved |= top != tops[i];
#pragma unroll
            for (int part = 0; part < PARTS; ++part) totals[part][i] = decayed(totals[part][i], decay);
            tops[i] = top;
        }
        named_wait(AMONG_SCORERS, WARPGROUP);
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

    METHOD RowStats finish(SoftmaxMeeting&) {
#if BATCH_INVARIANT
        float by_warp[SCORING_WARPS];
#pragma unroll
        for (int i = 0; i < SCORING_WARPS; ++i)
            by_warp[i] = sum_lanes(totals[2 * i][0] + totals[2 * i + 1][0], totals[2 * i][1] + totals[2 * i + 1][1]);
        const float total = (by_warp[0] + by_warp[1]) + (by_warp[2] + by_warp[3]);  // as `reduce_rows` adds them
#else
        const float total = sum_lanes(totals[0][0], totals[0][1]);
#endif
        return {threadIdx.x % 2 ? tops[1] : tops[0], total};
    }
};

// A row lies in eight lanes of every warp, so the warps meet in shared memory. Thread r speaks for row r.
struct NarrowSoftmax {
    float tops[OWN_ROWS], totals[OWN_ROWS], spoken_top;

    METHOD void start() {
        spoken_top = NO_TOP;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) tops[i] = NO_TOP, totals[i] = 0.0f;
    }

    METHOD float& total_of(int element) { return totals[row_index(element)]; }

    METHOD int row_to_finish() const { return threadIdx.x % WARPGROUP < TILE_ROWS ? int(threadIdx.x % WARPGROUP) : -1; }

    // Gives each speaker the result for its row.
    template <class Reduce>
    METHOD float reduce_rows(float (&mine)[OWN_ROWS], float (&by_warp)[4][TILE_ROWS], Reduce reduce) {
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2)
#pragma unroll
            for (int i = 0; i < OWN_ROWS; ++i) mine[i] = reduce(mine[i], __shfl_xor_sync(ALL_LANES, mine[i], distance));
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i)
            if (threadIdx.x % 32 < 4) by_warp[warp_in_group()][own_row(i)] = mine[i];
        named_wait(AMONG_SCORERS, WARPGROUP);
        const int row = threadIdx.x % TILE_ROWS;
        return reduce(reduce(by_warp[0][row], by_warp[1][row]), reduce(by_warp[2][row], by_warp[3][row]));
    }

    METHOD bool follow(SoftmaxMeeting& meeting, StageNotes& notes, float (&highest)[OWN_ROWS]) {
        bool passes = false;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) passes |= highest[i] - tops[i] > HEADROOM;
        if (!named_wait_any(AMONG_SCORERS, WARPGROUP, passes)) return false;

        const float row_highest = reduce_rows(highest, meeting.warp_tops, [](float a, float b) { return fmaxf(a, b); });
        if (const int row = row_to_finish(); row >= 0) {
            const float top = followed(spoken_top, row_highest);
            notes.decay[row] = fast_exp2(spoken_top - top);
            meeting.tops[row] = spoken_top = top;
        }
        named_wait(AMONG_SCORERS, WARPGROUP);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) {
            tops[i] = meeting.tops[own_row(i)];
            totals[i] = decayed(totals[i], notes.decay[own_row(i)]);
        }
        return true;
    }

    METHOD RowStats finish(SoftmaxMeeting& meeting) {
        return {spoken_top, reduce_rows(totals, meeting.warp_totals, [](float a, float b) { return a + b; })};
    }
};
