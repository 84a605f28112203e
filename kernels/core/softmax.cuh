// Softmax weights and log-probabilities, relative to a row's best value.
#pragma once
#include "core/order.cuh"

// Returns (x - best) / 2, which unlike the whole difference cannot overflow.
__device__ __forceinline__ float half_difference(float x, float best) {
  return ieee_fma(x, 0.5f, ieee_mul(best, -0.5f));
}

// A token's weight is its unnormalised probability, exp((x - best) / temperature).
struct Weights {
  float best, scale;  // scale is log2(e) / temperature

  // Returns the base-2 logarithm of x's weight, plus `offset`.
  __device__ float exponent(float x, float offset = 0) const {
    return ieee_fma(half_difference(x, best), 2 * scale, offset);
  }

  // Returns x's weight. The best value weighs 1 even if it is infinite, since fminf drops the NaN.
  __device__ float of(float x) const { return fast_exp2(fminf(exponent(x), 0)); }

  // A mass is a weight in fixed point, so that a sum of masses is the same in any order.
  __device__ u64 mass(Key key) const { return to_mass(of(value_of(key))); }
  __device__ static u64 to_mass(float weight) { return __float2ull_rn(weight * 0x1p40f); }
  __device__ static float to_weight(u64 mass) { return float(mass) * 0x1p-40f; }
};

constexpr float LOG2_E = 1.442695041f;

// Turns a logit into its logprob. `log_total` is the logarithm of the sum of the weights.
struct LogSoftmax {
  float best, temperature, log_total;

  __device__ float of(float x) const {
    if (to_ordered(x) == to_ordered(best)) return ieee_add(0, -log_total);
    return ieee_add(ieee_div(half_difference(x, best), ieee_mul(temperature, 0.5f)), -log_total);
  }
};
