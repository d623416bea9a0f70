// Selects with one histogram, from a row of float32 that a block or a cluster holds whole.
//
// A sample places BINS equal bins round the k-th best score. Scores in better bins than its own are sure picks, and
// the few in its bin, the contenders, are ranked exactly. The blocks of a cluster add up their histograms, and each
// writes the picks from its own part. The sample affects only the time: if it misleads, or many scores tie, nothing is
// written and the general method takes the row.

#include "ops/topk/hopper/staged_pages.cuh"
#if SOLO_COLUMNS
#include "ops/topk/hopper/long_row.cuh"
#endif

constexpr int HELD_QUADS = STAGES > 0 ? 8 : QUADS;
constexpr int HELD = 4 * HELD_QUADS * THREADS;  // scores that a block can hold
constexpr int LAST_BIN = BINS - 1;              // the worst scores, NaN, and columns outside the window
static_assert(SCORE_BYTES == 4 && HELD_QUADS <= 8, "a thread has one word for a bit of each of its scores");

DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }
DEVICE bool is_finite(float value) { return fabsf(value) < -negative_infinity(); }

// A block's columns. They pass through shared memory, so that loads are coalesced and yet a thread's are consecutive.
struct Part {
    int begin, size;
    int quads;  // for each thread

    METHOD Part(const Row& row, int part, int parts) {
        size = parts == 1 ? row.end : 32 * (u32(row.end + 32 * parts - 1) / u32(32 * parts));
        begin = part * size;
        quads = quads_for(size);
        if (HELD_QUADS > 6 && quads == 6) quads = 7;  // see `staged`
    }

    METHOD int first_own() const { return 4 * quads * threadIdx.x; }

    // Threads that read at an odd stride meet in no bank, and with this swizzle nor do those at a power of two.
    METHOD float4* staged(int quad) const {
#if STAGES > 0
        float4* memory = reinterpret_cast<float4*>(shared().chunks);
#else
        float4* memory = reinterpret_cast<float4*>(shared().positions);
#endif
        return memory + (quad ^ (quad >> 3 & (quads % 2 ? 0 : 7)));
    }

    METHOD void start_copies(const Row& row) const {
        const int low = max(row.head - begin, 0), high = min(row.end - begin, size);
        float4* to = staged(threadIdx.x);
#pragma unroll 1
        for (int column = 4 * threadIdx.x; column < 4 * THREADS * quads; column += 4 * THREADS, to += THREADS) {
            const Score* from = row.columns + begin + column;
            if (low <= column && column + 4 <= high) {
                start_small_copy(to, from);
            } else if (column >= high) {
                *to = {not_a_number(), not_a_number(), not_a_number(), not_a_number()};
            } else {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    if (low <= column + i && column + i < high) start_word_copy(&to->x + i, from + i);
                    else (&to->x)[i] = not_a_number();
                }
            }
        }
    }
};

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

#if SOLO_COLUMNS
// Finds the bin of the k-th best in the cluster's running counts: first its group of 64 bins. Warp i adds block i's.
DEVICE uint4 find_cluster_bin(u32 k, int parts) {
    static_assert(BINS == 32 * 64 && WARPS >= MOST_PARTS);
    SharedStorage& memory = shared();
    u32* sums = memory.cluster_counts + lane();
    if (warp() < parts) atomicAdd(sums, load_from_block(memory.group_counts + lane(), warp()));
    __syncthreads();
    const u32 coarse = sums[0];
    const int first = 64 * __popc(__ballot_sync(ALL_LANES, coarse < k));
    if (warp() < parts) {
        const uint2 counts = load_pair_from_block(memory.bins + first + 2 * lane(), warp());
        atomicAdd(sums + 32, counts.x);
        atomicAdd(sums + 64, counts.y);
    }
    __syncthreads();
    const uint2 fine = {sums[32], sums[64]};
    const u32 bin = first + __reduce_add_sync(ALL_LANES, (fine.x < k) + (fine.y < k));
    const u32 of_fine = fine.y < k ? fine.y : fine.x < k ? fine.x : 0;
    const u32 sure = __reduce_max_sync(ALL_LANES, max(of_fine, coarse < k ? coarse : 0));
    const u32 through = __reduce_min_sync(ALL_LANES, fine.x >= k ? fine.x : fine.y >= k ? fine.y : ~0u);
    return {bin, k - sure, through - sure, 0};
}

