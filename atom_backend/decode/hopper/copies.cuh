// The loader's ways of moving queries and keys into shared memory.

#include "decode/hopper/stages.cuh"

// A pass moves 16 rows: eight neighbouring threads take the eight vectors of one row's chunk.
constexpr int PASS_ROWS = 16;
constexpr int KEY_PASSES = TILE_KEYS / PASS_ROWS;

DEVICE int row_of_pass(int pass) { return pass * PASS_ROWS + threadIdx.x / 8; }

DEVICE char* vector_of_pass(char* buffer, int pass) {
    return buffer + (2 * pass + threadIdx.x / 64) * GROUP_BYTES + swizzled_offset(threadIdx.x / 8 % 8, threadIdx.x % 8);
}

DEVICE void copy_row(char* buffer, int pass, const Element* latent, const Element* rope, bool real) {
    const u32 to = shared_address(vector_of_pass(buffer, pass));
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const Element* from = chunk < LATENT_CHUNKS ? latent + 64 * chunk : rope;
        copy_vector(to + chunk * BLOCK_BYTES, from + threadIdx.x % 8 * 8, real);
    }
}

DEVICE void copy_queries(const Call& call, char* queries, const Tile& tile) {
#pragma unroll 1
    for (int pass = 0; pass < TILE_ROWS / PASS_ROWS; ++pass) {
        const int row = tile.first_row + row_of_pass(pass);
        const int token = tile.span.first_token + call.heads.quotient(row), head = call.heads.remainder(row);
        copy_row(queries, pass, call.q_latent + token * call.latent_token + head * call.latent_head,
                 call.q_rope + token * call.rope_token + head * call.rope_head,
                 row < tile.span.tokens * call.heads.value);
    }
}

// The pages of this thread's keys in one tile.
struct Pages {
    int of_pass[KEY_PASSES];
};

// Bounded by the table, not the length, so that the two are fetched side by side.
DEVICE Pages look_up_pages(const Call& call, int table_row, int first_key) {
    Pages pages;
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const int key = first_key + row_of_pass(pass);
        const int* entry = call.table + table_row * call.table_row + call.page_size.quotient(key) * call.table_step;
        pages.of_pass[pass] = key < call.most_keys && u32(table_row) < call.table_height ? *entry : -1;
    }
    return pages;
}

// Slots past the length may hold NaN, so keys that are not `real` arrive as zeros.
struct KeyRow {
    const char* start;
    bool real;
};

DEVICE KeyRow key_row(const Call& call, const Pages& pages, int pass, int first_key, int length) {
    const int key = first_key + row_of_pass(pass), page = pages.of_pass[pass];
    return {call.cache + page * call.cache_page + call.page_size.remainder(key) * call.cache_slot,
            key < length && u32(page) < call.pages};
}

// Row tiles that walk the same keys need them to stay in L2. Otherwise they would only push other data out.
DEVICE u64 key_policy() { return gridDim.y == 1 ? evict_first_policy() : evict_normal_policy(); }

// For any page size.
DEVICE void gather_keys(const Call& call, char* keys, const Tile& tile, const Pages& pages) {
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const KeyRow row = key_row(call, pages, pass, tile.first_key, tile.length);
        const Element* latent = reinterpret_cast<const Element*>(row.start);
        copy_row(keys, pass, latent, latent + LATENT, row.real);
    }
}

// For full tiles, in pages of a multiple of 16 keys. Thread 0, whose keys each start a pass, calls it.
DEVICE void copy_keys_in_bulk(const Call& call, char* keys, const Tile& tile, const Pages& pages, Barrier& loaded) {
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const int group_in_page = u32(call.page_size.remainder(tile.first_key + pass * PASS_ROWS)) / 8;
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1, {0, 0, 0, %2, %3}], [%4], %5;"
                     ::"r"(shared_address(keys) + 2 * pass * GROUP_BYTES), "l"(&call.cache_map), "r"(group_in_page),
                     "r"(pages.of_pass[pass]), "r"(shared_address(&loaded)), "l"(key_policy()) : "memory");
    }
}

// A tile of an fp8 cache waits in registers, and is widened on its way into the stage.
struct Fp8Keys {
    uint2 bytes[KEY_PASSES][CHUNKS];

    METHOD void read(const Call& call, const Pages& pages, int first_key, int length) {
#pragma unroll
        for (int pass = 0; pass < KEY_PASSES; ++pass) {
            const KeyRow row = key_row(call, pages, pass, first_key, length);
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk) {
                uint2& to = bytes[pass][chunk] = {};
                if (row.real)
                    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                                 : "=r"(to.x), "=r"(to.y)
                                 : "l"(row.start + threadIdx.x % 8 * 8 + 64 * chunk), "l"(key_policy()));
            }
        }
    }

    // Every e4m3 value is exact in both types.
    static METHOD u32 widen(unsigned short two_bytes) {
        u32 pair;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two_bytes));
        const float2 both = unpack_float16_pair(pair);
        return BFLOAT16 ? __byte_perm(__float_as_uint(both.x), __float_as_uint(both.y), 0x7632) : pair;
    }

    METHOD void write(char* keys) const {
#pragma unroll
        for (int pass = 0; pass < KEY_PASSES; ++pass)
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk) {
                const uint2 from = bytes[pass][chunk];
                *reinterpret_cast<uint4*>(vector_of_pass(keys, pass) + chunk * BLOCK_BYTES) =
                    uint4{widen(from.x), widen(from.x >> 16), widen(from.y), widen(from.y >> 16)};
            }
    }
};
