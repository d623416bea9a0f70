// The arguments of the main loop and the combine. Macros from each operation's `launch.py` choose the variant.

#include "kernels/pipeline.cuh"

#ifndef BATCH_INVARIANT
#define BATCH_INVARIANT 0
#endif
#ifndef HOLDS_BACK
#define HOLDS_BACK 0
#endif

using Element = unsigned short;  // bfloat16 or float16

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

// Partial results are stored in float16, divided by a power of two so that bfloat16's range fits.
struct alignas(8) PartialStats {
    float lse, scale;
};

// Gives an empty partial result if there is none to read.
DEVICE PartialStats load_if(bool real, const PartialStats* from) {
    PartialStats stats = {negative_infinity(), 0.0f};
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.f32 {%0, %1}, [%2]; }"
                 : "+f"(stats.lse), "+f"(stats.scale) : "l"(from), "r"(u32(real)));
    return stats;
}

// `launch.py` fills this in, in this order. Strides count `Element`s, even for fp8 queries. An absent tensor is null.
struct Call {
    TensorMap cache_maps[2];  // for the front and the back of a tile; see shared_storage.cuh
    const Element *q_latent, *q_rope;
    const char* cache;  // its strides count bytes
    const int *table, *table_rows, *seq_lens, *cu_seqlens_q;
    const float *sink, *q_scale, *kv_scale;
    const Boundary* boundaries;
    Element* out;
    float* lse;
    Element* partial_out;         // float16 [row tiles, slots, TILE_ROWS, LATENT]
    PartialStats* partial_stats;  // [row tiles, TILE_ROWS, slots]
    i64 latent_token, latent_head, rope_token, rope_head, cache_page, cache_slot;
    i64 table_row, table_step, out_token, out_head, lse_token, lse_head;
    Divisor heads, page_size;
    int workers, requests, tokens, seqlen_q, pages, table_height, most_keys, causal, has_cache_maps;
    float logit_scale, value_scale;
};

struct QuerySpan {
    int first_token, tokens;
};

DEVICE QuerySpan query_span(const Call& call, int request) {
    if (call.seqlen_q >= 0) return {request * call.seqlen_q, call.seqlen_q};
    const int start = max(call.cu_seqlens_q[request], 0), end = min(call.cu_seqlens_q[request + 1], call.tokens);
    return {start, max(end, start) - start};
}

// blockIdx.y is the block's row tile within a group.
DEVICE int first_row_of(int group) { return (group * gridDim.y + blockIdx.y) * TILE_ROWS; }

// A request's later rows see more keys. Its groups come from the two ends in turn, so that neighbours even out.
DEVICE int first_row_of(int group, int rows) {
    if (BATCH_INVARIANT || group == 0 || group * gridDim.y * TILE_ROWS >= rows) return first_row_of(group);
    return first_row_of(group % 2 ? u32(rows - 1) / TILE_ROWS / gridDim.y - group / 2 : group / 2);
}

// In batch-invariant mode, a slot is the place of a partial result's first row among all rows of the scratch.
DEVICE Element* partial_row(const Call& call, int slot, int row) {
    if constexpr (BATCH_INVARIANT) return call.partial_out + i64(slot + row) * LATENT;
    return call.partial_out + (i64(blockIdx.y * 2 * call.workers + slot) * TILE_ROWS + row) * LATENT;
}

DEVICE PartialStats* partial_stats(const Call& call, int slot, int row) {
    if constexpr (BATCH_INVARIANT) return call.partial_stats + (slot + row);
    return call.partial_stats + i64(blockIdx.y * TILE_ROWS + row) * (2 * call.workers) + slot;
}

// Where a request's query row goes. `lse` is null if the caller wants none.
struct Destination {
    Element* out;
    float* lse;
};

DEVICE Destination destination_of(const Call& call, int first_token, int row) {
    const int token = first_token + call.heads.quotient(row), head = call.heads.remainder(row);
    return {call.out + token * call.out_token + head * call.out_head,
            call.lse ? call.lse + token * call.lse_token + head * call.lse_head : nullptr};
}

DEVICE float sink_of(const Call& call, int row) {
    return call.sink ? fminf(call.sink[call.heads.remainder(row)], LARGEST_SINK) : negative_infinity();
}
