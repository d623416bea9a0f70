// Decode over an e4m3 cache. Keys and values always fill the instruction's 64 rows, since only that operand can come
// from registers, where they are widened to float16 without loss. Four warpgroups pass each tile along:
//
//     producer --described, loaded--> QK warpgroup --weights_ready--> two PV warpgroups --empty--> producer
//
// Grid: (workers, row tiles of a group).

#include "ops/decode/hopper/fp8/roles.cuh"
#include "ops/decode/hopper/block.cuh"

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP, 1)
    atom_decode_hopper_fp8(const __grid_constant__ DecodeCall call) {
    set_up_block(call);
    wait_for_schedule();
    run_roles(call);
}
