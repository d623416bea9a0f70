// How a producer moves 16-bit rows, and so its queries, into shared memory.

#include "kernels/mla/shared_storage.cuh"
#include "kernels/mla/passes.cuh"

// Where this thread's vector of a part's first chunk goes.
DEVICE char* vector_of_pass(char* buffer, int part, int pass) {
    const int group = 2 * pass + threadIdx.x / 64;
    return buffer + group * group_bytes(part) + swizzled_offset(threadIdx.x / 8 % 8, threadIdx.x % 8);
}

DEVICE void copy_row_part(char* to, int part, const Element* latent, const Element* rope, bool real) {
#pragma unroll
    for (int chunk = first_chunk(part); chunk < end_chunk(part); ++chunk) {
        const Element* from = chunk < LATENT_CHUNKS ? latent + 64 * chunk : rope;
        copy_vector(shared_address(to) + (chunk - first_chunk(part)) * BLOCK_BYTES, from + threadIdx.x % 8 * 8, real);
    }
}

// Copies these parts, each to buffer_of(part).
template <int FIRST, int LAST, class BufferOf>
DEVICE void copy_query_parts(const Call& call, const Tile& tile, BufferOf buffer_of) {
#pragma unroll 1
    for (int pass = 0; pass < TILE_ROWS / PASS_ROWS; ++pass) {
        const QueryRow row = query_row(call, tile, pass);
#pragma unroll
        for (int part = FIRST; part <= LAST; ++part)
            copy_row_part(vector_of_pass(buffer_of(part), part, pass), part, row.latent, row.rope, row.real);
    }
}

constexpr int PART_WITH_QUERIES = FRONT_IN_REGISTERS ? BACK : FRONT;  // whose barrier also stands for `copy_queries`

// Those that stay in shared memory.
DEVICE void copy_queries(const Call& call, SharedStorage& shared, const Tile& tile) {
    copy_query_parts<PART_WITH_QUERIES, BACK>(call, tile, [&](int part) { return shared.queries_of(part); });
}

// With FRONT_IN_REGISTERS, into the next buffer for a back.
DEVICE void copy_front_of_queries(const Call& call, SharedStorage& shared, const Cursor& at, const Tile& tile) {
    shared.wait_until_empty(at, BACK);
    copy_query_parts<FRONT, FRONT>(call, tile, [&](int) { return shared.keys_at(at, BACK); });
}
