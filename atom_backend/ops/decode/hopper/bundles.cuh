// Walks a block's stretch of a bundled schedule. ops/decode/sharing/kernels.py says what a bundle is.
// A tile is shared if several members hold it, and otherwise a member's own.

#include "ops/decode/hopper/tile_scheduler.cuh"
#include "ops/decode/hopper/members.cuh"

enum TileKind { SHARED_TILES = 1, OWN_TILES = 2, ALL_TILES = 3 };

// Lane i holds member i. It adds shared tiles from `first_tile` to `own_tile`, and then its own up to `end_tile`.
struct BundleWalk {
    int first_tile, own_tile, end_tile;  // past the last member there are none
    int left;                            // of the split's tiles

    METHOD BundleWalk(const DecodeCall& call, const Bundle& bundle) : first_tile(bundle.common_tiles) {
        const int lane = threadIdx.x % 32;
        end_tile = lane < bundle.members ? call.members[bundle.place + lane].end_tile : first_tile;
        own_tile = min(max(first_tile, __shfl_down_sync(ALL_LANES, first_tile, 1)), end_tile);
    }

    METHOD int first_of(int kind) const { return kind & SHARED_TILES ? first_tile : own_tile; }
    METHOD int count_of(int kind) const { return (kind & OWN_TILES ? end_tile : own_tile) - first_of(kind); }
    METHOD int total_of(int kind) const { return __reduce_add_sync(ALL_LANES, count_of(kind)); }
};

// Takes `count` tiles of a kind, after its first `skipped`. They come in ranges, within each of which the keys are in
// one member's row of the table, and the same members hold them.
template <class Producer>
DEVICE void load_tiles(const DecodeCall& call, Producer& producer, Tile& tile, const Bundle& bundle, BundleWalk& walk,
                       int kind, int skipped, int count) {
    const int lane = threadIdx.x % 32;
    for (int index = 0; index < bundle.members && count > 0; ++index) {
        const int tiles = __shfl_sync(ALL_LANES, walk.count_of(kind), index), taken = min(tiles - skipped, count);
        int first_tile = __shfl_sync(ALL_LANES, walk.first_of(kind), index) + skipped;
        skipped = max(skipped - tiles, 0);
        if (taken <= 0) continue;
        count -= taken;
        walk.left -= taken;
        for (const int end_tile = first_tile + taken; first_tile < end_tile;) {
            const Member member = load_member(call, bundle.place + index);
            const int request = min(member.request, call.requests - 1), length = load_now(call.seq_lens + request);
            tile.first_key = first_tile * TILE_KEYS;
            const Pages pages = look_up_pages(call, member.table_row, tile.first_key);
            const bool is_later = lane > index;
            const int end_index = __ffs(__ballot_sync(ALL_LANES, is_later && walk.first_tile <= first_tile)) - 1;
            first_tile = __reduce_min_sync(ALL_LANES, is_later && lane < end_index ? walk.first_tile : end_tile);
            tile.first_holder_row = index * call.member_rows;
            tile.holder_rows = (end_index - index) * call.member_rows;
            if (WIDE && u32(tile.first_holder_row) % BAND_ROWS + tile.holder_rows <= BAND_ROWS)
                tile.flags |= IN_ONE_BAND;
            tile.new_tokens = query_span(call, request).tokens;
            tile.length = u32(member.table_row) < call.table_height ? min(max(length, 0), call.most_keys) : 0;
            if (first_tile == end_tile && walk.left == 0) tile.flags |= IN_LAST_RANGE;
            // A request may have grown since it was planned.
            const int end_key = max(first_tile * TILE_KEYS, first_tile == member.end_tile ? tile.length : 0);
            producer.load_split(tile, member.table_row, pages, end_key);
            tile.flags &= ~(STARTS_SPLIT | int(IN_ONE_BAND));
        }
    }
}

// Takes the part from `start` to `end` of the bundle's tiles. Over a 16-bit cache, own tiles wait for memory and shared
// ones for the tensor cores. So each split takes the same part of both kinds. It goes round them from a point of its
// own, `turn`, so that blocks are at different kinds at any one time.
template <class Producer>
DEVICE void load_bundle(const DecodeCall& call, Producer& producer, Tile tile, const Bundle& bundle, int start,
                        int end) {
    BundleWalk walk(call, bundle);
    const int shared = walk.total_of(SHARED_TILES), all = walk.total_of(ALL_TILES);
    const int count = walk.left = min(end, all) - start;
    if constexpr (!WIDE) return load_tiles(call, producer, tile, bundle, walk, ALL_TILES, start, count);

    // However the ratio rounds, `shared_before` grows by 0 or 1 a tile, and ends at `shared`.
    const u32 ratio = fminf(__fdividef(shared, all), 1.0f) * 0x1p31f;
    const auto shared_before = [&](int at) { return min(max(int(u64(at) * ratio >> 31), at - all + shared), shared); };
    const int first_shared = shared_before(start), shared_count = shared_before(start + count) - first_shared;
    const int turn = count * __fdividef(start, all);
#pragma unroll 1
    for (int leg = 0; leg < 4; ++leg) {  // the shared tiles and the own ones from `turn` on, then both before it
        const bool is_own = leg % 2;
        const int first = is_own ? start - first_shared : first_shared;
        const int tiles = is_own ? count - shared_count : shared_count;
        const int cut = min(max(is_own ? turn - shared_count : turn, 0), tiles);
        load_tiles(call, producer, tile, bundle, walk, is_own ? OWN_TILES : SHARED_TILES, leg < 2 ? first + cut : first,
                   leg < 2 ? tiles - cut : cut);
    }
}

template <class Producer>
DEVICE void for_each_split(const DecodeCall& call, Producer& producer) {
    const int worker = blockIdx.x, requests = bundled_requests(call);
    const Boundary start = load_place(call.boundaries + worker), end = load_place(call.boundaries + worker + 1);
    const int end_place = min(end.request + (end.tile > 0), requests);
    for (int place = start.request, skipped = start.tile; place < end_place; skipped = 0) {
        prefetch_member_tokens(call, place);
        const Bundle bundle = bundle_at(call, place, requests);
        if (bundle.starts_here) {  // else the block's stretch starts just after it
            Tile tile;
            tile.flags = skipped == 0 ? STARTS_SPLIT | TAKES_SINK : STARTS_SPLIT;
            tile.first_row = 0;
            tile.span = bundle.span(call);
            tile.slot = skipped > 0 ? worker : place == end.request ? call.workers + worker : -1;
            load_bundle(call, producer, tile, bundle, skipped, place == end.request ? end.tile : 1 << 30);
        }
        place += bundle.members;
    }
}
