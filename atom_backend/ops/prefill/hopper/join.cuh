// Joins the partial results of a tile's splits, in their own order, so that the bits do not depend on who does it.

#include "ops/prefill/hopper/layout.cuh"

constexpr int ROW_VECTORS = V_DIM / 8;

// VECTORS vectors of one row, as sums of partial results that are weighted by exp(their LSE - max_lse).
template <int VECTORS>
struct WeightedSum {
    float max_lse = negative_infinity(), weight_sum = 0, acc[VECTORS][8] = {};

    METHOD float weight_of(float lse) const { return fast_exp2((lse - base_of(max_lse)) * LOG2_E); }

    // This is all latency, so it asks for BATCH splits at once, of which the first `splits` exist.
    template <int BATCH>
    METHOD void add(const float2* first_stats, const uint4* first_vector, int splits) {
        float2 stats[BATCH];
        uint4 vectors[BATCH][VECTORS];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            stats[i] = i < splits ? __ldcg(first_stats + i * TILE_ROWS) : float2{negative_infinity(), 0};
#pragma unroll
            for (int v = 0; v < VECTORS; ++v) {
                const uint4* vector = first_vector + i * TILE_ROWS * ROW_VECTORS + v * ROW_VECTORS / VECTORS;
                vectors[i][v] = i < splits ? __ldcg(vector) : uint4{};
            }
        }
        const float old_max = max_lse;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) max_lse = fmaxf(max_lse, stats[i].x);
        const float decay = weight_of(old_max);
        weight_sum *= decay;
#pragma unroll
        for (int j = 0; j < 8 * VECTORS; ++j) acc[j / 8][j % 8] *= decay;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const float weight = weight_of(stats[i].x), factor = weight * stats[i].y;
            weight_sum += weight;
#pragma unroll
            for (int j = 0; j < 4 * VECTORS; ++j) {
                const float2 pair = unpack_float16_pair(reinterpret_cast<const u32*>(vectors[i])[j]);
                acc[j / 4][j % 4 * 2] += factor * pair.x, acc[j / 4][j % 4 * 2 + 1] += factor * pair.y;
            }
        }
    }

    METHOD uint4 rounded(int v) const {
        const float factor = weight_sum == 0 ? 0 : __fdividef(1, weight_sum);
        const auto pair = [&](int j) { return pack_pair<BFLOAT16>(acc[v][j] * factor, acc[v][j + 1] * factor); };
        return {pair(0), pair(2), pair(4), pair(6)};
    }
};

// Writes the rows' outputs and LSEs. `threads` threads call it together.
template <int VECTORS, int BATCH>
DEVICE void join_splits(const Arguments& args, const SplitRows& rows, int thread, int threads) {
    constexpr int SPACING = ROW_VECTORS / VECTORS;  // between a thread's vectors
#pragma unroll 1
    for (u32 place = thread; place < rows.count * SPACING; place += threads) {
        const int row = place / SPACING, vector = place % SPACING;
        WeightedSum<VECTORS> sum;
#pragma unroll 1
        for (int split = 0; split < rows.splits; split += BATCH) {
            const int partial_row = rows.first_partial_row + split * TILE_ROWS + row;
            const uint4* vectors = reinterpret_cast<const uint4*>(args.partial_out + partial_row * V_DIM);
            sum.template add<BATCH>(args.partial_stats + partial_row, vectors + vector, rows.splits - split);
        }
        uint4* out = reinterpret_cast<uint4*>(args.out.at(rows.first_token + row, rows.head)) + vector;
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) out[v * SPACING] = sum.rounded(v);
        if (args.out_lse.first && vector == 0) {
            *args.out_lse.at(rows.first_token + row, rows.head) = sum.max_lse + __logf(sum.weight_sum);
        }
    }
}
