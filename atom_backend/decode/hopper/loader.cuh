// The loader walks the block's stretch of the schedule, and brings in its keys and queries.

#include "decode/hopper/copies.cuh"

struct Loader {
    const Call& call;
    Shared& shared;
    int steps = 0, runs = 0;

    // Waits for the next stage to be empty, and describes the tile that will fill it.
    METHOD int claim_stage(const Tile& tile, u32 bulk_bytes = 0) {
        const int stage = steps % STAGES;
        shared.empty[stage].wait(steps++ / STAGES - 1);
        if (threadIdx.x == 0) {
            shared.notes[stage].tile = tile;
            shared.loaded[stage].arrive_expecting(bulk_bytes);
        }
        return stage;
    }

    METHOD void load_queries(const Tile& tile) {
        shared.queries_free.wait(runs++ - 1);
        copy_queries(call, shared.queries, tile);
    }

    METHOD void load_tile(const Tile& tile, const Pages& pages) {
        const bool in_bulk = call.has_cache_map && tile.first_key + TILE_KEYS <= tile.length;
        const int stage = claim_stage(tile, in_bulk ? STAGE_BYTES : 0);
        if (!in_bulk) gather_keys(call, shared.keys[stage], tile, pages);
        else if (threadIdx.x == 0) copy_keys_in_bulk(call, shared.keys[stage], tile, pages, shared.loaded[stage]);
        if (tile.flags & STARTS_RUN) load_queries(tile);
        shared.loaded[stage].arrive_after_copies();
    }

    METHOD void load_fp8_tile(const Tile& tile, const Pages& pages) {
        Fp8Keys keys;
        keys.read(call, pages, tile.first_key, tile.length);
        if (tile.flags & STARTS_RUN) load_queries(tile);
        const int stage = claim_stage(tile);
        keys.write(shared.keys[stage]);
        if (tile.flags & STARTS_RUN) wait_for_copies();
        fence_async_proxy();
        shared.loaded[stage].arrive();
    }

    // A run has at least one tile, if only a masked one, so that its rows are always written.
    METHOD void load_run(Tile tile, int table_row, Pages pages, int end_key) {
        while (!(tile.flags & ENDS_RUN)) {
            if (tile.first_key + TILE_KEYS >= end_key) tile.flags |= ENDS_RUN;
            if constexpr (FP8_CACHE) {
                const Pages next_pages = look_up_pages(call, table_row, tile.first_key + TILE_KEYS);
                load_fp8_tile(tile, pages);
                pages = next_pages;
            } else {
                load_tile(tile, pages);
                pages = look_up_pages(call, table_row, tile.first_key + TILE_KEYS);
            }
            tile.flags &= ~STARTS_RUN;
            tile.first_key += TILE_KEYS;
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
                load_run(tile, table_row, pages, is_cut_short ? min(end.tile * TILE_KEYS, visible) : visible);
            }
            first_key = 0;
            if (++group * gridDim.y * TILE_ROWS >= rows) ++request, group = 0;
        }
        shared.loaded[claim_stage({NO_MORE_TILES})].arrive();
    }
};
