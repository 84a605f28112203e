// Reductions. Every thread of the warp or block calls them, and every thread gets the result.
// The block's functions hold the barriers that they need, so one may follow another at once.
#pragma once
#include "core/array.cuh"

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp() { return threadIdx.x / 32; }
__device__ __forceinline__ int warps() { return blockDim.x / 32; }

template <int N, class F>
__device__ __forceinline__ void unrolled(F step) {
#pragma unroll
  for (int n = 0; n < N; ++n) step(n);
}

// Any thread may call this alone. For atomicAdd the compiler pools a warp's calls, which pays only
// where most lanes make one.
__device__ __forceinline__ u32 take_number(u32* count, bool crowded = false) {
  return crowded ? atomicAdd(count, 1u) : atomicInc(count, 1u << 31);
}

__device__ __forceinline__ u32 warp_min(u32 x) { return ~warp_max(~x); }

__device__ __forceinline__ u64 warp_max(u64 x) {
  const u32 high = warp_max(u32(x >> 32));
  return u64(high) << 32 | warp_max(x >> 32 == high ? u32(x) : 0);
}

// In three pieces, so that no 32-bit sum overflows.
__device__ __forceinline__ u64 warp_sum(u64 x) {
  return warp_sum(u32(x) & 0xffffff) + (u64(warp_sum(u32(x >> 24) & 0xffffff)) << 24) +
         (u64(warp_sum(u32(x >> 48))) << 48);
}

// A fixed tree: the rounding does not depend on the launch.
__device__ __forceinline__ float warp_sum(float x) {
  for (int flip = 16; flip; flip >>= 1) x = ieee_add(x, __shfl_xor_sync(~0u, x, flip));
  return x;
}

// Lane n gets the value of warp n's last lane, or 0 if there is no such warp.
__device__ __forceinline__ u64 from_each_warp(u64 x) {
  struct Slots { u64 of[32]; };
  Slots& slots = shared<Slots>();
  __syncthreads();
  if (lane() == 31) slots.of[warp()] = x;
  __syncthreads();
  return lane() < warps() ? slots.of[lane()] : 0;
}

__device__ __forceinline__ u64 block_max(u64 x) { return warp_max(from_each_warp(warp_max(x))); }
__device__ __forceinline__ u64 block_min(u64 x) { return ~block_max(~x); }
__device__ __forceinline__ u64 block_sum(u64 x) { return warp_sum(from_each_warp(warp_sum(x))); }

__device__ __forceinline__ u32 block_sum(u32 x) { return warp_sum(u32(from_each_warp(warp_sum(x)))); }

__device__ __forceinline__ uint2 block_sums(u32 x, u32 y) {
  const u64 both = from_each_warp(u64(warp_sum(y)) << 32 | warp_sum(x));
  return {warp_sum(u32(both)), warp_sum(u32(both >> 32))};
}

// The sum over this lane and the lower ones.
__device__ __forceinline__ u64 warp_running_sum(u64 x) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const u64 lower = __shfl_up_sync(~0u, x, distance);
    if (lane() >= distance) x += lower;
  }
  return x;
}

struct Prefix {
  u64 before, total;  // the sum over lower threads, and over all
};

__device__ __forceinline__ Prefix block_prefix(u64 x) {
  const u64 through = warp_running_sum(x), part = from_each_warp(through);
  return {through - x + warp_sum(lane() < warp() ? part : 0), warp_sum(part)};
}
