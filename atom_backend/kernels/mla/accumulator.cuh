// The output accumulator, O, that a PV warpgroup's thread holds. The two PV warpgroups are the block's last.

#include "kernels/mla/tile.cuh"

// What follows a split's epilogue, unless the operation combines its splits in the same kernel.
struct NoInlineCombine {
    const Tile tile;
    METHOD void run(const Call&) const {}
};

template <int MMAS, int ACC_SIZE>
struct PvAccumulator {
    float acc[MMAS][ACC_SIZE];

    // Calls visit(sum, index of its row).
    template <class Visit>
    METHOD void for_each_element(Visit visit) {
#pragma unroll
        for (int i = 0; i < MMAS * ACC_SIZE; ++i) visit(acc[i / ACC_SIZE][i % ACC_SIZE], row_index(i % ACC_SIZE));
    }

    METHOD void read_own_rows(float (&mine)[OWN_ROWS], const float* by_row) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) mine[i] = by_row[own_row(i)];
    }

    METHOD void clear() {
        for_each_element([](float& sum, int) { sum = 0.0f; });
    }

    METHOD void pin_acc() {
#pragma unroll
        for (int i = 0; i < MMAS; ++i) pin(acc[i]);
    }

    METHOD void decay(const StageMeta& meta) { decay_if(meta.has_decay[warp_in_group()], meta); }

    METHOD void decay_if(bool has_decay, const StageMeta& meta) {
        if (has_decay) {
            float decays[OWN_ROWS];
            read_own_rows(decays, meta.decay);
            for_each_element([&](float& sum, int row) { sum *= decays[row]; });
        }
    }

    // Of this thread's part of each row. The floor keeps a factor finite once it is scaled to suit them.
    METHOD void find_largest(float (&largest)[OWN_ROWS]) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) largest[i] = 0x1p-110f;
        for_each_element([&](float sum, int row) { largest[row] = fmaxf(largest[row], fabsf(sum)); });
    }

    // Of the power of two by which a partial result is divided, so that its largest output lies in [2^14, 2^15).
    static METHOD u32 exponent_for(u32 largest_bits) { return max(largest_bits >> 23, 15u) - 14; }

#if BATCH_INVARIANT
    // Each row has its own scale, so that a token's bits do not depend on the others in its tile.
    METHOD void fit_to_float16(const Call& call, float (&factors)[OWN_ROWS], StageMeta& meta, int slot, u32*) {
        float largest[OWN_ROWS];
        find_largest(largest);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) {
#pragma unroll
            for (int distance = WIDE ? 1 : 4; distance < (WIDE ? 4 : 32); distance *= 2)
                largest[i] = fmaxf(largest[i], __shfl_xor_sync(ALL_LANES, largest[i], distance));
            if (WIDE ? threadIdx.x % 4 == 0 : threadIdx.x % 32 < 4)
                atomicMax(&meta.largest[own_row(i)], __float_as_uint(fabsf(largest[i] * factors[i])));
        }
        named_wait(PV_BARRIER, 2 * WARPGROUP);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i)
            factors[i] *= __uint_as_float((254 - exponent_for(meta.largest[own_row(i)])) << 23);
        if (const int row = threadIdx.x % (2 * WARPGROUP); row < TILE_ROWS && meta.out[row])
            *partial_stats(call, slot, row) = {meta.lse[row], __uint_as_float(exponent_for(meta.largest[row]) << 23)};
    }
#else
    // Puts the partial result's scale into the factors, and records it.
    METHOD void fit_to_float16(const Call& call, float (&factors)[OWN_ROWS], StageMeta&, int slot, u32* by_warp) {
        float row_largest[OWN_ROWS], largest = 0.0f;
        find_largest(row_largest);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) largest = fmaxf(largest, fabsf(row_largest[i] * factors[i]));
        const u32 warp_largest = __reduce_max_sync(ALL_LANES, __float_as_uint(largest));
        if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32 % PV_WARPS] = warp_largest;
        named_wait(PV_BARRIER, 2 * WARPGROUP);
        const u32 exponent = exponent_for(__reduce_max_sync(ALL_LANES, by_warp[threadIdx.x % PV_WARPS]));
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) factors[i] *= __uint_as_float((254 - exponent) << 23);
        if (const int row = threadIdx.x % (2 * WARPGROUP); row < TILE_ROWS)
            partial_stats(call, slot, row)->scale = __uint_as_float(exponent << 23);
    }
#endif
};
