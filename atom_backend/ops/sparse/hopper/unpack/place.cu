// Gives each marked group a place in the copy. Their order varies from run to run, but changes no result.

#include "ops/sparse/hopper/call.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    atom_sparse_hopper_place(const __grid_constant__ SparseCall call) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const UnpackedCopy& copy = call.copy;
    for (int group = blockIdx.x * THREADS + threadIdx.x; group < copy.all_groups; group += gridDim.x * THREADS) {
        if (!copy.places[group]) continue;
        const int place = copy.places[group] = atomicAdd(copy.picked_groups, 1);
        if (place < copy.capacity) copy.groups[place] = group;
    }
}
