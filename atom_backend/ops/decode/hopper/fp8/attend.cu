// Decode over an e4m3 cache. Keys and values always fill the instruction's 64 rows, since only that operand can come
// from registers, where they are widened to float16 without loss. Four warpgroups pass each tile along:
//
//     loader --described, loaded--> scorer --weights_ready--> two summers --empty--> loader
//
// Grid: (workers, row tiles of a group).

#include "ops/decode/hopper/fp8/loader.cuh"
#include "ops/decode/hopper/fp8/scorer.cuh"
#include "ops/decode/hopper/fp8/summer.cuh"

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
    atom_decode_hopper_fp8(const __grid_constant__ Call call) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (const int stage = threadIdx.x; stage < STAGES) {
        shared.described[stage].init(1);
        shared.loaded[stage].init(WARPGROUP);
        shared.weights_ready[stage].init(SCORING_THREADS);
        shared.factors_ready[stage].init(SCORING_THREADS);
        shared.empty[stage].init(SUMMING_THREADS);
        fence_async_proxy();
    } else if (threadIdx.x == 32 && call.has_cache_maps) {
        prefetch_tensor_map(call.cache_maps[0]);
    }
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();  // after the wait, since the combine reads the schedule before its own

    // The four roles start with 128 registers a thread. The sums of 64 rows take that many alone.
    constexpr bool SUMS_NEED_REGISTERS = PRODUCTS * TILE_ROWS > 128;
    const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that a warp agrees
    if (role == 0) {
        if constexpr (SUMS_NEED_REGISTERS) lower_registers<40>();
        Loader{call, shared}.run();
    } else if (role == 1) {
        if constexpr (SUMS_NEED_REGISTERS) lower_registers<120>();
        Scorer{{call, shared.meeting}, shared}.run();
    } else {
        if constexpr (SUMS_NEED_REGISTERS) raise_registers<176>();
        Summer{{}, call, shared}.run();
    }
}
