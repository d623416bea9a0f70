// Finishes a row on which a cluster's binned method gave up, if the k-th best is a value that many scores share.
//
// An indexer's ReLU leaves such rows, mostly zeros. One count of the scores above and at the value confirms a guess.

#include "ops/topk/hopper/part.cuh"

// The key that most of 32 scores share. Every warp of the cluster finds the same.
DEVICE u32 commonest_key(const Row& row) {
    const u32 key = key_of(__ldca(row.columns + row.head + Probe::position(4 * lane(), row.length())));
    const u32 votes = __popc(__match_any_sync(ALL_LANES, key));
    const u32 best = __reduce_max_sync(ALL_LANES, 32 * votes + lane());
    return best / 32 > 1 ? __shfl_sync(ALL_LANES, key, best % 32) : NO_KEY;
}

// The parts and their pages' entries are still in shared memory. All blocks return the same: whether the row is done.
DEVICE bool select_plateau(const Params& params, const Row& row, int index, int part, int parts,
                           const StagedPages& pages) {
    SharedStorage& memory = shared();
    const u32 key = commonest_key(row);
    if (key < NEGATIVE_INFINITY_KEY) return false;
    const float level = value_of(key);

    // Mark and count the scores above and at the level. Columns outside the window are neither.
    const Part own(row, part, parts);
    u32 above = 0, tied = 0;
#pragma unroll 1
    for (int quad = own.quads - 1; quad >= 0; --quad) {
        const float4 four = *own.staged(own.quads * threadIdx.x + quad);
        above = above << 4 | (four.x > level) | (four.y > level) << 1 | (four.z > level) << 2 | (four.w > level) << 3;
        tied = tied << 4 | (four.x == level) | (four.y == level) << 1 | (four.z == level) << 2 | (four.w == level) << 3;
    }
    const Prefix prefix = block_prefix(__popc(above) | __popc(tied) << 16, memory.warp_sums);
    if (threadIdx.x == 0) memory.plateau_counts = prefix.total;
    cluster_arrive();
    cluster_wait();
    const u32 counts = load_from_block_if(lane() < parts, &memory.plateau_counts, lane() < parts ? lane() : 0);
    const u32 earlier = lane() < part ? counts : 0;
    const int need = params.k - __reduce_add_sync(ALL_LANES, counts & 0xffff);
    const bool is_confirmed = need >= 0 && need <= __reduce_add_sync(ALL_LANES, counts >> 16);

    // The first `need` ties are picks too.
    if (is_confirmed) {
        const int earlier_ties = min(need, int(__reduce_add_sync(ALL_LANES, earlier >> 16)));
        const int own_ties = min(need - earlier_ties, int(prefix.total >> 16));
        const int ties_before = min(own_ties, int(prefix.before >> 16));
        u32 spare = ties_before + __popc(tied) <= own_ties ? 0 : tied;
        for (int room = own_ties - ties_before; spare && room > 0; --room) spare &= spare - 1;
        int slot = (prefix.before & 0xffff) + ties_before;
        for (u32 kept = above | (tied ^ spare); kept; kept &= kept - 1) {
            memory.positions[slot++] = own.begin - row.head + own.first_own() + __ffs(kept) - 1;
        }
        __syncthreads();
        const int first_place = __reduce_add_sync(ALL_LANES, earlier & 0xffff) + earlier_ties;
        pages.write(params, row, index, first_place, (prefix.total & 0xffff) + own_ties);
    }
    cluster_arrive_relaxed(), cluster_wait();  // the others have read these counts
    return is_confirmed;
}
