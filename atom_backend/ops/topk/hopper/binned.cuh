// Selects with one histogram, from a row of float32 that a block or a cluster holds whole.
//
// A sample places BINS equal bins round the k-th best score. Scores in better bins than its own are sure picks, and
// the few in its bin, the contenders, are ranked exactly. The blocks of a cluster add up their histograms, and each
// writes the picks from its own part. The sample affects only the time: if it misleads, or many scores tie, nothing is
// written and the general method takes the row.

#include "ops/topk/hopper/part.cuh"
#include "ops/topk/hopper/probe.cuh"
#include "ops/topk/hopper/staged_pages.cuh"
#if SOLO_COLUMNS
#include "ops/topk/hopper/binned_cluster.cuh"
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
    if (before < k && k <= before + sum) memory.threshold_bin = own_bin_with(k - before, counts);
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

    // Bring in the scores, their pages' entries and the sample.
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

    // Count them into bins, and find the k-th best's.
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

    // Mark the sure picks, and list and rank the contenders. Bit i is for the thread's score i. A difference is
    // negative exactly when the bin is the earlier.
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

    // Add the winners to the marks, and move each thread's first slot past those that lie before it.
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

    // List this block's picks in order, and write them.
    const int position = first_position + own.first_own();
    if (16 * count > own.size) {  // so many that a test of each bit beats a loop over those set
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
