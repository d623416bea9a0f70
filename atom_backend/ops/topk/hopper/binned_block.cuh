// The binned method in one block.
//
// Such a row's time is that of the instructions which every warp issues. So the scores go straight to registers, and
// the code is unrolled for several numbers of them.

#include "ops/topk/hopper/binned.cuh"

constexpr int STRIPE = 4 * 32;  // consecutive columns, a quad to each lane of a warp

// A thread's scores: a quad from each of its warp's consecutive stripes. Bit i of a word of marks is for score i.
template <int STRIPES>
struct Stripes {
    static constexpr int SIZE = 4 * STRIPES;
    float scores[SIZE];
    int first;  // the column of score 0

    DEVICE int distance_to(u32 i) { return i / 4 * STRIPE + i % 4; }

    METHOD explicit Stripes(const Row& row) : first(STRIPES * STRIPE * warp() + 4 * lane()) {
#pragma unroll
        for (int i = 0; i < SIZE; i += 4) {
            float4 quad = {not_a_number(), not_a_number(), not_a_number(), not_a_number()};
            const float4* from = reinterpret_cast<const float4*>(row.columns + first + distance_to(i));
            if (distance_to(i) < row.end - first) quad = __ldcg(from);
            scores[i] = quad.x, scores[i + 1] = quad.y, scores[i + 2] = quad.z, scores[i + 3] = quad.w;
        }
    }

    // The quads at the window's two ends may reach beyond it. Those columns become NaN.
    METHOD void trim(const Row& row) {
        const u32 to_end = row.end - first;
        if (first >= row.head && (to_end >= STRIPES * STRIPE || to_end % STRIPE >= 4)) return;
#pragma unroll
        for (int i = 0; i < SIZE; ++i) {
            if (distance_to(i) >= int(to_end) || (i < 3 && first + i < row.head)) scores[i] = not_a_number();
        }
    }

    // Each stripe gives an equal share of the sample, so that it spans a sorted row. No window starts after a quad's
    // last column.
    METHOD void publish_sample() const {
        constexpr int EVERY = THREADS / SAMPLES;
        float sample = scores[3];
#pragma unroll
        for (int stripe = 1; stripe < STRIPES; ++stripe) {
            if (lane() * STRIPES >= 32 * stripe) sample = scores[4 * stripe + 3];
        }
        if (threadIdx.x % EVERY == 0) shared().samples[threadIdx.x / EVERY] = sample;
    }

    // Registers have no index, so each bit of `i` halves the choice.
    template <int FROM = 0, int HALF = 16>
    METHOD float score(u32 i) const {
        if constexpr (HALF == 0) {
            return scores[FROM];
        } else if constexpr (FROM + HALF >= SIZE) {
            return score<FROM, HALF / 2>(i);
        } else {
            const float low = score<FROM, HALF / 2>(i), high = score<FROM + HALF, HALF / 2>(i);
            return i & HALF ? high : low;
        }
    }

    // Marks the score of a column in its thread's word of `won`.
    DEVICE void mark_winner(u32 column) {
        const u32 stripe = column / STRIPE, thread = stripe / STRIPES * 32 + column / 4 % 32;
        atomicOr(&shared().won[thread], 1u << (stripe % STRIPES * 4 + column % 4));
    }

    // Lists the positions of the block's marked scores, in order.
    METHOD void list(u32 kept, int head) const {
        SharedStorage& memory = shared();
        const u32 in_warp = __reduce_add_sync(ALL_LANES, __popc(kept));
        if (lane() == 0) memory.warp_sums[warp()] = in_warp;
        // A stripe's count fits a byte, so one running sum serves four stripes.
        constexpr int WORDS = (STRIPES + 3) / 4;
        u32 counts[WORDS] = {}, before[WORDS], totals[WORDS];
#pragma unroll
        for (int stripe = 0; stripe < STRIPES; ++stripe) {
            counts[stripe / 4] += u32(__popc(kept & 15u << 4 * stripe)) << stripe % 4 * 8;
        }
#pragma unroll
        for (int word = 0; word < WORDS; ++word) {
            before[word] = running_sum(counts[word]) - counts[word];
            totals[word] = __reduce_add_sync(ALL_LANES, counts[word]);
        }
        __syncthreads();
        u32 slot = __reduce_add_sync(ALL_LANES, lane() < warp() ? memory.warp_sums[lane()] : 0);
        const int position = first - head;
#pragma unroll
        for (int stripe = 0; stripe < STRIPES; ++stripe) {
            Appender list(memory.positions + slot + byte_of(before[stripe / 4], stripe % 4));
#pragma unroll
            for (int i = 4 * stripe; i < 4 * stripe + 4; ++i) list.add_if(kept & 1u << i, position + distance_to(i));
            slot += byte_of(totals[stripe / 4], stripe % 4);
        }
    }
};

