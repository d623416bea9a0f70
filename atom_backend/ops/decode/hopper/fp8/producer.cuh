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
            const u32 to = shared_address(shared.keys[stage()]) + row_of_pass(pass) * ROW_BYTES + first_byte;
#pragma unroll
            for (int line = 0; line < WIDTH; line += 128)
                if (line + 128 <= WIDTH || line + first_byte < WIDTH)
                    copy_vector(to + line, rows.start[pass] + first_byte + line, rows.real[pass]);
        }
    }

    METHOD void copy_by_tma(const TmaPass& own) {
        if (!elect_one()) return;
        const u32 to = shared_address(shared.keys[stage()]) + own.pass * PASS_ROWS * ROW_BYTES;
        Barrier& loaded = shared.loaded[stage()];
        loaded.expect(PASS_ROWS * ROW_BYTES);
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1, {0, %2, %3}], [%4], %5;"
                     ::"r"(to), "l"(call.cache_maps), "r"(own.slot), "r"(own.page), "r"(shared_address(&loaded)),
                     "l"(own.policy) : "memory");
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
            pages = look_up_pages(call, table_row, tile.first_key + TILE_KEYS);
        }
    }

    METHOD void run() {
        for_each_split(call, *this);
        take_stage({NO_MORE_TILES});
        wait_for_copies();  // no thread leaves with copies in flight
    }
};
