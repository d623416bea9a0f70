// Fills the rows that belong to no request.

#include "ops/decode/hopper/call.cuh"

// Tokens before the first offset, and from the highest on, are padding. A warp fills a row at a time.
DEVICE void fill_padding(const DecodeCall& call) {
    constexpr int WARPS = THREADS / 32, ROW_VECTORS = LATENT / 8;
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
