// The producer brings in the block's keys, byte for byte.

#include "ops/decode/hopper/fp8/queries.cuh"
#include "ops/decode/hopper/tile_scheduler.cuh"
#if BUNDLED
#include "ops/decode/hopper/bundles.cuh"
#endif

constexpr u32 IN_FLIGHT = 2;  // more tiles would only make the first arrive later

struct Producer {
    const DecodeCall& call;
    SharedStorage& shared;
    u32 steps = 0;

    METHOD int stage() const { return steps % STAGES; }

    METHOD void wait_for_stage() { shared.empty[stage()].wait(steps / STAGES - 1); }

    METHOD void limit_tiles_in_flight() {
        if (steps >= IN_FLIGHT) shared.loaded[(steps - IN_FLIGHT) % STAGES].wait((steps - IN_FLIGHT) / STAGES);
    }

    METHOD void describe(const Tile& tile) {
        if (threadIdx.x > 0) return;
        StageMeta& meta = shared.meta[stage()];
        meta.tile = tile;
        if constexpr (HAS_SHORT_WAY)  // the usual tile has none, so the QK warpgroup need not say so
            for (int& has_decay : meta.has_decay) has_decay = false;
        shared.described[stage()].arrive();
    }

    // `mask_unseen_keys` has no work in these.
    METHOD int usual_tiles(const Tile& first, int end_key) const {
        const int seen_by_all = call.causal ? first.length - first.span.tokens + 1 : first.length;
        return min(end_key + TILE_KEYS - 1, seen_by_all) / TILE_KEYS - first.first_key / TILE_KEYS;
    }

    // For any page size.
    METHOD void gather(const KeyRows& rows) {
        const int first_byte = threadIdx.x % 8 * 16;
#pragma unroll
        for (int pass = 0; pass < KEY_PASSES; ++pass) {
            const u32 to = shared_address(shared.keys[stage()]) + key_offset(row_of_pass(pass), first_byte);
#pragma unroll
            for (int line = 0; line < WIDTH; line += 128)
                if (line + 128 <= WIDTH || line + first_byte < WIDTH)
                    copy_vector(to + line / 128 * BLOCK_BYTES, rows.start[pass] + first_byte + line, rows.real[pass]);
        }
    }

    METHOD void copy_by_tma(const TmaPass& own) {
        if (!elect_one()) return;
        const u32 to = shared_address(shared.keys[stage()]) + own.pass * PASS_ROWS * WIDTH;
        Barrier& loaded = shared.loaded[stage()];
        loaded.expect(PASS_ROWS * WIDTH);
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1, {0, %2, 0, %3}], [%4], %5;"
                     ::"r"(to), "l"(call.cache_maps), "r"(own.slot / 2), "r"(own.page), "r"(shared_address(&loaded)),
                     "l"(own.policy) : "memory");
    }

    // A tile that comes by TMA needs only the page of this warp's pass. The length keeps it within the table.
    METHOD Pages pages_of_next(const Tile& tile, int table_row) const {
        const int first_key = tile.first_key + TILE_KEYS;
        if (!call.has_cache_maps || first_key + TILE_KEYS > tile.length)
            return look_up_pages(call, table_row, first_key);
        const int column = call.page_size.quotient(first_key + warp_in_group() * PASS_ROWS);
        const int page = call.table[table_row * call.table_row + column * call.table_step];
        return {page, page, page, page};
    }

    METHOD void load_split(Tile tile, int table_row, Pages pages, int end_key) {
        if (HAS_SHORT_WAY && steps > 0) prefetch_queries(call, tile);
        for (; !(tile.flags & ENDS_LOAD); advance(tile), ++steps) {
            if (tile.first_key + TILE_KEYS >= end_key) mark_last(tile);
            const bool by_tma = call.has_cache_maps && tile.first_key + TILE_KEYS <= tile.length;
            if (HAS_SHORT_WAY && by_tma && !(tile.flags & STARTS_SPLIT)) {  // few stages: refill each without delay
                const TmaPass own = tma_pass(call, pages, tile);
                limit_tiles_in_flight();
                wait_for_stage();
                copy_by_tma(own);
                describe(tile);
                shared.loaded[stage()].arrive();
                pages = pages_of_next(tile, table_row);
                continue;
            }
            wait_for_stage();
            if (HAS_SHORT_WAY && threadIdx.x == 0) shared.usual_tiles[stage()] = usual_tiles(tile, end_key);
            describe(tile);
            limit_tiles_in_flight();
            if (by_tma) {
                copy_by_tma(tma_pass(call, pages, tile));
                shared.loaded[stage()].arrive();  // an asynchronous arrival need not follow this thread's `expect`
            } else {
                gather(key_rows(call, pages, tile.first_key, tile.length));
                shared.loaded[stage()].arrive_after_copies();
            }
            pages = pages_of_next(tile, table_row);
        }
    }

    METHOD void run() {
        for_each_split(call, *this);
        wait_for_stage();
        describe({NO_MORE_TILES});
        wait_for_copies();  // no thread leaves with copies in flight
    }
};
