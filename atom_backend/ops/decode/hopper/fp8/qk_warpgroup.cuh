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

    METHOD void multiply(int stage) {
        const int lane = threadIdx.x % 32, key = 16 * warp_in_group() + lane % 16;
        const u32 keys = shared_address(shared.keys[stage]) + key * ROW_BYTES + lane / 16 * 16;
        const u64 queries = operand(shared_address(shared.queries), QUERY_GROUP_BYTES);
        if constexpr (FP8_QUERIES) multiply_in_fp8(keys, queries);
        else multiply_widened(keys, queries);
        wgmma_wait();
        pin(logits);
    }

    METHOD void restore_shrunk_rows() {
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) logits[i] = __fmul_rn(logits[i], shared.shrunk_by[own_row(row_index(i))]);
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
            if (!BATCH_INVARIANT || !(first.flags & KEEPS_QUERIES)) {
                queries_fit = stage_queries(call, shared.queries, first, of_queries);
                if (!queries_fit) stage_shrunk_queries(call, shared, first, of_queries);
            }
            softmax.start();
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
                holds_weights = has_next && !(tile.flags & ENDS_SPLIT);
                held_stage = stage;
                shared.weights_ready[stage].arrive_if(!holds_weights);
                count_weights();
                if (tile.flags & ENDS_SPLIT) {
                    epilogue(tile, shared.meta[stage], factors.of_values);
                    break;
                }
            }
            shared.factors_ready[splits % STAGES].arrive();
        }
    }
};
