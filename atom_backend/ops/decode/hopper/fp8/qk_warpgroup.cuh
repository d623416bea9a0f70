// The QK warpgroup widens each tile's keys in registers, computes Q K^T, and leaves the PV warpgroups the weights, P.

#include "ops/decode/hopper/fp8/queries.cuh"
#include "ops/decode/hopper/fp8/lazy_softmax.cuh"

// Only at 64 rows does this warpgroup set the pace. The lazy softmax's FMA saves a rounding in some tiles and not in
// others, so a row's bits depend on its neighbours; and it knows nothing of a bundle's mask.
constexpr bool TAKES_LAZY_SOFTMAX = TILE_ROWS == 64 && !BATCH_INVARIANT && !BUNDLED;

struct QkWarpgroup : LazySoftmax {
    SharedStorage& shared;
    // If the next tile is there already, a tile's weights are held back until its wgmmas are nearly all issued.
    // The PV warpgroups then have the tensor cores during its softmax, when they would stand idle.
    bool holds_weights;
    int held_stage;

    METHOD void release_held_weights() { shared.weights_ready[held_stage].arrive_if(holds_weights); }

    // 64 columns of this warp's 16 keys.
    static METHOD void read_chunk(u32 (&bytes)[8], u32 keys, int chunk) {
        load_16x16(bytes, keys + 64 * chunk);
        load_16x16(bytes + 4, keys + 64 * chunk + 32);
    }

