// Mixes the pieces of the batch-invariant units that several workers shared, and fills the rows of no request.
// The warps of the blocks at a unit's cuts take its outputs in turn. Grid: (workers, row tiles of a group).

#include "ops/decode/hopper/invariant/mix.cuh"
#include "ops/decode/hopper/padding.cuh"

constexpr int MOST_TEAMS = 16;  // so that a team still reads whole sectors

DEVICE OrderedMix mix_of_lane(const OrderedMix& own, int lane) {
    OrderedMix mix = {__shfl_sync(ALL_LANES, own.top, lane), __shfl_sync(ALL_LANES, own.total, lane)};
#pragma unroll
    for (int i = 0; i < 8; ++i) mix.sums[i] = __shfl_sync(ALL_LANES, own.sums[i], lane);
    return mix;
}

// As `walk` counts them for this block's rows.
DEVICE int visible_keys(const Call& call, int request, int rows_left) {
    const int table_row = call.table_rows ? call.table_rows[request] : request, keys = call.seq_lens[request];
    const int length = u32(table_row) < call.table_height ? min(max(keys, 0), call.most_keys) : 0;
    return call.causal ? length - call.heads.quotient(max(rows_left - TILE_ROWS, 0)) : length;
}

// Teams of lanes fetch a chapter each, as far as there are idle lanes for that.
DEVICE void combine_unit(const Call& call, const Cut& cut) {
    const QuerySpan span = query_span(call, cut.request);
    const int first_row = first_row_of(cut.group), rows_left = span.tokens * call.heads.value - first_row;
    const int pieces = pieces_for(visible_keys(call, cut.request, rows_left));
    if (!fits_pool(cut, pieces, rows_left)) return;
    const int chapters = (pieces - 1) / CHAPTER_PIECES + 1;
    const int turn = threadIdx.x / 32 * cut.count + cut.rank, vectors = min(rows_left, TILE_ROWS) * ROW_VECTORS;
    int teams = 1, team_bits = 5;
    while (teams < min(chapters, MOST_TEAMS) && teams * vectors < THREADS * cut.count) teams *= 2, --team_bits;
    const int team_size = 1 << team_bits, team = threadIdx.x % 32 >> team_bits, member = threadIdx.x & (team_size - 1);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int place = turn * team_size + member; place < vectors; place += THREADS / 32 * cut.count * team_size) {
        const int row = u32(place) / ROW_VECTORS, vector = u32(place) % ROW_VECTORS;
        OrderedMix mix;
#pragma unroll 1
        for (int first = 0; first < chapters; first += teams) {
            const int piece = (first + team) * CHAPTER_PIECES;
            const OrderedMix own =
                Chapter<1>(call, pool_slot(cut, piece), cut.piece_rows, pieces - piece, row, vector).mixed(0);
#pragma unroll 2
            for (int other = 0; other < min(teams, chapters - first); ++other)
                mix.add_chapter(mix_of_lane(own, other * team_size + member));
        }
        if (team == 0) mix.write(destination_of(call, span.first_token, first_row + row), vector);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    atom_decode_hopper_invariant_combine(const __grid_constant__ Call call) {
    // Only the pieces come from the kernel before this one, and it has waited for all earlier ones.
    let_next_kernel_start();
    const Cut cut = call.cuts[blockIdx.x];
    if (call.seqlen_q < 0) fill_padding(call);
    if (cut.tile > 0 && cut.request < call.requests) combine_unit(call, cut);
    // What follows in the stream waits only for this kernel, so one block must stay. The others make room.
    if (blockIdx.x == 0) wait_for_previous_kernel();
}
