// The loader's ways of moving queries and keys into shared memory.

#include "decode/hopper/stages.cuh"

// A pass moves 16 rows: eight neighbouring threads take the eight vectors of one row's chunk.
constexpr int PASS_ROWS = 16;
constexpr int KEY_PASSES = TILE_KEYS / PASS_ROWS;

DEVICE int row_of_pass(int pass) { return pass * PASS_ROWS + threadIdx.x / 8; }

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
        const int row = tile.first_row + row_of_pass(pass);
        const int token = tile.span.first_token + call.heads.quotient(row), head = call.heads.remainder(row);
        const Element* latent = call.q_latent + token * call.latent_token + head * call.latent_head;
        const Element* rope = call.q_rope + token * call.rope_token + head * call.rope_head;
        const bool real = row < tile.span.tokens * call.heads.value;
#pragma unroll
        for (int part = FRONT; part <= BACK; ++part)
            copy_row_part(vector_of_pass(queries, TILE_ROWS, part, pass), part, latent, rope, real);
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

// This thread's keys in one tile. Slots past the length may hold NaN, so keys that are not `real` arrive as zeros.
struct KeyRows {
    const char* start[KEY_PASSES];
    bool real[KEY_PASSES];
};

DEVICE KeyRows key_rows(const Call& call, const Pages& pages, int first_key, int length) {
    KeyRows rows;
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const int key = first_key + row_of_pass(pass), page = pages.of_pass[pass];
        rows.start[pass] = call.cache + page * call.cache_page + call.page_size.remainder(key) * call.cache_slot;
        rows.real[pass] = key < length && u32(page) < call.pages;
    }
    return rows;
}

// Row tiles that walk the same keys need them to stay in L2. Otherwise they would only push other data out.
DEVICE u64 key_policy() { return gridDim.y == 1 ? evict_first_policy() : evict_normal_policy(); }

// For any page size.
DEVICE void gather_keys(char* keys, int part, const KeyRows& rows) {
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const Element* latent = reinterpret_cast<const Element*>(rows.start[pass]);
        copy_row_part(vector_of_pass(keys, TILE_KEYS, part, pass), part, latent, latent + LATENT, rows.real[pass]);
    }
}

// For full tiles, in pages of a multiple of 16 keys: the copy engine moves a pass for each warp.
struct BulkKeys {
    int pass, page, group_in_page;

    METHOD BulkKeys(const Call& call, const Pages& pages, int first_key) {
        pass = __shfl_sync(ALL_LANES, warp_in_group(), 0);
        const int* of_pass = pages.of_pass;
        page = __shfl_sync(ALL_LANES,
                           pass < 2    ? (pass == 0 ? of_pass[0] : of_pass[1])
                           : pass == 2 ? of_pass[2]
                                       : of_pass[3],
                           0);
        group_in_page = u32(call.page_size.remainder(first_key + pass * PASS_ROWS)) / 8;
    }

    METHOD void copy(const Call& call, char* keys, int part, Barrier& loaded) const {
        if (!elect_one()) return;
        const u32 to = shared_address(keys) + part_offset(part, TILE_KEYS) + 2 * pass * group_bytes(part);
        loaded.expect(2 * group_bytes(part));
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1, {0, 0, %2, %3, %4}], [%5], %6;"
                     ::"r"(to), "l"(&call.cache_maps[part]), "r"(first_chunk(part)), "r"(group_in_page), "r"(page),
                     "r"(shared_address(&loaded)), "l"(key_policy()) : "memory");
    }
};

// A tile of an fp8 cache waits in registers, and is widened on its way into the stage.
struct Fp8Keys {
    uint2 bytes[KEY_PASSES][CHUNKS];

    METHOD void read(int part, const KeyRows& rows) {
#pragma unroll
        for (int pass = 0; pass < KEY_PASSES; ++pass)
#pragma unroll
            for (int chunk = first_chunk(part); chunk < end_chunk(part); ++chunk) {
                uint2& to = bytes[pass][chunk] = {};
                asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0;"
                             "@p ld.global.L1::no_allocate.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3; }"
                             : "+r"(to.x), "+r"(to.y)
                             : "l"(rows.start[pass] + threadIdx.x % 8 * 8 + 64 * chunk), "l"(key_policy()),
                               "r"(u32(rows.real[pass])));
            }
    }

    // Every e4m3 value is exact in both types, so bfloat16 is the upper half of the float.
    static METHOD u32 widen(unsigned short two_bytes) {
        u32 pair;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two_bytes));
        const float2 both = unpack_float16_pair(pair);
        return BFLOAT16 ? __byte_perm(__float_as_uint(both.x), __float_as_uint(both.y), 0x7632) : pair;
    }

    METHOD void write(char* keys, int part) const {
#pragma unroll
        for (int pass = 0; pass < KEY_PASSES; ++pass)
#pragma unroll
            for (int chunk = first_chunk(part); chunk < end_chunk(part); ++chunk) {
                const uint2 from = bytes[pass][chunk];
                char* to = vector_of_pass(keys, TILE_KEYS, part, pass) + (chunk - first_chunk(part)) * BLOCK_BYTES;
                *reinterpret_cast<uint4*>(to) = {widen(from.x), widen(from.x >> 16), widen(from.y),
                                                 widen(from.y >> 16)};
            }
    }
};
