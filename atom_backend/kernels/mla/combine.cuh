// The split-KV combine: merges the partial results of one work item. The warps of the blocks at its boundaries take its
// outputs in turn. This is all latency, so a warp asks for everything that it needs at once, and waits for no other.

#include "kernels/mla/rows.cuh"

constexpr int ROW_VECTORS = LATENT / 8;
constexpr int WARPS = THREADS / 32;
// What a lane has in flight: MANY splits of one vector or, with few splits, up to MOST_VECTORS vectors of each.
// A narrow tile has fewer outputs, and spreads them more thinly.
constexpr int MANY = TILE_ROWS == 16 ? 9 : 17, MOST_VECTORS = TILE_ROWS == 16 ? 2 : 4;
constexpr int MOST_TEAMS = TILE_ROWS == 16 ? 16 : 8;
constexpr float NO_MAX = -3e38f;  // finite, so that empty splits make no NaN

// One row tile of a split work item, and this block's place among those that combine it.
struct SplitItem {
    int first_boundary, boundaries, rank, first_token, first_row, rows;
    int slot_tiles = 1;                  // a bundle's slot is as large as several plain ones
    const int* member_tokens = nullptr;  // a bundle's; one outside [0, tokens) stands for none
    int tokens = 0;
};

DEVICE RowPlace place_of(const Call& call, const SplitItem& item, int row) {
    if (!item.member_tokens) return {item.first_token, item.first_row + row, true};
    const int token = item.member_tokens[item.first_token + call.heads.quotient(row)];
    return {token, call.heads.remainder(row), u32(token) < item.tokens};
}

// VECTORS output vectors of one row, as sums of partial results that are weighted by exp(their LSE - max_lse).
template <int VECTORS>
struct WeightedSum {
    float max_lse = NO_MAX, weight_sum = 0.0f, acc[VECTORS][8] = {};

    METHOD void raise_max(float new_max) {
        const float decay = fast_exp2((max_lse - new_max) * LOG2_E);
        max_lse = new_max;
        weight_sum *= decay;
#pragma unroll
        for (int i = 0; i < 8 * VECTORS; ++i) acc[i / 8][i % 8] *= decay;
    }

    METHOD void add(PartialStats stats, const uint4 (&values)[VECTORS]) {
        const float weight = fast_exp2((stats.lse - max_lse) * LOG2_E);
        weight_sum += weight;
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) {
            const u32 pairs[4] = {values[v].x, values[v].y, values[v].z, values[v].w};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float2 pair = unpack_float16_pair(pairs[i]);
                acc[v][2 * i] += weight * stats.scale * pair.x;
                acc[v][2 * i + 1] += weight * stats.scale * pair.y;
            }
        }
    }

    // Adds up the sums of the teams, which are `team_size` lanes apart.
    METHOD void join_teams(int team_size) {
        raise_max(from_ordered(__reduce_max_sync(ALL_LANES, to_ordered(max_lse))));
#pragma unroll 1
        for (int distance = team_size; distance < 32; distance *= 2) {
            weight_sum += __shfl_xor_sync(ALL_LANES, weight_sum, distance);
#pragma unroll
            for (int i = 0; i < 8 * VECTORS; ++i)
                acc[i / 8][i % 8] += __shfl_xor_sync(ALL_LANES, acc[i / 8][i % 8], distance);
        }
    }

    static METHOD int flip(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
    static METHOD int to_ordered(float value) { return flip(__float_as_int(value)); }
    static METHOD float from_ordered(int ordered) { return __int_as_float(flip(ordered)); }

    METHOD uint4 rounded(int v) const {
        const float factor = weight_sum == 0.0f ? 0.0f : __fdividef(1.0f, weight_sum), *sum = acc[v];
        return {pack_pair<BFLOAT16>(sum[0] * factor, sum[1] * factor),
                pack_pair<BFLOAT16>(sum[2] * factor, sum[3] * factor),
                pack_pair<BFLOAT16>(sum[4] * factor, sum[5] * factor),
                pack_pair<BFLOAT16>(sum[6] * factor, sum[7] * factor)};
    }
};

