// Reduces a long row to one list of candidates. The blocks of a cluster each filter a part of it.

#include "topk/cuda/filter.cuh"

constexpr int MOST_PARTS = 16;

// Every block's list size, in every warp: lane i has the number of entries in the blocks before block i.
struct Census {
  Prefix sizes;
  int turn;

  __device__ __forceinline__ void take(int size, int parts) {
    u32* published = &shared().list_sizes[turn ^= 1];
    if (threadIdx.x == 0) *published = size;
    cluster_arrive();
    cluster_wait();
    const u32 theirs = lane() < parts ? load_from_block(published, lane()) : 0;
    sizes = {running_sum<MOST_PARTS>(theirs) - theirs, __reduce_add_sync(ALL_LANES, theirs)};
  }

  __device__ int before(int part) const { return __shfl_sync(ALL_LANES, sizes.before, part); }
};

static __device__ __noinline__ int drop_up_to(u32 key, int size) { return keep<true>(hand_from_list(size), {key + 1, 0, false}); }

// The first block appends the other blocks' lists to its own. Returns its new size.
DEVICE int gather_lists(const Census& census, int size, int k) {
  Shared& memory = shared();
  constexpr int BATCH = 4;  // remote reads in flight
  const int total = census.sizes.total;
  for (int taken = size; taken < total;) {
    if (size == CAPACITY) {
      shrink_list(k);
      size = k;
    }
    const int count = min(CAPACITY - size, total - taken);
    for (int first = 0; first + 32 * warp() < count; first += BATCH * THREADS) {
      u32 keys[BATCH], positions[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int entry = taken + first + i * THREADS + threadIdx.x;
        int part = 0;
#pragma unroll
        for (int step = MOST_PARTS / 2; step > 0; step /= 2) {
          if (census.before(part + step) <= entry) part += step;
        }
        const int slot = entry - census.before(part);
        if (entry < taken + count) {
          keys[i] = load_from_block(memory.keys + slot, part);
          positions[i] = load_from_block(memory.positions + slot, part);
        }
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int place = first + i * THREADS + threadIdx.x;
        if (place < count) {
          memory.keys[size + place] = keys[i];
          memory.positions[size + place] = positions[i];
        }
      }
    }
    size += count;
    taken += count;
    __syncthreads();
  }
  return size;
}

// Leaves, in the list of part 0, at least k candidates that include the best k. Returns that list's size.
DEVICE int list_candidates(const Row& row, int k, int part, int parts) {
  const int share = parts == 1 ? row.end : ((row.end - 1) / (parts * CHUNK) + 1) * CHUNK;
  Stream stream = {row.columns, part * share, min((part + 1) * share, row.end), 0};
  Census census = {};
  u32 bound;
  int size;
  for (float caution = 1;; caution *= 4) {  // a sample can mislead, and leave fewer than k
    const Sample sample(row, share);
    stream.start();
    MARK(1);
    bound = sample.bound(row.length(), k, caution);
    MARK(2);
    size = filter(stream, row.head, bound, k);
    MARK(3);
    if (parts > 1) census.take(size, parts);
    if ((parts > 1 ? census.sizes.total : size) >= k) break;
  }
  if (parts == 1) return size;
  MARK(4);
  if (census.sizes.total > CAPACITY) {  // mostly ties with the least listed key, which lose to any k entries before them
    if (census.before(part) >= k) size = drop_up_to(bound + 1, size);
    census.take(size, parts);
  }
  if (part == 0) size = gather_lists(census, size, k);
  cluster_arrive_relaxed();  // the caller waits, so that no block leaves while another reads its memory
  return size;
}
