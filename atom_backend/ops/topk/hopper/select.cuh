// The general method: exact selection among the entries, at most CAPACITY, that a block holds in registers.

#include "ops/topk/hopper/layout.cuh"

// A thread's consecutive entries. Later threads hold later positions.
struct Fragment {
    u32 keys[FRAGMENT_SIZE];
    int positions[FRAGMENT_SIZE];
    int quads;  // how many groups of four are in use; the same in the whole block

    template <class Visit>
    METHOD void for_each_quad(Visit visit) const {
#pragma unroll
        for (int quad = 0; quad < QUADS; ++quad) {
            if (quad > 0 && quad >= quads) break;
            visit(quad);
        }
    }

    template <class Visit>
    METHOD void for_each(Visit visit) const {
        for_each_quad([&](int quad) {
#pragma unroll
            for (int i = 0; i < 4; ++i) visit(4 * quad + i);
        });
    }
};

DEVICE int quads_for(int entries) { return u32(entries + 4 * THREADS - 1) / (4 * THREADS); }

// The best entries are those above `key`, and the first `ties` that equal it.
struct Threshold {
    u32 key;
    u32 ties;
    bool has_spare_ties;
};

// The keys, both ends included, among which the threshold lies, and how many picks must come from them.
struct Range {
    u32 low, high, need;

    // Keys outside the range, NO_KEY among them, are deeper than its span, since the difference wraps round.
    METHOD u32 depth(u32 key) const { return high - key; }
    METHOD u32 span() const { return high - low; }
};

// Moves the ends of the range onto its least and greatest keys, so that close scores get bins of their own.
DEVICE void tighten(Range& range, const Fragment& fragment) {
    u32 above = ~0u, below = ~0u;
    fragment.for_each([&](int i) {
        above = min(above, range.depth(fragment.keys[i]));
        below = min(below, fragment.keys[i] - range.low);
    });
    const uint2 mine = {__reduce_min_sync(ALL_LANES, above), __reduce_min_sync(ALL_LANES, below)};
    if (lane() == 0) shared().margins[warp()] = mine;
    __syncthreads();
    const uint2 margins = shared().margins[lane() % WARPS];
    range.high -= __reduce_min_sync(ALL_LANES, margins.x);
    range.low += __reduce_min_sync(ALL_LANES, margins.y);
}

// Which of a thread's four bins has their `rank`-th entry, in the form of `threshold_bin`.
DEVICE uint4 own_bin_with(u32 rank, uint4 counts) {
    uint4 bin = {4 * threadIdx.x, rank, counts.x, 0};
    if (bin.y > bin.z) bin = {bin.x + 1, bin.y - bin.z, counts.y, 0};
    if (bin.y > bin.z) bin = {bin.x + 1, bin.y - bin.z, counts.z, 0};
    if (bin.y > bin.z) bin = {bin.x + 1, bin.y - bin.z, counts.w, 0};
    return bin;
}

// Counts the top `span` of the range into bins, and narrows the range to the threshold's bin. Returns at least that
// bin's count. Where the threshold lies deeper than `span`, which must then fill the bins, narrows it to the rest.
DEVICE u32 narrow(Range& range, const Fragment& fragment, u32 span) {
    SharedStorage& memory = shared();
    const int shift = max(0, highest_bit(span) + 1 - (31 - __clz(BINS)));
    // Keys outside the range are counted too, which saves a branch: they all land in or beyond its last bin.
    fragment.for_each([&](int i) {
        atomicAdd(&memory.bins[min(range.depth(fragment.keys[i]) >> shift, u32(BINS))], 1);
    });
    __syncthreads();
    uint4& my_bins = reinterpret_cast<uint4*>(memory.bins)[threadIdx.x];
    const uint4 counts = my_bins;
    my_bins = {0, 0, 0, 0};
    const u32 sum = counts.x + counts.y + counts.z + counts.w;
    const Prefix prefix = block_prefix(sum, memory.warp_sums);
    if (prefix.total < range.need) {
        range = {range.low, range.high - span - 1, range.need - prefix.total};
        return ~0u;
    }
    if (prefix.before < range.need && range.need <= prefix.before + sum) {
        memory.threshold_bin = own_bin_with(range.need - prefix.before, counts);
        memory.finalist_count = 0;
    }
    __syncthreads();
    const uint4 bin = memory.threshold_bin;
    const u32 top = bin.x << shift;
    range = {range.high - min(span, top + ((1u << shift) - 1)), range.high - top, bin.y};
    return bin.z;
}

