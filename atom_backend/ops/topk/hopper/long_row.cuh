// Reduces a long row to one list of candidates. The blocks of a cluster each filter a part of it.

#include "ops/topk/hopper/filter.cuh"

constexpr int MOST_PARTS = 16;

// The sizes of the cluster's lists. Each warp has them all, block i's in lane i.
struct Census {
    int size, total, turn;

    METHOD void take(int own_size, int parts) {
        u32* published = &shared().list_sizes[turn ^= 1];
        if (threadIdx.x == 0) *published = own_size;
        if (threadIdx.x < (-own_size & 3)) shared().keys[own_size + threadIdx.x] = NO_KEY;  // lists travel in 16 bytes
        fence_async_proxy();
        __syncthreads();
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

// The most entries that `join_lists` can take.
constexpr int CLUSTER_CAPACITY = CAPACITY - 4 * MOST_PARTS;

// Every other block sends its list to the end of the first block's. Returns, there, the joined list's size.
DEVICE int join_lists(const Census& census, int part) {
    SharedStorage& memory = shared();
    const int padded = (census.size + 3) & ~3, own = __shfl_sync(ALL_LANES, padded, part);
    if (part > 0) {
        const int first = __reduce_add_sync(ALL_LANES, lane() < part ? padded : 0);
        if (threadIdx.x == 0 && own > 0) {
            send_to_first_block(memory.keys + first, memory.keys, 4 * own, memory.lists_ready);
            send_to_first_block(memory.positions + first, memory.positions, 4 * own, memory.lists_ready);
        }
        return 0;
    }
    const int total = __reduce_add_sync(ALL_LANES, padded);
    if (threadIdx.x == 0) memory.lists_ready.arrive_expecting(8 * (total - own));
    memory.lists_ready.wait(0);
    return total;
}

// Removes the entries up to `key` from the list, and returns its new size.
static __device__ __noinline__ int drop_up_to(u32 key, int size) {
    return keep<true>(fragment_from_list(size), {key + 1, 0, false});
}

// The first block appends the other blocks' lists to its own, shrinking it as it fills. Returns its new size.
static __device__ __noinline__ int gather_lists(Census census, int size, int k) {
    SharedStorage& memory = shared();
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
    if (!SOLO_COLUMNS) return {row.columns, 0, row.end, row.vectors_end, 0};
    const float chunks_each = __fdividef((row.end + CHUNK - 1) / CHUNK, parts);
    const int end = part + 1 == parts ? row.end : CHUNK * int(chunks_each * (part + 1));
    return {row.columns, CHUNK * int(chunks_each * part), end, min(end, row.vectors_end), 0};
}

// Starts the copies of the sample, which is the same in every part, and then the stream's first.
DEVICE Sample start_pass(const Row& row, const Stream& stream, int parts) {
    const Sample sample(row, row.end >> highest_bit(parts));
    if (SOLO_COLUMNS) __syncthreads();  // in a large block, this keeps all of the sample ahead of the stream
    stream.start();
    return sample;
}

// Leaves at least k candidates, the best k among them, in the list of part 0, and returns that list's size there.
DEVICE int list_candidates(const Row& row, int k, int part, int parts) {
    Stream stream = stream_of(row, part, parts);
    Census census = {};
    u32 bound;
    int size;
    // Outside the loop, the first copies do not wait for all that the compiler hoists from it and spills.
    const Sample sample = start_pass(row, stream, parts);
    for (float caution = 1;; caution *= 4) {  // a sample can mislead, and leave fewer than k
        sample.wait();
        bound = sample.bound(row.length(), k, caution);
        size = filter(stream, row.head, bound, k);
        if (parts > 1) census.take(size, parts);
        if ((parts > 1 ? census.total : size) >= k) break;
        start_pass(row, stream, parts);
    }
    if (parts > 1) {
        if (census.total > CLUSTER_CAPACITY) {  // a plateau, as in `filter`
            if (Ranges(census.size).first_of(part) >= k) size = drop_up_to(bound + 1, size);
            census.take(size, parts);
        }
        if (census.total <= CLUSTER_CAPACITY) return join_lists(census, part);
        if (part == 0) return gather_lists(census, size, k);
    }
    return size;
}
