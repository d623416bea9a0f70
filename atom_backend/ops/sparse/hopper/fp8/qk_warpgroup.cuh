// Each of the QK warpgroup's warps holds all the queries in registers, and takes the logits of 16 keys of a tile.

#include "kernels/mla/online_softmax.cuh"
#include "ops/sparse/hopper/fp8/queries.cuh"

constexpr int COLUMN_STEPS = (LATENT + ROPE) / 16, FP8_STEPS = 4 * FP8_CHUNKS;

// A power of two as a pair of bfloat16. The multiplication that takes it picks the half at no cost.
DEVICE u32 upper_half_twice(float power) {
    u32 pair;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
        : "=r"(pair) : "r"(__float_as_uint(power)));
    return pair;
}

// Like one step of `store_transposed`, for numbers that are already rounded.
DEVICE void store_transposed_pairs(u32 address, const u32 (&pairs)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

struct QkWarpgroup : OnlineSoftmax {
    SharedStorage& shared;
    // A thread takes four neighbouring columns of each 16 in fp8, of queries and keys alike. Their order is nothing to
    // a sum. A 16-bit rope keeps the MMA's own order.
    uint2 queries[COLUMN_STEPS][HEAD_GROUPS];
    float query_factors[OWN_ROWS];
    float scales[2][SCALES];  // of this thread's two keys

    METHOD void read_queries() {
        if constexpr (BFLOAT16 && !PRODUCER_CONVERTS) {
            convert_queries(shared);
            named_wait(QK_BARRIER, WARPGROUP);
        }
#pragma unroll
        for (int i = 0; i < 2 * HEAD_GROUPS; ++i) query_factors[i] = BFLOAT16 ? shared.query_factors[own_row(i)] : 1.0f;
        const int quarter = threadIdx.x % 4;
#pragma unroll
        for (int k = 0; k < COLUMN_STEPS; ++k)
#pragma unroll
            for (int j = 0; j < HEAD_GROUPS; ++j) {
                const u32* pairs = reinterpret_cast<const u32*>(shared.queries[8 * j + threadIdx.x % 32 / 4]) + 8 * k;
                if (k < FP8_STEPS) queries[k][j] = reinterpret_cast<const uint2*>(pairs)[quarter];
                else queries[k][j] = {pairs[quarter], pairs[quarter + 4]};
            }
    }

    METHOD void read_scales(int stage) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const char* key = shared.keys[stage][own_key(2 * h)];
            if constexpr (FORMAT == DEEPSEEK_V32) {
                const float4 four = *reinterpret_cast<const float4*>(key + V32_SCALES_OFFSET);
                scales[h][0] = four.x, scales[h][1] = four.y, scales[h][2] = four.z, scales[h][3] = four.w;
            } else if constexpr (FORMAT == DEEPSEEK_V4) {
                const uint2 exponents = *reinterpret_cast<const uint2*>(key + V4_ROW_BYTES);
#pragma unroll
                for (int i = 0; i < SCALES; ++i)
                    scales[h][i] = __uint_as_float(permute(i < 4 ? exponents.x : exponents.y, 0x4440 + i % 4) << 23);
            } else {
                scales[h][0] = 1.0f;
            }
        }
    }

    template <bool IS_BFLOAT16>
    METHOD void add_mmas(float (&acc)[LOGITS], const u32 (&keys)[4], int k) {
#pragma unroll
        for (int j = 0; j < HEAD_GROUPS; ++j)
            mma_m16n8k16<IS_BFLOAT16>(acc + 4 * j, keys, queries[k][j].x, queries[k][j].y);
    }

    METHOD void multiply(int stage) {
        const int lane = threadIdx.x % 32;
        const u32 keys = shared_address(shared.keys[stage][16 * warp_in_group() + lane % 16]) + lane / 16 * 16;
        float of_fp8[LOGITS] = {};
#pragma unroll
        for (int group = 0; group < SCALES; ++group) {
            float acc[LOGITS] = {};
#pragma unroll
            for (int k = 4 * GROUP_CHUNKS * group; k < 4 * GROUP_CHUNKS * (group + 1); k += 2) {
                u32 bytes[4];
                load_16x16(bytes, keys + 16 * k);
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    u32 pairs[4];
                    widen_fp8(pairs[0], pairs[2], bytes[2 * i]);
                    widen_fp8(pairs[1], pairs[3], bytes[2 * i + 1]);
                    add_mmas<false>(acc, pairs, k + i);
                }
            }
#pragma unroll
            for (int i = 0; i < 4 * HEAD_GROUPS; ++i) of_fp8[i] += acc[i] * scales[i / 2 % 2][group];
        }
        float of_rope[LOGITS] = {};
#pragma unroll
        for (int k = FP8_STEPS; k < COLUMN_STEPS; ++k) {
            u32 pairs[4];
            load_16x16(pairs, keys + PACKED_ROPE_OFFSET + 32 * (k - FP8_STEPS));
            add_mmas<BFLOAT16>(of_rope, pairs, k);
        }
