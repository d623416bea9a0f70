// The one order in which a batch-invariant row's pieces are summed, whichever kernel does it: each chapter's pieces
// first, then the chapters in turn. Every rounding is spelled out, and an empty piece or chapter changes no bit.

#include "ops/decode/hopper/invariant/pieces.cuh"

constexpr int ROW_VECTORS = LATENT / 8;

DEVICE const uint4* piece_vector(const Call& call, int slot, int row, int vector) {
    return reinterpret_cast<const uint4*>(piece_row(call, slot, row)) + vector;
}

// One output vector, as a sum of pieces that are weighted by exp(their LSE - top).
struct OrderedMix {
    float top = -3e38f;  // finite, so that empty pieces make no NaN
    float total = 0.0f, sums[8] = {};

    METHOD float weight_of(float lse) const { return fast_exp2(__fmul_rn(lse - top, LOG2_E)); }

    METHOD void add_chapter(const OrderedMix& chapter) {
        const float old_top = top;
        top = fmaxf(top, chapter.top);
        const float decay = weight_of(old_top), weight = weight_of(chapter.top);
        total = __fmaf_rn(chapter.total, weight, __fmul_rn(total, decay));
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i] = __fmaf_rn(chapter.sums[i], weight, __fmul_rn(sums[i], decay));
    }

    METHOD void write(const Destination& to, int vector) const {
        const float factor = total == 0.0f ? 0.0f : __fdividef(1.0f, total);
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<BFLOAT16>(sums[2 * i] * factor, sums[2 * i + 1] * factor);
        store_words(to.out + 8 * vector, pairs);
        if (to.lse && vector == 0) *to.lse = __fmaf_rn(__log2f(total), LN_2, top);
    }
};

// Fetches VECTORS vectors of one row, which lie evenly apart, from the first `pieces` pieces of a chapter.
template <int VECTORS>
struct Chapter {
    static constexpr int SPACING = ROW_VECTORS / VECTORS;
    PieceStats stats[CHAPTER_PIECES];
    uint4 values[CHAPTER_PIECES][VECTORS];

    METHOD Chapter(const Call& call, int first_slot, int piece_rows, int pieces, int row, int vector) {
#pragma unroll
        for (int i = 0; i < CHAPTER_PIECES; ++i) {
            const int slot = first_slot + i * piece_rows;
            stats[i] = load_if(i < pieces, piece_stats(call, slot, row));
#pragma unroll
            for (int v = 0; v < VECTORS; ++v)
                values[i][v] = load_if(i < pieces, piece_vector(call, slot, row, vector + v * SPACING));
        }
    }

    METHOD OrderedMix mixed(int v) const {
        OrderedMix mix;
#pragma unroll
        for (int i = 0; i < CHAPTER_PIECES; ++i) mix.top = fmaxf(mix.top, stats[i].lse);
#pragma unroll
        for (int i = 0; i < CHAPTER_PIECES; ++i) {
            const float weight = mix.weight_of(stats[i].lse), factor = __fmul_rn(weight, stats[i].scale);
            const u32 pairs[4] = {values[i][v].x, values[i][v].y, values[i][v].z, values[i][v].w};
            mix.total = __fadd_rn(mix.total, weight);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const float2 pair = unpack_float16_pair(pairs[j]);
                mix.sums[2 * j] = __fmaf_rn(pair.x, factor, mix.sums[2 * j]);
                mix.sums[2 * j + 1] = __fmaf_rn(pair.y, factor, mix.sums[2 * j + 1]);
            }
        }
        return mix;
    }
};
