// The Hopper merge kernel. A row is one head of one token, and ROW_LANES lanes of one warp share it.
//
// A small merge takes as long as one trip to memory plus the first fetch of its instructions, so this has few.

#include "kernels/merge.cuh"

struct Arguments {  // `ARGUMENTS` in launch.py
    Strided<Element> out, a, b;
    Strided<float> out_lse, a_lse, b_lse;
    Divisor heads;
    int tokens, tokens_with_context;
};

constexpr int VECTORS = HEAD_DIM / 8 / ROW_LANES;  // of 16 bytes, that a lane takes from each side

DEVICE u32 blend_pairs(u32 a, u32 b, float2 shares) {
    const float2 x = unpack_pair(a), y = unpack_pair(b);
    return pack_pair<BFLOAT16>(x.x * shares.x + y.x * shares.y, x.y * shares.x + y.y * shares.y);
}

DEVICE uint4 blend(uint4 a, uint4 b, float2 shares) {
    if (shares.x == 0) a = {};  // an empty side may hold NaN
    if (shares.y == 0) b = {};
    return {blend_pairs(a.x, b.x, shares), blend_pairs(a.y, b.y, shares), blend_pairs(a.z, b.z, shares),
            blend_pairs(a.w, b.w, shares)};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) atom_merge_hopper(const __grid_constant__ Arguments args) {
    const int row = blockIdx.x * (THREADS / ROW_LANES) + threadIdx.x / ROW_LANES, lane = threadIdx.x % ROW_LANES;
    const int token = args.heads.quotient(row), head = args.heads.remainder(row);
    if (token >= args.tokens) return;
    const bool has_context = token < args.tokens_with_context;
    const uint4* a = reinterpret_cast<const uint4*>(args.a.at(token, head)) + lane;
    const uint4* b = reinterpret_cast<const uint4*>(args.b.at(token, head)) + lane;
    wait_for_previous_kernel();

    uint4 a_vectors[VECTORS] = {}, b_vectors[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
        if (has_context) a_vectors[i] = a[i * ROW_LANES];
        b_vectors[i] = b[i * ROW_LANES];
    }
    const float a_lse = has_context ? *args.a_lse.at(token, head) : negative_infinity();
    const float b_lse = *args.b_lse.at(token, head);
    uint4* out = reinterpret_cast<uint4*>(args.out.at(token, head)) + lane;
    __syncwarp();  // all lanes have read the LSEs, so the first may overwrite one

    float lse = lse_of_side(a_lse);
    const float2 shares = add_side(lse, lse_of_side(b_lse));
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) out[i * ROW_LANES] = blend(a_vectors[i], b_vectors[i], shares);
    if (lane == 0 && args.out_lse.first) *args.out_lse.at(token, head) = lse;
}
