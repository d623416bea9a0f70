// The blocks of a cluster meet, and reach each other's shared memory.

#include "kernels/pipeline.cuh"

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
DEVICE u32 address_in_block(u32 local, int block) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(local), "r"(block));
    return remote;
}

DEVICE u32 address_in_block(const void* local, int block) { return address_in_block(shared_address(local), block); }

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

// `to` and `landed` name places in that block, which must expect the bytes.
DEVICE void send_to_block(int block, u32 to, u32 from, int bytes, Barrier& landed) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(address_in_block(to, block)), "r"(from), "r"(bytes), "r"(address_in_block(&landed, block))
                 : "memory");
}

// One arrival for the whole warp.
DEVICE void arrive_in_block(Barrier& barrier, int block) {
    __syncwarp();
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
                 ::"r"(address_in_block(&barrier, block)), "r"(threadIdx.x % 32) : "memory");
}
