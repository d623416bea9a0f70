// The PTX instructions of the top-k kernel: bulk copies with their barriers, and clusters.

#include "_runtime/hopper.cuh"

// Volatile, so that the load leaves before the bulk copies that follow it in the source.
DEVICE void load_global(uint4& value, const void* from) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from));
}

DEVICE void load_global(uint2& value, const void* from) {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "l"(from));
}

DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

DEVICE void init_copy_barrier(u64* barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void start_copy(void* to, const void* from, int bytes, u64* barrier) {
    asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
            ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier))
            : "memory");
}

DEVICE void wait_for_copy(u64* barrier, u32 parity) {
    u32 done;
    do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                                  : "=r"(done)
                                  : "r"(shared_address(barrier)), "r"(parity)
                                  : "memory");
    } while (!done);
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

DEVICE uint4 load_four_from_block(const void* local, int block) {
    uint4 value;
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address_in_block(local, block))
                 : "memory");
    return value;
}