// Finds the threshold in a range of at most 32 keys, one to a lane. Every warp works it out for itself.
DEVICE Threshold rank_finalists(const Range& range, const Fragment& fragment) {
    SharedStorage& memory = shared();
    fragment.for_each_quad([&](int quad) {
        const u32* keys = fragment.keys + 4 * quad;
        u32 least_depth = ~0u;
#pragma unroll
        for (int i = 0; i < 4; ++i) least_depth = min(least_depth, range.depth(keys[i]));
        if (least_depth > range.span()) return;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (range.depth(keys[i]) <= range.span()) memory.finalists[atomicInc(&memory.finalist_count, 32)] = keys[i];
        }
    });
    __syncthreads();
    const u32 count = memory.finalist_count;
    const u32 mine = lane() < count ? memory.finalists[lane()] : NO_KEY;
    u32 better = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) better += __shfl_sync(ALL_LANES, mine, first + i) > mine;
    }
    const u32 key = __reduce_min_sync(ALL_LANES, better < range.need ? mine : ~0u);
    const u32 ties = range.need - __popc(__ballot_sync(ALL_LANES, mine > key));
    return {key, ties, __popc(__ballot_sync(ALL_LANES, mine == key)) > ties};
}

// A range round the `need`-th best key, which is one key wide or holds at most `few` entries. The block must hold at
// least `need`. Each round divides the range by BINS, so no distribution takes more than a few.
DEVICE Range close_in(const Fragment& fragment, u32 need, u32 few) {
    // Scores of both signs span nearly all keys, most of them tiny numbers. So look in the top eight octaves first.
    u32 widest = (8u << 23) - 1;
    for (Range range = {NO_KEY + 1, ~0u, need};; widest = ~0u) {
        tighten(range, fragment);
        if (range.span() == 0 || narrow(range, fragment, min(range.span(), widest)) <= few) return range;
    }
}

// The threshold under the best `need` entries.
DEVICE Threshold find_threshold(const Fragment& fragment, int need) {
    const Range range = close_in(fragment, need, 32);
    return range.span() == 0 ? Threshold{range.low, range.need, true} : rank_finalists(range, fragment);
}

// Writes the entries that pass the threshold to the front of the list, in order, and returns their number.
template <bool WITH_KEYS>
DEVICE int keep(const Fragment& fragment, const Threshold& threshold) {
    SharedStorage& memory = shared();
    u32 kept = 0, tied = 0;  // a bit for each entry
    fragment.for_each([&](int i) {
        if (fragment.keys[i] >= threshold.key) kept |= 1u << i;
    });
    if (threshold.has_spare_ties) {
        fragment.for_each([&](int i) {
            if (fragment.keys[i] == threshold.key) tied |= 1u << i;
        });
    }
    const Prefix prefix = block_prefix(__popc(kept) | __popc(tied) << 16, memory.warp_sums);
    int slot = prefix.before & 0xffff, total = prefix.total & 0xffff;
    if (threshold.has_spare_ties) {
        int room = int(threshold.ties) - int(prefix.before >> 16);
        slot += min(room, 0);
        total -= (prefix.total >> 16) - threshold.ties;
        if (room < __popc(tied)) {
            for (; room > 0; --room) tied &= tied - 1;
            kept &= ~tied;
        }
    }
    fragment.for_each([&](int i) {
        if (kept >> i & 1) {
#if STAGES > 0
            if (WITH_KEYS) memory.keys[slot] = fragment.keys[i];
#endif
            memory.positions[slot++] = fragment.positions[i];
        }
    });
    __syncthreads();
    return total;
}
