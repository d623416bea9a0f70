// The groups that one block has seen picked, in shared memory: a hash table of the words of `UnpackedCopy::claimed`.

#include "ops/sparse/hopper/call.cuh"

struct GroupSet {
    static constexpr int LOG2_ENTRIES = 13, ENTRIES = 1 << LOG2_ENTRIES, NO_WORD = -1;
    static constexpr int MOST_WORDS = MOST_GROUPS + THREADS;  // each thread may add one as the limit is passed
    static_assert(MOST_WORDS < ENTRIES && ENTRIES % THREADS == 0);

    struct alignas(8) Entry {
        int word;
        u32 bits;
    };

    Entry entries[ENTRIES];
    unsigned short used[MOST_WORDS];  // the entries that hold a word
    int words;

    METHOD void clear() {
        for (int i = 0; i < ENTRIES / THREADS; ++i) entries[i * THREADS + threadIdx.x] = {NO_WORD, 0};
        if (threadIdx.x == 0) words = 0;
    }

    METHOD Entry read(int at) const {
        const u64 both = *reinterpret_cast<const volatile u64*>(entries + at);
        return {int(both), u32(both >> 32)};
    }

    // An entry only ever gains its word and bits, so a stale read merely costs an atomic.
    // Once there are more than `capacity` words, the copy is too small, and no more are taken.
    METHOD void add(int word, u32 bits, int capacity) {
        for (u32 at = word * 0x9e3779b1u >> 32 - LOG2_ENTRIES;; at = (at + 1) % ENTRIES) {
            Entry entry = read(at);
            if (entry.word == NO_WORD) {
                if (*static_cast<volatile int*>(&words) > capacity) return;
                entry.word = atomicCAS(&entries[at].word, NO_WORD, word);
                if (entry.word == NO_WORD) used[atomicAdd(&words, 1)] = at, entry.word = word;
            }
            if (entry.word != word) continue;
            if (bits & ~entry.bits) atomicOr(&entries[at].bits, bits);
            return;
        }
    }
};
