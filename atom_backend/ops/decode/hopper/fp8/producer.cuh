// The producer brings in the block's keys, byte for byte.

#include "ops/decode/hopper/fp8/shared_storage.cuh"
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

    METHOD void take_stage(const Tile& tile) {
        shared.empty[stage()].wait(steps / STAGES - 1);
        if (threadIdx.x == 0) {
            shared.meta[stage()].tile = tile;
            shared.described[stage()].arrive();
        }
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
        for (; !(tile.flags & ENDS_LOAD); advance(tile), ++steps) {
            if (tile.first_key + TILE_KEYS >= end_key) mark_last(tile);
            take_stage(tile);
            if (steps >= IN_FLIGHT) shared.loaded[(steps - IN_FLIGHT) % STAGES].wait((steps - IN_FLIGHT) / STAGES);
            if (call.has_cache_maps && tile.first_key + TILE_KEYS <= tile.length) {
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
        take_stage({NO_MORE_TILES});
        wait_for_copies();  // no thread leaves with copies in flight
    }
};
