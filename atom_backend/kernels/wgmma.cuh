// Warpgroup matrix products (wgmma), and the moves between their registers and shared memory.
//
// Shared operands are made of swizzled blocks: 8 rows of 128 bytes, aligned to 1024, in which vector v of row r lies at
// position v ^ r. In a 64 x N accumulator, thread t of the warpgroup holds as element 4j + 2h + e the entry in
// row 16 (t / 32) + 8h + t % 32 / 4 and column 8j + 2 (t % 4) + e.

#include "kernels/ptx.cuh"

constexpr int BLOCK_BYTES = 1024;

DEVICE u32 swizzled_offset(int row, int vector) { return row * 128 + (vector ^ row) * 16; }

// Describes an operand whose groups of 8 rows lie `group_bytes` apart. Add bytes / 16 to it to move its start.
DEVICE u64 operand(u32 address, u32 group_bytes) {
    constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
    return SWIZZLE_128_BYTES | u64(group_bytes / 16) << 32 | group_bytes / 16 << 16 | address % (1 << 18) / 16;
}

// Describes an operand that is summed over its rows, whose panels of 64 columns lie `panel_bytes` apart.
DEVICE u64 transposed_operand(u32 address, u32 panel_bytes, u32 group_bytes = BLOCK_BYTES) {
    return operand(address, group_bytes) + (i64(panel_bytes) - group_bytes) / 16 * 0x10000;
}

// Stops the compiler from moving uses of an accumulator across an asynchronous wgmma.
template <int COUNT>
DEVICE void pin(float (&accumulator)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(accumulator[i])::"memory");
}

// Keeps the making of a register operand ahead of `wgmma_fence`.
template <int COUNT>
DEVICE void pin(u32 (&pairs)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(pairs[i])::"memory");
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int COMMITS_LEFT = 0>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(COMMITS_LEFT) : "memory"); }

#define EIGHT_OF(d, i) \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define THIRTY_TWO_OF(d, i) EIGHT_OF(d, i), EIGHT_OF(d, i + 8), EIGHT_OF(d, i + 16), EIGHT_OF(d, i + 24)
#define FIRST_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32 \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(N, ...)                                                                                          \
    if constexpr (IS_BFLOAT16) asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 " __VA_ARGS__); \
    else asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 " __VA_ARGS__)

// A transposed operand is stored as 16 rows that are summed over.
enum Transposed { NEITHER, TRANSPOSED_FIRST, TRANSPOSED_SECOND };

// d (+)= A B^T over 16 elements, for A of 64 rows and B of N, both in shared memory.
template <bool IS_BFLOAT16, Transposed WHICH, bool ADD, int HALF_N>
DEVICE void wgmma_ss(float (&d)[HALF_N], u64 a, u64 b) {
#define INPUTS "l"(a), "l"(b), "n"(int(ADD)), "n"(int(WHICH == TRANSPOSED_FIRST)), "n"(int(WHICH == TRANSPOSED_SECOND))
    if constexpr (HALF_N == 8) {
        WGMMA(16, "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, %10, 1, 1, %11, %12;" : EIGHT_OF(d, 0) : INPUTS);
    } else if constexpr (HALF_N == 16) {
        WGMMA(32,
                "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, %18, 1, 1, %19, %20;"
                : EIGHT_OF(d, 0), EIGHT_OF(d, 8) : INPUTS);
    } else if constexpr (HALF_N == 32) {
        WGMMA(64, "{" FIRST_32 "}, %32, %33, %34, 1, 1, %35, %36;" : THIRTY_TWO_OF(d, 0) : INPUTS);
    } else {
        static_assert(HALF_N == 64);
        WGMMA(128, "{" FIRST_32 ", " NEXT_32 "}, %64, %65, %66, 1, 1, %67, %68;"
                : THIRTY_TWO_OF(d, 0), THIRTY_TWO_OF(d, 32) : INPUTS);
    }
#undef INPUTS
}

