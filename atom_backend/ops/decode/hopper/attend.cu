// Decode over a 16-bit cache. Below 64 query rows the products are transposed: keys fill the instruction's 64 rows,
// so that 16 heads need no padding. Four warpgroups pass each tile along:
//
//     loader --loaded--> scorer --weights_ready--> two summers --empty--> loader
//
// Grid: (workers, row tiles of a group).

#include "ops/decode/hopper/loader.cuh"
#include "kernels/mla/scorer.cuh"
#include "kernels/mla/summer.cuh"

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1) atom_decode_hopper(const __grid_constant__ Call call) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; ++stage) {
            shared.loaded[stage][FRONT].init(WARPGROUP + 1);  // each thread's copies, and the description
            shared.loaded[stage][BACK].init(WARPGROUP);
            shared.weights_ready[stage].init(SCORING_THREADS);
            shared.factors_ready[stage].init(SCORING_THREADS);
            shared.empty[stage][FRONT].init(SUMMING_THREADS);
            shared.empty[stage][BACK].init(SUMMING_THREADS);
        }
        shared.logits_issued.init(SCORING_THREADS);
        shared.queries_free.init(SCORING_THREADS);
        fence_async_proxy();
    } else if (threadIdx.x == 32 && call.has_cache_maps) {
        prefetch_tensor_map(call.cache_maps[FRONT]);
        prefetch_tensor_map(call.cache_maps[BACK]);
    }
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();  // after the wait, since the combine reads the schedule before its own

    // The four roles start with 128 registers a thread. A wide tile's sums take that many alone.
    constexpr bool SUMS_NEED_REGISTERS = OWN_CHUNKS * TILE_ROWS > 128;
    const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that a warp agrees
    if (role == 0) {
        if constexpr (SUMS_NEED_REGISTERS) lower_registers<72>();
        Loader{call, shared}.run();
    } else if (role == 1) {
        if constexpr (SUMS_NEED_REGISTERS) lower_registers<120>();
        Scorer{{call, shared.meeting}, shared}.run();
    } else {
        if constexpr (SUMS_NEED_REGISTERS) raise_registers<160>();
        Summer{{}, call, shared, role - 2}.run();
    }
}
