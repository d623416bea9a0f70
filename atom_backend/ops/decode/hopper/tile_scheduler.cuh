// Walks a block's stretch of the schedule, and finds its keys and queries in global memory.

#include "kernels/mla/passes.cuh"
#include "ops/decode/hopper/call.cuh"
#if BATCH_INVARIANT
#include "ops/decode/hopper/invariant/load_splits.cuh"
#endif

constexpr int KEY_PASSES = TILE_KEYS / PASS_ROWS;

// The pages of this thread's keys in one tile.
struct Pages {
    int of_pass[KEY_PASSES];
};

// Bounded by the table, not the length, so that the two are fetched side by side.
DEVICE Pages look_up_pages(const DecodeCall& call, int table_row, int first_key) {
    Pages pages;
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const int key = first_key + row_of_pass(pass);
        const int* entry = call.table + table_row * call.table_row + call.page_size.quotient(key) * call.table_step;
        pages.of_pass[pass] = key < call.most_keys && u32(table_row) < call.table_height ? *entry : -1;
    }
    return pages;
}

// This thread's keys in one tile. Slots past the length may hold NaN, so keys that are not `real` arrive as zeros.
struct KeyRows {
    const char* start[KEY_PASSES];
    bool real[KEY_PASSES];
};

DEVICE KeyRows key_rows(const DecodeCall& call, const Pages& pages, int first_key, int length) {
    KeyRows rows;
#pragma unroll
    for (int pass = 0; pass < KEY_PASSES; ++pass) {
        const int key = first_key + row_of_pass(pass), page = pages.of_pass[pass];
        rows.start[pass] = call.cache + page * call.cache_page + call.page_size.remainder(key) * call.cache_slot;
        rows.real[pass] = key < length && u32(page) < call.pages;
    }
    return rows;
}

// Row tiles or bundles that walk the same keys need them to stay in L2. Others would only push data out.
DEVICE u64 key_policy(const DecodeCall& call, const Tile& tile) {
#if BUNDLED
    const bool is_read_once = tile.holder_rows == call.member_rows;
#else
    const bool is_read_once = gridDim.y == 1;
#endif
    return is_read_once ? evict_first_policy() : evict_normal_policy();
}

// For full tiles, in pages of a multiple of 16 keys, TMA moves one pass for each warp.
struct TmaPass {
    int pass, page;
    u32 slot;
    u64 policy;
};

DEVICE TmaPass tma_pass(const DecodeCall& call, const Pages& pages, const Tile& tile) {
    const int pass = __shfl_sync(ALL_LANES, warp_in_group(), 0);
    const int* of_pass = pages.of_pass;
    const int page = pass < 2 ? (pass == 0 ? of_pass[0] : of_pass[1]) : pass == 2 ? of_pass[2] : of_pass[3];
    const u32 slot = call.page_size.remainder(tile.first_key + pass * PASS_ROWS);
    return {pass, __shfl_sync(ALL_LANES, page, 0), slot, key_policy(call, tile)};
}

// Whether to enter the stretch where the schedule says. Only these tiles outrun memory on keys that many items read.
constexpr bool WRAPS_AROUND = WIDE && !BATCH_INVARIANT && !BUNDLED;

// `load_split` takes a whole split, or one range of its keys.
constexpr bool HAS_RANGES = BUNDLED || WRAPS_AROUND;
constexpr int ENDS_LOAD = HAS_RANGES ? int(ENDS_RANGE) : int(ENDS_SPLIT);

DEVICE void mark_last(Tile& tile) {
    tile.flags |= HAS_RANGES && tile.flags & IN_LAST_RANGE ? ENDS_LOAD | ENDS_SPLIT : ENDS_LOAD;
}

DEVICE void advance(Tile& tile) {
    tile.flags &= ~(STARTS_SPLIT | BY_TMA);
    tile.first_key += TILE_KEYS;
}

#if !BUNDLED
// Calls producer.load_split(first tile, row of the table, the tile's pages, end of the keys) for each work item
// from `start` to `end`. `flags` says whether those keys start their split, and whether they end it.
// A split must get at least one tile, if only a masked one, so that its rows are always written.
template <class Producer>
DEVICE void load_between(const DecodeCall& call, Producer& producer, const Boundary& start, const Boundary& end,
                         int flags) {
    const int worker = blockIdx.x;
    int request = start.request, group = start.group, first_key = start.tile * TILE_KEYS;
    const int groups_of_end_request = end.group + (end.tile > 0);
    while (request < call.requests &&
           (request < end.request || (request == end.request && group < groups_of_end_request))) {
        const int table_row = call.table_rows ? call.table_rows[request] : request;
        const int length = load_now(call.seq_lens + request);
        const Pages pages = look_up_pages(call, table_row, first_key);
        Tile tile;
        tile.span = query_span(call, request);
        const int rows = tile.span.tokens * call.heads.value;
        tile.first_row = first_row_of(group, rows);
        if (tile.first_row < rows) {
            const bool ends_early = request == end.request && group == end.group;
            tile.flags = first_key == 0 ? flags | TAKES_SINK : flags;
            tile.first_key = first_key;
            tile.length = u32(table_row) < call.table_height ? min(max(length, 0), call.most_keys) : 0;
            tile.slot = first_key > 0 ? worker : ends_early ? call.workers + worker : -1;
            const int later_tokens = call.heads.quotient(max(rows - tile.first_row - TILE_ROWS, 0));
            const int visible = call.causal ? tile.length - later_tokens : tile.length;
#if BATCH_INVARIANT
            const auto look_up = [&](int key) { return look_up_pages(call, table_row, key); };
            load_fixed_splits(call, producer, tile, table_row, pages, look_up, visible, ends_early ? end.tile : 0);
#else
            const int end_key = ends_early ? min(end.tile * TILE_KEYS, visible) : visible;
            producer.load_split(tile, table_row, pages, end_key);
#endif
        }
        first_key = 0;
        if (++group * gridDim.y * TILE_ROWS >= rows) ++request, group = 0;
    }
}

// One lap goes from the stretch's entry to its end, and a second from its start to the entry.
// The schedule puts an entry inside a work item only if the whole stretch lies there. The laps then make one split.
template <class Producer>
DEVICE void for_each_split(const DecodeCall& call, Producer& producer) {
    const Boundary* own = call.boundaries + blockIdx.x;
#pragma unroll 1
    for (bool is_second = false;; is_second = true) {
        Boundary from = load_place(own), to = load_place(own + 1);
        if constexpr (!WRAPS_AROUND) return load_between(call, producer, from, to, STARTS_SPLIT);
        const int start_tile = from.tile, entry_tile = load_now(&own->entry_tile);
        const int entry_group = from.group + (entry_tile < start_tile);
        if (is_second) to.request = from.request, to.group = entry_group, to.tile = entry_tile;
        else from.group = entry_group, from.tile = entry_tile;
        const bool laps_share_a_split = entry_tile > start_tile;
        const int omitted = !laps_share_a_split ? 0 : is_second ? int(STARTS_SPLIT) : int(IN_LAST_RANGE);
        load_between(call, producer, from, to, (STARTS_SPLIT | int(IN_LAST_RANGE)) & ~omitted);
        if (is_second || entry_tile == start_tile) return;
    }
}
#endif
