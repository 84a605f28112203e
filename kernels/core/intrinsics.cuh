// Everything that is not plain C++ or a standard CUDA built-in. The emulator has a C++ version of
// each function in tests/support/emulator/intrinsics.h, which defines this file's include guard in
// order to replace it.
#ifndef CUPYDECODE_INTRINSICS
#define CUPYDECODE_INTRINSICS

#define GRID_CONSTANT __grid_constant__

// From sm_90, a kernel may start while the one before it in the stream is still finishing
// (programmatic dependent launch). So every kernel first calls this, which returns once all earlier
// kernels' writes can be read.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel in the stream start early. It then waits in `await_earlier_kernels`.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Reads global memory. Unlike __ldg, it is never moved ahead of `await_earlier_kernels`.
template <class T>
__device__ __forceinline__ T load_global(const T* address) {
  __builtin_assume(__isGlobal(address));
  return *address;
}

// Returns the block's one variable of type S in shared memory. It starts uninitialised.
template <class S>
__device__ __forceinline__ S& shared() {
  __shared__ S storage;
  return storage;
}

// Returns the dynamic shared memory, whose size the launch gives. It starts uninitialised.
__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ __align__(16) char storage[];
  return storage;
}

__device__ __forceinline__ float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds two floats to the nearest float16 or bfloat16, and packs them into one word.
template <bool Bfloat>
__device__ __forceinline__ unsigned round_to_pair(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  if (Bfloat) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  const auto round_one = [](float x) -> unsigned {
    const unsigned bits = __float_as_uint(x);
    if (Bfloat) return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
  };
  pair = round_one(low) | round_one(high) << 16;
#endif
  return pair;
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// CuPy compiles with subnormals flushed to zero, and the compiler fuses a multiply with an add. The
// functions below do neither, so they round as NumPy does.
#define CUPYDECODE_IEEE(name, instruction)                    \
  __device__ __forceinline__ float name(float a, float b) {   \
    float result;                                             \
    asm(instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result;                                            \
  }
CUPYDECODE_IEEE(ieee_add, "add.rn.f32")
CUPYDECODE_IEEE(ieee_mul, "mul.rn.f32")
CUPYDECODE_IEEE(ieee_div, "div.rn.f32")
CUPYDECODE_IEEE(min_skipping_nan, "min.f32")
CUPYDECODE_IEEE(max_skipping_nan, "max.f32")
#if __CUDA_ARCH__ >= 800
CUPYDECODE_IEEE(max_or_nan, "max.NaN.f32")
#else
__device__ __forceinline__ float max_or_nan(float a, float b) {
  return a != a || b != b ? a + b : max_skipping_nan(a, b);
}
#endif

__device__ __forceinline__ float ieee_fma(float a, float b, float c) {
  float result;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

// A fused multiply-add that rounds towards -inf.
__device__ __forceinline__ float fma_down(float a, float b, float c) {
  float result;
  asm("fma.rm.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

__device__ __forceinline__ bool ieee_at_least(float a, float b) {
  unsigned result;
  asm("{ .reg .pred p; setp.ge.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(result) : "f"(a), "f"(b));
  return result;
}

// The larger of two floats. If one is NaN, the result is NaN with `PropagateNan`, and otherwise the
// other float.
template <bool PropagateNan>
__device__ __forceinline__ float float_max(float a, float b) {
  return PropagateNan ? max_or_nan(a, b) : max_skipping_nan(a, b);
}

// Applies `float_max` to two pairs of 16-bit floats at once.
#if __CUDA_ARCH__ >= 800
#define HAS_PAIR_MAX
template <bool PropagateNan, bool Bfloat>
__device__ __forceinline__ unsigned pair_max(unsigned a, unsigned b) {
  if (PropagateNan && Bfloat) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else if (PropagateNan) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else if (Bfloat) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
#endif

#if __CUDA_ARCH__ >= 800
#define HAS_BFLOAT_FMA
__device__ __forceinline__ unsigned bfloat_pair_fma(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
#endif

// Applies `ieee_at_least` to a pair of 16-bit floats. Each half of the result is all ones or all
// zeros.
#if __CUDA_ARCH__ >= 900
#define HAS_PAIR_COMPARE
template <bool Bfloat>
__device__ __forceinline__ unsigned pair_at_least(unsigned pair, float least) {
  unsigned short up;
  if (Bfloat) asm("cvt.rp.bf16.f32 %0, %1;" : "=h"(up) : "f"(least));
  else asm("cvt.rp.f16.f32 %0, %1;" : "=h"(up) : "f"(least));
  if (Bfloat) asm("set.ge.u32.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(up * 0x10001u));
  else asm("set.ge.u32.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(up * 0x10001u));
  return pair;
}
#endif

__device__ __forceinline__ float ieee_to_float(double x) {
  float result;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(x));
  return result;
}

__device__ __forceinline__ double ieee_to_double(float x) {
  double result;
  asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(x));
  return result;
}

// All 32 lanes call these two reductions, and all get the result.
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

// Hides from the compiler how a pointer was computed. It would otherwise turn a series of additions
// into multiplications.
__device__ __forceinline__ const char* opaque(const char* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// These two are safe before `await_earlier_kernels`, since every write goes through the L2 cache.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Both arguments are multiples of 16. Older cards have no such instruction, and skip it.
__device__ __forceinline__ void prefetch_bytes_to_l2(const void* address, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Reads global memory if `is_wanted`, and otherwise leaves `words` as they are. It has no branch,
// so many such loads can be in flight. With `Once`, the bytes take no room in the L1 cache.
#if __CUDA_ARCH__ >= 750
#define CUPYDECODE_WHOLE_LINE ".L2::128B"
#else
#define CUPYDECODE_WHOLE_LINE ""
#endif
#define CUPYDECODE_LOAD(modifiers)                                                    \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"                                \
               "@p ld.global" modifiers ".v4.u32 {%0, %1, %2, %3}, [%4]; }"           \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])       \
               : "l"(address), "r"(int(is_wanted)))
template <bool Once>
__device__ __forceinline__ void load_16_bytes(unsigned (&words)[4], const void* address,
                                              bool is_wanted) {
  if (Once) CUPYDECODE_LOAD(".L1::no_allocate" CUPYDECODE_WHOLE_LINE);
  else CUPYDECODE_LOAD("");
}

// The product that kernels/layers/mma.cuh describes, for elements of `Bytes` bytes. Of a float32 it
// reads only the bits that TF32 has. The whole warp calls it.
template <int Bytes, bool Bfloat>
constexpr bool HAS_TENSOR_CORES = __CUDA_ARCH__ >= (Bytes == 2 && !Bfloat ? 750 : 800);

#define CUPYDECODE_MMA(shape, type)                                                            \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3},"         \
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                          \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
template <int Bytes, bool Bfloat>
__device__ __forceinline__ void tensor_core_mma(float (&c)[4], const unsigned (&a)[4],
                                                const unsigned (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  if (Bytes == 4) CUPYDECODE_MMA("m16n8k8", "tf32");
  else if (Bfloat) CUPYDECODE_MMA("m16n8k16", "bf16");
  else CUPYDECODE_MMA("m16n8k16", "f16");
#else
  for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3},"
        "{%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
#endif
}

// The blocks of a cluster send their results to the first block by asynchronous stores, which an
// mbarrier in that block counts. Unlike a releasing barrier, this needs no memory fence and lets
// the senders exit at once. The calls are:
//
//   the first block's thread 0:   mbarrier_init(the number of blocks)
//   every thread of the cluster:  cluster_arrive, cluster_wait, and then any send_to_first_block
//   one thread of each block:     mbarrier_expect_bytes(all that its block sends), at any time
//   the first block:              mbarrier_wait
//
// Clusters exist from sm_90. On older cards a row has one block, which never calls these.
struct Mbarrier {
  unsigned long long state;
};

#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ unsigned shared_address(const void* local) {
  return __cvta_generic_to_shared(local);
}

__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;");
}
__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// Stores to block `rank`'s copy of a 4-byte shared variable. That block may read it after
// `cluster_sync`.
__device__ __forceinline__ void cluster_store(unsigned rank, void* local, unsigned bits) {
  asm volatile(
      "{ .reg .u32 to; mapa.shared::cluster.u32 to, %0, %1; st.shared::cluster.u32 [to], %2; }"
      ::"r"(shared_address(local)), "r"(rank), "r"(bits) : "memory");
}
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_init(unsigned blocks) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               ::"r"(shared_address(&shared<Mbarrier>())), "r"(blocks) : "memory");
}

__device__ __forceinline__ void mbarrier_expect_bytes(unsigned bytes) {
  asm volatile(
      "{ .reg .u32 mbar;"
      "mapa.shared::cluster.u32 mbar, %0, 0;"
      "mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [mbar], %1; }"
      ::"r"(shared_address(&shared<Mbarrier>())), "r"(bytes) : "memory");
}

// Stores to the first block's copy of a 4-byte shared variable.
__device__ __forceinline__ void send_to_first_block(void* local, unsigned bits) {
  asm volatile(
      "{ .reg .u32 to, mbar;"
      "mapa.shared::cluster.u32 to, %0, 0;"
      "mapa.shared::cluster.u32 mbar, %1, 0;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [to], %2, [mbar]; }"
      ::"r"(shared_address(local)), "r"(shared_address(&shared<Mbarrier>())), "r"(bits));
}

// The sends release at cluster scope, so the wait must acquire at that scope. It does so for shared
// memory alone, which is all that is sent: a plain `.acquire.cluster` would empty the L1 cache.
__device__ __forceinline__ void mbarrier_wait() {
  for (unsigned full = 0; !full;)
    asm volatile(
        "{ .reg .pred full;"
        "mbarrier.try_wait.parity.relaxed.cluster.shared.b64 full, [%1], 0;"
        "selp.u32 %0, 1, 0, full; }"
        : "=r"(full) : "r"(shared_address(&shared<Mbarrier>())) : "memory");
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}
#else
__device__ __forceinline__ void cluster_arrive() {}
__device__ __forceinline__ void cluster_wait() {}
__device__ __forceinline__ void cluster_store(unsigned, void*, unsigned) {}
__device__ __forceinline__ void cluster_sync() {}
__device__ __forceinline__ void mbarrier_init(unsigned) {}
__device__ __forceinline__ void mbarrier_expect_bytes(unsigned) {}
__device__ __forceinline__ void send_to_first_block(void*, unsigned) {}
__device__ __forceinline__ void mbarrier_wait() {}
#endif

#endif
