// One pass over a long row, which lists the scores above a bound. A sample of the row gives the bound.

#include "ops/topk/hopper/row.cuh"

DEVICE Fragment fragment_from_list(int size) {
    Fragment fragment;
    fragment.quads = quads_for(size);
    const int first = 4 * fragment.quads * threadIdx.x;
    fragment.for_each_quad([&](int quad) {
        const uint4 keys = *reinterpret_cast<const uint4*>(shared().keys + first + 4 * quad);
        const uint4 positions = *reinterpret_cast<const uint4*>(shared().positions + first + 4 * quad);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            fragment.keys[4 * quad + i] = 4 * quad + i < size - first ? word_of(keys, i) : NO_KEY;
            fragment.positions[4 * quad + i] = word_of(positions, i);
        }
    });
    return fragment;
}

// Makes room in a full list by keeping its best k. Returns the worst key kept, which later scores must exceed.
static __device__ __noinline__ u32 shrink_list(int k) {
    const Fragment fragment = fragment_from_list(CAPACITY);
    const Threshold threshold = find_threshold(fragment, k);
    keep<true>(fragment, threshold);
    return threshold.key;
}

constexpr int SAMPLE_SHARE = 16;  // about one score in this many is sampled
constexpr int SAMPLE_RUN = 2;     // quads side by side, which fill a memory sector

// Runs of scores, one from a scattered place in each of many equal stretches of the row. They are copied to where the
// list will be: loads into registers would wait for lines of L1, of which shared memory leaves few.
struct Sample {
    int quads;  // for each thread; a power of two

    DEVICE Quad* my_quad(int quad) {
        return reinterpret_cast<Quad*>(shared().keys) + quad * THREADS + threadIdx.x;
    }

    METHOD Sample(const Row& row, int scores_to_filter) {
        constexpr int RUN = 4 * SAMPLE_RUN;
        const int doublings = highest_bit(max(1, min(QUADS, scores_to_filter / (4 * THREADS * SAMPLE_SHARE))));
        const int first_run = (row.head + RUN - 1) / RUN, runs = row.end / RUN - first_run;
        const u32 stretch = ~0u / (THREADS / SAMPLE_RUN) >> doublings;  // as a fraction of 2^32
        quads = 1 << doublings;
        if (4 * threadIdx.x % VECTOR != 0) return;  // a neighbour's copy covers this thread's quad
#pragma unroll 1
        for (int quad = 0; quad < quads; ++quad) {
            const u32 index = (quad * THREADS + threadIdx.x) / SAMPLE_RUN;
            const u32 fraction = index * stretch + __umulhi(index * 0x9e3779b9u, stretch);
            const u32 run = first_run + __umulhi(fraction, runs);
            start_small_copy(my_quad(quad), row.columns + (RUN * run + 4 * threadIdx.x % RUN));
        }
    }

    METHOD void wait() const {
        wait_for_copies();
        __syncwarp();
    }

    // A key that at least k of the row's scores are very likely to exceed. More `caution` lowers it, down to NO_KEY.
    METHOD u32 bound(int length, int k, float caution) const {
        const float size = 4 * THREADS * quads;
        const float expected = __fdividef(size * k, length);  // of the row's best k, in the sample
        const float rank = (expected + 4 * expected * rsqrtf(expected) + 4) * caution;  // four standard deviations more
        if (rank >= size) return NO_KEY;
        Fragment fragment;
        fragment.quads = quads;
        fragment.for_each_quad([&](int quad) {
            const Quad scores = *my_quad(quad);
#pragma unroll
            for (int i = 0; i < 4; ++i) fragment.keys[4 * quad + i] = key_of(score_of(scores, i));
        });
        return close_in(fragment, u32(rank), u32(rank) / 8 + 2).low - 1;
    }
};

// A warp's share of the columns [begin, end): one chunk of every tile, copied through its own ring of stages.
struct Stream {
    const Score* columns;
    int begin, end, vectors_end;
    u32 parities;  // a bit for each stage's barrier

    METHOD int first_chunk() const { return begin + warp() * CHUNK; }

    METHOD void fetch(int column, int stage) const {
        if (lane() != 0 || column >= end) return;
        Score* chunk = shared().chunks[warp()][stage];
        Barrier& ready = shared().chunk_ready[warp()][stage];
        const int count = min(vectors_end - column, CHUNK);
        if (vectors_end < end && count < CHUNK) {
#pragma unroll 1
            for (int i = count; i < end - column; ++i) chunk[i] = columns[column + i];
            fence_async_proxy();
            if (count == 0) return ready.arrive();
        }
        start_copy(chunk, columns + column, (count * SCORE_BYTES + 15) & ~15, ready);
    }

    METHOD void start() const {
#pragma unroll
        for (int stage = 0; stage < STAGES; ++stage) fetch(first_chunk() + stage * TILE, stage);
    }

