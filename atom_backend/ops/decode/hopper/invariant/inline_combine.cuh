// The combine of a work item that one block computes alone: the PV warpgroups add each split group in the block's ring
// to the rows' running sums.

#include "ops/decode/hopper/invariant/ordered_sum.cuh"
#include "kernels/mla/tile.cuh"

struct InlineCombine {
    static constexpr int VECTORS = 2, SPACING = SplitGroup<VECTORS>::SPACING;
    const Tile tile;  // the last of the split that has just ended

    // A running sum takes the place of its vector in each of the ring's last three slots. One thread owns it.
    static METHOD float4* carried(const Call& call, int part, int row, int vector) {
        return reinterpret_cast<float4*>(partial_row(call, ring_slot(GROUP_SPLITS + part), row)) + vector;
    }

    static METHOD OrderedSum fetch(const Call& call, int row, int vector) {
        const float4 low = *carried(call, 0, row, vector), high = *carried(call, 1, row, vector);
        const float2 stats = *reinterpret_cast<float2*>(carried(call, 2, row, vector));
        return {stats.x, stats.y, {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }

    static METHOD void keep(const Call& call, int row, int vector, const OrderedSum& combined) {
        *carried(call, 0, row, vector) = {combined.acc[0], combined.acc[1], combined.acc[2], combined.acc[3]};
        *carried(call, 1, row, vector) = {combined.acc[4], combined.acc[5], combined.acc[6], combined.acc[7]};
        *reinterpret_cast<float2*>(carried(call, 2, row, vector)) = {combined.max_lse, combined.weight_sum};
    }

    // The PV warpgroups synchronise again in `fit_to_float16` before either overwrites the ring.
    METHOD void run(const Call& call) const {
        if (!(tile.flags & ENDS_SPLIT_GROUP)) return;
        named_wait(PV_BARRIER, 2 * WARPGROUP);
        const int splits = (tile.slot - ring_slot(0)) / TILE_ROWS + 1;
        const int rows = min(tile.span.tokens * call.heads.value - tile.first_row, TILE_ROWS);
#pragma unroll 1
        for (u32 place = threadIdx.x % (2 * WARPGROUP); place < rows * SPACING; place += 2 * WARPGROUP) {
            const int row = place / SPACING, first_vector = place % SPACING;
            const SplitGroup<VECTORS> split_group(call, ring_slot(0), TILE_ROWS, splits, row, first_vector);
#pragma unroll
            for (int v = 0; v < VECTORS; ++v) {
                const int vector = first_vector + v * SPACING;
                OrderedSum combined = tile.flags & IN_FIRST_SPLIT_GROUP ? OrderedSum() : fetch(call, row, vector);
                combined.add_split_group(split_group.summed(v));
                if (!(tile.flags & ENDS_ITEM)) keep(call, row, vector, combined);
                else combined.write(destination_of(call, tile.span.first_token, tile.first_row + row), vector);
            }
        }
    }
};
