// What the main loop and the combine need to know of a call, dense or sparse. Nothing here depends on the variant.

#include "kernels/pipeline.cuh"

using Element = unsigned short;  // bfloat16 or float16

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

// `CALL` in kernels/structs.py. Strides count `Element`s, even for fp8 queries. An absent tensor is null.
struct Call {
    const Element *q_latent, *q_rope;
    const float *sink, *q_scale, *kv_scale;
    Element* out;
    float* lse;
    Element* partial_out;         // float16 [row tiles, slots, TILE_ROWS, LATENT]
    PartialStats* partial_stats;  // [row tiles, TILE_ROWS, slots]
    i64 latent_token, latent_head, rope_token, rope_head, out_token, out_head, lse_token, lse_head;
    Divisor heads;
    float logit_scale, value_scale;
    int workers;
};

struct QuerySpan {
    int first_token, tokens;
};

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