    METHOD void wait(int stage) {
        shared().chunk_ready[warp()][stage].wait(parities >> stage);
        parities ^= 1u << stage;
    }
};

// Below, a lane's 32 consecutive scores have a bit each, the first score the highest.

DEVICE u32 bits_from(int first) { return __funnelshift_rc(~0u, 0, max(first, 0)); }

DEVICE u32 bits_above(const Score* chunk, u32 bound) {
    const Score* mine = chunk + 32 * lane();
    u32 bits = 0;
    if (bound < NEGATIVE_INFINITY_KEY) {  // no number lies below -inf, so compare keys
#pragma unroll 1
        for (int step = 0; step < 32; ++step) {
            const int i = (step + lane()) % 32;
            bits |= u32(key_of(mine[i]) > bound) << (31 - i);
        }
        return bits;
    }
    constexpr int VECTORS = 32 / VECTOR;
    const int rotation = lane() * VECTORS / 8 % VECTORS;  // neighbours start at different vectors, and so banks
    const float value = value_of(bound);
#pragma unroll
    for (int step = 0; step < VECTORS; ++step) {
        union {
            uint4 vector;
            Quad quads[VECTOR / 4];
        } loaded = {reinterpret_cast<const uint4*>(mine)[(step + rotation) % VECTORS]};
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
            // Negative exactly when the score is greater: equal ones give +0, and the GPU's NaN is positive.
            const float difference = __fsub_rn(value, to_float(score_of(loaded.quads[i / 4], i % 4)));
            bits = __funnelshift_l(__float_as_uint(difference), bits, 1);
        }
    }
    return __funnelshift_r(bits, bits, rotation * VECTOR);
}

// Only the first `count` of the marked scores.
DEVICE u32 first_bits(u32 bits, int count) {
    if (count <= 0) return 0;
    for (int extra = __popc(bits) - count; extra > 0; --extra) bits &= bits - 1;
    return bits;
}

// Appends each lane's marked scores to the list, from that lane's `slot` on. `position` is the chunk's first.
DEVICE void append(const Score* chunk, int position, u32 bits, int slot) {
    SharedStorage& memory = shared();
    if (__any_sync(ALL_LANES, __popc(bits) > 16)) {  // the whole warp moves each lane's scores, free of bank conflicts
#pragma unroll 1
        for (int first = 0; first < 32; first += 4) {
            u32 keys[4], marks[4], slots[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                keys[i] = key_of(chunk[32 * (first + i) + lane()]);
                marks[i] = __shfl_sync(ALL_LANES, bits, first + i) >> (31 - lane());
                slots[i] = __shfl_sync(ALL_LANES, slot, first + i) + __popc(marks[i]) - 1;
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (marks[i] & 1) {
                    memory.keys[slots[i]] = keys[i];
                    memory.positions[slots[i]] = position + 32 * (first + i) + lane();
                }
            }
        }
        return;
    }
    for (; bits; ++slot) {
        const int bit = highest_bit(bits), i = 32 * lane() + 31 - bit;
        bits ^= 1u << bit;
        memory.keys[slot] = key_of(chunk[i]);
        memory.positions[slot] = position + i;
    }
}

// Lists the scores of a started stream whose keys exceed `bound`, in order, and returns the list's size. Where they do
// not fit, the bound rises, but only past scores that k others beat: nothing that could be picked is dropped.
DEVICE int filter(Stream& stream, int head, u32 bound, int k) {
    SharedStorage& memory = shared();
    const u32 first_bound = bound;
    int size = 0, stage = 0, turn = 0;
    for (int tile = stream.begin; tile < stream.end; tile += TILE) {
        const int column = tile + warp() * CHUNK, mine = column + 32 * lane();
        const Score* chunk = memory.chunks[warp()][stage];
        u32 pending = bits_from(head - mine) & ~bits_from(stream.end - mine), among_first_k = 0;
        if (column < stream.end) stream.wait(stage);
        while (true) {
            if (column < stream.end) pending &= bits_above(chunk, bound) | among_first_k;
            const Prefix prefix = block_prefix(__popc(pending), memory.tile_sums[turn ^= 1]);
            const int slot = size + prefix.before;
            const bool overflows = size + prefix.total > CAPACITY;
            if (overflows && bound == first_bound) {
                // Most likely a plateau at the least key that passes. Such a score loses to any k entries before it.
                among_first_k = first_bits(pending, k - slot);
                bound += 1;
                continue;
            }
            const u32 fitting = overflows ? first_bits(pending, CAPACITY - slot) : pending;
            append(chunk, column - head, fitting, slot);
            size += prefix.total;
            if (!overflows) break;
            pending ^= fitting;
            __syncthreads();
            bound = shrink_list(k);
            size = k;
        }
        __syncwarp();
        stream.fetch(column + STAGES * TILE, stage);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    __syncthreads();
    return size;
}
