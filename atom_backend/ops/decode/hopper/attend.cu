// Decode over a 16-bit cache. Below 64 query rows the wgmmas are transposed: keys fill the instruction's 64 rows,
// so that 16 heads need no padding. Four warpgroups pass each tile along:
//
//     producer --loaded--> QK warpgroup --weights_ready--> two PV warpgroups --empty--> producer
//
// Grid: (workers, row tiles of a group).

#include "ops/decode/hopper/roles.cuh"
#include "ops/decode/hopper/block.cuh"

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
    atom_decode_hopper(const __grid_constant__ DecodeCall call) {
    set_up_block(call);
    wait_for_schedule();
    run_roles(call);
}
