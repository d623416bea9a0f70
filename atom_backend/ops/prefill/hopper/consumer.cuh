// A consumer warpgroup: takes its 64 rows of each tile through the keys.

#include "ops/prefill/hopper/epilogue.cuh"

class Consumer {
    using Queries = u32[Q_IN_REGISTERS ? QK_DIM / 4 : 1];

    const Arguments& args;
    SharedStorage& shared;
    const int warp;  // among the consumers
    u32 q_uses = 0, kv_uses = 0;

    // The two warpgroups take turns to issue their wgmmas, through the named barriers 1 and 2.
    METHOD void await_turn() { named_wait(1 + warp / 4, 2 * WARPGROUP); }
    METHOD void pass_turn() { named_arrive(2 - warp / 4, 2 * WARPGROUP); }

    METHOD void load_queries(Queries& queries) {
        shared.q_ring.wait_until_full(q_uses);
        if constexpr (Q_IN_REGISTERS) {
            const int lane = threadIdx.x % 32;
#pragma unroll
            for (int step = 0; step < QK_DIM / 16; ++step) {
                const u32 panel = shared_address(shared.q) + step / 4 * Q_PANEL_BYTES;
                load_16x16(queries + 4 * step, swizzled(panel, warp * WARP_ROWS + lane % 16, step % 4 * 2 + lane / 16));
            }
        }
    }

    // Multiplies 16 columns of Q and K.
    template <bool ADD>
    METHOD void issue_score_step(Scores& scores, const Queries& queries, u32 use, int step) {
        const auto offset = [&](int panel_bytes) { return (step / 4 * panel_bytes + step % 4 * 32) / 16; };
        const u64 k = operand(shared_address(shared.k[use % STAGES]), BLOCK_BYTES) + offset(KV_PANEL_BYTES);
        if constexpr (Q_IN_REGISTERS) {
            wgmma_rs_n128<BFLOAT16, NEITHER, ADD>(scores, queries + 4 * step, k);
        } else {
            const u64 q = operand(shared_address(shared.q) + warp / 4 * 64 * ROW_BYTES, BLOCK_BYTES);
            wgmma_ss<BFLOAT16, NEITHER, ADD>(scores, q + offset(Q_PANEL_BYTES), k);
        }
    }

    METHOD void issue_scores(Scores& scores, const Queries& queries, u32 use) {
        wgmma_fence();
        issue_score_step<false>(scores, queries, use, 0);
#pragma unroll
        for (int step = 1; step < QK_DIM / 16; ++step) issue_score_step<true>(scores, queries, use, step);
        wgmma_commit();
    }

    METHOD void issue_values(OnlineSoftmax& softmax, const Weights& weights, u32 use) {
        const u64 v = transposed_operand(shared_address(shared.v[use % STAGES]), KV_PANEL_BYTES);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < TILE_KEYS / 16; ++step) {
#pragma unroll
            for (int panel = 0; panel < V_PANELS; panel += 2) {
                const u64 part = v + (panel * KV_PANEL_BYTES + step * 16 * ROW_BYTES) / 16;
                wgmma_rs_n128<BFLOAT16, TRANSPOSED_SECOND, true>(softmax.acc + panel * 32, weights + 4 * step, part);
            }
        }
        wgmma_commit();
    }

    // Leaves the weights of the last key tile, whose values are still to be added.
    METHOD void go_through_keys(const Work& work, int keys, OnlineSoftmax& softmax, Weights& weights) {
        const int unmasked = uniform(min(keys, work.reach + warp * WARP_ROWS));  // keys that all the warp's rows see
        Queries queries;
        Scores scores;
        float decay[2];
        CarriedSums carried;

        load_queries(queries);
        shared.k_ring.wait_until_full(kv_uses);
        await_turn();
        issue_scores(scores, queries, kv_uses);
        pass_turn();
        wgmma_wait();
        pin(scores);
        shared.k_ring.release(kv_uses);
        if (Q_IN_REGISTERS) shared.q_ring.release(q_uses++);
        if (TILE_KEYS > unmasked) mask(scores, work, warp, 0);
        softmax.update<true>(scores, args, decay);
        softmax.exponentiate(scores, args.scale_log2);
        round_weights(weights, scores);

#pragma unroll 1
        for (int first_key = TILE_KEYS; first_key < keys; first_key += TILE_KEYS, ++kv_uses) {
            pin(weights);
            pin(softmax.acc);
            shared.k_ring.wait_until_full(kv_uses + 1);
            await_turn();
            issue_scores(scores, queries, kv_uses + 1);
            shared.v_ring.wait_until_full(kv_uses);
            issue_values(softmax, weights, kv_uses);
            pass_turn();

            wgmma_wait<1>();
            pin(scores);
            shared.k_ring.release(kv_uses + 1);
            if (first_key + TILE_KEYS > unmasked) mask(scores, work, warp, first_key);
            softmax.update(scores, args, decay);

            wgmma_wait();
            pin(softmax.acc);
            shared.v_ring.release(kv_uses);
            softmax.rescale(decay);
            softmax.exponentiate(scores, args.scale_log2);
            round_weights(weights, scores);
            carried.take_if_due(softmax, first_key);
        }
        carried.add_to(softmax, keys);
        if (!Q_IN_REGISTERS) shared.q_ring.release(q_uses++);
    }

    METHOD void add_last_values(OnlineSoftmax& softmax, Weights& weights) {
        pin(weights);
        pin(softmax.acc);
        shared.v_ring.wait_until_full(kv_uses);
        await_turn();
        issue_values(softmax, weights, kv_uses);
        pass_turn();
        wgmma_wait();
        pin(softmax.acc);
        shared.v_ring.release(kv_uses++);
    }

    METHOD void attend(const Work& work) {
        const int keys = uniform(work.keys);
        OnlineSoftmax softmax;
        Weights weights;
        softmax.clear();
        if (keys) go_through_keys(work, keys, softmax, weights);
        const OtherSides others(args, work, warp);  // their loads overlap the last wgmma
        if (keys) add_last_values(softmax, weights);
        finish_tile(args, shared, work, warp, softmax, others);
    }

    // For a tile in which this warpgroup has no rows: leaves the tensor cores to the other, and only keeps in step.
    METHOD void stand_by(int keys) {
        if (!keys) return;
        shared.q_ring.wait_until_full(q_uses);
        shared.q_ring.release(q_uses++);
        await_turn(), pass_turn();
#pragma unroll 1
        for (int first_key = 0; first_key < keys; first_key += TILE_KEYS, ++kv_uses) {
            shared.k_ring.wait_until_full(kv_uses);
            shared.k_ring.release(kv_uses);
            await_turn(), pass_turn();
            shared.v_ring.wait_until_full(kv_uses);
            shared.v_ring.release(kv_uses);
        }
    }

  public:
    METHOD Consumer(const Arguments& args, SharedStorage& shared, int warp) : args(args), shared(shared), warp(warp) {}

    METHOD void run() {
        if (warp >= 4) pass_turn();
        for (u32 works = 0;; ++works) {
            const Work& work = shared.work[works % WORK_STAGES];
            shared.work_ring.wait_until_full(works);
            const int rows = uniform(work.rows);
            if (rows == 0) break;
            if (warp >= 4 && rows <= TILE_ROWS / 2) stand_by(uniform(work.keys));
            else attend(work);
            shared.work_ring.release(works);
        }
        if (warp < 4) await_turn();  // leaves no barrier half complete
    }
};
