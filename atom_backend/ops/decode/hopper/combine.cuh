// The body of decode's combine.

#include "kernels/mla/combine.cuh"
#include "ops/decode/hopper/padding.cuh"
#if BUNDLED
#include "ops/decode/hopper/members.cuh"
#endif

DEVICE SplitItem find_item(const DecodeCall& call) {
    const Boundary boundary = call.boundaries[blockIdx.x];
#if BUNDLED
    if (boundary.tile == 0 || boundary.request >= boundary.bundled_requests) return {};
    const QuerySpan span = bundle_at(call, boundary.request, boundary.bundled_requests).span(call);
#else
    if (boundary.tile == 0 || boundary.request >= call.requests) return {};
    const QuerySpan span = query_span(call, boundary.request);
#endif
    const int all_rows = span.tokens * call.heads.value, first_row = first_row_of(boundary.group, all_rows);
    const int rows = min(max(all_rows - first_row, 0), TILE_ROWS);  // the schedule may have counted on more
    return {int(blockIdx.x) - boundary.rank, boundary.count, boundary.rank, span.first_token, first_row, rows};
}

DEVICE void combine_and_pad(const DecodeCall& call) {
    const SplitItem item = find_item(call);
    if (call.seqlen_q < 0) fill_padding(call);
    combine_item(call, item);
}
