// Combines the pieces of split units, and fills the rows that belong to no request.
// Grid: (workers, row tiles of a group).

#include "kernels/mla/combine.cuh"
#include "ops/decode/hopper/padding.cuh"

DEVICE SplitUnit find_unit(const Call& call) {
    const Cut cut = call.cuts[blockIdx.x];
    if (cut.tile == 0 || cut.request >= call.requests) return {};
    const QuerySpan span = query_span(call, cut.request);
    const int all_rows = span.tokens * call.heads.value, first_row = first_row_of(cut.group, all_rows);
    const int rows = min(all_rows - first_row, TILE_ROWS);
    return {int(blockIdx.x) - cut.rank, cut.count, cut.rank, span.first_token, first_row, rows};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) atom_decode_hopper_combine(const __grid_constant__ Call call) {
    // Only the pieces come from the kernel before this one, and it has waited for all earlier ones.
    let_next_kernel_start();
    const SplitUnit unit = find_unit(call);
    if (call.seqlen_q < 0) fill_padding(call);
    combine_unit(call, unit);
    // What follows in the stream waits only for this kernel, so one block must stay. The others make room.
    if (blockIdx.x == 0) wait_for_previous_kernel();
}
