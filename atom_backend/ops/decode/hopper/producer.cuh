// The producer brings in the block's keys and queries, each in the two parts of kernels/mla/shared_storage.cuh.

#include "kernels/mla/copies.cuh"
#include "ops/decode/hopper/tile_scheduler.cuh"
#if BUNDLED
#include "ops/decode/hopper/bundles.cuh"
#endif

// For any page size.
DEVICE void gather_keys(char* keys, int part, const KeyRows& rows) {
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const Element* latent = reinterpret_cast<const Element*>(rows.start[pass]);
        copy_row_part(vector_of_pass(keys, TILE_KEYS, part, pass), part, latent, latent + LATENT, rows.real[pass]);
    }
}

DEVICE void copy_keys_by_tma(const DecodeCall& call, char* keys, int part, const TmaPass& own, Barrier& loaded) {
    if (!elect_one()) return;
    const u32 to = shared_address(keys) + part_offset(part, TILE_KEYS) + 2 * own.pass * group_bytes(part);
    loaded.expect(2 * group_bytes(part));
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {0, 0, %2, %3, %4}], [%5], %6;"
                 ::"r"(to), "l"(&call.cache_maps[part]), "r"(first_chunk(part)), "r"(own.slot / 8), "r"(own.page),
                 "r"(shared_address(&loaded)), "l"(own.policy) : "memory");
}

// A held back is refilled late, and other blocks' narrow tiles keep memory's queues long. So in a bundle, a wide tile's
// back sets out for L2 together with its front.
DEVICE void prefetch_back(const DecodeCall& call, const TmaPass& own) {
    if (!elect_one()) return;
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global.L2::cache_hint [%0, {0, 0, %1, %2, %3}], %4;"
                 ::"l"(&call.cache_maps[BACK]), "r"(first_chunk(BACK)), "r"(own.slot / 8), "r"(own.page),
                 "l"(own.policy) : "memory");
}

struct Producer {
    const DecodeCall& call;
    SharedStorage& shared;
    int steps = 0, splits = 0;

    METHOD int stage() const { return u32(steps) % STAGES; }
    METHOD void wait_until_empty(int part) { shared.empty[stage()][part].wait(u32(steps) / STAGES - 1); }

    // Hands the other roles the `Tile` record, under the barrier of the keys' FRONT part.
    METHOD void describe(const Tile& tile) {
        if (threadIdx.x == 0) {
            shared.meta[stage()].tile = tile;
            shared.loaded[stage()][FRONT].arrive();
        }
    }

    METHOD void load_queries(const Tile& tile) {
        if (BATCH_INVARIANT && tile.flags & KEEPS_QUERIES) return void(++splits);
        shared.queries_free.wait(splits++ - 1);
        copy_queries(call, shared.queries, tile);
    }

    // An ordinary arrival follows this thread's `expect` in program order, which an asynchronous one need not.
    static METHOD void arrive_for_keys(const Tile& tile, Barrier& loaded) {
        if (tile.flags & BY_TMA) loaded.arrive();
        else loaded.arrive_after_copies();
    }

    // Calls start_copy(part) as each part falls empty. A split's queries come last, since their buffer frees last.
    template <class StartCopy>
    METHOD void load_tile(const Tile& tile, StartCopy start_copy) {
        Barrier* loaded = shared.loaded[stage()];
        wait_until_empty(FRONT);
        start_copy(FRONT);
        describe(tile);
        if (!(tile.flags & STARTS_SPLIT)) arrive_for_keys(tile, loaded[FRONT]);
        wait_until_empty(BACK);
        start_copy(BACK);
        arrive_for_keys(tile, loaded[BACK]);
    }

    METHOD void load_split(Tile tile, int table_row, Pages pages, int end_key) {
        for (; !(tile.flags & ENDS_LOAD); advance(tile), ++steps) {
            if (tile.first_key + TILE_KEYS >= end_key) mark_last(tile);
            char* keys = shared.keys[stage()];
            if (call.has_cache_maps && tile.first_key + TILE_KEYS <= tile.length) {
                tile.flags |= BY_TMA;
                const TmaPass own = tma_pass(call, pages, tile);
                Barrier* loaded = shared.loaded[stage()];
                load_tile(tile, [&](int part) {
                    copy_keys_by_tma(call, keys, part, own, loaded[part]);
                    if (BUNDLED && part == FRONT && !(tile.flags & IN_ONE_BAND)) prefetch_back(call, own);
                });
            } else {
                const KeyRows rows = key_rows(call, pages, tile.first_key, tile.length);
                load_tile(tile, [&](int part) { gather_keys(keys, part, rows); });
            }
            pages = look_up_pages(call, table_row, tile.first_key + TILE_KEYS);
            if (tile.flags & STARTS_SPLIT) {
                load_queries(tile);  // its wait, and that for the BACK, keep this arrival behind the FRONT's `expect`
                shared.loaded[stage()][FRONT].arrive_after_copies();
            }
        }
    }

    METHOD void run() {
        for_each_split(call, *this);
        wait_until_empty(BACK);
        describe({NO_MORE_TILES});
        shared.loaded[stage()][FRONT].arrive();
        wait_for_copies();  // no thread leaves with copies in flight
    }
};
