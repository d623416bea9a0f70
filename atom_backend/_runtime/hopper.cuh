// PTX instructions that the Hopper kernels share. NVRTC has no standard headers, so this includes none.

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE static __device__ __forceinline__

constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE float negative_infinity() { return __uint_as_float(0xff800000u); }

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Programmatic dependent launch: a kernel starts early, and waits here until the one before it has finished.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
