// Marks the groups of slots that hold a picked key. A warp takes a token at a time.

#include "ops/sparse/hopper/call.cuh"

constexpr int WARPS = THREADS / 32, IN_FLIGHT = 8;
constexpr int RECENT = 4096;  // groups that a block remembers, so that it seldom marks one twice

// Returns one past the highest slot that this lane saw.
DEVICE int mark_picks(const SparseCall& call, const Source& source, int token, int* recent) {
    const int lane = threadIdx.x % 32;
    const int length = source.lengths ? min(source.lengths[token], source.width) : source.width;
    const int* indices = source.indices + token * source.indices_token;
    int end = 0;
    for (int first = 0; first < length; first += 32 * IN_FLIGHT) {
        int slots[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            const int pick = first + 32 * i + lane;
            slots[i] = pick < length ? indices[pick * source.indices_step] : -1;
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            const int group = u32(slots[i]) < source.slots ? group_of(source, slots[i]) : -1;
            if (group >= 0) end = max(end, slots[i] + 1);
            const bool repeats_neighbour = __shfl_up_sync(ALL_LANES, group, 1) == group && lane > 0;
            if (group >= 0 && !repeats_neighbour && atomicExch(recent + group % RECENT, group) != group)
                call.copy.places[group] = 1;
        }
    }
    return end;
}

extern "C" __global__ void __launch_bounds__(THREADS) atom_sparse_hopper_mark(const __grid_constant__ SparseCall call) {
    __shared__ int recent[RECENT], slot_ends[2];
    if (threadIdx.x < 2) slot_ends[threadIdx.x] = 0;
    for (int i = threadIdx.x; i < RECENT; i += THREADS) recent[i] = -1;
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (int token = threadIdx.x / 32 * gridDim.x + blockIdx.x; token < call.tokens; token += WARPS * gridDim.x)
        for (int i = 0; i < 2; ++i) {
            const int end = __reduce_max_sync(ALL_LANES, mark_picks(call, call.sources[i], token, recent));
            if (threadIdx.x % 32 == 0) atomicMax(slot_ends + i, end);
        }
    __syncthreads();
    if (threadIdx.x < 2) atomicMax(call.copy.slot_ends + threadIdx.x, slot_ends[threadIdx.x]);
}
