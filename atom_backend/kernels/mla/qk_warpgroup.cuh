// The QK warpgroup computes each tile's logits, Q K^T, and leaves the PV warpgroups their softmax weights, P.

#include "kernels/mla/shared_storage.cuh"
#include "kernels/mla/online_softmax.cuh"
#if BUNDLED
#include "kernels/mla/narrow_tiles.cuh"
#endif

struct QkWarpgroup : OnlineSoftmax {
    SharedStorage& shared;
    Cursor at;
    u32 splits;
    u32 front_of_queries[HALF_CHUNKS * 16];  // with FRONT_IN_REGISTERS
    bool is_redone = false;                  // the tile was tried as a narrow one, which arrived at `logits_issued`
#if BUNDLED
    NarrowTiles narrow;
    bool continues_range = false;  // the tile before had the same holders, and left their maxes
#endif

    // No PV warpgroup sees this buffer, so its arrivals are made here.
    METHOD void take_front_of_queries() {
        shared.wait_until_loaded(at, BACK);
        const u32 start = shared.address_in(at.buffers(), BACK);
#pragma unroll
        for (int k = 0; k < 4 * HALF_CHUNKS; ++k)
            load_16x16(front_of_queries + 4 * k,
                       start + k / 4 * BLOCK_BYTES + offset_of_16x16(k % 4, group_bytes(FRONT)));
        pin(front_of_queries);
        fence_async_proxy();
#pragma unroll
        for (int i = 0; i < PV_THREADS / QK_THREADS; ++i) shared.release(at.buffers(), BACK);
        at.pass_queries();
    }

    // Over the part's k-th 16 columns.
    template <int PART, bool ADD>
    METHOD void multiply_step(int k, u64 queries, u64 keys) {
        const int offset = (k / 4 * BLOCK_BYTES + k % 4 * 32) / 16;
        const u64 first = (WIDE ? queries : keys) + offset, second = (WIDE ? keys : queries) + offset;
        if constexpr (FRONT_IN_REGISTERS && PART == FRONT)
            wgmma_rs<BFLOAT16, ADD>(logits, front_of_queries + 4 * k, second);
        else wgmma_ss<BFLOAT16, NEITHER, ADD>(logits, first, second);
    }

    // `has_waited` for a load since the last call. With THIRD_BACK both parts have arrived, and make one chain.
    template <int PART>
    METHOD void multiply(const Tile& tile, bool has_waited) {
        const u64 keys = operand(shared.address_in(at.buffers(), PART), group_bytes(PART));
        const u64 queries =
            operand(shared_address(shared.queries_of(splits)) + part_offset(PART, FRONT_ROWS), group_bytes(PART));
        const bool threads_wrote = (tile.flags & (BY_TMA | STARTS_SPLIT)) != BY_TMA;  // and not just TMA
        if (threads_wrote && has_waited) fence_async_proxy();
        if constexpr (PART == FRONT || !THIRD_BACK) wgmma_fence();
        multiply_step<PART, PART != FRONT>(0, queries, keys);
#pragma unroll
        for (int k = 1; k < 4 * (end_chunk(PART) - first_chunk(PART)); ++k) multiply_step<PART, true>(k, queries, keys);
        if constexpr (HOLDS_BACK && PART == BACK) {
            // With a third back this warpgroup can be two tiles ahead, which one barrier could not tell apart.
            if constexpr (THIRD_BACK) shared.logits_issued[at.stage()].arrive();
            else shared.logits_issued[0].arrive_if(!(tile.flags & STARTS_SPLIT) && !is_redone);
        }
        if constexpr (PART == BACK || !THIRD_BACK) wgmma_commit();
    }

