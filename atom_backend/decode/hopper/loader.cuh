// The loader walks the block's stretch of the schedule, and brings in its keys and queries.

#include "decode/hopper/copies.cuh"

struct Loader {
    const Call& call;
    Shared& shared;
    int steps = 0, runs = 0;

    METHOD int stage() const { return u32(steps) % STAGES; }
    METHOD void wait_until_empty(int part) { shared.empty[stage()][part].wait(u32(steps) / STAGES - 1); }

    // The description travels with the front.
    METHOD void describe(const Tile& tile) {
        if (threadIdx.x == 0) {
            shared.notes[stage()].tile = tile;
            shared.loaded[stage()][FRONT].arrive();
        }
    }

    METHOD void load_queries(const Tile& tile) {
        shared.queries_free.wait(runs++ - 1);
        copy_queries(call, shared.queries, tile);
    }

    // Calls start_copy(part) as each part falls empty. A run's queries come last, since their buffer frees last.
    template <class StartCopy>
    METHOD void load_tile(const Tile& tile, StartCopy start_copy) {
        Barrier* loaded = shared.loaded[stage()];
        wait_until_empty(FRONT);
        start_copy(FRONT);
        describe(tile);
        if (!(tile.flags & STARTS_RUN)) loaded[FRONT].arrive_after_copies();
        wait_until_empty(BACK);
        start_copy(BACK);
        loaded[BACK].arrive_after_copies();
    }

    static METHOD void advance(Tile& tile) {
        tile.flags &= ~(STARTS_RUN | IN_BULK);
        tile.first_key += TILE_KEYS;
    }

    // A run has at least one tile, if only a masked one, so that its rows are always written.
    METHOD void load_run(Tile tile, int table_row, Pages pages, int end_key) {
        for (; !(tile.flags & ENDS_RUN); advance(tile), ++steps) {
            if (tile.first_key + TILE_KEYS >= end_key) tile.flags |= ENDS_RUN;
            char* keys = shared.keys[stage()];
            if (call.has_cache_maps && tile.first_key + TILE_KEYS <= tile.length) {
                tile.flags |= IN_BULK;
                const BulkKeys bulk(call, pages, tile.first_key);
                load_tile(tile, [&](int part) { bulk.copy(call, keys, part, shared.loaded[stage()][part]); });
            } else {
                const KeyRows rows = key_rows(call, pages, tile.first_key, tile.length);
                load_tile(tile, [&](int part) { gather_keys(keys, part, rows); });
            }
            pages = look_up_pages(call, table_row, tile.first_key + TILE_KEYS);
            if (tile.flags & STARTS_RUN) {
                load_queries(tile);
                shared.loaded[stage()][FRONT].arrive_after_copies();
            }
        }
    }

    // As soon as a part has left the registers, the next tile's is asked for.
    METHOD void load_fp8_run(Tile tile, int table_row, Pages pages, int end_key) {
        Fp8Keys keys;
        KeyRows rows = key_rows(call, pages, tile.first_key, tile.length);
        keys.read(FRONT, rows);
        keys.read(BACK, rows);
        pages = look_up_pages(call, table_row, tile.first_key + TILE_KEYS);
        load_queries(tile);
        wait_for_copies();
        for (; !(tile.flags & ENDS_RUN); advance(tile), ++steps) {
            if (tile.first_key + TILE_KEYS >= end_key) tile.flags |= ENDS_RUN;
            rows = key_rows(call, pages, tile.first_key + TILE_KEYS, tile.flags & ENDS_RUN ? 0 : tile.length);
            pages = look_up_pages(call, table_row, tile.first_key + 2 * TILE_KEYS);
#pragma unroll
            for (int part = FRONT; part <= BACK; ++part) {
                wait_until_empty(part);
                if (part == FRONT) describe(tile);
                keys.write(shared.keys[stage()], part);
                shared.loaded[stage()][part].arrive();
                keys.read(part, rows);
            }
        }
    }

    METHOD void walk() {
        const int worker = blockIdx.x;
        const Cut start = load_place(call.cuts + worker), end = load_place(call.cuts + worker + 1);
        int request = start.request, group = start.group, first_key = start.tile * TILE_KEYS;
        const int groups_of_end_request = end.group + (end.tile > 0);
        while (request < call.requests &&
               (request < end.request || (request == end.request && group < groups_of_end_request))) {
            const int table_row = call.table_rows ? call.table_rows[request] : request;
            const int length = load_now(call.seq_lens + request);
            const Pages pages = look_up_pages(call, table_row, first_key);
            Tile tile;
            tile.span = query_span(call, request);
            tile.first_row = first_row_of(group);
            const int rows = tile.span.tokens * call.heads.value;
            if (tile.first_row < rows) {
                const bool is_cut_short = request == end.request && group == end.group;
                tile.flags = first_key == 0 ? STARTS_RUN | TAKES_SINK : STARTS_RUN;
                tile.first_key = first_key;
                tile.length = u32(table_row) < call.table_height ? min(max(length, 0), call.most_keys) : 0;
                tile.slot = first_key > 0 ? worker : is_cut_short ? call.workers + worker : -1;
                const int later_tokens = call.heads.quotient(max(rows - tile.first_row - TILE_ROWS, 0));
                const int visible = call.causal ? tile.length - later_tokens : tile.length;
                const int end_key = is_cut_short ? min(end.tile * TILE_KEYS, visible) : visible;
                if constexpr (FP8_CACHE) load_fp8_run(tile, table_row, pages, end_key);
                else load_run(tile, table_row, pages, end_key);
            }
            first_key = 0;
            if (++group * gridDim.y * TILE_ROWS >= rows) ++request, group = 0;
        }
        wait_until_empty(BACK);
        describe({NO_MORE_TILES});
        shared.loaded[stage()][FRONT].arrive();
    }
};
