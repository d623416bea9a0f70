// The online softmax with a short way for the usual tile, which hides no key and moves no row's max: one FMA scales a
// logit and subtracts the max, and the weights' size shows afterwards whether the max should have moved.
// The maxima stay in `scratch` between tiles, which leaves registers for the wgmmas.

#include "kernels/mla/online_softmax.cuh"

struct LazySoftmax : OnlineSoftmax {
    // A barrier must lie between this and the split's first tile.
    METHOD void clear_row_maxes() {
        if (const int row = softmax.row_to_finish(); row >= 0) scratch.row_maxes[row] = NO_MAX;
    }

    METHOD void read_row_maxes() {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) softmax.row_maxes[i] = scratch.row_maxes[own_row(i)];
    }

    METHOD float exponent(int i, float factor) const {
        return fmaf(logits[i], factor, -softmax.row_maxes[row_index(i)]);
    }

    // A thread holds two keys of each of its rows.
    METHOD void write_16_rows(int part, u32 weights, float factor, float (&tile_sums)[OWN_ROWS]) const {
        float own[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) own[i] = fast_exp2(exponent(8 * part + i, factor));
#pragma unroll
        for (int i = 0; i < 8; ++i)
            if (key_step(i) == 0) tile_sums[row_index(8 * part + i)] = own[i] + own[i + 2];
        store_transposed<false, 16>(weights + 2 * part * BLOCK_BYTES, BLOCK_BYTES, own);
        if constexpr (LONG_CHUNKS) __syncwarp();  // or the compiler puts off all stores until the fence
    }

    // Leaves the logits and the row sums as they are.
    METHOD void write_weights(u32 weights, float factor, float (&tile_sums)[OWN_ROWS]) const {
#pragma unroll
        for (int part = 0; part < TILE_ROWS / 16; ++part) write_16_rows(part, weights, factor, tile_sums);
    }

    // If so, one of two weights passes the headroom. If not, float16 holds both.
    // Positive floats have the order of their bits, and integers have a maximum of three.
    static METHOD bool are_too_large(const float (&tile_sums)[OWN_ROWS]) {
        int highest[2] = {};
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i += 2) {
            int& own = highest[i / 2 % 2];
            own = __vimax3_s32(own, __float_as_int(tile_sums[i]), __float_as_int(tile_sums[i + 1]));
        }
        return max(highest[0], highest[1]) > __float_as_int(float(2 << int(HEADROOM)));
    }

    METHOD void add_to_row_sums(const float (&tile_sums)[OWN_ROWS]) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) softmax.row_sums[i] += tile_sums[i];
    }
};
