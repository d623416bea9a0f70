// Sparse attention over a 16-bit cache, or for more than 16 heads over an fp8 one: the QK and PV warpgroups of
// kernels/mla/, behind a producer that gathers. Each token is one work item, or with SLIDING each team of neighbours
// (sliding/).
// Grid: (workers, row tiles).

#include "kernels/mla/qk_warpgroup.cuh"
#include "kernels/mla/pv_warpgroup.cuh"
#include "ops/sparse/hopper/producer.cuh"
#if FILLS_COPY
#include "ops/sparse/hopper/unpack/fill.cuh"
#endif

// Sets the logits to -inf of the keys that were skipped, or that only other tokens of the tile picked.
struct PickMask {
    u32 own_bits[2] = {1, 1}, warp_bits = 0x01010101;  // of a WIDE thread's two rows, and of its warp's in each byte

    METHOD explicit PickMask(const SparseCall& call) {
        if constexpr (!SLIDING) return;
        for (int i = 0; i < 2; ++i) own_bits[i] <<= min(call.heads.quotient(own_row(i)), call.team_tokens - 1);
        warp_bits *= __reduce_or_sync(ALL_LANES, own_bits[0] | own_bits[1]);
    }

    METHOD void apply(float (&logits)[LOGITS], const unsigned char* seen_by) const {
        const u32 of_four_keys = reinterpret_cast<const u32*>(seen_by)[threadIdx.x % 16];
        if (__all_sync(ALL_LANES, (SLIDING ? of_four_keys & warp_bits : of_four_keys) == warp_bits)) return;
#pragma unroll
        for (int i = 0; i < LOGITS; ++i)
            if (!(seen_by[own_key(i)] & (SLIDING ? own_bits[row_index(i)] : 0xff))) logits[i] = negative_infinity();
    }
};

// Needs no wait: mark.cu has ended before the kernel after it lets this one start. The acquire covers its places too.
DEVICE bool has_overflowed(const UnpackedCopy& copy) {
    int picked_groups;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(picked_groups) : "l"(copy.picked_groups) : "memory");
    return picked_groups > copy.capacity;
}

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
    atom_sparse_hopper(const __grid_constant__ SparseCall call) {
#if FILLS_COPY
    if (fill_copy(call)) return;
#endif
    extern __shared__ __align__(1024) char memory[];
    SparseSharedStorage& shared = *reinterpret_cast<SparseSharedStorage*>(memory);
    const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that a warp agrees
    if (threadIdx.x == blockDim.x - 1) {
        for (int stage = 0; stage < STAGES; ++stage) {
            for (int part = FRONT; part <= BACK; ++part) {
                shared.loaded[stage][part].init(2 * WARPGROUP);  // each thread's copies, and its stores
                shared.empty[stage][part].init(RELEASES);
            }
            shared.weights_ready[stage].init(QK_THREADS);
            shared.factors_ready[stage].init(QK_THREADS);
        }
        if constexpr (THIRD_BACK) {
            shared.loaded[BACKS - 1][BACK].init(2 * WARPGROUP);
            shared.empty[BACKS - 1][BACK].init(RELEASES);
        }
        for (Barrier& issued : shared.logits_issued) issued.init(QK_THREADS);
        for (int split = 0; split < QUERY_BUFFERS; ++split) shared.queries_free_of(split).init(QK_THREADS);
    }
    if (role == 0) TileScheduler(call).prefetch_first_indices();
    if constexpr (PAIRED) cluster_arrive(), cluster_wait();  // the partner's barriers are set up
    if constexpr (READS_COPY) {  // only the producer waits for the kernel before, and only to read its keys
        let_next_kernel_start();
        const bool is_spare = __syncthreads_or(threadIdx.x == WARPGROUP && has_overflowed(call.copy));
        if (__any_sync(ALL_LANES, is_spare)) {  // tells the compiler that a warp agrees
            // One thread stays, since what follows in the stream waits only for this kernel.
            if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) wait_for_previous_kernel();
            return;
        }
    } else {
        __syncthreads();
        wait_for_previous_kernel();
        let_next_kernel_start();
    }

    constexpr bool ACC_NEEDS_REGISTERS = OWN_CHUNKS * TILE_ROWS > 128;
    constexpr int PRODUCER_REGISTERS = FP8_CACHE ? 120 : FRONT_IN_REGISTERS ? 56 : 72;
    constexpr int QK_REGISTERS = 192 - PRODUCER_REGISTERS;
    if (role == 0) {
        if constexpr (ACC_NEEDS_REGISTERS) lower_registers<PRODUCER_REGISTERS>();
        GatheringProducer{call, shared}.run();
    } else if (role == 1) {
        if constexpr (ACC_NEEDS_REGISTERS) set_registers<QK_REGISTERS>();
        QkWarpgroup qk{{call, shared.scratch}, shared};
        const PickMask mask(call);
        qk.run([&](const Tile&, int stage) { mask.apply(qk.logits, shared.seen_by[stage]); });
    } else {
        if constexpr (ACC_NEEDS_REGISTERS) raise_registers<160>();
        PvWarpgroup{{}, call, shared, role - 2}.run();
    }
    if constexpr (PAIRED) cluster_arrive_relaxed(), cluster_wait();  // the partner has made its last release here
}
