// The producer's ways of moving queries and keys into shared memory.

#include "kernels/mla/shared_storage.cuh"
#include "ops/decode/hopper/tile_scheduler.cuh"

// Where this thread's vector of a part's first chunk goes, in a buffer of `rows` rows.
DEVICE char* vector_of_pass(char* buffer, int rows, int part, int pass) {
    const int group = 2 * pass + threadIdx.x / 64;
    return buffer + part_offset(part, rows) + group * group_bytes(part) +
           swizzled_offset(threadIdx.x / 8 % 8, threadIdx.x % 8);
}

DEVICE void copy_row_part(char* to, int part, const Element* latent, const Element* rope, bool real) {
#pragma unroll
    for (int chunk = first_chunk(part); chunk < end_chunk(part); ++chunk) {
        const Element* from = chunk < LATENT_CHUNKS ? latent + 64 * chunk : rope;
        copy_vector(shared_address(to) + (chunk - first_chunk(part)) * BLOCK_BYTES, from + threadIdx.x % 8 * 8, real);
    }
}

DEVICE void copy_queries(const Call& call, char* queries, const Tile& tile) {
#pragma unroll 1
    for (int pass = 0; pass < TILE_ROWS / PASS_ROWS; ++pass) {
        const QueryRow row = query_row(call, tile, pass);
#pragma unroll
        for (int part = FRONT; part <= BACK; ++part)
            copy_row_part(vector_of_pass(queries, TILE_ROWS, part, pass), part, row.latent, row.rope, row.real);
    }
}

// For any page size.
DEVICE void gather_keys(char* keys, int part, const KeyRows& rows) {
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const Element* latent = reinterpret_cast<const Element*>(rows.start[pass]);
        copy_row_part(vector_of_pass(keys, TILE_KEYS, part, pass), part, latent, latent + LATENT, rows.real[pass]);
    }
}

DEVICE void copy_keys_by_tma(const Call& call, char* keys, int part, const TmaPass& own, Barrier& loaded) {
    if (!elect_one()) return;
    const u32 to = shared_address(keys) + part_offset(part, TILE_KEYS) + 2 * own.pass * group_bytes(part);
    loaded.expect(2 * group_bytes(part));
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {0, 0, %2, %3, %4}], [%5], %6;"
                 ::"r"(to), "l"(&call.cache_maps[part]), "r"(first_chunk(part)), "r"(own.slot / 8), "r"(own.page),
                 "r"(shared_address(&loaded)), "l"(key_policy()) : "memory");
}
