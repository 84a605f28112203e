// Weights and log-probabilities, relative to a row's best value.
#pragma once
#include "core/order.cuh"

// Softmax weights relative to the best value: exp((x - best) / temperature).
struct Weights {
  float best, scale;  // scale is log2(e) / temperature

  // 1 at the best even if that is infinite, since the minimum drops a NaN.
  __device__ float of(float x) const { return fast_exp2(fminf((x - best) * scale, 0)); }

  // In fixed point, so that a sum is the same in any order.
  __device__ u64 mass(Key key) const { return to_mass(of(value_of(key))); }
  __device__ static u64 to_mass(float weight) { return __float2ull_rn(weight * 0x1p40f); }
  __device__ static float to_weight(u64 mass) { return float(mass) * 0x1p-40f; }
};

constexpr float LOG2_E = 1.442695041f;

struct LogSoftmax {
  float best, temperature, log_total;

  __device__ float of(float x) const {
    return ieee_add(x == best ? 0 : ieee_div(ieee_add(x, -best), temperature), -log_total);
  }
};
