// The QK warpgroup widens each tile's keys in registers, computes Q K^T, and leaves the PV warpgroups the weights, P.

#include "ops/decode/hopper/fp8/queries.cuh"
#include "kernels/mla/online_softmax.cuh"

struct QkWarpgroup : OnlineSoftmax {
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

    METHOD u32 own_keys(int stage) const {
        const int lane = threadIdx.x % 32, key = 16 * warp_in_group() + lane % 16;
        return shared_address(shared.keys[stage]) + key * ROW_BYTES + lane / 16 * 16;
    }

    METHOD void start_logits(int stage) {
        const u32 keys = own_keys(stage);
        const u64 queries = operand(shared_address(shared.queries), QUERY_GROUP_BYTES);
        if constexpr (FP8_QUERIES) multiply_in_fp8(keys, queries);
        else multiply_widened(keys, queries);
    }

    METHOD void multiply(int stage) {
        start_logits(stage);
        wgmma_wait();
        pin(logits);
    }

    METHOD void restore_shrunk_rows() {
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) logits[i] = __fmul_rn(logits[i], shared.shrunk_by[own_row(row_index(i))]);
    }

#if LAZY_SOFTMAX
    float exponents[LOGITS];  // of a tile's weights
    int flags;                // of that tile

    // The row maxima stay in `scratch` between tiles, which leaves registers for the wgmmas' operands.
    METHOD void read_row_maxes() {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) softmax.row_maxes[i] = scratch.row_maxes[own_row(i)];
    }

    METHOD float exponent(int i, float factor) const {
        return fmaf(logits[i], factor, -softmax.row_maxes[row_index(i)]);
    }

    // Positive floats have the order of their bits, and integers have a maximum of three.
    METHOD bool passes_headroom(float factor) const {
        int highest[2] = {};
#pragma unroll
        for (int i = 0; i < LOGITS; i += 2) {
            int& own = highest[i / 2 % 2];
            own = __vimax3_s32(own, __float_as_int(exponent(i, factor)), __float_as_int(exponent(i + 1, factor)));
        }
        return max(highest[0], highest[1]) > __float_as_int(HEADROOM);
    }

    // Waits for the logits. Returns whether the tile hides no key and moves no row's max, as is true of most.
    METHOD bool finish_logits(u32 step, float factor, bool queries_fit) {
        StageMeta& meta = shared.meta[step % STAGES];
        shared.described[step % STAGES].wait(step / STAGES);
        const int hidden_keys = static_cast<const DecodeCall&>(call).causal ? meta.tile.span.tokens - 1 : 0;
        const bool hides_keys = meta.tile.first_key + TILE_KEYS > meta.tile.length - hidden_keys;
        flags = meta.tile.flags;
        if (threadIdx.x % 32 == 0) meta.has_decay[warp_in_group()] = false;
        read_row_maxes();
        wgmma_wait();
        pin(logits);
        return !named_wait_any(QK_BARRIER, WARPGROUP, passes_headroom(factor) | hides_keys | !queries_fit);
    }

    template <class MaskKeys>
    METHOD void take_exponents(bool is_usual, int stage, float factor, bool queries_fit, MaskKeys mask_keys) {
        if (!is_usual) {
            StageMeta& meta = shared.meta[stage];
            scale_logits(factor);
            factor = 1.0f;
            if (!queries_fit) restore_shrunk_rows();
            mask_keys(meta.tile, stage);
            read_row_maxes();
            float highest[OWN_ROWS];
#pragma unroll
            for (int i = 0; i < OWN_ROWS; ++i) highest[i] = negative_infinity();
#pragma unroll
            for (int i = 0; i < LOGITS; ++i) highest[row_index(i)] = fmaxf(highest[row_index(i)], logits[i]);
            const bool moved = softmax.update_max(scratch, meta, highest);
            if (threadIdx.x % 32 == 0) meta.has_decay[warp_in_group()] = moved && !(flags & STARTS_SPLIT);
        }
        asm volatile("" : "+f"(factor));  // or the compiler keeps the exponents of `passes_headroom` in registers
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) exponents[i] = exponent(i, factor);
    }

    static constexpr int PIECES = TILE_ROWS / 16;

    // Stores and counts the weights of 16 query rows.
    METHOD void store_piece(int stage, int piece) {
        float own[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) own[i] = exponents[8 * piece + i];
        pin(own);
#pragma unroll
        for (int i = 0; i < 8; ++i) softmax.row_sum_of(8 * piece + i) += own[i] = fast_exp2(own[i]);
        if constexpr (OVERLAPS_SOFTMAX) pin(softmax.row_sums);  // or the weights wait in registers to be added
        store_transposed<false, 16>(shared_address(shared.weights[stage]) + 2 * piece * BLOCK_BYTES, BLOCK_BYTES, own);
    }

    METHOD void store_pieces(int stage) {
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) store_piece(stage, piece);
        fence_async_proxy();
    }

    // The part-th pair of the wgmmas for a tile's logits. `bytes` holds its keys, and then the next pair's.
    METHOD void multiply_part(u32 (&bytes)[4], u32 keys, u64 queries, int part) {
        u32 own[8];
        if constexpr (FP8_QUERIES) {
            load_16x16(own, keys + 64 * part);
            load_16x16(own + 4, keys + 64 * part + 32);
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) widen_fp8(own[i / 2 * 4 + i % 2], own[i / 2 * 4 + i % 2 + 2], bytes[i]);
            pin(own);
            if (32 * (part + 1) < WIDTH) load_16x16(bytes, keys + 32 * (part + 1));
        }
        wgmma_fence();
        const u64 columns = queries + (part / 2 * BLOCK_BYTES + part % 2 * 64) / 16;
        if constexpr (FP8_QUERIES) {
            if (part == 0) wgmma_rs_fp8<false>(logits, own, columns);
            else wgmma_rs_fp8<true>(logits, own, columns);
            wgmma_rs_fp8<true>(logits, own + 4, columns + 2);
        } else {
            if (part == 0) wgmma_rs<false, false>(logits, own, columns);
            else wgmma_rs<false, true>(logits, own, columns);
            wgmma_rs<false, true>(logits, own + 4, columns + 2);
        }
        wgmma_commit();
    }

    // Makes the last OVERLAPS_SOFTMAX pieces of `stage` between the first wgmmas of the next tile's logits. Few are
    // in flight until those pieces have left their registers.
    METHOD void overlap(int stage, u32 next_step) {
        constexpr int EARLY = PIECES - OVERLAPS_SOFTMAX, PARTS = 2 * WIDTH / QUERY_COLUMNS;
        shared.loaded[next_step % STAGES].wait(next_step / STAGES);
        const u32 keys = own_keys(next_step % STAGES);
        // This keeps the compiler from holding every wgmma's descriptor in registers between tiles.
        const u32 zero = u32(stage + call.workers) >> 31;
        const u64 queries = operand(shared_address(shared.queries), QUERY_GROUP_BYTES) + zero;
        u32 bytes[4];
        if constexpr (!FP8_QUERIES) load_16x16(bytes, keys);
#pragma unroll
        for (int piece = 0; piece < EARLY; ++piece) store_piece(stage, piece);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            if (part >= OVERLAPS_SOFTMAX) wgmma_wait<3>();
            else if (part >= 2) wgmma_wait<1>();
            multiply_part(bytes, keys, queries, part);
            if (part < OVERLAPS_SOFTMAX) store_piece(stage, EARLY + part);
            if (part == min(OVERLAPS_SOFTMAX + 1, PARTS - 1)) {
                fence_async_proxy();
                shared.weights_ready[stage].arrive();
            }
        }
    }

    // Ends on the split's last step.
    template <class MaskKeys>
    METHOD void run_split(u32& step, float factor, bool queries_fit, MaskKeys mask_keys) {
#if OVERLAPS_SOFTMAX
        shared.loaded[step % STAGES].wait(step / STAGES);
        multiply(step % STAGES);
        flags = shared.meta[step % STAGES].tile.flags;
        for (bool is_usual = false;; is_usual = finish_logits(++step, factor, queries_fit)) {
            take_exponents(is_usual, step % STAGES, factor, queries_fit, mask_keys);
            if (flags & ENDS_SPLIT) break;
            overlap(step % STAGES, step + 1);
        }
        store_pieces(step % STAGES);
        shared.weights_ready[step % STAGES].arrive();
#else
        for (;; ++step) {
            const int stage = step % STAGES;
            if (!holds_weights) shared.loaded[stage].wait(step / STAGES);
            start_logits(stage);
            take_exponents(finish_logits(step, factor, queries_fit), stage, factor, queries_fit, mask_keys);
            store_pieces(stage);
            const bool has_next = shared.loaded[(step + 1) % STAGES].has_ended((step + 1) / STAGES);
            holds_weights = HOLDS_WEIGHTS && __all_sync(ALL_LANES, has_next) && !(flags & ENDS_SPLIT);
            held_stage = stage;
            shared.weights_ready[stage].arrive_if(!holds_weights);
            if (flags & ENDS_SPLIT) return;
        }
#endif
    }
