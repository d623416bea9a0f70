// A bundle's tile whose holders lie within one band of BAND_ROWS query rows needs only that band's logits. They are
// taken with the keys on the wgmma's long side, so that all four QK warps share the band's softmax. That softmax only
// tries the old max, as `try_old_max` does. A tile that needs a new one, or has a broken key, is redone as a wide tile.

#include "kernels/mla/shared_storage.cuh"
#include "kernels/mla/row_stats.cuh"

struct NarrowTiles {
    static constexpr int OWN = BAND_ROWS / 4, BAND_WARPS = BAND_ROWS / 16;
    int band = -1;                        // -1 except between `take_over` and `hand_back`
    float row_maxes[OWN], row_sums[OWN];  // the sums are those that the wide softmax has not got yet

    // Rows of the band that do not hold the tile get an infinite max, and so no weight.
    METHOD void take_over(const WideSoftmax& wide, SoftmaxScratch& scratch, const Tile& tile) {
        band = u32(tile.first_holder_row) / BAND_ROWS;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) {
            const bool holds = u32(own_row(i) - tile.first_holder_row) < tile.holder_rows;
            if (threadIdx.x % 4 == 0) scratch.row_maxes[own_row(i)] = holds ? wide.row_maxes[i] : -negative_infinity();
        }
        named_wait(QK_BARRIER, WARPGROUP);
#pragma unroll
        for (int i = 0; i < OWN; ++i)
            row_maxes[i] = scratch.row_maxes[band * BAND_ROWS + narrow_row(i)], row_sums[i] = 0.0f;
    }

    // Each of a wide row's four lanes gets one warp's sum.
    METHOD void hand_back(WideSoftmax& wide, SoftmaxScratch& scratch) {
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
#pragma unroll
            for (int distance = 4; distance < 32; distance *= 2)
                row_sums[i] += __shfl_xor_sync(ALL_LANES, row_sums[i], distance);
            const int row = band * BAND_ROWS + narrow_row(i);
            if (threadIdx.x % 32 < 4) scratch.warp_sums[warp_in_group()][row] = row_sums[i];
        }
        named_wait(QK_BARRIER, WARPGROUP);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i)
            if (warp_in_group() / BAND_WARPS == band)
                wide.row_sums[0][i] += scratch.warp_sums[threadIdx.x % 4][own_row(i)];
        band = -1;
    }

    template <int PART>
    METHOD void multiply(float (&logits)[2 * OWN], SharedStorage& shared, Buffers in, const Tile& tile) const {
        const u32 band_offset = __shfl_sync(ALL_LANES, band, 0) * (BAND_ROWS / 8) * group_bytes(PART);
        const u64 keys = operand(shared.address_in(in, PART), group_bytes(PART));
        const u64 queries =
            operand(shared_address(shared.queries) + part_offset(PART, TILE_ROWS) + band_offset, group_bytes(PART));
        if (!(tile.flags & BY_TMA)) fence_async_proxy();
        wgmma_fence();
        wgmma_ss<BFLOAT16, NEITHER, PART != FRONT>(logits, keys, queries);
#pragma unroll
        for (int k = 1; k < 4 * (end_chunk(PART) - first_chunk(PART)); ++k) {
            const int offset = (k / 4 * BLOCK_BYTES + k % 4 * 32) / 16;
            wgmma_ss<BFLOAT16, NEITHER, true>(logits, keys + offset, queries + offset);
        }
        if constexpr (PART == BACK) shared.logits_issued[0].arrive();
        wgmma_commit();
    }

    // Turns the logits into weights, and counts them. If they do not fit, it returns false in the whole warpgroup.
    // Either way no QK warp reads the stage's keys afterwards.
    METHOD bool try_old_max(float (&logits)[2 * OWN], float factor) {
        constexpr float LARGEST_SUM = 4 << int(HEADROOM);
        bool fits = fmaf(logits[0], 0.0f, logits[2] * 0.0f) == 0.0f;  // both of the thread's keys are finite
        float sums[OWN];
#pragma unroll
        for (int i = 0; i < 2 * OWN; ++i) {
            logits[i] = fast_exp2(fmaf(logits[i], factor, -row_maxes[narrow_index(i)]));
            sums[narrow_index(i)] = i % 4 < 2 ? logits[i] : sums[narrow_index(i)] + logits[i];
        }
#pragma unroll
        for (int i = 0; i < OWN; ++i) fits &= sums[i] <= LARGEST_SUM;
        if (__builtin_expect(__any_sync(ALL_LANES, named_wait_any(QK_BARRIER, WARPGROUP, !fits)), 0)) return false;
#pragma unroll
        for (int i = 0; i < OWN; ++i) row_sums[i] += sums[i];
        return true;
    }

    // As a wide tile's, with zeros in the other bands.
    METHOD void store_weights(const float (&weights)[2 * OWN], u32 to) const {
        constexpr int BAND_GROUPS = BAND_ROWS / 8, GROUPS = TILE_ROWS / 8;
        const u32 band_start = to + band * BAND_GROUPS * group_bytes(BACK);
        store_transposed<BFLOAT16_WEIGHTS, BAND_ROWS>(band_start, group_bytes(BACK), weights);
#pragma unroll
        for (int ahead = BAND_GROUPS; ahead < GROUPS; ahead += 2) {
            const u32 group = (band * BAND_GROUPS + ahead + threadIdx.x / 64 % 2) % GROUPS;
            asm volatile("st.shared.v4.u32 [%0], {%1, %1, %1, %1};"
                         ::"r"(to + group * group_bytes(BACK) + threadIdx.x % 64 * 16), "r"(0) : "memory");
        }
    }
};
