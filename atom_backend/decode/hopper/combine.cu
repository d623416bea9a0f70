// Combines the pieces of split units, and fills the rows that belong to no request.
// Grid: (workers, row tiles of a group). The blocks at a unit's cuts each take an equal share of its output vectors.

#include "decode/hopper/call.cuh"

constexpr int ROW_VECTORS = LATENT / 8;
constexpr int BATCH = 5;       // pieces that a thread has in flight
constexpr int MOST_TEAMS = 32;  // when a share is narrow, teams of threads divide the pieces among them

// Pieces of one output vector, weighted by exp(their LSE - top).
struct Mix {
    float top = negative_infinity(), total = 0.0f, sums[8] = {};
};

DEVICE float weight_of(float lse, float top) { return lse == negative_infinity() ? 0.0f : __expf(lse - top); }
DEVICE float normaliser(float total) { return total == 0.0f ? 0.0f : __fdividef(1.0f, total); }

DEVICE Mix mix_pieces(const Call& call, int first_cut, int pieces, int vector, int team, int teams) {
    const int row = vector / ROW_VECTORS, column = vector % ROW_VECTORS;
    const int summing_warp = column / (ROW_VECTORS / 2) * 4 + column % 8 / 2;
    Mix mix;
    for (int first = team; first < pieces; first += BATCH * teams) {
        float lses[BATCH], scales[BATCH] = {}, top = mix.top;
        uint4 values[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int index = first + i * teams;
            const i64 piece = piece_in(first_cut - 1 + (index == 0 ? call.workers : index));
            lses[i] = negative_infinity();
            if (index < pieces) {
                values[i] = __ldcg(reinterpret_cast<const uint4*>(call.piece_out) + piece * TILE_ROWS * ROW_VECTORS + vector);
                lses[i] = __ldcg(call.piece_lse + piece * TILE_ROWS + row);
                scales[i] = __ldcg(call.piece_scale + piece * SUMMING_WARPS + summing_warp);
            }
        }
#pragma unroll
        for (float lse : lses) top = fmaxf(top, lse);
        const float decay = weight_of(mix.top, top);
        mix.top = top;
        mix.total *= decay;
#pragma unroll
        for (float& sum : mix.sums) sum *= decay;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const float weight = weight_of(lses[i], top);
            const u32 pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
            mix.total += weight;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const float2 pair = unpack_float16_pair(pairs[j]);
                mix.sums[2 * j] += weight * scales[i] * pair.x;
                mix.sums[2 * j + 1] += weight * scales[i] * pair.y;
            }
        }
    }
    return mix;
}

// One block's part of a split unit.
struct Share {
    int first_cut = 0, pieces = 0, first_token = 0, first_row = 0;
    int begin = 0, end = 0;  // vectors of the row tile
};

DEVICE Share find_share(const Call& call) {
    const Cut cut = call.cuts[blockIdx.x / PARTS];
    if (cut.tile == 0 || cut.request >= call.requests) return {};
    const QuerySpan span = query_span(call, cut.request);
    const int first_row = first_row_of(cut.group);
    const int lines = min(max(span.tokens * call.heads.value - first_row, 0), TILE_ROWS) * ROW_VECTORS / 8;
    const int size = 8 * ((lines + cut.count * PARTS - 1) / (cut.count * PARTS)), begin = (cut.rank * PARTS + blockIdx.x % PARTS) * size;
    return {int(blockIdx.x / PARTS) - cut.rank, cut.count + 1, span.first_token, first_row, begin, min(begin + size, 8 * lines)};
}

DEVICE void combine_wide_share(const Call& call, const Share& share) {
    for (int vector = share.begin + threadIdx.x; vector < share.end; vector += THREADS) {
        const Mix mix = mix_pieces(call, share.first_cut, share.pieces, vector, 0, 1);
        const Destination to = destination_of(call, share.first_token, share.first_row + vector / ROW_VECTORS);
        const float factor = normaliser(mix.total);
        u32 pairs[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) pairs[j] = pack_pair<BFLOAT16>(mix.sums[2 * j] * factor, mix.sums[2 * j + 1] * factor);
        reinterpret_cast<uint4*>(to.out)[vector % ROW_VECTORS] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        if (to.lse && vector % ROW_VECTORS == 0) *to.lse = mix.top + __logf(mix.total);
    }
}