    template <class MaskKeys>
    METHOD void take_tile(const Tile& tile, float factor, MaskKeys mask_keys) {
        const int stage = at.stage();
        if constexpr (THIRD_BACK) shared.wait_until_loaded(at, BACK);
        pin(logits);
        multiply<FRONT>(tile, true);
        if constexpr (!THIRD_BACK) shared.wait_until_loaded(at, BACK);
        multiply<BACK>(tile, !THIRD_BACK);
        wgmma_wait();
        pin(logits);
        if (tile.flags & ENDS_SPLIT) shared.queries_free_of(splits).arrive();
        const u32 weights = shared.address_in(at.buffers(), BACK) + WEIGHTS_OFFSET;  // in place of the rope
#if LAZY_MAX
        if (__builtin_expect(!(factor > 0.0f), 0)) scale_logits(factor), factor = 1.0f;  // so that -inf stays -inf
        mask_keys(tile, stage);
        named_wait(QK_BARRIER, WARPGROUP);  // no QK warp reads the stage's keys any more
        if (!(tile.flags & STARTS_SPLIT) && try_old_max(shared.meta[stage], factor, weights, group_bytes(BACK)))
            return shared.weights_ready[stage].arrive();
        scale_logits(factor);
#else
        scale_logits(factor);
        mask_keys(tile, stage);
#endif
        store_weights(tile, shared.meta[stage], weights, group_bytes(BACK));
        shared.weights_ready[stage].arrive();
        count_weights();
    }

#if BUNDLED
    METHOD bool try_narrow_tile(const Tile& tile, float factor) {
        if (__all_sync(ALL_LANES, narrow.band < 0)) narrow.take_over(softmax, scratch, tile);
        float band_logits[BAND_ROWS / 2] = {};
        pin(band_logits);
        narrow.multiply<FRONT>(band_logits, shared, at.buffers(), tile);
        shared.wait_until_loaded(at, BACK);
        narrow.multiply<BACK>(band_logits, shared, at.buffers(), tile);
        wgmma_wait();
        pin(band_logits);
        if (!narrow.try_old_max(band_logits, factor)) return false;
        narrow.store_weights(band_logits, shared.address_in(at.buffers(), BACK) + WEIGHTS_OFFSET);
        tell_decay(shared.meta[at.stage()], false);
        fence_async_proxy();
        shared.weights_ready[at.stage()].arrive();
        if (tile.flags & ENDS_SPLIT) shared.queries_free.arrive();
        return true;
    }

    // Returns whether it took the tile. A range's first tile, which finds the max, and a masked one stay wide.
    // The votes tell the compiler that a warp agrees, so that the wgmmas' operands stay in uniform registers.
    METHOD bool take_narrow_tile(const Tile& tile, float factor) {
        const bool is_seen_by_all = tile.first_key + TILE_KEYS <= tile.length - tile.new_tokens + 1;
        const bool may_be_narrow = __all_sync(ALL_LANES, continues_range && tile.flags & IN_ONE_BAND && is_seen_by_all);
        const bool was_taken = may_be_narrow && try_narrow_tile(tile, factor);
        is_redone = may_be_narrow;
        continues_range = !(tile.flags & ENDS_RANGE);
        if (__all_sync(ALL_LANES, narrow.band >= 0 && !(was_taken && continues_range)))
            narrow.hand_back(softmax, scratch);
        return was_taken;
    }
#else
    METHOD bool take_narrow_tile(const Tile&, float) { return false; }
#endif

    METHOD Tile next_tile() {
        shared.wait_until_loaded(at, FRONT);
        return shared.meta[at.stage()].tile;
    }

    // mask_keys(tile, stage) sets the logits of the keys that do not count to -inf.
    template <class MaskKeys>
    METHOD void run(MaskKeys mask_keys) {
        const Factors factors = factors_of(call);
        softmax.start();
        for (;; at.advance()) {
            Tile tile = next_tile();
            if (tile.flags & NO_MORE_TILES) return shared.weights_ready[at.stage()].arrive();

            if constexpr (FRONT_IN_REGISTERS) {  // a loop of its own, in which those registers do not change
                for (take_front_of_queries();; at.advance(), tile = next_tile()) {
                    take_tile(tile, factors.of_logits, mask_keys);
                    if (tile.flags & ENDS_SPLIT) break;
                }
            } else if (!take_narrow_tile(tile, factors.of_logits)) {
                take_tile(tile, factors.of_logits, mask_keys);
            }
            if (tile.flags & ENDS_SPLIT) {
                epilogue(tile, shared.meta[at.stage()], factors.of_values);
                shared.factors_ready[splits++ % STAGES].arrive();
                softmax.start();
            }
        }
    }
};
