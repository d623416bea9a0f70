// The e4m3 wgmma that only the indexer uses.

#include "kernels/wgmma.cuh"

// d (+)= A B^T over 32 elements, for A of 64 rows and B of N, both in shared memory.
template <bool ADD, int HALF_N>
DEVICE void wgmma_ss_fp8(float (&d)[HALF_N], u64 a, u64 b) {
#define WGMMA_FP8(N, OPERANDS, ...)                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 " OPERANDS ", 1, 1;" \
                 : __VA_ARGS__ : "l"(a), "l"(b), "n"(int(ADD)))
    if constexpr (HALF_N == 8) {
        WGMMA_FP8(16, "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, %10", EIGHT_OF(d, 0));
    } else if constexpr (HALF_N == 16) {
        WGMMA_FP8(32, "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, %18",
                  EIGHT_OF(d, 0), EIGHT_OF(d, 8));
    } else if constexpr (HALF_N == 32) {
        WGMMA_FP8(64, "{" FIRST_32 "}, %32, %33, %34", THIRTY_TWO_OF(d, 0));
    } else {
        static_assert(HALF_N == 64);
        WGMMA_FP8(128, "{" FIRST_32 ", " NEXT_32 "}, %64, %65, %66", THIRTY_TWO_OF(d, 0), THIRTY_TWO_OF(d, 32));
    }
#undef WGMMA_FP8
}
