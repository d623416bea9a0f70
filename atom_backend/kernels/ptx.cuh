// PTX instructions that the Hopper kernels share. NVRTC has no standard headers, so this includes none.

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__

constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE float negative_infinity() { return __uint_as_float(0xff800000u); }

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Programmatic dependent launch: a kernel starts early, and waits here until the one before it has finished.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;
constexpr float LARGEST_SINK = 1e30f;  // stands in for +inf, whose LSE a merge would read as an empty side

// Divides numbers below 2^31 by multiplying. `divisor_fields` in runtime/structs.py makes one.
struct Divisor {
    int value;
    u32 multiplier, shift;

    METHOD int quotient(int number) const { return u64(u32(number)) * multiplier >> shift; }
    METHOD int remainder(int number) const { return number - quotient(number) * value; }
};

// The sum over this lane and those below it, among the first LANES.
template <int LANES = 32>
DEVICE u32 running_sum(u32 value) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        asm volatile("{ .reg .u32 t; .reg .pred p; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t; }"
                     : "+r"(value) : "r"(distance));
    return value;
}

DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Loads that the compiler may not put off until their values are used.
DEVICE int load_now(const int* from) {
    int value;
    asm volatile("ld.relaxed.cta.global.s32 %0, [%1];" : "=r"(value) : "l"(from));
    return value;
}

DEVICE int4 load_four_now(const void* from) {
    int4 values;
    asm volatile("ld.relaxed.cta.global.v4.s32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(values.x), "=r"(values.y), "=r"(values.z), "=r"(values.w) : "l"(from));
    return values;
}

// Gives zeros if there is nothing to read.
DEVICE uint4 load_if(bool real, const uint4* from) {
    uint4 vector = {};
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w) : "l"(from), "r"(u32(real)));
    return vector;
}

// For a pointer that the compiler cannot trace to global memory.
DEVICE void store_vector(void* to, uint4 value) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 ::"l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

DEVICE void store_words(void* to, const u32 (&words)[4]) { store_vector(to, {words[0], words[1], words[2], words[3]}); }
DEVICE void store_words(void* to, const u32 (&words)[2]) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(words[0]), "r"(words[1]));
}

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Rounds two floats into one word of bfloat16 or float16.
template <bool IS_BFLOAT16>
DEVICE u32 pack_pair(float low, float high) {
    u32 pair;
    if (IS_BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

DEVICE float2 unpack_float16_pair(u32 pair) {
    float2 both;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(both.x), "=f"(both.y) : "r"(pair));
    return both;
}

// Four e4m3 bytes as two pairs of float16, which holds them exactly.
DEVICE void widen_fp8(u32& low, u32& high, u32 bytes) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(low), "=r"(high) : "r"(bytes));
}
