// Decode over an e4m3 cache. Keys and values always fill the instruction's 64 rows, since only that operand can come
// from registers, where they are widened to float16 without loss. Four warpgroups pass each tile along:
//
//     producer --described, loaded--> QK warpgroup --weights_ready--> two PV warpgroups --empty--> producer
//
// At 64 rows the PV warpgroups also watch `described` and `loaded`, and prepare a tile before its weights come.
//
// Grid: (workers, row tiles of a group).

#include "kernels/wgmma.cuh"
#include "ops/decode/hopper/call.cuh"

namespace plain {
#include "ops/decode/hopper/fp8/roles.cuh"
#include "ops/decode/hopper/block.cuh"
}  // namespace plain

#if SHARES_PREFIXES
namespace bundled {
#include "ops/decode/hopper/fp8/roles.cuh"
#include "ops/decode/hopper/block.cuh"
}  // namespace bundled
#endif

#include "ops/decode/hopper/entry.cuh"

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
    atom_decode_hopper_fp8(const __grid_constant__ DecodeCall call) {
    run_block(call);
}
