// Divides a slab's scoring evenly among the blocks, from the lengths on the device.
//
// A tile is up to TILE_TOKENS tokens of one request. Tiles lie in numbered slots, some of which stay empty, so that a
// slot's request can be found without a sum over the requests. A slot costs one unit, and one more for each page that
// its tile sees. Each block takes an equal run of units. No two write the same score, so nothing is combined.

#include "ops/indexer/hopper/layout.cuh"

// Where a request starts in the slab.
DEVICE int first_row(const Params& params, int request) {
    const int token = params.cu_seqlens_q ? params.cu_seqlens_q[request] : request * params.seqlen_q;
    return min(max(token, params.first_token) - params.first_token, params.rows);
}

// This leaves each request a slot for each of its tiles.
DEVICE int slot_of(int request, int row) { return u32(row + request * (TILE_TOKENS - 1)) / TILE_TOKENS; }
DEVICE int slot_count(const Params& params) { return slot_of(params.requests, params.rows); }

// The last request of which `has_begun` holds, or else the first.
template <class Test>
DEVICE int find_request(const Params& params, Test has_begun) {
    int request = 0;
#pragma unroll 1
    for (int beyond = params.requests; beyond - request > 1;) {
        const int middle = (request + beyond) >> 1;
        (has_begun(middle) ? request : beyond) = middle;
    }
    return request;
}

// Negative if there is none.
DEVICE int table_row_of(const Params& params, int request) {
    const int row = params.table_rows ? params.table_rows[request] : request;
    return row < params.table_height ? row : -1;
}

struct Tile {
    int first_row, tokens, table_row;
    int keys;  // the most that one of its tokens sees; 0 if it needs no scores

    METHOD int cost() const { return 1 + u32(keys + PAGE_KEYS - 1) / PAGE_KEYS; }
};

DEVICE Tile tile_in(const Params& params, int slot) {
    const auto has_begun = [&](int each) { return slot_of(each, first_row(params, each)) <= slot; };
    const int guess = min(params.first_token + slot, params.requests - 1);  // right if each request has one token
    const bool is_right = TOKENS == 1 && has_begun(guess) & !has_begun(guess + 1);
    const int request = is_right ? guess : find_request(params, has_begun);
    const int start = first_row(params, request), index = slot - slot_of(request, start);
    Tile tile = {start + index * TILE_TOKENS, 0, table_row_of(params, request), 0};
    if (index >= 0) tile.tokens = min(first_row(params, request + 1) - tile.first_row, TILE_TOKENS);
#pragma unroll 4
    for (int token = 0; token < TILE_TOKENS; ++token)
        tile.keys = max(tile.keys, token < tile.tokens ? params.lengths[tile.first_row + token] : 0);
    tile.keys = min(tile.keys, params.width);
    if (tile.table_row < 0 || tile.keys <= params.most_unscored) tile.keys = 0;
    return tile;
}

// Pages of a tile.
struct Work {
    Tile tile;
    int first_page, end_page;
};

// What is left of a block's run of units. Each warp walks a copy of its own.
struct Share {
    int slot, unit, units_left;

    METHOD bool next(const Params& params, Work& work) {
        while (units_left > 0 && slot < slot_count(params)) {
            work.tile = tile_in(params, slot++);
            const int units = min(uniform(work.tile.cost()) - unit, units_left);
            work.first_page = max(unit - 1, 0), work.end_page = unit + units - 1;
            unit = 0, units_left -= units;
            if (work.first_page < work.end_page) return true;
        }
        return false;
    }
};

constexpr int PRICING_THREADS = PAGES_AHEAD ? THREADS - 32 : THREADS;

DEVICE void wait_for_pricing() {
    if (PAGES_AHEAD) named_wait(PRICING_BARRIER, PRICING_THREADS);
    else __syncthreads();
}

// The whole block calls this, but for a warp that prefetches. Each thread prices a run of slots.
DEVICE Share find_share(const Params& params, SharedStorage& shared) {
    const u32 thread = threadIdx.x - (PAGES_AHEAD && threadIdx.x >= 32 * PREFETCHING_WARP ? 32 : 0);
    const int slots = slot_count(params), each = (slots + PRICING_THREADS - 1) / PRICING_THREADS, first = thread * each;
    const int end = min(first + each, slots), lane = thread % 32, warp = thread / 32;
    u32 own = 0;
#pragma unroll 1
    for (int slot = first; slot < end; ++slot) own += tile_in(params, slot).cost();
    // With `running_sum` here, the compiler reorders the consumers' loop, and a prompt takes a tenth longer.
    u32 through = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const u32 below = __shfl_up_sync(ALL_LANES, through, distance);
        if (lane >= distance) through += below;
    }
    if (lane == 31) shared.warp_costs[warp] = through;
    if (threadIdx.x == 0) shared.first_slot = slots, shared.first_unit = 0;
    wait_for_pricing();

    const u32 of_warp = lane < PRICING_THREADS / 32 ? shared.warp_costs[lane] : 0;
    const u32 units = (__reduce_add_sync(ALL_LANES, of_warp) + gridDim.x - 1) / gridDim.x;
    u32 unit = blockIdx.x * units - (__reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0) + through - own);
    if (unit < own) {  // the share starts in this thread's slots
        int slot = first;
#pragma unroll 1
        for (u32 cost; slot + 1 < end && unit >= (cost = tile_in(params, slot).cost()); ++slot) unit -= cost;
        shared.first_slot = slot, shared.first_unit = unit;
    }
    wait_for_pricing();
    return {uniform(shared.first_slot), uniform(shared.first_unit), uniform(units)};
}

// Tells top-k each row's length and table row. `worker` counts the grid's threads that do this.
DEVICE void describe_rows(const Params& params, int worker, int workers) {
#pragma unroll 1
    for (int row = worker; row < params.rows; row += workers) {
        const int request = find_request(params, [&](int each) { return first_row(params, each) <= row; });
        const int table_row = table_row_of(params, request);
        const bool sees = first_row(params, request) <= row && row < first_row(params, request + 1) && table_row >= 0;
        params.slab_lengths[row] = sees ? min(max(params.lengths[row], 0), params.width) : 0;
        params.slab_table_rows[row] = table_row;
    }
}
