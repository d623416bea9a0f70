// Joins the splits of a call with few tiles, on all SMs. Each block takes one share of each wave.

#include "ops/prefill/hopper/join.cuh"

// Without the second bound, the compiler saves registers by loading one split after another.
extern "C" __global__ void __launch_bounds__(COMBINE_THREADS, 1)
atom_prefill_hopper_combine(const __grid_constant__ Arguments args) {
    wait_for_previous_kernel();
    SplitRows next = args.shares[blockIdx.x];
#pragma unroll 1
    for (int wave = 1; wave <= SPLIT_WAVES; ++wave) {
        const SplitRows rows = next;
        if (wave < SPLIT_WAVES) next = args.shares[wave * gridDim.x + blockIdx.x];
        if (rows.splits <= 4) join_splits<2, 4>(args, rows, threadIdx.x, COMBINE_THREADS);
        else join_splits<1, 8>(args, rows, threadIdx.x, COMBINE_THREADS);
    }
}
