// The scorer turns each tile into softmax weights, [64 keys] x [TILE_ROWS query rows], and keeps the rows' statistics.

#include "decode/hopper/stages.cuh"

constexpr int ROW_PAIRS = TILE_ROWS / 8;  // that one thread holds
constexpr float NO_TOP = -1e30f;          // finite, so that a row without keys makes no NaN
// A row's top follows its logits only once one passes it by this much, in log2. Most tiles then need no reduction.
constexpr float HEADROOM = HEADROOM_LOG2;

// Reduces each of the thread's rows over its warp's keys, and writes the results to `by_row`.
template <class Reduce>
DEVICE void reduce_in_warp(float2 (&mine)[ROW_PAIRS], float* by_row, Reduce reduce) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
#pragma unroll
        for (int j = 0; j < ROW_PAIRS; ++j) {
            mine[j].x = reduce(mine[j].x, __shfl_xor_sync(ALL_LANES, mine[j].x, distance));
            mine[j].y = reduce(mine[j].y, __shfl_xor_sync(ALL_LANES, mine[j].y, distance));
        }
#pragma unroll
    for (int j = 0; j < ROW_PAIRS; ++j)
        if (threadIdx.x % 32 < 4) own_rows(by_row, j) = mine[j];
    named_wait(AMONG_SCORERS, WARPGROUP);
}

struct Scorer {
    const Call& call;
    Shared& shared;
    const int thread = threadIdx.x % WARPGROUP, warp = thread / 32;
    float logits[TILE_ROWS / 2];
    float2 tops[ROW_PAIRS], totals[ROW_PAIRS];  // totals cover this thread's keys only
    float kept_top;                             // thread r also keeps the top of row r

    METHOD void start_run() {
        kept_top = NO_TOP;
#pragma unroll
        for (int j = 0; j < ROW_PAIRS; ++j) tops[j] = {NO_TOP, NO_TOP}, totals[j] = {0.0f, 0.0f};
    }

    METHOD void multiply(int stage) {
        const u64 keys = operand(shared_address(shared.keys[stage]), GROUP_BYTES);
        const u64 queries = operand(shared_address(shared.queries), GROUP_BYTES);
        fence_async_proxy();
        pin(logits);
        begin_products();
        product<BFLOAT16, false, false>(logits, keys, queries);
#pragma unroll
        for (int k = 1; k < 4 * CHUNKS; ++k) {
            const int offset = (k / 4 * BLOCK_BYTES + k % 4 * 32) / 16;
            product<BFLOAT16, false, true>(logits, keys + offset, queries + offset);
        }
        commit_products();
        wait_for_products();
        pin(logits);
    }

