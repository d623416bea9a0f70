// While the kernel before this one drains, brings what a plain step's producer will first read into L2.
// The schedule and the table may still be changing, so every index is checked, and a wrong one only wastes a prefetch.

#include "kernels/pipeline.cuh"
#include "ops/decode/hopper/call.cuh"

// Leaves nothing in L1, where a later load could find it stale.
DEVICE int peek(const int* from) {
    int value;
    asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

// A thread takes one key of the block's first tile.
DEVICE void look_ahead(const DecodeCall& call, int key_in_tile, int key_bytes) {
    const Boundary* own = call.boundaries + blockIdx.x;
    const int request = peek(&own->request), start = peek(&own->tile), bundled = peek(&own->bundled_requests);
    const int tile = plain::WRAPS_AROUND ? peek(&own->entry_tile) : start;
    const bool is_idle = (peek(&own[1].request) == request) & (peek(&own[1].tile) == start);
    if (is_idle | (bundled > 0) | (u32(request) >= call.requests) | (u32(tile) > call.most_keys / plain::TILE_KEYS))
        return;
    const int key = plain::TILE_KEYS * tile + key_in_tile, length = peek(call.seq_lens + request);
    const int table_row = call.table_rows ? peek(call.table_rows + request) : request;
    if (key >= call.most_keys || u32(table_row) >= call.table_height) return;
    const int* entry = call.table + table_row * call.table_row + call.page_size.quotient(key) * call.table_step;
    const int page = peek(entry);
    if (key >= length || u32(page) >= call.pages) return;
    const char* row = call.cache + page * call.cache_page + call.page_size.remainder(key) * call.cache_slot;
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(row), "r"(key_bytes),
                 "l"(evict_first_policy()) : "memory");
}
