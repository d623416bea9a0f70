// Finds each token's range of its team's line. A block takes a team and a cache, with a warp for each token.
// Grid: (teams, 2).

#include "ops/sparse/hopper/sliding/ranges.cuh"

static_assert(THREADS == 32 * MOST_TEAM_TOKENS);

struct Picks {
    const int* indices;
    i64 step;
    int length;

    METHOD Picks(const Source& source, int token, bool exists)
        : indices(source.indices + token * source.indices_token), step(source.indices_step) {
        length = !exists ? 0 : source.lengths ? min(max(source.lengths[token], 0), source.width) : source.width;
    }

    METHOD int at(int place, bool backwards) const { return indices[(backwards ? length - 1 - place : place) * step]; }
};

// How many of the first picks are the last of `before`, if those are all of its picks, or all but one. Otherwise 0.
DEVICE int in_common(const Picks& before, const Picks& own, bool backwards) {
    if (before.length == 0 || own.length == 0) return 0;
    const int dropped = before.at(0, backwards) != own.at(0, backwards), count = before.length - dropped;
    if (count == 0 || count > own.length || before.at(dropped, backwards) != own.at(0, backwards)) return 0;
    bool differs = false;
#pragma unroll 4
    for (int place = threadIdx.x % 32; place < count; place += 32)
        differs |= before.at(dropped + place, backwards) != own.at(place, backwards);
    return __any_sync(ALL_LANES, differs) ? 0 : count;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    atom_sparse_hopper_align(const __grid_constant__ SparseCall call) {
    __shared__ int lengths[MOST_TEAM_TOKENS], commons[2][MOST_TEAM_TOKENS];  // the second forwards and backwards
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Source& source = call.sources[blockIdx.y];
    const int member = threadIdx.x / 32, token = blockIdx.x * call.team_tokens + member;
    const bool exists = member < call.team_tokens && token < call.tokens;
    const Picks own(source, token, exists), before(source, token - 1, exists && member > 0);
    const int forwards = in_common(before, own, false), backwards = in_common(before, own, true);
    if (threadIdx.x % 32 == 0) lengths[member] = own.length, commons[0][member] = forwards, commons[1][member] = backwards;
    __syncthreads();
    if (threadIdx.x >= MOST_TEAM_TOKENS) return;

    int gain = 0, end = 0;  // vLLM lists a window from its oldest key, and SGLang from its newest
    for (int each = 0; each < MOST_TEAM_TOKENS; ++each) gain += commons[1][each] - commons[0][each];
    for (int each = 0; each <= threadIdx.x; ++each) end += lengths[each] - commons[gain > 0][each];
    const int begin = end - lengths[threadIdx.x];
    ranges_of(call, blockIdx.x, blockIdx.y)[threadIdx.x] = {gain > 0 ? ~begin : begin, end};
}