    METHOD void hide_unseen_keys(const Tile& tile) {
        const int cached = call.causal ? tile.length - tile.span.tokens : tile.length;  // keys that every row sees
        if (tile.first_key + TILE_KEYS <= cached) return;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const int key = tile.first_key + 16 * warp + 8 * h + thread % 32 / 4;
            const int first_viewer = key < tile.length ? max(key - cached, 0) * call.heads.value : 0x7fffffff;
            const int hidden_rows = first_viewer - tile.first_row - 2 * (thread % 4);
#pragma unroll
            for (int j = 0; j < ROW_PAIRS; ++j)
#pragma unroll
                for (int e = 0; e < 2; ++e)
                    if (8 * j + e < hidden_rows) logits[4 * j + 2 * h + e] = negative_infinity();
        }
    }

    // Returns whether any top moved. Each row decides for itself, so its bits do not depend on the others.
    METHOD bool follow_tops(StageNotes& notes) {
        float2 highest[ROW_PAIRS];
        bool passes = false;
#pragma unroll
        for (int j = 0; j < ROW_PAIRS; ++j) {
            highest[j] = {fmaxf(logits[4 * j], logits[4 * j + 2]), fmaxf(logits[4 * j + 1], logits[4 * j + 3])};
            passes |= (highest[j].x - tops[j].x > HEADROOM) | (highest[j].y - tops[j].y > HEADROOM);
        }
        if (!named_wait_any(AMONG_SCORERS, WARPGROUP, passes)) return false;

        reduce_in_warp(highest, shared.warp_tops[warp], [](float a, float b) { return fmaxf(a, b); });
        if (thread < TILE_ROWS) {
            const auto& of_warp = shared.warp_tops;
            float top = fmaxf(fmaxf(of_warp[0][thread], of_warp[1][thread]), fmaxf(of_warp[2][thread], of_warp[3][thread]));
            top = top - kept_top > HEADROOM ? top : kept_top;
            notes.decay[thread] = fast_exp2(kept_top - top);
            shared.tops[thread] = kept_top = top;
        }
        named_wait(AMONG_SCORERS, WARPGROUP);
#pragma unroll
        for (int j = 0; j < ROW_PAIRS; ++j) {
            const float2 decay = own_rows(notes.decay, j);
            tops[j] = own_rows(shared.tops, j);
            totals[j] = {__fmul_rn(totals[j].x, decay.x), __fmul_rn(totals[j].y, decay.y)};
        }
        return true;
    }

    METHOD void store_weights(int stage) {
#pragma unroll
        for (int j = 0; j < ROW_PAIRS; ++j) {
#pragma unroll
            for (int i = 0; i < 4; ++i) logits[4 * j + i] = fast_exp2(logits[4 * j + i] - (i % 2 ? tops[j].y : tops[j].x));
            totals[j].x += logits[4 * j] + logits[4 * j + 2];
            totals[j].y += logits[4 * j + 1] + logits[4 * j + 3];
        }
        store_transposed<BFLOAT16>(shared_address(shared.keys[stage]) + WEIGHTS_OFFSET, GROUP_BYTES, logits);
        fence_async_proxy();
    }

    // Writes each row's LSE, and leaves the summers its factor and destination.
    METHOD void end_run(const Tile& tile, StageNotes& notes, float value_factor) {
        const int row = tile.first_row + thread;
        const float sink = tile.flags & TAKES_SINK ? sink_of(call, row) : negative_infinity();
        reduce_in_warp(totals, shared.warp_totals[warp], [](float a, float b) { return a + b; });
        if (thread >= TILE_ROWS) return;
        notes.factor[thread] = 0.0f;
        notes.out[thread] = nullptr;
        if (row >= tile.span.tokens * call.heads.value) return;

        const auto& of_warp = shared.warp_totals;
        const float total = (of_warp[0][thread] + of_warp[1][thread]) + (of_warp[2][thread] + of_warp[3][thread]);
        float lse = sink;
        if (total != 0.0f) {
            const float keys_lse = (kept_top + __log2f(total)) * LN_2, top = fmaxf(keys_lse, sink);
            const float keys_mass = __expf(keys_lse - top), mass = keys_mass + __expf(sink - top);
            notes.factor[thread] = value_factor * __fdividef(keys_mass, mass * total);
            lse = top + __logf(mass);
        }
        const i64 place = piece_in(tile.slot) * TILE_ROWS + thread;
        const Destination to = tile.slot < 0 ? destination_of(call, tile.span.first_token, row)
                                             : Destination{call.piece_out + place * LATENT, call.piece_lse + place};
        notes.out[thread] = to.out;
        if (to.lse) *to.lse = lse;
    }

    METHOD void run() {
        const float cache_factor = call.kv_scale ? *call.kv_scale : 1.0f;
        const float logit_factor = (call.q_scale ? *call.q_scale : 1.0f) * cache_factor * call.logit_scale * LOG2_E;
        start_run();
        for (int step = 0;; ++step) {
            const int stage = step % STAGES;
            StageNotes& notes = shared.notes[stage];
            shared.loaded[stage].wait(step / STAGES);
            const Tile tile = notes.tile;
            if (tile.flags & NO_MORE_TILES) return named_arrive(WEIGHTS_READY + stage, SCORER_AND_SUMMERS);

            multiply(stage);
            if (tile.flags & ENDS_RUN) shared.queries_free.arrive();
#pragma unroll
            for (int i = 0; i < TILE_ROWS / 2; ++i) logits[i] = __fmul_rn(logits[i], logit_factor);
            hide_unseen_keys(tile);
            // Its barrier also keeps the weights from overwriting a rope that another warp still reads.
            const bool moved = follow_tops(notes);
            if (thread == 0) notes.has_decay = moved && !(tile.flags & STARTS_RUN);
            store_weights(stage);
            named_arrive(WEIGHTS_READY + stage, SCORER_AND_SUMMERS);
            if (tile.flags & ENDS_RUN) {
                end_run(tile, notes, cache_factor * call.value_scale);
                named_arrive(FACTORS_READY + stage, SCORER_AND_SUMMERS);
                start_run();
            }
        }
    }
};
