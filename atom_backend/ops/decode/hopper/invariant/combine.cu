// Combines the partial results of the batch-invariant work items that several workers shared, and fills the rows of no
// request. The warps of the blocks at a work item's boundaries take its outputs in turn.
// Grid: (workers, row tiles of a group).

#include "ops/decode/hopper/invariant/ordered_sum.cuh"
#include "ops/decode/hopper/padding.cuh"

constexpr int MOST_TEAMS = 16;  // so that a team still reads whole sectors

DEVICE OrderedSum sum_of_lane(const OrderedSum& own, int lane) {
    OrderedSum combined = {__shfl_sync(ALL_LANES, own.max_lse, lane), __shfl_sync(ALL_LANES, own.weight_sum, lane)};
#pragma unroll
    for (int i = 0; i < 8; ++i) combined.acc[i] = __shfl_sync(ALL_LANES, own.acc[i], lane);
    return combined;
}

// As `for_each_split` counts them for this block's rows.
DEVICE int visible_keys(const DecodeCall& call, int request, int rows_left) {
    const int table_row = call.table_rows ? call.table_rows[request] : request, keys = call.seq_lens[request];
    const int length = u32(table_row) < call.table_height ? min(max(keys, 0), call.most_keys) : 0;
    return call.causal ? length - call.heads.quotient(max(rows_left - TILE_ROWS, 0)) : length;
}

// Teams of lanes fetch a split group each, as far as there are idle lanes for that.
DEVICE void combine_item(const DecodeCall& call, const Boundary& boundary) {
    const QuerySpan span = query_span(call, boundary.request);
    const int first_row = first_row_of(boundary.group), rows_left = span.tokens * call.heads.value - first_row;
    const int splits = splits_for(visible_keys(call, boundary.request, rows_left));
    if (rows_left <= 0 || !fits_pool(boundary, splits, rows_left)) return;
    const int split_groups = (splits - 1) / GROUP_SPLITS + 1;
    const int turn = threadIdx.x / 32 * boundary.count + boundary.rank;
    const int vectors = min(rows_left, TILE_ROWS) * ROW_VECTORS;
    int teams = 1, team_bits = 5;
    while (teams < min(split_groups, MOST_TEAMS) && teams * vectors < THREADS * boundary.count) teams *= 2, --team_bits;
    const int team_size = 1 << team_bits, team = threadIdx.x % 32 >> team_bits, member = threadIdx.x & (team_size - 1);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int place = turn * team_size + member; place < vectors; place += THREADS / 32 * boundary.count * team_size) {
        const int row = u32(place) / ROW_VECTORS, vector = u32(place) % ROW_VECTORS;
        OrderedSum combined;
#pragma unroll 1
        for (int first = 0; first < split_groups; first += teams) {
            const int split = (first + team) * GROUP_SPLITS;
            const OrderedSum own =
                SplitGroup<1>(call, pool_slot(boundary, split), boundary.partial_rows, splits - split, row, vector)
                    .summed(0);
#pragma unroll 2
            for (int other = 0; other < min(teams, split_groups - first); ++other)
                combined.add_split_group(sum_of_lane(own, other * team_size + member));
        }
        if (team == 0) combined.write(destination_of(call, span.first_token, first_row + row), vector);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    atom_decode_hopper_invariant_combine(const __grid_constant__ DecodeCall call) {
    // Only the partial results come from the kernel before this one, and it has waited for all earlier ones.
    let_next_kernel_start();
    const Boundary boundary = call.boundaries[blockIdx.x];
    if (call.seqlen_q < 0) fill_padding(call);
    if (boundary.tile > 0 && boundary.request < call.requests) combine_item(call, boundary);
    // What follows in the stream waits only for this kernel, so one block must stay. The others make room.
    if (blockIdx.x == 0) wait_for_previous_kernel();
}