// One warp copies every block's contenders here. Lane i has block i's running counts, before and through their bin.
DEVICE void join_contenders(u32 before, u32 through, int total, int part) {
    SharedStorage& memory = shared();
    const Ranges ranges(through - before);
    const u32 earlier_picks = __reduce_add_sync(ALL_LANES, lane() < part ? before : 0);
    if (lane() == 0) memory.earlier_picks = earlier_picks;
    cluster_wait();
#pragma unroll 1
    for (int place = lane(); place - lane() < total; place += 32) {
        const int owner = ranges.part_of(place), slot = place - ranges.first_of(owner);
        if (place < total) memory.joined[place] = load_pair_from_block(memory.contenders + slot, owner);
    }
}
#endif

// The bin of the k-th best, the picks needed from it, and its count.
DEVICE uint4 find_bin(u32 k, int parts) {
    SharedStorage& memory = shared();
    uint4& my_bins = reinterpret_cast<uint4*>(memory.bins)[threadIdx.x];
    const uint4 counts = my_bins;
    const u32 sum = counts.x + counts.y + counts.z + counts.w, before = block_prefix(sum, memory.warp_sums).before;
#if SOLO_COLUMNS
    if (parts > 1) {
        my_bins = {before + counts.x, before + counts.x + counts.y, before + sum - counts.w, before + sum};
        if (threadIdx.x % 16 == 15) memory.group_counts[threadIdx.x / 16] = before + sum;
        if (threadIdx.x < 3 * 32) memory.cluster_counts[threadIdx.x] = 0;
        cluster_arrive();
        cluster_wait();
        return find_cluster_bin(k, parts);
    }
#endif
    if (before < k && k <= before + sum) {
        uint4 bin = {4 * threadIdx.x, k - before, counts.x, 0};
        if (bin.y > bin.z) bin = {bin.x + 1, bin.y - bin.z, counts.y, 0};
        if (bin.y > bin.z) bin = {bin.x + 1, bin.y - bin.z, counts.z, 0};
        if (bin.y > bin.z) bin = {bin.x + 1, bin.y - bin.z, counts.w, 0};
        memory.threshold_bin = bin;
    }
    __syncthreads();
    return memory.threshold_bin;
}

// Lists the columns of the best `need` contenders, and a column beyond every row for each of the others.
DEVICE void rank_contenders(const uint2* contenders, int total, u32 need) {
    const auto merit = [](uint2 contender) { return u64(contender.y) << 32 | ~contender.x; };
#pragma unroll 1
    for (int place = warp(); place < total; place += WARPS) {
        const uint2 mine = contenders[place];
        u32 better = 0;
#pragma unroll 1
        for (int other = lane(); other < total; other += 32) better += merit(contenders[other]) > merit(mine);
        better = __reduce_add_sync(ALL_LANES, better);
        if (lane() == 0) shared().winners[place] = better < need ? mine.x : 0x7fffffff;
    }
    __syncthreads();
}

// Leaves shared memory as the general method expects it.
DEVICE bool give_up() {
    reinterpret_cast<uint4*>(shared().bins)[threadIdx.x] = {0, 0, 0, 0};
    fence_async_proxy();
    __syncthreads();
    return false;
}

