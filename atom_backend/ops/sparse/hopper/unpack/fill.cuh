// Widens and scales the placed groups into the copy. A warpgroup takes a quarter of a group at a time, with eight
// threads for each key.

#include "ops/sparse/hopper/keys.cuh"
#include "ops/sparse/hopper/widen.cuh"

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

// This thread's vector of each chunk of a key, on its way from the cache to the copy.
struct PackedVectors {
    uint4* to = nullptr;  // the first one's place; null if there is no key
    uint2 values[FP8_CHUNKS];
    float scales[FP8_CHUNKS];
    uint4 rope;

    METHOD void read(const Located& from, Element* unpacked) {
        const int vector = threadIdx.x % 8;
        to = reinterpret_cast<uint4*>(unpacked) + vector;
#pragma unroll
        for (int chunk = 0; chunk < FP8_CHUNKS; ++chunk) {
            values[chunk] = reinterpret_cast<const uint2*>(from.key)[8 * chunk + vector];
            scales[chunk] = scale_of(from, chunk);
        }
        if (FORMAT != PLAIN) rope = reinterpret_cast<const uint4*>(from.key + PACKED_ROPE_OFFSET)[vector];
    }

    METHOD void write() const {
        if (!to) return;
#pragma unroll
        for (int chunk = 0; chunk < FP8_CHUNKS; ++chunk) {
            const auto [low, high] = values[chunk];
            const float scale = scales[chunk];
            to[8 * chunk] = {scaled_pair(low, 0, scale), scaled_pair(low, 2, scale), scaled_pair(high, 0, scale),
                             scaled_pair(high, 2, scale)};
        }
        if (FORMAT != PLAIN) to[8 * FP8_CHUNKS] = rope;
    }
};

// For blocks of four warpgroups, right after mark.cu. Returns false, and writes nothing, if the groups do not fit.
DEVICE bool fill_copy(const SparseCall& call) {
    const UnpackedCopy& copy = call.copy;
    const int blocks = gridDim.x * gridDim.y;
    const u32 quarter = threadIdx.x / WARPGROUP * blocks + blockIdx.y * gridDim.x + blockIdx.x;
    const int row = quarter % 4 * (GROUP_KEYS / 4) + threadIdx.x % WARPGROUP / 8;
    const auto group_at = [&](int place) { return load_now(copy.groups + min(place, copy.capacity - 1)); };
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int picked_groups = load_now(copy.picked_groups);
    const int first_end = load_now(copy.slot_ends), extra_end = load_now(copy.slot_ends + 1);
    int next_group = group_at(quarter / 4);  // before it is known to be one
    if (__any_sync(ALL_LANES, picked_groups > copy.capacity)) return false;  // tells the compiler that a warp agrees

    PackedVectors held;  // a turn writes what the turn before has read
#pragma unroll 1
    for (int place = quarter / 4; place < picked_groups + blocks; place += blocks) {
        const int group = next_group, in_extra = group >= call.sources[1].first_group;
        next_group = group_at(place + blocks);
        const int slot = u32(group - call.sources[in_extra].first_group) * GROUP_KEYS + row;
        PackedVectors next;
        if (place < picked_groups && slot < (in_extra ? extra_end : first_end))
            next.read(Located(call, Step{0, in_extra ? IN_EXTRA : 0, slot}), unpacked_key(call, place, row));
        held.write();
        held = next;
    }
    return true;
}
