// CUDA's keywords and built-ins for a host compiler. scheduler.cpp runs the threads.
#pragma once
#include <cmath>
#include <cstddef>
#include <cstring>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

#pragma GCC visibility push(default)
struct Dim { unsigned x; };  // launches are one-dimensional
extern Dim threadIdx, blockIdx, blockDim, gridDim;

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

namespace emulator {
// Waits for the whole warp, and returns what each lane passed.
const unsigned long long* exchange(unsigned mask, unsigned long long value);
int barrier(bool vote);  // returns how many threads voted
void cluster_arrive();
void cluster_wait();
void* shared(const void* key, size_t bytes);
void wait_for_zero(const unsigned long long* counter);
char* dynamic_shared();
void* in_block(unsigned rank, void* local);

template <class To, class From>
To bits(From value) {
  To result{};
  memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}
}  // namespace emulator
#pragma GCC visibility pop

inline void __syncthreads() { emulator::barrier(false); }
inline void __threadfence() {}
inline void __threadfence_system() {}
inline int __syncthreads_count(bool vote) { return emulator::barrier(vote); }
inline int __syncthreads_or(bool vote) { return emulator::barrier(vote) != 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  using emulator::bits;
  return bits<T>(emulator::exchange(mask, bits<unsigned long long>(value))[lane & 31]);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta) {
  return __shfl_sync(mask, value, threadIdx.x % 32 < delta ? threadIdx.x : threadIdx.x - delta);
}
inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const unsigned long long* votes = emulator::exchange(mask, vote);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= unsigned(votes[lane]) << lane;
  return result;
}

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

// Threads switch only at barriers and warp operations, so plain updates are atomic.
template <class T> T atomicExch(T* p, T value) { const T old = *p; *p = value; return old; }
template <class T> T atomicAdd(T* p, T value) { return atomicExch(p, T(*p + value)); }
inline unsigned atomicInc(unsigned* p, unsigned last) {
  return atomicExch(p, *p < last ? *p + 1 : 0);
}
template <class T> T atomicMax(T* p, T value) { return atomicExch(p, max(*p, value)); }
template <class T> T atomicMin(T* p, T value) { return atomicExch(p, min(*p, value)); }
template <class T> T atomicOr(T* p, T value) { return atomicExch(p, T(*p | value)); }
template <class T> T atomicAnd(T* p, T value) { return atomicExch(p, T(*p & value)); }
template <class T>
T atomicCAS(T* p, T old, T value) {
  return atomicExch(p, *p == old ? value : *p);
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __logf(float x) { return logf(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits<float>(x); }
inline unsigned __float_as_uint(float x) { return emulator::bits<unsigned>(x); }
inline float __saturatef(float x) { return x > 0 ? min(x, 1.f) : 0; }
inline float __fdividef(float a, float b) { return a / b; }
inline unsigned long long __float2ull_rn(float x) { return llrintf(x); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  const unsigned long long both = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (both >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
