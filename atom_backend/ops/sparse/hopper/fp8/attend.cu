// Sparse attention for 8 or 16 heads over an fp8 cache. Keys stay in fp8 in shared memory, and are widened into the
// registers of warp-level MMAs. Four warpgroups pass each tile along:
//
//     producer --loaded--> QK warpgroup --weights_ready--> two PV warpgroups --empty--> producer
//
// Grid: (workers, row tiles).

#include "ops/sparse/hopper/fp8/producer.cuh"
#include "ops/sparse/hopper/fp8/qk_warpgroup.cuh"
#include "ops/sparse/hopper/fp8/pv_warpgroup.cuh"
#if FILLS_COPY
#include "ops/sparse/hopper/unpack/fill.cuh"
#endif

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
    atom_sparse_hopper_fp8(const __grid_constant__ SparseCall call) {
#if FILLS_COPY
    if (fill_copy(call)) return;
#endif
    extern __shared__ __align__(1024) char memory[];
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that its lanes agree
    if (threadIdx.x == WARPGROUP) {
        for (int stage = 0; stage < STAGES; ++stage) {
            shared.loaded[stage].init(2 * WARPGROUP);  // each thread's copies, and its stores
            shared.weights_ready[stage].init(QK_THREADS);
            shared.factors_ready[stage].init(QK_THREADS);
            shared.empty[stage].init(PV_THREADS);
        }
        shared.queries_loaded.init(WARPGROUP);
        if constexpr (PRODUCER_CONVERTS) shared.queries_converted.init(WARPGROUP);
        shared.queries_free.init(QK_THREADS);
    }
    if (warp < PRODUCER_WARPS) TileScheduler(call).prefetch_first_indices();
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    // The four roles start with 128 registers a thread. The QK warpgroup's queries alone take more.
    if (warp < PRODUCER_WARPS) {
        lower_registers<64>();
        Producer{call, shared}.run();
    } else if (warp < PRODUCER_WARPS + QK_WARPS) {
        raise_registers<256>();
        QkWarpgroup{{call, shared.scratch}, shared}.run(call.schedule);
    } else {
        lower_registers<96>();
        PvWarpgroup{{}, call, shared, warp % PV_WARPS}.run();
    }
}
