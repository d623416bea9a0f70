// The PTX instructions that only the top-k kernel uses.

#include "kernels/pipeline.cuh"

DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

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

// Adds the value of the lane `distance` below, where there is one.
DEVICE u32 add_from_lower_lane(u32 value, int distance) {
    asm volatile("{ .reg .u32 t; .reg .pred p; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t; }"
                 : "+r"(value)
                 : "r"(distance));
    return value;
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

DEVICE int cluster_index() { return __clusterIdx().x; }
DEVICE int cluster_size() { return __clusterSizeInBlocks(); }
DEVICE int block_in_cluster() { return __clusterRelativeBlockRank(); }

DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// Arrives, and makes this block's shared memory visible to the cluster. A full release would wait on global memory.
DEVICE void cluster_arrive() {
#if __CUDACC_VER_MAJOR__ >= 13
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    cluster_arrive_relaxed();
#else
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#endif
}

// The address of the same place in the shared memory of another block of the cluster.
DEVICE u32 address_in_block(const void* local, int block) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(local)), "r"(block));
    return remote;
}

DEVICE u32 load_from_block(const void* local, int block) {
    u32 value;
    asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(value) : "r"(address_in_block(local, block)) : "memory");
    return value;
}

// Gives zero if there is nothing to read.
DEVICE u32 load_from_block_if(bool real, const void* local, int block) {
    u32 value = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.shared::cluster.u32 %0, [%1]; }"
                 : "+r"(value) : "r"(address_in_block(local, block)), "r"(u32(real)) : "memory");
    return value;
}

DEVICE uint2 load_pair_from_block(const void* local, int block) {
    uint2 pair;
    asm volatile("ld.shared::cluster.v2.u32 {%0, %1}, [%2];"
                 : "=r"(pair.x), "=r"(pair.y) : "r"(address_in_block(local, block)) : "memory");
    return pair;
}

// `to` and `barrier` name places in the cluster's first block, which must expect the bytes.
DEVICE void send_to_first_block(void* to, const void* from, int bytes, Barrier& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(address_in_block(to, 0)), "r"(shared_address(from)), "r"(bytes),
                 "r"(address_in_block(&barrier, 0))
                 : "memory");
}
