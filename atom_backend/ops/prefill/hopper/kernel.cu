// The Hopper prefill kernel. One block stays on each SM and takes tiles of 128 or 64 query rows from a queue.
//
// A producer warp works out each tile and copies its Q, K and V to shared memory by TMA. Two consumer warpgroups take
// 64 rows each. A consumer issues the scores of one key tile together with the values of the one before, and does its
// softmax while the other consumer has the tensor cores. No block waits for another.
//
// A tile's splits leave partial results, which the last warp to finish joins or, where tiles are few, `combine.cu`.

#include "ops/prefill/hopper/consumer.cuh"
#include "ops/prefill/hopper/producer.cuh"

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
atom_prefill_hopper(const __grid_constant__ Arguments args) {
    extern __shared__ __align__(BLOCK_BYTES) char memory[];
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
        prefetch_tensor_map(args.q), prefetch_tensor_map(args.k), prefetch_tensor_map(args.v);
        prefetch_tensor_map(args.q_rope), prefetch_tensor_map(args.k_rope);
        shared.work_ring.init(), shared.q_ring.init(), shared.k_ring.init(), shared.v_ring.init();
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (args.shares) let_next_kernel_start();  // the combine
    if (warp < 4) {
        lower_registers<24>();
        if (warp == 0) produce(args, shared);
    } else {
        raise_registers<240>();
        Consumer(args, shared, warp - 4).run();
    }
}
