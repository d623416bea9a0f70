// How a producer moves 16-bit rows, and so its queries, into shared memory.

#include "kernels/mla/shared_storage.cuh"
#include "kernels/mla/passes.cuh"

// Where this thread's vector of a part's first chunk goes, in a buffer whose front has `rows` rows.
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

// The first of the queries' parts that stay in shared memory. Its barrier stands for them too.
constexpr int PART_WITH_QUERIES = FRONT_IN_REGISTERS ? BACK : FRONT;

template <int FIRST = PART_WITH_QUERIES, int LAST = BACK>
DEVICE void copy_queries(const Call& call, char* queries, const Tile& tile) {
#pragma unroll 1
    for (int pass = 0; pass < TILE_ROWS / PASS_ROWS; ++pass) {
        const QueryRow row = query_row(call, tile, pass);
#pragma unroll
        for (int part = FIRST; part <= LAST; ++part)
            copy_row_part(vector_of_pass(queries, FRONT_ROWS, part, pass), part, row.latent, row.rope, row.real);
    }
}
