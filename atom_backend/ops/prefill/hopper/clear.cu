// Zeroes the counters of kernel.cu, which starts beside it. It is launched plainly, so all earlier kernels have ended.

#include "kernels/ptx.cuh"

// `_COUNTERS` in launch.py.
struct Counters {
    int* first;
    int count;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    atom_prefill_hopper_clear(const __grid_constant__ Counters counters) {
    let_next_kernel_start();
    for (int at = threadIdx.x; at < counters.count; at += THREADS) counters.first[at] = 0;
}