#pragma unroll
        for (int i = 0; i < 4 * HEAD_GROUPS; ++i) logits[i] = of_fp8[i] * query_factors[row_index(i)] + of_rope[i];
    }

    // V4's scales are powers of two, so the weights are rounded once and then scaled in pairs. A store takes four
    // pairs, which with one group of heads are those of two copies.
    METHOD void store_v4_weights(u32 weights) {
        constexpr int PAIRS = 2 * HEAD_GROUPS, HALVES_APART = HEAD_GROUPS == 1 ? WEIGHTS_BYTES : BLOCK_BYTES;
        const int lane = threadIdx.x % 32;
        weights += lane / 16 * HALVES_APART + swizzled_offset(lane % 8, 2 * warp_in_group() + lane / 8 % 2);
        const float lift = power_of_two(WEIGHT_LIFT);
        u32 rounded[PAIRS];
#pragma unroll
        for (int i = 0; i < PAIRS; ++i) rounded[i] = pack_pair<true>(logits[2 * i] * lift, logits[2 * i + 1] * lift);
#pragma unroll
        for (int first = 0; first < WEIGHT_COPIES; first += 4 / PAIRS) {
            u32 scaled[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int copy = first + i / PAIRS;  // the last is the rope's, a value without a bias
                const u32 scale = copy < SCALES ? upper_half_twice(scales[i % 2][copy]) : power_pair(-BIAS);
                scaled[i] = multiply_pairs(rounded[i % PAIRS], scale);
            }
            store_transposed_pairs(weights + first * WEIGHTS_BYTES, scaled);
        }
    }

    METHOD void store_scaled_weights(u32 weights) {
        if constexpr (FORMAT == DEEPSEEK_V4) return store_v4_weights(weights);
#pragma unroll
        for (int copy = 0; copy < SCALES; ++copy) {
            float scaled[LOGITS] = {};
#pragma unroll
            for (int i = 0; i < 4 * HEAD_GROUPS; ++i)
                scaled[i] = logits[i] * power_of_two(WEIGHT_LIFT) * scales[i / 2 % 2][copy];
            store_transposed<BFLOAT16, TILE_ROWS>(weights + copy * WEIGHTS_BYTES, BLOCK_BYTES, scaled);
        }
    }

    // Returns the tile's flags.
    METHOD int take_logits(int stage, float factor) {
        const bool seen[2] = {shared.seen[stage][own_key(0)], shared.seen[stage][own_key(2)]};
        const int flags = shared.meta[stage].tile.flags;
        read_scales(stage);
        multiply(stage);
#pragma unroll
        for (int i = 0; i < LOGITS; ++i)
            logits[i] = i < 4 * HEAD_GROUPS && seen[i / 2 % 2] ? __fmul_rn(logits[i], factor) : negative_infinity();
        return flags;
    }

    // Goes on for as long as the split's next tile has arrived, and leaves `step` at the last one, whose flags it
    // returns. The PV warpgroups' MMAs would slow the QK warpgroup's, whereas its softmax mostly waits. So they get a
    // tile's weights only once the next tile's logits are taken.
    METHOD int attend_arrived_tiles(u32& step, float factor) {
        for (bool holds_weights = false;; holds_weights = true, ++step) {
            const int stage = step % STAGES, flags = take_logits(stage, factor);
            pin(logits);
            if (holds_weights) shared.weights_ready[(step - 1) % STAGES].arrive();
            update_softmax({flags}, shared.meta[stage]);
#pragma unroll
            for (int i = 4 * HEAD_GROUPS; i < LOGITS; ++i) logits[i] = 0.0f;  // so that their powers are not computed
            shared.empty[(step - 2) % STAGES].wait((step - 2) / STAGES);  // as phase -1 in the first two steps
            const bool next_has_arrived = shared.loaded[(step + 1) % STAGES].has_ended((step + 1) / STAGES);
            store_scaled_weights(shared_address(shared.weights[step % 2]));
            count_weights();
            if (flags & ENDS_SPLIT || !next_has_arrived) return flags;
        }
    }

    // Returns the split's last step.
    METHOD u32 attend_split(u32 step, float factor) {
        for (;; ++step) {
            shared.loaded[step % STAGES].wait(step / STAGES);
            const int flags = attend_arrived_tiles(step, factor);
            shared.weights_ready[step % STAGES].arrive();
            if (flags & ENDS_SPLIT) return step;
        }
    }

    METHOD void run(const TokenSchedule& schedule) {
        const Factors factors = factors_of(call);
        const float sink = sink_of(call, first_row_of(0) + max(softmax.row_to_finish(), 0));
        for (u32 step = 0, splits = 0; share_of(schedule, splits).token >= 0; ++splits, ++step) {
            (PRODUCER_CONVERTS ? shared.queries_converted : shared.queries_loaded).wait(splits);
            read_queries();
            shared.queries_free.arrive();
            softmax.start();
            step = attend_split(step, factors.of_logits);
            StageMeta& meta = shared.meta[step % STAGES];
            epilogue(meta.tile, meta, factors.of_values * power_of_two(BIAS - WEIGHT_LIFT), [&](int) { return sink; });
            shared.factors_ready[splits % STAGES].arrive();
        }
    }
};
