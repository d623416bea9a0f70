// Combines the partial results of split tokens. Grid: (split_workers, row tiles).

#include "kernels/mla/combine.cuh"
#include "ops/sparse/hopper/call.cuh"

// The token inside which this block's worker started, if it started inside one.
DEVICE SplitItem find_token(const SparseCall& call) {
    const TokenSchedule& schedule = call.schedule;
    const int start = blockIdx.x * schedule.split_tokens, place = schedule.split_workers.quotient(start);
    if (schedule.split_workers.remainder(start) == 0) return {};
    const int first_boundary = place * schedule.split_workers.value / schedule.split_tokens + 1;
    const int last_boundary = ((place + 1) * schedule.split_workers.value - 1) / schedule.split_tokens;
    const int first_row = first_row_of(0), rows = min(call.heads.value - first_row, TILE_ROWS);
    const int rank = blockIdx.x - first_boundary;
    return {first_boundary, last_boundary + 1 - first_boundary, rank, schedule.whole_tokens + place, first_row, rows};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    atom_sparse_hopper_combine(const __grid_constant__ SparseCall call) {
    let_next_kernel_start();
    combine_item(call, find_token(call));
    wait_for_previous_kernel();  // what follows in the stream waits only for this kernel
}
