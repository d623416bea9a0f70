// Warpgroup matrix products with both operands in shared memory.
//
// Operands are made of swizzled blocks: 8 rows of 128 bytes, aligned to 1024, in which vector v of row r lies at
// position v ^ r. In a 64 x N accumulator, thread t of the warpgroup holds as element 4j + 2h + e the entry in
// row 16 (t / 32) + 8h + t % 32 / 4 and column 8j + 2 (t % 4) + e.

#include "_runtime/hopper.cuh"

constexpr int BLOCK_BYTES = 1024;

DEVICE u32 swizzled_offset(int row, int vector) { return row * 128 + (vector ^ row) * 16; }

// Describes an operand whose groups of 8 rows lie `group_bytes` apart. Add bytes / 16 to it to move its start.
DEVICE u64 operand(u32 address, u32 group_bytes) {
    constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
    return SWIZZLE_128_BYTES | u64(group_bytes / 16) << 32 | group_bytes / 16 << 16 | address % (1 << 18) / 16;
}

// Stops the compiler from moving uses of an accumulator across the asynchronous products.
template <int COUNT>
DEVICE void pin(float (&accumulator)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(accumulator[i])::"memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

#define EIGHT_OF(d, i) \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define PRODUCT_OF(TYPES, N, OPERANDS, ...)                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPES " " OPERANDS                   \
                 : __VA_ARGS__ : "l"(a), "l"(b), "n"(int(ADD)), "n"(int(TRANSPOSED_A)))
#define PRODUCT(...)                                            \
    if constexpr (IS_BFLOAT16) PRODUCT_OF("bf16.bf16", __VA_ARGS__); \
    else PRODUCT_OF("f16.f16", __VA_ARGS__)

// d (+)= A B^T over 16 elements, for A of 64 rows and B of N. With TRANSPOSED_A, A is stored as 16 rows of 64.
template <bool IS_BFLOAT16, bool TRANSPOSED_A, bool ADD, int HALF_N>
DEVICE void product(float (&d)[HALF_N], u64 a, u64 b) {
    if constexpr (HALF_N == 8) {
        PRODUCT(16, "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, %10, 1, 1, %11, 0;", EIGHT_OF(d, 0));
    } else if constexpr (HALF_N == 16) {
        PRODUCT(32, "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, %18, 1, 1, %19, 0;",
                EIGHT_OF(d, 0), EIGHT_OF(d, 8));
    } else {
        static_assert(HALF_N == 32);
        PRODUCT(64,
                "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, "
                "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, %32, %33, %34, 1, 1, %35, 0;",
                EIGHT_OF(d, 0), EIGHT_OF(d, 8), EIGHT_OF(d, 16), EIGHT_OF(d, 24));
    }
}

// Rounds a 64 x N accumulator and stores it transposed, as N rows of 64 in swizzled blocks `group_bytes` apart.
template <bool IS_BFLOAT16, int HALF_N>
DEVICE void store_transposed(u32 address, u32 group_bytes, const float (&d)[HALF_N]) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    address += lane / 16 * group_bytes + swizzled_offset(lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < HALF_N; i += 8, address += 2 * group_bytes)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                     "r"(pack_pair<IS_BFLOAT16>(d[i], d[i + 1])), "r"(pack_pair<IS_BFLOAT16>(d[i + 2], d[i + 3])),
                     "r"(pack_pair<IS_BFLOAT16>(d[i + 4], d[i + 5])), "r"(pack_pair<IS_BFLOAT16>(d[i + 6], d[i + 7]))
                     : "memory");
}
