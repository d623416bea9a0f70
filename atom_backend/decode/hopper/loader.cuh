// The loader walks the block's stretch of the schedule, and fills the stages with keys and the query buffer with queries.

#include "decode/hopper/stages.cuh"

// A pass moves 16 rows: eight neighbouring threads take the eight vectors of one row's chunk.
constexpr int PASS_ROWS = 16;
constexpr int KEY_PASSES = TILE_KEYS / PASS_ROWS;

DEVICE int own_row_of_pass() { return threadIdx.x / 8; }

DEVICE void copy_row(char* buffer, int pass, const Element* latent, const Element* rope, bool real) {
    const int row = own_row_of_pass(), vector = threadIdx.x % 8;
    const u32 to = shared_address(buffer) + (2 * pass + row / 8) * GROUP_BYTES + swizzled_offset(row % 8, vector);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk)
        copy_vector(to + chunk * BLOCK_BYTES, (chunk < LATENT_CHUNKS ? latent + 64 * chunk : rope) + 8 * vector, real);
}

DEVICE void load_queries(const Call& call, Shared& shared, const Tile& tile) {
#pragma unroll 1
    for (int pass = 0; pass < TILE_ROWS / PASS_ROWS; ++pass) {
        const int row = tile.first_row + pass * PASS_ROWS + own_row_of_pass();
        const int token = tile.span.first_token + call.heads.quotient(row), head = call.heads.remainder(row);
        copy_row(shared.queries, pass, call.q_latent + token * call.latent_token + head * call.latent_head,
                 call.q_rope + token * call.rope_token + head * call.rope_head, row < tile.span.tokens * call.heads.value);
    }
}

// Where this thread's key of each pass lies in the cache.
struct KeyPlaces {
    int page[KEY_PASSES], slot[KEY_PASSES];
};

// The lookup is bounded by the table, not the length, so that the two are fetched side by side.
DEVICE KeyPlaces look_up_keys(const Call& call, int table_row, int first_key) {
    KeyPlaces places;
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const int key = first_key + pass * PASS_ROWS + own_row_of_pass(), column = call.page_size.quotient(key);
        const bool listed = key < call.most_keys && u32(table_row) < call.table_height;
        places.page[pass] = listed ? call.table[table_row * call.table_row + column * call.table_step] : -1;
        places.slot[pass] = key - column * call.page_size.value;
    }
    return places;
}

// Any page size. Slots past the length may hold NaN, so they arrive as zeros.
DEVICE void gather_keys(const Call& call, char* keys, const Tile& tile, const KeyPlaces& places) {
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const int key = tile.first_key + pass * PASS_ROWS + own_row_of_pass();
        const Element* row = call.cache + places.page[pass] * call.cache_page + places.slot[pass] * call.cache_slot;
        copy_row(keys, pass, row, row + LATENT, key < tile.length && u32(places.page[pass]) < call.pages);
    }
}

// Full tiles of pages that hold a multiple of 16 keys. Thread 0, whose keys each start a pass, calls it.
DEVICE void copy_keys_in_bulk(const Call& call, char* keys, const KeyPlaces& places, Barrier& loaded) {
    const u64 policy = EVICT && gridDim.y == 1 ? evict_first_policy() : evict_normal_policy();
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass)
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1, {0, 0, 0, %2, %3}], [%4], %5;"
                     ::"r"(shared_address(keys) + 2 * pass * GROUP_BYTES), "l"(&call.cache_map),
                     "r"(places.slot[pass] / 8), "r"(places.page[pass]), "r"(shared_address(&loaded)), "l"(policy)
                     : "memory");
}

