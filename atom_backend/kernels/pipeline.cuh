// Barriers and asynchronous copies (cp.async and TMA), for warp-specialised kernels.

#include "kernels/ptx.cuh"

constexpr int WARPGROUP = 128;  // threads

// Hands registers from one role to another. Every thread of the warpgroup calls it.
template <int COUNT>
DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// For a block of four warpgroups, whose threads start with 128.
template <int COUNT>
DEVICE void set_registers() {
    if constexpr (COUNT < 128) lower_registers<COUNT>();
    if constexpr (COUNT > 128) raise_registers<COUNT>();
}

// True in one lane. Unlike a test of the lane's number, it lets the compiler start a bulk copy without a loop.
DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// Named barriers: `threads` counts those that wait and those that only arrive.
DEVICE void named_wait(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
DEVICE void named_arrive(int name, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
DEVICE bool named_wait_any(int name, int threads, bool mine) {
    u32 any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any) : "r"(name), "r"(threads), "r"(u32(mine)) : "memory");
    return any;
}

// An mbarrier in shared memory. A phase ends once all its arrivals and expected bytes have come.
struct Barrier {
    u64 state;

    METHOD void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    METHOD void invalidate() {
        asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }
    METHOD void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    // Has no branch, so it can stand between wgmmas.
    METHOD void arrive_if(bool wanted) {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                     ::"r"(shared_address(this)), "r"(u32(wanted)) : "memory");
    }
    METHOD void expect(u32 bytes) {
        asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    METHOD void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // Arrives once this thread's earlier `copy_vector`s have landed.
    METHOD void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }
    METHOD bool has_ended(int phase) {
        u32 ended;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended) : "r"(shared_address(this)), "r"(phase & 1) : "memory");
        return ended;
    }
    // Waits for the end of phase number `phase`. Phase -1 has ended from the start.
    METHOD void wait(int phase) {
        u32 ended;
        do {
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(ended) : "r"(shared_address(this)), "r"(phase & 1) : "memory");
        } while (!ended);
    }
};

// Orders ordinary shared-memory accesses with those of the tensor cores and TMA.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An L2 policy for data that is read once.
DEVICE u64 evict_first_policy() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

DEVICE u64 evict_normal_policy() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// Starts a copy of 16 bytes into shared memory. If they are not `real`, it reads nothing and writes zeros.
DEVICE void copy_vector(u32 to, const void* from, bool real) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

// A thread that has started copies calls this before it exits, even if a barrier tells their readers.
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A thread's copies form groups, and it can wait for all of them but the latest PENDING.
DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void wait_for_copy_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Made by `runtime/tensor_map.py`. It must lie in a __grid_constant__ kernel parameter.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
