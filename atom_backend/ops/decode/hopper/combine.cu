// Combines the partial results of split work items, and fills the rows that belong to no request.
// Grid: (workers, row tiles of a group).

#include "ops/decode/hopper/call.cuh"

namespace plain {
#include "ops/decode/hopper/combine.cuh"
}  // namespace plain

#if SHARES_PREFIXES
namespace bundled {
#include "ops/decode/hopper/combine.cuh"
}  // namespace bundled
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    atom_decode_hopper_combine(const __grid_constant__ DecodeCall call) {
    // Only the partial results come from the kernel before this one, and it has waited for all earlier ones.
    let_next_kernel_start();
    if (is_plain(call)) plain::combine_and_pad(call);
#if SHARES_PREFIXES
    else bundled::combine_and_pad(call);
#endif
    // What follows in the stream waits only for this kernel, so one block must stay. The others make room.
    if (blockIdx.x == 0) wait_for_previous_kernel();
}
