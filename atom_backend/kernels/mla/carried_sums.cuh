// Tensor cores round their sums toward zero, so an accumulator of values with a mean falls short by about 2^-22 for
// each tile. Over a long split a float16 output would show that. The accumulator is therefore emptied now and then into
// sums in local memory, which are rounded to nearest. Batch-invariant splits are short enough as they are.

#include "kernels/mla/tile.cuh"

template <int MMAS, int ACC_SIZE>
struct CarriedSums {
    static constexpr bool NEEDED = !BFLOAT16 && !BATCH_INVARIANT;
    static constexpr u32 TILES = 512;  // that the accumulator takes at a time
    using Sums = float[MMAS * ACC_SIZE];

    Sums& sums;  // outside this struct, which can then stay in registers
    u32 tiles = 0;

    METHOD void add_to(float (&acc)[MMAS][ACC_SIZE]) const {
        if (!NEEDED || tiles <= TILES) return;
#pragma unroll
        for (int i = 0; i < MMAS * ACC_SIZE; ++i) acc[i / ACC_SIZE][i % ACC_SIZE] += sums[i];
    }

    METHOD void before_tile(float (&acc)[MMAS][ACC_SIZE], const StageMeta& meta) {
        if (!NEEDED) return;
        if (tiles >= TILES) {
            if (tiles % TILES == 0) {
                add_to(acc);
#pragma unroll
                for (int i = 0; i < MMAS * ACC_SIZE; ++i) {
                    sums[i] = acc[i / ACC_SIZE][i % ACC_SIZE];
                    acc[i / ACC_SIZE][i % ACC_SIZE] = 0.0f;
                }
            }
            if (meta.has_decay[warp_in_group()]) {
#pragma unroll 1  // which also keeps the sums out of registers
                for (int i = 0; i < MMAS * ACC_SIZE; ++i) sums[i] *= meta.decay[own_row(row_index(i % ACC_SIZE))];
            }
        }
        ++tiles;
    }
};
