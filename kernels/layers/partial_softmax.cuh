// A query's attention over some of the keys, and how such parts merge into the whole.
//
// In memory a part is PART_HEADER floats, which start with its `peak` and its `total`, and then the
// sum for each feature. It starts at a multiple of 16 bytes.
#pragma once
#include "layers/pack.cuh"

constexpr float LOWEST_SCORE = -3.40282347e38f;  // the peak of a part that saw no key

__device__ __forceinline__ float softmax_weight(float score, float peak) {
  return fast_exp2((score - peak) * 1.44269504f);
}

// Four consecutive features of a part.
struct PartialSoftmax {
  float peak = LOWEST_SCORE;  // the largest score
  float total = 0;            // the sum of the weights, which are exp(score - peak)
  float sums[4] = {};         // the sums of the values under those weights

  __device__ __forceinline__ static PartialSoftmax load(const float* part, int feature) {
    const float2 header = *(const float2*)part;
    const float4 sums = *(const float4*)(part + PART_HEADER + feature);
    return {header.x, header.y, {sums.x, sums.y, sums.z, sums.w}};
  }

  __device__ __forceinline__ void store(float* part, int feature) const {
    if (feature == 0) *(float2*)part = {peak, total};
    *(float4*)(part + PART_HEADER + feature) = {sums[0], sums[1], sums[2], sums[3]};
  }

  // A sink is a part with one score and no value.
  __device__ __forceinline__ static PartialSoftmax of_sink(const Array& sinks, int head) {
    if (!sinks.data) return {};
    return {float_from_bits(sinks, load_float_bits(sinks, &sinks.at<char>(0, head))), 1};
  }

  template <int Count>
  __device__ __forceinline__ void add(const PartialSoftmax (&parts)[Count]) {
    float top = fmaxf(peak, LOWEST_SCORE);
    unrolled<Count>([&](int i) { top = fmaxf(top, parts[i].peak); });
    const float fade = softmax_weight(peak, top);
    peak = top, total *= fade;
    unrolled<4>([&](int f) { sums[f] *= fade; });
    unrolled<Count>([&](int i) {
      const float weight = softmax_weight(parts[i].peak, top);
      total += parts[i].total * weight;
      unrolled<4>([&](int f) { sums[f] += parts[i].sums[f] * weight; });
    });
  }

  // Stores the first `count` features of the finished attention, `step` bytes apart.
  template <class T>
  __device__ __forceinline__ void store_result(const char* first, i64 step, int count) const {
    const float scale = total == 0 ? 0 : __fdividef(1, total);
    unrolled<4>([&](int f) {
      if (f < count) store_float(*(T*)(first + f * step), sums[f] * scale);
    });
  }
};
