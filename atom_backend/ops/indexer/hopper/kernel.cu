// The Hopper indexer's scores, for one slab of tokens. One block stays on each SM (schedule.cuh).
//
// A producer warp copies pages of keys into a ring of stages. For a prompt, each consumer warpgroup has tokens of its
// own and all read every page, which spares L2. For decode and drafts all have the same tokens, and share out the pages.
// While one consumer sums over its heads, the others have the tensor cores. No block waits for another.

#include "ops/indexer/hopper/consumer.cuh"
#include "ops/indexer/hopper/producer.cuh"

constexpr int PRODUCER_REGISTERS = 32, CONSUMER_REGISTERS = 160;
static_assert((PRODUCER_REGISTERS + CONSUMERS * CONSUMER_REGISTERS) * WARPGROUP <= 65536);
// That takes every warp of a warpgroup, and the prefetching one leaves early. Consumers of one token need few.
constexpr bool MOVES_REGISTERS = !PAGES_AHEAD;

extern "C" __global__ void __launch_bounds__(THREADS, 1) atom_indexer_hopper(const __grid_constant__ Params params) {
    extern __shared__ __align__(BLOCK_BYTES) char memory[];
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(1);
        shared.empty[threadIdx.x].init(SHARES_PAGES ? 4 * CONSUMERS : 4);  // a lane of each warp that reads it
        fence_async_proxy();
    }
    if (threadIdx.x == 32) prefetch_tensor_map(params.codes);
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (PAGES_AHEAD && warp == PREFETCHING_WARP) return prefetch_first_pages(params);
    const Share share = find_share(params, shared);
    if (warp < 4) {
        if constexpr (MOVES_REGISTERS) lower_registers<PRODUCER_REGISTERS>();
        if (warp == PRODUCER_WARP) produce(params, shared, share);
        if (warp == DESCRIBING_WARP) describe_rows(params, blockIdx.x * 32 + threadIdx.x % 32, gridDim.x * 32);
    } else {
        if constexpr (MOVES_REGISTERS) raise_registers<CONSUMER_REGISTERS>();
        Consumer{params, shared, warp / 4 - 1}.run(share);
    }
}
