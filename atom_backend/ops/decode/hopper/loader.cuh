// The loader brings in the block's keys and queries.

#include "kernels/mla/copies.cuh"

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
        if (BATCH_INVARIANT && tile.flags & KEEPS_QUERIES) return void(++runs);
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

    METHOD void load_run(Tile tile, int table_row, Pages pages, int end_key) {
        for (; !(tile.flags & ENDS_RUN); advance(tile), ++steps) {
            if (tile.first_key + TILE_KEYS >= end_key) tile.flags |= ENDS_RUN;
            char* keys = shared.keys[stage()];
            if (call.has_cache_maps && tile.first_key + TILE_KEYS <= tile.length) {
                tile.flags |= IN_BULK;
                const BulkPass own = bulk_pass(call, pages, tile.first_key);
                Barrier* loaded = shared.loaded[stage()];
                load_tile(tile, [&](int part) { copy_keys_in_bulk(call, keys, part, own, loaded[part]); });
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

    METHOD void run() {
        walk(call, *this);
        wait_until_empty(BACK);
        describe({NO_MORE_TILES});
        shared.loaded[stage()][FRONT].arrive();
    }
};
