// The roles and barriers of decode over a 16-bit cache, as block.cuh takes them.

#include "ops/decode/hopper/producer.cuh"
#include "kernels/mla/qk_warpgroup.cuh"
#include "kernels/mla/pv_warpgroup.cuh"

// The four roles start with 128 registers a thread. A wide tile's accumulator takes that many alone.
constexpr bool ACC_NEEDS_REGISTERS = OWN_CHUNKS * TILE_ROWS > 128;
constexpr int PRODUCER_REGISTERS = 72, QK_REGISTERS = 120, PV_REGISTERS = 160;

DEVICE PvWarpgroup pv_warpgroup(const Call& call, SharedStorage& shared, int half) { return {{}, call, shared, half}; }

DEVICE void init_barriers(const DecodeCall& call, SharedStorage& shared) {
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; ++stage) {
            shared.loaded[stage][FRONT].init(WARPGROUP + 1);  // each thread's copies, and the description
            shared.loaded[stage][BACK].init(WARPGROUP);
            shared.weights_ready[stage].init(QK_THREADS);
            shared.factors_ready[stage].init(QK_THREADS);
            shared.empty[stage][FRONT].init(PV_THREADS);
            shared.empty[stage][BACK].init(PV_THREADS);
        }
        shared.logits_issued.init(QK_THREADS);
        shared.queries_free.init(QK_THREADS);
        fence_async_proxy();
    } else if (threadIdx.x == 32 && call.has_cache_maps) {
        prefetch_tensor_map(call.cache_maps[FRONT]);
        prefetch_tensor_map(call.cache_maps[BACK]);
    }
}
