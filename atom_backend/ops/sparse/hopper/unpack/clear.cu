// Zeroes the claims on the copy. It is launched plainly, so mark.cu may read the indices while this runs.

#include "ops/sparse/hopper/call.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    atom_sparse_hopper_clear(const __grid_constant__ SparseCall call) {
    let_next_kernel_start();
    const int word = blockIdx.x * THREADS + threadIdx.x;
    if (word < call.copy.claim_words) call.copy.picked_groups[word] = 0;
}
