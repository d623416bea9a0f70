// What the Hopper sparse kernels are told, and which tokens each worker takes.

#include "kernels/mla/call.cuh"

enum Format { PLAIN, DEEPSEEK_V32, DEEPSEEK_V4 };  // see formats.py

// A cache, and each token's picks from it.
struct Source {
    const char* cache;
    const int *indices, *lengths;
    i64 page_bytes, row_bytes, indices_token, indices_step;
    Divisor page_size;
    int slots, width;
    int first_group;  // the groups of both caches are numbered through
};

// A prefill's tokens pick the same keys again and again, so fp8 keys are widened once, in groups of neighbouring slots,
// by the code in `unpack/`. Only the device learns whether the picked groups fit, so attention is launched twice. If
// they do, the first launch fills the copy and the second attends to it. If not, the first attends to the cache and
// the second leaves at once. One combine serves both.
struct UnpackedCopy {
    Element* keys;  // [capacity, GROUP_KEYS, LATENT + ROPE]; null if the call makes no copy
    // The claims, which are `claim_words` in a row and start at 0:
    int* picked_groups;  // their count, or any number above `capacity` if they do not fit
    int* slot_ends;      // [2]: one past each cache's highest picked slot. vLLM may have mapped no memory beyond it.
    u32* claimed;        // a bit for each group of the caches, set if it is picked
    int* groups;             // [capacity]: the group in each place of `keys`
    unsigned short* places;  // of each group of the caches; written only for the picked ones
    int claim_words, capacity;
};

constexpr int GROUP_KEYS = 64, MOST_GROUPS = 4096;  // as in unpacking.py

DEVICE int group_of(const Source& source, u32 slot) { return source.first_group + slot / GROUP_KEYS; }

// The workers take the first `whole_tokens` in turn. The other `split_tokens`, fewer than there are workers, lie on a
// line on which each is `split_workers` long, and each of that many workers takes a stretch of `split_tokens`.
// Every worker has at least one share.
struct TokenSchedule {
    int whole_tokens, split_tokens;
    Divisor split_workers;
};

// `SPARSE_CALL` in parameter.py.
struct SparseCall : Call {
    Source sources[2];
    TokenSchedule schedule;
    u64 key_policy;  // for L2
    UnpackedCopy copy;
    int tokens, team_tokens;  // with more than one in a team (sliding/), the schedule counts teams
};

// A worker's part of one token's keys, in units of 1 / split_workers. The token is -1 once the worker has no more.
struct Share {
    int token, from, to;
};

DEVICE Share share_of(const TokenSchedule& schedule, int turn) {
    const int worker = blockIdx.x, whole = schedule.split_workers.value, token = turn * gridDim.x + worker;
    if (token < schedule.whole_tokens) return {token, 0, whole};
    if (schedule.split_tokens == 0 || worker >= whole) return {-1};
    const int start = worker * schedule.split_tokens;
    const int first = schedule.whole_tokens + schedule.split_workers.quotient(start);
    const int from = schedule.split_workers.remainder(start), to = from + schedule.split_tokens;
    if (turn * gridDim.x == schedule.whole_tokens) return {first, from, min(to, whole)};
    const bool runs_over = (turn - 1) * gridDim.x == schedule.whole_tokens && to > whole;
    return {runs_over ? first + 1 : -1, 0, to - whole};
}