// `SHAPE` follows the instruction's N, and `LAST` its scales.
#define WGMMA_RS(SHAPE, LAST)                                                                       \
    if constexpr (HALF_N == 8)                                                                                    \
        asm volatile("wgmma.mma_async.sync.aligned.m64n16" SHAPE " {%0, %1, %2, %3, %4, %5, %6, %7}, "            \
                     "{%8, %9, %10, %11}, %12, %13, 1, 1" LAST : EIGHT_OF(d, 0) : INPUTS);                        \
    else if constexpr (HALF_N == 16)                                                                              \
        asm volatile("wgmma.mma_async.sync.aligned.m64n32" SHAPE                                                  \
                     " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "                  \
                     "{%16, %17, %18, %19}, %20, %21, 1, 1" LAST : EIGHT_OF(d, 0), EIGHT_OF(d, 8) : INPUTS);      \
    else                                                                                                          \
        asm volatile("wgmma.mma_async.sync.aligned.m64n64" SHAPE " {" FIRST_32 "}, {%32, %33, %34, %35}, "        \
                     "%36, %37, 1, 1" LAST : THIRTY_TWO_OF(d, 0) : INPUTS)
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD))

// Likewise for an A in registers, laid out as `load_16x16` leaves it, and an N of up to 64.
template <bool IS_BFLOAT16, bool ADD, int HALF_N>
DEVICE void wgmma_rs(float (&d)[HALF_N], const u32* a, u64 b) {
    static_assert(HALF_N <= 32);
    if constexpr (IS_BFLOAT16) {
        WGMMA_RS("k16.f32.bf16.bf16", ", 0;");
    } else {
        WGMMA_RS("k16.f32.f16.f16", ", 0;");
    }
}

// Likewise over 32 elements of e4m3. The tensor cores keep only about 14 bits of such a sum.
template <bool ADD, int HALF_N>
DEVICE void wgmma_rs_fp8(float (&d)[HALF_N], const u32* a, u64 b) {
    static_assert(HALF_N <= 32);
    WGMMA_RS("k32.f32.e4m3.e4m3", ";");
}
#undef INPUTS

// Move 16 x 16 elements between shared memory and a warp's registers, laid out as wgmma has them. Each lane gives
// the address of row `lane % 16`, from column `lane / 16 * 8` on.
DEVICE void load_16x16(u32* pairs, u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
}

#define STORE_16X16(MODIFIER)                                                                                  \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" MODIFIER ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
                 "r"(pack_pair<IS_BFLOAT16>(d[0], d[1])), "r"(pack_pair<IS_BFLOAT16>(d[2], d[3])),             \
                 "r"(pack_pair<IS_BFLOAT16>(d[4], d[5])), "r"(pack_pair<IS_BFLOAT16>(d[6], d[7])) : "memory")

template <bool IS_BFLOAT16>
DEVICE void store_16x16(u32 address, const float* d) { STORE_16X16(""); }

// That address for the k-th 16 columns of this warp's rows, in a 64 x 64 operand whose blocks lie `group_bytes` apart.
DEVICE u32 offset_of_16x16(int k, u32 group_bytes) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    return (2 * warp + lane / 8 % 2) * group_bytes + swizzled_offset(lane % 8, 2 * k + lane / 16);
}

// Rounds 64 columns of an accumulator, and stores them as an operand whose blocks lie `group_bytes` apart.
template <bool IS_BFLOAT16>
DEVICE void store_64_columns(u32 start, u32 group_bytes, const float* d) {
#pragma unroll
    for (int k = 0; k < 4; ++k) store_16x16<IS_BFLOAT16>(start + offset_of_16x16(k, group_bytes), d + 8 * k);
}

// Likewise for a whole 64 x N accumulator, transposed: as N rows of 64.
template <bool IS_BFLOAT16, int N>
DEVICE void store_transposed(u32 address, u32 group_bytes, const float* d) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    address += lane / 16 * group_bytes + swizzled_offset(lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < N / 16; ++i, d += 8, address += 2 * group_bytes) STORE_16X16(".trans");
}
