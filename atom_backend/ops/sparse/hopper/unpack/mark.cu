// Gives a place in the copy to each group of slots that holds a picked key. A block collects the groups of its share
// of the indices, and then places those that no other block has claimed. Their order varies, but changes no result.

#include "ops/sparse/hopper/unpack/group_set.cuh"

constexpr int WARPS = THREADS / 32, LANE_PICKS = 8, RUN_PICKS = 32 * LANE_PICKS;
constexpr int MOST_READERS = 8;  // warps that take turns at one token's indices

struct SharedStorage {
    GroupSet groups;
    int slot_ends[2];
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

DEVICE int readers_of(const Source& source) { return min((source.width + RUN_PICKS - 1) / RUN_PICKS, MOST_READERS); }

// A token's indices from `first` on, and -1 past their width.
DEVICE void read_picks(const Source& source, int token, int first, int (&slots)[LANE_PICKS]) {
    const int* from = source.indices + token * source.indices_token + first * source.indices_step;
    if (source.indices_step == 1 && u64(from) % 16 == 0 && first + LANE_PICKS <= source.width) {
#pragma unroll
        for (int i = 0; i < LANE_PICKS; i += 4) {
            const int4 four = __ldg(reinterpret_cast<const int4*>(from + i));
            slots[i] = four.x, slots[i + 1] = four.y, slots[i + 2] = four.z, slots[i + 3] = four.w;
        }
    } else {
#pragma unroll
        for (int i = 0; i < LANE_PICKS; ++i, from += source.indices_step)
            slots[i] = first + i < source.width ? __ldg(from) : -1;
    }
}

// Neighbouring picks mostly share a word, so a lane adds a word at a time. A negative group is none.
DEVICE void add_groups(int (&picked)[LANE_PICKS], GroupSet& groups, int capacity) {
    while (true) {
        int highest = -1;
#pragma unroll
        for (const int group : picked) highest = max(highest, group);
        if (highest < 0) return;
        u32 bits = 0;
#pragma unroll
        for (int& group : picked)
            if (group >= (highest & -32)) bits |= 1u << (group & 31), group = -1;
        groups.add(highest / 32, bits, capacity);
    }
}

// Returns one past the highest slot that this lane saw. The first run does not wait for the token's length.
DEVICE int collect(const SparseCall& call, const Source& source, int token, int reader, GroupSet& groups) {
    const int length = source.lengths ? load_now(source.lengths + token) : source.width;
    int first = reader * RUN_PICKS + threadIdx.x % 32 * LANE_PICKS, highest = -1;
    do {
        int slots[LANE_PICKS], picked[LANE_PICKS];
        read_picks(source, token, first, slots);
#pragma unroll
        for (int i = 0; i < LANE_PICKS; ++i) {
            const int group = group_of(source, slots[i]);
            const bool counts = (first + i < length) & (u32(slots[i]) < source.slots);  // without a branch
            picked[i] = counts ? group : -1;
            highest = max(highest, counts ? slots[i] : -1);
        }
        add_groups(picked, groups, call.copy.capacity);
        first += MOST_READERS * RUN_PICKS;
    } while (first < min(length, source.width));
    return highest + 1;
}

// The first of `count` places for this lane. A warp takes all its lanes' at once.
DEVICE int take_places(const UnpackedCopy& copy, int count) {
    const int through_own = running_sum(count);
    const int first = threadIdx.x % 32 == 31 && through_own > 0 ? atomicAdd(copy.picked_groups, through_own) : 0;
    return __shfl_sync(ALL_LANES, first, 31) + through_own - count;
}

// A thread takes a word at a time.
DEVICE void claim(const UnpackedCopy& copy, const GroupSet& groups) {
#pragma unroll 1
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
