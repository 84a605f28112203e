// The one total order: higher value first, then lower id. A larger key is a better token.
// Keys are integers, so subnormals keep their order although CuPy flushes them in arithmetic.
#pragma once
#include "core/array.cuh"

#define INF __uint_as_float(0x7f800000)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000)
constexpr float LARGEST = 3.402823466e38f, SMALLEST = 1.175494351e-38f;  // normal floats

__device__ __forceinline__ float clamp_finite(float x) {
  return fabsf(x) <= LARGEST ? x : copysignf(LARGEST, x);
}

using Key = u64;

// A float's bits, rearranged to compare as the float does. Adding zero turns -0 into 0.
__device__ __forceinline__ u32 level_of(float x) {
  const u32 bits = __float_as_uint(ieee_add(x, 0));
  return bits ^ (u32(int(bits) >> 31) | 0x80000000);
}

__device__ __forceinline__ float value_at(u32 level) {
  return __uint_as_float(level ^ (u32(int(~level) >> 31) | 0x80000000));
}

__device__ __forceinline__ Key make_key(u32 level, u32 id) { return u64(level) << 32 | ~id; }
__device__ __forceinline__ Key first_key(float x) { return make_key(level_of(x), 0); }
__device__ __forceinline__ Key last_key(float x) { return make_key(level_of(x), ~0u); }
__device__ __forceinline__ float value_of(Key key) { return value_at(key >> 32); }
__device__ __forceinline__ u32 id_of(Key key) { return ~u32(key); }

constexpr u32 ABSENT = 0x007fffff;             // the level of -inf
constexpr Key WORST = u64(ABSENT + 1) << 32;   // every finite value has this key or a larger one
