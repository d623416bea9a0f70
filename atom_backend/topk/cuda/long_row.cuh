// Reduces a long row to one list of candidates. The blocks of a cluster each filter a part of it.

#include "topk/cuda/filter.cuh"

constexpr int MOST_PARTS = 16;

// The sizes of the cluster's lists. Each warp has them all, block i's in lane i.
struct Census {
    int size, total, turn;

    METHOD void take(int own_size, int parts) {
        u32* published = &shared().list_sizes[turn ^= 1];
        if (threadIdx.x == 0) *published = own_size;
        cluster_arrive();
        cluster_wait();
        size = lane() < parts ? load_from_block(published, lane()) : 0;
        total = __reduce_add_sync(ALL_LANES, size);
    }
};

// Lays items end to end, `count` of them for the block of this lane's number.
struct Ranges {
    int first;

    METHOD explicit Ranges(int count) : first(running_sum<MOST_PARTS>(count) - count) {}
    METHOD int first_of(int part) const { return __shfl_sync(ALL_LANES, first, part); }

    // An item beyond the last gets the last part.
    METHOD int part_of(int item) const {
        int part = 0;
#pragma unroll
        for (int step = MOST_PARTS / 2; step > 0; step /= 2) {
            if (first_of(part + step) <= item) part += step;
        }
        return part;
    }
};

// The most entries that `hand_from_cluster` can take: each list may leave a thread's run nearly empty.
constexpr int CLUSTER_CAPACITY = CAPACITY - MOST_PARTS * HAND;

DEVICE Hand hand_from_cluster(const Census& census) {
    const int quads = quads_for(census.total + MOST_PARTS * HAND), run = 4 * quads;
    const Ranges threads(int(__fdividef(census.size + run - 0.5f, run)));  // rounds up
    const int part = threads.part_of(threadIdx.x), first = run * (threadIdx.x - threads.first_of(part));
    const int count = __shfl_sync(ALL_LANES, census.size, part) - first;
    return hand_from_run(quads, first, count, [&](const void* from) { return load_four_from_block(from, part); });
}

static __device__ __noinline__ int drop_up_to(u32 key, int size) {
    return keep<true>(hand_from_list(size), {key + 1, 0, false});
}

// The first block appends the other blocks' lists to its own, shrinking it as it fills. Returns its new size.
static __device__ __noinline__ int gather_lists(Census census, int size, int k) {
    Shared& memory = shared();
    const Ranges entries(census.size);
    for (int taken = size; taken < census.total;) {
        if (size == CAPACITY) {
            shrink_list(k);
            size = k;
        }
        const int count = min(CAPACITY - size, census.total - taken);
        for (int place = threadIdx.x; place - lane() < count; place += THREADS) {
            const int part = entries.part_of(taken + place), slot = taken + place - entries.first_of(part);
            if (place >= count) continue;
            const u32 key = load_from_block(memory.keys + slot, part);
            memory.positions[size + place] = load_from_block(memory.positions + slot, part);
            memory.keys[size + place] = key;
        }
        size += count;
        taken += count;
        __syncthreads();
    }
    return size;
}

// The columns that one of `parts` blocks filters. Any rounding serves, since neighbours round alike.
DEVICE Stream stream_of(const Row& row, int part, int parts) {
    const float chunks_each = __fdividef((row.end + CHUNK - 1) / CHUNK, parts);
    const int end = part + 1 == parts ? row.end : CHUNK * int(chunks_each * (part + 1));
    return {row.columns, CHUNK * int(chunks_each * part), end, 0};
}

// Gives part 0 at least k candidates, the best k among them. It may still be reading the other parts' memory.
DEVICE Hand find_candidates(const Row& row, int k, int part, int parts) {
    Stream stream = stream_of(row, part, parts);
    Census census = {};
    u32 bound;
    int size;
    for (float caution = 1;; caution *= 4) {  // a sample can mislead, and leave fewer than k
        Sample sample(row.end >> highest_bit(parts));  // the same in every part, and so is the bound
        sample.load(row);
        stream.start();
        bound = sample.bound(row.length(), k, caution);
        size = filter(stream, row.head, bound, k);
        if (parts > 1) census.take(size, parts);
        if ((parts > 1 ? census.total : size) >= k) break;
    }
    if (parts > 1) {
        if (census.total > CLUSTER_CAPACITY) {  // a plateau, as in `filter`
            if (Ranges(census.size).first_of(part) >= k) size = drop_up_to(bound + 1, size);
            census.take(size, parts);
        }
        if (part > 0) return {};
        if (census.total <= CLUSTER_CAPACITY) return hand_from_cluster(census);
        size = gather_lists(census, size, k);
    }
    return hand_from_list(size);
}
