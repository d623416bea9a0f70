// Decode over a 16-bit cache. Below 64 query rows the wgmmas are transposed: keys fill the instruction's 64 rows,
// so that 16 heads need no padding. Four warpgroups pass each tile along:
//
//     producer --loaded--> QK warpgroup --weights_ready--> two PV warpgroups --empty--> producer
//
// Grid: (workers, row tiles of a group).

#include "ops/decode/hopper/producer.cuh"
#include "kernels/mla/qk_warpgroup.cuh"
#include "kernels/mla/pv_warpgroup.cuh"

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1) atom_decode_hopper(const __grid_constant__ Call call) {
    extern __shared__ __align__(1024) char memory[];
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; ++stage) {
            shared.loaded[stage][FRONT].init(WARPGROUP + 1);  // each thread's copies, and the description
            shared.loaded[stage][BACK].init(WARPGROUP);
            shared.weights_ready[stage].init(QK_THREADS);
            shared.factors_ready[stage].init(QK_THREADS);
            shared.empty[stage][FRONT].init(PV_THREADS);
            shared.empty[stage][BACK].init(PV_THREADS);
        }
        shared.logits_issued.init(QK_THREADS);
        shared.queries_free.init(QK_THREADS);
        fence_async_proxy();
    } else if (threadIdx.x == 32 && call.has_cache_maps) {
        prefetch_tensor_map(call.cache_maps[FRONT]);
        prefetch_tensor_map(call.cache_maps[BACK]);
    }
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();  // after the wait, since the combine reads the schedule before its own

    // The four roles start with 128 registers a thread. A wide tile's accumulator takes that many alone.
    constexpr bool ACC_NEEDS_REGISTERS = OWN_CHUNKS * TILE_ROWS > 128;
    const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that a warp agrees
    if (role == 0) {
        if constexpr (ACC_NEEDS_REGISTERS) lower_registers<72>();
        Producer{call, shared}.run();
    } else if (role == 1) {
        if constexpr (ACC_NEEDS_REGISTERS) lower_registers<120>();
        QkWarpgroup{{call, shared.scratch}, shared}.run();
    } else {
        if constexpr (ACC_NEEDS_REGISTERS) raise_registers<160>();
        PvWarpgroup{{}, call, shared, role - 2}.run();
    }
}
