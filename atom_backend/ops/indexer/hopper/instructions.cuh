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
    } else if constexpr (HALF_N == 64) {
        WGMMA_FP8(128, "{" FIRST_32 ", " NEXT_32 "}, %64, %65, %66", THIRTY_TWO_OF(d, 0), THIRTY_TWO_OF(d, 32));
    } else {
        static_assert(HALF_N == 128);
        WGMMA_FP8(256,
                  "{" FIRST_32 ", " NEXT_32 ", "
                  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
                  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
                  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
                  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, %130",
                  THIRTY_TWO_OF(d, 0), THIRTY_TWO_OF(d, 32), THIRTY_TWO_OF(d, 64), THIRTY_TWO_OF(d, 96));
    }
#undef WGMMA_FP8
}

template <bool ADD, int HALF_N>
DEVICE void wgmma_rs_wide(float (&d)[HALF_N], const u32* a, u64 b) {
    if constexpr (HALF_N <= 32) wgmma_rs_fp8<ADD>(d, a, b);
    else asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" FIRST_32 ", " NEXT_32 "}, {%64, %65, %66, %67}, %68, %69, 1, 1;"
            : THIRTY_TWO_OF(d, 0), THIRTY_TWO_OF(d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)));
}
