// Everything that is not plain C++ or a standard CUDA built-in. tests/emulator/intrinsics.h has a
// C++ twin of each function, and defines this guard to take the file's place.
#ifndef CUPYDECODE_INTRINSICS
#define CUPYDECODE_INTRINSICS

#define GRID_CONSTANT __grid_constant__

// The block's one S in shared memory, uninitialised.
template <class S>
__device__ __forceinline__ S& shared() {
  __shared__ S storage;
  return storage;
}

__device__ __forceinline__ float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// CuPy compiles with subnormals flushed to zero, and the compiler fuses a multiply with an add.
// These do neither, so they round as NumPy does.
#define CUPYDECODE_IEEE(name, instruction)                    \
  __device__ __forceinline__ float name(float a, float b) {   \
    float result;                                             \
    asm(instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result;                                            \
  }
CUPYDECODE_IEEE(ieee_add, "add.rn.f32")
CUPYDECODE_IEEE(ieee_mul, "mul.rn.f32")
CUPYDECODE_IEEE(ieee_div, "div.rn.f32")
CUPYDECODE_IEEE(max_skipping_nan, "max.f32")
#if __CUDA_ARCH__ >= 800
CUPYDECODE_IEEE(max_or_nan, "max.NaN.f32")
#else
__device__ __forceinline__ float max_or_nan(float a, float b) {
  return a != a || b != b ? a + b : max_skipping_nan(a, b);
}
#endif

__device__ __forceinline__ float ieee_narrow(double x) {
  float result;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(x));
  return result;
}

// All 32 lanes call these, and all get the result.
__device__ __forceinline__ unsigned warp_max(unsigned x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, x);
#else
  for (int mask = 16; mask; mask >>= 1) x = max(x, __shfl_xor_sync(~0u, x, mask));
  return x;
#endif
}

__device__ __forceinline__ unsigned warp_sum(unsigned x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, x);
#else
  for (int mask = 16; mask; mask >>= 1) x += __shfl_xor_sync(~0u, x, mask);
  return x;
#endif
}

// Clusters exist from sm_90. Older cards are launched with one block a row and never call these.
// Every thread of the cluster arrives; a wait returns when all have. Only `cluster_publish` makes
// earlier writes visible to those who wait.
#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;"); }
__device__ __forceinline__ void cluster_publish() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same shared variable in the cluster's first block.
template <class S>
__device__ __forceinline__ S* in_first_block(S* local) {
  asm("mapa.u64 %0, %0, 0;" : "+l"(local));
  return local;
}
#else
__device__ __forceinline__ void cluster_arrive() {}
__device__ __forceinline__ void cluster_publish() {}
__device__ __forceinline__ void cluster_wait() {}
template <class S>
__device__ __forceinline__ S* in_first_block(S* local) { return local; }
#endif

#endif