#endif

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
#if LAZY_SOFTMAX
            if (const int row = softmax.row_to_finish(); row >= 0) scratch.row_maxes[row] = NO_MAX;
#endif
            if (!BATCH_INVARIANT || !(first.flags & KEEPS_QUERIES)) {
                queries_fit = stage_queries(call, shared.queries, first, of_queries);
                if (!queries_fit) stage_shrunk_queries(call, shared, first, of_queries);
            }
            softmax.start();
#if LAZY_SOFTMAX
            run_split(step, of_products, queries_fit, mask_keys);
            StageMeta& last = shared.meta[step++ % STAGES];  // the PV warpgroups keep its stage until the factors come
            epilogue(Tile(last.tile), last, factors.of_values);
#else
            for (;;) {
                const int stage = step % STAGES;
                if (!holds_weights) shared.loaded[stage].wait(step / STAGES);
                multiply(stage);
                shared.described[stage].wait(step / STAGES);
                const Tile tile = shared.meta[stage].tile;
                scale_logits(of_products);
                if (!queries_fit) restore_shrunk_rows();
                mask_keys(tile, stage);
                store_weights(tile, shared.meta[stage], shared_address(shared.weights[stage]), BLOCK_BYTES);
                ++step;
                const bool has_next = __all_sync(ALL_LANES, shared.loaded[step % STAGES].has_ended(step / STAGES));
                holds_weights = HOLDS_WEIGHTS && has_next && !(tile.flags & ENDS_SPLIT);
                held_stage = stage;
                shared.weights_ready[stage].arrive_if(!holds_weights);
                count_weights();
                if (tile.flags & ENDS_SPLIT) {
                    epilogue(tile, shared.meta[stage], factors.of_values);
                    break;
                }
            }
#endif
            shared.factors_ready[splits % STAGES].arrive();
        }
    }
};
