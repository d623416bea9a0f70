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
#include "ops/topk/hopper/binned.cuh"
#endif

DEVICE void init_barrier(Barrier& barrier) {
    barrier.init(1);
    fence_async_proxy();
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void atom_topk(const __grid_constant__ Params params) {
    SharedStorage& memory = shared();
    reinterpret_cast<uint4*>(memory.bins)[threadIdx.x] = {0, 0, 0, 0};
#if STAGES > 0
    if (lane() < STAGES) init_barrier(memory.chunk_ready[warp()][lane()]);
    if (SOLO_COLUMNS && threadIdx.x == 0) init_barrier(memory.lists_ready);
    __syncwarp();
#endif
    const int index = SOLO_COLUMNS ? cluster_index() : blockIdx.x, part = SOLO_COLUMNS ? block_in_cluster() : 0;
    if (STAGES == 0) prefetch_scores(params, index);
    wait_for_previous_kernel();
    const Row row = read_row(params, index);
#if BINNED
    const int holders = SOLO_COLUMNS && row.end > SPREAD_COLUMNS ? cluster_size() : 1;
    if (part < holders && row.length() > params.k && row.end <= holders * HELD) {
        if (select_binned(params, row, index, part, holders)) return;
    }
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
