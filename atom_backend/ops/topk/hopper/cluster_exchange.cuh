// What the blocks of a cluster exchange in the binned method: their histograms, and then their contenders.

#include "ops/topk/hopper/long_row.cuh"

// Turns the block's histogram into running counts, and waits for the other blocks'.
DEVICE void publish_counts() {
    SharedStorage& memory = shared();
    uint4& my_bins = reinterpret_cast<uint4*>(memory.bins)[threadIdx.x];
    const uint4 counts = my_bins;
    const u32 sum = counts.x + counts.y + counts.z + counts.w, before = block_prefix(sum, memory.warp_sums).before;
    my_bins = {before + counts.x, before + counts.x + counts.y, before + sum - counts.w, before + sum};
    if (threadIdx.x % 16 == 15) memory.group_counts[threadIdx.x / 16] = before + sum;
    if (threadIdx.x < 3 * 32) memory.cluster_counts[threadIdx.x] = 0;
    cluster_arrive();
    cluster_wait();
}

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
