// The QK warpgroup computes each tile's logits, Q K^T, and leaves the PV warpgroups their softmax weights, P.

#include "kernels/mla/shared_storage.cuh"
#include "kernels/mla/online_softmax.cuh"

struct QkWarpgroup : OnlineSoftmax {
    SharedStorage& shared;

    template <int PART>
    METHOD void multiply(const Tile& tile, int stage) {
        const u64 keys = operand(shared_address(shared.keys[stage]) + part_offset(PART, TILE_KEYS), group_bytes(PART));
        const u64 queries = operand(shared_address(shared.queries) + part_offset(PART, TILE_ROWS), group_bytes(PART));
        const u64 first = WIDE ? queries : keys, second = WIDE ? keys : queries;
        const bool threads_wrote = (tile.flags & (BY_TMA | STARTS_SPLIT)) != BY_TMA;  // and not just TMA
        if (threads_wrote) fence_async_proxy();
        wgmma_fence();
        wgmma_ss<BFLOAT16, NEITHER, PART != FRONT>(logits, first, second);
#pragma unroll
        for (int k = 1; k < 4 * (end_chunk(PART) - first_chunk(PART)); ++k) {
            const int offset = (k / 4 * BLOCK_BYTES + k % 4 * 32) / 16;
            wgmma_ss<BFLOAT16, NEITHER, true>(logits, first + offset, second + offset);
        }
        if (HOLDS_BACK && PART == BACK) shared.logits_issued.arrive_if(!(tile.flags & STARTS_SPLIT));
        wgmma_commit();
    }

    // mask_keys(tile, stage) sets the logits of the keys that do not count to -inf.
    template <class MaskKeys>
    METHOD void run(MaskKeys mask_keys) {
        const Factors factors = factors_of(call);
        softmax.start();
        for (u32 step = 0, splits = 0;; ++step) {
            const int stage = step % STAGES;
            shared.loaded[stage][FRONT].wait(step / STAGES);
            const Tile tile = shared.meta[stage].tile;
            if (tile.flags & NO_MORE_TILES) return shared.weights_ready[stage].arrive();

            pin(logits);
            multiply<FRONT>(tile, stage);
            shared.loaded[stage][BACK].wait(step / STAGES);
            multiply<BACK>(tile, stage);
            wgmma_wait();
            pin(logits);
            if (tile.flags & ENDS_SPLIT) shared.queries_free.arrive();
            scale_logits(factors.of_logits);
            mask_keys(tile, stage);
            const u32 weights = shared_address(shared.keys[stage]) + WEIGHTS_OFFSET;  // in place of the rope
            store_weights(tile, shared.meta[stage], weights, group_bytes(BACK));
            shared.weights_ready[stage].arrive();
            count_weights();
            if (tile.flags & ENDS_SPLIT) {
                epilogue(tile, shared.meta[stage], factors.of_values);
                shared.factors_ready[splits++ % STAGES].arrive();
                softmax.start();
            }
        }
    }
};
