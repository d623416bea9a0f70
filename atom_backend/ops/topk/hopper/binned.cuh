// The binned method: selection with one histogram, from a row of float32 that a block or a cluster holds whole.
//
// A sample places BINS equal bins round the k-th best score. Scores in better bins than its own are sure picks, and
// the few in its bin, the contenders, are ranked exactly. The sample affects only the time: if it misleads, or many
// scores tie, nothing is written and another method takes the row.
//
// These are the steps that binned_block.cuh and binned_cluster.cuh share.

#include "ops/topk/hopper/probe.cuh"
#include "ops/topk/hopper/staged_pages.cuh"

constexpr int HELD_QUADS = STAGES > 0 ? 8 : QUADS;
constexpr int HELD = 4 * HELD_QUADS * THREADS;  // scores that a block can hold
static_assert(SCORE_BYTES == 4 && HELD_QUADS <= 8, "a thread has one word for a bit of each of its scores");

// Shifts a bit into `marks`: whether `bin` comes before `limit`, which is exactly when their difference is negative.
DEVICE u32 mark_if_before(u32 marks, float bin, u32 limit) {
    return __funnelshift_l(__float_as_uint(__fsub_rn(bin, __uint_as_float(limit))), marks, 1);
}

// `cut` is in the form of `threshold_bin`.
DEVICE bool can_rank(uint4 cut) { return cut.x != LAST_BIN && cut.z <= MOST_CONTENDERS; }

// `describe(bit)` gives the column and the key of the thread's score of that number.
template <class Describe>
DEVICE void list_contenders(u32 contending, Describe describe) {
    SharedStorage& memory = shared();
    // Lanes that left the loop one by one would stay apart, and slow every later shuffle.
    while (__any_sync(ALL_LANES, contending)) {
        if (contending) {
            const u32 place = atomicInc(&memory.finalist_count, MOST_CONTENDERS), bit = highest_bit(contending);
            memory.contenders[place] = describe(bit);
            contending ^= 1u << bit;
        }
    }
}

// One thread calls `report(place, column, wins)` for each contender. The best `need` win.
template <class Report>
DEVICE void rank_contenders(const uint2* contenders, int total, u32 need, Report report) {
    const auto merit = [](uint2 contender) { return u64(contender.y) << 32 | ~contender.x; };
#pragma unroll 1
    for (int place = warp(); place < total; place += WARPS) {
        const uint2 mine = contenders[place];
        u32 better = lane() < total && merit(contenders[lane()]) > merit(mine);
#pragma unroll 1
        for (int first = 32; first < total; first += 32) {
            better += first + lane() < total && merit(contenders[first + lane()]) > merit(mine);
        }
        better = __reduce_add_sync(ALL_LANES, better);
        if (lane() == 0) report(place, mine.x, better < need);
    }
    __syncthreads();
}

// Leaves shared memory as the general method expects it.
DEVICE void clear_after_bins() {
    wait_for_copies();
    reinterpret_cast<uint4*>(shared().bins)[threadIdx.x] = {0, 0, 0, 0};
    fence_async_proxy();
    __syncthreads();
}
