// The online softmax: scales a tile's logits, turns them into weights, and ends each split with its rows' LSE.

#include "kernels/mla/row_stats.cuh"

constexpr int LOGITS = TILE_ROWS / 2;  // that one thread holds

// What the products of the stored numbers are multiplied by. Logits come out in log2.
struct Factors {
    float of_logits, of_values;
};

DEVICE Factors factors_of(const Call& call) {
    const float of_cache = call.kv_scale ? *call.kv_scale : 1.0f, of_queries = call.q_scale ? *call.q_scale : 1.0f;
    return {of_queries * of_cache * call.logit_scale * LOG2_E, of_cache * call.value_scale};
}

struct OnlineSoftmax {
    const Call& call;
    SoftmaxScratch& scratch;
#if WIDE
    WideSoftmax softmax;
#else
    NarrowSoftmax softmax;
#endif
    float logits[LOGITS];

    METHOD void scale_logits(float factor) {
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) logits[i] = __fmul_rn(logits[i], factor);
    }

    // Has no branch, after which the warp would have to meet again.
    static METHOD void tell_decay(StageMeta& meta, bool has_decay) {
        asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; @p st.shared.u32 [%0], %1; }"
                     ::"r"(shared_address(meta.has_decay + warp_in_group())), "r"(u32(has_decay)), "r"(threadIdx.x % 32)
                     : "memory");
    }

#if LAZY_MAX
    // Stores and counts the weights of unscaled logits without looking for a new max. No weight exceeds its thread's
    // sum, so the sums show whether one was needed. Then, or for a NaN, this returns false in the whole warp, with the
    // logits and the rows' sums as they were. `factor` must be positive.
    METHOD bool try_old_max(StageMeta& meta, float factor, u32 to, u32 group_bytes) {
        constexpr float LARGEST_SUM = 4 << int(HEADROOM);
        static_assert(LARGEST_SUM <= 65504.0f, "float16 must hold every weight");
        float sums[OWN_ROWS];
        tell_decay(meta, false);
#pragma unroll
        for (int k = 0; k < LOGITS / 8; ++k) {
            float weights[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int row = row_index(i);
                weights[i] = fast_exp2(fmaf(logits[8 * k + i], factor, -softmax.row_maxes[row]));
                sums[row] = k == 0 && i == 2 * row ? weights[i] : sums[row] + weights[i];
            }
            store_16x16<BFLOAT16_WEIGHTS>(to + offset_of_16x16(k, group_bytes), weights);
        }
        const bool fits = __all_sync(ALL_LANES, (sums[0] <= LARGEST_SUM) & (sums[1] <= LARGEST_SUM));
        fence_async_proxy();
        if (__builtin_expect(!fits, 0)) return false;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) softmax.row_sums[0][i] += sums[i];
        return true;
    }
#endif

    // Takes scaled and masked logits. Without LAZY_MAX, no QK warp reads the stage's keys afterwards.
    METHOD void move_row_maxes(int flags, StageMeta& meta) {
        float highest[OWN_ROWS];
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) highest[i] = negative_infinity();
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) highest[row_index(i)] = fmaxf(highest[row_index(i)], logits[i]);
        const bool moved = softmax.update_max(scratch, meta, highest);
        if constexpr (THIRD_BACK && !WIDE) tell_decay(meta, moved & !(flags & STARTS_SPLIT));
        else if (threadIdx.x % 32 == 0) meta.has_decay[warp_in_group()] = moved && !(flags & STARTS_SPLIT);
    }

    // The weights take the place of the logits.
    METHOD void update_softmax(const Tile& tile, StageMeta& meta) {
        move_row_maxes(tile.flags, meta);
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) logits[i] = fast_exp2(logits[i] - softmax.row_maxes[row_index(i)]);
    }

    // Stores the weights as an operand of TILE_ROWS rows, whose blocks lie `group_bytes` apart.
    METHOD void store_weights(const Tile& tile, StageMeta& meta, u32 weights, u32 group_bytes) {
        update_softmax(tile, meta);
        if constexpr (WIDE) store_64_columns<BFLOAT16_WEIGHTS>(weights, group_bytes, logits);
        else store_transposed<BFLOAT16_WEIGHTS, TILE_ROWS>(weights, group_bytes, logits);
        fence_async_proxy();
    }

    METHOD void count_weights() {
#pragma unroll
        for (int i = 0; i < LOGITS; ++i) softmax.row_sum_of(i) += logits[i];
    }

    METHOD void epilogue(const Tile& tile, StageMeta& meta, float value_factor) {
        epilogue(tile, meta, value_factor, [&](int row) { return sink_of(call, row); });
    }

    // Writes each row's LSE, and leaves the PV warpgroups its factor and destination.
    template <class SinkOfRow>
    METHOD void epilogue(const Tile& tile, StageMeta& meta, float value_factor, SinkOfRow sink_of_row) {
        const int own = softmax.row_to_finish(), row = tile.first_row + max(own, 0);
        const float sink = tile.flags & TAKES_SINK ? sink_of_row(row) : negative_infinity();
        const RowPlace place = place_of(call, tile.span.first_token, row);
        const RowStats stats = softmax.finish(scratch);
        if (own < 0) return;
        meta.factor[own] = 0.0f;
        meta.out[own] = nullptr;
#if BATCH_INVARIANT
        meta.largest[own] = 0;
#endif
        if (!place.exists || row >= tile.span.tokens * call.heads.value) return;

        float lse = sink;
        if (stats.row_sum != 0.0f) {
            const float keys_lse = (stats.row_max + __log2f(stats.row_sum)) * LN_2, row_max = fmaxf(keys_lse, sink);
            const float keys_mass = __expf(keys_lse - row_max), mass = keys_mass + __expf(sink - row_max);
            meta.factor[own] = value_factor * __fdividef(keys_mass, mass * stats.row_sum);
            lse = row_max + __logf(mass);
        }
#if BATCH_INVARIANT
        meta.lse[own] = lse;
        meta.out[own] = partial_row(call, tile.slot, own);
#else
        const Destination to =
            tile.slot < 0 ? destination_of(call, place.first_token, place.row)
                          : Destination{partial_row(call, tile.slot, own), &partial_stats(call, tile.slot, own)->lse};
        meta.out[own] = to.out;
        if (to.lse) *to.lse = lse;
#endif
    }
};