// The row is longer than k, and has at most `parts` times HELD columns. All blocks return the same: whether it is done.
DEVICE bool select_binned(const Params& params, const Row& row, int index, int part, int parts) {
    SharedStorage& memory = shared();
    Probe probe;
    if (warp() == 0) probe.load(row);
    const Part own(row, part, parts);
    own.start_copies(row);
    const int first_position = own.begin - row.head;
    const StagedPages pages(params, row, max(first_position, 0), min(first_position + own.size, row.length()));
    if (warp() == 0) {
        const float2 scale = probe.scale(row.length(), params.k);
        if (lane() == 0) memory.scale = scale, memory.finalist_count = 0;
    }
    wait_for_copies();
    __syncthreads();
    const float2 scale = memory.scale;
    if (!(scale.x > 0 && is_finite(scale.x) && is_finite(scale.y))) return give_up();

    float bins[4 * HELD_QUADS];
#pragma unroll
    for (int quad = 0; quad < HELD_QUADS; ++quad) {
        if (quad > 0 && quad >= own.quads) break;
        const float4 scores = *own.staged(own.quads * threadIdx.x + quad);
        bins[4 * quad] = scores.x, bins[4 * quad + 1] = scores.y;
        bins[4 * quad + 2] = scores.z, bins[4 * quad + 3] = scores.w;
    }
#pragma unroll
    for (int i = 0; i < 4 * HELD_QUADS; ++i) {
        if (i > 0 && i % 4 == 0 && i / 4 >= own.quads) break;
        bins[i] = bin_of(bins[i], scale);
        atomicAdd(&memory.bins[__float_as_uint(bins[i])], 1);
    }
    __syncthreads();
    const uint4 cut = find_bin(params.k, parts);
    const int total = cut.z;
    if (cut.x == LAST_BIN || total > MOST_CONTENDERS) {
        if (parts > 1) cluster_arrive_relaxed(), cluster_wait();  // the others have read these bins
        return give_up();
    }
#if SOLO_COLUMNS
    const bool asks = parts > 1 && threadIdx.x < parts;
    const u32 before = load_from_block_if(asks && cut.x > 0, memory.bins + cut.x - 1, lane());
    const u32 through = load_from_block_if(asks, memory.bins + cut.x, lane());
#endif

    // Bit i is for the thread's score i. A difference is negative exactly when the bin is the earlier.
    u32 kept = 0, contending = 0;
    const float cut_bin = __uint_as_float(cut.x), next_bin = __uint_as_float(cut.x + 1);
#pragma unroll
    for (int i = 0; i < 4 * HELD_QUADS; ++i) {
        if (i > 0 && i % 4 == 0 && i / 4 >= own.quads) break;
        kept = __funnelshift_l(__float_as_uint(__fsub_rn(bins[i], cut_bin)), kept, 1);
        contending = __funnelshift_l(__float_as_uint(__fsub_rn(bins[i], next_bin)), contending, 1);
    }
    contending = __brev(contending ^ kept) >> (32 - 4 * own.quads);
    kept = __brev(kept) >> (32 - 4 * own.quads);
    while (contending) {
        const u32 bit = highest_bit(contending), column = own.first_own() + bit;
        contending ^= 1u << bit;
        const u32 key = key_of(__float_as_uint((&own.staged(column / 4)->x)[column % 4]));
        memory.contenders[atomicInc(&memory.finalist_count, MOST_CONTENDERS)] = {own.begin + column, key};
    }
    const Prefix sure = block_prefix(__popc(kept), memory.warp_sums);
    const uint2* contenders = memory.contenders;
    int first_place = 0, slot = sure.before, count = sure.total;
#if SOLO_COLUMNS
    if (parts > 1) {
        cluster_arrive();
        if (warp() == 0) join_contenders(before, through, total, part);
        else cluster_wait();
        __syncthreads();
        cluster_arrive_relaxed();  // no block leaves before the others are done with its memory
        contenders = memory.joined, first_place = memory.earlier_picks;
    }
#endif
    rank_contenders(contenders, total, cut.y);

    const int per_thread = 4 * own.quads, warp_first = 32 * per_thread * warp();
#pragma unroll 1
    for (int place = lane(); place - lane() < total; place += 32) {
        const int column = place < total ? memory.winners[place] - own.begin : own.size;
        const bool is_own = u32(column) < u32(own.size);
        first_place += __popc(__ballot_sync(ALL_LANES, column < 0));
        count += __popc(__ballot_sync(ALL_LANES, is_own));
        slot += __popc(__ballot_sync(ALL_LANES, is_own && column < warp_first));
        const bool is_this_warps = is_own && u32(column - warp_first) < 32 * per_thread;
        for (u32 near = __ballot_sync(ALL_LANES, is_this_warps); near; near &= near - 1) {
            const int i = __shfl_sync(ALL_LANES, column, __ffs(near) - 1) - own.first_own();
            slot += i < 0;
            if (u32(i) < per_thread) kept |= 1u << i;
        }
    }
    const int position = first_position + own.first_own();
    if (16 * count > own.size) {
#pragma unroll
        for (int i = 0; i < 4 * HELD_QUADS; ++i) {
            if (i > 0 && i % 4 == 0 && i / 4 >= own.quads) break;
            if (kept >> i & 1) memory.positions[slot++] = position + i;
        }
    } else {
        for (slot += __popc(kept); kept;) {
            const int bit = highest_bit(kept);
            kept ^= 1u << bit;
            memory.positions[--slot] = position + bit;
        }
    }
    __syncthreads();
    pages.write(params, row, index, first_place, count);
    if (parts > 1) cluster_wait();
    return true;
}
