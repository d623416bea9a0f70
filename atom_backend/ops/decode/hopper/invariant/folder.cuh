// In a unit that one block computes alone, the summers fold each chapter of its ring into the rows' running mixes.

#include "ops/decode/hopper/invariant/mix.cuh"
#include "kernels/mla/tile.cuh"

struct Folder {
    static constexpr int VECTORS = 2, SPACING = Chapter<VECTORS>::SPACING;
    const Tile tile;  // the last of the run that has just ended

    // A mix takes the place of its vector in each of the ring's last three pieces. Only its own thread touches it.
    static METHOD float4* carried(const Call& call, int part, int row, int vector) {
        return reinterpret_cast<float4*>(piece_row(call, ring_slot(CHAPTER_PIECES + part), row)) + vector;
    }

    static METHOD OrderedMix fetch(const Call& call, int row, int vector) {
        const float4 low = *carried(call, 0, row, vector), high = *carried(call, 1, row, vector);
        const float2 stats = *reinterpret_cast<float2*>(carried(call, 2, row, vector));
        return {stats.x, stats.y, {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }

    static METHOD void keep(const Call& call, int row, int vector, const OrderedMix& mix) {
        *carried(call, 0, row, vector) = {mix.sums[0], mix.sums[1], mix.sums[2], mix.sums[3]};
        *carried(call, 1, row, vector) = {mix.sums[4], mix.sums[5], mix.sums[6], mix.sums[7]};
        *reinterpret_cast<float2*>(carried(call, 2, row, vector)) = {mix.top, mix.total};
    }

    // The summers meet again in `fit_to_float16` before either overwrites the ring.
    METHOD void run(const Call& call) const {
        if (!(tile.flags & ENDS_CHAPTER)) return;
        named_wait(AMONG_SUMMERS, 2 * WARPGROUP);
        const int pieces = (tile.slot - ring_slot(0)) / TILE_ROWS + 1;
        const int rows = min(tile.span.tokens * call.heads.value - tile.first_row, TILE_ROWS);
#pragma unroll 1
        for (u32 place = threadIdx.x % (2 * WARPGROUP); place < rows * SPACING; place += 2 * WARPGROUP) {
            const int row = place / SPACING, first_vector = place % SPACING;
            const Chapter<VECTORS> chapter(call, ring_slot(0), TILE_ROWS, pieces, row, first_vector);
#pragma unroll
            for (int v = 0; v < VECTORS; ++v) {
                const int vector = first_vector + v * SPACING;
                OrderedMix mix = tile.flags & IN_FIRST_CHAPTER ? OrderedMix() : fetch(call, row, vector);
                mix.add_chapter(chapter.mixed(v));
                if (!(tile.flags & ENDS_UNIT)) keep(call, row, vector, mix);
                else mix.write(destination_of(call, tile.span.first_token, tile.first_row + row), vector);
            }
        }
    }
};
