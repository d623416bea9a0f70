// Decode over a 16-bit cache. Below 64 query rows the wgmmas are transposed: keys fill the instruction's 64 rows,
// so that 16 heads need no padding. Four warpgroups pass each tile along:
//
//     producer --loaded--> QK warpgroup --weights_ready--> two PV warpgroups --empty--> producer
//
// Grid: (workers, row tiles of a group). `run_roles` in block.cuh starts the roles, whose main loop is in kernels/mla/.
// Each namespace gets its own copy of the headers, under its own macros: see `read_source` in runtime/nvrtc.py.

#include "kernels/wgmma.cuh"
#include "ops/decode/hopper/call.cuh"

namespace plain {
#include "ops/decode/hopper/roles.cuh"
#include "ops/decode/hopper/block.cuh"
}  // namespace plain

#if SHARES_PREFIXES
namespace bundled {
#include "ops/decode/hopper/roles.cuh"
#include "ops/decode/hopper/block.cuh"
}  // namespace bundled
#endif

#include "ops/decode/hopper/entry.cuh"

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
    atom_decode_hopper(const __grid_constant__ DecodeCall call) {
    run_block(call);
}
