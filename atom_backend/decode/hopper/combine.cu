// Combines the pieces of split units, and fills the rows that belong to no request.
// Grid: (workers, row tiles of a group).

#include "decode/hopper/combine.cuh"

DEVICE SplitUnit find_unit(const Call& call) {
    const Cut cut = call.cuts[blockIdx.x];
    if (cut.tile == 0 || cut.request >= call.requests) return {};
    const QuerySpan span = query_span(call, cut.request);
    const int first_row = first_row_of(cut.group), rows = min(span.tokens * call.heads.value - first_row, TILE_ROWS);
    return {int(blockIdx.x) - cut.rank, cut.count, cut.rank, span.first_token, first_row, rows};
}

// Tokens before the first offset, and from the highest on, are padding. A warp fills a row at a time.
DEVICE void fill_padding(const Call& call) {
    const int lane = threadIdx.x % 32, start = min(max(call.cu_seqlens_q[0], 0), call.tokens);
    int end = max(call.cu_seqlens_q[call.requests], start);
    if (end < call.tokens) {
        for (int request = lane; request < call.requests; request += 32) end = max(end, call.cu_seqlens_q[request]);
        end = __reduce_max_sync(ALL_LANES, end);
    }
    const int padding_rows = (max(call.tokens - end, 0) + start) * call.heads.value, blocks = gridDim.x * gridDim.y;
    for (i64 index = threadIdx.x / 32 * blocks + blockIdx.y * gridDim.x + blockIdx.x; index < padding_rows;
         index += WARPS * blocks) {
        const int row = index < start * call.heads.value ? index : index + (end - start) * call.heads.value;
        const Destination to = destination_of(call, 0, row);
        for (int vector = lane; vector < ROW_VECTORS; vector += 32) reinterpret_cast<uint4*>(to.out)[vector] = {};
        if (to.lse && lane == 0) *to.lse = sink_of(call, row);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) atom_decode_hopper_combine(const __grid_constant__ Call call) {
    // Only the pieces come from the kernel before this one, and it has waited for all earlier ones.
    let_next_kernel_start();
    const SplitUnit unit = find_unit(call);
    if (call.seqlen_q < 0) fill_padding(call);
    combine_unit(call, unit);
    wait_for_previous_kernel();  // what follows in the stream waits only for this kernel
}
