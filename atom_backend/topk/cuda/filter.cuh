// One pass over a long row, which lists the scores above a bound. A sample of the row gives the bound.

#include "topk/cuda/row.cuh"

DEVICE Hand hand_from_list(int size) {
  Shared& memory = shared();
  Hand hand = {};
  hand.quads = quads_for(size);
  const int first = 4 * hand.quads * threadIdx.x;
  hand.for_each_quad([&](int quad) {
    const uint4 keys = *reinterpret_cast<const uint4*>(memory.keys + first + 4 * quad);
    const uint4 positions = *reinterpret_cast<const uint4*>(memory.positions + first + 4 * quad);
    const u32 words[2][4] = {{keys.x, keys.y, keys.z, keys.w}, {positions.x, positions.y, positions.z, positions.w}};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      hand.keys[4 * quad + i] = 4 * quad + i < size - first ? words[0][i] : NO_KEY;
      hand.positions[4 * quad + i] = words[1][i];
    }
  });
  return hand;
}

// Makes room in a full list by keeping its best k. Returns the worst key kept, which later scores must exceed.
static __device__ __noinline__ u32 shrink_list(int k) {
  const Hand hand = hand_from_list(CAPACITY);
  const Cut cut = find_cut(hand, k);
  keep<true>(hand, cut);
  return cut.key;
}

// Groups of four scores, one from a scattered place in each of many equal stretches of the row.
struct Sample {
  Quad scores[QUADS];
  int quads;

  __device__ __forceinline__ Sample(const Row& row, int scores_to_filter) : scores{} {
    quads = max(1, min(QUADS, scores_to_filter / (4 * THREADS * SAMPLE_SHARE)));
    const int first_quad = (row.head + 3) / 4;
    const u32 stretch = ~0u / (quads * THREADS / SAMPLE_RUN);  // as a fraction of 2^32
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      const u32 index = (quad * THREADS + threadIdx.x) / SAMPLE_RUN;
      const u32 fraction = index * stretch + __umulhi(index * 0x9e3779b9u, stretch);
      const int place = first_quad + __umulhi(fraction, (row.end / 4 - first_quad) / SAMPLE_RUN) * SAMPLE_RUN + threadIdx.x % SAMPLE_RUN;
      if (quad < quads) load_global(scores[quad], row.columns + 4 * place);
    }
  }

  // A key that at least k of the row's scores are very likely to exceed. More `caution` lowers it, down to NO_KEY.
  __device__ __forceinline__ u32 bound(int length, int k, float caution) const {
    const float size = 4 * THREADS * quads;
    const float expected = __fdividef(size * k, length);  // of the row's best k, in the sample
    const float rank = (expected + 4 * expected * rsqrtf(expected) + 4) * caution;  // four standard deviations more
    if (rank >= size) return NO_KEY;
    Hand hand;
    hand.quads = quads;
#pragma unroll
    for (int i = 0; i < HAND; ++i) hand.keys[i] = key_of(score_of(scores[i / 4], i % 4));
    return close_in(hand, u32(rank), u32(rank) / 8 + 2).low - 1;
  }
};

// A warp's share of the columns [begin, end): one chunk of every tile, copied through its own ring of stages.
struct Stream {
  const Score* columns;
  int begin, end;
  u32 parities;  // a bit for each stage's barrier

  __device__ int first_chunk() const { return begin + warp() * CHUNK; }
  __device__ int bytes_at(int column) const { return (min(end - column, CHUNK) * SCORE_BYTES + 15) & ~15; }

  __device__ __forceinline__ void fetch(int column, int stage) const {
    if (lane() != 0 || column >= end) return;
    start_copy(shared().chunks[warp()][stage], columns + column, bytes_at(column), &shared().chunk_ready[warp()][stage]);
    const int later = column + AHEAD * TILE;
    if (AHEAD && later < end) prefetch_bulk(columns + later, bytes_at(later));
  }

  __device__ __forceinline__ void start() const {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) fetch(first_chunk() + stage * TILE, stage);
#pragma unroll
    for (int tile = STAGES; tile < AHEAD; ++tile) {
      const int later = first_chunk() + tile * TILE;
      if (lane() == 0 && later < end) prefetch_bulk(columns + later, bytes_at(later));
    }
  }

  __device__ __forceinline__ void wait(int stage) {
    wait_for_copy(&shared().chunk_ready[warp()][stage], parities >> stage & 1);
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
      // The difference is negative exactly when the score is greater: equal ones give +0, and the GPU's NaN is positive.
      const float difference = __fsub_rn(value, to_float(score_of(loaded.quads[i / 4], i % 4)));
      bits = __funnelshift_l(__float_as_uint(difference), bits, 1);
    }
  }
  return __funnelshift_r(bits, bits, rotation * VECTOR);
}

// Appends each lane's marked scores to the list, from that lane's `slot` on. `position` is the chunk's first.
DEVICE void append(const Score* chunk, int position, u32 bits, int slot) {
  Shared& memory = shared();
  constexpr int CROWDED = 10;  // beyond this many, the whole warp moves a lane's scores, free of bank conflicts
  u32 crowded_lanes = __ballot_sync(ALL_LANES, __popc(bits) > CROWDED);
  while (crowded_lanes) {
    const int owner = highest_bit(crowded_lanes), i = 32 * owner + lane();
    crowded_lanes ^= 1u << owner;
    const u32 up_to_mine = __shfl_sync(ALL_LANES, bits, owner) >> (31 - lane());
    const int target = __shfl_sync(ALL_LANES, slot, owner) + __popc(up_to_mine) - 1;
    const u32 key = key_of(chunk[i]);
    if (up_to_mine & 1) {
      memory.keys[target] = key;
      memory.positions[target] = position + i;
    }
  }
  if (__popc(bits) > CROWDED) return;
  for (; bits; ++slot) {
    const int bit = highest_bit(bits), i = 32 * lane() + 31 - bit;
    bits ^= 1u << bit;
    memory.keys[slot] = key_of(chunk[i]);
    memory.positions[slot] = position + i;
  }
}

// Lists the scores of a started stream whose keys exceed `bound`, in order, and returns the list's size. When the
// list fills, its best k stay and the bound rises to the worst of them: nothing that could be picked is dropped.
DEVICE int filter(Stream& stream, int head, u32 bound, int k) {
  Shared& memory = shared();
  int size = 0, stage = 0, turn = 0;
  for (int tile = stream.begin; tile < stream.end; tile += TILE) {
    const int column = tile + warp() * CHUNK, mine = column + 32 * lane();
    const Score* chunk = memory.chunks[warp()][stage];
    u32 pending = bits_from(head - mine) & ~bits_from(stream.end - mine);
    if (column < stream.end) stream.wait(stage);
    for (;; size = k) {
      if (column < stream.end) pending &= bits_above(chunk, bound);
      const Prefix prefix = block_prefix(__popc(pending), memory.tile_sums[turn ^= 1]);
      const int slot = size + prefix.before;
      size += prefix.total;
      u32 fitting = slot < CAPACITY ? pending : 0;
      while (fitting && slot + __popc(fitting) > CAPACITY) fitting &= fitting - 1;
      append(chunk, column - head, fitting, slot);
      if (size <= CAPACITY) break;
      pending ^= fitting;
      __syncthreads();
      bound = shrink_list(k);
    }
    __syncwarp();
    stream.fetch(column + STAGES * TILE, stage);
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  __syncthreads();
  return size;
}
