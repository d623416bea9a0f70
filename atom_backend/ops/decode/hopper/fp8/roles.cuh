// The roles and barriers of decode over an e4m3 cache, as block.cuh takes them.

#include "ops/decode/hopper/fp8/producer.cuh"
#include "ops/decode/hopper/fp8/qk_warpgroup.cuh"
#include "ops/decode/hopper/fp8/pv_warpgroup.cuh"

// The four roles start with 128 registers a thread. The accumulator of 64 rows takes that many alone.
constexpr bool ACC_NEEDS_REGISTERS = MMAS * TILE_ROWS > 128;
constexpr int QK_REGISTERS = HAS_SHORT_WAY ? 128 : 120, PV_REGISTERS = 176;
constexpr int PRODUCER_REGISTERS = 4 * 128 - QK_REGISTERS - 2 * PV_REGISTERS;
constexpr int CACHE_MAPS = 1, KEY_BITS = 8;

DEVICE PvWarpgroup pv_warpgroup(const Call& call, SharedStorage& shared, int) { return {{}, call, shared}; }

// Calls visit(barrier, its arrivals) in the block's first threads, one for each stage.
template <class Visit>
DEVICE void for_each_barrier(SharedStorage& shared, Visit visit) {
    const int stage = threadIdx.x;
    if (stage >= STAGES) return;
    visit(shared.described[stage], 1);
    visit(shared.loaded[stage], WARPGROUP);
    visit(shared.weights_ready[stage], QK_THREADS);
    visit(shared.factors_ready[stage], QK_THREADS);
    visit(shared.empty[stage], PV_THREADS);
}
