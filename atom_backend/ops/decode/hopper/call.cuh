// What the Hopper decode kernels are told. Nothing here depends on the variant.

#include "kernels/mla/call.cuh"

// Where one worker's share of the keys ends and the next one's begins. See ops/decode/schedule.py.
struct alignas(32) Boundary {
    int request, group, tile, rank, count;
    int first_slot, splits, partial_rows;  // only in a batch-invariant schedule
};

// Its place on the line alone.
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
};

DEVICE QuerySpan query_span(const DecodeCall& call, int request) {
    if (call.seqlen_q >= 0) return {request * call.seqlen_q, call.seqlen_q};
    const int start = max(call.cu_seqlens_q[request], 0), end = min(call.cu_seqlens_q[request + 1], call.tokens);
    return {start, max(end, start) - start};
}
