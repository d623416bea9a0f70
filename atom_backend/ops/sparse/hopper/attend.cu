// Sparse attention over a 16-bit cache, or for 64 heads over an fp8 one:
// dense decode's scorer and summers, behind a loader that gathers. Each token is one run.
// Grid: (workers, row tiles).

#include "kernels/mla/scorer.cuh"
#include "kernels/mla/summer.cuh"
#include "ops/sparse/hopper/loader.cuh"

DEVICE void hide_skipped_keys(float (&logits)[LOGITS], const bool* seen) {
    if (__all_sync(ALL_LANES, reinterpret_cast<const u32*>(seen)[threadIdx.x % 16] == 0x01010101)) return;
#pragma unroll
    for (int i = 0; i < LOGITS; ++i)
        if (!seen[own_key(i)]) logits[i] = negative_infinity();
}

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
    atom_sparse_hopper(const __grid_constant__ SparseCall call) {
    extern __shared__ __align__(1024) char memory[];
    SparseShared& shared = *reinterpret_cast<SparseShared*>(memory);
    const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that a warp agrees
    if (threadIdx.x == blockDim.x - 1) {
        for (int stage = 0; stage < STAGES; ++stage) {
            for (int part = FRONT; part <= BACK; ++part) {
                shared.loaded[stage][part].init(2 * WARPGROUP);  // each thread's copies, and its stores
                shared.empty[stage][part].init(SUMMING_THREADS);
            }
            shared.weights_ready[stage].init(SCORING_THREADS);
            shared.factors_ready[stage].init(SCORING_THREADS);
        }
        shared.logits_issued.init(SCORING_THREADS);
        shared.queries_free.init(SCORING_THREADS);
    }
    if (role == 0) Walk(call).prefetch_first_indices();
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (is_spare_launch(call)) return;

    constexpr bool SUMS_NEED_REGISTERS = OWN_CHUNKS * TILE_ROWS > 128;
    constexpr int LOADER_REGISTERS = FP8_CACHE ? 120 : 72, SCORER_REGISTERS = 192 - LOADER_REGISTERS;
    if (role == 0) {
        if constexpr (SUMS_NEED_REGISTERS) lower_registers<LOADER_REGISTERS>();
        GatheringLoader{call, shared}.run();
    } else if (role == 1) {
        if constexpr (SUMS_NEED_REGISTERS) lower_registers<SCORER_REGISTERS>();
        Scorer scorer{{call.rows, shared.meeting}, shared};
        scorer.run([&](const Tile&, int stage) { hide_skipped_keys(scorer.logits, shared.seen[stage]); });
    } else {
        if constexpr (SUMS_NEED_REGISTERS) raise_registers<160>();
        Summer{{}, call.rows, shared, role - 2}.run();
    }
}
