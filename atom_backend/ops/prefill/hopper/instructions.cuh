// PTX instructions that only the prefill kernel uses.

#include "kernels/pipeline.cuh"
#include "kernels/wgmma.cuh"

// Lane 0's value. It also tells the compiler that all lanes agree, which saves registers and branches.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

DEVICE void copy_box(u32 to, const TensorMap& map, int x, int y, int z, int w, Barrier& landed) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&landed)) : "memory");
}

// d (+)= A B^T over 16 elements, for A in registers and B of 128 rows.
template <bool IS_BFLOAT16, Transposed WHICH, bool ADD>
DEVICE void wgmma_rs_n128(float* d, const u32* a, u64 b) {
    WGMMA(128, "{" FIRST_32 ", " NEXT_32 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;"
            : THIRTY_TWO_OF(d, 0), THIRTY_TWO_OF(d, 32)
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)), "n"(int(WHICH == TRANSPOSED_SECOND)));
}
