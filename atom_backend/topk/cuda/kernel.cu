// Exact top-k. A cluster of `parts` blocks serves each row.
//
// A row that fits a block's registers goes straight to the selection (select.cuh). A longer one is read once, through
// a filter that keeps a little more than k candidates (filter.cuh, long_row.cuh), and the selection runs on those.
// Entries stay in the order of their positions throughout, which settles ties and sorts the output.

#if PROFILE
#define MARK(i) if (threadIdx.x == 0) shared().marks[i] = clock()
#else
#define MARK(i)
#endif

#include "topk/cuda/row.cuh"
#if STAGES > 0
#include "topk/cuda/long_row.cuh"
#endif

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void atom_topk(const __grid_constant__ Params params) {
  Shared& memory = shared();
  reinterpret_cast<uint4*>(memory.bins)[threadIdx.x] = {0, 0, 0, 0};
#if STAGES > 0
  if (lane() < STAGES) init_copy_barrier(&memory.chunk_ready[warp()][lane()]);
  __syncwarp();
#endif
  const int index = STREAMS ? cluster_index() : blockIdx.x, part = STREAMS ? block_in_cluster() : 0;
  wait_for_previous_kernel();
  MARK(0);
  const Row row = read_row(params, index);
  // A cluster's barriers cost more than they save on a row of up to SOLO_COLUMNS.
  const int parts = STREAMS && row.end > SOLO_COLUMNS ? cluster_size() : 1;
  if (part >= parts) return;

  if (row.length() <= params.k) {
    write_picks(params, row, index, [&](int place) { return place < row.length() ? place : -1; });
    return;
  }
  if (part == 0) prefetch_pages(params, row);
  Hand hand;
#if STAGES > 0
  if (row.end > CAPACITY) {
    const int size = list_candidates(row, params.k, part, parts);
    if (part > 0) return cluster_wait();
    hand = hand_from_list(size);
  } else
#endif
    hand = hand_from_row(row);
  MARK(5);
  const Cut cut = find_cut(hand, params.k);
  MARK(6);
  keep<false>(hand, cut);
  MARK(7);
  write_picks(params, row, index, [&](int place) { return memory.positions[place]; });
  MARK(8);
#if PROFILE
  __syncthreads();
  if (threadIdx.x < 9) params.out[index * params.out_stride + threadIdx.x] = memory.marks[threadIdx.x] - memory.marks[0];
#endif
  if (parts > 1) cluster_wait();
}
