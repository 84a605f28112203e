// The total order of tokens that every kernel uses: higher value first, then lower id. A key packs
// a value and an id so that a larger key is a better token. Keys are integers, so subnormals keep
// their order although CuPy flushes them in arithmetic.
#pragma once
#include "core/array.cuh"

#define INF __uint_as_float(0x7f800000)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000)

// The largest float32, and the smallest positive one that is not subnormal.
constexpr float FLOAT_MAX = 3.402823466e38f, FLOAT_MIN_NORMAL = 1.175494351e-38f;

__device__ __forceinline__ float clamp_finite(float x) {
  return fabsf(x) <= FLOAT_MAX ? x : copysignf(FLOAT_MAX, x);
}

using Key = u64;

// Returns a float's ordered bits: an integer that compares as the float does, as in a radix sort.
// Adding zero turns -0 into 0.
__device__ __forceinline__ u32 to_ordered(float x) {
  const u32 bits = __float_as_uint(ieee_add(x, 0));
  return bits ^ (u32(int(bits) >> 31) | 0x80000000);
}

__device__ __forceinline__ float from_ordered(u32 ordered) {
  return __uint_as_float(ordered ^ (u32(int(~ordered) >> 31) | 0x80000000));
}

// A key has the ordered bits in its high half and the complement of the id in its low half. So
// `highest_key` and `lowest_key` are the two ends of the keys that share the value x.
__device__ __forceinline__ Key make_key(u32 ordered, u32 id) { return u64(ordered) << 32 | ~id; }
__device__ __forceinline__ Key highest_key(float x) { return make_key(to_ordered(x), 0); }
__device__ __forceinline__ Key lowest_key(float x) { return make_key(to_ordered(x), ~0u); }
__device__ __forceinline__ float value_of(Key key) { return from_ordered(key >> 32); }
__device__ __forceinline__ u32 id_of(Key key) { return ~u32(key); }

constexpr u32 ORDERED_NEG_INF = 0x007fffff;  // to_ordered(-INF)
// Every finite value has this key or a larger one.
constexpr Key MIN_FINITE_KEY = u64(ORDERED_NEG_INF + 1) << 32;
