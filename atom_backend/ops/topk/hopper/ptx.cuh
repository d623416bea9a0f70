// The PTX instructions that only the top-k kernel uses.

#include "kernels/cluster.cuh"

// 16 bytes. Unlike `copy_vector`, it brings none of their neighbours into L2.
DEVICE void start_small_copy(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void start_word_copy(void* to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Both are multiples of 16.
DEVICE void prefetch_bytes(u64 address, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

DEVICE void start_copy(void* to, const void* from, int bytes, Barrier& barrier) {
    barrier.arrive_expecting(bytes);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier))
                 : "memory");
}

// A `return` from an inlined function would jump to the kernel's distant end, and wait for that code to be fetched.
[[noreturn]] DEVICE void exit_thread() {
    asm volatile("exit;" ::: "memory");
    __builtin_unreachable();
}

DEVICE int highest_bit(u32 bits) {
    int bit;
    asm("bfind.u32 %0, %1;" : "=r"(bit) : "r"(bits));
    return bit;
}

// Adds numbers to a list in shared memory, with no branch.
struct Appender {
    u32 end;

    METHOD explicit Appender(int* list) : end(shared_address(list)) {}
    METHOD void add_if(u32 wanted, int value) {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u32 [%0], %2; @p add.u32 %0, %0, 4; }"
                     : "+r"(end) : "r"(wanted), "r"(value) : "memory");
    }
};

// `to` and `landed` name places in the cluster's first block.
DEVICE void send_to_first_block(void* to, const void* from, int bytes, Barrier& landed) {
    send_to_block(0, shared_address(to), shared_address(from), bytes, landed);
}
