// The body of a decode kernel. It follows one of the two `roles.cuh`, for a 16-bit or an fp8 cache.

#include "ops/decode/hopper/mask.cuh"
#if BATCH_INVARIANT
#include "ops/decode/hopper/invariant/inline_combine.cuh"
#else
using InlineCombine = NoInlineCombine;
#endif

DEVICE SharedStorage& shared_storage() {
    extern __shared__ __align__(1024) char memory[];
    return *reinterpret_cast<SharedStorage*>(memory);
}

// Touches no global memory, so it overlaps the kernel before.
DEVICE void set_up_block(const DecodeCall& call) {
    for_each_barrier(shared_storage(), [](Barrier& barrier, int arrivals) { barrier.init(arrivals); });
    if (threadIdx.x < STAGES) fence_async_proxy();
    else if (threadIdx.x == 32 && call.has_cache_maps)
        for (int map = 0; map < CACHE_MAPS; ++map) prefetch_tensor_map(call.cache_maps[map]);
    __syncthreads();
}

// Frees the barriers' memory for another body.
DEVICE void retire_block() {
    for_each_barrier(shared_storage(), [](Barrier& barrier, int) { barrier.invalidate(); });
    __syncthreads();
}

// Each role first calls may_start(), on which the block must agree. Returns whether they ran.
template <class MayStart>
DEVICE bool run_roles(const DecodeCall& call, MayStart may_start) {
    SharedStorage& shared = shared_storage();
    const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that a warp agrees
    if (role == 0) {
        if (!may_start()) return false;
        if constexpr (ACC_NEEDS_REGISTERS) lower_registers<PRODUCER_REGISTERS>();
        Producer{call, shared}.run();
    } else if (role == 1) {
        if (!may_start()) return false;
        if constexpr (ACC_NEEDS_REGISTERS) lower_registers<QK_REGISTERS>();
        QkWarpgroup qk{{call, shared.scratch}, shared};
        qk.run([&](const Tile& tile, int stage) { mask_unseen_keys(call, qk.logits, tile, shared.keys[stage]); });
    } else {
        if (!may_start()) return false;
        if constexpr (ACC_NEEDS_REGISTERS) raise_registers<PV_REGISTERS>();
        pv_warpgroup(call, shared, role - 2).run<InlineCombine>();
    }
    return true;
}
