// The scorer widens each tile's keys in registers, takes their logits, and leaves the summers the softmax weights.

#include "decode/hopper/fp8/queries.cuh"
#include "decode/hopper/weigher.cuh"

struct Scorer : Weigher {
    Shared& shared;

    // 64 columns of this warp's 16 keys.
    static METHOD void read_chunk(u32 (&bytes)[8], u32 keys, int chunk) {
        load_16x16(bytes, keys + 64 * chunk);
        load_16x16(bytes + 4, keys + 64 * chunk + 32);
    }

    // One chunk is widened while the tensor cores take the one before, and the next is being read.
    METHOD void multiply(int stage, u32 pending) {
        const int lane = threadIdx.x % 32, key = 16 * warp_in_group() + lane % 16;
        const u32 keys = shared_address(shared.keys[stage]) + key * ROW_BYTES + lane / 16 * 16;
        const u64 queries = operand(shared_address(shared.queries), QUERY_GROUP_BYTES);
        u32 bytes[8];
        read_chunk(bytes, keys, 0);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            if (chunk >= SCORER_DEPTH) wait_for_products<SCORER_DEPTH - 1>();
            u32 pairs[16];
#pragma unroll
            for (int i = 0; i < 8; ++i) widen_fp8(pairs[i / 2 * 4 + i % 2], pairs[i / 2 * 4 + i % 2 + 2], bytes[i]);
            pin(pairs);
            if (chunk + 1 < CHUNKS) read_chunk(bytes, keys, chunk + 1);
            begin_products();
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                const u64 columns = queries + (chunk * BLOCK_BYTES + k * 32) / 16;
                if (chunk == 0 && k == 0) product_from_registers<false, false>(logits, pairs, columns);
                else product_from_registers<false, true>(logits, pairs + 4 * k, columns);
            }
            commit_products();
#if SIGNAL_AT >= 0
            if (chunk == SIGNAL_AT)
                asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(pending) : "memory");
#endif
        }
        wait_for_products();
        pin(logits);
    }

    METHOD void run() {
        const Factors factors = factors_of(call);
        const float of_queries = query_factor(factors.of_logits), of_products = factors.of_logits / of_queries;
        u32 pending = 0;
        for (u32 step = 0, runs = 0;; ++runs) {
            shared.described[step % STAGES].wait(step / STAGES);
            const Tile first = shared.notes[step % STAGES].tile;
            if (first.flags & NO_MORE_TILES) return shared.weights_ready[step % STAGES].arrive_as_warp();
            stage_queries(call, shared.queries, first, of_queries);
            softmax.start();
            for (;;) {
                const int stage = step % STAGES;
                shared.described[stage].wait(step / STAGES);
                shared.loaded[stage].wait(step / STAGES);
                multiply(stage, pending);
                const Tile tile = shared.notes[stage].tile;
                scale_logits(of_products);
                hide_unseen_keys(tile);
                store_weights(tile, shared.notes[stage], shared_address(shared.weights[stage]), BLOCK_BYTES);
                ++step;
#if SIGNAL_AT >= 0
                __syncwarp();
                pending = 0;
                if (threadIdx.x % 32 == 0) {
                    u32 ended;
                    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(ended) : "r"(shared_address(&shared.loaded[step % STAGES])), "r"(step / STAGES & 1) : "memory");
                    if (ended && !(tile.flags & ENDS_RUN)) pending = shared_address(&shared.weights_ready[stage]);
                    else shared.weights_ready[stage].arrive();
                }
                __syncwarp();
#else
                shared.weights_ready[stage].arrive_as_warp();
#endif
                count_weights();
                if (tile.flags & ENDS_RUN) {
                    end_run(tile, shared.notes[stage], factors.of_values);
                    break;
                }
            }
            shared.factors_ready[runs % STAGES].arrive_as_warp();
        }
    }
};
