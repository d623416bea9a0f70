// Combines each request's rows of its bundle's partial results with those of its tail. See ops/decode/sharing/apart.py.
// It follows the plain combine.cuh.

// A warp takes 32 * VECTORS vectors of a row, and has BATCH partial results of them in flight.
template <int VECTORS, int BATCH>
DEVICE void combine_tails(const DecodeCall& call, int requests) {
    constexpr int PIECES = ROW_VECTORS / (32 * VECTORS), BUNDLE_ROWS = 64;
#pragma unroll 1
    for (u32 turn = threadIdx.x / 32 * gridDim.x + blockIdx.x; turn < requests * call.member_rows * PIECES;
         turn += WARPS * gridDim.x) {
        const int request = turn / PIECES / call.member_rows, row = turn / PIECES % call.member_rows;
        const int vector = turn % PIECES * 32 * VECTORS + threadIdx.x % 32;
        const Tail tail = call.tails[request];
        const Splits own = call.splits[request], wide = call.splits[MOST_REQUESTS + tail.bundle];
        const QuerySpan span = query_span(call, request);
        const int wide_count = tail.first_tile > 0 ? wide.boundaries + 1 : 0, count = wide_count + own.boundaries + 1;
        if (count == 1 || row >= span.tokens * call.heads.value) continue;
        const int wide_row = tail.member * call.member_rows + row;
        wait_for_previous_kernel();

        WeightedSum<VECTORS> combined;
#pragma unroll 1
        for (int first = 0; first < count; first += BATCH) {
            PartialStats stats[BATCH];
            uint4 values[BATCH][VECTORS];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const int split = first + i, of_tail = split - wide_count;
                const int slot = split == 0 && of_tail < 0 ? first_slot_of_bundle(tail.bundle)
                                 : of_tail < 0             ? wide.first_boundary + split - 1
                                 : of_tail == 0            ? first_slot_of_tail(call, request)
                                                           : call.tail_slots + own.first_boundary + of_tail - 1;
                const u32 at = of_tail < 0 ? slot * BUNDLE_ROWS + wide_row : slot * TILE_ROWS + row;
                const uint4* from = reinterpret_cast<const uint4*>(call.partial_out) + (at * ROW_VECTORS + vector);
                const u32 stats_at = (of_tail < 0 ? wide_row : row) * 2 * call.workers + slot;
                stats[i] = load_if(split < count, call.partial_stats + stats_at);
#pragma unroll
                for (int v = 0; v < VECTORS; ++v) values[i][v] = load_if(split < count, from + 32 * v);
            }
            float max_lse = combined.max_lse;
#pragma unroll
            for (int i = 0; i < BATCH; ++i) max_lse = fmaxf(max_lse, stats[i].lse);
            combined.raise_max(max_lse);
#pragma unroll
            for (int i = 0; i < BATCH; ++i) combined.add(stats[i], values[i]);
        }
        const Destination to = destination_of(call, span.first_token, row);
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) reinterpret_cast<uint4*>(to.out)[vector + 32 * v] = combined.rounded(v);
        if (to.lse && vector == 0) *to.lse = combined.max_lse + __logf(combined.weight_sum);
    }
}

DEVICE void combine_apart(const DecodeCall& call, int planned_requests) {
    const int requests = min(planned_requests, call.requests), rows = requests * call.member_rows;
    if (call.seqlen_q < 0) fill_padding(call);
    if (2 * rows <= WARPS * gridDim.x) combine_tails<1, 16>(call, requests);
    else combine_tails<ROW_VECTORS / 32, 8>(call, requests);
}