DEVICE void combine_narrow_share(const Call& call, const Share& share) {
    __shared__ float tops[THREADS], totals[THREADS];
    __shared__ __align__(16) float sums[THREADS][8];
    const int vectors = share.end - share.begin, team_size = max(vectors, THREADS / MOST_TEAMS);
    const int teams = min(THREADS / team_size, share.pieces), team = threadIdx.x / team_size, own = threadIdx.x % team_size;
    if (team < teams && own < vectors) {
        const Mix mix = mix_pieces(call, share.first_cut, share.pieces, share.begin + own, team, teams);
        tops[threadIdx.x] = mix.top;
        totals[threadIdx.x] = mix.total;
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[threadIdx.x][i] = mix.sums[i];
    }
    __syncthreads();

    // A thread now takes one pair of outputs, over all teams.
    for (int pair = threadIdx.x; pair < 4 * vectors; pair += THREADS) {
        const int vector = share.begin + pair / 4;
        float top = negative_infinity(), total = 0.0f, low = 0.0f, high = 0.0f;
#pragma unroll 8
        for (int from = 0; from < teams; ++from) top = fmaxf(top, tops[from * team_size + pair / 4]);
#pragma unroll 8
        for (int from = 0; from < teams; ++from) {
            const int mixer = from * team_size + pair / 4;
            const float weight = weight_of(tops[mixer], top);
            total += weight * totals[mixer];
            low += weight * sums[mixer][pair % 4 * 2];
            high += weight * sums[mixer][pair % 4 * 2 + 1];
        }
        const Destination to = destination_of(call, share.first_token, share.first_row + vector / ROW_VECTORS);
        const int column = vector % ROW_VECTORS * 4 + pair % 4;
        reinterpret_cast<u32*>(to.out)[column] = pack_pair<BFLOAT16>(low * normaliser(total), high * normaliser(total));
        if (to.lse && column == 0) *to.lse = top + __logf(total);
    }
}

// Tokens before the first offset, and from the highest on, are padding. A warp fills a row at a time.
DEVICE void fill_padding(const Call& call) {
    const int lane = threadIdx.x % 32, start = min(max(call.cu_seqlens_q[0], 0), call.tokens);
    int end = max(call.cu_seqlens_q[call.requests], start);
    if (end < call.tokens) {
        for (int request = lane; request < call.requests; request += 32) end = max(end, call.cu_seqlens_q[request]);
        end = __reduce_max_sync(ALL_LANES, end);
    }
    const int padding_rows = (max(call.tokens - end, 0) + start) * call.heads.value, blocks = gridDim.x * gridDim.y;
    for (i64 index = threadIdx.x / 32 * blocks + piece_in(blockIdx.x); index < padding_rows; index += THREADS / 32 * blocks) {
        const int row = index < start * call.heads.value ? index : index + (end - start) * call.heads.value;
        const Destination to = destination_of(call, 0, row);
        for (int vector = lane; vector < ROW_VECTORS; vector += 32) reinterpret_cast<uint4*>(to.out)[vector] = {};
        if (to.lse && lane == 0) *to.lse = sink_of(call, row);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) atom_decode_hopper_combine(const __grid_constant__ Call call) {
    // Only the pieces come from the kernel before this one, and it has waited for all earlier ones.
    let_next_kernel_start();
    const Share share = find_share(call);
    if (call.seqlen_q < 0) fill_padding(call);
    wait_for_previous_kernel();
    if (share.end - share.begin > THREADS / 2) combine_wide_share(call, share);
    else if (share.end > share.begin) combine_narrow_share(call, share);
}
