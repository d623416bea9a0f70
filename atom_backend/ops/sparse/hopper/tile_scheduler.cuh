// The tiles of a worker, in order. Every producer warp walks them for itself, a few tiles ahead of its copies, and each
// of its lanes looks up one of the warp's keys.

#include "ops/sparse/hopper/step.cuh"

struct TileScheduler {
    const SparseCall& call;
    int turn = 0, token, flags = ENDS_SPLIT, tile, end_tile, lengths[2], next_lengths[2];

    METHOD explicit TileScheduler(const SparseCall& call) : call(call) {}

    METHOD void ask_for_lengths() {
        const int next_token = share_of(call.schedule, turn).token;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const Source& source = call.sources[i];
            next_lengths[i] = source.width;
            if (source.lengths && next_token >= 0) next_lengths[i] = load_now(source.lengths + next_token);
        }
    }

    // A token's tiles are those of the first cache, then those of the second.
    METHOD void enter(const Share& share) {
        const int tiles = tiles_for(lengths[0]) + tiles_for(lengths[1]);
        token = share.token;
        tile = call.schedule.split_workers.quotient(share.from * tiles);
        end_tile = token < 0 ? 0 : call.schedule.split_workers.quotient(share.to * tiles);
    }

    METHOD bool in_extra() const { return tile >= tiles_for(lengths[0]); }

    // Null for a key past the token's length.
    METHOD const int* index_of_key() const {
        const Source& source = call.sources[in_extra()];
        const int pick = (in_extra() ? tile - tiles_for(lengths[0]) : tile) * TILE_KEYS + planned_key();
        const bool counts = tile < end_tile && pick < (in_extra() ? lengths[1] : lengths[0]);
        return counts ? source.indices + token * source.indices_token + pick * source.indices_step : nullptr;
    }

    // Before the lengths may be read: most tokens use all their indices, so this is likely the first tile.
    METHOD void prefetch_first_indices() {
        lengths[0] = call.sources[0].width, lengths[1] = call.sources[1].width;
        enter(share_of(call.schedule, 0));
        if (const int* index = index_of_key()) prefetch_line(index);
        if (const int* counts = call.sources[threadIdx.x % 2].lengths) prefetch_line(counts + token);
    }

    // A split has at least one tile, if only a masked one, so that its rows are always written.
    METHOD void start_split() {
        const Share share = share_of(call.schedule, turn++);
#pragma unroll
        for (int i = 0; i < 2; ++i)  // the shuffle tells the compiler that the warp agrees
            lengths[i] = min(max(__shfl_sync(ALL_LANES, next_lengths[i], 0), 0), call.sources[i].width);
        enter(share);
        flags = token < 0 ? NO_MORE_TILES : STARTS_SPLIT;
        if (share.from == 0) flags |= TAKES_SINK;
        if (share.to - share.from < call.schedule.split_workers.value) flags |= IS_PARTIAL;
        ask_for_lengths();
    }

    METHOD Step next() {
        if (flags & ENDS_SPLIT) start_split();
        else ++tile, flags &= ~STARTS_SPLIT;
        if (token >= 0 && tile + 1 >= end_tile) flags |= ENDS_SPLIT;
        Step step = {token, in_extra() ? flags | IN_EXTRA : flags, -1};
        if (const int* index = index_of_key()) step.slot = load_now(index);
        return step;
    }
};
