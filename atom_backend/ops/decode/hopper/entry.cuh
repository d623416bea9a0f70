// A decode kernel's way into its body, block.cuh. One that shares prefixes holds two: the plain one, and a wide one for
// bundles. The schedule chooses, so a step that shares nothing costs no further launch.

#include "ops/decode/hopper/look_ahead.cuh"

DEVICE void run_block(const DecodeCall& call) {
    plain::set_up_block(call);
    if (!BATCH_INVARIANT && threadIdx.x >= 4 * WARPGROUP - plain::TILE_KEYS)  // PV warps, idle until the first weights
        look_ahead(call, threadIdx.x % plain::TILE_KEYS, (LATENT + ROPE) * plain::KEY_BITS / 8);
    __syncwarp();
    // Each role waits by itself, so that its first instructions are fetched meanwhile.
    const auto step_is_plain = [&] {
        wait_for_previous_kernel();
        let_next_kernel_start();  // after the wait, since the combine reads the schedule before its own wait
        return is_plain(call);
    };
    if (plain::run_roles(call, step_is_plain)) return;
#if SHARES_PREFIXES
    plain::retire_block();
    bundled::set_up_block(call);
    bundled::run_roles(call, [] { return true; });
#endif
}