DEVICE void prefetch_keys(const Call& call, const Tile& tile, const KeyPlaces& places) {
#pragma unroll
    for (int pass = 0; pass < PREFETCH; ++pass) {
        const int key = tile.first_key + pass * PASS_ROWS + own_row_of_pass();
        const Element* row = call.cache + places.page[pass] * call.cache_page + places.slot[pass] * call.cache_slot;
        if (threadIdx.x % 8 == 0 && key < tile.length && u32(places.page[pass]) < call.pages)
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "n"(CHUNKS * 128));
    }
}

struct Loader {
    const Call& call;
    Shared& shared;
    int steps = 0, runs = 0;

    METHOD int wait_for_empty_stage() {
        shared.empty[steps % STAGES].wait(steps / STAGES - 1);
        return steps++ % STAGES;
    }

    METHOD void announce(int stage, const Tile& tile, u32 bulk_bytes) {
        if (threadIdx.x != 0) return;
        shared.notes[stage].tile = tile;
        shared.loaded[stage].arrive_expecting(bulk_bytes);
    }

    // A run has at least one tile, if only a masked one, so that its rows are always written.
    METHOD void load_run(Tile tile, int table_row, int end_key) {
        KeyPlaces places = look_up_keys(call, table_row, tile.first_key);
        if (runs == 0) load_queries(call, shared, tile);
        while (true) {
            if (tile.first_key + TILE_KEYS >= end_key) tile.flags |= ENDS_RUN;
            const bool in_bulk = call.has_cache_map && tile.first_key + TILE_KEYS <= tile.length;
            if (steps >= STAGES) prefetch_keys(call, tile, places);
            const int stage = wait_for_empty_stage();
            announce(stage, tile, in_bulk ? STAGE_BYTES : 0);
            if (!in_bulk) gather_keys(call, shared.keys[stage], tile, places);
            else if (threadIdx.x == 0) copy_keys_in_bulk(call, shared.keys[stage], places, shared.loaded[stage]);
            if (runs > 0 && tile.flags & STARTS_RUN) {
                shared.queries_free.wait(runs - 1);
                load_queries(call, shared, tile);
            }
            shared.loaded[stage].arrive_after_copies();
            if (tile.flags & ENDS_RUN) break;
            tile.flags &= ~STARTS_RUN;
            tile.first_key += TILE_KEYS;
            places = look_up_keys(call, table_row, tile.first_key);
        }
        ++runs;
    }

    METHOD void walk() {
        const int worker = blockIdx.x;
        const Cut start = call.cuts[worker], end = call.cuts[worker + 1];
        int request = start.request, group = start.group, first_tile = start.tile;
        const int groups_of_end_request = end.group + (end.tile > 0);
        while (request < call.requests &&
               (request < end.request || (request == end.request && group < groups_of_end_request))) {
            const int table_row = call.table_rows ? call.table_rows[request] : request;
            const int length = min(max(call.seq_lens[request], 0), call.most_keys);
            Tile tile;
            tile.span = query_span(call, request);
            tile.first_row = first_row_of(group);
            const int rows = tile.span.tokens * call.heads.value;
            if (tile.first_row < rows) {
                const bool is_cut_short = request == end.request && group == end.group;
                tile.flags = first_tile == 0 ? STARTS_RUN | TAKES_SINK : STARTS_RUN;
                tile.first_key = first_tile * TILE_KEYS;
                tile.length = u32(table_row) < call.table_height ? length : 0;
                tile.slot = first_tile > 0 ? worker : is_cut_short ? call.workers + worker : -1;
                const int later_tokens = call.heads.quotient(max(rows - tile.first_row - TILE_ROWS, 0));
                const int visible = call.causal ? tile.length - later_tokens : tile.length;
                load_run(tile, table_row, is_cut_short ? min(end.tile * TILE_KEYS, visible) : visible);
            }
            first_tile = 0;
            if (++group * gridDim.y * TILE_ROWS >= rows) ++request, group = 0;
        }
        const int stage = wait_for_empty_stage();
        announce(stage, {NO_MORE_TILES}, 0);
        shared.loaded[stage].arrive_after_copies();
    }
};
