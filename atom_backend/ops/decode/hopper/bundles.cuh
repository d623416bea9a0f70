// Walks a block's stretch of a bundled schedule. ops/decode/sharing/kernels.py says what a bundle is.

#include "ops/decode/hopper/tile_scheduler.cuh"
#include "ops/decode/hopper/members.cuh"

// Takes up to `left` of a bundle's tiles, after the first `skipped`. They come in ranges, within each of which the keys
// are in one member's row of the table, and the same members hold them.
template <class Producer>
DEVICE void load_bundle(const DecodeCall& call, Producer& producer, Tile tile, const Bundle& bundle, int skipped,
                        int left) {
    const int lane = threadIdx.x % 32;
    for (int index = 0; index < bundle.members && left > 0; ++index) {
        const Member member = load_member(call, bundle.place + index);
        int first_tile = member.first_tile + skipped;
        skipped = max(first_tile - member.end_tile, 0);
        if (first_tile >= member.end_tile) continue;
        const int end_tile = first_tile + min(member.end_tile - first_tile, left);
        left -= end_tile - first_tile;
        while (first_tile < end_tile) {
            const int request = min(member.request, call.requests - 1), length = load_now(call.seq_lens + request);
            tile.first_key = first_tile * TILE_KEYS;
            const Pages pages = look_up_pages(call, member.table_row, tile.first_key);
            const bool is_later = lane > index;
            const int end_index = __ffs(__ballot_sync(ALL_LANES, is_later && bundle.common_tiles <= first_tile)) - 1;
            first_tile = __reduce_min_sync(ALL_LANES, is_later && lane < end_index ? bundle.common_tiles : end_tile);
            tile.first_holder_row = index * call.member_rows;
            tile.holder_rows = (end_index - index) * call.member_rows;
            tile.new_tokens = query_span(call, request).tokens;
            tile.length = u32(member.table_row) < call.table_height ? min(max(length, 0), call.most_keys) : 0;
            if (first_tile == end_tile && (left == 0 || index == bundle.members - 1)) tile.flags |= IN_LAST_RANGE;
            // A request may have grown since it was planned.
            const int end_key = max(first_tile * TILE_KEYS, first_tile == member.end_tile ? tile.length : 0);
            producer.load_split(tile, member.table_row, pages, end_key);
            tile.flags &= ~STARTS_SPLIT;
        }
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
            load_bundle(call, producer, tile, bundle, skipped, place == end.request ? end.tile - skipped : 1 << 30);
        }
        place += bundle.members;
    }
}
