// Stands in for `TileScheduler` where tokens work in teams. The workers take whole teams in turn, and a step's `token`
// is its team's first. Lane t of each eight holds the ranges of the team's token t.

#include "ops/sparse/hopper/sliding/ranges.cuh"
#include "ops/sparse/hopper/step.cuh"

struct TileScheduler {
    const SparseCall& call;
    int team = blockIdx.x - gridDim.x, flags = ENDS_SPLIT, tile, first_tiles, end_tile;
    Range ranges[2], next_ranges[2];

    METHOD explicit TileScheduler(const SparseCall& call) : call(call) {}

    METHOD void prefetch_first_indices() {}  // the kernel before has just read them

    METHOD void ask_for_lengths() {
        const int next_team = min(team + int(gridDim.x), call.schedule.whole_tokens - 1);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const Range* own = ranges_of(call, next_team, i) + threadIdx.x % MOST_TEAM_TOKENS;
            next_ranges[i] = {load_now(&own->marked_begin), load_now(&own->end)};
        }
    }

    METHOD void start_split() {
        team += gridDim.x, tile = 0, ranges[0] = next_ranges[0], ranges[1] = next_ranges[1];
        first_tiles = tiles_for(__shfl_sync(ALL_LANES, ranges[0].end, MOST_TEAM_TOKENS - 1));
        end_tile = first_tiles + tiles_for(__shfl_sync(ALL_LANES, ranges[1].end, MOST_TEAM_TOKENS - 1));
        flags = team < call.schedule.whole_tokens ? STARTS_SPLIT | TAKES_SINK : NO_MORE_TILES;
        ask_for_lengths();
    }

    METHOD Step next() {
        if (flags & ENDS_SPLIT) start_split();
        else ++tile, flags &= ~STARTS_SPLIT;
        if (flags & NO_MORE_TILES) return {-1, flags, -1, 0};
        if (tile + 1 >= end_tile) flags |= ENDS_SPLIT;

        const bool in_extra = tile >= first_tiles;
        const Range own = in_extra ? ranges[1] : ranges[0];
        const int place = (in_extra ? tile - first_tiles : tile) * TILE_KEYS + planned_key();
        Step step = {team * call.team_tokens, in_extra ? flags | IN_EXTRA : flags, -1, 0};
#pragma unroll
        for (int member = 0; member < MOST_TEAM_TOKENS; ++member) {
            const int begin = __shfl_sync(ALL_LANES, own.begin(), member), end = __shfl_sync(ALL_LANES, own.end, member);
            step.seen_by |= (begin <= place && place < end) << member;
        }
        const int member = __ffs(step.seen_by) - 1;  // whose indices name the key
        const Range of_member = {__shfl_sync(ALL_LANES, own.marked_begin, member), __shfl_sync(ALL_LANES, own.end, member)};
        const Source& source = call.sources[in_extra];
        const i64 index = (step.token + member) * source.indices_token + of_member.pick_at(place) * source.indices_step;
        if (step.seen_by) step.slot = load_now(source.indices + index);
        return step;
    }
};
