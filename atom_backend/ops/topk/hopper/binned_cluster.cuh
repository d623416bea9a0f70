// The binned method in a cluster. Its blocks add up their histograms, and each writes the picks from its own part.

#include "ops/topk/hopper/cluster_exchange.cuh"
#include "ops/topk/hopper/plateau.cuh"

// All blocks return the same: whether the row is done.
DEVICE bool select_by_bins(const Params& params, const Row& row, int index, int part, int parts, StagedPages& pages) {
    SharedStorage& memory = shared();

    // Bring in the scores, their pages' entries and the sample.
    Probe probe;
    if (warp() == 0) probe.load(row);
    const Part own(row, part, parts);
    own.start_copies(row);
    const int first_position = own.begin - row.head;
    pages.stage(params, row, max(first_position, 0), min(first_position + own.size, row.length()));
    if (warp() == 0) probe.publish_scale(row.length(), params.k);
    wait_for_copies();
    __syncthreads();
    const float2 scale = memory.scale;
    if (!is_usable(scale)) return false;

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
    publish_counts();
    const uint4 cut = find_cluster_bin(params.k, parts);
    const int total = cut.z;
    if (!can_rank(cut)) {
        cluster_arrive_relaxed(), cluster_wait();  // the others have read these bins
        return false;
    }
    const bool asks = threadIdx.x < parts;
    const u32 before = load_from_block_if(asks && cut.x > 0, memory.bins + cut.x - 1, lane());
    const u32 through = load_from_block_if(asks, memory.bins + cut.x, lane());

    // Mark the sure picks, and list and rank the contenders. Bit i is for the thread's score i.
    u32 kept = 0, contending = 0;
#pragma unroll
    for (int i = 0; i < 4 * HELD_QUADS; ++i) {
        if (i > 0 && i % 4 == 0 && i / 4 >= own.quads) break;
        kept = mark_if_before(kept, bins[i], cut.x);
        contending = mark_if_before(contending, bins[i], cut.x + 1);
    }
    contending = __brev(contending ^ kept) >> (32 - 4 * own.quads);
    kept = __brev(kept) >> (32 - 4 * own.quads);
    list_contenders(contending, [&](u32 i) {
        const u32 column = own.first_own() + i;
        return uint2{own.begin + column, key_of(__float_as_uint((&own.staged(column / 4)->x)[column % 4]))};
    });
    const Prefix sure = block_prefix(__popc(kept), memory.warp_sums);
    cluster_arrive();
    if (warp() == 0) join_contenders(before, through, total, part);
    else cluster_wait();
    __syncthreads();
    cluster_arrive_relaxed();  // no block leaves before the others are done with its memory
    int first_place = memory.earlier_picks, slot = sure.before, count = sure.total;
    rank_contenders(memory.joined, total, cut.y, [&](int place, u32 column, bool wins) {
        memory.winners[place] = wins ? column : 0x7fffffff;  // beyond every row
    });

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
    cluster_wait();
    return true;
}

// The row is longer than k, and has at most `parts` times HELD columns. Returns, in all blocks, only if it gives up.
DEVICE void try_in_cluster(const Params& params, const Row& row, int index, int part, int parts) {
    StagedPages pages;
    if (__builtin_expect(select_by_bins(params, row, index, part, parts, pages), true)) exit_thread();
    if (select_plateau(params, row, index, part, parts, pages)) exit_thread();
    clear_after_bins();
}