// The bin of the k-th best, in the form of `threshold_bin`.
DEVICE uint4 find_bin(u32 k) {
    SharedStorage& memory = shared();
    const uint4 counts = reinterpret_cast<uint4*>(memory.bins)[threadIdx.x];
    const u32 sum = counts.x + counts.y + counts.z + counts.w, before = block_prefix(sum, memory.warp_sums).before;
    if (before < k && k <= before + sum) memory.threshold_bin = own_bin_with(k - before, counts);
    __syncthreads();
    return memory.threshold_bin;
}

// Lists the picks of a row of at most `STRIPES` stripes for each warp, or gives up and returns false.
template <int STRIPES>
DEVICE bool list_from_stripes(const Params& params, const Row& row, StagedPages& pages) {
    using Own = Stripes<STRIPES>;
    SharedStorage& memory = shared();

    // Bring in the scores and their pages' entries. The first warp places the bins.
    Own own(row);
    pages.stage(params, row, 0, row.length());
    memory.won[threadIdx.x] = 0;
    own.trim(row);
    own.publish_sample();
    __syncthreads();
    if (warp() == 0) Probe::published().publish_scale(row.length(), params.k);
    __syncthreads();
    const float2 scale = memory.scale;
    if (!is_usable(scale)) return false;

    // Count them into bins, and find the k-th best's.
    const bool has_scores = STRIPES * STRIPE * warp() < row.end;
    float bins[Own::SIZE];
    if (has_scores) {
#pragma unroll
        for (int i = 0; i < Own::SIZE; ++i) {
            bins[i] = bin_of(own.scores[i], scale);
            atomicAdd(&memory.bins[__float_as_uint(bins[i])], 1);
        }
    }
    __syncthreads();
    const uint4 cut = find_bin(params.k);
    if (!can_rank(cut)) return false;

    // Mark the sure picks, and the contenders that win.
    u32 sure = 0, possible = 0;
    if (has_scores) {
#pragma unroll
        for (int i = Own::SIZE - 1; i >= 0; --i) {
            sure = mark_if_before(sure, bins[i], cut.x);
            possible = mark_if_before(possible, bins[i], cut.x + 1);
        }
    }
    list_contenders(possible ^ sure, [&](u32 i) {
        return uint2{u32(own.first + Own::distance_to(i)), key_of(__float_as_uint(own.score(i)))};
    });
    __syncthreads();
    rank_contenders(memory.contenders, cut.z, cut.y, [](int, u32 column, bool wins) {
        if (wins) Own::mark_winner(column);
    });
    own.list(sure | memory.won[threadIdx.x], row.head);
    return true;
}

// The stripes of the code that serves a row of `needed`. Where the filter's code follows, fewer copies keep it near.
// The clustered variant keeps three, for the small batches of short rows that it serves in a wide buffer.
DEVICE constexpr int stripes_for(int needed) {
    return STAGES == 0 || (SOLO_COLUMNS && needed == 3) ? needed : needed + needed % 2;
}

// Each jump waits for its code to be fetched, so this halves the choice. A `switch` would also wait for its table.
template <int LEAST = 1, int MOST = HELD_QUADS>
DEVICE bool list_picks(const Params& params, const Row& row, StagedPages& pages) {
    constexpr int MIDDLE = (LEAST + MOST) / 2;
    if constexpr (stripes_for(LEAST) == MOST) return list_from_stripes<MOST>(params, row, pages);
    else if (row.end <= MIDDLE * STRIPE * WARPS) return list_picks<LEAST, MIDDLE>(params, row, pages);
    else return list_picks<MIDDLE + 1, MOST>(params, row, pages);
}

// The row is longer than k, has at most HELD columns, and lies in whole vectors. Returns only if it gives up.
DEVICE void try_in_block(const Params& params, const Row& row, int index) {
    StagedPages pages;
    if (!list_picks(params, row, pages)) return clear_after_bins();
    wait_for_copies();
    __syncthreads();
    pages.write_row(params, row, index);
    exit_thread();
}
