// Widens and scales the placed groups into the copy. A block takes a group at a time, with eight threads for each key.

#include "ops/sparse/hopper/keys.cuh"
#include "ops/sparse/hopper/widen.cuh"

static_assert(THREADS == 8 * GROUP_KEYS);

DEVICE float scale_of(const Located& from, int chunk) {
    if (FORMAT == DEEPSEEK_V32) return reinterpret_cast<const float*>(from.key + V32_SCALES_OFFSET)[chunk / 2];
    if (FORMAT == DEEPSEEK_V4)
        return __uint_as_float(reinterpret_cast<const unsigned char*>(from.v4_scales)[chunk] << 23);
    return 1.0f;
}

DEVICE u32 scaled_pair(u32 four_values, int first, float scale) {
    const u32 pair = multiply_pairs(biased_pair(four_values, first, first + 1), power_pair(BIAS));
    if (FORMAT == PLAIN) return pair;
    return pack_pair<true>(__uint_as_float(pair << 16) * scale, __uint_as_float(pair & 0xffff0000) * scale);
}

// This thread's vector of each chunk. `to` points at the first.
DEVICE void unpack_key(const Located& from, uint4* to) {
    uint2 values[FP8_CHUNKS];
    float scales[FP8_CHUNKS];
#pragma unroll
    for (int chunk = 0; chunk < FP8_CHUNKS; ++chunk) {
        values[chunk] = reinterpret_cast<const uint2*>(from.key)[8 * chunk + threadIdx.x % 8];
        scales[chunk] = scale_of(from, chunk);
    }
    if (FORMAT != PLAIN)
        to[8 * FP8_CHUNKS] = reinterpret_cast<const uint4*>(from.key + PACKED_ROPE_OFFSET)[threadIdx.x % 8];
#pragma unroll
    for (int chunk = 0; chunk < FP8_CHUNKS; ++chunk) {
        const auto [low, high] = values[chunk];
        const float scale = scales[chunk];
        to[8 * chunk] = {scaled_pair(low, 0, scale), scaled_pair(low, 2, scale), scaled_pair(high, 0, scale),
                         scaled_pair(high, 2, scale)};
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) atom_sparse_hopper_fill(const __grid_constant__ SparseCall call) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const UnpackedCopy& copy = call.copy;
    const auto group_at = [&](int place) { return load_now(copy.groups + min(place, copy.capacity - 1)); };
    const int picked_groups = load_now(copy.picked_groups), row = threadIdx.x / 8;
    const int first_end = load_now(copy.slot_ends), extra_end = load_now(copy.slot_ends + 1);
    int next_group = group_at(blockIdx.x);  // before it is known to be one
    if (picked_groups > copy.capacity) return;
    for (int place = blockIdx.x; place < picked_groups; place += gridDim.x) {
        const int group = next_group, in_extra = group >= call.sources[1].first_group;
        next_group = group_at(place + gridDim.x);
        const int slot = (group - call.sources[in_extra].first_group) * GROUP_KEYS + row;
        if (slot >= (in_extra ? extra_end : first_end)) continue;
        const Located from(call, {0, in_extra ? IN_EXTRA : 0, slot});
        unpack_key(from, reinterpret_cast<uint4*>(unpacked_key(call, place, row)) + threadIdx.x % 8);
    }
}
