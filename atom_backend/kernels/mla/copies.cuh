// How a producer moves 16-bit rows, and so its queries, into shared memory.

#include "kernels/mla/shared_storage.cuh"
#include "kernels/mla/passes.cuh"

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
