// Decode over an e4m3 cache. Keys and values always fill the instruction's 64 rows, since only that operand can come
// from registers, where they are widened to float16 without loss. Four warpgroups pass each tile along:
//
//     producer --described, loaded--> QK warpgroup --weights_ready--> two PV warpgroups --empty--> producer
//
// Grid: (workers, row tiles of a group).

#include "ops/decode/hopper/fp8/producer.cuh"
#include "ops/decode/hopper/fp8/qk_warpgroup.cuh"
#include "ops/decode/hopper/fp8/pv_warpgroup.cuh"

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
    atom_decode_hopper_fp8(const __grid_constant__ Call call) {
    extern __shared__ __align__(1024) char memory[];
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
    if (const int stage = threadIdx.x; stage < STAGES) {
        shared.described[stage].init(1);
        shared.loaded[stage].init(WARPGROUP);
        shared.weights_ready[stage].init(QK_THREADS);
        shared.factors_ready[stage].init(QK_THREADS);
        shared.empty[stage].init(PV_THREADS);
        fence_async_proxy();
    } else if (threadIdx.x == 32 && call.has_cache_maps) {
        prefetch_tensor_map(call.cache_maps[0]);
    }
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();  // after the wait, since the combine reads the schedule before its own

    // The four roles start with 128 registers a thread. The accumulator of 64 rows takes that many alone.
    constexpr bool ACC_NEEDS_REGISTERS = MMAS * TILE_ROWS > 128;
    const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that a warp agrees
    if (role == 0) {
        if constexpr (ACC_NEEDS_REGISTERS) lower_registers<40>();
        Producer{call, shared}.run();
    } else if (role == 1) {
        if constexpr (ACC_NEEDS_REGISTERS) lower_registers<120>();
        QkWarpgroup{{call, shared.scratch}, shared}.run();
    } else {
        if constexpr (ACC_NEEDS_REGISTERS) raise_registers<176>();
        PvWarpgroup{{}, call, shared}.run();
    }
}
