// What the Hopper decode kernels are told. Only `is_plain` depends on the variant.

#include "kernels/mla/call.cuh"

// Where one worker's share of the keys ends and the next one's begins. See ops/decode/schedule.py.
struct alignas(32) Boundary {
    int request, group, tile, rank, count;
    union {
        int bundled_requests;  // 0 unless the step is bundled
        int first_slot;        // this, `splits` and `partial_rows` only in a batch-invariant schedule
    };
    union {
        int entry_tile;  // of this work item or, if it is below `tile`, of the next
        int splits;
    };
    int partial_rows;
};

// Of a bundle. See ops/decode/sharing/kernels.py.
struct alignas(16) Member {
    int request, table_row, first_tile, end_tile;
};

// Reads only a boundary's request, group and tile.
DEVICE Boundary load_place(const Boundary* boundary) {
    const int4 fields = load_four_now(boundary);
    return {fields.x, fields.y, fields.z};
}

// `DECODE_CALL` in launch.py.
struct DecodeCall : Call {
    const int *table, *table_rows, *seq_lens, *cu_seqlens_q;
    TensorMap cache_maps[2];  // for the front and the back of a tile; see kernels/mla/shared_storage.cuh
    const char* cache;        // its strides count bytes
    const Boundary* boundaries;
    i64 cache_page, cache_slot, table_row, table_step;
    int has_cache_maps;
    Divisor page_size;
    int tokens, seqlen_q, pages, table_height, most_keys, causal, requests;
    int max_seqlen_q, member_rows;  // these and the rest only if the plan shares prefixes
    const Member* members;
    const int* member_tokens;  // [requests, max_seqlen_q], in the members' order; -1 for none
};

// All boundaries hold the same count. Reading both of the block's brings them into L1 for its producer.
DEVICE int bundled_requests(const DecodeCall& call) {
    const Boundary* own = call.boundaries + blockIdx.x;
    return __shfl_sync(ALL_LANES, load_now(&own[threadIdx.x % 2].bundled_requests), 0);
}

// The compiler lays out the branch for `true` first, so the plain body stays next to the kernel's entry.
DEVICE bool is_plain(const DecodeCall& call) { return !SHARES_PREFIXES || bundled_requests(call) <= 0; }

DEVICE QuerySpan query_span(const DecodeCall& call, int request) {
    if (call.seqlen_q >= 0) return {request * call.seqlen_q, call.seqlen_q};
    const int start = max(call.cu_seqlens_q[request], 0), end = min(call.cu_seqlens_q[request + 1], call.tokens);
    return {start, max(end, start) - start};
}
