// The scorer takes each tile's logits, and leaves the summers its softmax weights.

#include "kernels/mla/stages.cuh"
#include "kernels/mla/weigher.cuh"

struct Scorer : Weigher {
    Shared& shared;

    template <int PART>
    METHOD void multiply(const Tile& tile, int stage) {
        const u64 keys = operand(shared_address(shared.keys[stage]) + part_offset(PART, TILE_KEYS), group_bytes(PART));
        const u64 queries = operand(shared_address(shared.queries) + part_offset(PART, TILE_ROWS), group_bytes(PART));
        const u64 first = WIDE ? queries : keys, second = WIDE ? keys : queries;
        const bool threads_wrote = (tile.flags & (IN_BULK | STARTS_RUN)) != IN_BULK;  // and not just the copy engine
        if (threads_wrote) fence_async_proxy();
        begin_products();
        product<BFLOAT16, NEITHER, PART != FRONT>(logits, first, second);
#pragma unroll
        for (int k = 1; k < 4 * (end_chunk(PART) - first_chunk(PART)); ++k) {
            const int offset = (k / 4 * BLOCK_BYTES + k % 4 * 32) / 16;
            product<BFLOAT16, NEITHER, true>(logits, first + offset, second + offset);
        }
        if (HOLDS_BACK && PART == BACK) shared.logits_issued.arrive_if(!(tile.flags & STARTS_RUN));
        commit_products();
    }

    METHOD void run() {
        run([&](const Tile& tile, int) { hide_unseen_keys(tile); });
    }

    // hide_keys(tile, stage) sets the logits of the keys that do not count to -inf.
    template <class HideKeys>
    METHOD void run(HideKeys hide_keys) {
        const Factors factors = factors_of(call);
        softmax.start();
        for (u32 step = 0, runs = 0;; ++step) {
            const int stage = step % STAGES;
            shared.loaded[stage][FRONT].wait(step / STAGES);
            const Tile tile = shared.notes[stage].tile;
            if (tile.flags & NO_MORE_TILES) return shared.weights_ready[stage].arrive();

            pin(logits);
            multiply<FRONT>(tile, stage);
            shared.loaded[stage][BACK].wait(step / STAGES);
            multiply<BACK>(tile, stage);
            wait_for_products();
            pin(logits);
            if (tile.flags & ENDS_RUN) shared.queries_free.arrive();
            scale_logits(factors.of_logits);
            hide_keys(tile, stage);
            const u32 weights = shared_address(shared.keys[stage]) + WEIGHTS_OFFSET;  // in place of the rope
            store_weights(tile, shared.notes[stage], weights, group_bytes(BACK));
            shared.weights_ready[stage].arrive();
            count_weights();
            if (tile.flags & ENDS_RUN) {
                end_run(tile, shared.notes[stage], factors.of_values);
                shared.factors_ready[runs++ % STAGES].arrive();
                softmax.start();
            }
        }
    }
};