// A lane has VECTORS vectors of BATCH splits in flight, and teams of lanes divide the splits among them.
// Their number is no template argument, since the copies would more than double the code.
template <int VECTORS, int BATCH>
DEVICE void combine(const Call& call, const SplitItem& item, int log2_teams = 0) {
    constexpr int SPACING = ROW_VECTORS / VECTORS;  // between a lane's vectors
    const int teams = 1 << log2_teams, team_size = 32 >> log2_teams;
    const int team = threadIdx.x % 32 >> (5 - log2_teams), in_team = threadIdx.x & (team_size - 1);
    const int slot_vectors = item.slot_tiles * TILE_ROWS * ROW_VECTORS;
    const int turn = threadIdx.x / 32 * item.boundaries + item.rank;
#pragma unroll 1
    for (int place = turn * team_size + in_team; place < item.rows * SPACING;
         place += WARPS * item.boundaries * team_size) {
        const int row = u32(place) / SPACING, vector = u32(place) % SPACING, slot = item.first_boundary - 1 + team;
        const Element* first_values = partial_row(call, slot * item.slot_tiles, row);
        const uint4* values_at = reinterpret_cast<const uint4*>(first_values) + vector;
        const PartialStats* stats_at = partial_stats(call, slot, row);
        int first_split_apart = team == 0 ? call.workers : 0;  // see ops/decode/schedule.py
        const RowPlace row_place = place_of(call, item, row);
        wait_for_previous_kernel();

        WeightedSum<VECTORS> combined;
        int left = item.boundaries + 1 - team;
        do {
            PartialStats stats[BATCH];
            uint4 values[BATCH][VECTORS];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const i64 ahead = i == 0 ? first_split_apart : i * teams;
                stats[i] = load_if(i * teams < left, stats_at + ahead);
#pragma unroll
                for (int v = 0; v < VECTORS; ++v)
                    values[i][v] = load_if(i * teams < left, values_at + ahead * slot_vectors + v * SPACING);
            }
            float max_lse = combined.max_lse;
#pragma unroll
            for (int i = 0; i < BATCH; ++i) max_lse = fmaxf(max_lse, stats[i].lse);
            combined.raise_max(max_lse);
#pragma unroll
            for (int i = 0; i < BATCH; ++i) combined.add(stats[i], values[i]);
            first_split_apart = 0;
            stats_at += BATCH * teams;
            values_at += BATCH * teams * slot_vectors;
            left -= BATCH * teams;
        } while (teams == MOST_TEAMS && left > 0);
        if (teams > 1) combined.join_teams(team_size);
        if (team > 0 || !row_place.exists) continue;
        const Destination to = destination_of(call, row_place.first_token, row_place.row);
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) reinterpret_cast<uint4*>(to.out)[vector + v * SPACING] = combined.rounded(v);
        if (to.lse && vector == 0) *to.lse = combined.max_lse + __logf(combined.weight_sum);
    }
}

// Takes as few teams as can ask for all splits at once.
DEVICE void combine_many(const Call& call, const SplitItem& item) {
    combine<1, MANY>(call, item, 32 - __clz(min(item.boundaries / MANY, MOST_TEAMS - 1)));
}

DEVICE void combine_item(const Call& call, const SplitItem& item) {
    if (item.boundaries >= (MOST_VECTORS == 2 ? 4 : 8)) combine_many(call, item);
    else if (item.boundaries >= 4) combine<MOST_VECTORS / 2, 8>(call, item);
    else if (item.boundaries >= 2) combine<MOST_VECTORS, 4>(call, item);
    else if (item.boundaries == 1) combine<MOST_VECTORS, 2>(call, item);
}
