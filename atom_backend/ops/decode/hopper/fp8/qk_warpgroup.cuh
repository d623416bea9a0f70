// The QK warpgroup widens each tile's keys in registers, computes Q K^T, and leaves the PV warpgroups the weights, P.

#include "ops/decode/hopper/fp8/queries.cuh"
#include "ops/decode/hopper/fp8/lazy_softmax.cuh"

// Where this lane's part of its warp's 16 keys lies, in steps of 32 bytes.
struct OwnKeys {
    u32 in_first_line[4];

    METHOD OwnKeys(const char* keys) {
        const u32 lane = threadIdx.x % 32, key = 16 * warp_in_group() + key_in_place(lane % 16);
#pragma unroll
        for (int i = 0; i < 4; ++i) in_first_line[i] = shared_address(keys) + key_offset(key, 32 * i + lane / 16 * 16);
    }

    // Makes the compiler hold them in registers, where it would work them out anew for each tile.
    METHOD void keep() {
#pragma unroll
        for (u32& address : in_first_line) address = __shfl_sync(ALL_LANES, address, threadIdx.x % 32);
    }

    METHOD OwnKeys in_stage(int stage) const {
        OwnKeys moved = *this;
#pragma unroll
        for (u32& address : moved.in_first_line) address += stage * TILE_KEYS * WIDTH;
        return moved;
    }

    METHOD u32 at(int step) const { return in_first_line[step % 4] + step / 4 * BLOCK_BYTES; }
};

struct QkWarpgroup : LazySoftmax {
    SharedStorage& shared;
    // If the next tile is there already, a tile's weights are held back until its wgmmas are nearly all issued.
    // The PV warpgroups then have the tensor cores during its softmax, when they would stand idle.
    bool holds_weights;
    int held_stage;

    METHOD void release_held_weights() { shared.weights_ready[held_stage].arrive_if(holds_weights); }

    // 64 columns of this warp's 16 keys.
    static METHOD void read_chunk(u32 (&bytes)[8], const OwnKeys& keys, int chunk) {
        load_16x16(bytes, keys.at(2 * chunk));
        load_16x16(bytes + 4, keys.at(2 * chunk + 1));
    }

    // One chunk is widened while the tensor cores take the one before, and the next is being read.
    METHOD void multiply_widened(const OwnKeys& keys, u64 queries) {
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
            if (chunk == QUERY_CHUNKS - (HAS_SHORT_WAY ? 1 : 3)) release_held_weights();
        }
    }

    // Queries that are fp8 themselves take the keys as they are.
    METHOD void multiply_in_fp8(const OwnKeys& keys, u64 queries) {
#pragma unroll
        for (int chunk = 0; chunk < QUERY_CHUNKS; ++chunk) {
            if (chunk >= 2) wgmma_wait<1>();
            const int steps = min(WIDTH - 128 * chunk, 128) / 32;
            u32 bytes[16];
#pragma unroll
            for (int k = 0; k < steps; ++k) load_16x16(bytes + 4 * k, keys.at(4 * chunk + k));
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
        const OwnKeys keys(shared.keys[stage]);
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

    // The inner loop is the short way. It takes the tiles that move no max, hide no key and find the next one loaded,
    // which one barrier tells. Any other tile leaves it, and gets its weights anew if need be.
    // Ends on the split's last step.
    template <class MaskKeys>
    METHOD void run_split_lazily(u32& step, float factor, bool queries_fit, MaskKeys mask_keys) {
        OwnKeys keys(shared.keys[0]);
        keys.keep();
        const u64 queries = operand(shared_address(shared.queries), QUERY_GROUP_BYTES);
        int stage = step % STAGES, phase = step / STAGES;
        const auto next_stage = [&] { return stage + 1 == STAGES ? 0 : stage + 1; };
        const auto next_phase = [&] { return phase + (stage + 1 == STAGES); };
        const auto advance = [&] { held_stage = stage, phase = next_phase(), stage = next_stage(); };
        float tile_sums[OWN_ROWS] = {};  // added while the next tile's first keys are read
        for (;; advance()) {
            if (!holds_weights) shared.loaded[stage].wait(phase);
            bool is_usual, is_too_large;
            for (;; advance()) {
                StageMeta& meta = shared.meta[stage];
                add_to_row_sums(tile_sums);
                pin(softmax.row_sums);
                if constexpr (FP8_QUERIES) multiply_in_fp8(keys.in_stage(stage), queries);
                else multiply_widened(keys.in_stage(stage), queries);
                shared.described[stage].wait(phase);
                tile_flags = meta.tile.flags;
                is_usual = __all_sync(ALL_LANES, !hides_keys(meta.tile) & queries_fit & !(tile_flags & STARTS_SPLIT));
                if (threadIdx.x % 32 == 0) meta.has_decay[warp_in_group()] = false;
                read_row_maxes();
                wait_for_logits();
                if (!is_usual) break;
                write_weights(shared_address(shared.weights[stage]), factor, tile_sums);
                const bool has_next = shared.loaded[next_stage()].has_ended(next_phase());
                fence_async_proxy();
                is_too_large = are_too_large(tile_sums);
                if (named_wait_any(QK_BARRIER, WARPGROUP, is_too_large | !has_next | (tile_flags & ENDS_SPLIT))) break;
                holds_weights = true;
            }
            if (!is_usual || named_wait_any(QK_BARRIER, WARPGROUP, is_too_large)) {
                scale_logits(factor);
                if (!queries_fit) restore_shrunk_rows();
                mask_keys(shared.meta[stage].tile, stage);
                read_row_maxes();
                move_row_maxes(tile_flags, shared.meta[stage]);
                write_weights(shared_address(shared.weights[stage]), 1.0f, tile_sums);
                fence_async_proxy();
            }
            const bool has_next = __all_sync(ALL_LANES, shared.loaded[next_stage()].has_ended(next_phase()));
            holds_weights = has_next && !(tile_flags & ENDS_SPLIT);
            shared.weights_ready[stage].arrive_if(!holds_weights);
            if (__all_sync(ALL_LANES, tile_flags & ENDS_SPLIT)) break;
        }
        add_to_row_sums(tile_sums);
        step = phase * STAGES + stage;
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
            if constexpr (HAS_SHORT_WAY) clear_row_maxes();
            if (!BATCH_INVARIANT || !(first.flags & KEEPS_QUERIES)) {
                queries_fit = stage_queries(call, shared.queries, first, of_queries);
                if (!queries_fit) stage_shrunk_queries(call, shared, first, of_queries);
            }
            softmax.start();
            if constexpr (HAS_SHORT_WAY) {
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
