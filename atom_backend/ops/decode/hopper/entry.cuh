// A decode kernel's way into its body, block.cuh. One that shares prefixes holds two: the plain one, and a wide one for
// bundles. The schedule chooses, so a step that shares nothing costs no further launch.

DEVICE void run_block(const DecodeCall& call) {
    plain::set_up_block(call);
    wait_for_previous_kernel();
    let_next_kernel_start();  // after the wait, since the combine reads the schedule before its own wait
    if (is_plain(call)) return plain::run_roles(call);
#if SHARES_PREFIXES
    plain::retire_block();
    bundled::set_up_block(call);
    bundled::run_roles(call);
#endif
}