    // One chunk is widened while the tensor cores take the one before, and the next is being read.
    METHOD void multiply_widened(u32 keys, u64 queries) {
        u32 bytes[8];
        read_chunk(bytes, keys, 0);
#pragma unroll
        for (int chunk = 0; chunk < QUERY_CHUNKS; ++chunk) {
            if (chunk >= 2) wgmma_wait<1>();
            u32 pairs[16];
#pragma unroll
            for (int i = 0; i < 8; ++i) widen_fp8(pairs[i / 2 * 4 + i % 2], pairs[i / 2 * 4 + i % 2 + 2], bytes[i]);
            pin(pairs);
            if (chunk + 1 < QUERY_CHUNKS) read_chunk(bytes, keys, chunk + 1);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                const u64 columns = queries + (chunk * BLOCK_BYTES + k * 32) / 16;
                if (chunk == 0 && k == 0) wgmma_rs<false, false>(logits, pairs, columns);
                else wgmma_rs<false, true>(logits, pairs + 4 * k, columns);
            }
            wgmma_commit();
            if (chunk == QUERY_CHUNKS - 3) release_held_weights();
        }
    }

    // Queries that are fp8 themselves take the keys as they are.
    METHOD void multiply_in_fp8(u32 keys, u64 queries) {
#pragma unroll
        for (int chunk = 0; chunk < QUERY_CHUNKS; ++chunk) {
            if (chunk >= 2) wgmma_wait<1>();
            const int steps = min(WIDTH - 128 * chunk, 128) / 32;
            u32 bytes[16];
#pragma unroll
            for (int k = 0; k < steps; ++k) load_16x16(bytes + 4 * k, keys + 128 * chunk + 32 * k);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < steps; ++k) {
                const u64 columns = queries + (chunk * BLOCK_BYTES + k * 32) / 16;
                if (chunk == 0 && k == 0) wgmma_rs_fp8<false>(logits, bytes, columns);
                else wgmma_rs_fp8<true>(logits, bytes + 4 * k, columns);
            }
            wgmma_commit();
        }
        release_held_weights();
    }

    METHOD void start_logits(u32 step) {
        const int stage = step % STAGES;
        if (!holds_weights) shared.loaded[stage].wait(step / STAGES);
        const int lane = threadIdx.x % 32, key = 16 * warp_in_group() + lane % 16;
        const u32 keys = shared_address(shared.keys[stage]) + key * ROW_BYTES + lane / 16 * 16;
        const u64 queries = operand(shared_address(shared.queries), QUERY_GROUP_BYTES);
        if constexpr (FP8_QUERIES) multiply_in_fp8(keys, queries);
        else multiply_widened(keys, queries);
    }

    METHOD void wait_for_logits() {
        wgmma_wait();
        pin(logits);
    }

    METHOD void restore_shrunk_rows() {
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) logits[i] = __fmul_rn(logits[i], shared.shrunk_by[own_row(row_index(i))]);
    }

    METHOD void hold_or_release_weights(int stage, u32 next_step, int flags) {
        const bool has_next = __all_sync(ALL_LANES, shared.loaded[next_step % STAGES].has_ended(next_step / STAGES));
        holds_weights = has_next && !(flags & ENDS_SPLIT);
        held_stage = stage;
        shared.weights_ready[stage].arrive_if(!holds_weights);
    }

    // Leaves `step` after the split's last tile, and returns that tile.
    template <class MaskKeys>
    METHOD Tile run_split(u32& step, float factor, bool queries_fit, MaskKeys mask_keys) {
        for (;;) {
            const int stage = step % STAGES;
            start_logits(step);
            wait_for_logits();
            shared.described[stage].wait(step / STAGES);
            const Tile tile = shared.meta[stage].tile;
            scale_logits(factor);
            if (!queries_fit) restore_shrunk_rows();
            mask_keys(tile, stage);
            store_weights(tile, shared.meta[stage], shared_address(shared.weights[stage]), BLOCK_BYTES);
            hold_or_release_weights(stage, ++step, tile.flags);
            count_weights();
            if (tile.flags & ENDS_SPLIT) return tile;
        }
    }

    // Waits for the logits. Returns whether the tile is a usual one, for the lazy softmax.
    METHOD bool finish_logits(u32 step, float factor, bool queries_fit) {
        StageMeta& meta = shared.meta[step % STAGES];
        shared.described[step % STAGES].wait(step / STAGES);
        const bool is_masked = hides_keys(meta.tile);
        tile_flags = meta.tile.flags;
        if (threadIdx.x % 32 == 0) meta.has_decay[warp_in_group()] = false;
        read_row_maxes();
        wait_for_logits();
        return !named_wait_any(QK_BARRIER, WARPGROUP, passes_headroom(factor) | is_masked | !queries_fit);
    }

    template <class MaskKeys>
    METHOD void take_exponents(bool is_usual, int stage, float factor, bool queries_fit, MaskKeys mask_keys) {
        if (!is_usual) {
            scale_logits(factor);
            factor = 1.0f;
            if (!queries_fit) restore_shrunk_rows();
            mask_keys(shared.meta[stage].tile, stage);
            move_row_maxes(shared.meta[stage]);
        }
        find_exponents(factor);
    }

    // Ends on the split's last step.
    template <class MaskKeys>
    METHOD void run_split_lazily(u32& step, float factor, bool queries_fit, MaskKeys mask_keys) {
        for (;; ++step) {
            const int stage = step % STAGES;
            start_logits(step);
            take_exponents(finish_logits(step, factor, queries_fit), stage, factor, queries_fit, mask_keys);
            store_and_count_weights(shared_address(shared.weights[stage]));
            hold_or_release_weights(stage, step + 1, tile_flags);
            if (tile_flags & ENDS_SPLIT) return;
        }
    }

    // mask_keys(tile, stage) sets the logits of the keys that do not count to -inf.
    template <class MaskKeys>
    METHOD void run(MaskKeys mask_keys) {
        const Factors factors = factors_of(call);
        const float of_queries = query_factor(factors.of_logits), of_products = factors.of_logits / of_queries;
        bool queries_fit = true;
        for (u32 step = 0, splits = 0;; ++splits) {
            shared.described[step % STAGES].wait(step / STAGES);
            const Tile first = shared.meta[step % STAGES].tile;
            if (first.flags & NO_MORE_TILES) return shared.weights_ready[step % STAGES].arrive();
            if constexpr (TAKES_LAZY_SOFTMAX) clear_row_maxes();
            if (!BATCH_INVARIANT || !(first.flags & KEEPS_QUERIES)) {
                queries_fit = stage_queries(call, shared.queries, first, of_queries);
                if (!queries_fit) stage_shrunk_queries(call, shared, first, of_queries);
            }
            softmax.start();
            if constexpr (TAKES_LAZY_SOFTMAX) {
                run_split_lazily(step, of_products, queries_fit, mask_keys);
                StageMeta& last = shared.meta[step++ % STAGES];  // the PV warpgroups keep it until the factors come
                epilogue(Tile(last.tile), last, factors.of_values);
            } else {
                const Tile last = run_split(step, of_products, queries_fit, mask_keys);
                epilogue(last, shared.meta[held_stage], factors.of_values);
            }
            shared.factors_ready[splits % STAGES].arrive();
        }
    }
};
