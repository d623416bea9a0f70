// The roles and barriers of decode over an e4m3 cache, as block.cuh takes them.

#include "ops/decode/hopper/fp8/producer.cuh"
#include "ops/decode/hopper/fp8/qk_warpgroup.cuh"
#include "ops/decode/hopper/fp8/pv_warpgroup.cuh"

// The four roles start with 128 registers a thread. The accumulator of 64 rows takes that many alone.
constexpr bool ACC_NEEDS_REGISTERS = MMAS * TILE_ROWS > 128;
constexpr int PRODUCER_REGISTERS = 40, QK_REGISTERS = 120, PV_REGISTERS = 176;

DEVICE PvWarpgroup pv_warpgroup(const Call& call, SharedStorage& shared, int) { return {{}, call, shared}; }

DEVICE void init_barriers(const DecodeCall& call, SharedStorage& shared) {
    if (const int stage = threadIdx.x; stage < STAGES) {
        shared.described[stage].init(1);
        shared.loaded[stage].init(WARPGROUP);
        shared.weights_ready[stage].init(QK_THREADS);
        shared.factors_ready[stage].init(QK_THREADS);
        shared.empty[stage].init(PV_THREADS);
        fence_async_proxy();
    } else if (threadIdx.x == 32 && call.has_cache_maps) {
        prefetch_tensor_map(call.cache_maps[0]);
    }
}
