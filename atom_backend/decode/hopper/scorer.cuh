// The scorer turns each tile of keys into softmax weights, and keeps the query rows' statistics.

#include "decode/hopper/softmax.cuh"

constexpr int LOGITS = TILE_ROWS / 2;  // that one thread holds

struct Scorer {
    const Call& call;
    Shared& shared;
#if TILE_ROWS == 64
    WideSoftmax softmax;
#else
    NarrowSoftmax softmax;
#endif
    float logits[LOGITS];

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
        commit_products();
    }

    METHOD void hide_unseen_keys(const Tile& tile) {
        const int seen_by_all = call.causal ? tile.length - tile.span.tokens + 1 : tile.length;
        if (tile.first_key + TILE_KEYS <= seen_by_all) return;
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) {
            const int token = call.heads.quotient(tile.first_row + own_row(row_index(i)));
            const int visible = min(seen_by_all + token, tile.length);
            if (own_key(i) >= visible - tile.first_key) logits[i] = negative_infinity();
        }
    }

    // The weights take the place of the rope.
    METHOD void weigh(const Tile& tile, int stage) {
        float highest[OWN_ROWS];
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) highest[i] = negative_infinity();
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) highest[row_index(i)] = fmaxf(highest[row_index(i)], logits[i]);
        const bool moved = softmax.follow(shared, shared.notes[stage], highest);
        if (threadIdx.x % 32 == 0) shared.notes[stage].has_decay[warp_in_group()] = moved && !(tile.flags & STARTS_RUN);
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) logits[i] = fast_exp2(logits[i] - softmax.tops[row_index(i)]);
        const u32 weights = shared_address(shared.keys[stage]) + WEIGHTS_OFFSET;
        if constexpr (WIDE) store_64_columns<BFLOAT16>(weights, group_bytes(BACK), logits);
        else store_transposed<BFLOAT16, TILE_ROWS>(weights, group_bytes(BACK), logits);
        fence_async_proxy();
        shared.weights_ready[stage].arrive_as_warp();
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) softmax.totals[row_index(i)] += logits[i];
    }

    // Writes each row's LSE, and leaves the summers its factor and destination.
    METHOD void end_run(const Tile& tile, StageNotes& notes, float value_factor) {
        const int own = softmax.row_to_finish(), row = tile.first_row + max(own, 0);
        const float sink = tile.flags & TAKES_SINK ? sink_of(call, row) : negative_infinity();
        const RowStats stats = softmax.finish(shared);
        if (own < 0) return;
        notes.factor[own] = 0.0f;
        notes.out[own] = nullptr;
        if (row >= tile.span.tokens * call.heads.value) return;

        float lse = sink;
        if (stats.total != 0.0f) {
            const float keys_lse = (stats.top + __log2f(stats.total)) * LN_2, top = fmaxf(keys_lse, sink);
            const float keys_mass = __expf(keys_lse - top), mass = keys_mass + __expf(sink - top);
            notes.factor[own] = value_factor * __fdividef(keys_mass, mass * stats.total);
            lse = top + __logf(mass);
        }
        const Destination to =
            tile.slot < 0 ? destination_of(call, tile.span.first_token, row)
                          : Destination{piece_row(call, tile.slot, own), &piece_stats(call, tile.slot, own)->lse};
        notes.out[own] = to.out;
        if (to.lse) *to.lse = lse;
    }

    METHOD void run() {
        const float cache_factor = call.kv_scale ? *call.kv_scale : 1.0f;
        const float logit_factor = (call.q_scale ? *call.q_scale : 1.0f) * cache_factor * call.logit_scale * LOG2_E;
        softmax.start();
        for (u32 step = 0, runs = 0;; ++step) {
            const int stage = step % STAGES;
            shared.loaded[stage][FRONT].wait(step / STAGES);
            const Tile tile = shared.notes[stage].tile;
            if (tile.flags & NO_MORE_TILES) return shared.weights_ready[stage].arrive_as_warp();

            pin(logits);
            multiply<FRONT>(tile, stage);
            shared.loaded[stage][BACK].wait(step / STAGES);
            multiply<BACK>(tile, stage);
            wait_for_products();
            pin(logits);
            if (tile.flags & ENDS_RUN) shared.queries_free.arrive_as_warp();
#pragma unroll
            for (int i = 0; i < LOGITS; ++i) logits[i] = __fmul_rn(logits[i], logit_factor);
            hide_unseen_keys(tile);
            weigh(tile, stage);
            if (tile.flags & ENDS_RUN) {
                end_run(tile, shared.notes[stage], cache_factor * call.value_scale);
                shared.factors_ready[runs++ % STAGES].arrive_as_warp();
                softmax.start();
            }
        }
    }
};
