// Walks a block's stretch of a bundled schedule, and tells the tiles that several members hold from members' own.
// Own tiles come from memory and take longer. So each split takes the same share of both kinds, and the splits of a
// bundle begin at different points of that round. With APART, other workers take the own tiles.

#include "ops/decode/hopper/tile_scheduler.cuh"
#include "ops/decode/hopper/members.cuh"

// Lane i holds member i. It adds the shared tiles [first_tile, own_tile) and then its own, up to `end_tile`.
struct BundleWalk {
    int place, members;
    int first_tile, own_tile, end_tile;  // 0 just past the last member
    int left;                            // of the split's tiles

    METHOD int tiles_of(bool own) const {
        return threadIdx.x % 32 >= members ? 0 : own ? end_tile - own_tile : own_tile - first_tile;
    }
};

DEVICE BundleWalk walk_of(const DecodeCall& call, int place, int requests) {
    const int lane = threadIdx.x % 32;
    const Member member = lane < MOST_MEMBERS && place + lane < requests ? load_member(call, place + lane) : Member{};
    const int members = __ffs(__ballot_sync(ALL_LANES, member.first_tile == 0) >> 1);
    const int next_first = __shfl_down_sync(ALL_LANES, member.first_tile, 1);
    return {place, members, member.first_tile, min(max(member.first_tile, next_first), member.end_tile),
            member.end_tile};
}

// The first place from here on that starts a bundle with work for this body, or one from `end_place` on.
DEVICE int next_bundle(const DecodeCall& call, int place, int end_place, int requests) {
    for (const int lane = threadIdx.x % 32; place < end_place; place += 16) {
        const int first_tile = lane <= 16 + MOST_MEMBERS && place + lane < requests
                                   ? load_now(&call.members[place + lane].first_tile) : 0;
        const u32 starts = __ballot_sync(ALL_LANES, first_tile == 0);
        if (const u32 found = starts & (APART ? ~starts >> 1 : ~0u) & 0xffff) return place + __ffs(found) - 1;
    }
    return place;
}

// Takes `count` tiles of one kind, after its first `skipped`. They come in ranges, within each of which the keys are in
// one member's row of the table, and the same members hold them.
template <class Producer>
DEVICE void load_kind(const DecodeCall& call, Producer& producer, Tile& tile, BundleWalk& walk, bool own, int skipped,
                      int count) {
    const int lane = threadIdx.x % 32;
    for (int index = 0; index < walk.members && count > 0; ++index) {
        const int tiles = __shfl_sync(ALL_LANES, walk.tiles_of(own), index);
        const int taken = min(tiles - skipped, count);
        int first_tile = __shfl_sync(ALL_LANES, own ? walk.own_tile : walk.first_tile, index) + skipped;
        skipped = max(skipped - tiles, 0);
        if (taken <= 0) continue;
        count -= taken;
        walk.left -= taken;
        for (const int end_tile = first_tile + taken; first_tile < end_tile;) {
            const Member member = load_member(call, walk.place + index);
            const int request = min(member.request, call.requests - 1), length = load_now(call.seq_lens + request);
            tile.first_key = first_tile * TILE_KEYS;
            const Pages pages = look_up_pages(call, member.table_row, tile.first_key);
            const bool is_later = lane > index;
            const int end_index = __ffs(__ballot_sync(ALL_LANES, is_later && walk.first_tile <= first_tile)) - 1;
            first_tile = __reduce_min_sync(ALL_LANES, is_later && lane < end_index ? walk.first_tile : end_tile);
            tile.first_holder_row = index * call.member_rows;
            tile.holder_rows = (end_index - index) * call.member_rows;
            tile.new_tokens = query_span(call, request).tokens;
            tile.length = u32(member.table_row) < call.table_height ? min(max(length, 0), call.most_keys) : 0;
            if (first_tile == end_tile && walk.left == 0) tile.flags |= IN_LAST_RANGE;
            // A request may have grown since it was planned.
            const int end_key = max(first_tile * TILE_KEYS, first_tile == member.end_tile ? tile.length : 0);
            producer.load_split(tile, member.table_row, pages, end_key);
            tile.flags &= ~STARTS_SPLIT;
        }
    }
}

// Takes the share from `start` to `end` of the bundle's tiles.
template <class Producer>
DEVICE void load_share(const DecodeCall& call, Producer& producer, Tile tile, BundleWalk walk, int start, int end) {
    const int shared = __reduce_add_sync(ALL_LANES, walk.tiles_of(false));
    const int own = APART ? 0 : __reduce_add_sync(ALL_LANES, walk.tiles_of(true)), all = shared + own;
    end = min(end, all);
    walk.left = end - start;
    if (APART) return load_kind(call, producer, tile, walk, false, start, walk.left);

    // It grows by 0 or 1 a tile, and ends at `shared`.
    const u32 ratio = fminf(__fdividef(shared, all), 1.0f) * 0x1p31f;
    const auto shared_before = [&](int at) { return min(max(int(u64(at) * ratio >> 31), at - own), shared); };
    const int first_shared = shared_before(start), shared_count = shared_before(end) - first_shared;
    const int count = walk.left, turn = count * __fdividef(start, all);
#pragma unroll 1
    for (int leg = 0; leg < 4; ++leg) {  // the shared tiles and the own ones from `turn` on, then both before it
        const bool is_own = leg % 2;
        const int tiles = is_own ? count - shared_count : shared_count;
        const int cut = min(max(is_own ? turn - shared_count : turn, 0), tiles);
        const int first = is_own ? start - first_shared : first_shared;
        load_kind(call, producer, tile, walk, is_own, leg < 2 ? first + cut : first, leg < 2 ? tiles - cut : cut);
    }
}

template <class Producer>
DEVICE void for_each_split(const DecodeCall& call, Producer& producer) {
    const int worker = blockIdx.x, requests = bundled_requests(call);
    const Boundary start = load_place(call.boundaries + worker);
    Boundary end = load_place(call.boundaries + worker + 1);
    if (APART && load_now(&call.boundaries[worker + 1].bundled_requests) < 0) end = {requests};  // it starts the tails
    const int end_place = min(end.request + (end.tile > 0), requests);
    for (int place = start.request, skipped = start.tile;; skipped = 0) {
        if (place < end_place) prefetch_to_l1(call.member_tokens + place * call.max_seqlen_q + threadIdx.x % 2 * 7);
        place = next_bundle(call, place, end_place, requests);
        if (place >= end_place) break;
        const BundleWalk walk = walk_of(call, place, requests);
        Tile tile;
        tile.flags = skipped == 0 && !APART ? STARTS_SPLIT | TAKES_SINK : STARTS_SPLIT;
        tile.first_row = 0;
        tile.span = Bundle{place, walk.members}.span(call);
        tile.slot = skipped > 0 ? worker : place == end.request ? call.workers + worker : -1;
#if APART
        if (skipped == 0) tile.slot = first_slot_of_bundle(place);
#endif
        load_share(call, producer, tile, walk, skipped, place == end.request ? end.tile : 1 << 30);
        place += walk.members;
    }
}
