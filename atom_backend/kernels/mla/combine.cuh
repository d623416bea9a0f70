// Mixes the pieces of one split unit. The warps of the blocks at its cuts take its outputs in turn.
// This is all latency, so a warp asks for everything that it needs at once, and meets no other.

#include "kernels/mla/call.cuh"

constexpr int ROW_VECTORS = LATENT / 8;
constexpr int WARPS = THREADS / 32;
// What a lane has in flight: MANY pieces of one vector or, with few pieces, up to MOST_VECTORS vectors of each.
// A narrow tile has fewer outputs, and spreads them more thinly.
constexpr int MANY = TILE_ROWS == 16 ? 9 : 17, MOST_VECTORS = TILE_ROWS == 16 ? 2 : 4;
constexpr int MOST_TEAMS = TILE_ROWS == 16 ? 16 : 8;
constexpr float NO_TOP = -3e38f;  // finite, so that empty pieces make no NaN

// One row tile of a split unit, and this block's place among those that combine it.
struct SplitUnit {
    int first_cut, cuts, rank, first_token, first_row, rows;
};

// VECTORS output vectors of one row, as sums of pieces that are weighted by exp(their LSE - top).
template <int VECTORS>
struct Mix {
    float top = NO_TOP, total = 0.0f, sums[VECTORS][8] = {};

    METHOD void move_top(float new_top) {
        const float decay = fast_exp2((top - new_top) * LOG2_E);
        top = new_top;
        total *= decay;
#pragma unroll
        for (int i = 0; i < 8 * VECTORS; ++i) sums[i / 8][i % 8] *= decay;
    }

    METHOD void add(PieceStats stats, const uint4 (&values)[VECTORS]) {
        const float weight = fast_exp2((stats.lse - top) * LOG2_E);
        total += weight;
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) {
            const u32 pairs[4] = {values[v].x, values[v].y, values[v].z, values[v].w};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float2 pair = unpack_float16_pair(pairs[i]);
                sums[v][2 * i] += weight * stats.scale * pair.x;
                sums[v][2 * i + 1] += weight * stats.scale * pair.y;
            }
        }
    }

    // Adds up the mixes of the teams, which are `team_size` lanes apart.
    METHOD void join_teams(int team_size) {
        move_top(from_ordered(__reduce_max_sync(ALL_LANES, to_ordered(top))));
#pragma unroll
        for (int distance = team_size; distance < 32; distance *= 2) {
            total += __shfl_xor_sync(ALL_LANES, total, distance);
#pragma unroll
            for (int i = 0; i < 8 * VECTORS; ++i)
                sums[i / 8][i % 8] += __shfl_xor_sync(ALL_LANES, sums[i / 8][i % 8], distance);
        }
    }

    static METHOD int flip(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
    static METHOD int to_ordered(float value) { return flip(__float_as_int(value)); }
    static METHOD float from_ordered(int ordered) { return __int_as_float(flip(ordered)); }

    METHOD uint4 rounded(int v) const {
        const float factor = total == 0.0f ? 0.0f : __fdividef(1.0f, total), *sum = sums[v];
        return {pack_pair<BFLOAT16>(sum[0] * factor, sum[1] * factor),
                pack_pair<BFLOAT16>(sum[2] * factor, sum[3] * factor),
                pack_pair<BFLOAT16>(sum[4] * factor, sum[5] * factor),
                pack_pair<BFLOAT16>(sum[6] * factor, sum[7] * factor)};
    }
};

// A lane has VECTORS vectors of BATCH pieces in flight, and TEAMS teams of lanes divide the pieces among them.
template <int VECTORS, int BATCH, int TEAMS>
DEVICE void combine(const Call& call, const SplitUnit& unit) {
    constexpr int SPACING = ROW_VECTORS / VECTORS, TEAM_SIZE = 32 / TEAMS;  // SPACING lies between a lane's vectors
    constexpr int SLOT_VECTORS = TILE_ROWS * ROW_VECTORS;
    const int team = threadIdx.x % 32 / TEAM_SIZE, turn = threadIdx.x / 32 * unit.cuts + unit.rank;
#pragma unroll 1
    for (int place = turn * TEAM_SIZE + threadIdx.x % TEAM_SIZE; place < unit.rows * SPACING;
         place += WARPS * unit.cuts * TEAM_SIZE) {
        const int row = u32(place) / SPACING, vector = u32(place) % SPACING, slot = unit.first_cut - 1 + team;
        const uint4* values_at = reinterpret_cast<const uint4*>(piece_row(call, slot, row)) + vector;
        const PieceStats* stats_at = piece_stats(call, slot, row);
        int first_piece_apart = team == 0 ? call.workers : 0;  // see ops/decode/schedule.py
        wait_for_previous_kernel();

        Mix<VECTORS> mix;
        int left = unit.cuts + 1 - team;
        do {
            PieceStats stats[BATCH];
            uint4 values[BATCH][VECTORS];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const i64 ahead = i == 0 ? first_piece_apart : i * TEAMS;
                stats[i] = load_if(i * TEAMS < left, stats_at + ahead);
#pragma unroll
                for (int v = 0; v < VECTORS; ++v)
                    values[i][v] = load_if(i * TEAMS < left, values_at + ahead * SLOT_VECTORS + v * SPACING);
            }
            float top = mix.top;
#pragma unroll
            for (int i = 0; i < BATCH; ++i) top = fmaxf(top, stats[i].lse);
            mix.move_top(top);
#pragma unroll
            for (int i = 0; i < BATCH; ++i) mix.add(stats[i], values[i]);
            first_piece_apart = 0;
            stats_at += BATCH * TEAMS;
            values_at += BATCH * TEAMS * SLOT_VECTORS;
            left -= BATCH * TEAMS;
        } while (TEAMS == MOST_TEAMS && left > 0);
        if constexpr (TEAMS > 1) mix.join_teams(TEAM_SIZE);
        if (team > 0) continue;
        const Destination to = destination_of(call, unit.first_token, unit.first_row + row);
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) reinterpret_cast<uint4*>(to.out)[vector + v * SPACING] = mix.rounded(v);
        if (to.lse && vector == 0) *to.lse = mix.top + __logf(mix.total);
    }
}

// Takes as few teams as can ask for all pieces at once.
template <int TEAMS = 1>
DEVICE void combine_many(const Call& call, const SplitUnit& unit) {
    if constexpr (TEAMS < MOST_TEAMS)
        if (unit.cuts >= MANY * TEAMS) return combine_many<2 * TEAMS>(call, unit);
    combine<1, MANY, TEAMS>(call, unit);
}

DEVICE void combine_unit(const Call& call, const SplitUnit& unit) {
    if (unit.cuts >= 8) combine_many(call, unit);
    else if (unit.cuts >= 4) combine<MOST_VECTORS / 2, 8, 1>(call, unit);
    else if (unit.cuts >= 2) combine<MOST_VECTORS, 4, 1>(call, unit);
    else if (unit.cuts == 1) combine<MOST_VECTORS, 2, 1>(call, unit);
}
