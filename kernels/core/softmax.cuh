// Weights and log-probabilities, relative to a row's best value.
#pragma once
#include "core/order.cuh"

// (x - best) / 2, which unlike the whole difference cannot overflow.
__device__ __forceinline__ float half_difference(float x, float best) {
  return ieee_fma(x, 0.5f, ieee_mul(best, -0.5f));
}

// Softmax weights relative to the best value: exp((x - best) / temperature).
struct Weights {
  float best, scale;  // scale is log2(e) / temperature

  // The weight's logarithm to base 2, plus `offset`.
  __device__ float exponent(float x, float offset = 0) const {
    return ieee_fma(half_difference(x, best), 2 * scale, offset);
  }

  // 1 at the best even if that is infinite, since the minimum drops a NaN.
  __device__ float of(float x) const { return fast_exp2(fminf(exponent(x), 0)); }

  // In fixed point, so that a sum is the same in any order.
  __device__ u64 mass(Key key) const { return to_mass(of(value_of(key))); }
  __device__ static u64 to_mass(float weight) { return __float2ull_rn(weight * 0x1p40f); }
  __device__ static float to_weight(u64 mass) { return float(mass) * 0x1p-40f; }
};

constexpr float LOG2_E = 1.442695041f;

struct LogSoftmax {
  float best, temperature, log_total;

  __device__ float of(float x) const {
    if (to_ordered(x) == to_ordered(best)) return ieee_add(0, -log_total);
    return ieee_add(ieee_div(half_difference(x, best), ieee_mul(temperature, 0.5f)), -log_total);
  }
};
