// Combines the pieces of split tokens. Grid: (sharers, row tiles).

#include "kernels/mla/combine.cuh"
#include "ops/sparse/hopper/call.cuh"

// The token inside which this block's worker started, if it started inside one.
DEVICE SplitUnit find_token(const SparseCall& call) {
    const Deal& deal = call.deal;
    const int start = blockIdx.x * deal.split_tokens, place = deal.sharers.quotient(start);
    if (deal.sharers.remainder(start) == 0) return {};
    const int first_cut = place * deal.sharers.value / deal.split_tokens + 1;
    const int last_cut = ((place + 1) * deal.sharers.value - 1) / deal.split_tokens;
    const int first_row = first_row_of(0), rows = min(call.rows.heads.value - first_row, TILE_ROWS);
    const int rank = blockIdx.x - first_cut;
    return {first_cut, last_cut + 1 - first_cut, rank, deal.whole_tokens + place, first_row, rows};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    atom_sparse_hopper_combine(const __grid_constant__ SparseCall call) {
    let_next_kernel_start();
    if (!is_spare_launch(call)) combine_unit(call.rows, find_token(call));
    wait_for_previous_kernel();  // what follows in the stream waits only for this kernel
}
