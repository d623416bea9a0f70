// Moves a tile's 16-bit columns into a stage of the main loop.

#include "kernels/mla/shared_storage.cuh"
#include "ops/sparse/hopper/keys.cuh"

// Where this thread's vector of a chunk goes, in the buffer of that chunk's part.
DEVICE u32 place_in(u32 buffer, int chunk, int pass) {
    const u32 group = threadIdx.x / 32 * (WARP_KEYS / 8) + pass / 2, part = chunk >= HALF_CHUNKS;
    const u32 in_block = swizzled_offset(threadIdx.x % 32 / 8, threadIdx.x % 8) ^ swizzled_offset(pass % 2 * 4, 0);
    return buffer + group * group_bytes(part) + (chunk - first_chunk(part)) * BLOCK_BYTES + in_block;
}

// The chunks from `first` on lie `offset` bytes into each key. Skipped keys arrive as zeros.
DEVICE void copy_chunks(const Located& tile, u32 buffer, int first, int end, int offset, u64 policy) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        const u64 key = of_pass(tile.key, pass), start = key + offset + threadIdx.x % 8 * 16;
        const u32 to = in_one_register(place_in(buffer, first, pass));
#pragma unroll
        for (int chunk = first; chunk < end; ++chunk)
            copy_key_vector(to + (chunk - first) * BLOCK_BYTES, start + 128 * (chunk - first), key, policy);
    }
}

// This thread's vector of the first chunk of its key in each pass, found once for both parts.
struct OwnVectors {
    u64 starts[PASSES];
    bool real[PASSES];

    METHOD explicit OwnVectors(const Located& tile) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const u64 key = of_pass(tile.key, pass);
            starts[pass] = key + threadIdx.x % 8 * 16, real[pass] = key;
        }
    }

    // `to` is where the first pass's vector of the part's first chunk goes. Skipped keys arrive as zeros.
    // The warp has two groups of eight keys. Of `sent_group`, which the partner sends, it copies only the rope.
    METHOD void copy(int part, u32 to, u64 policy, int sent_group = -1) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const u32 pass_to = (to ^ swizzled_offset(pass % 2 * 4, 0)) + pass / 2 * group_bytes(part);
#pragma unroll
            for (int chunk = first_chunk(part); chunk < end_chunk(part); ++chunk)
                if (chunk >= LATENT_CHUNKS || pass / 2 != sent_group)
                    copy_key_vector(pass_to + (chunk - first_chunk(part)) * BLOCK_BYTES, starts[pass] + 128 * chunk,
                                    real[pass], policy);
        }
    }
};
