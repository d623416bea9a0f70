// The roles and barriers of decode over a 16-bit cache, as block.cuh takes them.

#include "ops/decode/hopper/producer.cuh"
#include "kernels/mla/qk_warpgroup.cuh"
#include "kernels/mla/pv_warpgroup.cuh"

// The four roles start with 128 registers a thread. A wide tile's accumulator takes that many alone.
constexpr bool ACC_NEEDS_REGISTERS = OWN_CHUNKS * TILE_ROWS > 128;
constexpr int PRODUCER_REGISTERS = 72, QK_REGISTERS = 120, PV_REGISTERS = 160;
constexpr int CACHE_MAPS = 2, KEY_BITS = 16;

DEVICE PvWarpgroup pv_warpgroup(const Call& call, SharedStorage& shared, int half) { return {{}, call, shared, half}; }

// Calls visit(barrier, its arrivals) in the block's first thread.
template <class Visit>
DEVICE void for_each_barrier(SharedStorage& shared, Visit visit) {
    if (threadIdx.x > 0) return;
    for (int stage = 0; stage < STAGES; ++stage) {
        visit(shared.loaded[stage][FRONT], WARPGROUP + 1);  // each thread's copies, and the tile's `Tile` record
        visit(shared.loaded[stage][BACK], WARPGROUP);
        visit(shared.weights_ready[stage], QK_THREADS);
        visit(shared.factors_ready[stage], QK_THREADS);
        visit(shared.empty[stage][FRONT], PV_THREADS);
        visit(shared.empty[stage][BACK], PV_THREADS);
    }
    visit(shared.logits_issued[0], QK_THREADS);
    visit(shared.queries_free, QK_THREADS);
}
