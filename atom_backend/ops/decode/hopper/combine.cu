// Combines the partial results of split work items, and fills the rows that belong to no request.
// Grid: (workers, row tiles of a group).

#include "kernels/mla/combine.cuh"
#include "ops/decode/hopper/members.cuh"
#include "ops/decode/hopper/padding.cuh"

DEVICE SplitItem find_bundle(const DecodeCall& call, const Boundary& boundary) {
    if (boundary.tile == 0 || boundary.request >= boundary.bundled_requests) return {};
    const QuerySpan span = bundle_at(call, boundary.request, boundary.bundled_requests).span(call);
    const int rows = min(span.tokens * call.heads.value, BUNDLE_ROWS);
    return {int(blockIdx.x) - boundary.rank, boundary.count, boundary.rank, span.first_token, 0, rows,
            BUNDLE_ROWS / TILE_ROWS, call.member_tokens, call.tokens};
}

DEVICE SplitItem find_item(const DecodeCall& call) {
    const Boundary boundary = call.boundaries[blockIdx.x];
    if (SHARES_PREFIXES && boundary.bundled_requests > 0) return find_bundle(call, boundary);
    if (boundary.tile == 0 || boundary.request >= call.requests) return {};
    const QuerySpan span = query_span(call, boundary.request);
    const int all_rows = span.tokens * call.heads.value, first_row = first_row_of(boundary.group, all_rows);
    const int rows = min(max(all_rows - first_row, 0), TILE_ROWS);  // the schedule may have counted on more
    return {int(blockIdx.x) - boundary.rank, boundary.count, boundary.rank, span.first_token, first_row, rows};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    atom_decode_hopper_combine(const __grid_constant__ DecodeCall call) {
    // Only the partial results come from the kernel before this one, and it has waited for all earlier ones.
    let_next_kernel_start();
    const SplitItem item = find_item(call);
    if (call.seqlen_q < 0) fill_padding(call);
    combine_item(call, item);
    // What follows in the stream waits only for this kernel, so one block must stay. The others make room.
    if (blockIdx.x == 0) wait_for_previous_kernel();
}
