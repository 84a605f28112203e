// Reductions and prefix sums. Every thread of the warp or block calls them, and every thread gets
// the result. The block-wide ones contain the barriers that they need, so one may directly follow
// another.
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

// Increments a counter and returns its old value. Any thread may call this alone. The compiler
// aggregates a warp's calls to atomicAdd, which pays only if most lanes make one (`contended`).
__device__ __forceinline__ u32 atomic_next_index(u32* count, bool contended = false) {
  return contended ? atomicAdd(count, 1u) : atomicInc(count, 1u << 31);
}

__device__ __forceinline__ u32 warp_min(u32 x) { return ~warp_max(~x); }

__device__ __forceinline__ u64 warp_max(u64 x) {
  const u32 high = warp_max(u32(x >> 32));
  return u64(high) << 32 | warp_max(x >> 32 == high ? u32(x) : 0);
}

// The sum is taken in three pieces, so that no 32-bit sum overflows.
__device__ __forceinline__ u64 warp_sum(u64 x) {
  return warp_sum(u32(x) & 0xffffff) + (u64(warp_sum(u32(x >> 24) & 0xffffff)) << 24) +
         (u64(warp_sum(u32(x >> 48))) << 48);
}

// The additions follow a fixed tree, so the rounding does not depend on the launch.
__device__ __forceinline__ float warp_sum(float x) {
  for (int lane_mask = 16; lane_mask; lane_mask >>= 1)
    x = ieee_add(x, __shfl_xor_sync(~0u, x, lane_mask));
  return x;
}

// Lane n of every warp gets the x of warp n's last lane, or 0 if there is no warp n.
__device__ __forceinline__ u64 gather_from_warps(u64 x) {
  struct WarpValues { u64 of[32]; };
  WarpValues& values = shared<WarpValues>();
  __syncthreads();
  if (lane() == 31) values.of[warp()] = x;
  __syncthreads();
  return lane() < warps() ? values.of[lane()] : 0;
}

__device__ __forceinline__ u64 block_max(u64 x) { return warp_max(gather_from_warps(warp_max(x))); }
__device__ __forceinline__ u64 block_min(u64 x) { return ~block_max(~x); }
__device__ __forceinline__ u64 block_sum(u64 x) { return warp_sum(gather_from_warps(warp_sum(x))); }

__device__ __forceinline__ u32 block_sum(u32 x) {
  return warp_sum(u32(gather_from_warps(warp_sum(x))));
}

__device__ __forceinline__ float block_sum(float x) {
  return warp_sum(__uint_as_float(gather_from_warps(__float_as_uint(warp_sum(x)))));
}

__device__ __forceinline__ uint2 block_sums(u32 x, u32 y) {
  const u64 both = gather_from_warps(u64(warp_sum(y)) << 32 | warp_sum(x));
  return {warp_sum(u32(both)), warp_sum(u32(both >> 32))};
}

// Returns the sum of x over this lane and the lower ones.
__device__ __forceinline__ u64 warp_inclusive_sum(u64 x) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const u64 lower = __shfl_up_sync(~0u, x, distance);
    if (lane() >= distance) x += lower;
  }
  return x;
}

struct PrefixSum {
  u64 before, total;  // the sum over the lower threads, and over all threads
};

__device__ __forceinline__ PrefixSum block_prefix_sum(u64 x) {
  const u64 inclusive = warp_inclusive_sum(x), part = gather_from_warps(inclusive);
  return {.before = inclusive - x + warp_sum(lane() < warp() ? part : 0), .total = warp_sum(part)};
}
