// Exact top-k. A cluster of `parts` blocks serves each row.
//
// A row of float32 that a large block or a cluster can hold goes to the binned method (binned.cuh). The general method
// (select.cuh) takes the others, and those on which that gives up. If they do not fit a block's registers, they first
// pass once through a filter that keeps a little more than k candidates (filter.cuh, long_row.cuh).
// Entries stay in the order of their positions throughout, which settles ties and sorts the output.

#include "ops/topk/hopper/row.cuh"
#if STAGES > 0
#include "ops/topk/hopper/long_row.cuh"
#endif
#if BINNED
#include "ops/topk/hopper/binned_block.cuh"
#endif
#if BINNED && SOLO_COLUMNS
#include "ops/topk/hopper/binned_cluster.cuh"
#endif

#if STAGES > 0
DEVICE void init_filter_barriers() {
    SharedStorage& memory = shared();
    if (lane() == 0) {
#pragma unroll
        for (int stage = 0; stage < STAGES; ++stage) memory.chunk_ready[warp()][stage].init(1);
        if (SOLO_COLUMNS && warp() == 0) memory.lists_ready.init(1);
        fence_async_proxy();
    }
    __syncwarp();
}
#endif

#if BINNED
// Returns only if the row is left to the other methods.
DEVICE void try_binned(const Params& params, const Row& row, int index, int part) {
    if (row.length() <= params.k) return;
#if SOLO_COLUMNS
    const int parts = cluster_size();
    if (row.end > SPREAD_COLUMNS && parts > 1) {
        if (row.end <= parts * HELD) try_in_cluster(params, row, index, part, parts);
        return;
    }
    if (part > 0) exit_thread();
#endif
    if (row.end <= HELD && row.vectors_end == row.end) try_in_block(params, row, index);
}
#endif

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void atom_topk(const __grid_constant__ Params params) {
    SharedStorage& memory = shared();
    const int index = SOLO_COLUMNS ? cluster_index() : blockIdx.x, part = SOLO_COLUMNS ? block_in_cluster() : 0;
#if BINNED
    if (part == 0) prefetch_scores<HELD>(params, index);
#elif STAGES == 0
    prefetch_scores<CAPACITY>(params, index);
#else
    init_filter_barriers();
#endif
    reinterpret_cast<uint4*>(memory.bins)[threadIdx.x] = {0, 0, 0, 0};
    wait_for_previous_kernel();
    const Row row = read_row(params, index);
#if BINNED
    try_binned(params, row, index, part);
#if STAGES > 0
    init_filter_barriers();
#endif
#endif
    const int parts = SOLO_COLUMNS && row.end > SOLO_COLUMNS ? cluster_size() : 1;
    if (part >= parts) return;

    if (row.length() <= params.k) {
        write_picks(params, row, index, [&](int place) { return place < row.length() ? place : -1; });
        return;
    }
    if (part == 0) prefetch_pages(params, row);
#if STAGES > 0
    const bool is_long = row.end > CAPACITY;
    const int candidates = is_long ? list_candidates(row, params.k, part, parts) : 0;
    if (parts > 1) cluster_arrive_relaxed();  // no block leaves before the others are done with its memory
    if (part > 0) return cluster_wait();
    const Fragment fragment = is_long ? fragment_from_list(candidates) : fragment_from_row(row);
#else
    const Fragment fragment = fragment_from_row(row);
#endif
    keep<false>(fragment, find_threshold(fragment, params.k));
    write_picks(params, row, index, [&](int place) { return memory.positions[place]; });
    if (parts > 1) cluster_wait();
}
