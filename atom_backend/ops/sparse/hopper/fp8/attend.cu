// Sparse attention for 8 or 16 heads over an fp8 cache. Keys stay in fp8 in shared memory, and are widened into the
// registers of warp-level products. Four warpgroups pass each tile along:
//
//     loader --loaded--> scorer --weights_ready--> two summers --empty--> loader
//
// Grid: (workers, row tiles).

#include "ops/sparse/hopper/fp8/loader.cuh"
#include "ops/sparse/hopper/fp8/scorer.cuh"
#include "ops/sparse/hopper/fp8/summer.cuh"

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
    atom_sparse_hopper_fp8(const __grid_constant__ SparseCall call) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that its lanes agree
    if (threadIdx.x == WARPGROUP) {
        for (int stage = 0; stage < STAGES; ++stage) {
            shared.loaded[stage].init(2 * WARPGROUP);  // each thread's copies, and its stores
            shared.weights_ready[stage].init(SCORING_THREADS);
            shared.factors_ready[stage].init(SCORING_THREADS);
            shared.empty[stage].init(SUMMING_THREADS);
        }
        shared.queries_loaded.init(WARPGROUP);
        shared.queries_free.init(SCORING_THREADS);
    }
    if (warp < LOADING_WARPS) Walk(call).prefetch_first_indices();
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (is_spare_launch(call)) return;

    // The four roles start with 128 registers a thread. The scorer's queries alone take more.
    if (warp < LOADING_WARPS) {
        lower_registers<80>();
        Loader{call, shared}.run();
    } else if (warp < LOADING_WARPS + SCORING_WARPS) {
        raise_registers<240>();
        Scorer{{call.rows, shared.meeting}, shared}.run(call.deal);
    } else {
        lower_registers<96>();
        Summer{{}, call, shared, warp % SUMMING_WARPS}.run();
    }
}
