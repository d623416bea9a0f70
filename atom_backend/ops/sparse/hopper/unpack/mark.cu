// Gives a place in the copy to each group of slots that holds a picked key. A block collects the groups of its share
// of the indices, and then places those that no other block has claimed. Their order varies, but changes no result.

#include "ops/sparse/hopper/unpack/group_set.cuh"

constexpr int WARPS = THREADS / 32, IN_FLIGHT = 8, RUN_PICKS = 32 * IN_FLIGHT;
constexpr int MOST_READERS = 8;  // warps that take turns at one token's indices

struct SharedStorage {
    GroupSet groups;
    int slot_ends[2];
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

DEVICE int readers_of(const Source& source) { return min((source.width + RUN_PICKS - 1) / RUN_PICKS, MOST_READERS); }

// Returns one past the highest slot that this lane saw. The first run does not wait for the token's length.
DEVICE int collect(const SparseCall& call, const Source& source, int token, int reader, GroupSet& groups) {
    const int lane = threadIdx.x % 32;
    const int* indices = source.indices + token * source.indices_token;
    const int length = source.lengths ? load_now(source.lengths + token) : source.width;
    int first = reader * RUN_PICKS, end = 0;
    do {
        int slots[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
            slots[i] = load_now(indices + min(first + 32 * i + lane, source.width - 1) * source.indices_step);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            const bool counts = first + 32 * i + lane < length && u32(slots[i]) < source.slots;
            const int group = counts ? group_of(source, slots[i]) : -1;
            if (counts) end = max(end, slots[i] + 1);
            const bool repeats_neighbour = __shfl_up_sync(ALL_LANES, group, 1) == group && lane > 0;
            if (counts && !repeats_neighbour) groups.add(group, call.copy.capacity);
        }
        first += readers_of(source) * RUN_PICKS;
    } while (first < min(length, source.width));
    return end;
}

// The first of `count` places for this lane. A warp takes all its lanes' at once.
DEVICE int take_places(const UnpackedCopy& copy, int count) {
    const int lane = threadIdx.x % 32;
    int through_own = count, first = 0;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const int before = __shfl_up_sync(ALL_LANES, through_own, distance);
        if (lane >= distance) through_own += before;
    }
    if (lane == 31 && through_own > 0) first = atomicAdd(copy.picked_groups, through_own);
    return __shfl_sync(ALL_LANES, first, 31) + through_own - count;
}

// A thread takes a word at a time.
DEVICE void claim(const UnpackedCopy& copy, const GroupSet& groups) {
    for (int turn = threadIdx.x; turn / 32 * 32 < groups.words; turn += THREADS) {
        GroupSet::Entry won = {};
        if (turn < groups.words) {
            won = groups.entries[groups.used[turn]];
            won.bits &= ~atomicOr(copy.claimed + won.word, won.bits);
        }
        for (int place = take_places(copy, __popc(won.bits)); won.bits && place < copy.capacity; ++place) {
            const int group = 32 * won.word + __ffs(won.bits) - 1;
            copy.places[group] = place;
            copy.groups[place] = group;
            won.bits &= won.bits - 1;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) atom_sparse_hopper_mark(const __grid_constant__ SparseCall call) {
    extern __shared__ __align__(16) char memory[];
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(memory);
    let_next_kernel_start();
    shared.groups.clear();
    if (threadIdx.x < 2) shared.slot_ends[threadIdx.x] = 0;
    __syncthreads();

    const u32 first_readers = readers_of(call.sources[0]), readers = first_readers + readers_of(call.sources[1]);
    const u32 turns = call.tokens * readers;
    for (u32 turn = threadIdx.x / 32 * gridDim.x + blockIdx.x; turn < turns; turn += WARPS * gridDim.x) {
        const bool in_extra = turn % readers >= first_readers;
        const int reader = turn % readers - (in_extra ? first_readers : 0);
        const int own_end = collect(call, call.sources[in_extra], turn / readers, reader, shared.groups);
        const int end = __reduce_max_sync(ALL_LANES, own_end);
        if (threadIdx.x % 32 == 0) atomicMax(shared.slot_ends + in_extra, end);
    }
    __syncthreads();

    wait_for_previous_kernel();  // which clears the claims
    if (threadIdx.x < 2) atomicMax(call.copy.slot_ends + threadIdx.x, shared.slot_ends[threadIdx.x]);
    if (shared.groups.words <= call.copy.capacity) claim(call.copy, shared.groups);
    else if (threadIdx.x == 0) atomicAdd(call.copy.picked_groups, shared.groups.words);
}
